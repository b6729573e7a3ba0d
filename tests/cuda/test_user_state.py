"""What a call finds current, and what it leaves."""

import contextlib

import jax
import pytest

from jaxcb import buffer_callback

import no_gpu
from support import assert_close, raises_in_call, random, run


def current(cupy):
    return cupy.cuda.Device().id, [cupy.cuda.get_current_stream(d).ptr for d in range(4)]


@contextlib.contextmanager
def used(stream):
    stream.use()
    yield
    type(stream).null.use()


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("device", [0, 2])
@pytest.mark.parametrize("choose", [contextlib.nullcontext, used, lambda stream: stream])
@pytest.mark.parametrize("leaves", [None, "stream", "device"])
def test_the_users_device_and_stream_are_restored(cupy, choose, device, fails, leaves):
    @buffer_callback
    def f(x, out):
        assert (cupy.cuda.Device().id, cupy.cuda.get_current_stream().ptr) == (0, no_gpu.STREAM)
        cupy.copyto(out, x)
        if leaves:
            (cupy.cuda.Stream() if leaves == "stream" else cupy.cuda.Device(1)).use()
        if fails:
            raise ArithmeticError

    with choose(cupy.cuda.Stream()), cupy.cuda.Device(device):
        before = current(cupy)
        for _ in range(2):
            with raises_in_call(ArithmeticError, None) if fails else contextlib.nullcontext():
                run(f, random(2))
            assert current(cupy) == before
    assert current(cupy) == (0, [0] * 4)


def test_a_block_on_another_stream_ends_on_xlas(cupy):
    @buffer_callback
    def f(x):
        with cupy.cuda.Stream():
            pass
        return -x

    assert_close(jax.vmap(f)(random(2)), -random(2))


@pytest.mark.parametrize("elsewhere", ["stream", "device"])
def test_the_stand_in_notices_work_elsewhere(cupy, elsewhere):
    @buffer_callback
    def f(x):
        with cupy.cuda.Stream.null if elsewhere == "stream" else cupy.cuda.Device(1):
            cupy.arange(2, dtype="f4")
        return x

    run(f, random(2))
    with pytest.raises(AssertionError, match=r"1 launches .* not on XLA's stream"):
        no_gpu.assert_no_stray_work()
