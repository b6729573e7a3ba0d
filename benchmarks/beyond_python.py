"""A native function against the Python alternatives, and a pool against one thread."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numba
import numpy as np

import jaxcb

from contenders import PURE, in_fori_loop, negations
from timing import Case


def native_cases() -> Iterator[Case]:
    pointer = numba.types.CPointer(numba.float32)

    @numba.cfunc(numba.void(pointer, pointer, numba.int64))
    def negate(x: Any, out: Any, size: int) -> None:
        for index in range(size):
            out[index] = -x[index]

    x = jnp.arange(1, 17, dtype=jnp.float32)
    steps = negations(x.size)
    steps["jaxcb"] = jaxcb.native_callback(
        negate, dtypes=np.float32, arguments=lambda x, out: (x, out, x.size)
    )
    counts = dict.fromkeys(steps, 20_001) | {"jaxcb": 200_001, PURE: 101}
    runs = {name: in_fori_loop(f, x, counts[name]) for name, f in steps.items()}
    yield Case("native function, in fori_loop", runs, -x, 15, counts=counts)


def parallel_cases() -> Iterator[Case]:
    # np.sin releases the GIL, and takes about a millisecond on this many float64 values.
    x = jnp.tile(jnp.linspace(1, 100, 100_000), (64, 1))
    runs = {}
    for name, method in (("jaxcb", "parallel"), ("sequential", "sequential")):
        sine = jaxcb.buffer_callback(
            lambda x, out: np.sum(np.sin(x, dtype=np.float64), out=out, dtype=np.float64),
            signature="(n)->()",
            vmap_method=method,
        )
        runs[name] = functools.partial(jax.jit(sine), x)
    expected = np.sin(np.asarray(x, np.float64)).sum(1)
    yield Case("per element of a parallel vmap", runs, expected, 1.7, count=len(x), unit="ms")
