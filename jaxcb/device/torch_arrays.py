"""PyTorch tensors over XLA's buffers, on the CPU or on XLA's CUDA stream."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import jax
import numpy as np

from jaxcb._base import dtypes
from jaxcb._base.dtypes import DType
from jaxcb._core import ArrayKind, ArrayLibrary
from jaxcb.host.library import Library


def _fingerprint(tensor: Any) -> tuple[Any, ...]:
    """An `out=` that is too large is shrunk, with only a warning."""
    return tensor.data_ptr(), tensor.shape, tensor.stride()


def _store(out: Any, value: Any) -> bool:
    is_alike = type(value) is type(out) and (value.shape, value.dtype) == (out.shape, out.dtype)
    if is_alike:
        out.copy_(value.detach())
    return is_alike


def _has_dlpack(torch: Any, dtype: str) -> bool:
    """PyTorch had its types of 8 bits long before it could exchange them."""
    try:
        torch.empty(1, dtype=getattr(torch, dtype), device="cpu").__dlpack__()
    except (RuntimeError, BufferError):
        return False
    return True


class _GradMode:
    """PyTorch's own context managers cost as much as a small operation."""

    def __init__(self, torch: Any, is_enabled: bool) -> None:
        self._set, self._is_enabled = torch._C._set_grad_enabled, is_enabled

    def __enter__(self) -> _GradMode:
        self._set(self._is_enabled)
        return self

    def __exit__(self, *error: object) -> None:
        self._set(not self._is_enabled)


class Torch(Library):
    needs_scope = True
    copy_method = ".clone()"

    def __init__(self, torch: Any, *, on_device: bool, over_numpy: bool, records: bool) -> None:
        """`records` turns gradient recording on. PyTorch then refuses `out=`."""
        self.xp, self._on_device, self._records = torch, on_device, records
        self._switch = _GradMode(torch, records)
        if over_numpy:
            to_numpy = functools.partial(torch.Tensor.numpy, force=True)
            self.for_handler = ArrayLibrary(
                ArrayKind.OVER_NUMPY, torch.from_numpy, to_numpy, _fingerprint
            )
        else:
            self.for_handler = ArrayLibrary(
                ArrayKind.OVER_BUFFERS, torch.from_dlpack, _store, _fingerprint
            )

    def supports(self, dtype: DType) -> bool:
        if dtypes.dlpack_code(dtype) is None or not hasattr(self.xp, dtype.name):
            return False
        return not dtype.name.startswith("float8") or _has_dlpack(self.xp, dtype.name)

    def enter_scope(self, device_id: int, stream: int) -> Any:
        if self._on_device or (self._records and self.xp.is_inference_mode_enabled()):
            return self._enter_whole_scope(device_id, stream)
        return None if self.xp.is_grad_enabled() is self._records else self._switch.__enter__()

    def _enter_whole_scope(self, device_id: int, stream: int) -> contextlib.ExitStack:
        torch, cuda = self.xp, self.xp.cuda
        with contextlib.ExitStack() as stack:
            if self._records:
                stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.set_grad_enabled(self._records))
            if self._on_device:
                # The thread that PyTorch keeps for a device's backward passes would wait for the
                # locks that this one holds, and has no context() either.
                stack.enter_context(torch.autograd.set_multithreading_enabled(False))
                stack.enter_context(cuda.device(device_id))
                stack.enter_context(cuda.stream(cuda.ExternalStream(stream, device_id)))
            return stack.pop_all()

    def as_array(self, value: Any) -> Any:
        torch = self.xp
        if isinstance(value, list | tuple) and any(map(torch.is_tensor, jax.tree.leaves(value))):
            # NumPy takes no tensor that is on a device, or that has a gradient.
            device = "cuda" if self._on_device else "cpu"
            return torch.stack([self.as_array(item).to(device) for item in value])
        return value if isinstance(value, torch.Tensor) else torch.from_numpy(np.array(value))

    def dtype_of(self, array: Any) -> DType:
        return dtypes.from_torch(array.dtype)

    def address_of(self, value: Any) -> int | None:
        return value.data_ptr() if isinstance(value, self.xp.Tensor) else None

    def strides_of(self, array: Any) -> list[int]:
        return [stride * array.itemsize for stride in array.stride()]

    def bytes_of(self, array: Any) -> bytes:
        return bytes(array.detach().reshape(-1).view(self.xp.uint8).tolist())

    def copy(self, array: Any) -> Any:
        return array.detach().clone()

    def _new_zeros(self, shape: tuple[int, ...], dtype: DType) -> Any:
        device = "cuda" if self._on_device else "cpu"
        return self.xp.zeros(shape, dtype=getattr(self.xp, dtype.name), device=device)

    def assign(self, out: Any, array: Any) -> None:
        out.copy_(array.detach())

    def download(self, array: Any) -> np.ndarray[Any, Any]:
        return np.asarray(array.numpy(force=True))

    def holds(self, out: Any, scalar: Any) -> bool:
        value = self.as_array(scalar).to(out.dtype)
        return bool((out == value) | (out.isnan() & value.isnan()))
