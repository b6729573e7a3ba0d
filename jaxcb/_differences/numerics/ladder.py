"""The step rule: what differences at several steps say of a slope, and which step to try next.

A *rung* is a second-order difference at one step. Two neighbouring rungs that lie on one parabola
are *steady*. Noise spoils short steps and the function's own shape spoils long ones, so the misfit
of neighbours has a valley. The rule looks for that valley, and then for its floor.

Arrays have a column for each slope. Their rows are the rungs from short to long, or the *gaps*:
one between each two rungs, and one beyond each end.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from jaxcb._differences.numerics.steps import Array, noise_gain, parabola

#: Between neighbouring rungs. No small multiple of it is a whole number, so that rounded values
#: cannot agree by chance.
RATIO = 6.18034
#: Closer rungs would agree whatever the function.
_LEAST_RATIO = 1.5
#: Relative misfits: inside the valley; worth giving as a result; not worth a closer look.
_VALLEY, FAIR, _FINE = 0.3, 0.03, 3e-3
#: Good enough for a function that is far noisier than its rounding.
_GOOD_IN_NOISE = 1e-3
#: The least by which a step shrinks when the shortest rungs are far from steady.
_LEAP = 200


class Rungs(NamedTuple):
    """Two offsets from the point, and the change in the function's value at each."""

    near: Array
    far: Array
    at_near: Array
    at_far: Array


class Task(NamedTuple):
    """What is known of each slope before its search."""

    first: Array
    usual: Array
    shortest: Array
    tenth: Array
    longest: Array
    #: The same while nothing has changed.
    longest_if_flat: Array
    #: The relative misfit that ends the search.
    good: Array
    #: The error that the value has at least.
    rounding: Array
    #: The largest of the function's values.
    magnitude: Array


class Advice(NamedTuple):
    #: Zero where the search is over.
    step: Array
    misfit: Array
    #: The size of the slope if it is steady, and otherwise zero.
    steady_size: Array
    #: Beside a slope of this size, the error is negligible.
    negligible_beside: Array


class Estimate(NamedTuple):
    slope: Array
    error: Array
    #: The error over the slope's own size.
    misfit: Array
    step: Array
    #: Half of the difference between the slopes on the two sides.
    bend: Array
    is_kink: Array
    #: The slope beside which the error may be negligible: infinite if it surely is.
    excuse: Array
    #: The longest step that changed nothing, unless rounding or a plateau explains that; or zero.
    flat_step: Array
    #: Whether no step gave finite values, and whether the value jumps at the point.
    has_failed: Array
    jumps: Array


class Ladder:
    def __init__(self, rungs: Rungs, task: Task) -> None:
        self.task, self.rungs = task, rungs
        self.step = np.abs(rungs.far)
        self.slope, self.bend = parabola(*rungs)
        self.change = np.maximum(np.abs(rungs.at_near), np.abs(rungs.at_far))
        self.has_failed = ~np.isfinite(self.slope + self.bend)
        self.change[self.has_failed] = np.inf
        self.is_flat = self.change == 0
        self.can_shorten = (self.step[0] > 2 * task.shortest) & (
            self.change[0] > 64 * task.rounding
        )
        self._compare_neighbours()
        self._prefer_the_nearer_slope()
        self.best = np.maximum(self.misfit, task.good).argmin(0)  # The shortest of the good.
        self.best_misfit = _pick(self.misfit, self.best)

    def _compare_neighbours(self) -> None:
        ratio, gain = self.step[1:] / self.step[:-1], noise_gain(*self.rungs[:2])[:-1]
        slope_misfit = np.abs(self.slope[1:] - self.slope[:-1])
        short_bend, long_bend = self.bend[:-1], self.bend[1:]
        bend_misfit = np.abs(short_bend - long_bend / ratio)
        size = np.maximum(np.abs(self.slope[1:]), np.abs(self.slope[:-1]))
        size += np.minimum(np.abs(short_bend), np.abs(long_bend))

        # The bend of a kink is the same at every step. So is that of a kink nearby at long steps,
        # which only shorter ones can tell apart.
        kink_misfit = np.abs(short_bend - long_bend)
        is_kink = kink_misfit < _VALLEY * bend_misfit
        self.starts_as_kink = (is_kink & (slope_misfit < _VALLEY * bend_misfit))[:1].any(0)
        is_exact = slope_misfit + kink_misfit < self.task.good * size
        is_kink &= ~self.can_shorten | is_exact[:1]
        bend_misfit = np.where(is_kink, kink_misfit, bend_misfit)

        # What shorter steps did not fit is noise in longer ones too, however well they agree.
        error = slope_misfit + bend_misfit
        residuals = np.concatenate([self.task.rounding[None], error / gain])
        residuals[~np.isfinite(residuals)] = 0
        quantum = _common_unit(np.abs(self.rungs.at_far), 1e4 * self.task.rounding)
        noise = np.maximum(np.maximum.accumulate(residuals)[:-1], quantum / 4) * gain
        error = np.maximum(error, noise)
        error[np.isnan(error) | self.is_flat[1:] | (ratio < _LEAST_RATIO)] = np.inf

        self.error, self.residual = _gaps(error, np.inf), _gaps(error / gain, np.inf)
        self.misfit = _gaps(np.where(error < np.inf, error / size, np.inf), np.inf)
        self.is_kink = _gaps(is_kink & (np.abs(short_bend) > 10 * error), False)
        self.is_noise = _gaps(error <= 3 * noise, False)
        self.is_shape = _gaps(slope_misfit > 10 * np.maximum(noise, bend_misfit), False)
        # Noise speaks for the longer step. Otherwise, extrapolate to a step of zero.
        share = np.fmax(1 - (2 * np.maximum(noise, bend_misfit) / slope_misfit) ** 2, 0)
        towards_short = share / (1 - ratio**-2.0) * (self.slope[:-1] - self.slope[1:])
        self.blend = _gaps(self.slope[1:] + towards_short, np.nan)

    def _prefer_the_nearer_slope(self) -> None:
        """Beyond a bend, longer steps can be steady again, at a slope that is not the point's."""
        is_fine = self.misfit <= FAIR
        is_fine[1] &= self.misfit[1] <= _FINE  # No shorter pair has shown it the noise.
        first = is_fine.argmax(0)
        slope, error = _pick(self.blend, first), _pick(self.error, first)
        differs = np.abs(self.blend - slope) > 10 * error + FAIR * np.abs(slope)
        self.misfit[differs & (is_fine.cumsum(0) > 0)] = np.inf

    def advice(self) -> Advice:
        task, misfit, best = self.task, self.best_misfit, self.best
        # A small value moves by more than a tenth of itself only until the function responds.
        is_tiny = task.tenth < task.usual
        top = np.where((misfit > _FINE) | is_tiny, task.longest, task.tenth)
        top = np.maximum(np.where(self.is_flat.all(0), task.longest_if_flat, top), self.step[-1])
        lower = np.concatenate([task.shortest[None], self.step])
        upper = np.concatenate([self.step, top[None]])
        is_open = upper > 1.2 * RATIO * lower
        is_open[0] = self.can_shorten
        is_open[-1] = (top > _LEAST_RATIO * self.step[-1]) & ~self.has_failed[-1]

        last = len(self.step)
        short, long = _pick(lower, best), _pick(upper, best)
        middle, in_valley = np.sqrt(short) * np.sqrt(long), misfit < _VALLEY
        below = np.where(in_valley & _pick(is_open, np.maximum(best - 1, 0)), short / RATIO, 0)
        above = np.where(in_valley & _pick(is_open, np.minimum(best + 1, last)), long * RATIO, 0)
        # Rounded values can fit by chance. The function's shape would spoil the next pair far more.
        later = np.minimum(best + 2, last)
        may_be_luck = _pick(is_open, later) & (_pick(self.misfit, later - 1) < FAIR)
        beyond = np.where(
            in_valley & may_be_luck & ~_pick(self.is_shape, later - 1),
            _pick(lower, later) * RATIO,
            0,
        )
        inside, shorter, longer = self._exploring_steps(lower, upper, is_open)
        is_lost = misfit > FAIR

        # Shape and noise look alike to steps that are too long. What is large beside the value is
        # more likely shape, and so is what a date or another large number shows.
        unexplained = np.where(np.isfinite(self.residual[1]), self.residual[1], self.change[0])
        is_large = (task.first > 0.05) & (task.first < 1e-3 * task.tenth)
        must_shorten = self.starts_as_kink | is_large & (unexplained > 1e-5 * task.magnitude)
        must_shorten &= is_lost | (long >= task.first)
        is_strong = unexplained > np.minimum(3 * task.first / task.tenth, 0.1) * task.magnitude
        prefers_shorter = must_shorten | ~in_valley & is_strong | self.has_failed.any(0)

        skipped = np.where(in_valley, self._skipped_step(inside), 0)
        choices = [
            (True, skipped),
            (in_valley & _pick(is_open, best), middle),
            (must_shorten | _pick(self.is_shape, best), below),
            (must_shorten, inside),
            (must_shorten, shorter),
            (True, above),
            (True, below),
            (is_tiny, beyond),
            (in_valley & (misfit > _FINE) & (long > 3 * short), middle),
            (is_lost, inside),
            (is_lost & prefers_shorter, shorter),
            (is_lost, longer),
            (is_lost, shorter),
        ]
        step = np.select([when & (step > 0) for when, step in choices], [s for _, s in choices])

        is_noisy = _pick(self.is_noise, best) & (_pick(self.residual, best) > 100 * task.rounding)
        good = np.where(is_noisy & ~is_tiny, np.maximum(task.good, _GOOD_IN_NOISE), task.good)
        is_over = (misfit <= good) & (skipped == 0) | (step == 0) | self._vanishes()
        is_over |= self._is_flat_on_a_side() & (self.step[-1] > task.tenth / _LEAST_RATIO)
        error = np.where(is_lost, self.error.min(0), _pick(self.error, best))
        # However large the other slopes are, only rounding is a reason not to look for this one.
        is_rounding = self.residual.min(0) < 100 * task.rounding
        is_last_resort = (step == shorter) & ~prefers_shorter
        may_end = (is_rounding | (misfit <= _FINE) | is_last_resort) & (skipped == 0)
        may_end &= ~(prefers_shorter & self.can_shorten)
        return Advice(
            np.where(is_over, 0, np.clip(step, task.shortest, top)),
            misfit,
            np.where(is_lost, 0, np.abs(_pick(self.blend, best))),
            np.where(may_end, error / good, np.inf),
        )

    def _exploring_steps(self, lower: Array, upper: Array, is_open: Array) -> tuple[Array, ...]:
        """Where the valley could be: between the rungs, below them, and above. Zero if not."""
        task, step, change = self.task, self.step, self.change
        # In the valley the change grows with the step, so it is not between two like changes.
        has_room = is_open & _gaps(change[1:] > 4 * change[:-1], False)
        is_apart = is_open.copy()
        is_apart[[0, -1]] = True
        is_alone = (has_room[:-1] | has_room[1:]) & is_apart[:-1] & is_apart[1:]
        is_alone &= ~self.is_flat & ~self.has_failed
        alone = _pick(step, is_alone.argmax(0))
        partner = np.where(alone > RATIO * task.shortest, alone / RATIO, alone * RATIO)
        halfway = _pick(np.sqrt(lower) * np.sqrt(upper), has_room.argmax(0))
        inside = np.where(is_alone.any(0), partner, np.where(has_room.any(0), halfway, 0))

        descent = task.first / step[0]
        shorter = step[0] / np.where(descent < _LEAST_RATIO, RATIO, np.maximum(descent, _LEAP))
        is_faint = change[-1] < task.rounding / _FINE
        is_tiny = task.usual > _LEAP * step[-1]
        longer = np.where(is_tiny, task.usual, task.longest)
        if len(step) == 1:
            longer = np.where(self.is_flat[0] | is_tiny & is_faint, longer, step[0] * RATIO)
        shorter = np.maximum(shorter, task.shortest)
        return inside, np.where(is_open[0], shorter, 0), np.where(is_open[-1], longer, 0)

    def _skipped_step(self, partner: Array) -> Array:
        """A leap from a step that was lost in rounding may have passed over a bend. Zero if not."""
        clear = np.minimum((self.change < self.task.rounding / _FINE).sum(0), len(self.step) - 1)
        start, landing = _pick(self.step, np.maximum(clear - 1, 0)), _pick(self.step, clear)
        step = 2e5 * self.task.rounding / np.abs(_pick(self.blend, self.best))
        step = np.where((step > RATIO * start) & (step < landing / RATIO**2), step, 0)
        # A rung there that is straight, and yet disagrees with the next, needs a second opinion.
        is_straight = np.abs(_pick(self.bend, clear)) < _VALLEY * np.abs(_pick(self.slope, clear))
        disagrees = is_straight & (_pick(self.misfit, clear + 1) > _FINE) & (self.best > clear + 1)
        is_its_own = (partner < landing) & (partner > landing / RATIO**2)
        return np.where(disagrees & is_its_own, partner, step)

    def _vanishes(self) -> Array:
        """Whether the change is a power of the step, above the first: x**3 at 0."""
        powers = np.diff(np.log(self.change[:3]), axis=0) / np.diff(np.log(self.step[:3]), axis=0)
        if len(powers) < 2:
            return np.zeros_like(self.can_shorten)
        vanishes: Array = (powers[0] > 1.2) & (np.abs(powers[0] - powers[1]) < 0.01)
        return vanishes & (self.best_misfit > FAIR)

    def _is_flat_on_a_side(self) -> Array:
        """Whether the point lies on a plateau that one side never leaves, as no stairs do."""
        rungs = self.rungs
        is_level = ((rungs.at_near == 0) | (rungs.at_far == 0)) & (rungs.near == -rungs.far)
        is_level |= self.is_flat | self.has_failed
        on_plateau: Array = self.is_flat[0] & is_level.all(0) & ~self.is_flat.all(0)
        return on_plateau

    def estimate(self) -> Estimate:
        task, is_steady = self.task, self.best_misfit <= np.maximum(FAIR, self.task.good)
        gap = np.where(is_steady, self.best, self.error.argmin(0))
        long = np.minimum(gap, len(self.step) - 1)
        change = np.where(self.has_failed, 0, self.change)
        is_zero = self._vanishes() | self._is_flat_on_a_side()
        is_zero |= self.is_flat.any(0) & ~change.any(0) | self.is_flat[-1] & ~is_steady

        # An error is negligible beside the slopes further out, and wherever rounding explains it.
        is_further = np.arange(len(self.step))[:, None] > long
        excuse = np.max(is_further * change / self.step, 0)
        is_rounding = (self.residual <= 16 * task.rounding).any(0)
        is_one_way = (self.slope > 0).all(0) | (self.slope < 0).all(0)
        is_rounding |= ~is_one_way & (change.max(0) < 1e-14) & ~self.has_failed.any(0)
        rise = self.slope * self.step
        is_same_rise = (np.abs(rise - rise[0]) < 0.01 * np.abs(rise[0])).sum(0) > 2
        # From one side, noise in the point's own value looks like a jump.
        is_central = self.rungs.near[0] == -self.rungs.far[0]
        least_jump = np.where(is_central, 64 * task.rounding, 1e-4 * task.magnitude)
        flat_step = np.max(self.is_flat * self.step, 0)
        secant = np.min(np.where(change > 0, change / self.step, np.inf), 0)

        return Estimate(
            slope=np.where(is_zero, 0, _pick(self.blend, gap)),
            error=np.where(is_zero, 0, _pick(self.error, gap)),
            misfit=np.where(is_zero, 0, _pick(self.misfit, gap)),
            step=np.where(is_zero, task.first, _pick(self.step, long)),
            bend=np.abs(_pick(self.bend, long)),
            is_kink=_pick(self.is_kink, gap) & is_steady & ~is_zero,
            excuse=np.where(is_rounding, np.inf, excuse),
            flat_step=np.where(~is_zero & (flat_step * secant > 128 * task.rounding), flat_step, 0),
            has_failed=self.has_failed.all(0),
            jumps=is_same_rise & (change[0] > least_jump) & ~is_rounding,
        )


def _common_unit(changes: Array, slack: Array) -> Array:
    """Of which neighbouring changes are small multiples, as rounded values are. Otherwise zero."""
    unit, larger = changes[:-1], changes[1:]
    for _ in range(6):  # Euclid's algorithm.
        rest = np.abs(larger - unit * np.rint(larger / unit))
        goes_on = rest > slack
        unit, larger = np.where(goes_on, rest, unit), np.where(goes_on, unit, larger)
    is_found = (rest <= slack) & (unit > changes[:-1] / 200) & (unit > 100 * slack)
    # Two changes can share a factor by chance, which shorter steps give away.
    return np.where(is_found, np.minimum.accumulate(np.where(is_found, unit, np.inf)), 0)


def _gaps(between: Array, at_ends: float) -> Array:
    end = np.full((1, between.shape[1]), at_ends, between.dtype)
    return np.concatenate([end, between, end])


def _pick(rows: Array, index: Array) -> Array:
    picked: Array = rows[index, np.arange(len(index))]
    return picked
