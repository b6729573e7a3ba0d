"""Several batched arrays as one vector of real numbers, in which a complex value has two places."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxcb._autodiff.values import conform
from jaxcb._base import dtypes
from jaxcb._base.dtypes import DType
from jaxcb._model.operation import Port

T = TypeVar("T")


@contextlib.contextmanager
def with_standard_promotion() -> Iterator[None]:
    """A user's stricter settings are meant for their own code."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def parts(port: Port) -> int:
    return 2 if dtypes.is_complex(port.dtype) else 1


def width(port: Port) -> int:
    return math.prod(port.shape) * parts(port)


def spans(widths: Iterable[int]) -> list[range]:
    ends = itertools.accumulate(widths, initial=0)
    return [range(*pair) for pair in itertools.pairwise(ends)]


def dtype_for(ports: Iterable[Port]) -> DType:
    return np.dtype("f8" if any(dtypes.is_wide(port.dtype) for port in ports) else "f4")


def narrowest(types: Iterable[DType]) -> DType:
    return max(types, key=lambda dtype: float(jnp.finfo(dtype).eps))


def flatten(values: Sequence[jax.Array], batch_rank: int, dtype: DType) -> jax.Array:
    def real(value: jax.Array) -> jax.Array:
        if dtypes.is_complex(value.dtype):
            value = jnp.stack([value.real, value.imag], -1)
        shape = (*value.shape[:batch_rank], math.prod(value.shape[batch_rank:]))
        return value.astype(dtype).reshape(shape)

    return join([*map(real, values)])


def join(vectors: Sequence[jax.Array]) -> jax.Array:
    return jnp.concatenate(placed([*vectors], vectors, vectors[0].ndim - 1), -1)


def split(vector: jax.Array, widths: Iterable[int]) -> list[jax.Array]:
    return [vector[..., span.start : span.stop] for span in spans(widths)]


def unflatten(vector: jax.Array, ports: Sequence[Port]) -> list[jax.Array]:
    def shaped(part: jax.Array, port: Port) -> jax.Array:
        part = part.reshape((*vector.shape[:-1], *port.shape, parts(port)))
        value = jax.lax.complex(part[..., 0], part[..., 1]) if parts(port) == 2 else part[..., 0]
        return value.astype(port.dtype)

    return [*map(shaped, split(vector, map(width, ports)), ports)]


def placed(tree: T, like: Sequence[jax.Array], batch_rank: int) -> T:
    """With the batch shape and placement of `like`, which the state of a loop has to keep."""
    leaves, treedef = jax.tree.flatten(tree)
    rebuilt: T = jax.tree.unflatten(
        treedef, conform(dict(enumerate(leaves)), like, batch_rank).values()
    )
    return rebuilt
