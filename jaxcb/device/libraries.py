"""Chooses the array library of a call. CuPy and PyTorch are imported on first use."""

from __future__ import annotations

import functools
import importlib
from typing import Any

from jaxcb._model.functions import PythonFunction
from jaxcb._model.operation import AUTOGRAD, Call
from jaxcb.device.cupy_arrays import CuPy
from jaxcb.device.torch_arrays import Torch
from jaxcb.host.library import Buffers, Library

_REMEDIES = {
    "cupy": "Install jaxcb's extra cuda12 or cuda13, or pass arrays='numpy' to run on the host.",
    "torch": "Install jaxcb's extra torch, or pass arrays='numpy'.",
}


def library_for(call: Call, function: PythonFunction, platform: str) -> Library:
    records, on_device = call.callee.arrays == AUTOGRAD, platform == "cuda"
    arrays = "torch" if records else call.callee.arrays
    if call.callee.calls_jax and on_device:
        raise TypeError(
            f"{call}: calls_jax=True runs the function on the host, but arrays={arrays!r} would "
            "run it on the GPU. Use arrays='numpy'."
        )
    if arrays == "dlpack":
        if (
            on_device
            and call.out is not None
            and call.results
            and not function.parameters.takes_out
        ):
            raise TypeError(
                f"{call}: with arrays='dlpack' on CUDA, jaxcb has no library to copy a returned "
                "result with. Add a parameter `out`, and write into it."
            )
        return Buffers(on_device=on_device)
    if arrays != "torch" and not on_device:
        return Library()

    name = "torch" if arrays == "torch" else "cupy"
    try:
        module = importlib.import_module(name)
    except ImportError as error:
        raise ImportError(
            f"{call}: arrays={arrays!r} needs {name} on {platform}, but importing it failed "
            f"({error}). {_REMEDIES[name]}"
        ) from error
    ports = (*call.operands, *call.results)
    over_numpy = not on_device and all(port.dtype.type.__module__ == "numpy" for port in ports)
    library = _library(module, on_device, over_numpy, records)
    if isinstance(library, Torch) and on_device and not module.cuda.is_available():
        raise ImportError(
            f"{call}: arrays='torch' is in a CUDA program, but PyTorch {module.__version__} "
            "cannot use CUDA here. Install a CUDA build of it, or pass arrays='numpy'."
        )
    for port in ports:
        if not library.supports(port.dtype):
            raise TypeError(
                f"{call}: {port.name} has dtype {port.dtype}, which {name} {module.__version__} "
                "cannot hold. Pass compute_dtype=np.float32, or arrays='numpy'."
            )
    return library


@functools.cache
def _library(module: Any, on_device: bool, over_numpy: bool, records: bool) -> Library:
    if module.__name__ == "torch":
        return Torch(module, on_device=on_device, over_numpy=over_numpy, records=records)
    return CuPy(module)
