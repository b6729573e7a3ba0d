"""One difference along each line, and a search along those that fail their check."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxcb._differences.numerics.check import Check
from jaxcb._differences.numerics.findings import Findings
from jaxcb._differences.numerics.ladder import Rungs
from jaxcb._differences.numerics.lines import Lines
from jaxcb._differences.numerics.search import Found, Search
from jaxcb._differences.numerics.steps import Array, noise_gain, parabola


class Block(NamedTuple):
    """The slopes of some colours. A later block replaces an earlier one where `is_new`."""

    colours: slice
    slopes: Array
    is_new: Array | None = None


class _Pass(NamedTuple):
    slope: Array
    bend: Array | None = None
    rung: Rungs | None = None


class Slopes:
    """The checked slopes along some lines. Iterating over this calls the function."""

    def __init__(self, lines: Lines, findings: Findings) -> None:
        self._lines, self._findings, scheme = lines, findings, lines.around.scheme
        step = lines.reach.first * lines.is_moved
        if scheme.method == "complex":
            self._near, self._far, self._gain = step, step, np.zeros_like(step)
        elif scheme.is_central:
            self._near, self._far = lines.offsets(step)
            self._gain = np.where(lines.is_moved, noise_gain(self._near, self._far), 0)
        else:
            self._near = self._far = lines.exact(lines.reach.farther(step))
            self._gain = np.where(lines.is_moved, 2 / np.abs(self._far), 0)
        self._has_failed = np.zeros_like(lines.is_moved)

    def __iter__(self) -> Iterator[Block]:
        lines, around, scheme = self._lines, self._lines.around, self._lines.around.scheme
        batches = [*lines.batches(1 + scheme.is_central)]
        check = Check(lines, np.abs(self._far), self._gain) if scheme.step is None else None
        for colours in batches:
            extra = check.moves if check and colours is batches[-1] else []
            first, changes = self._differences(colours, lines.is_moved, extra)
            finite = self._finite(colours, first)
            if check:
                check.add(colours, finite.slope, finite.bend)
            yield Block(colours, first.slope)

        if check:
            check.compare(*changes)
        if scheme.method == "complex":
            is_suspect = np.zeros_like(lines.is_moved)
        elif check:
            is_suspect = check.suspects(batches, self._has_failed)
        else:
            is_suspect = lines.is_moved & (lines.smallness < scheme.epsilon ** (5 / 12))
        self._findings.failed.update(around.elements[(self._has_failed & ~is_suspect).any(1)])

        for colours in batches if is_suspect.any() else ():
            is_open = lines.per_slope(is_suspect, colours) & around.has_value[:, None]
            if not is_open.any():
                continue
            if len(batches) > 1:  # Its first differences have not been kept.
                first, _ = self._differences(colours, is_suspect, [])
            trusted = check.trusted if check else np.zeros(around.value.shape)
            found = Search(lines, colours, is_open, trusted).run(first.rung)
            self._note(found)
            if check and lines.colouring:
                check.replace(found, first.slope[found.place])
            slopes = first.slope.copy()
            slopes[found.place] = found.estimate.slope
            yield Block(colours, slopes, is_suspect)
        if check and (lines.colouring or scheme.method == "complex"):
            found_wrong = check.contradiction(self._has_failed)
            self._findings.contradiction = self._findings.contradiction or found_wrong

    def _differences(
        self, colours: slice, is_moved: Array, extra: list[tuple[Array, Array]]
    ) -> tuple[_Pass, list[Array]]:
        """Also gives the changes at the `extra` points, which share the batch."""
        lines, near, far = self._lines, self._near * is_moved, self._far * is_moved

        def weighted(weights: Array, changes: Array) -> Array:
            product: Array = lines.per_slope(np.where(is_moved, weights, 0), colours) * changes
            return product

        if lines.around.scheme.method == "complex":
            (changes,) = lines.around.sample([lines.move(1j * far, colours)])
            changes = np.where(np.isfinite(changes), changes.imag, np.nan)
            return _Pass(weighted(1 / far, changes)), lines.around.sample(extra)
        if not lines.around.scheme.is_central:
            changes, *rest = lines.around.sample([lines.move(far, colours), *extra])
            changes *= lines.per_slope(np.where(is_moved, 1 / far, 0), colours)
            return _Pass(changes), rest
        moves = [lines.move(near, colours), lines.move(far, colours), *extra]
        at_near, at_far, *rest = lines.around.sample(moves)
        rung = Rungs(near, far, at_near, at_far)
        if np.array_equal(near, -far):
            half = 0.5 / far
            return _Pass(
                weighted(half, at_far - at_near), weighted(half, at_far + at_near), rung
            ), rest
        weights = zip(parabola(near, far, 1, 0), parabola(near, far, 0, 1), strict=True)
        slope, bend = (weighted(a, at_near) + weighted(b, at_far) for a, b in weights)
        return _Pass(slope, bend, rung), rest

    def _finite(self, colours: slice, first: _Pass) -> _Pass:
        """With zeros for the slopes that are lost. Those become NaN in `first`."""
        lines, is_finite = self._lines, np.isfinite(first.slope)
        if is_finite.all():
            return first
        is_lost = ~is_finite & lines.per_slope(lines.reach.first > 0, colours)
        np.copyto(first.slope, np.where(is_lost, np.nan, 0), where=~is_finite)
        has_failed = is_lost & lines.around.has_value[:, None]
        self._has_failed |= lines.largest_per_line(has_failed, colours) > 0
        bend = None if first.bend is None else np.where(is_finite, first.bend, 0)
        return _Pass(np.where(is_finite, first.slope, 0), bend)

    def _note(self, found: Found) -> None:
        lines, findings = self._lines, self._findings
        findings.failed.update(lines.around.elements[found.place[0][found.estimate.has_failed]])
        if found.seen and not findings.unsteady:
            findings.unsteady = found.first(found.is_unsteady, lines), *found.seen
        # The stairs that an outer difference sees are the inner one's rounding.
        if found.is_stairs.any() and not findings.stairs and lines.around.scheme.role != "outer":
            findings.stairs = found.first(found.is_stairs, lines)
