"""Calls that run for only some elements of a batch."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxcb._model.operation import LOOPED_METHODS, Call, Port
from jaxcb._primitive import primitive

_MASK = Port("the mask", (), np.dtype(bool))


def bind_where(
    call: Call, operands: Sequence[jax.Array], mask: jax.Array, batch_rank: int
) -> list[jax.Array]:
    """Gives zeros for the elements where `mask` is false, and the function never sees them.

    `mask` has only batch axes. The call cannot be differentiated, and a vectorised one must not
    gain more batch axes, so this is for an operation's `expand`.
    """
    masked = dataclasses.replace(
        call.without_origin(), operands=(*call.operands, _MASK), mask=len(call.operands)
    )
    if call.callee.vmap_method in LOOPED_METHODS or mask.size <= 1:
        return primitive.bind(masked, [*operands, mask], batch_rank)

    # A vectorised function takes a whole batch, so a wanted element stands in for the others.
    first = jnp.unravel_index(jnp.argmax(mask), mask.shape)

    def filled(x: jax.Array) -> jax.Array:
        if all(size == 1 for size in x.shape[:batch_rank]):
            return x
        x = jnp.broadcast_to(x, jnp.broadcast_shapes(x.shape, _over(mask, x).shape))
        stand_in = x
        for axis, size in enumerate(mask.shape):
            if size != 1:
                stand_in = jax.lax.dynamic_index_in_dim(stand_in, first[axis], axis)
        return _where(mask, x, stand_in)

    results = primitive.bind(masked, [*map(filled, operands), mask], batch_rank)
    return [_where(mask, result, jnp.zeros((), result.dtype)) for result in results]


def _over(mask: jax.Array, value: jax.Array) -> jax.Array:
    return jnp.expand_dims(mask, range(mask.ndim, value.ndim))


def _where(mask: jax.Array, value: jax.Array, other: jax.Array) -> jax.Array:
    return jnp.where(_over(mask, value), value, other)
