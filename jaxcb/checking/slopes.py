"""Directional derivatives from a search for the step, which is what rules are compared with."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from jaxcb._autodiff import flat
from jaxcb._differences import vectors
from jaxcb._differences.numerics.lines import Lines, Neighbourhood
from jaxcb._differences.numerics.search import Search
from jaxcb._differences.numerics.steps import Scheme, parabola, reach_of
from jaxcb._model.operation import Port
from jaxcb.checking.subject import Subject, Wide, norm, size_of, widen

_RANDOM_DIRECTIONS = 3
#: An operand with no more values than this has a direction for each.
_FEW_VALUES = 8
_SAFETY_FACTOR = 10
_LONG_STEP = 0.01


@dataclass(frozen=True)
class Slope:
    """The derivative of one result, stacked over the directions."""

    value: Wide
    #: A bound on the norm of its error.
    error: float
    #: How much it changes over the step that gave it.
    bend: float = 0
    is_kink: bool = False
    is_steady: bool = True

    @property
    def is_conclusive(self) -> bool:
        """It is also if it is zero, at a point from which the function clearly moves away."""
        size = size_of(self.value)
        is_resolved = self.error < 0.2 * size or not size or size + self.error < self.bend / 10
        return is_resolved and self.is_steady


class Reference:
    """The slopes of every floating result in one operand."""

    def __init__(self, subject: Subject, operand: int) -> None:
        self._subject, self._operand, x = subject, operand, subject.values[operand]
        self._port = Port("", x.shape, widen(x).dtype)
        results = [widen(subject.results[index]) for index in subject.inexact_results]
        self._result_ports = [Port("", y.shape, y.dtype) for y in results]
        with np.errstate(all="ignore"):
            around = self._neighbourhood(vectors.flatten(results, 0)[None])
            self.sizes = around.reach.size[0]
            self._lengths = np.minimum(self.sizes, 10 * around.reach.longest[0])
            self._random = self._random_directions(around)
            self._is_by_value = 0 < flat.width(self._port) <= _FEW_VALUES
            along = np.diag(self._lengths) if self._is_by_value else self._random
            along = vectors.flatten([widen(jnp.stack(self._as_operands(along)))], 1)
            around = around[np.zeros(len(along), int)]
            self._lines = Lines.along(around, along, np.zeros(along.shape, int))
            self.directions = self._as_operands(along)
            self._search()

    @property
    def random_directions(self) -> list[jax.Array]:
        return self._as_operands(self._random)

    def _neighbourhood(self, value: Wide) -> Neighbourhood:
        subject, given = self._subject, self._subject.values[self._operand]
        x, parts = vectors.flatten([widen(given)], 0)[None], flat.parts(self._port)
        modulus, below, above = (
            np.repeat(own.ravel(), parts)[None]
            for own in (abs(widen(given)), *subject.room(self._operand))
        )
        epsilon = subject.epsilon(given, *subject.results)
        scheme = Scheme("central", epsilon, float(jnp.finfo(given.dtype).tiny))
        resolution = np.full_like(x, subject.epsilon(given))
        known = np.nan_to_num(x, posinf=0, neginf=0)
        limits = {"lower": known - below, "upper": known + above, "scale": np.array(np.nan)}
        reach = reach_of(x, scheme, modulus=modulus, resolution=resolution, **limits)

        def function(_: Wide, points: Wide) -> Wide:
            (moved,) = vectors.unflatten(points, [self._port])
            return vectors.flatten(subject.results_at(self._operand, moved), 1)

        inputs = np.arange(x.size)[None]
        return Neighbourhood(function, scheme, np.arange(1), x, value, reach, resolution, inputs)

    def _random_directions(self, around: Neighbourhood) -> Wide:
        """In proportion to each value, and to the side with room where the other has little."""
        reach, shape = around.reach, (_RANDOM_DIRECTIONS, around.x.size)
        factors = self._subject.random.choice([-7, -6, -5, -4, 4, 5, 6, 7], shape) / 8
        is_confined = np.minimum(reach.above, reach.below) < reach.longest
        inwards = np.where(reach.above >= reach.below, 1, -1) * np.abs(factors)
        return np.asarray(np.where(is_confined, inwards, factors) * self._lengths)

    def _as_operands(self, directions: Wide) -> list[jax.Array]:
        (stacked,) = vectors.unflatten(directions, [self._port])
        return [self._subject.cast(own, self._subject.values[self._operand]) for own in stacked]

    def _search(self) -> None:
        lines, shape = self._lines, self._lines.around.value.shape
        is_open = (lines.reach.first > 0)[..., None] & np.isfinite(lines.around.value)[:, None]
        value = np.where(np.isfinite(lines.around.value), 0, np.nan)
        error, bend, is_kink, is_unsteady = np.zeros((4, *shape))
        step = np.broadcast_to(lines.reach.central, shape).copy()
        if is_open.any():
            found = Search(lines, slice(0, 1), is_open, np.zeros(shape)).run()
            at, estimate = found.place[::2], found.estimate
            value[at] = np.where(found.is_unsteady & ~estimate.has_failed, 0, estimate.slope)
            error[at], step[at] = np.where(found.is_unsteady, np.inf, estimate.error), estimate.step
            bend[at], is_kink[at] = estimate.bend, estimate.is_kink
            is_unsteady[at] = found.is_unsteady
        self._value, self._error, self._step = value, error, step
        fields = (vectors.unflatten(own, self._result_ports) for own in (value, bend))
        spans = flat.spans(map(flat.width, self._result_ports))
        self.slopes = {
            index: Slope(
                slope,
                _SAFETY_FACTOR * norm(error[:, span]),
                size_of(change),
                bool(is_kink[:, span].any()),
                not is_unsteady[:, span].any(),
            )
            for index, slope, change, span in zip(
                self._subject.inexact_results, *fields, spans, strict=True
            )
        }

    @property
    def relative_error(self) -> float:
        error, size = norm(self._error), size_of(self._value)
        return error / size if size else math.inf if error == math.inf else 0

    @property
    def steps(self) -> Wide | None:
        """The best central step for each real value. None if the usual one will do."""
        best = np.take_along_axis(self._step, np.nan_to_num(abs(self._value)).argmax(1)[:, None], 1)
        factors = (best / self._lines.reach.central)[:, 0]
        if not (np.abs(np.log10(factors)) > 1).any():
            return None
        best = np.where(np.isfinite(factors), best[:, 0], np.nan)
        return np.asarray(self._lengths * (best if self._is_by_value else 0.7 * np.nanmedian(best)))

    @functools.cached_property
    def misprediction(self) -> float:
        """How far the slopes are from those over a step of 1%, beyond what curvature explains."""
        lines = self._lines
        with np.errstate(all="ignore"):
            step = np.minimum(_LONG_STEP, lines.reach.longest)
            offsets = lines.offsets(step)
            changes = lines.around.sample([lines.move(own, slice(0, 1)) for own in offsets])
            misfit = np.abs(parabola(*offsets, *(own[:, 0] for own in changes))[0] - self._value)
            # The error of a difference grows with the square of its step.
            misfit[~(misfit > 3 * self._error * np.maximum(step / self._step, 1) ** 2)] = 0
        size = size_of(self._value)
        return size_of(misfit) / size if size > 100 * norm(self._error) else 0
