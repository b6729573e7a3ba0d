"""Turns one call of a callback into the primitive, and its results back into Python values.

Signatures, Refs, PRNG keys and `nondiff_argnames` are plain JAX around the primitive.
"""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxcb._base import _compat, dtypes
from jaxcb._model import gufunc, nodes
from jaxcb._model.native_function import NativeFunction
from jaxcb._model.nodes import Group, Node, Operand, Output
from jaxcb._model.operation import Port
from jaxcb._primitive import primitive, sharding
from jaxcb._tracing import native_dtypes, result_types, scalars
from jaxcb._tracing.arguments import Argument, Leaf, flatten, select, slots
from jaxcb._tracing.declaration import Declaration
from jaxcb._tracing.origin import Origin, Rules, TracedCall

_AVAL = operator.attrgetter("aval")


def trace_call(
    declaration: Declaration, rules: Rules | None, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """A program may have many call sites with the same types, so the first describes them all."""
    given = (*args, *kwargs.values()) if kwargs else args
    try:
        known = declaration.described(
            rules, *_compat.type_settings(), *kwargs, *map(type, given), *map(_AVAL, given)
        )
    except (AttributeError, TypeError):  # An argument is no array.
        known = []
    if known:
        bind, order, returned = known[0]
        outputs = bind(*(given if order is None else map(given.__getitem__, order)))
        is_one = type(returned) is Output
        return outputs[returned.index] if is_one else nodes.realize(returned, (), outputs)

    arguments, leaves = flatten(declaration, args, kwargs)
    split = _split(declaration, arguments, leaves)
    leaves = _with_required_dtypes(declaration, arguments, leaves)
    batch_rank = len(split.batch_shape) if split else 0
    call = _describe(declaration, rules, arguments, leaves, split)

    values = [leaf.value for leaf in leaves]
    if split:
        values = [jnp.reshape(v, shape) for v, shape in zip(values, split.shapes, strict=True)]
    for argument in arguments:
        if argument.is_in(declaration.nondiff):
            for index in argument.operands:
                values[index] = jax.lax.stop_gradient(values[index])

    outputs = primitive.bind(call, values, batch_rank)
    is_fixed = not (split or declaration.inplace or callable(declaration.result_shape_dtypes))
    if is_fixed and len(values) == len(given):
        order = _parameter_order(declaration, len(args), kwargs)
        if all(value is given[place] for value, place in zip(values, order, strict=True)):
            bind = primitive.binder(call, [*map(_AVAL, given)])
            known.append((bind, None if order == sorted(order) else order, call.origin.returned))
    if split and split.absent and declaration.signature:
        for index, core in enumerate(declaration.signature.outputs):
            axes = [batch_rank + axis for axis, dim in enumerate(core) if dim in split.absent]
            outputs[index] = jnp.squeeze(outputs[index], axes)
    for index in range(len(nodes.leaves(call.out or nodes.NONE)), len(outputs)):
        donor = call.results[index].donor
        assert donor is not None
        outputs[index] = _write_back(leaves[donor], outputs[index])
    return nodes.realize(call.origin.returned, outputs=outputs)


def _parameter_order(declaration: Declaration, count: int, keywords: Iterable[str]) -> list[int]:
    """Where each operand stands among a call's positional values, and then its keywords."""
    places = {name: place for place, name in enumerate(keywords, count)}
    found = slots(declaration, range(count), places)
    return [place for _, _, passing, place in found if passing != "default"]


def _split(
    declaration: Declaration, arguments: Sequence[Argument], leaves: Sequence[Leaf]
) -> gufunc.Split | None:
    if declaration.signature is None:
        return None
    name, cores = declaration.name, declaration.signature.inputs
    if declaration.ufunc is not None:
        cores = _traced_ufunc_cores(name, arguments, cores)
    traced = [argument for argument in arguments if argument.is_traced]
    nonempty = [argument.operands for argument in traced if argument.operands]
    # A core stands for a whole argument, or else for each of the leaves in turn.
    for groups in ([a.operands for a in traced], nonempty, [[i] for g in nonempty for i in g]):
        if len(groups) == len(cores):
            break
    else:
        raise TypeError(
            f"{name}: signature '{declaration.signature.text}' has {len(cores)} inputs, but the "
            f"call has {len(traced)} traced arguments ({', '.join(a.name for a in traced)}). "
            "List each traced argument in the signature, and make the others static."
        )
    core_of = {index: core for group, core in zip(groups, cores, strict=True) for index in group}
    operands = [(leaf.name, leaf.value.shape, core_of.get(i, ())) for i, leaf in enumerate(leaves)]
    return gufunc.split(name, declaration.signature, operands)


def _traced_ufunc_cores(
    name: str, arguments: Sequence[Argument], cores: Sequence[gufunc.Core]
) -> tuple[gufunc.Core, ...]:
    for argument, core in zip(arguments, cores, strict=True):
        # A static array would be broadcast against the axes that vmap adds.
        is_scalar = argument.constant and not core and jnp.isscalar(argument.constant.value)
        if not is_scalar and not isinstance(argument.node, Operand):
            raise TypeError(
                f"{name}: {argument.name} is neither one traced array nor a static scalar, as a "
                "ufunc needs. Pass an array, or wrap the ufunc in a function."
            )
    return tuple(core for a, core in zip(arguments, cores, strict=True) if a.is_traced)


def _with_required_dtypes(
    declaration: Declaration, arguments: Sequence[Argument], leaves: Sequence[Leaf]
) -> list[Leaf]:
    """Gives Python scalars the dtype that a ufunc or a native function expects of them."""
    required: dict[int, Any] = {}
    if loop := result_types.ufunc_dtypes(declaration, arguments, leaves):
        required = {i: dtype for a, dtype in zip(arguments, loop, strict=False) for i in a.operands}
    elif isinstance(function := declaration.callee.function, NativeFunction):
        required = native_dtypes.check_dtypes(function, declaration.callee, arguments, leaves)
    return [
        dataclasses.replace(leaf, value=scalars.convert(declaration.name, leaf, required[index]))
        if index in required and jax.typeof(leaf.value).weak_type
        else leaf
        for index, leaf in enumerate(leaves)
    ]


def _describe(
    declaration: Declaration,
    rules: Rules | None,
    arguments: tuple[Argument, ...],
    leaves: Sequence[Leaf],
    split: gufunc.Split | None,
) -> TracedCall:
    name = declaration.name
    fortran = {argument.name: declaration.is_fortran(argument.labels) for argument in arguments}
    copied = {argument.name for argument in arguments if argument.is_in(declaration.copied)}
    operands = tuple(
        Port(
            leaf.name,
            split.shapes[index][len(split.batch_shape) :] if split else leaf.value.shape,
            leaf.value.dtype,
            fortran[leaf.argument],
            copied=leaf.argument in copied,
        )
        for index, leaf in enumerate(leaves)
    )
    inputs = result_types.Inputs(arguments, leaves, operands, split)
    out, ports = result_types.declare_result(declaration, inputs)
    _apply_aliases(declaration, [operands[index] for index in inputs.traced], ports)

    writable: dict[int, Node] = {}

    def update(index: int) -> Node:
        if index in writable or index in declaration.aliases:
            raise ValueError(
                f"{name}: {operands[index].name} is updated in place twice, through inplace or "
                "input_output_aliases. Keep one."
            )
        if _compat.is_ref(ref := leaves[index].given):
            for other in writable:
                if leaves[other].given is ref:
                    raise ValueError(
                        f"{name}: {operands[other].name} and {operands[index].name} are the same "
                        "Ref, so one update would be lost. Pass two Refs, or name one in inplace=."
                    )
        writable[index] = Output(len(ports))
        ports.append(dataclasses.replace(operands[index], donor=index))
        return writable[index]

    updated = [
        nodes.substitute(select(name, "inplace", label, arguments, declaration.parameters), update)
        for label in declaration.inplace
    ]
    returned = [] if out is None else [out]
    if updated:
        returned.append(Group(tuple(updated)) if declaration.inplace_is_tuple else updated[0])

    def passed(argument: Argument) -> Node:
        return nodes.substitute(argument.node, lambda index: writable.get(index, Operand(index)))

    return TracedCall(
        callee=declaration.callee,
        operands=operands,
        results=tuple(ports),
        positional=tuple(passed(a) for a in arguments if a.passing == "position"),
        keywords=tuple((a.name, passed(a)) for a in arguments if a.passing == "keyword"),
        out=out,
        x64=dtypes.is_x64(),
        origin=Origin(
            rules=rules,
            arguments=arguments,
            returned=returned[0] if len(returned) == 1 else Group(tuple(returned)),
            nondiff=declaration.nondiff,
            refs=tuple(i for i, leaf in enumerate(leaves) if _compat.is_ref(leaf.given)),
            has_signature=split is not None,
        ),
    )


def _apply_aliases(declaration: Declaration, operands: Sequence[Port], ports: list[Port]) -> None:
    for source, target in declaration.aliases.items():
        pair = f"{declaration.name}: input_output_aliases has {source}: {target}"
        if not (0 <= source < len(operands) and 0 <= target < len(ports)):
            raise ValueError(
                f"{pair}, but the call has {len(operands)} input leaves and {len(ports)} result "
                "leaves. Count the flattened traced arguments, from 0."
            )
        first, second = (
            f"{port.dtype}{list(port.shape)} in {'F' if port.fortran else 'C'} order"
            for port in (operands[source], ports[target])
        )
        if first != second:
            raise ValueError(
                f"{pair}, but {operands[source].name} is {first} and {ports[target].name} is "
                f"{second}. Make them the same."
            )
        ports[target] = dataclasses.replace(ports[target], donor=source)


def _write_back(leaf: Leaf, value: jax.Array) -> jax.Array:
    """Gives an in-place argument's new value the type of its old one, and stores it in a Ref."""
    if value.shape == leaf.value.shape:
        value = sharding.reshard_like(value, jax.typeof(leaf.value))
    if dtypes.is_key(leaf.given):
        key = leaf.given[...] if _compat.is_ref(leaf.given) else leaf.given
        value = jax.random.wrap_key_data(value, impl=jax.random.key_impl(key))
    if _compat.is_ref(leaf.given):
        leaf.given[...] = value
    return value
