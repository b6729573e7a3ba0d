"""What the host pays for a CuPy call, on the tests' stand-in for a GPU."""

import pathlib
import sys
from typing import Any

sys.path.append(str(pathlib.Path(__file__).parents[1] / "tests"))

import jax
import jax.numpy as jnp
import pytest

import jaxcb

import no_gpu
from timing import Case, compare

#: Odd, so that the negations do not cancel.
COUNT = 2001


def main() -> None:
    no_gpu.lower_as_for_cuda(pytest.MonkeyPatch())
    import cupy

    x, out = cupy.arange(1, 17, dtype="f4"), cupy.empty(16, "f4")
    start = jnp.asarray(x.get())
    kernel = cupy.ElementwiseKernel("T x", "T y", "y = -x")

    def in_loop(function: Any) -> Any:
        step = jaxcb.buffer_callback(function)
        loop = jax.jit(lambda x: jax.lax.fori_loop(0, COUNT, lambda i, x: step(x), x))
        return lambda: loop(start)

    def bare(work: Any) -> Any:
        def repeat() -> Any:
            out.fill(0)
            for _ in range(COUNT):
                work()
            return out

        return repeat

    runs = {
        "cupy.negative, out=": (
            lambda x, out: cupy.negative(x, out=out),
            lambda: cupy.negative(x, out=out),
        ),
        "cupy.negative, returned": (
            lambda x: cupy.negative(x),
            lambda: cupy.copyto(out, cupy.negative(x)),
        ),
        "cupy.negative itself": (cupy.negative, lambda: cupy.negative(x, out)),
        "An ElementwiseKernel": (kernel, lambda: kernel(x, out)),
    }
    cases = (
        Case(title, {"jaxcb": in_loop(ours), "limit": bare(work)}, -start, COUNT)
        for title, (ours, work) in runs.items()
    )
    compare(cases, rounds=15)
    no_gpu.assert_no_stray_work()


if __name__ == "__main__":
    main()
