import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcb import Buffer, CallbackError, buffer_callback

from support import assert_close, raises_in_call, random, run

pytestmark = pytest.mark.cpu_only


class Capsule:
    """Hands NumPy one particular export."""

    def __init__(self, capsule):
        self.capsule = capsule

    def __dlpack__(self, **options):
        return self.capsule


def inside(test, x=None, **options):
    """Runs `test(x, out)` on raw buffers."""
    f = buffer_callback(test, arrays="dlpack", zero_out=True, **options)
    return run(f, random((2, 3)) if x is None else x)


@pytest.mark.parametrize("order", "CF")
def test_numpy_imports_it_without_a_copy(order):
    def test(x, out):
        assert isinstance(x, Buffer)
        source, target = np.from_dlpack(x), np.from_dlpack(out)
        assert (source.ctypes.data, target.ctypes.data) == (x.ptr, out.ptr)
        assert (source.flags.writeable, target.flags.writeable) == (False, True)
        for name in ("shape", "strides", "dtype", "ndim", "size", "nbytes"):
            assert getattr(x, name) == getattr(source, name)
        assert source.flags[order]
        np.negative(source, out=target)

    assert_close(inside(test, order=order), -random((2, 3)))


def test_versioned_and_legacy_capsules():
    def test(x, out):
        assert x.__dlpack_device__() == (1, 0)
        assert '"dltensor_versioned"' in repr(x.__dlpack__(max_version=(1, 0)))
        for capsule in (x.__dlpack__(), x.__dlpack__(max_version=(0, 8))):
            assert '"dltensor"' in repr(capsule)
            np.asarray(out)[...] += np.from_dlpack(Capsule(capsule))

    assert_close(inside(test), 2 * random((2, 3)))


def test_a_copy_may_be_kept():
    kept = []
    inside(lambda x, out: kept.append(np.from_dlpack(x, copy=True)))
    assert kept[0].flags.writeable
    assert_close(kept[0], random((2, 3)))


def test_every_cpu_device_is_number_0():
    devices = []
    inside(
        lambda x, out: devices.append(x.__dlpack_device__()), jnp.ones(2, device=jax.devices()[2])
    )
    assert devices == [(1, 0)]


@pytest.mark.parametrize("options", [{"stream": 1}, {"dl_device": (2, 0)}])
def test_what_it_cannot_do_is_a_buffer_error(options):
    with raises_in_call(BufferError, f"got {next(iter(options))}="):
        inside(lambda x, out: x.__dlpack__(**options))


def test_a_kept_export_is_an_error_and_a_kept_buffer_expires():
    kept = []
    with raises_in_call(CallbackError, "kept a reference to x"):
        inside(lambda x, out: kept.extend([x, np.from_dlpack(x)]))
    buffer, array = kept
    with pytest.raises(BufferError, match="after its call had ended"):
        buffer.__dlpack__()
    assert array.base.flags.owndata
    assert_close(array, random((2, 3)))
