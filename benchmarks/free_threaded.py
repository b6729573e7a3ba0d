"""Pure Python on all cores with "parallel", which takes a Python that has no GIL."""

import argparse
import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
from run import describe_machine

import jaxcb

from cores import CORES, simulate
from timing import Case, compare


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=25, help="each time is the best of these")
    rounds = parser.parse_args().rounds
    if getattr(sys, "_is_gil_enabled", lambda: True)():
        sys.exit("The GIL is on. Run this with free-threaded Python: make bench-free-threaded")

    x = jnp.linspace(1, 2, 32)
    runs = {
        name: functools.partial(
            jax.jit(jaxcb.buffer_callback(simulate, signature="()->()", vmap_method=method)), x
        )
        for name, method in (("jaxcb", "parallel"), ("one core", "sequential"))
    }
    title = 'pure Python with "parallel" and no GIL, per element'
    print(describe_machine(), flush=True)
    compare([Case(title, runs, [*map(simulate, np.asarray(x))], len(x), "ms", cores=CORES)], rounds)


if __name__ == "__main__":
    main()
