"""Templates for Python values whose arrays are filled in later.

The argument `{"u": u, "tag": None}` becomes a `Tree` with one `Operand` for `u`. `realize` turns a
template back into a value, and `match` takes a returned value apart along one.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import struct
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
import numpy as np


@dataclass(frozen=True)
class Operand:
    """The array of one of a call's operands."""

    index: int


@dataclass(frozen=True)
class Output:
    """The array of one of a call's results."""

    index: int


class Static:
    """An object that is passed through untouched."""

    __slots__ = ("_hash", "_key", "value")

    def __init__(self, value: object) -> None:
        self.value: Any = value
        self._key = static_key(value)
        self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return type(other) is Static and self._key == other._key

    def __reduce__(self) -> tuple[Any, ...]:
        return Static, (self.value,)

    def __repr__(self) -> str:
        """The same in every process, since it goes into the key of a plan."""
        return repr(self.value) if is_plain(self.value) else type(self.value).__qualname__


class WeakStatic(Static):
    """A static object that compares by identity, and that this does not keep alive."""

    __slots__ = ("reference",)

    def __init__(self, value: object) -> None:
        self.reference = weakref.ref(value)
        self._hash = id(value)

    @property
    def value(self) -> Any:
        return self.reference()

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        # A dead object's address may have gone to another.
        return other is self or (
            isinstance(other, WeakStatic) and self.value is other.value and self.value is not None
        )


def weak_static(value: object) -> Static:
    """A `WeakStatic` for an object that compares by identity, and a `Static` for any other.

    Once such an object is dead, no later call can pass an equal one, so nothing is lost.
    """
    kind = type(value)
    by_identity = kind.__hash__ is None or kind.__eq__ is object.__eq__
    return WeakStatic(value) if by_identity and kind.__weakrefoffset__ else Static(value)


@dataclass(frozen=True)
class Tree:
    """A pytree, with a node for each leaf."""

    treedef: Any
    children: tuple[Node, ...]


@dataclass(frozen=True)
class Group:
    """A tuple, which has attributes too if `names` is given."""

    children: tuple[Node, ...]
    names: tuple[str, ...] | None = None

    @property
    def tuple_type(self) -> type:
        return tuple if self.names is None else _named_tuple(self.names)


#: A leaf of a template, where an array goes.
Slot: TypeAlias = Operand | Output
Node: TypeAlias = Slot | Static | Tree | Group


def static_key(value: object) -> object:
    """Tells 1, 1.0 and True apart, and 0.0 from -0.0. Valid while `value` is alive."""
    if isinstance(value, np.generic):
        return type(value), value.dtype, value.tobytes()
    if isinstance(value, float | complex):
        return type(value), struct.pack("dd", value.real, value.imag)
    if isinstance(value, tuple):
        return type(value), tuple(map(static_key, value))
    try:
        hash(value)
    except TypeError:
        return id(value)
    return type(value), value


def is_plain(value: object) -> bool:
    """Whether a value is small data, as opposed to an object that may hold much memory."""
    if type(value) is tuple:
        return all(map(is_plain, value))
    return value is None or isinstance(value, int | float | complex | str | np.generic | np.dtype)


NONE = Static(None)


@functools.cache
def _named_tuple(names: tuple[str, ...], name: str = "Arguments") -> type:
    return collections.namedtuple(name, names, rename=True)


def with_named_tuples(value: Any) -> Any:
    """JAX takes the named results of C code, such as `torch.linalg.qr`'s, for single leaves."""
    kind = type(value)
    if kind is dict:
        return {key: with_named_tuples(item) for key, item in value.items()}
    if kind in (tuple, list):
        return kind(map(with_named_tuples, value))
    if isinstance(value, tuple) and hasattr(kind, "n_sequence_fields"):
        return _named_tuple(kind.__match_args__, kind.__name__)(*value)
    return value


def tree(treedef: Any, children: Sequence[Node]) -> Node:
    if treedef.num_nodes == 1 and len(children) == 1:
        return children[0]
    return Tree(treedef, tuple(children))


def terminals(node: Node) -> Iterator[Slot | Static]:
    if isinstance(node, Tree | Group):
        for child in node.children:
            yield from terminals(child)
    else:
        yield node


def leaves(node: Node) -> list[Slot]:
    return [terminal for terminal in terminals(node) if not isinstance(terminal, Static)]


def substitute(node: Node, replacement: Callable[[int], Node]) -> Node:
    """Replaces each leaf by a function of its index."""
    if isinstance(node, Static):
        return node
    if isinstance(node, Operand | Output):
        return replacement(node.index)
    children = tuple(substitute(child, replacement) for child in node.children)
    return Tree(node.treedef, children) if isinstance(node, Tree) else Group(children, node.names)


def weakened(node: Node) -> Node:
    """An argument's template, with a weak reference if the whole argument is static."""
    return weak_static(node.value) if type(node) is Static else node


def realize(node: Node, operands: Sequence[Any] = (), outputs: Sequence[Any] = ()) -> Any:
    """The value that a template stands for."""
    if isinstance(node, Static):
        return node.value
    if isinstance(node, Operand | Output):
        return (operands if isinstance(node, Operand) else outputs)[node.index]
    children = [realize(child, operands, outputs) for child in node.children]
    if isinstance(node, Tree):
        return node.treedef.unflatten(children)
    return tuple.__new__(node.tuple_type, children)


def match(node: Node, value: Any) -> Iterator[tuple[int, Any]]:
    """Pairs the index of each leaf with its part of `value`; raises ValueError on a mismatch.

    Lists and tuples stand in for one another, and an array for a tuple that holds just one.
    """
    if isinstance(node, Static):
        return
    if isinstance(node, Operand | Output):
        is_wrapped = type(value) is tuple and len(value) == 1 and hasattr(value[0], "shape")
        yield node.index, value[0] if is_wrapped else value
        return
    for child, part in zip(node.children, _parts(node, value), strict=True):
        yield from match(child, part)


def _parts(node: Tree | Group, value: Any) -> Sequence[Any]:
    count = len(node.children)
    parts: Sequence[Any]
    if isinstance(node, Group):
        if isinstance(value, tuple | list):
            _check_order(getattr(value, "_fields", ()), node.names or ())
            parts = [value] if count == 1 != len(value) else value
        else:
            is_bare = count == 1 or len(leaves(node)) == 1
            parts = [value] * count if is_bare else value
    else:
        parts = _tree_parts(node.treedef, value)
    if not isinstance(parts, tuple | list):
        raise ValueError(f"expected a tuple of {count}, got {type(parts).__name__}")
    if len(parts) != count:
        raise ValueError(f"expected {count} values, got {len(parts)}")
    return parts


def _tree_parts(treedef: Any, value: Any) -> list[Any]:
    root = treedef.node_data()[0]
    if isinstance(value, dict) or not issubclass(root, tuple | list):
        return list(treedef.flatten_up_to(value))
    # Another type is sure to fail, and JAX's error prints the arrays, which is slow.
    if type(value) is root:
        with contextlib.suppress(ValueError):
            return list(treedef.flatten_up_to(value))
    return _leaves_by_position(treedef, value)


def refill(treedef: Any, value: Any) -> Any:
    """A value's leaves in another structure, which has as many."""
    if jax.tree.structure(value) == treedef:
        return value
    return treedef.unflatten(_leaves_by_position(treedef, value))


def _leaves_by_position(treedef: Any, value: Any) -> list[Any]:
    _check_order(_leaf_names(value), _leaf_names(treedef.unflatten(range(treedef.num_leaves))))
    return jax.tree.leaves(value)


def _leaf_names(value: Any) -> list[str]:
    """The fields and keys on the way to each leaf; empty for a leaf that only has a position."""
    return [
        jax.tree_util.keystr(
            tuple(key for key in path if not isinstance(key, jax.tree_util.SequenceKey)),
            simple=True,
            separator=".",
        )
        for path, _ in jax.tree.leaves_with_path(value)
    ]


def _check_order(found: Sequence[str], declared: Sequence[str]) -> None:
    """Values are paired by position, which must not contradict their names."""
    for name, expected in zip(found, declared, strict=False):
        if name and name != expected and name in declared:
            raise ValueError(f"{name} is in the place of {expected or 'another value'}")
