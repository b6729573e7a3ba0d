"""From the values that `arguments` gives to the words that a C function gets."""

from __future__ import annotations

import ctypes
import math
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from jaxcb import _core
from jaxcb._base.dtypes import DType
from jaxcb._core import ArgumentKind, NativeArgument
from jaxcb._model import pointers
from jaxcb._model.operation import Port
from jaxcb._routes import convention

_WORD = np.dtype(np.int64)
_IN_FLOAT_REGISTER = {
    ArgumentKind.CONSTANT: ArgumentKind.FLOAT,
    ArgumentKind.VALUE: ArgumentKind.FLOAT_VALUE,
}


class Placeholder:
    """Stands for a buffer in `arguments`."""

    def __init__(
        self, index: int, port: Port, batch: tuple[int, ...], *, is_result: bool = False
    ) -> None:
        self._index, self._name = index, port.name
        self._has_value = not is_result or port.donor is not None
        self.shape, self.dtype = batch + port.shape, port.dtype
        self.ndim, self.size = len(self.shape), math.prod(self.shape)
        self.itemsize, self.nbytes = port.dtype.itemsize, self.size * port.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"<buffer {self._name}: {self.dtype}{list(self.shape)}>"

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            f"native_callback: arguments reads a value of {self._name}, but it runs at compile "
            "time, when only shapes and dtypes are known. Index or compute in JAX, and pass the "
            "number as an argument of its own; or make it static."
        )

    __getitem__ = __float__ = __int__ = __index__ = __neg__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = _refuse


class Stream:
    """Stands for XLA's stream in `arguments`."""


class Word(NamedTuple):
    """One argument of a C function, before it has been given a register."""

    kind: ArgumentKind
    #: A port's index, or a constant's bits.
    value: int = 0
    #: None for an integer of unknown width.
    in_c: DType | None = _WORD
    in_port: DType = _WORD
    #: Whether it is the address of an object that C may write to.
    is_address: bool = False
    block: tuple[int, int] = (0, 0)


def converts(source: DType, target: DType) -> bool:
    """Whether the handler can turn a number of one dtype into one of the other."""
    is_served = all(x.kind in "biu" or x in (np.float32, np.float64) for x in (source, target))
    return is_served and (source.kind != "f" or target.kind == "f")


def word_for(label: str, value: Any, parameter: pointers.CType | None) -> Word:
    """`parameter` is None if the function's signature is unknown."""
    found, dtype = f"{label} is {value!r:.60}", parameter.dtype if parameter else None
    if parameter is None and isinstance(value, ctypes.c_float | ctypes.c_double):
        dtype = np.dtype(type(value))
    if dtype is not None and (word := _by_value(found, value, dtype)):
        return word
    # Old bindings declare a pointer as an integer of its size.
    if parameter and dtype is not None and (dtype.kind == "f" or dtype.itemsize < _WORD.itemsize):
        raise TypeError(
            f"{found}, but the C function takes one {parameter.name} there. Give a number or a 0-d "
            "argument that converts to it; signature= makes the elements of an array such."
        )
    if isinstance(value, Placeholder):
        return Word(ArgumentKind.PORT, value._index)
    if isinstance(value, Stream):
        return Word(ArgumentKind.STREAM)
    integer = pointers.as_integer(value)
    number = pointers.as_pointer(value) if integer is None else integer
    if number is None or not -(2**63) <= number < 2**64:
        raise TypeError(
            f"{found}, which is neither a pointer nor a 64-bit integer. A float goes by value only "
            "where the target's argtypes say so, and a struct never: pass a pointer, with "
            "ctypes.byref. A NumPy array must be contiguous."
        )
    return Word(
        ArgumentKind.CONSTANT,
        number - 2**64 if number >= 2**63 else number,
        None if parameter is None and integer is not None else _WORD,
        is_address=integer is None and not isinstance(value, bytes | None),
    )


def _by_value(found: str, value: Any, dtype: DType) -> Word | None:
    if isinstance(value, Placeholder):
        if value.shape or not value._has_value:
            return None
        if not converts(value.dtype, dtype):
            raise TypeError(
                f"{found}, but the C function takes it as {dtype}. Convert it with .astype(), and "
                "give each argument its own entry in dtypes=, if that is given."
            )
        return Word(ArgumentKind.VALUE, value._index, dtype, value.dtype)
    number: Any = pointers.as_integer(value)
    if isinstance(value, bytes) and len(value) == dtype.itemsize == 1:
        number = int(np.frombuffer(value, dtype)[0])
    if dtype.kind == "f":
        number = value.value if isinstance(value, ctypes.c_float | ctypes.c_double) else value
        if not isinstance(number, numbers.Real):
            return None
        bits = int.from_bytes(np.array(number, dtype).tobytes(), "little", signed=True)
        return Word(ArgumentKind.CONSTANT, bits, dtype)
    if number is None:
        return None
    bits = 8 * dtype.itemsize
    if not -(2 ** (bits - 1)) <= number < 2 ** (bits - (dtype.kind == "i")):
        raise OverflowError(f"{found}, which the C function's {dtype} cannot hold. Pass less.")
    number %= 2**bits if dtype.kind == "u" else 2**64  # As in C, -1 is the largest unsigned one.
    return Word(ArgumentKind.CONSTANT, number - 2**64 if number >= 2**63 else number, dtype)


def laid_out(owner: str, words: Sequence[Word]) -> list[NativeArgument]:
    """Integers and floats fill registers of their own, and the rest share the stack in order."""
    integers: list[Word] = []
    floats: list[Word] = []
    stack: list[Word] = []
    for word in words:
        if word.in_c is not None and word.in_c.kind == "f":
            if len(floats) < _core.MAX_FLOAT_ARGUMENTS:
                floats.append(word._replace(kind=_IN_FLOAT_REGISTER[word.kind]))
                continue
        elif len(integers) < convention.INTEGER_REGISTERS:
            integers.append(word)
            continue
        stack.append(word)
    if stack:
        integers += [Word(ArgumentKind.CONSTANT)] * (convention.INTEGER_REGISTERS - len(integers))
    widths = [0 if word.in_c is None else 8 * word.in_c.itemsize for word in integers + stack]
    if convention.shares_a_word(widths, is_apple_arm=convention.IS_APPLE_ARM):
        raise TypeError(
            f"{owner}: on Apple's Arm, two narrow numbers cannot follow each other after the first "
            "8 arguments. Pass one by pointer, or wrap the function in C."
        )
    return [
        NativeArgument(
            x.kind,
            x.value,
            x.in_port.str[1:],
            (_WORD if x.in_c is None else x.in_c).str[1:],
            x.block,
        )
        for x in (*integers, *floats, *stack)
    ]
