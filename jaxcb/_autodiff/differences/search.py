"""Slopes in a tiny value, whose right step depends on the function.

The search starts from a step in proportion to the value, which 1/x needs and exp(x) cannot feel.
A step that seems good is tried again at a like size, and any other grows. The difficulty is that
rounding need not show in a value's size, as in exp(x) - 1, so a short step can give mere noise.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxcb._autodiff.differences import flat
from jaxcb._autodiff.differences.evaluation import Estimate
from jaxcb._autodiff.differences.slopes import Lines
from jaxcb._autodiff.differences.steps import Scheme, Steps
from jaxcb._primitive.masking import any_within

#: Each costs two calls.
_ROUNDS = 4
#: Factors between steps. They are no simple fractions, so that the roundings differ.
_NEAR, _OUTER_NEAR, _AGAIN = 0.41421356, 0.38196601, 1.73205081


class _Trial(NamedTuple):
    """What one step has given for each entry."""

    slope: jax.Array
    rounding: jax.Array
    #: The rounding, and how far the function is from a straight line.
    doubt: jax.Array
    #: How much the value has changed.
    change: jax.Array
    #: About how likely it is that noise would fit as well.
    luck: jax.Array

    @property
    def relative_doubt(self) -> jax.Array:
        return _fraction(self.doubt, self.slope)

    @property
    def bending_error(self) -> jax.Array:
        return self.doubt * self.relative_doubt


class _State(NamedTuple):
    length: jax.Array
    #: Whether a line repeats its first step at a like size.
    is_again: jax.Array
    best: _Trial
    is_open: jax.Array


def by_search(lines: Lines, steps: Steps, scheme: Scheme, epsilon: float) -> Estimate:
    base, rank = lines.base, steps.size.ndim - 2
    assert base is not None
    unit = scheme.unit(epsilon, "central")
    noise = epsilon ** (2 / 3) if scheme.role == "outer" else epsilon
    # A second difference magnifies noise that is taken for a slope, so it asks for more proof.
    most_luck = 2e-2 if scheme.role == "alone" else 1e-5
    part = _OUTER_NEAR if scheme.role == "outer" else _NEAR
    is_tiny = (steps.longest > 0) & (steps.size > 0)

    def any_of_line(flags: jax.Array) -> jax.Array:
        return any_within(flags.any(-1), steps.size.shape[:rank])

    def is_settled(known: _Trial, found: _Trial) -> jax.Array:
        error = _fraction(jnp.abs(found.slope - known.slope) + found.rounding, known.slope)
        if scheme.role != "alone":  # Here it matters if the rounding of a value of 1 is hidden.
            error += _fraction((64 if scheme.role == "inner" else 8) * noise, found.change)
        is_straight = jnp.maximum(known.relative_doubt, found.relative_doubt) < 8 * unit
        return is_straight & (error < (unit**1.8 if scheme.role == "inner" else unit))

    def advance(done: jax.Array, state: _State) -> _State:
        far = jnp.where(is_tiny, steps.side * state.length, 0)
        near, ahead = lines.sample([part * far, far], any_of_line(state.is_open))
        found = _trial(base, near, ahead, part, lines.per_entry(jnp.where(is_tiny, far, 1)))

        known, is_again = state.best, state.is_again[..., None]
        is_finite = jnp.isfinite(found.slope)
        is_fit = is_finite & (is_again | ~_is_too_long(known, found, noise, most_luck))
        is_taken = state.is_open & ((done == 0) | is_fit)
        is_open = is_taken & is_finite & ~is_settled(known, found)
        is_open &= lines.per_entry(state.length < steps.longest)
        found = _beside(known, found, is_again)
        best = _Trial(*(jnp.where(is_taken, *pair) for pair in zip(found, known, strict=True)))

        is_again = (done == 0) & any_of_line(is_open & (best.relative_doubt < 0.1))
        # A function that has felt the first step is not far from the next, which need not hurry.
        is_near = state.is_again[..., None] & (scheme.role == "alone")
        rungs = jnp.where(is_near, _ROUNDS, _ROUNDS - 2 - done)
        grown = _grown(state.length, steps.longest, rungs, noise, scheme)
        length = jnp.where(is_again[..., None], state.length * _AGAIN, grown)
        return _State(jnp.minimum(length, steps.longest), is_again, best, is_open)

    def placed(state: _State) -> _State:
        of_lines = flat.placed(state[:2], [steps.size], rank)
        return _State(*of_lines, *flat.placed(state[2:], [steps.size, base.value], rank))

    is_open = lines.per_entry(is_tiny) | jnp.zeros_like(base.value, bool)
    nothing = _Trial(*[jnp.zeros_like(is_open, base.value.dtype)] * len(_Trial._fields))
    _, last = jax.lax.while_loop(
        lambda pair: (pair[0] < _ROUNDS) & pair[1].is_open.any(),
        lambda pair: (pair[0] + 1, placed(advance(*pair))),
        (jnp.int32(0), placed(_State(steps.size, is_tiny.any(-1) & False, nothing, is_open))),
    )
    return Estimate(last.best.slope, last.best.rounding)


def _grown(
    length: jax.Array, longest: jax.Array, rungs: jax.Array, noise: float, scheme: Scheme
) -> jax.Array:
    """The next step, after which so many `rungs` reach the longest, however tiny the value."""
    growth = noise**-0.5
    if scheme.role != "inner":
        return jnp.maximum(length * growth, longest / growth ** rungs.astype(length.dtype))
    # An outer difference would feel a step that changes with the value.
    grown = longest
    for below in range(1, _ROUNDS - 1):
        shorter = longest / growth**below
        grown = jnp.where((shorter > 64 * length) & (below <= rungs), shorter, grown)
    return grown


def _trial(base: Estimate, near: Estimate, far: Estimate, part: float, length: jax.Array) -> _Trial:
    short, long = (near.value - base.value) / part, far.value - base.value
    slope = (short - part * long) / (1 - part) / length
    rounding = ((near.error + base.error) / part + far.error) / jnp.abs(length)
    doubt = rounding + jnp.abs((long - short) / length)
    change = jnp.maximum(part * jnp.abs(short), jnp.abs(long))
    return _Trial(slope, rounding, doubt, change, _fraction(doubt, slope))


def _beside(known: _Trial, found: _Trial, is_again: jax.Array) -> _Trial:
    """Agreement with the step before makes noise less likely."""
    gap = jnp.abs(found.slope - known.slope)
    return found._replace(
        doubt=found.doubt + jnp.where(is_again, gap, 0),
        luck=found.luck * _fraction(gap + known.doubt, found.slope),
    )


def _is_too_long(known: _Trial, found: _Trial, noise: float, most_luck: float) -> jax.Array:
    """A longer step rounds less, so only a slope that is no noise can speak against it."""
    gap, size = jnp.abs(found.slope - known.slope), jnp.abs(known.slope)
    # A slope's error from bending is of second order. This allows for a hidden value of 1.
    error = known.rounding + known.bending_error + size * _fraction(8 * noise, known.change)
    is_worse = (8 * noise < known.change) & (error < jnp.minimum(gap, found.bending_error))

    is_signal = (size > 0) & ((known.luck < most_luck) | (known.change > 1e3 * noise))
    # Rounded values can lie on a line by chance, but their error is at most the root of its doubt.
    chance = jnp.sqrt(known.relative_doubt)
    was_chance = (gap <= 2 * chance * size) & (found.relative_doubt <= chance)
    # A parabola is far from straight, and still gives the right slope. Other curves do not.
    bent_away = gap > jnp.maximum(known.doubt, found.doubt / 1000)
    differs = jnp.where(
        found.relative_doubt > 0.1, bent_away, (gap > 4 * known.doubt) & ~was_chance
    )
    return is_worse | (is_signal & differs)


def _fraction(part: jax.Array | float, whole: jax.Array) -> jax.Array:
    """At most 1."""
    return jnp.where(part < jnp.abs(whole), part / jnp.abs(whole), 1)
