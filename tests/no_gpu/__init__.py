"""A stand-in for a GPU, on which jaxcb's real CUDA entry point and real CuPy compute real values.

Programs run under `jit` on the CPU. Device memory is host memory, and queued work runs at once.
What is not replaced here reaches the real CUDA runtime, which raises for want of a device.
"""

import ctypes
import functools

import jax

import jaxcb
from jaxcb import _core
from jaxcb._lowering import lowering
from jaxcb._model import pointers

from no_gpu import bindings, compiler, libraries

#: XLA's stream on device 0. The other devices have the next numbers.
STREAM = 0x5000


@functools.cache
def driver():
    """The stand-in for the driver, as a `ctypes` library."""
    library = compiler.driver()
    library.set_cuda_entry(ctypes.c_void_p(pointers.as_pointer(_core.cuda_handler)))
    jax.ffi.register_ffi_target("with_stream", jax.ffi.pycapsule(library.with_stream), "cpu")
    return library


@functools.cache
def runtime():
    """Gives CuPy the stand-ins, and returns the one for its runtime."""
    replacements = bindings.install(driver())
    libraries.install(replacements)
    return replacements


def lower_as_for_cuda(monkeypatch):
    runtime()
    monkeypatch.setattr(lowering, "platform_of", lambda ctx, call: "cuda")
    monkeypatch.setitem(lowering.TARGETS, "cuda", "with_stream")


@functools.cache
def make_the_first_call():
    """It tests CuPy, with launches and waits that a test of those should not count."""
    jax.block_until_ready(jaxcb.buffer_callback(lambda x: x)(1.0))


def assert_no_stray_work():
    """Fails if a call has used another stream or device than XLA's, even if that was caught."""
    strays = driver().take_stray_count()
    assert not strays, f"{strays} launches or copies in a call were not on XLA's stream and device."
