"""Which results depend on which inputs, and which inputs can therefore move together."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeAlias, TypeVar

import numpy as np

T = TypeVar("T")
P = ParamSpec("P")
Indices: TypeAlias = np.ndarray[Any, np.dtype[np.int64]]

#: A product of patterns with more terms than this, for each of their entries, counts as dense.
_MOST_FILL = 64


def remembered(
    method: Callable[Concatenate[Pattern, P], T],
) -> Callable[Concatenate[Pattern, P], T]:
    """Patterns compare by identity, so tracing again has to give the same ones."""

    @functools.wraps(method)
    def remembering(pattern: Pattern, /, *args: P.args, **kwargs: P.kwargs) -> T:
        key = (method, args, *kwargs.items())
        if key not in pattern.derived:
            pattern.derived[key] = method(pattern, *args, **kwargs)
        found: T = pattern.derived[key]
        return found

    return remembering


@dataclass(frozen=True, eq=False)
class Pattern:
    """The entries of a matrix that can be other than zero, sorted by row and then by column."""

    shape: tuple[int, int]
    rows: Indices = field(repr=False)
    columns: Indices = field(repr=False)
    derived: dict[Hashable, Any] = field(default_factory=dict, repr=False)

    @classmethod
    def of(cls, shape: tuple[int, int], rows: Any, columns: Any) -> Pattern:
        places = np.sort(np.asarray(rows, np.int64) * shape[1] + columns, axis=None)
        places = places[np.diff(places, prepend=-1) != 0]
        return cls(shape, *np.divmod(places, max(shape[1], 1)))

    @property
    def size(self) -> int:
        return len(self.rows)

    @remembered
    def colouring(self) -> Colouring:
        return Colouring(self)

    @remembered
    def with_blocks(
        self, shape: tuple[int, int], blocks: tuple[tuple[int, int, Any], ...]
    ) -> Pattern:
        """A larger matrix, from triples of a first row, a first column and a block.

        A block is a pattern, or the shape of a full one. This pattern only keeps the result.
        """
        rows, columns = [], []
        for top, left, block in blocks:
            is_sparse = isinstance(block, Pattern)
            own = (block.rows, block.columns) if is_sparse else np.indices(block).reshape(2, -1)
            rows.append(top + own[0])
            columns.append(left + own[1])
        return Pattern.of(shape, np.concatenate(rows), np.concatenate(columns))

    @remembered
    def block(self, rows: range, columns: range, row_parts: int, column_parts: int) -> Pattern:
        """A part of the matrix, in which each row and column becomes as many as it has parts."""
        kept = (rows.start <= self.rows) & (self.rows < rows.stop)
        kept &= (columns.start <= self.columns) & (self.columns < columns.stop)
        across, down = np.meshgrid(range(column_parts), range(row_parts))
        return Pattern.of(
            (len(rows) * row_parts, len(columns) * column_parts),
            (self.rows[kept, None, None] - rows.start) * row_parts + down,
            (self.columns[kept, None, None] - columns.start) * column_parts + across,
        )

    @remembered
    def sharing_a_row(self, other: Pattern) -> Pattern | None:
        """The pattern of `self.T @ other`, or None if that is not sparse."""
        counts = np.bincount(other.rows, minlength=other.shape[0])
        repeats = counts[self.rows]
        if repeats.sum() > _MOST_FILL * (self.size + other.size):
            return None
        shifts = (np.cumsum(counts) - counts)[self.rows] - (np.cumsum(repeats) - repeats)
        partners = np.repeat(shifts, repeats) + np.arange(repeats.sum())
        shape = self.shape[1], other.shape[1]
        return Pattern.of(shape, np.repeat(self.columns, repeats), other.columns[partners])


def colour_columns(shape: tuple[int, int], rows: Indices, columns: Indices) -> Indices:
    """Columns that share a row get different colours, and one with no entry gets -1.

    Each in turn takes the first that is free, which gives a banded matrix the fewest possible.
    """
    by_column = rows[np.argsort(columns, kind="stable")].tolist()
    ends = np.cumsum(np.bincount(columns, minlength=shape[1])).tolist()
    # For each row, a bit for each colour that it has.
    taken, colours = [0] * shape[0], []
    for start, end in itertools.pairwise([0, *ends]):
        own: Sequence[int] = by_column[start:end]
        used = 0
        for row in own:
            used |= taken[row]
        free = ~used & (used + 1)
        for row in own:
            taken[row] |= free
        colours.append(free.bit_length() - 1 if own else -1)
    return np.array(colours, np.int64)


class Colouring:
    """A colour for each input, such that inputs of one colour share no result."""

    def __init__(self, pattern: Pattern) -> None:
        self.shape, self._rows, self._columns = pattern.shape, pattern.rows, pattern.columns
        self.colour = colour_columns(pattern.shape, pattern.rows, pattern.columns)
        self.count = int(self.colour.max(initial=-1)) + 1
        self._order = np.argsort(self.colour[pattern.columns], kind="stable")
        self._ends = np.searchsorted(self.colour[self._columns[self._order]], range(self.count + 1))
        self.per_row = np.bincount(pattern.rows, minlength=pattern.shape[0])
        self._last: tuple[slice, Entries] | None = None

    @property
    def size(self) -> int:
        return len(self._rows)

    def entries(self, colours: slice) -> Entries:
        if (last := self._last) and last[0] == colours:
            return last[1]
        own: Any = self._order[self._ends[colours.start] : self._ends[colours.stop]]
        own = slice(None) if len(own) == self.size else own
        rows, columns = self._rows[own], self._columns[own]
        places = (self.colour[columns] - colours.start) * self.shape[0] + rows
        owners = np.full((colours.stop - colours.start, self.shape[0]), self.shape[1])
        owners.put(places, columns)
        self._last = colours, Entries(own, rows, columns, places, owners)
        return Entries(own, rows, columns, places, owners)


class Entries(NamedTuple):
    """A pattern's entries that belong to some of its colours."""

    #: Among all those of the pattern.
    positions: Indices | slice
    rows: Indices
    columns: Indices
    #: In the flattened `owners`, which has the input that moves each result in each colour. Where
    #: none does, it has the number of inputs.
    places: Indices
    owners: Indices
