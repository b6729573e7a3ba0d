"""Run NumPy, CuPy, PyTorch and C code on XLA's own buffers, inside JAX programs.

The modules here hold the public names. A call goes down through the private folders: `_tracing`
describes it, `_primitive` carries it through JAX's transformations, `_autodiff` differentiates it,
`_lowering` emits a custom call, and `_routes` tells the C++ `handler` how to reach the function.
"""

try:
    from jaxcb._core import Buffer
except ModuleNotFoundError as error:
    if error.name != "jaxcb._core":
        raise
    raise ImportError(
        f"jaxcb: {__path__[0]} is a source tree with no compiled core. Start Python outside the "
        "checkout, or install it with `pip install -e .`."
    ) from None

# Importing these three registers the primitive's rules.
from jaxcb._autodiff import differentiation as _differentiation  # noqa: F401
from jaxcb._base.errors import CallbackError, original_errors
from jaxcb._lowering import lowering as _lowering_rule  # noqa: F401
from jaxcb._primitive import batching as _batching  # noqa: F401
from jaxcb._routes.executors.process_pool import ProcessPool
from jaxcb._runtime.context import context, debug
from jaxcb.callback import BufferCallback, buffer_callback
from jaxcb.checking import check
from jaxcb.memoization import memoize
from jaxcb.native import native_callback
from jaxcb.pure import pure_callback
from jaxcb.pytorch import torch_callback

__version__ = "0.1.0"

__all__ = [
    "Buffer",
    "BufferCallback",
    "CallbackError",
    "ProcessPool",
    "buffer_callback",
    "check",
    "context",
    "debug",
    "memoize",
    "native_callback",
    "original_errors",
    "pure_callback",
    "torch_callback",
]
