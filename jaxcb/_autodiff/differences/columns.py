"""A Jacobian, some lines at a time. A line moves one input, or all the inputs of one colour."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxcb._autodiff.differences import flat
from jaxcb._autodiff.differences.options import SteppedOperand
from jaxcb._autodiff.differences.sparsity import Indices, Pattern, colour_columns, remembered
from jaxcb._model.operation import Port

T = TypeVar("T")


@dataclass(frozen=True)
class DenseColumns:
    """A line has one variable, and every result for its entries."""

    #: The sizes of the operands, and of the results.
    inputs: Sequence[int]
    outputs: Sequence[int]

    @property
    def count(self) -> int:
        return sum(self.inputs)

    def chunk(self, numbers: jax.Array) -> DenseChunk:
        return DenseChunk(numbers, self.count)

    def table_shape(self) -> tuple[int, ...]:
        return self.count, sum(self.outputs)

    def blocks(self, table: jax.Array) -> list[jax.Array]:
        """For each operand and then each result, the transposed Jacobian."""
        rows = [table[..., span.start : span.stop, :] for span in flat.spans(self.inputs)]
        return [block for row in rows for block in flat.split(row, self.outputs)]


@dataclass(frozen=True)
class DenseChunk:
    #: Of its lines. The last chunk may have some that do not exist.
    numbers: jax.Array
    size: int

    def of_inputs(self, values: jax.Array) -> jax.Array:
        return jnp.take(values, self.numbers, -1, fill_value=0)[..., None]

    def offsets(self, distances: jax.Array) -> jax.Array:
        return jnp.where(self.numbers[:, None] == jnp.arange(self.size), distances, 0)

    def per_entry(self, of_variables: jax.Array) -> jax.Array:
        return of_variables

    def entries(self, results: jax.Array) -> jax.Array:
        return results

    def store(self, table: jax.Array, slopes: jax.Array) -> jax.Array:
        return table.at[..., self.numbers, :].set(slopes, mode="drop", unique_indices=True)

    def add_product(
        self, total: jax.Array, slopes: jax.Array, vector: jax.Array, *, transposed: bool
    ) -> jax.Array:
        if transposed:
            product = dense_product(slopes, vector, transposed=True)
            return total.at[..., self.numbers].add(product, mode="drop")
        return total + dense_product(slopes, self.of_inputs(vector)[..., 0], transposed=False)


@dataclass(frozen=True)
class SparseColumns:
    """A line has a variable for each input, and the entries of those that have its colour."""

    colours: Indices
    #: The entries of each block in turn, and how many each block has.
    rows: Indices
    columns: Indices
    sizes: Sequence[int]
    #: The entries by colour, and where each colour starts among them.
    order: Indices
    starts: Indices

    @classmethod
    def of(cls, patterns: Sequence[Sequence[Pattern]]) -> SparseColumns:
        """From a pattern for each operand and result."""
        return _sparse_columns(patterns[0][0], tuple(map(tuple, patterns)))

    @property
    def count(self) -> int:
        return len(self.starts) - 1

    def chunk(self, numbers: jax.Array) -> SparseChunk:
        start, end = (_take(self.starts, numbers + i)[:, None] for i in (0, 1))
        places = start + jnp.arange(np.diff(self.starts).max(), dtype=start.dtype)
        return SparseChunk(
            is_member=self.colours.astype(numbers.dtype) == numbers[:, None],
            is_entry=places < end,
            numbers=_take(self.order, places),
            rows=_take(self.rows[self.order], places),
            columns=_take(self.columns[self.order], places),
        )

    def table_shape(self) -> tuple[int, ...]:
        return (len(self.rows),)

    def blocks(self, table: jax.Array) -> list[jax.Array]:
        """For each operand and then each result, the entries of its pattern."""
        return flat.split(table, self.sizes)


@remembered
def _sparse_columns(_: Pattern, patterns: Sequence[Sequence[Pattern]]) -> SparseColumns:
    inputs = flat.spans(row[0].shape[1] for row in patterns)
    outputs = flat.spans(pattern.shape[0] for pattern in patterns[0])
    blocks = [
        (pattern.rows + down.start, pattern.columns + across.start)
        for row, across in zip(patterns, inputs, strict=True)
        for pattern, down in zip(row, outputs, strict=True)
    ]
    rows, columns = map(np.concatenate, zip(*blocks, strict=True))
    colours = colour_columns((outputs[-1].stop, inputs[-1].stop), rows, columns)
    order = np.argsort(colours[columns], kind="stable")
    starts = np.concatenate([[0], np.cumsum(np.bincount(colours[columns]))])
    return SparseColumns(colours, rows, columns, [len(own) for own, _ in blocks], order, starts)


@dataclass(frozen=True)
class SparseChunk:
    is_member: jax.Array
    #: Every line has room for as many entries as the longest.
    is_entry: jax.Array
    numbers: jax.Array
    rows: jax.Array
    columns: jax.Array

    def of_inputs(self, values: jax.Array) -> jax.Array:
        return jnp.where(self.is_member, values[..., None, :], 0)

    def offsets(self, distances: jax.Array) -> jax.Array:
        return distances

    def per_entry(self, of_variables: jax.Array) -> jax.Array:
        taken = _take_along(of_variables, self.columns)
        return jnp.where(self.is_entry, taken, jnp.zeros((), taken.dtype))

    def entries(self, results: jax.Array) -> jax.Array:
        return _take_along(results, self.rows)

    def store(self, table: jax.Array, slopes: jax.Array) -> jax.Array:
        numbers = jnp.where(self.is_entry, self.numbers, table.shape[-1])
        return table.at[..., numbers].set(slopes, mode="drop")

    def add_product(
        self, total: jax.Array, slopes: jax.Array, vector: jax.Array, *, transposed: bool
    ) -> jax.Array:
        return add_sparse_product(total, slopes, self, vector, transposed=transposed)


Columns: TypeAlias = DenseColumns | SparseColumns
Chunk: TypeAlias = DenseChunk | SparseChunk


def column_groups(
    stepped: Sequence[SteppedOperand], live: Sequence[int], results: Sequence[Port]
) -> list[tuple[list[SteppedOperand], Columns]]:
    """The operands that have patterns are coloured together, and the others are dense."""
    groups: list[tuple[list[SteppedOperand], Columns]] = []
    if dense := [own for own in stepped if own.patterns is None]:
        inputs = [flat.width(own.port) for own in dense]
        groups.append((dense, DenseColumns(inputs, [*map(flat.width, results)])))
    if sparse := [own for own in stepped if own.patterns]:
        patterns = [[own.patterns[index] for index in live] for own in sparse if own.patterns]
        groups.append((sparse, SparseColumns.of(patterns)))
    return groups


def over_chunks(columns: Columns, most_lines: int, update: Callable[[T, Chunk], T], state: T) -> T:
    """Passes a state through chunks of equal size, of which only one is in memory at a time."""
    if columns.count == 0:
        return state
    chunks = -(-columns.count // most_lines)
    lines = -(-columns.count // chunks)

    def advance(number: Any, state: T) -> T:
        numbers = (number * lines + jnp.arange(lines)).astype(jnp.int32)
        return update(state, columns.chunk(numbers))

    return advance(0, state) if chunks == 1 else jax.lax.fori_loop(0, chunks, advance, state)


def dense_product(slopes: jax.Array, vector: jax.Array, *, transposed: bool) -> jax.Array:
    """A zero in `vector` hides a slope that is not finite, so that it spoils no other."""

    def product(matrix: jax.Array, factors: jax.Array) -> jax.Array:
        subscripts = "...nm,...m->...n" if transposed else "...nm,...n->...m"
        return jnp.einsum(subscripts, matrix, factors.astype(matrix.dtype), precision="highest")

    is_finite = jnp.isfinite(slopes)
    is_spoilt = product((~is_finite).astype(jnp.float32), vector != 0) > 0
    return jnp.where(is_spoilt, jnp.nan, product(jnp.where(is_finite, slopes, 0), vector))


def add_sparse_product(
    total: jax.Array,
    slopes: jax.Array,
    entries: Pattern | SparseChunk,
    vector: jax.Array,
    *,
    transposed: bool,
) -> jax.Array:
    """A zero hides what it is multiplied by, as in `dense_product`."""
    sources, targets = (entries.columns, entries.rows)[:: -1 if transposed else 1]
    factors = jnp.take(vector, sources.astype(np.int32), -1, mode="clip")
    terms = jnp.where((factors == 0) | (slopes == 0), 0, slopes * factors)
    return total.at[..., targets.astype(np.int32)].add(terms, mode="promise_in_bounds")


def _take(table: Indices, places: jax.Array) -> jax.Array:
    return jnp.take(table.astype(np.int32), places, mode="clip")


def _take_along(values: jax.Array, places: jax.Array) -> jax.Array:
    places = jnp.expand_dims(places, range(values.ndim - places.ndim))
    return jnp.take_along_axis(values, places, -1, mode="promise_in_bounds")
