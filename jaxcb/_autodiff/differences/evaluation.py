"""Evaluates a function at many points, in one batch where that pays."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from jaxcb._autodiff.differences import flat
from jaxcb._autodiff.values import Values
from jaxcb._model.operation import LOOPED_METHODS, Callee
from jaxcb._tracing.origin import TracedCall

#: The size of the arrays that the function is given at once. Several are live together.
_BATCH_BYTES = 16 * 2**20


class Estimate(NamedTuple):
    value: jax.Array
    #: How far rounding can have changed it.
    error: jax.Array


#: From operands, a mask of the batch elements that are wanted and the batch rank, to flat results.
MaskedFunction: TypeAlias = Callable[[Sequence[jax.Array], jax.Array, int], Estimate]


def can_batch(call: TracedCall, moved: Collection[int]) -> bool:
    """Whether there is a gain in giving the function many points at once, and no risk."""
    method = call.callee.vmap_method
    if method in LOOPED_METHODS:
        return method == "parallel" or call.callee.executor is not None
    # Without a signature, a new leading axis makes NumPy misalign arguments of different ranks.
    ranks = {
        len(port.shape)
        for index, port in enumerate(call.operands)
        if port.shape or index in moved or method != "expand_dims"
    }
    return call.origin.has_signature or len(ranks) <= 1


@dataclass(frozen=True)
class Evaluator:
    """A function of some of its operands, with the others held fixed."""

    function: MaskedFunction
    operands: Sequence[jax.Array]
    batch_rank: int
    is_batched: bool

    def at(self, moved: Values, mask: jax.Array) -> Estimate:
        """These, and the result, have an axis for the points after their batch axes."""
        rank = self.batch_rank
        mask = jnp.moveaxis(mask, rank, 0)
        moved = {position: jnp.moveaxis(x, rank, 0) for position, x in moved.items()}
        if self.is_batched:
            operands = [moved[p] if p in moved else x[None] for p, x in enumerate(self.operands)]
            found = self.function(operands, mask, rank + 1)
            return Estimate(*(jnp.moveaxis(part, 0, rank) for part in found))

        def one(point: int) -> Estimate:
            operands = [moved[p][point] if p in moved else x for p, x in enumerate(self.operands)]
            return self.function(operands, mask[point], rank)

        each = zip(*map(one, range(len(mask))), strict=True)
        return Estimate(*(jnp.stack(parts, rank) for parts in each))

    def most_points(self, callee: Callee, moved: Collection[int], numbers: int) -> int:
        """How many fit in a batch, if each has so many `numbers` in its inputs and results."""
        if not self.is_batched:
            return 1
        rank, method = self.batch_rank, callee.vmap_method
        batch = jnp.broadcast_shapes(*(x.shape[:rank] for x in self.operands))
        size = 8 * numbers * math.prod(batch)
        for position, x in enumerate(self.operands):
            is_mapped = math.prod(x.shape[:rank]) > 1
            is_repeated = method == "broadcast_all" or (method == "expand_dims" and is_mapped)
            if is_repeated and position not in moved:
                size += math.prod(batch + x.shape[rank:]) * x.dtype.itemsize
        return max(_BATCH_BYTES // max(size, 1), 1)


def rounded(results: Sequence[jax.Array], batch_rank: int, dtype: jnp.dtype) -> Estimate:
    """For results whose only error is that of their own types."""
    values = [flat.flatten([result], batch_rank, dtype) for result in results]
    epsilons = [float(jnp.finfo(result.dtype).eps) for result in results]
    errors = [epsilon * jnp.abs(value) for epsilon, value in zip(epsilons, values, strict=True)]
    return Estimate(flat.join(values), flat.join(errors))
