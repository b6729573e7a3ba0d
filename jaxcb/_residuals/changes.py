"""Notices that a residual has changed since `def_fwd` returned it, as a reused work array does.

A part that nothing but the residual refers to cannot change. The other parts are summed up when the
residual is made, and again before a rule gets it. An object of compiled code does not show its
state, so it counts as changed once a later residual has it too.
"""

from __future__ import annotations

import collections
import ctypes
import enum
import functools
import gc
import io
import logging
import mmap
import re
import sys
import threading
import types
import weakref
from array import array
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from jaxcb import _core
from jaxcb._base.portable import Portable
from jaxcb._base.thread_owned import Inboxes, ThreadOwned


class Unchanging:
    """A base for a residual of jaxcb's own, which need not be watched."""


class _Kind(enum.Enum):
    VALUE = enum.auto()
    #: It is immutable, or its state has no bearing on a derivative.
    FIXED = enum.auto()
    ARRAY = enum.auto()
    #: It is the sum of the objects that it refers to.
    COMPOSITE = enum.auto()
    OPAQUE = enum.auto()


_SETTLED = (_Kind.VALUE, _Kind.FIXED)
_VALUES = (types.NoneType, int, float, complex, str, bytes, np.generic, enum.Enum)
_FIXED = (
    *(Unchanging, Portable, type, types.ModuleType, types.CodeType, range, slice, re.Pattern),
    *(weakref.ref, logging.Logger, io.IOBase, threading.Thread, np.dtype, np.ufunc, jax.Array),
    *(type(threading.Lock()), type(threading.RLock()), ctypes.CDLL, ctypes._CFuncPtr),  # type: ignore[attr-defined]
)
_FIXED_NAMES = ("SuperLU", "CPUDispatcher", "fortran", "PyTreeDef")
_ARRAYS = (np.ndarray, bytearray, memoryview, array, mmap.mmap, ctypes.Array)
#: Compiled, but the garbage collector knows all that is in them.
_TRANSPARENT = (
    *(object, tuple, list, dict, set, frozenset, collections.deque, collections.OrderedDict),
    *(collections.defaultdict, functools.partial, types.SimpleNamespace, types.CellType),
    *(types.FunctionType, types.MethodType, types.BuiltinFunctionType),
)
_HEAP_TYPE = 1 << 9
#: A shared part with more objects than this counts as opaque.
_MOST_SHARED_OBJECTS = 10_000
_MOST_NOTES = 256

#: By `id`: the values that `memoize` holds, which are shared on purpose.
_memoized: weakref.WeakValueDictionary[int, ThreadOwned] = weakref.WeakValueDictionary()
#: By the `id` of an opaque object: the latest residual that has it.
_latest_holders: weakref.WeakValueDictionary[int, HeldResidual] = weakref.WeakValueDictionary()


def share_on_purpose(held: ThreadOwned) -> None:
    is_container = isinstance(held.value, tuple | list | dict)
    for part in (held.value, *(gc.get_referents(held.value) if is_container else ())):
        _memoized[id(part)] = held


class HeldResidual(ThreadOwned):
    """A residual, with what is needed to tell whether it has changed."""

    def __init__(self, box: list[Any], inboxes: Inboxes) -> None:
        """Takes the residual out of `box`, a list of one item.

        As a plain argument it would have the caller's reference too, and so seem to be shared.
        """
        super().__init__(box[0], inboxes)
        box.clear()
        shared = _shared_parts([self.value])
        self._watch = _Watch(shared) if shared else None
        self._claim_opaque_parts()

    def take_over(self, other: HeldResidual) -> None:
        """Swaps residuals with one that was made just now, for the same call."""
        self.__dict__, other.__dict__ = other.__dict__, self.__dict__
        self._claim_opaque_parts()

    def state(self) -> list[Any]:
        return self._watch.summary() if self._watch else []

    def has_changed(self) -> bool:
        watch = self._watch
        return watch is not None and (self.has_lent_opaque_part() or watch.summary() != watch.first)

    def has_lent_opaque_part(self) -> bool:
        opaque = self._watch.opaque if self._watch else ()
        return any(_latest_holders.get(part) is not self for part in opaque)

    def _claim_opaque_parts(self) -> None:
        for part in self._watch.opaque if self._watch else ():
            _latest_holders[part] = self


class _Watch:
    """The shared parts of one residual. Objects are named by `id`."""

    def __init__(self, parts: list[Any]) -> None:
        self._parts = parts
        self.opaque: dict[int, Any] = {}
        self._memoized: set[int] = set()
        self._first_lengths: dict[int, int] = {}
        self.first: list[Any] | None = None
        self.first = self.summary()

    def summary(self) -> list[Any]:
        """Values that stay equal as long as the parts are unchanged."""
        summary: list[Any] = []
        level, seen, opaque = self._parts, dict[int, int](), []
        while level and len(summary) + len(level) <= _MOST_SHARED_OBJECTS:
            composites, items = [], []
            for part in level:
                kind = _kind(part)
                if kind is _Kind.VALUE:
                    summary.append(part)
                elif kind is _Kind.FIXED or self._is_memoized(part):
                    summary.append(id(part))
                elif id(part) in seen:
                    summary.append(seen[id(part)])
                elif type(part) is list:
                    seen[id(part)] = len(seen)
                    items += self._items_of(part)
                else:
                    seen[id(part)] = len(seen)
                    summary.append(_checksum(part) if kind is _Kind.ARRAY else type(part))
                    composites.append(part)
                    opaque += [part] * (kind is _Kind.OPAQUE)
            level = _contents(composites) + items
        if self.first is None:
            too_large = [part for part in self._parts if level and not self._is_memoized(part)]
            self.opaque = {id(part): part for part in (*opaque, *too_large)}
        return summary

    def _is_memoized(self, part: Any) -> bool:
        """Whether `memoize` has ever been seen to hold it, since the cache may drop it later."""
        if id(part) in _memoized:
            self._memoized.add(id(part))
        return id(part) in self._memoized

    def _items_of(self, items: list[Any]) -> list[Any]:
        """A list to which only words and counts are added is a log, and no state."""
        length = self._first_lengths.setdefault(id(items), len(items))
        is_log = not items or _is_note(items[-1])
        return items[: min(length, _MOST_NOTES)] if is_log else items


def _is_note(item: Any) -> bool:
    return all(map(_is_note, item)) if type(item) is tuple else isinstance(item, int | str | None)


def _shared_parts(level: list[Any]) -> list[Any]:
    """The outermost parts that have another owner than their own container."""
    shared: list[Any] = []
    while level := [part for part in level if _kind(part) not in _SETTLED]:
        # The last item shows the count of an object with one owner, in this version of Python.
        owner: list[Any] = [[]]
        level += owner
        *counts, sole = map(sys.getrefcount, level)
        private: list[Any] = []
        for part, count in zip(level, counts, strict=False):
            (shared if count > sole or _is_view(part) else private).append(part)
        level = _contents(private)
    return shared


def _is_view(part: Any) -> bool:
    """Whether it is a view of memory that something else may write to."""
    if isinstance(part, np.ndarray):
        return part.base is not None and bool(_shared_parts([part.base]) or not _owns(part.base))
    return _kind(part) is _Kind.ARRAY and not _owns(part)


def _owns(part: Any) -> bool:
    if isinstance(part, np.ndarray):
        return part.base is None
    if hasattr(part, "__cuda_array_interface__") and hasattr(part, "base"):
        return part.base is None
    return isinstance(part, bytearray | array) or getattr(part, "_base", part) is None


def _contents(parts: Iterable[Any]) -> list[Any]:
    contents: list[Any] = []
    for part in parts:
        if type(part) is types.FunctionType:
            named = map(part.__globals__.get, part.__code__.co_names)
            contents += [value for value in named if _kind(value) is _Kind.ARRAY]
            contents += (*(part.__closure__ or ()), part.__defaults__, part.__kwdefaults__)
        elif isinstance(part, np.ndarray):
            contents += part.flat if part.dtype == object else ()
        elif (kind := _kind(part)) is not _Kind.ARRAY:
            # An object's attributes get a dict of their own when that is first asked for.
            if kind is _Kind.COMPOSITE and type(part).__dictoffset__:
                vars(part)
            contents += gc.get_referents(part)
    return contents


def _checksum(part: Any) -> Any:
    if hasattr(part, "numpy"):
        # PyTorch counts the writes to a tensor, but not those through NumPy or `.data`.
        is_plain = str(part.layout) == "torch.strided" and part.dtype.itemsize > 2
        return _checksum(part.numpy(force=True)) if is_plain else part._version
    if isinstance(part, np.ndarray) and _is_read_only(part):
        return None
    values = np.asarray(part.get() if hasattr(part, "__cuda_array_interface__") else part)
    if not values.flags.forc:
        values = values.copy()
    return values.shape, _core.checksum(values.ctypes.data, values.nbytes)


def _is_read_only(part: Any) -> bool:
    if isinstance(part, np.ndarray):
        return not part.flags.writeable and (part.base is None or _is_read_only(part.base))
    return isinstance(part, bytes) or getattr(part, "readonly", False) is True


def _kind(part: object) -> _Kind:
    return _kind_of(type(part))  # type: ignore[arg-type]


@functools.lru_cache(1024)
def _kind_of(kind: type) -> _Kind:
    if issubclass(kind, _VALUES):
        return _Kind.VALUE
    if issubclass(kind, _FIXED) or kind.__name__ in _FIXED_NAMES:
        return _Kind.FIXED
    names = {f"{base.__module__.partition('.')[0]}.{base.__name__}" for base in kind.__mro__}
    if issubclass(kind, _ARRAYS) or names & {"cupy.ndarray", "torch.Tensor"}:
        return _Kind.ARRAY
    is_compiled = any(
        base not in _TRANSPARENT
        and (not base.__flags__ & _HEAP_TYPE or type(vars(base).get("__new__")) is type(len))
        for base in kind.__mro__
    )
    return _Kind.OPAQUE if is_compiled else _Kind.COMPOSITE
