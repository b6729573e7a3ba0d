"""Memory, reference counts, and the cost of an operand."""

import functools
import multiprocessing
import pathlib
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxcb

from contenders import in_fori_loop, negations
from timing import Case, best_times, number, print_table

MIB = 2**20


def peak_bytes() -> int:
    """On Linux."""
    status = pathlib.Path("/proc/self/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) * 1024


def forget_peak() -> int:
    """Lowers the peak to the present size, and returns that."""
    pathlib.Path("/proc/self/clear_refs").write_text("5")
    return peak_bytes()


def in_new_process(function: Callable[..., Any], *args: Any) -> Any:
    """A process's peak never falls, and is inherited from its parent through fork and exec."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(function, *args).result()


def _peak_over_result(name: str) -> float:
    x = jnp.ones(1024 * MIB // 4).block_until_ready()
    program = jax.jit(negations(x.size)[name]).lower(x).compile()
    before = peak_bytes()
    result = np.asarray(program(x))
    growth = peak_bytes() - before
    assert result.min() == result.max() == -1
    return growth / result.nbytes


def peak_memory() -> None:
    names = list(negations(1))
    ratios = [f"{in_new_process(_peak_over_result, name):.3f}" for name in names]
    print_table(["Case", *names], [["peak memory / 1 GiB result", *ratios]])


def _growth_over(count: int) -> list[str]:
    def negate(x: Any, handle: object, out: Any) -> None:
        np.negative(x, out=out)

    handle, x = object(), jnp.ones(16)
    f = jaxcb.buffer_callback(negate, static_argnames="handle")
    loop = jax.jit(lambda x, n: jax.lax.fori_loop(0, n, lambda i, x: f(x, handle), x))

    def counts_after(calls: int) -> Any:
        assert loop(x, calls)[0].item() == -1
        references = sum(map(sys.getrefcount, (negate, handle, x.dtype)))
        return np.array([peak_bytes() // 1024, sys.getallocatedblocks(), references])

    for _ in range(3):
        before = counts_after(10_001)
    return [f"{change:+,}" for change in counts_after(count + 1) - before]


def leaks() -> None:
    print_table(
        ["Case", "Peak memory, KiB", "Python's allocated blocks", "Reference counts"],
        [["change over ten million calls", *in_new_process(_growth_over, 10**7)]],
    )


def cost_per_operand(rounds: int) -> None:
    f = jaxcb.buffer_callback(lambda x, rest, out: np.negative(x, out=out), "x")
    x, steps = jnp.ones(16), 501

    def loop(x: Any, rest: Any) -> Any:
        return in_fori_loop(lambda x: f(x, rest), x, steps)()

    runs = {
        str(count): functools.partial(jax.jit(loop), x, [x + i for i in range(count)])
        for count in (0, 100, 1000)
    }
    times = best_times(Case("operands", runs, -x, count=steps), rounds)
    costs = [number(1000 * (times[count] - times["0"]) / int(count)) for count in ("100", "1000")]
    print_table(["Case", "100 operands", "1,000 operands"], [["cost per operand, ns", *costs]])
