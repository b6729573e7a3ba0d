"""A batch on all cores, against the same batch on one."""

import functools
import math
import os
import warnings
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor
from typing import Any

import jax
import jax.numpy as jnp
import loky
import numpy as np
import scipy.special

import jaxcb

from timing import Case

CORES = os.cpu_count() or 1


def simulate(rate: Any) -> float:
    """Pure Python, for about 10 ms."""
    rate, total = float(rate), 0.0
    for step in range(120_000):
        total += math.sin(rate * step)
    return total


def _sum_of_sines(x: Any, out: Any) -> None:
    np.sum(np.sin(x, dtype=np.float64), out=out, dtype=np.float64)


def cases() -> Iterator[Case]:
    def batched(function: Any, x: Any, **options: Any) -> Any:
        return functools.partial(jax.jit(jaxcb.buffer_callback(function, **options)), x)

    # np.sin releases the GIL, and takes about a millisecond on this many float64 values.
    x = jnp.tile(jnp.linspace(1, 100, 100_000), (64, 1))
    runs = {
        name: batched(_sum_of_sines, x, signature="(n)->()", vmap_method=method)
        for name, method in (("jaxcb", "parallel"), ("one core", "sequential"))
    }
    expected = np.sin(np.asarray(x, np.float64)).sum(1)
    yield Case('NumPy with "parallel", per element', runs, expected, len(x), "ms", cores=CORES)

    x = jnp.linspace(1, 20, 1_000_000)
    jv = jax.jit(jaxcb.buffer_callback(scipy.special.jv, vmap_method="parallel"))
    runs = {
        "jaxcb": functools.partial(jv, 2.5, x),
        "one core": functools.partial(scipy.special.jv, np.float32(2.5), np.asarray(x)),
    }
    title = 'scipy.special.jv with "parallel", a million values'
    yield Case(title, runs, runs["one core"](), unit="ms", cores=CORES)

    x = jnp.linspace(1, 2, 32)
    with jaxcb.ProcessPool(CORES) as pool:
        runs = {
            name: batched(simulate, x, signature="()->()", executor=executor)
            for name, executor in (("jaxcb", pool), ("one core", None))
        }
        title = "pure Python on a ProcessPool, per element"
        yield Case(title, runs, [*map(simulate, np.asarray(x))], len(x), "ms", cores=CORES)


def pool_cases(*, crashes: bool) -> Iterator[Case]:
    """`ProcessPool` beside loky's pool, each as the executor of the same callback."""

    def member(x: Any) -> Any:
        if x < 0:
            os._exit(0)
        return 2 * x

    stopping = np.where(np.arange(40) % 10 == 5, -1, np.ones(40, np.float32))
    batches = {
        "40 quick members": np.ones(40, np.float32),
        "100,000 quick members": np.ones(100_000, np.float32),
    }
    if crashes:
        batches = {"40 quick members, of which 4 exit": stopping}
    with jaxcb.ProcessPool(2) as pool, warnings.catch_warnings(action="ignore"):
        options: dict[str, Any] = {"signature": "()->()", "nan_on": BrokenExecutor}
        programs = {
            name: jax.jit(jaxcb.buffer_callback(member, executor=executor, **options))
            for name, executor in (("jaxcb", pool), ("loky", lambda: loky.get_reusable_executor(2)))
        }
        for title, x in batches.items():
            runs = {name: functools.partial(program, x) for name, program in programs.items()}
            yield Case(title, runs, np.where(x < 0, np.nan, 2 * x), unit="ms")
