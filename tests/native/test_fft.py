import ctypes

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from jaxcb import CallbackError, buffer_callback, check, native_callback

from support import assert_close, hlo, raises_in_call, random, run

pytestmark = pytest.mark.cpu_only

SIZE = 256
OPTIONS = {"static_argnames": "app", "inplace": "x", "signature": "(n),(n)->(n)"}


@pytest.fixture
def app(fft_library):
    return ctypes.c_void_p(fft_library.make_app(SIZE))


@pytest.fixture(params=["native", "ctypes"])
def fft(request, fft_library):
    def wrapper(app, x, kernel):
        pointer = None if kernel is None else kernel.ctypes.data
        if status := fft_library.fft(app, x.ctypes.data, x.ctypes.data, pointer):
            raise CallbackError(f"fft returned status {status}")

    if request.param == "ctypes":
        f = buffer_callback(wrapper, **OPTIONS)
    else:
        f = native_callback(
            fft_library.fft,
            dtypes=np.complex64,
            arguments=lambda app, x, kernel: (app, x, x, kernel),
            returns_status=True,
            **OPTIONS,
        )

    @f.def_transpose
    def _(app, x, kernel):
        x *= 1 if kernel is None else kernel
        wrapper(app, x, None)

    return f


def test_with_and_without_the_optional_buffer(fft, app):
    x, kernel = random((3, SIZE), "c8"), random(SIZE, "c8", seed=1)
    assert_close(fft(app, x, None), jnp.fft.fft(x))
    assert_close(fft(app, x, kernel), jnp.fft.fft(x) * kernel)
    assert "def_transpose in x agrees" in str(check(fft, app, x[0], kernel))


def test_a_status(fft):
    with raises_in_call(CallbackError, "fft returned status 4"):
        run(fft, None, random(SIZE, "c8"), None)


def test_in_place_under_donation(fft, app):
    x = random(SIZE, "c8") + 0
    start = x.unsafe_buffer_pointer()
    result = jax.jit(lambda x: fft(app, x, None), donate_argnums=0)(x)
    assert result.unsafe_buffer_pointer() == start
    assert_close(result, jnp.fft.fft(random(SIZE, "c8")))


def test_sharded_over_a_batch_with_a_gradient(fft, app):
    def program(f):
        return jax.value_and_grad(lambda x, kernel: (abs(f(x, kernel)) ** 2).sum())

    x, kernel = random((8, SIZE), "c8"), random(SIZE, "c8", seed=1)
    expected = program(lambda x, kernel: jnp.fft.fft(x) * kernel)(x, kernel)
    found = program(lambda x, kernel: fft(app, x, kernel))
    with jax.set_mesh(jax.make_mesh((4,), ("i",))):
        x = jax.device_put(x, P("i"))
        assert_close(jax.jit(found)(x, kernel), expected)
        assert "all-gather" not in hlo(found, x, kernel)
