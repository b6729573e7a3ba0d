"""Which step a ladder needs next.

Inside the valley it widens the ladder around the steadiest pair. Outside, it looks between rungs
whose changes differ, and then beyond the ends, in leaps.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from jaxcb._differences.numerics.ladder import (
    FAIR,
    FINE,
    LEAST_RATIO,
    VALLEY,
    Ladder,
    as_gaps,
    pick,
)
from jaxcb._differences.numerics.steps import Array

#: Between neighbouring rungs. No small multiple of it is a whole number, so that rounded values
#: seldom agree by chance.
RATIO = 6.18034
#: The misfit that is good enough for a function that is far noisier than its rounding.
_GOOD_IN_NOISE = 1e-3
#: The least by which a step shrinks when the shortest rungs are far from steady.
_LEAP = 200


class Advice(NamedTuple):
    #: Zero where the search is over.
    step: Array
    misfit: Array
    #: The size of the slope if it is steady, and otherwise zero.
    steady_size: Array
    #: Beside a slope of this size, the error is negligible.
    negligible_beside: Array


def advise(ladder: Ladder) -> Advice:
    task, misfit, best = ladder.task, ladder.best_misfit, ladder.best
    # A small value moves by more than a tenth of itself only until the function responds.
    is_tiny = task.tenth < task.usual
    top = np.where((misfit > FINE) | is_tiny, task.longest, task.tenth)
    top = np.maximum(np.where(ladder.is_flat.all(0), task.longest_if_flat, top), ladder.step[-1])
    # The ends of each gap, and whether there is room for a rung in it.
    lower, upper = np.vstack([task.shortest, ladder.step]), np.vstack([ladder.step, top])
    is_open = upper > 1.2 * RATIO * lower
    is_open[0] = ladder.can_shorten
    is_open[-1] = (top > LEAST_RATIO * ladder.step[-1]) & ~ladder.has_failed[-1]

    in_valley, is_lost = misfit < VALLEY, misfit > FAIR
    middle, below, above, beyond = (
        np.where(in_valley, own, 0) for own in _steps_near_the_best(ladder, lower, upper, is_open)
    )
    inside, shorter, longer = _exploring_steps(ladder, lower, upper, is_open)
    skipped = np.where(in_valley, _skipped_step(ladder, inside), 0)
    must_shorten, prefers_shorter = _signs_of_shape(ladder, pick(upper, best))
    choices: list[tuple[Array | bool, Array]] = [
        (True, skipped),
        (pick(is_open, best), middle),
        (must_shorten | pick(ladder.is_shape, best), below),
        (must_shorten, inside),
        (must_shorten, shorter),
        (True, above),
        (True, below),
        (is_tiny, beyond),
        ((misfit > FINE) & (pick(upper, best) > 3 * pick(lower, best)), middle),
        (is_lost, inside),
        (is_lost & prefers_shorter, shorter),
        (is_lost, longer),
        (is_lost, shorter),
    ]
    step = np.select([when & (own > 0) for when, own in choices], [own for _, own in choices])

    is_noisy = pick(ladder.is_noise, best) & (pick(ladder.residual, best) > 100 * task.rounding)
    good = np.where(is_noisy & ~is_tiny, np.maximum(task.good, _GOOD_IN_NOISE), task.good)
    is_over = (misfit <= good) & (skipped == 0) | (step == 0) | ladder.vanishes()
    is_over |= ladder.is_flat_on_a_side() & (ladder.step[-1] > task.tenth / LEAST_RATIO)
    # However large the other slopes are, only rounding is a reason not to look for this one.
    is_rounding = ladder.residual.min(0) < 100 * task.rounding
    may_end = is_rounding | (misfit <= FINE) | (step == shorter)
    may_end &= (skipped == 0) & ~(prefers_shorter & ladder.can_shorten)
    error = np.where(is_lost, ladder.error.min(0), pick(ladder.error, best))
    return Advice(
        np.where(is_over, 0, np.clip(step, task.shortest, top)),
        misfit,
        np.where(is_lost, 0, np.abs(pick(ladder.blend, best))),
        np.where(may_end, error / good, np.inf),
    )


def _steps_near_the_best(
    ladder: Ladder, lower: Array, upper: Array, is_open: Array
) -> tuple[Array, ...]:
    """Inside its gap, below it, above it, and above the next. Zero where there is no room."""
    best, last = ladder.best, len(ladder.step)
    short, long = pick(lower, best), pick(upper, best)
    below = np.where(pick(is_open, np.maximum(best - 1, 0)), short / RATIO, 0)
    above = np.where(pick(is_open, np.minimum(best + 1, last)), long * RATIO, 0)
    # Rounded values can fit by chance. The function's shape would spoil the next pair far more.
    later = np.minimum(best + 2, last)
    may_be_luck = (pick(ladder.misfit, later - 1) < FAIR) & ~pick(ladder.is_shape, later - 1)
    beyond = np.where(may_be_luck & pick(is_open, later), pick(lower, later) * RATIO, 0)
    return np.sqrt(short) * np.sqrt(long), below, above, beyond


def _signs_of_shape(ladder: Ladder, best_step: Array) -> tuple[Array, Array]:
    """Whether shorter steps have to be tried, and whether they are the better guess.

    To steps that are too long, shape looks like noise. What is large beside the value is more
    likely shape, and so is what a date or another large number shows.
    """
    task, misfit, residual = ladder.task, ladder.best_misfit, ladder.residual[1]
    unexplained = np.where(np.isfinite(residual), residual, ladder.change[0])
    is_large = (task.first > 0.05) & (task.first < 1e-3 * task.tenth)
    must = ladder.starts_as_kink | is_large & (unexplained > 1e-5 * task.magnitude)
    must &= (misfit > FAIR) | (best_step >= task.first)
    is_strong = unexplained > np.minimum(3 * task.first / task.tenth, 0.1) * task.magnitude
    return must, must | is_strong & (misfit >= VALLEY) | ladder.has_failed.any(0)


def _exploring_steps(
    ladder: Ladder, lower: Array, upper: Array, is_open: Array
) -> tuple[Array, ...]:
    """Where the valley could be: between the rungs, below them, and above. Zero if not."""
    task, step, change = ladder.task, ladder.step, ladder.change
    # In the valley the change grows with the step, so it is not between two like changes.
    has_room = is_open & as_gaps(change[1:] > 4 * change[:-1], False)
    is_apart = is_open.copy()
    is_apart[[0, -1]] = True
    is_alone = (has_room[:-1] | has_room[1:]) & is_apart[:-1] & is_apart[1:]
    is_alone &= ~ladder.is_flat & ~ladder.has_failed
    alone = pick(step, is_alone.argmax(0))
    partner = np.where(alone > RATIO * task.shortest, alone / RATIO, alone * RATIO)
    halfway = pick(np.sqrt(lower) * np.sqrt(upper), has_room.argmax(0))
    inside = np.where(is_alone.any(0), partner, np.where(has_room.any(0), halfway, 0))

    descent = task.first / step[0]
    shorter = step[0] / np.where(descent < LEAST_RATIO, RATIO, np.maximum(descent, _LEAP))
    is_faint = change[-1] < task.rounding / FINE
    is_tiny = task.usual > _LEAP * step[-1]
    longer = np.where(is_tiny, task.usual, task.longest)
    if len(step) == 1:
        longer = np.where(ladder.is_flat[0] | is_tiny & is_faint, longer, step[0] * RATIO)
    shorter = np.maximum(shorter, task.shortest)
    return inside, np.where(is_open[0], shorter, 0), np.where(is_open[-1], longer, 0)


def _skipped_step(ladder: Ladder, partner: Array) -> Array:
    """A leap from a step that was lost in rounding may have passed over a bend. Zero if not."""
    clear = np.minimum((ladder.change < ladder.task.rounding / FINE).sum(0), len(ladder.step) - 1)
    start, landing = pick(ladder.step, np.maximum(clear - 1, 0)), pick(ladder.step, clear)
    step = 2e5 * ladder.task.rounding / np.abs(pick(ladder.blend, ladder.best))
    step = np.where((step > RATIO * start) & (step < landing / RATIO**2), step, 0)
    # A rung there that is straight, and yet disagrees with the next, needs a second opinion.
    is_straight = np.abs(pick(ladder.bend, clear)) < VALLEY * np.abs(pick(ladder.slope, clear))
    disagrees = is_straight & (pick(ladder.misfit, clear + 1) > FINE) & (ladder.best > clear + 1)
    is_its_own = (partner < landing) & (partner > landing / RATIO**2)
    return np.where(disagrees & is_its_own, partner, step)
