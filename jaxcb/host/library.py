"""The kind of array that a function gets: NumPy's by default, or raw Buffers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxcb._base.dtypes import DType
from jaxcb._core import ArrayKind, ArrayLibrary, Buffer


class Library:
    """NumPy, and the interface that the other array libraries follow."""

    #: The array module.
    xp: Any = np
    for_handler = ArrayLibrary(ArrayKind.NUMPY)
    needs_scope = False
    #: Whether its FFTs fail on real numbers that are not aligned as complex ones.
    needs_aligned_reals = False
    can_copy = True
    #: How a user of the library spells a copy.
    copy_method = ".copy()"

    def supports(self, dtype: DType) -> bool:
        return True

    def enter_scope(self, device_id: int, stream: int) -> Any:
        """Prepares for one frame of the handler. Returns None, or what to call `__exit__` on."""
        return None

    def as_array(self, value: Any) -> Any:
        return np.asarray(value)

    def dtype_of(self, array: Any) -> DType:
        dtype: DType = array.dtype.newbyteorder("=")
        return dtype

    def address_of(self, value: Any) -> int | None:
        """None if the value is no array of this library."""
        return value.__array_interface__["data"][0] if isinstance(value, np.ndarray) else None

    def strides_of(self, array: Any) -> Sequence[int]:
        """In bytes."""
        strides: Sequence[int] = array.strides
        return strides

    def bytes_of(self, array: Any) -> bytes:
        """Waits for an array on a device."""
        return self.download(array).tobytes()

    def own_version(self, ufunc: Any) -> Any:
        """What to call in place of a ufunc with several results."""
        return ufunc

    def copy(self, array: Any) -> Any:
        """A writable one, in the same memory order."""
        return array.copy("K")

    def zeros(
        self, batch: tuple[int, ...], shape: tuple[int, ...], dtype: DType, fortran: bool
    ) -> Any:
        """Laid out as XLA's buffers are, with the batch axes outermost."""
        if not fortran:
            return self._new_zeros(batch + shape, dtype)
        core = range(len(batch), len(batch + shape))
        return self.xp.moveaxis(self._new_zeros(batch + shape[::-1], dtype), [*core], [*core][::-1])

    def _new_zeros(self, shape: tuple[int, ...], dtype: DType) -> Any:
        return self.xp.zeros(shape, dtype)

    def protect(self, array: Any) -> None:
        """Makes a copy read-only, if the library can."""
        if isinstance(array, np.ndarray):
            array.flags.writeable = False

    def assign(self, out: Any, array: Any) -> None:
        np.asarray(out)[...] = array

    def download(self, array: Any) -> np.ndarray[Any, Any]:
        """Waits for an array on a device. It may be a view."""
        return np.asarray(array)

    def holds(self, out: Any, scalar: Any) -> bool:
        """Whether a 0-d array has a value, to its own precision. Waits for one on a device."""
        out = np.asarray(out)
        return bool(out.tobytes() == np.asarray(scalar).astype(out.dtype).tobytes())


class Buffers(Library):
    def __init__(self, *, on_device: bool) -> None:
        self.for_handler = ArrayLibrary(ArrayKind.OVER_BUFFERS, lambda buffer: buffer)
        self.xp = None if on_device else np
        self.can_copy = not on_device

    def copy(self, array: Any) -> Any:
        return array._private_copy() if isinstance(array, Buffer) else super().copy(array)

    def address_of(self, value: Any) -> int | None:
        if isinstance(value, Buffer):
            return value.ptr
        if interface := getattr(value, "__cuda_array_interface__", None):
            return int(interface["data"][0])
        return super().address_of(value)
