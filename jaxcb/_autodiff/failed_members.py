"""Under `nan_on`, a failed batch element has a derivative of NaN, or of zero where it is masked.

A rule may give a finite number at a point where the function has failed, and zero times NaN is NaN.
So jaxcb decides both cases itself. A call's tangents pass through `Flag` on their way to its rules,
and what comes back passes through `Settle`. The two are each other's transposes, so reverse mode
flags the cotangents, and settles each element before a shared argument's are summed.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from jaxcb._autodiff.rule import Derivative, Point
from jaxcb._autodiff.values import Values, conform, inexact, zeros
from jaxcb._base import dtypes
from jaxcb._model.operation import Port
from jaxcb._primitive import primitive
from jaxcb._tracing.origin import TracedCall

# It is floating, so that JAX carries it along with the tangents. It is never negative.
_FLAG = Port("whether the direction is nonzero", (), np.dtype(np.float32))


@dataclass(frozen=True)
class BatchMembers:
    """The batch elements of one operation, and which of them have failed."""

    call: TracedCall
    operands: Sequence[jax.Array]
    batch_rank: int
    failed: jax.Array

    @classmethod
    def at(cls, point: Point) -> BatchMembers:
        """Finds the failed elements, which have nothing but NaN in their floating results."""
        call, rank = point.call, point.batch_rank
        results = [point.results[index] for index in inexact(call.results)]
        checks = [jnp.isnan(y).all(range(rank, y.ndim)) for y in results if 0 not in y.shape[rank:]]
        if not checks:
            return cls.of(call, point.operands, rank)
        return cls(call, point.operands, rank, functools.reduce(operator.and_, checks))

    @classmethod
    def of(cls, call: TracedCall, operands: Sequence[jax.Array], batch_rank: int) -> BatchMembers:
        """For a derivative, whose results do not show whether the function itself has failed."""
        return cls(call, operands, batch_rank, jnp.zeros((1,) * batch_rank, bool))

    def settled(self, derivative: Callable[[Values], Values], tangents: Values) -> Values:
        """Applies a derivative to tangents, between a `Flag` and a `Settle`."""
        tangents, flag = self._flagged(tangents)
        flag *= _moves(self.call, self.batch_rank)(self.failed, *self.operands)
        return {
            index: _settle(self.call, change, flag, self.failed, self.batch_rank)
            for index, change in derivative(tangents).items()
        }

    def held_still(self) -> list[jax.Array]:
        """The operands for a rule in JAX code, whose own derivative is NaN for a failed element."""

        def held(x: jax.Array) -> jax.Array:
            failed = jnp.expand_dims(self.failed, range(self.batch_rank, x.ndim))
            return jnp.where(failed, jax.lax.stop_gradient(x), x)

        spread = conform(dict(enumerate(self.operands)), self.operands, self.batch_rank)
        pairs = enumerate(self.operands)
        return [held(spread[i]) if dtypes.is_inexact(x.dtype) else x for i, x in pairs]

    def _flagged(self, tangents: Values) -> tuple[Values, jax.Array]:
        pairs = {
            index: _flag(self.call, tangent, self.failed, self.batch_rank)
            for index, tangent in conform(tangents, self.operands, self.batch_rank).items()
        }
        first, *rest = (flag for _, flag in pairs.values())
        return {index: tangent for index, (tangent, _) in pairs.items()}, sum(rest, first)


def _moves(call: TracedCall, batch_rank: int) -> Callable[..., jax.Array]:
    """Ones, whose derivatives flag a change of the operands. That gives NaN in every order."""

    @jax.custom_jvp
    def ones(failed: jax.Array, *operands: jax.Array) -> jax.Array:
        one = jnp.ones((1,) * batch_rank, _FLAG.dtype)
        return conform({0: one}, operands, batch_rank)[0]

    @functools.partial(ones.defjvp, symbolic_zeros=True)
    def _(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[jax.Array, jax.Array]:
        failed, *operands = primals
        moved = {i: t for i, t in enumerate(tangents[1:]) if type(t) is not SymbolicZero}
        moved = {i: t for i, t in moved.items() if not dtypes.is_float0(t)}
        value = ones(*primals)
        if not moved:
            return value, jnp.zeros_like(value)
        return value, value * BatchMembers(call, operands, batch_rank, failed)._flagged(moved)[1]

    return ones


def _port(value: jax.Array, batch_rank: int) -> Port:
    return Port("a derivative", value.shape[batch_rank:], value.dtype)


def _flag(call: TracedCall, value: Any, failed: Any, batch_rank: int) -> list[jax.Array]:
    return primitive.bind(Flag(call, _port(value, batch_rank)), [value, failed], batch_rank)


def _settle(call: TracedCall, value: Any, flag: Any, failed: Any, batch_rank: int) -> jax.Array:
    operation = Settle(call, _port(value, batch_rank))
    return primitive.bind(operation, [value, flag, failed], batch_rank)[0]


@dataclass(frozen=True)
class Guard(Derivative):
    """A base for `Flag` and `Settle`. The last operand says which elements have failed."""

    call: TracedCall
    port: Port

    def _settled(self, linear: Values, failed: jax.Array, batch_rank: int) -> jax.Array:
        value, flag = (
            linear[position] if position in linear else zeros(port, batch_rank)
            for position, port in enumerate((self.port, _FLAG))
        )
        return _settle(self.call, value, flag, failed, batch_rank)


class Flag(Guard):
    """Gives a value back, with zeros for failed elements; and 1 where it was not all zeros."""

    @property
    def results(self) -> tuple[Port, ...]:
        return self.port, _FLAG

    def expand(self, operands: Sequence[jax.Array], batch_rank: int) -> Sequence[jax.Array]:
        value, failed = operands
        axes = range(batch_rank, value.ndim)
        kept = jnp.where(jnp.expand_dims(failed, axes), jnp.zeros((), value.dtype), value)
        flag = jnp.any(value != 0, axes).astype(_FLAG.dtype)
        return [*conform({0: kept, 1: flag}, operands, batch_rank).values()]

    def jvp(self, operands: Sequence[jax.Array], tangents: Values, batch_rank: int) -> Values:
        return dict(enumerate(_flag(self.call, tangents[0], operands[1], batch_rank)))

    def transpose(
        self, known: Values, unknown: list[int], cotangents: Values, batch_rank: int
    ) -> Values:
        return {0: self._settled(cotangents, known[1], batch_rank)}


class Settle(Guard):
    """Where its flag is set, a failed element becomes NaN. Where not, NaN becomes zero."""

    @property
    def results(self) -> tuple[Port, ...]:
        return (self.port,)

    def expand(self, operands: Sequence[jax.Array], batch_rank: int) -> Sequence[jax.Array]:
        value, flag, failed = operands
        axes = range(batch_rank, value.ndim)
        is_still, failed = jnp.expand_dims(flag == 0, axes), jnp.expand_dims(failed, axes)
        nan = complex(np.nan, np.nan) if dtypes.is_complex(value.dtype) else np.nan
        value = jnp.where(failed, np.array(nan, value.dtype), value)
        value = jnp.where(is_still & jnp.isnan(value), jnp.zeros((), value.dtype), value)
        return [conform({0: value}, operands, batch_rank)[0]]

    def jvp(self, operands: Sequence[jax.Array], tangents: Values, batch_rank: int) -> Values:
        return {0: self._settled(tangents, operands[2], batch_rank)}

    def transpose(
        self, known: Values, unknown: list[int], cotangents: Values, batch_rank: int
    ) -> Values:
        return dict(enumerate(_flag(self.call, cotangents[0], known[2], batch_rank)))
