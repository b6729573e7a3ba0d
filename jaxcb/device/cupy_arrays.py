"""CuPy arrays over XLA's buffers, with XLA's device and stream current."""

from __future__ import annotations

import functools
import importlib
import sys
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxcb._base.dtypes import DType
from jaxcb._core import ArrayKind, ArrayLibrary, Buffer
from jaxcb.host.library import Library

#: A batch element can start where cuFFT refuses it, and CuPy's FFT of one axis copies only a view.
_FFT_ALIGNMENT = 16


def is_cupy_array(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("cupy"), "ndarray", ()))


@dataclass(frozen=True)
class _XlaStream:
    """The CUDA stream protocol, through which CuPy 14 adopts a stream."""

    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


def _movable(whole: Any) -> tuple[Any, ...]:
    """A function that gives the array at an address, and the objects that a user could keep."""
    view, pointer, memory = whole.view(), whole.data, whole.data.mem

    def at(address: int) -> Any:
        memory.ptr = address
        pointer.__init__(memory, 0)
        return view if address % _FFT_ALIGNMENT else whole

    return at, whole, view, pointer, memory


class _Scope:
    """Makes a stream and its device current, and then restores what was, whatever has changed."""

    __slots__ = ("_cuda", "_outer_device", "_outer_stream", "_stream")

    def __init__(self, cuda: Any, stream: Any) -> None:
        self._cuda, self._stream = cuda, stream
        self._outer_device = cuda.runtime.getDevice()
        if self._outer_device != stream.device_id:
            cuda.runtime.setDevice(stream.device_id)
        self._outer_stream = cuda.get_current_stream(stream.device_id)
        # After a mere use(), a `with` block in the function would end on the default stream.
        stream.__enter__()

    def __exit__(self, *error: object) -> None:
        runtime, device = self._cuda.runtime, self._stream.device_id
        if runtime.getDevice() != device:
            runtime.setDevice(device)
        # This goes back to the enclosing `with` block's stream, and not to one that use() chose.
        self._stream.__exit__()
        if self._cuda.get_current_stream(device) is not self._outer_stream:
            self._outer_stream.use()
        if self._outer_device != device:
            runtime.setDevice(self._outer_device)


class CuPy(Library):
    """Nothing here synchronises. CuPy's pool reuses a block only on the stream that it was
    allocated on, so the function's temporaries are safe without."""

    needs_scope = needs_aligned_reals = True

    def __init__(self, cupy: Any) -> None:
        self.xp = cupy
        self.for_handler = ArrayLibrary(ArrayKind.MOVABLE, self._make, self._store)
        self._streams: dict[tuple[int, int], Any] = {}

    def _make(self, buffer: Buffer) -> Any:
        """Making an array costs half as much as a launch, so one serves call after call."""
        device = buffer.__dlpack_device__()[1]
        memory = self.xp.cuda.UnownedMemory(buffer.ptr, buffer.nbytes, buffer, device)
        pointer = self.xp.cuda.MemoryPointer(memory, 0)
        strides = buffer.strides if buffer.size else None
        array = self.xp.ndarray(buffer.shape, buffer.dtype, pointer, strides)
        if self._can_move:
            return _movable(array)
        return array.view() if buffer.ptr % _FFT_ALIGNMENT else array

    @functools.cached_property
    def _can_move(self) -> bool:
        """Moving leans on CuPy's internals, so it is tried first, on memory of our own."""
        xp, values = self.xp, np.arange(8, dtype=np.float32)
        source = xp.asarray(values)
        memory = xp.cuda.UnownedMemory(source.data.ptr, source.nbytes, source, source.device.id)

        def is_right(array: Any, start: int) -> bool:
            address = source.data.ptr + start * values.itemsize
            expected = values[start : start + 4]
            return (
                array.data.ptr == array.__cuda_array_interface__["data"][0] == address
                and np.array_equal(array[1:].get(), expected[1:])
                and np.array_equal(xp.negative(array).get(), -expected)
            )

        try:
            at = _movable(xp.ndarray((4,), values.dtype, xp.cuda.MemoryPointer(memory, 0)))[0]
            starts = (0, 1, 4, 3)
            return all(is_right(at(source.data.ptr + i * values.itemsize), i) for i in starts)
        except Exception:
            return False

    def _store(self, out: Any, value: Any) -> bool:
        is_alike = (
            type(value) is type(out)
            and (value.shape, value.strides, value.dtype) == (out.shape, out.strides, out.dtype)
            and value.data.device_id == out.data.device_id
        )
        if is_alike:
            out.data.copy_from_device_async(value.data, out.nbytes)
        return is_alike

    def supports(self, dtype: DType) -> bool:
        if dtype.name == "bfloat16":
            return int(self.xp.__version__.split(".")[0]) >= 14
        return dtype.type.__module__ == "numpy"

    def enter_scope(self, device_id: int, stream: int) -> Any:
        adopted = self._streams.get((device_id, stream))
        if adopted is None:
            adopted = self._streams[device_id, stream] = self._adopt(device_id, stream)
        return _Scope(self.xp.cuda, adopted)

    def _adopt(self, device_id: int, handle: int) -> Any:
        cuda = self.xp.cuda
        if not hasattr(cuda.Stream, "from_external"):
            return cuda.ExternalStream(handle, device_id)
        stream = cuda.Stream.from_external(_XlaStream(handle))
        stream.device_id = device_id  # Or CuPy would accept it on any device.
        return stream

    def as_array(self, value: Any) -> Any:
        if isinstance(value, list | tuple) and any(map(is_cupy_array, jax.tree.leaves(value))):
            return self.xp.stack([self.xp.asarray(self.as_array(item)) for item in value])
        return value if isinstance(value, self.xp.ndarray) else np.asarray(value)

    def address_of(self, value: Any) -> int | None:
        return value.data.ptr if isinstance(value, self.xp.ndarray) else None

    def download(self, array: Any) -> np.ndarray[Any, Any]:
        return np.asarray(array.get())

    def holds(self, out: Any, scalar: Any) -> bool:
        return super().holds(out.get(), self.xp.asnumpy(scalar))

    def own_version(self, ufunc: Any) -> Any:
        """CuPy forwards NumPy's and SciPy's ufuncs to its own, but only with one `out`."""
        if not isinstance(ufunc, np.ufunc):
            return ufunc
        is_numpys = getattr(np, ufunc.__name__, None) is ufunc
        module = self.xp if is_numpys else importlib.import_module("cupyx.scipy.special")
        return getattr(module, ufunc.__name__, ufunc)

    def assign(self, out: Any, array: Any) -> None:
        self.xp.copyto(out, self.xp.asarray(array), casting="unsafe")
