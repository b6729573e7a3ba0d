"""Slopes from a function's values along some lines through a point.

A line moves one or more *variables*, each by its own distance, and has *entries*: results that
depend on just one of those. Arrays have batch axes, an axis for the lines, and one for either.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jaxcb._autodiff.differences.evaluation import Estimate
from jaxcb._autodiff.differences.steps import Scheme, Steps


@dataclass(frozen=True)
class Lines:
    #: The entries at each of several distances of the variables, for the lines of a mask.
    sample: Callable[[Sequence[jax.Array], jax.Array], list[Estimate]]
    #: The entries at the point itself, if the formula can need them.
    base: Estimate | None
    #: Gives each entry the value of its variable.
    per_entry: Callable[[jax.Array], jax.Array]


def by_formula(lines: Lines, steps: Steps, scheme: Scheme, *, has_bounds: bool) -> Estimate:
    """Leaves out the variables whose step has to be searched for."""
    size = jnp.where(steps.longest > 0, 0, steps.size)
    far = jnp.where(steps.side < 0, -size, size)
    is_two_sided = (steps.side == 0) & (scheme.method == "central")
    distances = [far, jnp.where(is_two_sided, -far, far / 2)][: scheme.points]
    ahead, *others = lines.sample(distances, (size > 0).any(-1))

    if scheme.method == "complex":
        change, error = ahead
    elif scheme.points == 1:
        assert lines.base is not None
        change, error = ahead.value - lines.base.value, ahead.error + lines.base.error
    else:
        (near,) = others
        change, error = (ahead.value - near.value) / 2, (ahead.error + near.error) / 2
        if has_bounds or scheme.method != "central":
            assert lines.base is not None
            one_sided = 4 * (near.value - lines.base.value) - (ahead.value - lines.base.value)
            is_central = lines.per_entry(is_two_sided)
            change = jnp.where(is_central, change, one_sided)
            error = jnp.where(is_central, error, 8 * error)
    length = lines.per_entry(far)
    is_moved, length = length != 0, jnp.where(length == 0, 1, length)
    return Estimate(jnp.where(is_moved, change / length, 0), is_moved * error / jnp.abs(length))
