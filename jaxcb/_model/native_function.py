"""A C function as the code of a call."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jaxcb import _core
from jaxcb._base.dtypes import DType
from jaxcb._model import functions, pointers
from jaxcb._model.parameters import Label, Parameters


@dataclass(frozen=True, eq=False, slots=True)
class NativeFunction:
    target: Any
    prototype: pointers.Prototype
    parameters: Parameters
    #: Maps the call's arguments to C's, or None for `f(out, inputs)`.
    arguments: Callable[..., Sequence[Any]] | None
    #: One for all traced arguments, one for each in turn, or one by label. None if all go by value.
    dtypes: DType | tuple[DType, ...] | Mapping[Label, DType] | None
    returns_status: bool
    #: Whether the number that it returns is the result.
    returns_result: bool
    platform: str

    def get(self) -> NativeFunction:
        return self

    def lock(self) -> _core.Lock:
        return functions.lock_for(self.prototype.address)

    def weakened(self) -> NativeFunction:
        return self

    def __repr__(self) -> str:
        return "native function"


def wrong_dtype(owner: str, name: str, found: Any, expected: Any) -> TypeError:
    return TypeError(
        f"{owner}: {name} has dtype {found}, but the C function reads {expected}. Convert it with "
        ".astype(); for 64 bits, turn on jax_enable_x64 or pass compute_dtype=np.float64."
    )
