"""The derivative along a direction.

One step cannot serve values of very different sizes, or at opposite bounds. So the direction is
split into *bands* of values that can move together, and ordinary inputs are one band.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxcb._autodiff.differences import flat
from jaxcb._autodiff.differences.evaluation import Estimate
from jaxcb._autodiff.differences.steps import Scheme, Steps
from jaxcb._base.dtypes import DType

#: A random direction has components this much smaller than others, which need no band of their own.
_ORDINARY_SPREAD = 2.0**15


class Slack(NamedTuple):
    """The factors by which each value's offset may fall short of its step."""

    own: jax.Array
    #: For a value whose step is not small beside it.
    most: jax.Array


def slack_of(x: jax.Array, steps: Steps, scheme: Scheme, narrowest: DType) -> Slack:
    limits, size = jnp.finfo(narrowest), steps.size
    if scheme.method == "complex":
        own = jnp.maximum(size / float(limits.tiny) ** (2 / 3), 1)
        return Slack(own, jnp.full_like(own, jnp.inf))
    # Falling short by this factor loses half of the digits that the full step gives.
    epsilon = float(limits.eps)
    most = max(min(scheme.unit(epsilon) / epsilon, epsilon ** (-2 / 3)), 1) ** 0.5
    relative = size / jnp.where(jnp.isfinite(x) & (x != 0), jnp.abs(x), size + (size == 0))
    # The formula of a search rounds eight times as much.
    limit = jnp.where(steps.longest > 0, max(most / 8, 1), jnp.full_like(size, most))
    return Slack(jnp.clip(relative / (epsilon * most), 1, limit), limit)


def over_bands(
    slopes_along: Callable[[jax.Array, Steps], Estimate],
    tangent: jax.Array,
    steps: Steps,
    slack: Slack,
    zeros: Estimate,
) -> Estimate:
    """Adds up the bands. Each batch element has its own, and one loop serves them together."""
    rank, like = tangent.ndim - 1, [tangent, steps.size]

    def add_band(state: tuple[jax.Array, Estimate]) -> tuple[jax.Array, Estimate]:
        left, total = state
        band, own = _next_band(left, steps, slack)
        norm = _largest(jnp.abs(band))
        found = slopes_along(band / jnp.where(norm == 0, 1, norm), own)
        total = Estimate(total.value + norm * found.value, total.error + norm * found.error)
        return placed(left - band, total)

    def placed(left: jax.Array, total: Estimate) -> tuple[jax.Array, Estimate]:
        return flat.placed(left, like, rank), flat.placed(total, [*like, *zeros], rank)

    # No point lies in such a direction.
    is_finite = jnp.isfinite(tangent).all(-1, keepdims=True)
    first = placed(jnp.where(is_finite & (steps.size > 0), tangent, 0), zeros)
    _, total = jax.lax.while_loop(lambda state: state[0].any(), add_band, first)
    return Estimate(jnp.where(is_finite, total.value, jnp.nan), total.error)


def _next_band(left: jax.Array, steps: Steps, slack: Slack) -> tuple[jax.Array, Steps]:
    """A part of the tangent `left`, and its step when scaled to a largest component of 1."""
    is_left, is_tiny = left != 0, steps.longest > 0
    is_eligible = is_left & (is_tiny != _largest(is_left & ~is_tiny))
    heading = jnp.where(is_eligible, steps.side * jnp.sign(left), 0)
    side = jnp.where(_largest(heading > 0), 1, jnp.where(_largest(heading < 0), -1, 0))
    is_eligible &= heading * side >= 0

    def reaches(lengths: jax.Array, is_moved: jax.Array) -> jax.Array:
        """How far the scaled direction can go until each value has moved by its length."""
        sizes = jnp.where(is_moved, jnp.abs(left), 0)
        shares = sizes / jnp.where(is_moved, _largest(sizes), 1)
        return jnp.where(shares > 0, lengths / jnp.where(shares > 0, shares, 1), jnp.inf)

    # The value that is nearest its step sets the pace, and the others fall short of theirs.
    reach = reaches(steps.size, is_eligible)
    least = _smallest(reach)
    pace = _largest(jnp.where(reach <= least, steps.size, 0))
    is_alike = (steps.size <= slack.most * pace) & (2 * slack.own > slack.most)
    allowed = jnp.where(is_alike, jnp.maximum(slack.most, _ORDINARY_SPREAD), slack.own)
    # With a margin, so that however XLA rounds, one value does move and the loop ends.
    is_moved = is_eligible & ~(reach > least * allowed * (1 + 4 * jnp.finfo(left.dtype).eps))

    own = [_smallest(reaches(lengths, is_moved)) for lengths in (steps.size, steps.longest)]
    band_steps = Steps(own[0], side.astype(left.dtype), own[1]).only(_largest(is_moved))
    return jnp.where(is_moved, left, 0), band_steps


def _largest(values: jax.Array) -> jax.Array:
    """For values that are not negative."""
    return values.max(-1, keepdims=True, initial=values.dtype.type(0))


def _smallest(values: jax.Array) -> jax.Array:
    return values.min(-1, keepdims=True, initial=jnp.inf)
