"""Finds what a run has changed in Python objects, and takes it back."""

from __future__ import annotations

import collections
import dataclasses
import functools
import operator
import sys
import types
from collections.abc import Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any, TypeAlias

import torch

#: The identity of a holder and a key in it. A sequence or a set is one place, with the key None.
Place: TypeAlias = tuple[int, Hashable]

LRU_CACHE = type(functools.lru_cache(print))
_SEQUENCES = (list, set, collections.deque)
_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "scipy", "jax", "jaxlib", "jaxcb"}
#: A larger container is data, such as a vocabulary, which would take too long to watch.
_MOST_ITEMS = 4096
_ABSENT = object()


@dataclass(frozen=True, eq=False)
class _Globals:
    """Those variables of a Python module that some code names."""

    namespace: dict[str, Any]
    names: tuple[str, ...]


def reachable(roots: Iterable[Any], *, code: bool = False, modules: bool = True) -> Iterator[Any]:
    """What is in containers and in the user's objects; with `code`, also what functions can see."""
    seen: dict[int, Any] = {}
    pending = list(roots)
    while pending:
        value = pending.pop()
        if id(value) in seen or (not modules and issubclass(type(value), torch.nn.Module)):
            continue
        seen[id(value)] = value
        yield value
        pending += _contents(value, code)


def _contents(value: Any, code: bool) -> list[Any]:
    # `isinstance` would run the code of a proxy.
    kind = type(value)
    if issubclass(kind, (dict, tuple, frozenset, *_SEQUENCES)):
        items = dict.values(value) if issubclass(kind, dict) else value
        return list(items) if len(items) <= _MOST_ITEMS else []
    if issubclass(kind, torch.Tensor):
        return []
    if code and (found := _seen_by_code(value)) is not None:
        return found
    is_module = issubclass(kind, torch.nn.Module)
    # What a hook notes in itself is meant for its owner.
    is_users = _is_users(kind) and (code or not callable(value))
    if (is_module or is_users or kind is types.SimpleNamespace) and kind.__dictoffset__:
        return [vars(value), kind] if code else [vars(value)]
    return []


def _seen_by_code(value: Any) -> list[Any] | None:
    kind = type(value)
    if kind is types.FunctionType:
        if value.__globals__.get("__name__", "").partition(".")[0] in _LIBRARIES:
            return [vars(value).get("__wrapped__")]
        names = tuple(_names(value.__code__))
        used = (value.__globals__.get(name) for name in names)
        imported = [vars(x) for x in used if type(x) is types.ModuleType and _is_users(x)]
        found = [_Globals(namespace, names) for namespace in (value.__globals__, *imported)]
        return [*found, value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)]
    if issubclass(kind, type):
        return [*vars(value).values(), *value.__bases__] if _is_users(value) else []
    if kind in (_Globals, types.CellType):
        return list(_items(value).values())
    parts = {
        types.MethodType: ("__func__", "__self__"),
        functools.partial: ("func", "args", "keywords"),
        functools.cached_property: ("func",),
        property: ("fget",),
        staticmethod: ("__func__",),
        classmethod: ("__func__",),
        LRU_CACHE: ("__wrapped__",),
    }.get(kind)
    return None if parts is None else [getattr(value, part) for part in parts]


def _names(code: types.CodeType) -> set[str]:
    inner = (_names(constant) for constant in code.co_consts if type(constant) is types.CodeType)
    return set(code.co_names).union(*inner)


def _is_users(owner: type | types.ModuleType) -> bool:
    name = owner.__module__ if isinstance(owner, type) else owner.__name__
    return str(name).partition(".")[0] not in _LIBRARIES


def is_holder(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, (dict, *_SEQUENCES)):
        return len(value) <= _MOST_ITEMS
    return kind in (_Globals, types.CellType) or (issubclass(kind, type) and _is_users(value))


def _items(holder: Any) -> dict[Any, Any]:
    if isinstance(holder, dict):
        return dict(_base(holder).items(holder))
    if isinstance(holder, _SEQUENCES):
        return dict(enumerate(holder))
    if isinstance(holder, _Globals):
        return {name: holder.namespace[name] for name in holder.names if name in holder.namespace}
    if isinstance(holder, type):
        return dict(vars(holder))
    try:
        return {"cell_contents": holder.cell_contents}
    except ValueError:  # The variable has no value yet.
        return {}


def _base(holder: dict[Any, Any]) -> Any:
    """A subclass may refuse changes."""
    return collections.OrderedDict if isinstance(holder, collections.OrderedDict) else dict


def _differing(holder: Any, first: dict[Any, Any], second: dict[Any, Any]) -> tuple[Hashable, ...]:
    keys = [k for k in first | second if first.get(k, _ABSENT) is not second.get(k, _ABSENT)]
    return (None,) if keys and isinstance(holder, _SEQUENCES) else tuple(keys)


@dataclass(frozen=True)
class Change:
    """The items of one holder, before and after. Only those at `keys` are ever written."""

    holder: Any
    before: dict[Any, Any]
    after: dict[Any, Any]
    keys: tuple[Hashable, ...]

    def new_values(self) -> Iterator[tuple[Place, list[Any]]]:
        is_sequence = isinstance(self.holder, _SEQUENCES)
        for key in self.keys:
            values = list(self.after.values()) if is_sequence else [self.after.get(key)]
            yield (id(self.holder), key), values

    def can_apply(self) -> bool:
        return set(self.keys).isdisjoint(_differing(self.holder, self.before, _items(self.holder)))

    def apply(self) -> None:
        self._put(self.after)

    def revert(self) -> None:
        self._put(self.before)

    def _put(self, items: dict[Any, Any]) -> None:
        holder = self.holder
        if isinstance(holder, _SEQUENCES):
            holder.clear()
            (holder.update if isinstance(holder, set) else holder.extend)(items.values())
            return
        present = _items(holder)
        target = holder.namespace if isinstance(holder, _Globals) else holder
        store, delete = setattr, delattr
        if isinstance(target, dict):
            store, delete = _base(target).__setitem__, _base(target).__delitem__
        for key in self.keys:
            if key in items:
                store(target, key, items[key])  # type: ignore[arg-type]
            elif key in present:
                delete(target, key)  # type: ignore[arg-type]
        if isinstance(holder, collections.OrderedDict):  # The order of hooks matters.
            for key in filter(holder.__contains__, items):
                holder.move_to_end(key)


def places_of(changes: Iterable[Change]) -> set[Place]:
    return {(id(change.holder), key) for change in changes for key in change.keys}


def without(changes: Iterable[Change], places: Collection[Place]) -> list[Change]:
    reduced = (
        dataclasses.replace(c, keys=tuple(k for k in c.keys if (id(c.holder), k) not in places))
        for c in changes
    )
    return [change for change in reduced if change.keys]


def combined(first: Iterable[Change], second: Iterable[Change]) -> list[Change]:
    """One change for each holder, with the effect of the first ones and then the second."""
    found = {id(change.holder): change for change in first}
    for change in second:
        earlier = found.get(id(change.holder), change)
        keys = tuple(dict.fromkeys(earlier.keys + change.keys))
        found[id(change.holder)] = Change(change.holder, earlier.before, change.after, keys)
    return list(found.values())


class Snapshot:
    """The items of some holders. Finding that none has changed runs no Python code for each."""

    def __init__(self, holders: Iterable[Any]) -> None:
        self._saved = [(holder, _items(holder)) for holder in holders]
        self._empty: list[Any] = []
        self._filled: list[Any] = []
        self._others: list[tuple[Any, dict[Any, Any]]] = []
        for holder, items in self._saved:
            if not isinstance(holder, (dict, *_SEQUENCES)):
                self._others.append((holder, items))
            elif items:
                self._filled.append(dict.values(holder) if isinstance(holder, dict) else holder)
            else:
                self._empty.append(holder)
        self._sizes, self._values = [*map(len, self._filled)], [*chain(*self._filled)]

    def is_current(self) -> bool:
        return (
            not any(self._empty)
            and [*map(len, self._filled)] == self._sizes
            and all(map(operator.is_, chain(*self._filled), self._values))
            and not any(_differing(holder, items, _items(holder)) for holder, items in self._others)
        )

    def changes(self) -> list[Change]:
        if self.is_current():
            return []
        found = []
        for holder, before in self._saved:
            if before or not isinstance(holder, dict) or holder:
                after = _items(holder)
                if keys := _differing(holder, before, after):
                    found.append(Change(holder, before, after, keys))
        return found
