"""The Jacobian, and its products with tangents and cotangents.

A Jacobian has the shape (elements, colours, results). Vectors have (elements, directions, size).
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from jaxcb._differences.numerics.lines import Lines, Neighbourhood
from jaxcb._differences.numerics.slopes import Block, Findings, Slopes
from jaxcb._differences.numerics.sparsity import Colouring
from jaxcb._differences.numerics.steps import Array


def jacobian(lines: Lines, findings: Findings) -> Array:
    slopes = np.empty((len(lines.around.x), lines.colours, lines.around.value.shape[1]))
    for rows, block in _blocks(lines, findings):
        is_new = True if block.is_new is None else lines.per_slope(block.is_new, block.colours)
        np.copyto(slopes[rows, block.colours], block.slopes, where=is_new)
    return slopes


def pull_back(lines: Lines, cotangents: Array, findings: Findings) -> Array:
    """Holds only one batch of the slopes at a time."""
    pulled = np.zeros((*cotangents.shape[:2], lines.around.x.shape[1]))
    for rows, block in _blocks(lines, findings):
        inputs, part = times_cotangents(block, lines.colouring, cotangents[rows])
        if block.is_new is not None:
            part = np.where(block.is_new[:, None, inputs], part, pulled[rows][..., inputs])
        pulled[rows][..., inputs] = part
    return pulled


def push_forward(
    around: Neighbourhood, colouring: Colouring | None, tangents: Array, findings: Findings
) -> Array:
    is_finite = np.isfinite(tangents).all(2, keepdims=True)
    tangents = np.where(is_finite & (around.reach.first > 0)[:, None], tangents, 0)
    is_needed, count = tangents.any(1), tangents.shape[1]
    if not colouring and is_needed.any():
        inputs = np.flatnonzero(is_needed.any(0))
        around, tangents, is_needed = (
            around.in_inputs(inputs),
            tangents[..., inputs],
            is_needed[:, inputs],
        )
    columns = Lines(around, around.reach._replace(first=around.reach.first * is_needed), colouring)
    # Columns share one check, while each direction needs its own.
    if columns.colours < 2 * count:
        pushed = times_tangents(jacobian(columns, findings), colouring, tangents)
    else:
        around = around[np.repeat(np.arange(len(tangents)), count)]
        direction = tangents.reshape(around.x.shape)
        length = np.ldexp(1.0, np.frexp(np.abs(direction).max(1, keepdims=True))[1] - 1)
        lines = Lines.along(around, direction / length, _bands(around, direction / length))
        pushed = (jacobian(lines, findings).sum(1) * length).reshape(len(tangents), count, -1)
    return np.where(is_finite, pushed, np.nan)


def _bands(around: Neighbourhood, direction: Array) -> Array:
    """The line of each input in a JVP. Those that one step cannot serve get different ones."""
    reach, scheme = around.reach, around.scheme
    steps = np.log(reach.central / np.abs(direction))
    shortest = np.fmin.reduce(steps, 1, keepdims=True)
    width = -np.log(scheme.noise) / (4 if scheme.method == "central" else 6)
    band = np.nan_to_num((steps - shortest) // max(width, 2), posinf=0).astype(int)
    # An input with little room on one side cannot share a line with one that has it on the other.
    is_confined = np.minimum(reach.above, reach.below) < np.maximum(
        reach.central, reach.longest / 20
    )
    key = 2 * band + (is_confined & (direction * (reach.above - reach.below) < 0))
    is_used = np.zeros((len(key), key.max() + 1), bool)
    np.put_along_axis(is_used, key, True, 1)
    return np.take_along_axis(is_used.cumsum(1) - 1, key, 1)


def _blocks(lines: Lines, findings: Findings) -> Iterator[tuple[slice, Block]]:
    """As many elements together as one batch of calls holds."""
    per_line = 2 if lines.around.scheme.method == "central" else 1
    size = max(1, lines.around.points_per_batch // (per_line * lines.colours + 2))
    for start in range(0, len(lines.around.x), size):
        rows = slice(start, start + size)
        for block in Slopes(lines[rows], findings):
            yield rows, block


def times_tangents(slopes: Array, colouring: Colouring | None, tangents: Array) -> Array:
    if not colouring:
        return _product(tangents, slopes)
    pushed = np.zeros((*tangents.shape[:2], slopes.shape[2]))
    for colour, owners in enumerate(colouring.owners(slice(0, colouring.count))):
        factors = np.where(owners < 0, 0, tangents.take(owners, 2))
        pushed += np.where(factors == 0, 0, factors * slopes[:, None, colour])
    return pushed


def times_cotangents(
    block: Block, colouring: Colouring | None, cotangents: Array
) -> tuple[slice | Array, Array]:
    """The inputs that have the block's colours, and their cotangents."""
    colours, slopes = block.colours, block.slopes
    if not colouring:
        return colours, _product(cotangents, slopes.swapaxes(1, 2))
    width = len(colouring.colour) + 1
    pulled = np.zeros((*cotangents.shape[:2], width))
    starts = np.arange(0, pulled.size, width).reshape(*pulled.shape[:2], 1)
    for colour, owners in enumerate(colouring.owners(colours)):
        terms = np.where(cotangents == 0, 0, cotangents * slopes[:, None, colour])
        np.add.at(pulled.ravel(), (starts + owners).ravel(), terms.ravel())
    inputs = np.flatnonzero((colours.start <= colouring.colour) & (colouring.colour < colours.stop))
    return inputs, pulled[..., inputs]


def _product(vectors: Array, matrices: Array) -> Array:
    """A slope that is NaN spoils only what a factor other than zero takes from it."""
    is_bad = ~np.isfinite(matrices)
    if not is_bad.any():
        return np.matmul(vectors, matrices)
    is_spoilt = np.matmul(vectors != 0, is_bad, dtype=np.float32) > 0
    return np.where(is_spoilt, np.nan, vectors @ np.where(is_bad, 0, matrices))
