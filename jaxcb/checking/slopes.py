"""Directional derivatives by central differences, with a step and an error found from the data."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import jax
import numpy as np

from jaxcb.checking.subject import Subject, Wide, distance, size_of, widen

_DIRECTIONS = 3
_STEP_RATIO = 4
_SAFETY_FACTOR = 10


@dataclass(frozen=True)
class Slope:
    """The derivative of one result, stacked over the directions."""

    value: Wide
    #: A bound on the norm of its error.
    error: float

    @property
    def relative_error(self) -> float:
        size = size_of(self.value)
        return self.error / size if size else math.inf

    @property
    def is_conclusive(self) -> bool:
        return self.relative_error < 0.2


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
        directions = [_direction(subject, x, scale) for _ in range(_DIRECTIONS)]
        slopes = _best_slopes(subject, operand, directions)
        attempts.append(([subject.cast(direction, x) for direction in directions], slopes))
        if all(slope.relative_error < 0.01 for slope in slopes.values()):
            break
    return min(attempts, key=lambda a: sum(min(s.relative_error, 1) for s in a[1].values()))


def _direction(subject: Subject, x: jax.Array, scale: Wide) -> Wide:
    """Has few bits, so that adding a power of two times it to `x` rounds nothing."""

    def part() -> Wide:
        return np.asarray(subject.random.choice([-7, -6, -5, -4, 4, 5, 6, 7], x.shape) / 8)

    unit = np.exp2(np.floor(np.log2(scale)))
    return np.asarray(unit * (part() + 1j * part() if np.iscomplexobj(widen(x)) else part()))


def _best_slopes(subject: Subject, operand: int, directions: list[Wide]) -> dict[int, Slope]:
    """For each result, the estimate that changes least when the step shrinks."""
    x = subject.values[operand]
    best: dict[int, Slope] = {}
    coarser: dict[int, Wide] = {}
    for step, finer in _differences(subject, operand, directions):
        for index, value in coarser.items():
            result = subject.results[index]
            rounding = subject.epsilon(result) * size_of(widen(result)) / (step * _STEP_RATIO)
            is_defined = np.broadcast_to(np.isfinite(widen(result)), value.shape)
            change = distance(value, finer[index])
            if not np.isfinite(finer[index][is_defined]).all():
                change = math.inf
            slope = Slope(np.where(is_defined, value, np.nan), _SAFETY_FACTOR * (change + rounding))
            known = best.setdefault(index, slope)
            if (slope.relative_error, slope.error) < (known.relative_error, known.error):
                best[index] = slope
        if best and all(s.relative_error < subject.tolerance(x) / 10 for s in best.values()):
            break
        coarser = finer
    return best


def _differences(
    subject: Subject, operand: int, directions: list[Wide]
) -> Iterator[tuple[float, dict[int, Wide]]]:
    x = subject.values[operand]
    function, point = subject.varying([operand]), widen(x)
    step = 1 / 16
    smallest = min(16 * subject.epsilon(x), step / _STEP_RATIO)
    while step >= smallest:
        pairs = [
            [function(subject.cast(point + sign * step * direction, x)) for sign in (1, -1)]
            for direction in directions
        ]
        with np.errstate(invalid="ignore", over="ignore"):
            quotients = {
                index: np.stack([widen(a[index]) - widen(b[index]) for a, b in pairs]) / (2 * step)
                for index in subject.inexact_results
            }
        yield step, quotients
        step /= _STEP_RATIO
