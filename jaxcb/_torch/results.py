"""Turns what PyTorch code returns into a pytree."""

from __future__ import annotations

import collections
import dataclasses
import functools
import numbers
import types
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import torch

from jaxcb._model import nodes

_NUMBERS = (numbers.Number, np.generic, np.ndarray, jax.Array)
_SYMBOLS = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}


def as_tensors(name: str, result: Any, *, keeps_classes: bool) -> Any:
    """What is no array, number or container becomes None."""
    tree = _as_pytree(result, _as_tensor, keeps_classes)
    if tree is None and result is not None:
        raise TypeError(
            f"{name}: it returned a {type(result).__name__}, which JAX cannot hold. Return the "
            "tensors that you need of it, in a tuple, a dict or a dataclass."
        )
    return tree


def as_declared(declared: Any) -> tuple[Any, bool]:
    """A declared result as a pytree, and whether it has one of the user's classes in it."""
    if callable(declared) or declared is None:
        return declared, declared is None
    kept, plain = (_as_pytree(declared, lambda leaf: leaf, keeps) for keeps in (True, False))
    return kept, len({jax.tree.structure(kept), jax.tree.structure(plain)}) > 1


def _as_tensor(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return leaf
    leaf = _SYMBOLS.get(type(leaf), leaf)
    is_array = isinstance(leaf, _NUMBERS) or hasattr(type(leaf), "__dlpack__")
    return (
        torch.as_tensor(leaf)
        if is_array or (isinstance(leaf, Sequence) and _is_numbers(leaf))
        else None
    )


def _is_numbers(sequence: Sequence[Any]) -> bool:
    """Such as a `torch.Size`, which is one array."""
    return not isinstance(sequence, str | bytes) and all(isinstance(x, _NUMBERS) for x in sequence)


def _as_pytree(value: Any, of_leaf: Callable[[Any], Any], keeps_classes: bool) -> Any:
    def convert(part: Any) -> Any:
        return _as_pytree(part, of_leaf, keeps_classes)

    def of_part(part: Any) -> Any:
        if _has_attributes(part) and keeps_classes:
            children, names = _flatten(part)
            return _unflatten(type(part), names, map(convert, children))
        if isinstance(part, Mapping):
            return convert(dict(part))
        if _has_attributes(part):
            return convert(_attributes(part))
        if isinstance(part, tuple | list | collections.deque) and not _is_numbers(part):
            return convert(tuple(part) if isinstance(part, tuple) else list(part))
        return of_leaf(part)

    return jax.tree.map(of_part, nodes.with_named_tuples(value))


def _has_attributes(value: Any) -> bool:
    if isinstance(value, type | torch.nn.Module):
        return False
    if dataclasses.is_dataclass(value) or isinstance(value, types.SimpleNamespace):
        return True
    if not isinstance(value, Mapping):
        return False
    keys = (key for key in value if isinstance(key, str) and not hasattr(dict, key))
    return any(hasattr(value, key) for key in keys) or (
        isinstance(value, dict) and bool(_attributes(value))
    )


def _attributes(value: Any) -> dict[str, Any]:
    found: Any = object.__getstate__(value)
    parts = found if isinstance(found, tuple) else (found,)  # A pair, if there are slots.
    return {name: item for part in parts if part for name, item in dict.items(part)}


class _Names(NamedTuple):
    keys: tuple[Hashable, ...]
    attributes: tuple[str, ...]
    #: The attributes that are the items of the same name.
    shared: tuple[str, ...]


def _flatten(value: Any) -> tuple[list[Any], _Names]:
    items = dict(_base(type(value)).items(value)) if isinstance(value, dict) else {}
    attributes = _attributes(value)
    shared = tuple(name for name in attributes if name in items and attributes[name] is items[name])
    own = {name: item for name, item in attributes.items() if name not in shared}
    return [*items.values(), *own.values()], _Names(tuple(items), tuple(own), shared)


def _flatten_with_keys(value: Any) -> tuple[Iterable[tuple[Any, Any]], _Names]:
    children, names = _flatten(value)
    keys = *map(jax.tree_util.DictKey, names.keys), *map(jax.tree_util.GetAttrKey, names.attributes)
    return zip(keys, children, strict=True), names


def _unflatten(kind: type, names: _Names, children: Iterable[Any]) -> Any:
    """It runs none of the class's code, which would expect tensors."""
    base, remaining = _base(kind), iter(children)
    value = base.__new__(_registered_subclass(kind))
    items = {key: next(remaining) for key in names.keys}
    for key, item in items.items():
        base.__setitem__(value, key, item)
    for name in names.shared:
        base.__setattr__(value, name, items[name])
    for name in names.attributes:
        base.__setattr__(value, name, next(remaining))
    return value


def _base(kind: type) -> Any:
    bases = (collections.OrderedDict, dict, types.SimpleNamespace, object)
    return next(base for base in bases if issubclass(kind, base))


@functools.cache
def _registered_subclass(kind: Any) -> Any:
    """The class itself is the user's to register, which JAX allows only once."""

    def reduce(self: Any) -> tuple[Any, ...]:
        children, names = _flatten(self)
        return _unflatten, (kind, names, children)

    def attribute(self: Any, name: str) -> Any:
        try:
            return kind.__getattr__(self, name)
        except KeyError:  # JAX asks objects for attributes that they may lack.
            raise AttributeError(name) from None

    members = {"__module__": __name__, "__slots__": (), "__reduce__": reduce}
    if hasattr(kind, "__getattr__"):
        members["__getattr__"] = attribute
    subclass = type(kind)(kind.__name__, (kind,), members)
    jax.tree_util.register_pytree_with_keys(
        subclass, _flatten_with_keys, functools.partial(_unflatten, kind), _flatten
    )
    return subclass
