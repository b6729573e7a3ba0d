"""Calls that run for only some elements of a batch."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from jaxcb._model.operation import LOOPED_METHODS, Call, Operation, Port
from jaxcb._primitive import primitive, sharding

_MASK = Port("the mask", (), np.dtype(bool))


def bind_where(
    operation: Operation, operands: Sequence[jax.Array], mask: jax.Array, batch_rank: int
) -> list[jax.Array]:
    """Gives zeros for the elements where `mask` is false, and no function ever sees them.

    `mask` has only batch axes. The call cannot be differentiated, and a vectorised one must not
    gain more batch axes, so this is for an operation's `expand`.
    """
    if operation.callee.vmap_method in LOOPED_METHODS or mask.size <= 1:
        if isinstance(operation, Call):
            return _bind_call(operation, operands, mask, batch_rank)
        results = _expand(operation, operands, mask, batch_rank)
    else:
        # A vectorised function takes a whole batch, so a wanted element stands in for the others.
        filled = [_with_stand_in(x, mask) for x in operands]
        results = bind_where(operation, filled, mask.any(keepdims=True), batch_rank)
    return [_where(mask, result, 0) for result in results]


def _bind_call(
    call: Call, operands: Sequence[jax.Array], mask: jax.Array, batch_rank: int
) -> list[jax.Array]:
    if call.mask is not None:
        combined = [x & mask if index == call.mask else x for index, x in enumerate(operands)]
        return primitive.bind(call, combined, batch_rank)
    masked = dataclasses.replace(
        call.without_origin(), operands=(*call.operands, _MASK), mask=len(call.operands)
    )
    return primitive.bind(masked, [*operands, mask], batch_rank)


def _expand(
    operation: Operation, operands: Sequence[jax.Array], mask: jax.Array, batch_rank: int
) -> list[jax.Array]:
    """Masks the operations that it is made of, apart from any inside a loop."""
    closed = jax.make_jaxpr(lambda *values: operation.expand(values, batch_rank))(*operands)
    jaxpr = closed.jaxpr
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *operands], strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else known[atom]

    for equation in jaxpr.eqns:
        values = [*map(read, equation.invars)]
        if equation.primitive in primitive.PRIMITIVES:
            own, rank = equation.params["operation"], equation.params["batch_rank"]
            # A result must keep its shape, so an element that is shared runs if any needs it.
            wanted = jnp.expand_dims(mask, range(rank - batch_rank))
            values = [*map(jnp.asarray, values)]
            results = bind_where(
                own, values, any_within(wanted, primitive.batch_shape(values, rank)), rank
            )
        else:
            found = equation.primitive.bind(
                *values, **equation.primitive.get_bind_params(equation.params)
            )
            results = found if equation.primitive.multiple_results else [found]
        known.update(zip(equation.outvars, results, strict=True))
    return [*map(read, jaxpr.outvars)]


def any_within(flags: jax.Array, shape: Sequence[int]) -> jax.Array:
    """Reduces the leading axes along which `shape` has size 1."""
    return flags.any([axis for axis, size in enumerate(shape) if size == 1], keepdims=True)


def _with_stand_in(x: jax.Array, mask: jax.Array) -> jax.Array:
    """Picks it by a reduction and not by an index, which a sharded batch would refuse."""
    if all(size == 1 for size in x.shape[: mask.ndim]):
        return x
    order = jnp.arange(mask.size, dtype=np.int32).reshape(mask.shape)
    first = _where(order == _where(mask, order, mask.size).min(), x, 0)
    axes = [axis for axis, size in enumerate(mask.shape) if size != 1]
    return _where(mask, x, first.sum(axes, x.dtype, keepdims=True))


def _where(mask: jax.Array, value: jax.Array, other: jax.Array | int) -> jax.Array:
    other = jnp.asarray(other, value.dtype)
    given = [jnp.expand_dims(mask, range(mask.ndim, value.ndim)), value]
    given.append(jnp.expand_dims(other, range(value.ndim - other.ndim)))
    placement = sharding.Placement.of([*map(jax.typeof, given)], mask.ndim)
    batch = primitive.batch_shape(given, mask.ndim)
    mask, value, other = sharding.align([placement.spread(x, batch) for x in given], mask.ndim)
    return jnp.where(mask, value, other)
