"""Slopes from a function's values along some lines through a point.

A line moves one or more *variables*, each by its own distance, and has *entries*: results that
depend on just one of those. Arrays have batch axes, an axis for the lines, and one for either.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxcb._autodiff.differences import flat
from jaxcb._autodiff.differences.evaluation import Estimate
from jaxcb._autodiff.differences.steps import Scheme, Steps
from jaxcb._primitive.masking import any_within

#: Each costs two calls.
_SEARCH_ROUNDS = 4
#: Factors between steps. They are no simple fractions, so that the roundings differ.
_NEAR, _AGAIN = 0.41421356, 1.73205081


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


class _Best(NamedTuple):
    """The best slope so far of each entry."""

    slope: jax.Array
    rounding: jax.Array
    #: The rounding, and how far the function is from a straight line.
    doubt: jax.Array
    is_open: jax.Array


def by_search(lines: Lines, steps: Steps, scheme: Scheme, epsilon: float) -> Estimate:
    """Starts from a step in proportion to the value, which 1/x needs and exp(x) cannot feel.

    A step that seems good is confirmed by a second of like size, and any other grows.
    """
    base = lines.base
    assert base is not None
    rank = steps.size.ndim - 2
    unit = scheme.unit(epsilon, "central")
    tolerance = unit**1.8 if scheme.role == "inner" else unit
    growth = epsilon ** (-1 / 3 if scheme.role == "outer" else -1 / 2)
    is_tiny = (steps.longest > 0) & (steps.size > 0)

    def any_of_line(flags: jax.Array) -> jax.Array:
        return any_within(flags.any(-1), steps.size.shape[:rank])

    State = tuple[jax.Array, jax.Array, jax.Array, _Best]

    def improve(state: State) -> State:
        done, length, is_again, best = state
        far = jnp.where(is_tiny, steps.side * length, 0)
        near, ahead = lines.sample([_NEAR * far, far], any_of_line(best.is_open))
        found = _one_sided(base, near, ahead, lines.per_entry(jnp.where(is_tiny, far, 1)))
        best = _better(best, found, done == 0, is_again[..., None], tolerance)
        best = best._replace(is_open=best.is_open & lines.per_entry(length < steps.longest))

        size = jnp.abs(best.slope)
        seems_good = (best.doubt < 4 * unit * size) & (best.rounding < tolerance * size)
        is_again = (done == 0) & ~any_of_line(best.is_open & ~seems_good)
        # The last round reaches the longest step, however tiny the value.
        floor = steps.longest * growth ** (done + 2.0 - _SEARCH_ROUNDS).astype(length.dtype)
        grown = jnp.maximum(length * growth, floor)
        length = jnp.where(is_again[..., None], length * _AGAIN, grown)
        return placed((done + 1, jnp.minimum(length, steps.longest), is_again, best))

    def placed(state: State) -> State:
        of_lines = flat.placed(state[1:3], [steps.size], rank)
        return state[0], *of_lines, flat.placed(state[3], [steps.size, base.value], rank)

    is_open = lines.per_entry(is_tiny) | jnp.zeros_like(base.value, bool)
    zero = jnp.zeros_like(is_open, base.value.dtype)
    first = jnp.int32(0), steps.size, is_tiny.any(-1) & False, _Best(zero, zero, zero, is_open)
    *_, best = jax.lax.while_loop(
        lambda state: (state[0] < _SEARCH_ROUNDS) & state[3].is_open.any(), improve, placed(first)
    )
    return Estimate(best.slope, best.rounding)


def _one_sided(base: Estimate, near: Estimate, far: Estimate, length: jax.Array) -> _Best:
    short, long = (near.value - base.value) / _NEAR, far.value - base.value
    slope = (short - _NEAR * long) / (1 - _NEAR) / length
    rounding = ((near.error + base.error) / _NEAR + far.error) / jnp.abs(length)
    return _Best(slope, rounding, rounding + jnp.abs((long - short) / length), jnp.isfinite(slope))


def _better(
    known: _Best, found: _Best, is_first: jax.Array, is_again: jax.Array, tolerance: float
) -> _Best:
    """A longer step rounds less, so its slope is taken unless it contradicts the known one."""
    gap, size = jnp.abs(found.slope - known.slope), jnp.abs(known.slope)
    # Rounded values can lie on a line by chance, but their error is at most the root of its doubt.
    chance = jnp.sqrt(known.doubt / jnp.where(size == 0, 1, size))
    was_chance = (gap <= 2 * chance * size) & (found.doubt <= chance * jnp.abs(found.slope))
    fits = (size == 0) | is_again | (gap <= 4 * known.doubt) | was_chance
    is_taken = known.is_open & (is_first | (found.is_open & fits))
    is_confirmed = gap + found.rounding < tolerance * size
    return _Best(
        jnp.where(is_taken, found.slope, known.slope),
        jnp.where(is_taken, found.rounding, known.rounding),
        jnp.where(is_taken, found.doubt + jnp.where(is_again, gap, 0), known.doubt),
        is_taken & found.is_open & ~is_confirmed,
    )
