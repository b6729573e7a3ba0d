"""The Jacobian, and its products with tangents and cotangents.

For each element, a Jacobian is a matrix of shape (inputs, results), or the entries of its pattern.
Vectors have the shape (elements, directions, size).
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxcb._differences.numerics.findings import Findings
from jaxcb._differences.numerics.lines import Lines, Neighbourhood
from jaxcb._differences.numerics.slopes import Block, Slopes
from jaxcb._differences.numerics.sparsity import Colouring, Pattern
from jaxcb._differences.numerics.steps import Array


def jacobian(lines: Lines, findings: Findings) -> Array:
    colouring, size = lines.colouring, lines.around.value.shape[1]
    slopes = np.empty(
        (len(lines.around.x), *([colouring.size] if colouring else [lines.colours, size]))
    )
    for rows, (colours, found, is_new) in _blocks(lines, findings):
        place: Any = colours
        if colouring:
            entries = colouring.entries(colours)
            place, found = entries.positions, found.reshape(len(found), -1).take(entries.places, 1)
        if is_new is not None:
            is_new = is_new[:, entries.columns] if colouring else is_new[:, colours, None]
            found = np.where(is_new, found, slopes[rows, place])
        slopes[rows, place] = found
    return slopes


def pull_back(lines: Lines, cotangents: Array, findings: Findings) -> Array:
    """Holds only one batch of the slopes at a time."""
    pulled = np.zeros((*cotangents.shape[:2], lines.around.x.shape[1]))
    for rows, (colours, slopes, is_new) in _blocks(lines, findings):
        inputs, part = times_cotangents(cotangents[rows], slopes, colours, lines.colouring)
        if is_new is not None:
            part = np.where(is_new[:, None, inputs], part, pulled[rows][..., inputs])
        pulled[rows][..., inputs] = part
    return pulled


def times_cotangents(
    cotangents: Array, slopes: Array, colours: slice, colouring: Colouring | None
) -> tuple[slice | Array, Array]:
    """The inputs of some colours, and their cotangents from a block of slopes."""
    if not colouring:
        return colours, dense_product(cotangents, slopes.swapaxes(1, 2))
    entries, colour = colouring.entries(colours), colouring.colour
    slopes = slopes.reshape(len(slopes), -1).take(entries.places, 1)
    pulled = sparse_product(cotangents, slopes, entries.rows, entries.columns, len(colour))
    inputs = np.flatnonzero((colours.start <= colour) & (colour < colours.stop))
    return inputs, pulled[..., inputs]


def push_forward(
    around: Neighbourhood, pattern: Pattern | None, tangents: Array, findings: Findings
) -> Array:
    is_finite = np.isfinite(tangents).all(2, keepdims=True)
    tangents = np.where(is_finite & (around.reach.first > 0)[:, None], tangents, 0)
    count = tangents.shape[1]
    colouring = pattern.colouring() if pattern and count > 1 else None
    if not colouring and tangents.any():
        inputs = np.flatnonzero(tangents.any((0, 1)))
        around, tangents = around.in_inputs(inputs), tangents[..., inputs]
    columns = Lines(
        around, around.reach._replace(first=around.reach.first * tangents.any(1)), colouring
    )
    bands = None
    # Columns share one check, while each direction needs its own.
    if columns.colours >= 2 * count:
        repeated = around[np.repeat(np.arange(len(tangents)), count)]
        direction = tangents.reshape(repeated.x.shape)
        length = np.ldexp(1.0, np.frexp(np.abs(direction).max(1, keepdims=True))[1] - 1)
        bands = _bands(repeated, direction / length)
    if bands is not None and columns.colours > count * (bands.max() + 1):
        lines = Lines.along(repeated, direction / length, bands)
        pushed = (jacobian(lines, findings).sum(1) * length).reshape(len(tangents), count, -1)
    elif pattern and colouring:
        slopes = jacobian(columns, findings)
        pushed = sparse_product(tangents, slopes, pattern.columns, pattern.rows, pattern.shape[0])
    else:
        pushed = dense_product(tangents, jacobian(columns, findings))
    return np.where(is_finite, pushed, np.nan)


def _bands(around: Neighbourhood, direction: Array) -> Array:
    """The line of each input in a JVP. Those that one step cannot serve get different ones."""
    reach, scheme = around.reach, around.scheme
    steps = np.log(reach.central / np.abs(direction))
    shortest = np.fmin.reduce(steps, 1, keepdims=True)
    # A tangent that is only small by chance loses nothing that matters beside the largest.
    lenient = np.where(
        np.abs(direction) > 1e-5, np.clip(np.log(reach.central), shortest, steps), steps
    )
    width = -np.log(scheme.noise) / (4 if scheme.method == "central" else 6)
    # A step of a few units in the last place cannot be any shorter.
    is_coarse = reach.central < 100 * reach.shortest
    band = np.where(is_coarse, (steps - shortest) * 2, (lenient - shortest) / max(width, 2))
    band = 2 * np.nan_to_num(band, posinf=0).astype(int) + (is_coarse & (direction != 0))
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
    per_line = 1 + lines.around.scheme.is_central
    size = max(1, lines.around.points_per_batch // (per_line * lines.colours + 2))
    for start in range(0, len(lines.around.x), size):
        rows = slice(start, start + size)
        for block in Slopes(lines[rows], findings):
            yield rows, block


def sparse_product(
    vectors: Array, slopes: Array, sources: Array, targets: Array, size: int
) -> Array:
    """Each slope takes from its place in `sources`, and adds to its place in `targets`."""
    product = np.zeros((*vectors.shape[:2], size))
    places = (
        (targets + size * np.arange(len(vectors))[:, None]).ravel() if len(vectors) > 1 else targets
    )
    is_finite = bool(np.isfinite(slopes).all())
    for direction in range(vectors.shape[1]):
        terms = vectors[:, direction].take(sources, 1, mode="clip")
        np.multiply(terms, slopes, out=terms, where=is_finite or terms != 0)
        product[:, direction] = np.bincount(places, terms.ravel(), len(vectors) * size).reshape(
            -1, size
        )
    return product


def dense_product(vectors: Array, matrices: Array) -> Array:
    """A slope that is NaN spoils only what a factor other than zero takes from it."""
    is_bad = ~np.isfinite(matrices)
    product: Array = vectors @ (np.where(is_bad, 0, matrices) if is_bad.any() else matrices)
    if is_bad.any():
        product[np.matmul(vectors != 0, is_bad, dtype=np.float32) > 0] = np.nan
    return product
