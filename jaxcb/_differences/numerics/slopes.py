"""One difference along each line, one more that checks them all, and a search where that fails.

The check moves all the lines at once, each by another fraction of its step. What the slopes do not
predict of the response is taken for the noise in that result.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from jaxcb._differences.numerics.ladder import FAIR, Rungs
from jaxcb._differences.numerics.lines import Lines
from jaxcb._differences.numerics.search import Found, Search
from jaxcb._differences.numerics.steps import Array, noise_gain, parabola

_MOST_OWN_ERROR = 0.005


class Place(NamedTuple):
    element: int
    #: Those that moved.
    inputs: Array
    result: int


@dataclass
class Findings:
    """What the user has to be told: the first case of each kind."""

    #: With the steps that were tried, and their slopes.
    unsteady: tuple[Place, Array, Array] | None = None
    stairs: Place | None = None
    #: Real steps in many inputs give the first slope, and complex steps or the pattern the second.
    contradiction: tuple[Place, float, float] | None = None
    is_sparse: bool = False
    #: The elements in which some line had no finite value at any step.
    failed: set[int] = field(default_factory=set)


class Block(NamedTuple):
    """The slopes of some colours. A later block replaces an earlier one where `is_new`."""

    colours: slice
    slopes: Array
    is_new: Array | None = None


class _Pass(NamedTuple):
    slope: Array
    bend: Array | None
    rung: Rungs | None


class Slopes:
    """Iterating over it calls the function."""

    def __init__(self, lines: Lines, findings: Findings) -> None:
        self.findings, around, scheme = findings, lines.around, lines.around.scheme
        self.has_value = np.isfinite(around.value)
        self.lines, self.scheme = lines, scheme
        self.is_moved = (lines.reach.first > 0) & self.has_value.any(1, keepdims=True)
        self.is_checked = scheme.step is None
        self.is_central = scheme.method == "central" or scheme.role == "inner"
        self.near, self.far = lines.offsets(lines.reach.first * self.is_moved)
        self.gain = noise_gain(self.near, self.far) if self.is_central else 2 / np.abs(self.far)
        if scheme.method == "complex":
            self.far, self.gain = lines.reach.first * self.is_moved, np.zeros_like(self.far)
        self.gain[~self.is_moved] = 0
        self.step = np.abs(self.far)
        self.joint_near, self.joint = self._joint_offsets()
        # For each result: the joint response, its bend, the noise that those gather, and the
        # largest slope, slope times size, and bend times size.
        self.predicted, self.predicted_bend, self.spread = np.zeros((3, *around.value.shape))
        self.largest, self.largest_scaled, self.largest_bend = np.zeros((3, *around.value.shape))
        self.largest_of_line = np.zeros_like(self.far)
        self.has_failed = np.zeros_like(self.is_moved)

    def __iter__(self) -> Iterator[Block]:
        lines, around = self.lines, self.lines.around
        batches = [*lines.batches(1 + self.is_central)]
        joint = [lines.move_together(own) for own in (self.joint_near, self.joint)]
        for colours in batches:
            extra = joint if self.is_checked and colours is batches[-1] else []
            first, changes = self._differences(colours, self.is_moved, extra)
            self._gather(colours, first)
            yield Block(colours, first.slope)

        trusted = np.zeros_like(self.largest)
        if self.is_checked:
            noise, is_doubted = self._noise(*(change[:, 0] for change in changes))
            worst = np.max(lines.reach.size * self.gain, 1, keepdims=True)
            trusted = np.fmax(self.largest_scaled - 10 * (noise + around.rounding) * worst, 0)
        if self.scheme.method == "complex":
            is_suspect = np.zeros_like(self.is_moved)
        elif self.is_checked:
            is_suspect = self._flat_with_an_effect() | self.has_failed
            for colours in batches:
                is_suspect |= self._fail_the_check(colours, noise)
        else:
            is_suspect = lines.smallness < self.scheme.epsilon ** (5 / 12)
        is_suspect &= self.is_moved
        self.findings.failed.update(around.elements[(self.has_failed & ~is_suspect).any(1)])

        joint_error = np.zeros_like(self.predicted)
        for colours in batches if is_suspect.any() else ():
            is_open = lines.per_slope(is_suspect, colours) & self.has_value[:, None]
            if not is_open.any():
                continue
            if len(batches) > 1:
                first, _ = self._differences(colours, is_suspect, [])
            found = Search(lines, colours, is_open, trusted).run(first.rung)
            self._record(found)
            slopes = first.slope.copy()
            slopes[found.place] = found.estimate.slope
            yield Block(colours, slopes, is_suspect)
            if self.is_checked and lines.colouring:
                np.logical_or.at(is_doubted, found.place[::2], found.is_stairs)
                self._predict_anew(found, first.slope[found.place], joint_error)
        if self.is_checked and (lines.colouring or self.scheme.method == "complex"):
            self._test_the_declaration(is_doubted, joint_error)

    def _joint_offsets(self) -> tuple[Array, Array]:
        reach, count = self.lines.reach, self.far.shape[1]
        # With many lines, whole steps would add up to one that is too long.
        shrink = np.cbrt(self.scheme.tolerance / self.scheme.unit**2) / np.sqrt(count)
        step = reach.central * self.is_moved
        near, far = reach.offsets(step)
        is_even = (near == -far).all(1, keepdims=True)
        signs = np.where((near == -far) & (_spread_out(count, 3**0.5) < 0.5), -1, 1)
        far = self.lines.exact(far * signs * _fractions(count) * min(shrink, 1))
        return np.where(is_even, -far, far / 2), far

    def _differences(
        self, colours: slice, is_moved: Array, extra: list[tuple[Array, Array]]
    ) -> tuple[_Pass, list[Array]]:
        """Also gives the changes at the `extra` points, which share the batch."""
        lines, near, far = self.lines, self.near * is_moved, self.far * is_moved

        def weighted(weights: Array, changes: Array) -> Array:
            product: Array = lines.per_slope(np.where(is_moved, weights, 0), colours) * changes
            return product

        if self.scheme.method == "complex":
            (changes,) = lines.around.sample([lines.move(1j * far, colours)])
            slope = np.where(np.isfinite(changes), changes.imag, np.nan)
            return _Pass(weighted(1 / far, slope), None, None), lines.around.sample(extra)
        if not self.is_central:
            changes, *rest = lines.around.sample([lines.move(far, colours), *extra])
            return _Pass(weighted(1 / far, changes), None, None), rest
        moves = [lines.move(near, colours), lines.move(far, colours), *extra]
        at_near, at_far, *rest = lines.around.sample(moves)
        weights = zip(parabola(near, far, 1, 0), parabola(near, far, 0, 1), strict=True)
        slope, bend = (weighted(a, at_near) + weighted(b, at_far) for a, b in weights)
        return _Pass(slope, bend, Rungs(near, far, at_near, at_far)), rest

    def _gather(self, colours: slice, first: _Pass) -> None:
        """Adds a block to what is known of each result and line."""
        lines, slope, bend = self.lines, first.slope, first.bend
        if (is_bad := ~np.isfinite(slope)).any():
            is_lost = is_bad & lines.per_slope(lines.reach.first > 0, colours)
            slope[is_bad] = np.where(is_lost, np.nan, 0)[is_bad]
            self.has_failed |= (
                lines.largest_per_line(is_lost & self.has_value[:, None], colours) > 0
            )
            slope = np.where(is_bad, 0, slope)
            bend = None if bend is None else np.where(is_bad, 0, bend)
        if not self.is_checked:
            return
        magnitude, size = np.abs(slope), lines.per_slope(lines.reach.size, colours)
        self.predicted += (lines.per_slope(self.joint, colours) * slope).sum(1)
        self.spread += lines.per_slope((self.joint * self.gain) ** 2, colours).sum(1)
        if bend is not None:
            share = np.where(self.is_moved, self.joint * (self.joint / self.step), 0)
            self.predicted_bend += (lines.per_slope(share, colours) * bend).sum(1)
            bend = np.abs(bend)
            magnitude += bend
            self.largest_bend = np.maximum(self.largest_bend, (bend * size).max(1, initial=0))
        self.largest = np.maximum(self.largest, magnitude.max(1, initial=0))
        self.largest_scaled = np.maximum(self.largest_scaled, (magnitude * size).max(1, initial=0))
        self.largest_of_line += lines.largest_per_line(magnitude, colours)

    def _noise(self, at_near: Array, at_far: Array) -> tuple[Array, Array]:
        """For each result: the misfit that rounding does not explain, and whether it is large."""
        around, tolerance = self.lines.around, self.scheme.tolerance
        near = np.where((self.joint_near == -self.joint).all(1, keepdims=True), -1, 0.5)
        slope, bend = parabola(near, np.ones_like(near), at_near, at_far)
        rounding = around.rounding + self.scheme.rounding * self.largest_scaled
        rounding *= 2 * np.sqrt(self.spread + noise_gain(near, np.ones_like(near)) ** 2)
        noise = np.maximum(np.abs(slope - self.predicted) - rounding, 0)

        # Steps to both sides of a narrow peak agree on a slope of zero. Only their bend tells, and
        # that can be predicted only where the inputs do not interact.
        relative_step = np.max(np.abs(self.joint) / self.lines.reach.size, 1, keepdims=True)
        is_bent = self.largest_bend > 2 * tolerance**0.5 * self.largest_scaled
        misfit = np.abs(bend - self.predicted_bend) - 2 * rounding
        is_bent &= misfit > 0.02 * np.abs(self.predicted_bend)
        noise = np.where(is_bent, np.maximum(noise, self.largest_bend * relative_step), noise)
        # Rounded output can fit well by chance. It then shows no bend, as only a straight line does.
        has_no_bend = self.is_central & (self.largest_bend * relative_step + abs(bend) < rounding)
        noise *= np.where(has_no_bend, tolerance / self.scheme.tight_tolerance, 1)
        noise = np.where(self.has_value, np.where(np.isnan(noise), np.inf, noise), 0)
        scale = np.maximum(
            self.largest_scaled, self.scheme.floor * self.largest_scaled.max(1, keepdims=True)
        )
        return noise, noise > tolerance * relative_step * scale

    def _fail_the_check(self, colours: slice, noise: Array) -> Array:
        """The lines with a slope that the noise in its result could spoil."""
        lines, scheme = self.lines, self.scheme
        # A forward difference has a larger error of its own.
        tolerance = scheme.tolerance * (1 if self.is_central else 3)
        strictness = scheme.tolerance / lines.tolerance

        def per_slope(of_lines: Array) -> Array:
            return lines.per_slope(np.where(self.is_moved, of_lines, 0), colours)

        from_noise = noise[:, None] * per_slope(np.sqrt(strictness) / np.abs(self.joint))
        rounding = np.where(self.has_value, lines.around.rounding, 0)
        from_rounding = rounding[:, None] * per_slope(strictness * self.gain)

        def yardstick(largest_scaled: Array, largest: Array) -> Array:
            """The largest slope, as it is or times its line's size, whichever is stricter."""
            scaled = largest_scaled[:, None] * per_slope(1 / lines.reach.size)
            return np.minimum(scaled, largest[:, None])

        floor = (lines.smallness >= scheme.unit) * scheme.floor
        own = yardstick(self.largest_scaled, self.largest)
        overall = yardstick(*(x.max(1, keepdims=True) for x in (self.largest_scaled, self.largest)))
        is_spoilt = from_noise > tolerance * np.maximum(
            own, per_slope(floor * self.largest_of_line)
        )
        is_spoilt |= from_rounding > tolerance * np.maximum(own, per_slope(floor) * overall)
        if tolerance < _MOST_OWN_ERROR / 10:  # Other lines do not excuse one that is mostly noise.
            error = from_noise + rounding[:, None] * per_slope(self.gain)
            is_spoilt |= error > _MOST_OWN_ERROR * per_slope(self.largest_of_line)
        is_spoilt = lines.largest_per_line(is_spoilt, colours) > 0
        return is_spoilt & (self.largest_of_line > 0)

    def _flat_with_an_effect(self) -> Array:
        """Lines that changed nothing may be read with few digits. One long move clears them all."""
        lines = self.lines
        is_flat = self.is_moved & (self.largest_of_line == 0) & ~self.has_failed
        if lines.colouring:
            is_flat &= lines.colouring.colour >= 0
        is_shared = is_flat & (is_flat.sum(1, keepdims=True) > 1)
        if not is_shared.any():
            return is_flat
        step = lines.reach.longest * _fractions(is_flat.shape[1]) * is_shared
        changes = lines.around.sample([*map(lines.move_together, lines.offsets(step))])
        responds = (np.concatenate(changes, 1) != 0) & self.has_value[:, None]
        with_effect: Array = is_flat & (~is_shared | responds.any((1, 2))[:, None])
        return with_effect

    def _record(self, found: Found) -> None:
        estimate, findings, own = found.estimate, self.findings, (found.place[0], found.line)
        # A line's step is that of its largest slope.
        order = np.argsort(np.nan_to_num(np.abs(estimate.slope)))
        self.step[own[0][order], own[1][order]] = estimate.step[order]
        findings.failed.update(self.lines.around.elements[own[0][estimate.has_failed]])
        if found.seen and not findings.unsteady:
            findings.unsteady = self._place(found, found.is_unsteady), *found.seen
        if found.is_stairs.any() and not findings.stairs and self.scheme.role != "outer":
            findings.stairs = self._place(found, found.is_stairs)

    def _place(self, found: Found, where: Array, lines: Lines | None = None) -> Place:
        at, lines = where.argmax(), lines or self.lines
        element, _, result = (int(index[at]) for index in found.place)
        offsets = np.zeros_like(lines.reach.size)
        offsets[element, found.line[at]] = 1
        inputs = lines.around.inputs[0, lines.per_input(offsets)[element] != 0]
        return Place(int(lines.around.elements[element]), inputs, result)

    def _predict_anew(self, found: Found, old_slopes: Array, joint_error: Array) -> None:
        """Gives the lines that were searched their new steps in the joint move."""
        own, rows = (found.place[0], found.line), found.place[::2]
        np.add.at(self.predicted, rows, -self.joint[own] * np.nan_to_num(old_slopes))
        _, far = self.lines.reach.offsets(self.step)
        self.joint[own] = (far * _fractions(far.shape[1]))[own]
        np.add.at(self.predicted, rows, self.joint[own] * found.estimate.slope)
        np.add.at(
            joint_error,
            rows,
            np.abs(self.joint[own])
            * (found.estimate.error + found.estimate.bend * found.estimate.is_kink),
        )

    def _test_the_declaration(self, is_doubted: Array, joint_error: Array) -> None:
        """Whether real steps in all the lines give a steady slope, and another than predicted."""
        is_doubted = is_doubted & np.isfinite(self.predicted) & ~self.has_failed.any(1)[:, None]
        if not is_doubted.any():
            return
        direction = self.lines.per_input(self.joint)
        line = Lines.along(self.lines.around, direction, np.zeros(direction.shape, int))
        start = np.minimum(1, np.maximum(line.reach.above, line.reach.below))
        relative_step = np.max(np.abs(self.joint) / self.lines.reach.size, 1, keepdims=True)
        scale = np.maximum(
            self.largest_scaled, self.scheme.floor * self.largest_scaled.max(1, keepdims=True)
        )
        allowed = 10 * (joint_error + self.scheme.tolerance * relative_step * scale)

        def real_slopes(step: Array, where: Array) -> Found:
            own = replace(line, reach=line.reach._replace(central=step))
            return Search(own, slice(0, 1), where[:, None], np.zeros_like(scale)).run()

        found = real_slopes(start, is_doubted)
        rows, real = found.place[::2], found.estimate
        margin = allowed[rows] + 10 * real.error + 2 * real.bend
        margin += (real.slope == 0) * 1e3 * self.scheme.epsilon / line.reach.longest[rows[0], 0]
        differs = (real.misfit < FAIR / 10) & (abs(real.slope - self.predicted[rows]) > margin)
        if self.scheme.method == "complex":  # Those do not see stairs.
            differs &= ~found.is_stairs
        if not differs.any():
            return
        # Short steps can be steady, and yet too short for one term of the function to feel.
        longer = real_slopes(np.maximum(line.reach.usual, start), is_doubted).estimate
        differs &= ~(
            abs(longer.slope - self.predicted[rows]) < abs(real.slope - longer.slope) / 100
        )
        if not differs.any():
            return
        at = differs.argmax()
        slopes = float(real.slope[at]), float(self.predicted[rows][at])
        self.findings.is_sparse = self.lines.colouring is not None
        self.findings.contradiction = self._place(found, differs, line), *slopes


def _fractions(count: int) -> Array:
    """No two alike, and none simple, so that errors in different lines do not cancel."""
    fractions: Array = 0.45 + 0.4 * _spread_out(count, 2**0.5)
    return fractions


def _spread_out(count: int, irrational: float) -> Array:
    return np.arange(1, count + 1) * irrational % 1
