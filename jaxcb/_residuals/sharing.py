"""Notices one mutable object that serves as the residual of several calls at once."""

from __future__ import annotations

import dataclasses
import enum
import itertools
import types
import weakref
from collections.abc import Hashable, Iterator
from typing import Any

import jax
import numpy as np

from jaxcb._base.advice import Adviser
from jaxcb._base.homebound import Homebound

_IMMUTABLE = (
    *(types.NoneType, int, float, complex, str, bytes, range, slice, frozenset, type, enum.Enum),
    *(types.FunctionType, types.BuiltinFunctionType, types.ModuleType),
    *(np.generic, np.dtype, np.ufunc, jax.Array),
)
#: Looking inside a residual takes time, and the mistake shows in the first few calls.
_INSPECTED_CALLS = 16
_MOST_PARTS = 32
_SAMPLED_VALUES = 256

#: By the `id` of a value, or of a part of it.
_shared_on_purpose: weakref.WeakValueDictionary[int, Homebound] = weakref.WeakValueDictionary()


def share_on_purpose(held: Homebound) -> None:
    for part in (held.value, *_parts(held.value)):
        _shared_on_purpose[id(part)] = held


class SharingWatch:
    def __init__(self) -> None:
        self._adviser, self._calls = Adviser(), itertools.count()
        #: The residuals that are being kept, by `id`.
        self._kept: weakref.WeakValueDictionary[int, Homebound] = weakref.WeakValueDictionary()
        #: The first few, with the states of their mutable parts by `id`. Threads only append.
        self._inspected: list[tuple[weakref.ref[Homebound], dict[int, Hashable]]] = []

    def note(self, name: str, held: Homebound) -> None:
        value = held.value
        if id(value) in self._kept and not (id(value) in _shared_on_purpose or _is_fixed(value)):
            self._warn(name, f"one {type(value).__name__} as the residual")
        self._kept[id(value)] = held
        if next(self._calls) < _INSPECTED_CALLS:
            self._inspect(name, held)

    def _inspect(self, name: str, held: Homebound) -> None:
        """A part may be a constant, such as a matrix, so only one that has changed counts."""
        parts = [part for part in _parts(held.value) if id(part) not in _shared_on_purpose]
        states = {id(part): _state(part) for part in parts}
        alive = [earlier for owner, earlier in self._inspected if owner() is not None]
        for earlier, part in itertools.product(alive, parts):
            if earlier.get(id(part), states[id(part)]) != states[id(part)]:
                self._warn(name, f"one {type(part).__name__}, and changed it, within the residual")
        self._inspected.append((weakref.ref(held), states))

    def _warn(self, name: str, found: str) -> None:
        self._adviser.warn(
            "shared",
            f"{name} returned {found} of several calls. Each rule then sees only its latest state, "
            "so gradients can be wrong. Make a new object in each call, or return a copy. If it "
            "never changes, use it in the rule directly, or get it from jaxcb.memoize.",
        )


def _is_fixed(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return not value.flags.writeable and (value.base is None or _is_fixed(value.base))
    if isinstance(value, tuple):
        return all(map(_is_fixed, value))
    if dataclasses.is_dataclass(value) and getattr(value, "__dataclass_params__").frozen:  # noqa: B009
        return all(_is_fixed(getattr(value, f.name, None)) for f in dataclasses.fields(value))
    return isinstance(value, _IMMUTABLE)


def _parts(value: Any) -> list[Any]:
    return list(itertools.islice(_walk(value, depth=3), _MOST_PARTS))


def _walk(value: Any, depth: int) -> Iterator[Any]:
    """The items of containers, a view's base, a method's object, and an object's arrays."""
    parts: Any
    if isinstance(value, tuple | list | dict):
        parts = value.values() if isinstance(value, dict) else value
    elif isinstance(value, np.ndarray):
        parts = [value.base]
    elif isinstance(value, types.MethodType):
        parts = [value.__self__]
    else:
        parts = [part for part in _attributes(value) if isinstance(part, np.ndarray)]
    for part in list(itertools.islice(parts, _MOST_PARTS * bool(depth))):
        if not isinstance(part, _IMMUTABLE):
            yield part
            yield from _walk(part, depth - 1)


def _attributes(value: Any) -> list[Any]:
    has_any = type(value).__dictoffset__ and not isinstance(value, _IMMUTABLE)
    return list(vars(value).values()) if has_any else []


def _state(part: Any) -> Hashable:
    """An array's values, or those of an object's arrays. Other attributes may be mere counters."""
    if isinstance(part, np.ndarray | np.generic):
        return np.asarray(part).flat[:: part.size // _SAMPLED_VALUES + 1].tobytes()
    return tuple(_state(v) for v in _attributes(part) if isinstance(v, np.ndarray | np.generic))
