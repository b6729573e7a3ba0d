"""Run NumPy, CuPy, PyTorch and C code on XLA's own buffers, inside JAX programs."""

try:
    from jaxcb._core import Buffer
except ModuleNotFoundError as error:
    if error.name != "jaxcb._core":
        raise
    raise ImportError(
        f"jaxcb: {__path__[0]} is a source tree with no compiled core. Start Python outside the "
        "checkout, or install it with `pip install -e .`."
    ) from None

# These modules register the primitive's rules.
from jaxcb import batching, lowering, transforms  # noqa: F401
from jaxcb.callback import BufferCallback, buffer_callback
from jaxcb.checking import check
from jaxcb.errors import CallbackError, original_errors
from jaxcb.memoization import memoize
from jaxcb.native import native_callback
from jaxcb.pure import pure_callback
from jaxcb.runtime import context, debug

__all__ = [
    "Buffer",
    "BufferCallback",
    "CallbackError",
    "buffer_callback",
    "check",
    "context",
    "debug",
    "memoize",
    "native_callback",
    "original_errors",
    "pure_callback",
]
