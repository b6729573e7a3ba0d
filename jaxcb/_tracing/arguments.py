"""The values of one call: which parameter each belongs to, and the arrays in it."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from inspect import Parameter
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxcb._base import _compat, dtypes
from jaxcb._model import nodes
from jaxcb._model.nodes import Node, Operand, Static
from jaxcb._model.parameters import Label, Parameters
from jaxcb._tracing.declaration import Declaration

Passing = Literal["position", "keyword", "default"]


@jax.tree_util.register_static
@dataclass(frozen=True)
class Verbatim:
    """Within a traced argument, a small value that reaches the function as it is."""

    constant: Static


@dataclass(frozen=True)
class Argument:
    """One parameter of the function, with what a call has given for it."""

    name: str
    labels: tuple[Label, ...]
    passing: Passing
    is_static: bool
    #: Its structure over the call's operands.
    node: Node
    #: What the function gets for it, if that is not an operand: a static or a default value.
    constant: Static | None = None

    @functools.cached_property
    def operands(self) -> list[int]:
        return [leaf.index for leaf in nodes.leaves(self.node)]

    @property
    def is_traced(self) -> bool:
        return self.constant is None

    def is_in(self, labels: Sequence[Label]) -> bool:
        return any(label in labels for label in self.labels)


@dataclass(frozen=True)
class Leaf:
    """One array among the arguments."""

    name: str
    argument: str
    #: As it was given: perhaps a Ref, a PRNG key or a Python scalar.
    given: Any
    value: jax.Array


def flatten(
    declaration: Declaration, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[tuple[Argument, ...], list[Leaf]]:
    """Returns the arguments in the function's order, and their leaves.

    A static value may come as a `Static` already.
    """
    if declaration.adapt is not None:
        args, kwargs = declaration.adapt(declaration, args, kwargs)
    found = list(slots(declaration, args, kwargs))
    leaves: list[Leaf] = []
    arguments: dict[str, Argument] = {}
    # Defaults come last, so that input_output_aliases counts only the leaves that were given.
    for name, labels, passing, value in sorted(found, key=lambda slot: slot[2] == "default"):
        is_static = declaration.is_static(labels, value)
        constant: Static | None = None
        if isinstance(value, Static):
            constant, value = value, value.value
        elif is_static or passing == "default":
            constant = Static(value)
        if is_static:
            _refuse_tracers(declaration, name, value)
        node: Node
        if constant is None or (not is_static and isinstance(value, float | complex)):
            # A default number gets an operand, so that rules have a tangent for it either way.
            node = _add_leaves(declaration.name, name, value, leaves)
        else:
            node = constant
        arguments[name] = Argument(name, labels, passing, is_static, node, constant)
    return tuple(arguments[slot[0]] for slot in found), leaves


def select(
    owner: str, option: str, label: Label, arguments: Sequence[Argument], parameters: Parameters
) -> Node:
    """The traced value that an option names."""
    selected = [argument for argument in arguments if label in argument.labels]
    if all(argument.is_traced for argument in selected):
        if label == parameters.rest:
            return nodes.Group(tuple(argument.node for argument in selected))
        if len(selected) == 1:
            return selected[0].node
    if (
        not selected
        and isinstance(label, str)
        and parameters.rest
        and label not in parameters.named
    ):
        raise TypeError(
            f"{owner}: {option} names {label!r}, but the function does not publish the names of "
            f"its parameters, and the call has no keyword {label}. Give its position in {option}, "
            "counted from 0, or pass it by keyword."
        )
    raise TypeError(
        f"{owner}: {option} names {label!r}, but the call gave no traced value for it. Pass an "
        "array for it, and do not make it static."
    )


def check_dtype(owner: str, name: str, dtype: Any) -> None:
    if not isinstance(dtype, np.dtype) or not (
        dtype.kind == "b" or jnp.issubdtype(dtype, jnp.number)
    ):
        raise TypeError(
            f"{owner}: {name} has dtype {dtype}, which is not a numeric type. Use one that is; "
            "for a PRNG key, the uint32 of jax.random.key_data."
        )
    if dtypes.packed_bits(dtype) not in (None, 2, 4):
        raise TypeError(
            f"{owner}: {name} has dtype {dtype}, which XLA packs and cannot unpack into bytes. "
            "Convert it with .astype() to a type of 8 bits or more."
        )


@functools.lru_cache(64)
def float0_array(shape: tuple[int, ...]) -> Static:
    """JAX's tangent of an integer. It has no bytes, so it needs no buffer."""
    return Static(np.zeros(shape, jax.dtypes.float0))


def slots(
    declaration: Declaration, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Iterator[tuple[str, tuple[Label, ...], Passing, Any]]:
    """The name, labels, passing and value of each argument, in the function's order."""
    name, parameters = declaration.name, declaration.parameters
    if parameters.takes_out and "out" in kwargs:
        raise TypeError(
            f"{name}: got out=, but XLA provides that buffer. Leave it out and use the value "
            f"that the call returns, or call {name}.__wrapped__ on NumPy arrays."
        )
    try:
        bound = parameters.public.bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(f"{name}: {error}. Call it as {name}{parameters.public}.") from None

    by_position = parameters.positional[: len(bound.args)]
    for key, parameter in parameters.public.parameters.items():
        if parameter.kind is Parameter.VAR_POSITIONAL:
            for offset, value in enumerate(bound.arguments.get(key, ())):
                labels = parameters.labels(len(parameters.positional) + offset)
                yield f"{key}[{offset}]", labels, "position", value
        elif parameter.kind is Parameter.VAR_KEYWORD:
            for keyword, value in sorted(bound.arguments.get(key, {}).items()):
                yield keyword, parameters.labels(keyword), "keyword", value
        elif key in bound.arguments:
            yield key, (key,), "position" if key in by_position else "keyword", bound.arguments[key]
        else:
            yield key, (key,), "default", parameter.default


def _add_leaves(owner: str, argument: str, value: Any, leaves: list[Leaf]) -> Node:
    found, treedef = jax.tree.flatten_with_path(value, lambda part: type(part) is Verbatim)
    children: list[Node] = []
    for path, given in found:
        if type(given) is Verbatim:
            children.append(given.constant)
            continue
        if dtypes.is_float0(given):
            children.append(float0_array(given.shape))
            continue
        name = argument + jax.tree_util.keystr(path)
        children.append(Operand(len(leaves)))
        leaves.append(Leaf(name, argument, given, _as_array(owner, argument, name, given)))
    return nodes.tree(treedef, children)


def _as_array(owner: str, argument: str, name: str, given: Any) -> jax.Array:
    value = given[...] if _compat.is_ref(given) else given
    try:
        dtype = jax.typeof(value).dtype
    except (TypeError, ValueError, OverflowError, AttributeError):
        raise TypeError(
            f"{owner}: {name} is {type(given).__name__} {given!r:.60}, which JAX cannot trace as "
            f"an array. Convert it, or pass it through untouched with static_argnames={argument!r} "
            "or a closure."
        ) from None
    if dtypes.is_key(value):
        return jax.random.key_data(value)
    check_dtype(owner, name, dtype)
    # In a gradient outside jit, converting a tracer would copy its values.
    return value if isinstance(value, jax.Array) else jnp.asarray(value)


def _refuse_tracers(declaration: Declaration, name: str, value: Any) -> None:
    try:
        contents = jax.tree.leaves(value)
    except (TypeError, ValueError, RecursionError):  # Not every object is a valid pytree.
        return
    if not any(isinstance(leaf, jax.core.Tracer) for leaf in contents):
        return
    if name == declaration.receiver:
        remedy = (
            "A method's object is static. Declare the callback outside the class, on a function "
            f"whose first parameter is not called {name}, and pass the object to it as a pytree"
        )
    else:
        remedy = "Remove it from static_argnames, or make it static in the enclosing jax.jit too"
    raise TypeError(
        f"{declaration.name}: the static argument {name} holds a traced value. {remedy}."
    )
