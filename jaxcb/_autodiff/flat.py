"""Several batched arrays as one vector. Among real numbers, a complex value has two places."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxcb._autodiff.values import conform
from jaxcb._base import dtypes
from jaxcb._base.dtypes import DType
from jaxcb._model.operation import Port

T = TypeVar("T")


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


def join(vectors: Sequence[jax.Array]) -> jax.Array:
    return jnp.concatenate(placed([*vectors], vectors, vectors[0].ndim - 1), -1)


def split(vector: jax.Array, widths: Iterable[int]) -> list[jax.Array]:
    return [vector[..., span.start : span.stop] for span in spans(widths)]


def placed(tree: T, like: Sequence[jax.Array], batch_rank: int) -> T:
    """Gives each leaf the batch shape and the placement of a result computed from `like`."""
    leaves, treedef = jax.tree.flatten(tree)
    rebuilt: T = jax.tree.unflatten(
        treedef, conform(dict(enumerate(leaves)), like, batch_rank).values()
    )
    return rebuilt
