"""Tests the differences along all lines with one more, in which they all move at once.

Each line moves by another fraction of its step. What the slopes do not predict of the response is
taken for the noise in that result.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from jaxcb._differences.numerics.findings import Contradiction
from jaxcb._differences.numerics.ladder import FAIR
from jaxcb._differences.numerics.lines import Lines
from jaxcb._differences.numerics.search import Found, Search
from jaxcb._differences.numerics.steps import Array, noise_gain, parabola

#: Beside a line's own largest slope, where the precision allows it, however large other lines are.
_MOST_OWN_ERROR = 0.005


class Check:
    """The check of one set of differences, given each line's step and its sensitivity to noise."""

    def __init__(self, lines: Lines, step: Array, gain: Array) -> None:
        self._lines, self._step, self._gain = lines, step, gain
        self._scheme, shape = lines.around.scheme, lines.around.value.shape
        # A forward difference has a larger error of its own.
        self._tolerance = self._scheme.tolerance * (1 if self._scheme.is_central else 3)

        reach, (fractions, signs) = lines.reach, _fractions(step.shape[1])
        length = reach.central * lines.is_moved
        is_free = np.minimum(reach.above, reach.below) >= length
        # Where many lines reach a result, whole steps would add up to one that is too long.
        shrink = (
            np.cbrt(self._scheme.tolerance / self._scheme.unit**2) / max(lines.colours, 1) ** 0.5
        )
        length = np.where(is_free, signs * length, reach.farther(length))
        self._joint = lines.exact(length * (fractions * min(shrink, 1)))
        self._near = np.where(is_free.all(1, keepdims=True), -1, 0.5)
        self.moves = [lines.move_together(self._joint * part) for part in (self._near, 1)]

        # For each result: the response to the joint move, its bend and its error; and the largest
        # slope, slope times its line's size, and bend times that size.
        self._predicted, self._predicted_bend, self._predicted_error = np.zeros((3, *shape))
        self._largest, self._largest_scaled, self._largest_bend = np.zeros((3, *shape))
        self._largest_of_line = np.zeros_like(step)

    def add(self, colours: slice, slope: Array, bend: Array | None) -> None:
        lines, magnitude = self._lines, np.abs(slope)
        size = lines.per_slope(lines.reach.size, colours)
        self._predicted += np.einsum("ecr,ecr->er", lines.per_slope(self._joint, colours), slope)
        if bend is not None:
            share = np.where(lines.is_moved, self._joint * (self._joint / self._step), 0)
            self._predicted_bend += np.einsum("ecr,ecr->er", lines.per_slope(share, colours), bend)
            bend = np.abs(bend)
            magnitude += bend
            self._largest_bend = np.maximum(self._largest_bend, (bend * size).max(1, initial=0))
        self._largest_of_line += lines.largest_per_line(magnitude, colours)
        self._largest = np.maximum(self._largest, magnitude.max(1, initial=0))
        magnitude *= size
        self._largest_scaled = np.maximum(self._largest_scaled, magnitude.max(1, initial=0))

    def compare(self, at_near: Array, at_far: Array) -> None:
        """Takes the changes that `moves` gave, once all the slopes have been added."""
        lines, scheme, one = self._lines, self._scheme, np.ones_like(self._near)
        slope, bend = parabola(self._near, one, at_near[:, 0], at_far[:, 0])
        # Each slope brings its own rounding to the prediction.
        variance = np.mean((self._joint * self._gain) ** 2, 1, keepdims=True) * lines.per_result
        rounding = lines.around.rounding + scheme.rounding * self._largest_scaled
        rounding *= 2 * np.sqrt(variance + noise_gain(self._near, one) ** 2)
        noise = np.maximum(np.abs(slope - self._predicted) - rounding, 0)

        if scheme.is_central:
            largest_bend = self._largest_bend * self._relative_step()
            # Steps to both sides of a narrow peak agree on a slope of zero. Only their bend tells,
            # and that can be predicted only where the inputs do not interact.
            is_bent = self._largest_bend > 2 * scheme.tolerance**0.5 * self._largest_scaled
            misfit = np.abs(bend - self._predicted_bend) - 2 * rounding
            is_bent &= misfit > 0.02 * np.abs(self._predicted_bend)
            noise = np.where(is_bent, np.maximum(noise, largest_bend), noise)
            # Rounded output can fit well by chance. It then has no bend, as only a line has.
            is_straight = largest_bend + np.abs(bend) < rounding
            noise *= np.where(is_straight, scheme.tolerance / scheme.tight_tolerance, 1)
        noise[np.isnan(noise)] = np.inf
        noise[~lines.around.has_value] = 0
        self._noise = noise

    def _relative_step(self) -> Array:
        relative: Array = np.max(np.abs(self._joint) / self._lines.reach.size, 1, keepdims=True)
        return relative

    def _negligible(self) -> Array:
        """For each result, a response to the joint move that is too small to matter."""
        floor = self._scheme.floor * self._largest_scaled.max(1, keepdims=True)
        scale = np.maximum(self._largest_scaled, floor)
        negligible: Array = self._scheme.tolerance * self._relative_step() * scale
        return negligible

    @functools.cached_property
    def trusted(self) -> Array:
        """For each result, what noise cannot explain of its largest slope times size."""
        gain = np.max(self._lines.reach.size * self._gain, 1, keepdims=True)
        error = (self._noise + self._lines.around.rounding) * gain
        trusted: Array = np.fmax(self._largest_scaled - 10 * error, 0)
        return trusted

    def suspects(self, batches: Sequence[slice], has_failed: Array) -> Array:
        """The lines that need a search."""
        lines, responds = self._lines, self._largest_of_line > 0
        is_suspect = has_failed | self._with_an_effect(lines.is_moved & ~responds & ~has_failed)
        # The error of a slope for each unit of noise and of rounding, raised where it counts more.
        strictness = responds * (self._scheme.tolerance / lines.tolerance)
        gains = (
            np.where(responds, np.sqrt(strictness) / np.abs(self._joint), 0),
            strictness * self._gain,
        )
        if not (lines.colouring and self._passes_at_a_glance(responds, *gains)):
            for colours in batches:
                is_suspect |= responds & self._are_spoilt(colours, *gains)
        suspects: Array = is_suspect & lines.is_moved
        return suspects

    def _passes_at_a_glance(self, responds: Array, noise_gain: Array, rounding_gain: Array) -> bool:
        """Whether every result would pass if each of its lines were the worst of all."""
        lines = self._lines
        error = self._noise * noise_gain.max(1, keepdims=True)
        error += lines.around.rounding * rounding_gain.max(1, keepdims=True)
        scaled = self._largest_scaled / lines.reach.size.max(1, keepdims=True)
        least = np.min(self._largest_of_line, 1, keepdims=True, where=responds, initial=np.inf)
        allowed = np.minimum(
            self._tolerance * np.minimum(scaled, self._largest), _MOST_OWN_ERROR * least
        )
        return not (error > allowed).any()

    def _are_spoilt(self, colours: slice, noise_gain: Array, rounding_gain: Array) -> Array:
        """The lines with a slope that the noise in its result could spoil."""
        lines, tolerance = self._lines, self._tolerance
        per_slope = functools.partial(lines.per_slope, colours=colours)
        noise, rounding = self._noise[:, None], lines.around.rounding[:, None]
        from_noise, per_size = noise * per_slope(noise_gain), per_slope(1 / lines.reach.size)

        # The largest slope as it is, or times its line's size, whichever is stricter.
        scaled, largest = self._largest_scaled[:, None], self._largest[:, None]
        own = np.minimum(scaled * per_size, largest)
        overall = np.minimum(scaled.max(2, keepdims=True) * per_size, largest.max(2, keepdims=True))
        floor = per_slope((lines.smallness >= self._scheme.unit) * self._scheme.floor)
        of_line = per_slope(self._largest_of_line)

        is_spoilt = from_noise > tolerance * np.maximum(own, floor * of_line)
        is_spoilt |= rounding * per_slope(rounding_gain) > tolerance * np.maximum(
            own, floor * overall
        )
        if tolerance < _MOST_OWN_ERROR / 10:
            is_spoilt |= from_noise + rounding * per_slope(self._gain) > _MOST_OWN_ERROR * of_line
        return lines.largest_per_line(is_spoilt, colours) > 0

    def _with_an_effect(self, is_flat: Array) -> Array:
        """Lines that changed nothing may be read with few digits. One long move clears them all."""
        lines = self._lines
        if lines.colouring:
            is_flat = is_flat & (lines.colouring.colour >= 0)
        is_shared = is_flat & (is_flat.sum(1, keepdims=True) > 1)
        if not is_shared.any():
            return is_flat
        step = lines.reach.longest * _fractions(is_flat.shape[1])[0] * is_shared
        changes = lines.around.sample([*map(lines.move_together, lines.offsets(step))])
        responds = (np.concatenate(changes, 1) != 0) & lines.around.has_value[:, None]
        with_effect: Array = is_flat & (~is_shared | responds.any((1, 2))[:, None])
        return with_effect

    def replace(self, found: Found, old_slopes: Array) -> None:
        """Gives the lines that were searched their new slopes and steps in the joint move."""
        own, rows, estimate = (found.place[0], found.line), found.place[::2], found.estimate
        np.add.at(self._predicted, rows, -self._joint[own] * np.nan_to_num(old_slopes))
        # A line's step is that of its largest slope.
        step, order = np.zeros_like(self._step), np.argsort(np.nan_to_num(np.abs(estimate.slope)))
        step[own[0][order], own[1][order]] = estimate.step[order]
        reach, (fractions, signs) = self._lines.reach, _fractions(step.shape[1])
        is_free = np.minimum(reach.above, reach.below) >= step
        self._joint[own] = (np.where(is_free, signs * step, reach.farther(step)) * fractions)[own]
        np.add.at(self._predicted, rows, self._joint[own] * estimate.slope)
        error = estimate.error + estimate.bend * estimate.is_kink
        np.add.at(self._predicted_error, rows, np.abs(self._joint[own]) * error)
        # Steps that noise has spoilt have not tested the pattern either.
        is_noisy = (self._noise > self._negligible()).any(1)[rows[0]] | found.is_stairs
        self._noise[rows[0][is_noisy]] = np.inf

    def contradiction(self, has_failed: Array) -> Contradiction | None:
        """Whether real steps in all the lines give a steady slope, and another than predicted."""
        if not self._noise.any():
            return None
        lines, negligible = self._lines, self._negligible()
        is_doubted = (self._noise > negligible) & np.isfinite(self._predicted)
        is_doubted[has_failed.any(1)] = False
        if not is_doubted.any():
            return None
        direction = lines.per_input(self._joint)
        line = Lines.along(lines.around, direction, np.zeros(direction.shape, int))
        start = np.minimum(1, np.maximum(line.reach.above, line.reach.below))

        def search_from(step: Array) -> Found:
            own = dataclasses.replace(line, reach=line.reach._replace(central=step))
            return Search(own, slice(0, 1), is_doubted[:, None], np.zeros_like(negligible)).run()

        found = search_from(start)
        rows, real = found.place[::2], found.estimate
        predicted = self._predicted[rows]
        margin = 10 * ((negligible + self._predicted_error)[rows] + real.error)
        margin += 2 * real.bend * real.is_kink
        # The function may round inside, as if it added 1.
        margin += (real.slope == 0) * 1e3 * self._scheme.epsilon / line.reach.longest[rows[0], 0]
        differs = (real.misfit < FAIR) & (np.abs(real.slope - predicted) > margin)
        differs &= ~(found.is_stairs & (self._scheme.method == "complex"))
        if differs.any():
            # Short steps can be steady, and yet too short for one term of the function to feel.
            longer = search_from(np.maximum(line.reach.usual, start)).estimate.slope
            differs &= ~(np.abs(longer - predicted) < np.abs(longer - real.slope) / 100)
        if not differs.any():
            return None
        slopes = (float(own[differs.argmax()]) for own in (real.slope, predicted))
        return Contradiction(
            found.first(differs, line), next(slopes), next(slopes), bool(lines.colouring)
        )


@functools.lru_cache(4)
def _fractions(count: int) -> tuple[Array, Array]:
    """With signs. No two are alike and none is simple, so that the lines' errors do not cancel."""
    places = np.arange(1, count + 1)
    return 0.45 + 0.4 * (places * 2**0.5 % 1), np.where(places * 3**0.5 % 1 < 0.5, -1.0, 1.0)
