"""A driver's batched arrays as vectors of real numbers, in which a complex value has two places."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from jaxcb._autodiff import flat
from jaxcb._base import dtypes
from jaxcb._differences.numerics.steps import Array
from jaxcb._model.operation import Port
from jaxcb._primitive.primitive import batch_shape


def flatten(arrays: Sequence[Array], rank: int) -> Array:
    """Keeps `rank` axes, along which the arrays must agree."""

    def real(x: Array) -> Array:
        x = x.reshape(*x.shape[:rank], math.prod(x.shape[rank:]))
        is_complex = dtypes.is_complex(x.dtype)
        return np.ascontiguousarray(x, complex).view(float) if is_complex else np.asarray(x, float)

    return np.concatenate([*map(real, arrays)], -1) if len(arrays) > 1 else real(arrays[0])


def unflatten(vectors: Array, ports: Sequence[Port]) -> list[Array]:
    def shaped(span: range, port: Port) -> Array:
        part = vectors[..., span.start : span.stop]
        part = np.ascontiguousarray(part).view(complex) if flat.parts(port) == 2 else part
        return part.reshape(vectors.shape[:-1] + port.shape)

    return [*map(shaped, flat.spans(map(flat.width, ports)), ports)]


class Batch:
    """Converts between a driver's batched arrays and vectors.

    Each point of the batch is an *element*. The (co)tangents that share a point, as under `jacfwd`,
    are its *directions*.
    """

    def __init__(self, point: Sequence[Array], linear: Sequence[Array], rank: int) -> None:
        self.rank, self.shape = rank, batch_shape(point, rank)
        self._whole = batch_shape([*point, *linear], rank)
        self.size = math.prod(self.shape)
        self._order = sorted(range(rank), key=lambda axis: self.shape[axis] == 1)
        self.directions = math.prod(
            w for w, own in zip(self._whole, self.shape, strict=True) if own == 1
        )

    def rows(self, x: Array, elements: Array) -> Array:
        """An array's rows for some elements, or a single row if they all share it."""
        own, core = x.shape[: self.rank], x.shape[self.rank :]
        if math.prod(own) == 1:
            return x.reshape(1, *core)
        if (elements == elements[0]).all():
            elements = elements[:1]
        if own == self.shape and x.flags.c_contiguous:
            return x.reshape(self.size, *core).take(elements, 0)
        index = np.unravel_index(elements, self.shape)
        rows: Array = x[tuple(at if size > 1 else 0 for at, size in zip(index, own, strict=True))]
        return rows

    def vectors(self, arrays: Sequence[Array], *, has_directions: bool = False) -> Array:
        """Of shape (elements, size), or (elements, directions, size)."""
        shape = self._whole if has_directions else self.shape
        spread = [np.broadcast_to(x, shape + x.shape[self.rank :]) for x in arrays]
        vectors = flatten(spread, self.rank).transpose(*self._order, self.rank)
        return vectors.reshape(self.size, *[self.directions] * has_directions, vectors.shape[-1])

    def arrays(self, vectors: Array, ports: Sequence[Port]) -> list[Array]:
        """The inverse of `vectors` with `has_directions`."""
        vectors = vectors.reshape(*(self._whole[axis] for axis in self._order), vectors.shape[-1])
        return unflatten(vectors.transpose(*np.argsort(self._order), self.rank), ports)
