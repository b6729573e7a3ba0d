"""Searches along many lines at once, with one batch of calls for each rung of their ladders."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, TypeVar

import numpy as np

from jaxcb._differences.numerics.findings import Place
from jaxcb._differences.numerics.ladder import FAIR, Estimate, Ladder, Rungs, Task
from jaxcb._differences.numerics.lines import Lines
from jaxcb._differences.numerics.next_step import Advice, advise
from jaxcb._differences.numerics.steps import Array

T = TypeVar("T", Advice, Estimate)

_MOST_RUNGS = 20
#: The slopes that are judged together, which bounds the memory for that.
_SLICE = 1 << 14


class Found(NamedTuple):
    """The outcome of a search, with one entry for each slope that was searched for."""

    #: The element, the colour and the result.
    place: tuple[Array, ...]
    line: Array
    estimate: Estimate
    is_unsteady: Array
    #: Whether short steps were exactly flat, and the slope is that of long ones.
    is_stairs: Array
    #: The steps and slopes of the first one that is unsteady.
    seen: tuple[Array, Array] | None

    def first(self, where: Array, lines: Lines) -> Place:
        at = where.argmax()
        element, _, result = (int(index[at]) for index in self.place)
        offsets = np.zeros_like(lines.reach.size)
        offsets[element, self.line[at]] = 1
        inputs = lines.around.inputs[0, lines.per_input(offsets)[element] != 0]
        return Place(int(lines.around.elements[element]), inputs, result)


class Search:
    """For the slopes of some colours where `is_open`.

    `trusted` has, for each result, the largest slope times its line's size that is already known.
    """

    def __init__(self, lines: Lines, colours: slice, is_open: Array, trusted: Array) -> None:
        self.lines, self.colours, around = lines, colours, lines.around
        is_open = is_open & around.has_value[:, None]
        self.place = element, _, result = is_open.nonzero()
        self.line = np.broadcast_to(lines.owners(colours), is_open.shape[1:])[self.place[1:]]
        # Indices into the flattened arrays of the lines, and of the values.
        self.own = element * lines.reach.size.shape[1] + self.line
        self.row = element * around.value.shape[1] + result
        self.size = lines.reach.size.take(self.own)
        # The largest steady slopes so far: of each result in two units, and along each line.
        self.largest_scaled = trusted.flatten()
        self.largest = (trusted / lines.reach.size.max(1, keepdims=True)).ravel()
        self.largest_of_line = np.zeros(lines.reach.size.size)

    def run(self, first: Rungs | None = None) -> Found:
        """`first` is the rung at the central step, for all the slopes, if it has been sampled."""
        active = np.arange(len(self.own))
        ladders = Rungs(*(field[None] for field in self._first_rung(first)))
        task = self._task(ladders)
        finished: list[tuple[Array, Rungs]] = []
        while active.size:
            steps = self._next_steps(active, _judged(ladders, task, active, advise))
            goes_on = (steps.take(self.own[active]) > 0) & (len(ladders.far) < _MOST_RUNGS)
            finished.append((active[~goes_on], Rungs(*(own[:, ~goes_on] for own in ladders))))
            if (active := active[goes_on]).size:
                rung = self._rung(*self.lines.offsets(steps), active)
                ladders = _with_rung(Rungs(*(own[:, goes_on] for own in ladders)), rung)
        return self._verdict([part for part in finished if part[0].size], task)

    def _rung(self, near: Array, far: Array, slopes: Array) -> Rungs:
        own, place = self.own[slopes], tuple(index[slopes] for index in self.place)
        is_moved = np.bincount(own, minlength=far.size).reshape(far.shape) > 0
        moves = [self.lines.move(offsets * is_moved, self.colours) for offsets in (near, far)]
        at_near, at_far = self.lines.around.sample(moves)
        return Rungs(near.take(own), far.take(own), at_near[place], at_far[place])

    def _first_rung(self, known: Rungs | None) -> Rungs:
        reach, slopes = self.lines.reach, np.arange(len(self.own))
        if known:
            near, far = known.near.take(self.own), known.far.take(self.own)
            return Rungs(near, far, known.at_near[self.place], known.at_far[self.place])
        rung = self._rung(*self.lines.offsets(reach.central), slopes)
        is_edge = ~np.isfinite(rung.at_near) & np.isfinite(rung.at_far) & (rung.near < 0)
        if self.lines.around.scheme.method == "forward" and is_edge.any():
            # Forward differences work at the lower end of a domain, so their search has to as well.
            below = reach.below.copy()
            below.put(self.own[is_edge & (rung.far > 0)], 0)
            self.lines = replace(self.lines, reach=reach._replace(below=below))
            rung = self._rung(*self.lines.offsets(reach.central), slopes)
        return rung

    def _task(self, first: Rungs) -> Task:
        lines, own, around = self.lines, self.own, self.lines.around
        step, usual, shortest, longest = (field.take(own) for field in lines.reach[2:6])
        # Steps of a few units in the last place can agree by chance.
        shortest = np.minimum(16 * shortest, step)
        tenth = np.clip(0.1 * self.size, step, longest)
        # Most results that ignore a line which others feel are just independent of it.
        responds = (first.at_near[0] != 0) | (first.at_far[0] != 0)
        is_beside = ~responds & (np.bincount(own, responds)[own] > 0)
        if_flat = np.where(is_beside, np.maximum(tenth, usual), longest)
        magnitude = np.fmax.reduce(np.abs(around.value), 1)[self.place[0]]
        good, rounding = lines.tolerance.take(own), around.rounding.take(self.row)
        # A difference of differences in float32 has few digits to lose.
        fair = np.maximum(
            good,
            max(FAIR, min(40 * around.scheme.tolerance, 0.15) * (around.scheme.role == "outer")),
        )
        return Task(step, usual, shortest, tenth, longest, if_flat, good, fair, rounding, magnitude)

    def _next_steps(self, active: Array, advice: Advice) -> Array:
        """Each line follows the advice for its least steady slope that still matters."""
        own, row, size = self.own[active], self.row[active], self.size[active]
        np.maximum.at(self.largest_scaled, row, advice.steady_size * size)
        np.maximum.at(self.largest, row, advice.steady_size)
        np.maximum.at(self.largest_of_line, own, advice.steady_size)
        yardstick = np.minimum(self.largest_scaled[row] / size, self.largest[row])
        is_ordinary = self.lines.smallness.take(own) >= self.lines.around.scheme.unit
        floor = is_ordinary * self.lines.around.scheme.floor * self.largest_of_line[own]
        matters = (advice.step > 0) & (advice.negligible_beside > np.maximum(yardstick, floor))

        worst, steps = np.zeros((2, *self.lines.reach.size.shape))
        np.maximum.at(worst.ravel(), own[matters], advice.misfit[matters])
        leads = matters & (advice.misfit == worst.take(own))
        steps.put(own[leads], advice.step[leads])
        chosen: Array = steps
        return chosen

    def _verdict(self, finished: list[tuple[Array, Rungs]], task: Task) -> Found:
        order = np.argsort(np.concatenate([slopes for slopes, _ in finished]))
        parts = [_judged(ladders, task, slopes, Ladder.estimate) for slopes, ladders in finished]
        found = Estimate(*(np.concatenate(field)[order] for field in zip(*parts, strict=True)))

        is_stairs = found.flat_step > 128 * self.lines.around.scheme.epsilon
        is_plateau = self._moves_further_out(finished, found.flat_step * is_stairs)

        scaled = self.largest_scaled[self.row] / np.maximum(self.size, 10 * task.longest)
        largest = np.max([scaled, self.largest[self.row], self.largest_of_line[self.own]], 0)
        fair = task.fair
        is_small = (found.error <= fair * np.maximum(largest, found.excuse)) & ~found.jumps
        is_unsteady = ~((found.misfit <= fair) | is_small & np.isfinite(found.slope) | is_plateau)
        slope = np.where(is_unsteady, np.nan, np.where(is_plateau, 0, found.slope))
        found = found._replace(slope=slope, error=np.where(is_plateau, 0, found.error))

        seen = None
        for slopes, ladders in finished:
            for at in np.flatnonzero(slopes == is_unsteady.argmax()) if is_unsteady.any() else ():
                rungs = Rungs(*(field[:, at] for field in ladders))
                seen = np.abs(rungs.far), (rungs.at_far - rungs.at_near) / (rungs.far - rungs.near)
        is_stairs &= ~is_plateau & ~is_unsteady
        return Found(self.place, self.line, found, is_unsteady, is_stairs, seen)

    def _moves_further_out(self, finished: list[tuple[Array, Rungs]], flat_step: Array) -> Array:
        """Stairs are flat beside the furthest point too. The slope around a plateau is not."""
        if not flat_step.any():
            return flat_step > 0
        far, at_far = np.zeros((2, len(flat_step)))
        for slopes, ladders in finished:
            last = len(ladders.far) - 1 - np.isfinite(ladders.at_far[::-1]).argmax(0)
            far[slopes], at_far[slopes] = (own[last, np.arange(len(last))] for own in ladders[1::2])
        asks = np.flatnonzero(flat_step)
        offsets = np.zeros(self.lines.reach.size.shape)
        offsets.put(self.own[asks], far[asks] - np.sign(far[asks]) * flat_step[asks] / 1e3)
        (changes,) = self.lines.around.sample([self.lines.move(offsets, self.colours)])
        shift, change = np.abs(far - offsets.take(self.own)), np.abs(changes[self.place] - at_far)
        # The edge of a stair would give far more.
        is_smooth: Array = (change > 0) & (change < 100 * shift * np.abs(at_far / far))
        is_smooth &= shift < flat_step / 100
        return is_smooth


def _judged(ladders: Rungs, task: Task, slopes: Array, judge: Callable[[Ladder], T]) -> T:
    def part(own: slice) -> T:
        rungs = Rungs(*(field[:, own] for field in ladders))
        return judge(Ladder(rungs, Task(*(field[slopes[own]] for field in task))))

    parts = [part(slice(start, start + _SLICE)) for start in range(0, len(slopes), _SLICE)]
    return type(parts[0])(*map(np.concatenate, zip(*parts, strict=True)))


def _with_rung(ladders: Rungs, rung: Rungs) -> Rungs:
    joined = Rungs(*(np.vstack(pair) for pair in zip(ladders, rung, strict=True)))
    order = np.abs(joined.far).argsort(0)
    return Rungs(*(np.take_along_axis(field, order, 0) for field in joined))
