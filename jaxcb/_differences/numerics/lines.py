"""A function around a batch of points, and the lines through them along which it is sampled."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from jaxcb._differences.numerics.sparsity import Colouring
from jaxcb._differences.numerics.steps import Array, Reach, Scheme

#: The most inputs and results, in bytes, that one batch of calls has.
BATCH_BYTES = 16 << 20


@dataclass(frozen=True)
class Neighbourhood:
    """A function, and the points around which it is sampled: one row for each batch element."""

    #: Takes the element of each point, and the points. Gives new values, NaN where it fails.
    function: Callable[[Array, Array], Array]
    scheme: Scheme
    elements: Array
    x: Array
    value: Array
    reach: Reach
    #: The machine epsilon of each input, and its number in messages, as one row each.
    resolution: Array
    inputs: Array

    def __getitem__(self, rows: slice | Array) -> Neighbourhood:
        reach = Reach(*(field[rows] for field in self.reach))
        elements, x, value = self.elements[rows], self.x[rows], self.value[rows]
        return replace(self, elements=elements, x=x, value=value, reach=reach)

    def in_inputs(self, inputs: Array) -> Neighbourhood:
        """The same with the other inputs held fixed."""
        if len(inputs) == self.x.shape[1]:
            return self

        def function(elements: Array, points: Array) -> Array:
            whole = self.x[np.searchsorted(self.elements, elements)].astype(points.dtype)
            whole[:, inputs] = points
            return self.function(elements, whole)

        reach = Reach(*(field[:, inputs] for field in self.reach))
        own = {name: getattr(self, name)[:, inputs] for name in ("x", "resolution", "inputs")}
        return replace(self, function=function, reach=reach, **own)

    @property
    def points_per_batch(self) -> int:
        return int(BATCH_BYTES // (self.x[0].nbytes + self.value[0].nbytes))

    @cached_property
    def has_value(self) -> Array:
        return np.isfinite(self.value)

    @cached_property
    def rounding(self) -> Array:
        return np.where(self.has_value, self.scheme.rounding * np.abs(self.value), 0)

    @cached_property
    def spacing(self) -> Array:
        """Between each input and the next number of its type."""
        return np.ldexp(self.resolution / 2, np.frexp(self.x)[1])

    def sample(self, moves: Sequence[tuple[Array, Array]]) -> list[Array]:
        """The changes in the value, from one batch of calls.

        Each move is points of shape (elements, colours, inputs), and whether each is wanted.
        """
        if not moves:
            return []
        rows = np.concatenate([wanted.nonzero()[0] for _, wanted in moves])
        size = self.value.shape[1]
        points = [at.reshape(-1, at.shape[2]) if use.all() else at[use] for at, use in moves]
        values, changes = np.zeros((0, size)), []
        if rows.size:
            values = self.function(self.elements[rows], np.concatenate(points))
        for (_, wanted), own in zip(moves, points, strict=True):
            found, values = values[: len(own)], values[len(own) :]
            if len(own) < wanted.size:
                all_values = np.repeat(self.value[:, None], wanted.shape[1], 1).astype(found.dtype)
                all_values[wanted] = found
                found = all_values
            changes.append(found.reshape(*wanted.shape, size))
            changes[-1] -= self.value[:, None]
        return changes


@dataclass(frozen=True)
class Lines:
    """Each input lies on one line. Lines of one colour share no result, and move in one call.

    What belongs to lines has the shape (elements, lines), and what belongs to their slopes has
    (elements, colours, results).
    """

    around: Neighbourhood
    reach: Reach
    #: None if each line has a colour of its own.
    colouring: Colouring | None = None
    #: For each input, its line and how far it goes along that. None if each input is a line.
    line_of_input: Array | None = None
    direction: Array | None = None

    @classmethod
    def along(cls, around: Neighbourhood, direction: Array, line_of_input: Array) -> Lines:
        """Each line reaches as far as the first of its inputs to reach its own limit."""
        count, own = int(line_of_input.max()) + 1, around.reach
        places = (line_of_input + count * np.arange(len(direction))[:, None]).ravel()

        def least(lengths: Array, absent: float = 0) -> Array:
            found = np.full(count * len(direction), np.inf)
            np.fmin.at(found, places, np.where(direction, lengths / abs(direction), np.inf).ravel())
            return np.where(found < np.inf, found, absent).reshape(-1, count)

        is_up = direction > 0
        above = least(np.where(is_up, own.above, own.below), np.inf)
        below = least(np.where(is_up, own.below, own.above), np.inf)
        steps = (np.minimum(least(step), np.maximum(above, below)) for step in own[1:6])
        reach = Reach._make([least(own.size, 1), *steps, above, below])
        return cls(around, reach, None, line_of_input, direction)

    def __getitem__(self, rows: slice) -> Lines:
        if rows.stop - rows.start >= len(self.around.x):
            return self
        along = (None if own is None else own[rows] for own in (self.line_of_input, self.direction))
        reach = Reach(*(field[rows] for field in self.reach))
        return Lines(self.around[rows], reach, self.colouring, *along)

    @property
    def colours(self) -> int:
        return self.colouring.count if self.colouring else self.reach.size.shape[1]

    @property
    def per_result(self) -> Array | int:
        """How many lines reach each result."""
        return self.colouring.per_row if self.colouring else self.colours

    @cached_property
    def is_moved(self) -> Array:
        is_moved: Array = (self.reach.first > 0) & self.around.has_value.any(1, keepdims=True)
        return is_moved

    @cached_property
    def smallness(self) -> Array:
        """Each line's size, where that is below 1 and the user gave no scale."""
        smallness: Array = self.reach.size * self.around.scheme.unit / self.reach.usual
        return smallness

    @cached_property
    def tolerance(self) -> Array:
        scheme = self.around.scheme
        is_tight = (self.smallness < scheme.unit) | (scheme.role == "inner")
        return np.where(is_tight, scheme.tight_tolerance, scheme.tolerance)

    def batches(self, points_per_line: int) -> Iterator[slice]:
        """The colours whose points go out together."""
        size = max(1, self.around.points_per_batch // (points_per_line * len(self.around.x)))
        for start in range(0, max(self.colours, 1), size):
            yield slice(start, min(start + size, self.colours))

    def owners(self, colours: slice) -> Array:
        """The line of each slope, in a shape that broadcasts to (colours, results)."""
        if self.colouring:
            return self.colouring.entries(colours).owners
        return np.arange(colours.start, colours.stop)[:, None]

    def per_slope(self, of_lines: Array, colours: slice) -> Array:
        if not self.colouring:
            return of_lines[:, colours, None]
        padded = np.concatenate([of_lines, np.zeros_like(of_lines[:, :1])], 1)
        return padded.take(self.owners(colours), 1, mode="clip")

    def largest_per_line(self, of_slopes: Array, colours: slice) -> Array:
        """Zero for the lines of other colours."""
        found = np.zeros((len(of_slopes), self.reach.size.shape[1] + 1))
        if self.colouring:
            places = self.owners(colours)
            if len(found) > 1:
                places = places + found.shape[1] * np.arange(len(found))[:, None, None]
            np.maximum.at(found.ravel(), places.ravel(), np.asarray(of_slopes, float).ravel())
        else:
            found[:, colours] = of_slopes.max(2, initial=0)
        return found[:, :-1]

    def exact(self, offsets: Array) -> Array:
        """Shortens offsets so that adding one to its input does not round."""
        if self.direction is not None:
            return offsets
        shortened = np.trunc(offsets / self.around.spacing) * self.around.spacing
        return np.where((shortened != 0) & np.isfinite(shortened), shortened, offsets)

    def offsets(self, step: Array) -> tuple[Array, Array]:
        near, far = self.reach.offsets(step)
        return self.exact(near), self.exact(far)

    def per_input(self, offsets: Array) -> Array:
        if self.direction is None or self.line_of_input is None:
            return offsets
        moves: Array = np.take_along_axis(offsets, self.line_of_input, 1) * self.direction
        return moves

    def move(self, offsets: Array, colours: slice) -> tuple[Array, Array]:
        """For `Neighbourhood.sample`: each colour by itself. A line at zero stays where it is."""
        x, moves = self.around.x, self.per_input(offsets)
        colour = self.line_of_input
        if colour is None:
            colour = (self.colouring.colour if self.colouring else np.arange(x.shape[1]))[None]
        is_moved = (colours.start <= colour) & (colour < colours.stop) & (moves != 0)
        count, moved = colours.stop - colours.start, np.flatnonzero(is_moved)
        element, input_ = np.divmod(moved, x.shape[1]) if len(x) > 1 else (0, moved)
        call = element * count + colour.take(moved if len(colour) > 1 else input_) - colours.start
        points = np.repeat(x[:, None].astype(moves.dtype, copy=False), count, 1)
        points.put(call * x.shape[1] + input_, (x + moves).take(moved))
        return points, np.bincount(call, minlength=len(x) * count).reshape(len(x), count) > 0

    def move_together(self, offsets: Array) -> tuple[Array, Array]:
        return (self.around.x + self.per_input(offsets))[:, None], np.asarray(
            offsets.any(1, keepdims=True)
        )
