"""How far each value is moved, and to which side."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from jaxcb._base.dtypes import DType

Method: TypeAlias = Literal["central", "forward", "complex"]
#: In a difference of differences, the "inner" one gives the function of the "outer" one.
Role: TypeAlias = Literal["alone", "inner", "outer"]

#: The step for a value of 1 is this power of the function's relative noise. Each balances rounding
#: against the formula's own error. The outer difference magnifies the inner one's rounding.
_EXPONENTS = {
    "central": {"alone": 1 / 3, "inner": 0.29, "outer": 2 / 9},
    "forward": {"alone": 1 / 2, "inner": 0.29, "outer": 0.275},
}


@dataclass(frozen=True)
class Scheme:
    """The kind of difference to take."""

    method: Method
    #: The user's step for a value of 1.
    step: float | None
    role: Role = "alone"

    @property
    def points(self) -> int:
        """Those of one slope, apart from the point itself. An inner slope has to be accurate."""
        return 2 if self.method == "central" or self.role == "inner" else 1

    def unit(self, epsilon: float, formula: Method | None = None) -> float:
        """The step for a value of 1, by default in the method's own formula."""
        noise = self.step ** (1 / _EXPONENTS[self.method]["alone"]) if self.step else epsilon
        return float(noise ** _EXPONENTS[formula or self.method][self.role])


class Steps(NamedTuple):
    """Has one entry for each value."""

    #: Zero for a value that is not to be moved.
    size: jax.Array
    #: 1 or -1 for a value that can move only up or only down, and otherwise 0.
    side: jax.Array
    #: Zero, unless the value is so tiny that its step is searched for, from `size` up to this.
    longest: jax.Array

    def only(self, is_moved: jax.Array) -> Steps:
        return Steps(*(jnp.where(is_moved, field, 0) for field in self))


def choose_steps(
    x: jax.Array, modulus: jax.Array, scale: jax.Array | None, scheme: Scheme, epsilon: float
) -> Steps:
    """`x` may be one part of a complex value. `epsilon` is that of the narrowest type."""
    size, zero = jnp.where(jnp.isfinite(modulus), modulus, 1), jnp.zeros_like(x)
    unit, least = scheme.unit(epsilon), jnp.finfo(x.dtype).tiny
    if scale is not None:
        return Steps(unit * scale + zero, zero, zero)

    # Below 1 the step shrinks more slowly than the value, which suits both log(x) and exp(x).
    if scheme.role == "alone" and scheme.method == "central":
        small = jnp.maximum(size ** (2 / 3), epsilon ** (1 / 4))
    else:
        small = jnp.sqrt(size)
    usual = unit * jnp.where(size == 0, 1, jnp.where(size < 1, small, size))
    is_tiny = (size > 0) & (size < epsilon ** (5 / 12 if scheme.role == "alone" else 1 / 10))
    longest = scheme.unit(epsilon, "central")
    return Steps(
        jnp.maximum(jnp.where(is_tiny, longest * size, usual), 4 * least),
        # Away from zero, so that the value stays in the domain of log(x).
        jnp.where(is_tiny, jnp.where(x < 0, -1, 1), zero),
        jnp.where(is_tiny, longest, zero),
    )


def choose_imaginary_steps(
    x: jax.Array, scale: jax.Array | None, step: float | None, narrowest: DType
) -> Steps:
    """Nothing is subtracted, so a step has only to be far below its value and above underflow."""
    limits, zero = jnp.finfo(narrowest), jnp.zeros_like(x)
    least = float(limits.tiny)
    size = jnp.where(jnp.isfinite(x) & (x != 0), jnp.abs(x), 1) if scale is None else scale + zero
    if step is None:
        short = jnp.minimum(size * float(limits.eps), least ** (1 / 3) * jnp.maximum(size, 1))
    return Steps(jnp.maximum(short if step is None else step * size, 2**10 * least), zero, zero)


def representable(steps: Steps, x: jax.Array, dtype: DType) -> Steps:
    """Rounds the steps so that adding one, or half of one, to a value of `dtype` is exact."""
    epsilon = float(jnp.finfo(dtype).eps)
    size = jnp.where(jnp.isfinite(x), jnp.abs(x), 0)
    half = jnp.maximum(steps.size / 2, 0.75 * epsilon * size)
    # Of which the spacing in the type of `x` is that of the value in its own.
    coarse = size * (epsilon / float(jnp.finfo(x.dtype).eps))
    exact = (coarse + half) - coarse
    return steps._replace(size=2 * jnp.where(jnp.isfinite(exact), exact, half))


def fit_to_bounds(steps: Steps, x: jax.Array, lower: jax.Array, upper: jax.Array) -> Steps:
    """A value near a bound moves to one side only, and less far if neither has enough room."""
    above = jnp.where(x >= upper, 0, jnp.where(jnp.isfinite(x), upper - x, jnp.inf))
    below = jnp.where(x <= lower, 0, jnp.where(jnp.isfinite(x), x - lower, jnp.inf))
    reach = jnp.maximum(steps.size, steps.longest)

    def room(side: jax.Array) -> jax.Array:
        return jnp.minimum(jnp.where(side < 0, below, above), jnp.where(side > 0, above, below))

    side = jnp.where(room(steps.side) >= reach, steps.side, jnp.where(above >= below, 1, -1))
    return Steps(jnp.minimum(steps.size, room(side)), side, jnp.minimum(steps.longest, room(side)))
