"""Looks for an entry that the `sparsity` of `def_finite_difference` lacks."""

from __future__ import annotations

from collections.abc import Sequence

import jax
import numpy as np

from jaxcb._autodiff import flat
from jaxcb._differences.numerics.sparsity import Indices, Pattern, colour_columns
from jaxcb._tracing.arguments import Argument
from jaxcb.checking.subject import Subject, Wide, verdict, widen

#: So many of the rows that fit the pattern least are tested directly.
_SUSPECTS = 3


def check_pattern(
    subject: Subject,
    argument: Argument,
    operand: int,
    whole: Pattern,
    directions: Sequence[jax.Array],
) -> str:
    spans = flat.spans(subject.values[index].size for index in argument.operands)
    columns = spans[argument.operands.index(operand)]
    pattern, name = whole.block(range(whole.shape[0]), columns, 1, 1), subject.leaves[operand].name
    wide = [widen(direction).real.ravel() for direction in directions]
    misfit, terms = _misfit(subject, operand, pattern, wide)
    for row in np.argsort(-np.nan_to_num(misfit))[:_SUSPECTS]:
        outside = np.setdiff1d(np.arange(len(columns)), pattern.columns[pattern.rows == row])
        column = _cause_of_change(subject, operand, row, outside, wide[0], terms[row])
        if column is not None:
            raise AssertionError(
                f"{subject.name}.def_finite_difference: element {row} of the result depends on "
                f"element {column} of {name}, and sparsity lacks that entry. Add "
                f"({row}, {columns[column]}) to the pattern, and look for others like it."
            )
    return verdict(f"sparsity has the entries for {name}", misfit)


def _misfit(
    subject: Subject, operand: int, pattern: Pattern, directions: Sequence[Wide]
) -> tuple[Wide, Wide]:
    """For each row, how far its slopes are from the sums of its entries, and their size."""
    x, function = subject.values[operand], subject.varying([operand])

    def slope(direction: Wide) -> Wide:
        _, tangents = jax.jvp(function, [x], [subject.cast(direction.reshape(x.shape), x)])
        return _flat(subject, {index: widen(tangents[index]) for index in subject.inexact_results})

    colours = colour_columns(pattern.shape, pattern.rows, pattern.columns)
    first, entries = directions[0], np.zeros(pattern.size, complex)
    for colour in range(colours.max(initial=-1) + 1):
        is_own = (colours[pattern.columns] == colour) & (first[pattern.columns] != 0)
        found = slope(np.where(colours == colour, first, 0))
        entries[is_own] = found[pattern.rows[is_own]] / first[pattern.columns[is_own]]

    misfit, terms = np.zeros((2, pattern.shape[0]))
    for direction in directions:
        rest, products = slope(direction).astype(complex), entries * direction[pattern.columns]
        np.subtract.at(rest, pattern.rows, products)
        np.add.at(terms, pattern.rows, np.abs(products))
        misfit += np.abs(rest)
    # A row whose terms happen to vanish has only its rounding to show.
    noise = subject.tolerance(x) * np.max(terms, initial=0, where=np.isfinite(terms))
    return misfit / np.where(terms + noise > 0, terms + noise, 1), terms


def _cause_of_change(
    subject: Subject, operand: int, row: int, columns: Indices, direction: Wide, terms: float
) -> int | None:
    """One of the columns whose movement changes the row, found by halving."""
    x = subject.values[operand]
    step = subject.tolerance(x, *subject.results)
    values = _flat(subject, {i: widen(subject.results[i]) for i in subject.inexact_results})
    # An FFT, for one, spreads the rounding of every result over the others.
    rounding = step**3 * 16 * np.max(abs(values), initial=0, where=np.isfinite(values))

    def change(moved: Indices) -> float:
        offset = np.zeros_like(direction)
        offset[moved] = step * direction[moved]
        found = subject.results_at(operand, widen(x)[None] + offset.reshape(x.shape))
        return float(
            abs(
                _flat(subject, dict(zip(subject.inexact_results, found, strict=True)))[row]
                - values[row]
            )
        )

    if not (columns.size and change(columns) > rounding + step**2 * terms):
        return None
    while columns.size > 1:
        columns = max(np.array_split(columns, 2), key=change)
    return int(columns[0])


def _flat(subject: Subject, values: dict[int, Wide]) -> Wide:
    parts = (values.get(i, np.zeros(y.size)).ravel() for i, y in enumerate(subject.results))
    return np.concatenate([*parts])
