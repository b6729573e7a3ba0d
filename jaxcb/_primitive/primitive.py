"""The one primitive, with its types and effects."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive

from jaxcb._base import _compat
from jaxcb._model.operation import Call, Operation
from jaxcb._primitive import sharding

callback_p = Primitive("jaxcb")
#: The same for a call with `sharding=`. Its lowering must see the devices, and for that JAX
#: demands one mesh in the whole program.
placed_callback_p = Primitive("jaxcb_placed")
PRIMITIVES = (callback_p, placed_callback_p)

_NUMPY_MAX_RANK = 64


def bind(operation: Operation, operands: Sequence[jax.Array], batch_rank: int) -> list[jax.Array]:
    if batch_rank and isinstance(operation, Call):
        placement = sharding.Placement.of(list(map(jax.typeof, operands)), batch_rank)
        batches = operand_batches(operation, operands, batch_rank)
        operands = [*map(placement.spread, operands, batches)]
    operands = sharding.align(operands, batch_rank)
    return list(
        _primitive_for(operation).bind(*operands, operation=operation, batch_rank=batch_rank)
    )


def operand_batches(call: Call, operands: Sequence[Any], batch_rank: int) -> list[tuple[int, ...]]:
    """The batch shape that each operand has to be broadcast to."""
    # Each element needs its own copy of an operand that it overwrites.
    donors, batch = {port.donor for port in call.results}, batch_shape(operands, batch_rank)
    spread_all = call.callee.vmap_method == "broadcast_all"
    looped = call.loop_rank(batch_rank) if spread_all else batch_rank
    return [
        batch if index in donors else x.shape[:looped] + batch[looped:]
        for index, x in enumerate(operands)
    ]


def binder(call: Call, avals: Sequence[Any]) -> Callable[..., Sequence[jax.Array]]:
    """`bind` with no batch, for operands of these types under the current mesh."""
    if sharding.has_mesh(avals):
        return lambda *operands: bind(call, operands, 0)
    return functools.partial(_primitive_for(call).bind, operation=call, batch_rank=0)


def _primitive_for(operation: Operation) -> Primitive:
    if operation.callee.sharding is None:
        return callback_p
    _compat.lower_with_devices(placed_callback_p)
    return placed_callback_p


def batch_shape(operands: Sequence[Any], batch_rank: int) -> tuple[int, ...]:
    return tuple(
        next((operand.shape[axis] for operand in operands if operand.shape[axis] != 1), 1)
        for axis in range(batch_rank)
    )


def _abstract_eval(*avals: Any, operation: Operation, batch_rank: int) -> tuple[list[Any], Any]:
    callee = operation.callee
    if isinstance(operation, Call):
        _check_ranks(operation, batch_rank - operation.loop_rank(batch_rank))
    batch, placement = batch_shape(avals, batch_rank), sharding.Placement.of(avals, batch_rank)
    results = [placement.aval(batch + port.shape, port.dtype) for port in operation.results]
    return results, {_compat.effect(ordered=callee.ordered)} if callee.has_side_effect else set()


def _check_ranks(call: Call, visible_batch_rank: int) -> None:
    for port in (*call.operands, *call.results):
        if (rank := visible_batch_rank + len(port.shape)) > _NUMPY_MAX_RANK:
            raise ValueError(
                f"{call}: {port.name} has {rank} dimensions, and NumPy allows {_NUMPY_MAX_RANK}. "
                "Reshape it to fewer."
            )


def _prune(used: Sequence[bool], *, operation: Operation, batch_rank: int) -> tuple[Any, ...]:
    operation, kept = operation.pruned(used)
    operation, unread = operation.without_unread_operands()
    return {"operation": operation, "batch_rank": batch_rank}, kept, unread


for _primitive in PRIMITIVES:
    _compat.when_results_are_unused(_primitive, _prune)
    _primitive.multiple_results = True
    _primitive.def_effectful_abstract_eval(_abstract_eval)
