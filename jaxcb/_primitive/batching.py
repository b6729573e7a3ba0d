"""`vmap`: each level adds one leading batch axis to every operand and result."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.interpreters import batching

from jaxcb._model.operation import Call, Operation, Port
from jaxcb._primitive import primitive


def map_elements(
    function: Callable[[Sequence[jax.Array]], list[jax.Array]],
    operands: Sequence[jax.Array],
    batch_rank: int,
) -> list[jax.Array]:
    """Applies JAX code that is written for one batch element to operands with batch axes."""
    if batch_rank == 0:
        return function(operands)

    def inner(*values: jax.Array) -> list[jax.Array]:
        return map_elements(function, values, batch_rank - 1)

    axes = [None if operand.shape[0] == 1 else 0 for operand in operands]
    operands = [jnp.squeeze(x, 0) if x.shape[0] == 1 else x for x in operands]
    if 0 not in axes:
        return [jnp.expand_dims(result, 0) for result in inner(*operands)]
    return jax.vmap(inner, in_axes=axes)(*operands)


def _batch(
    operands: Sequence[jax.Array],
    axes: Sequence[int | None],
    *,
    operation: Operation,
    batch_rank: int,
) -> tuple[list[jax.Array], list[int]]:
    method = operation.callee.vmap_method
    if method is None:
        raise NotImplementedError(
            f"{operation}: vmap needs a vmap_method, and pure_callback got None. Pass "
            "vmap_method='sequential', or 'expand_dims' or 'broadcast_all' if it broadcasts."
        )
    pairs = list(zip(operands, axes, strict=True))
    if method == "legacy_vectorized" and isinstance(operation, Call):
        moved = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs]
        size = next(x.shape[axis] for x, axis in pairs if axis is not None)
        results = primitive.bind(_with_leading_axis(operation, moved, size), moved, 0)
    else:
        moved = [
            jnp.expand_dims(x, 0) if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs
        ]
        operation = operation.with_batch_axis([axis is not None for axis in axes])
        results = primitive.bind(operation, moved, batch_rank + 1)
    return results, [0] * len(results)


def _with_leading_axis(call: Call, operands: Sequence[jax.Array], size: int) -> Call:
    """Makes the batch axis part of the call's own shapes, absent from unmapped operands."""

    def reshaped(port: Port, shape: tuple[int, ...]) -> Port:
        return dataclasses.replace(port, shape=shape)

    return dataclasses.replace(
        call,
        operands=tuple(reshaped(p, x.shape) for p, x in zip(call.operands, operands, strict=True)),
        results=tuple(reshaped(port, (size, *port.shape)) for port in call.results),
    )


for _primitive in primitive.PRIMITIVES:
    batching.primitive_batchers[_primitive] = _batch
