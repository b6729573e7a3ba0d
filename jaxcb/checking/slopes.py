"""Directional derivatives by differences, with a step and an error found from the data."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass

import jax
import numpy as np

from jaxcb.checking.subject import Subject, Wide, distance, size_of, widen

_DIRECTIONS = 3
_FIRST_STEP, _STEP_RATIO = 1 / 16, 4
_SAFETY_FACTOR = 10


@dataclass(frozen=True)
class Slope:
    """The derivative of one result, stacked over the directions."""

    value: Wide
    #: A bound on the norm of its error.
    error: float
    #: How much it changes over the length of the directions.
    bend: float = 0

    @property
    def relative_error(self) -> float:
        size = size_of(self.value)
        return self.error / size if size else math.inf

    @property
    def is_resolved(self) -> bool:
        return self.relative_error < 0.2

    @property
    def is_conclusive(self) -> bool:
        """It is also if it is zero, at a point from which the function clearly moves away."""
        size = size_of(self.value)
        return self.is_resolved or not size or size + self.error < self.bend / 500


def estimate(subject: Subject, operand: int) -> tuple[list[jax.Array], dict[int, Slope]]:
    """Returns random directions for an operand, and the slope of each result along them."""
    x = subject.values[operand]
    size = np.abs(np.nan_to_num(widen(x)))
    # Steps in proportion to each value stay within the domain of log(x), and are too small to
    # show anything of exp(x) near 0.
    scales = [np.where(size == 0, 1, size)]
    if np.max(scales[0], initial=0) < 1:
        scales.append(np.ones_like(size))

    attempts = []
    for scale in scales:
        directions = [_direction(subject, operand, scale) for _ in range(_DIRECTIONS)]
        slopes = _best_slopes(subject, operand, directions)
        attempts.append(([subject.cast(direction, x) for direction in directions], slopes))
        if all(slope.relative_error < 0.01 for slope in slopes.values()):
            break

    def doubt(slope: Slope) -> tuple[float, bool]:
        return min(slope.relative_error, 1), not (slope.is_conclusive and slope.bend)

    return min(attempts, key=lambda a: tuple(np.sum([*map(doubt, a[1].values())], 0)))


def has_kink(subject: Subject, operand: int, directions: list[jax.Array], result: int) -> bool:
    """Whether the slopes on the two sides differ by an amount that a shorter step keeps."""
    x, y = subject.values[operand], subject.results[result]
    step = 2.0 ** math.ceil(math.log2(subject.tolerance(x, y)))
    wide = [widen(direction) for direction in directions]
    inner = [np.where(_is_blocked(subject, operand, _STEP_RATIO * step * d), 0, d) for d in wide]

    def jump(step: float) -> Wide:
        ahead, behind = (_changes(subject, operand, inner, s)[result] for s in (step, -step))
        return np.asarray((ahead + behind) / step)

    with np.errstate(invalid="ignore", over="ignore"):
        fine, coarse = jump(step), jump(_STEP_RATIO * step)
    rounding = _SAFETY_FACTOR * subject.epsilon(y) * size_of(widen(y)) / step
    return size_of(fine) > max(rounding, 4 * distance(coarse, fine))


def _direction(subject: Subject, operand: int, scale: Wide) -> Wide:
    """Has few bits, so that adding a power of two times it to the operand rounds nothing."""
    x = widen(subject.values[operand])

    def part() -> Wide:
        return np.asarray(subject.random.choice([-7, -6, -5, -4, 4, 5, 6, 7], x.shape) / 8)

    below, above = subject.room(operand)
    with np.errstate(divide="ignore"):
        unit = np.exp2(np.floor(np.log2(np.minimum(scale, np.maximum(below, above) / _FIRST_STEP))))
    direction = np.asarray(unit * (part() + 1j * part() if np.iscomplexobj(x) else part()))
    inwards = np.where(above >= below, 1, -1) * np.abs(direction)
    return np.where(_is_blocked(subject, operand, _FIRST_STEP * direction), inwards, direction)


def _is_blocked(subject: Subject, operand: int, offset: Wide) -> Wide:
    """Where the offset, or its opposite, would leave the bounds."""
    return np.asarray(np.abs(offset) > np.minimum(*subject.room(operand)))


def _best_slopes(subject: Subject, operand: int, directions: list[Wide]) -> dict[int, Slope]:
    """For each result, the estimate that changes least when the step shrinks."""
    x = subject.values[operand]
    best: dict[int, Slope] = {}
    coarser: dict[int, tuple[Wide, Wide]] = {}
    responses: dict[int, float] = {}

    def rank(slope: Slope) -> tuple[float, float]:
        return slope.relative_error if slope.is_resolved else math.inf, slope.error

    for step, finer in _differences(subject, operand, directions):
        for index, (value, secant) in coarser.items():
            result, own_step = subject.results[index], step * _STEP_RATIO
            rounding = subject.epsilon(result) * size_of(widen(result)) / own_step
            is_defined = np.broadcast_to(np.isfinite(widen(result)), value.shape)
            change = distance(value, finer[index][0])
            if not all(np.isfinite(v[is_defined]).all() for v in (value, finer[index][0])):
                change = math.inf
            else:
                responses.setdefault(index, size_of(secant) / own_step)
            slope = Slope(
                np.where(is_defined, value, np.nan),
                _SAFETY_FACTOR * (change + rounding),
                size_of(secant - value) / own_step,
            )
            best[index] = min(best.get(index, slope), slope, key=rank)
        if best and all(s.relative_error < subject.tolerance(x) / 10 for s in best.values()):
            break
        coarser = finer
    # A slope that is lost in its error says nothing of the bend, but the longest step does.
    return {
        index: slope
        if slope.is_resolved
        else dataclasses.replace(slope, bend=responses.get(index, 0))
        for index, slope in best.items()
    }


def _differences(
    subject: Subject, operand: int, directions: list[Wide]
) -> Iterator[tuple[float, dict[int, tuple[Wide, Wide]]]]:
    """For ever shorter steps, each result's slope to second order, and its plain secant."""
    step = _FIRST_STEP
    smallest = min(16 * subject.epsilon(subject.values[operand]), step / _STEP_RATIO)
    while step >= smallest:
        is_one_sided = any(_is_blocked(subject, operand, step * d).any() for d in directions)
        ahead = _changes(subject, operand, directions, step)
        other = _changes(subject, operand, directions, step / 2 if is_one_sided else -step)
        with np.errstate(invalid="ignore", over="ignore"):
            quotients = {
                i: ((4 * other[i] - a if is_one_sided else (a - other[i]) / 2) / step, a / step)
                for i, a in ahead.items()
            }
        yield step, quotients
        step /= _STEP_RATIO


def _changes(
    subject: Subject, operand: int, directions: list[Wide], step: float
) -> dict[int, Wide]:
    each = [subject.changes(operand, step * direction) for direction in directions]
    return {index: np.stack([own[index] for own in each]) for index in subject.inexact_results}
