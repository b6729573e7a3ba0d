"""What differences at several steps say of a slope.

A *rung* is a second-order difference at one step. Two neighbouring rungs that lie on one parabola
are *steady*. Noise spoils short steps and the function's own shape spoils long ones, so the misfit
of neighbours has a valley. The slope is the one at its floor.

Arrays have a column for each slope. Their rows are the rungs from short to long, or the *gaps*:
one between each two rungs, and one beyond each end.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from jaxcb._differences.numerics.steps import Array, noise_gain, parabola

#: Closer rungs would agree whatever the function.
LEAST_RATIO = 1.5
#: Relative misfits: inside the valley; worth giving as a result; not worth a closer look.
VALLEY, FAIR, FINE = 0.3, 0.03, 3e-3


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
    #: The relative misfit that is still worth a result.
    fair: Array
    #: The error that the value has at least.
    rounding: Array
    #: The largest of the function's values.
    magnitude: Array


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
        self.best_misfit = pick(self.misfit, self.best)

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
        is_kink = kink_misfit < VALLEY * bend_misfit
        self.starts_as_kink = (is_kink & (slope_misfit < VALLEY * bend_misfit))[:1].any(0)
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
        error[np.isnan(error) | self.is_flat[1:] | (ratio < LEAST_RATIO)] = np.inf

        self.error, self.residual = as_gaps(error, np.inf), as_gaps(error / gain, np.inf)
        self.misfit = as_gaps(np.where(error < np.inf, error / size, np.inf), np.inf)
        self.is_kink = as_gaps(is_kink & (np.abs(short_bend) > 10 * error), False)
        self.is_noise = as_gaps(error <= 3 * noise, False)
        self.is_shape = as_gaps(slope_misfit > 10 * np.maximum(noise, bend_misfit), False)
        # Noise speaks for the longer step. Otherwise, extrapolate to a step of zero.
        share = np.fmax(1 - (2 * np.maximum(noise, bend_misfit) / slope_misfit) ** 2, 0)
        towards_short = share / (1 - ratio**-2.0) * (self.slope[:-1] - self.slope[1:])
        self.blend = as_gaps(self.slope[1:] + towards_short, np.nan)

    def _prefer_the_nearer_slope(self) -> None:
        """Beyond a bend, longer steps can be steady again, at a slope that is not the point's."""
        is_fine = self.misfit <= FAIR
        is_fine[1] &= self.misfit[1] <= FINE  # No shorter pair has shown it the noise.
        first = is_fine.argmax(0)
        slope, error = pick(self.blend, first), pick(self.error, first)
        differs = np.abs(self.blend - slope) > 10 * error + FAIR * np.abs(slope)
        self.misfit[differs & (is_fine.cumsum(0) > 0)] = np.inf

    def vanishes(self) -> Array:
        """Whether the change is a power of the step, above the first: x**3 at 0."""
        powers = np.diff(np.log(self.change[:3]), axis=0) / np.diff(np.log(self.step[:3]), axis=0)
        if len(powers) < 2:
            return np.zeros(powers.shape[1], bool)
        vanishes: Array = (powers[0] > 1.2) & (np.abs(powers[0] - powers[1]) < 0.01)
        return vanishes & (self.best_misfit > FAIR)

    def is_flat_on_a_side(self) -> Array:
        """Whether the point lies on a plateau that one side never leaves, as no stairs do."""
        rungs = self.rungs
        is_level = ((rungs.at_near == 0) | (rungs.at_far == 0)) & (rungs.near == -rungs.far)
        is_level |= self.is_flat | self.has_failed
        on_plateau: Array = self.is_flat[0] & is_level.all(0) & ~self.is_flat.all(0)
        return on_plateau

    def estimate(self) -> Estimate:
        task, is_steady = self.task, self.best_misfit <= self.task.fair
        # The least error is no guide if it comes from steps that pass over a slope altogether.
        gap = self.error.argmin(0)
        distance = np.abs(pick(self.blend, gap) - pick(self.blend, self.best))
        gap = np.where(is_steady | (distance > 3 * pick(self.error, self.best)), self.best, gap)
        long = np.minimum(gap, len(self.step) - 1)
        change = np.where(self.has_failed, 0, self.change)
        is_zero = self.vanishes() | self.is_flat_on_a_side()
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
            slope=np.where(is_zero, 0, pick(self.blend, gap)),
            error=np.where(is_zero, 0, pick(self.error, gap)),
            misfit=np.where(is_zero, 0, pick(self.misfit, gap)),
            step=np.where(is_zero, task.first, pick(self.step, long)),
            bend=np.abs(pick(self.bend, long)),
            is_kink=pick(self.is_kink, gap) & is_steady & ~is_zero,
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


def as_gaps(between: Array, at_ends: float) -> Array:
    end = np.full((1, between.shape[1]), at_ends, between.dtype)
    return np.concatenate([end, between, end])


def pick(rows: Array, index: Array) -> Array:
    picked: Array = rows[index, np.arange(len(index))]
    return picked
