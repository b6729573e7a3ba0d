"""Under `nan_on`, a failed batch element whose direction is all zeros has a derivative of zero.

Zero times NaN is NaN, whichever rule multiplies them. So a call's tangents pass through `Flag` on
their way to its rules, and what comes back passes through `Clear`. The two are each other's
transposes, so reverse mode flags the cotangents, and clears before a shared argument's are summed.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from jaxcb._autodiff.rule import Derivative
from jaxcb._autodiff.values import Values, conform
from jaxcb._model.operation import Port
from jaxcb._primitive import primitive
from jaxcb._tracing.origin import TracedCall

# It is floating, so that JAX carries it along with the tangents.
_FLAG = Port("whether the direction is nonzero", (), np.dtype(np.float32))


def flagged(
    call: TracedCall, tangents: Values, operands: Sequence[jax.Array], batch_rank: int
) -> tuple[Values, jax.Array]:
    pairs = {
        index: _flag(call, tangent, batch_rank)
        for index, tangent in conform(tangents, operands, batch_rank).items()
    }
    first, *rest = (flag for _, flag in pairs.values())
    return {index: tangent for index, (tangent, _) in pairs.items()}, sum(rest, first)


def cleared(call: TracedCall, changes: Values, flag: jax.Array, batch_rank: int) -> Values:
    return {index: _clear(call, [change, flag], batch_rank) for index, change in changes.items()}


def _port(value: jax.Array, batch_rank: int) -> Port:
    return Port("a derivative", value.shape[batch_rank:], value.dtype)


def _flag(call: TracedCall, value: jax.Array, batch_rank: int) -> list[jax.Array]:
    return primitive.bind(Flag(call, _port(value, batch_rank)), [value], batch_rank)


def _clear(call: TracedCall, operands: Sequence[jax.Array], batch_rank: int) -> jax.Array:
    return primitive.bind(Clear(call, _port(operands[0], batch_rank)), operands, batch_rank)[0]


@dataclass(frozen=True)
class Flag(Derivative):
    """Gives a value back, with 1 for each batch element in which it is not all zeros."""

    call: TracedCall
    port: Port

    @property
    def results(self) -> tuple[Port, ...]:
        return self.port, _FLAG

    def expand(self, operands: Sequence[jax.Array], batch_rank: int) -> Sequence[jax.Array]:
        (value,) = operands
        return value, jnp.any(value != 0, range(batch_rank, value.ndim)).astype(_FLAG.dtype)

    def jvp(self, operands: Sequence[jax.Array], tangents: Values, batch_rank: int) -> Values:
        return dict(enumerate(_flag(self.call, tangents[0], batch_rank)))

    def transpose(
        self, known: Values, unknown: list[int], cotangents: Values, batch_rank: int
    ) -> Values:
        if len(cotangents) < 2:
            return {0: cotangents[0]} if 0 in cotangents else {}
        return {0: _clear(self.call, [cotangents[0], cotangents[1]], batch_rank)}


@dataclass(frozen=True)
class Clear(Derivative):
    """Takes a value and flags. Where none is set, the value's NaNs become zeros."""

    call: TracedCall
    port: Port

    @property
    def results(self) -> tuple[Port, ...]:
        return (self.port,)

    def expand(self, operands: Sequence[jax.Array], batch_rank: int) -> Sequence[jax.Array]:
        value, *flags = operands
        is_still = jnp.expand_dims(sum(flags) == 0, range(batch_rank, value.ndim))
        return [jnp.where(is_still & jnp.isnan(value), jnp.zeros((), value.dtype), value)]

    def jvp(self, operands: Sequence[jax.Array], tangents: Values, batch_rank: int) -> Values:
        if 0 not in tangents:
            return {}
        return {0: _clear(self.call, [*tangents.values(), *operands[1:]], batch_rank)}

    def transpose(
        self, known: Values, unknown: list[int], cotangents: Values, batch_rank: int
    ) -> Values:
        value, flag = _flag(self.call, cotangents[0], batch_rank)
        return {position: flag if position else value for position in unknown}
