"""The cost of a call, from 16 elements to 256 MiB."""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

import jaxcb

from contenders import PURE, in_fori_loop, in_python_loop, negations, without_jax
from timing import Case


def cases() -> Iterator[Case]:
    x = jnp.arange(1, 17, dtype=jnp.float32)
    small = negations(x.size)

    # The counts are odd, so that a chain of negations differs from doing nothing.
    counts = dict.fromkeys(small, 20_001) | {PURE: 101}
    runs = {name: in_fori_loop(f, x, counts[name]) for name, f in small.items()}
    runs["limit"] = without_jax(x, 20_001)
    yield Case("16 elements, in fori_loop", runs, -x, count=20_001, counts=counts)

    runs = {
        name: functools.partial(jax.jit(jax.vmap(f)), jnp.tile(x, (counts[name], 1)))
        for name, f in small.items()
    }
    runs["limit"] = without_jax(x, 20_001)
    yield Case("per element of a sequential vmap", runs, -x, count=20_001, counts=counts)

    small["limit"] = jax.lax.neg
    counts = dict.fromkeys(small, 2001) | {PURE: 101}
    runs = {name: in_python_loop(jax.jit(f), x, counts[name]) for name, f in small.items()}
    yield Case("one jitted call", runs, -x, counts=counts)

    executables = {name: jax.jit(f).lower(x).compile() for name, f in small.items()}
    runs = {name: in_python_loop(f, x, counts[name]) for name, f in executables.items()}
    yield Case("one call after .lower().compile()", runs, -x, counts=counts)

    counts = dict.fromkeys(small, 2001) | {PURE: 5}
    runs = {name: in_python_loop(f, x, counts[name]) for name, f in small.items()}
    yield Case("one eager call", runs, -x, counts=counts)

    x = jnp.arange(2**26, dtype=jnp.float32)
    runs = {name: functools.partial(jax.jit(f), x) for name, f in negations(x.size).items()}
    runs["limit"] = functools.partial(np.negative, np.asarray(x))
    yield Case("256 MiB result", runs, -x, unit="ms")

    for title, size in (("16 elements", 16), ("16 MiB", 2**22)):
        x = jnp.arange(size, dtype=jnp.float32)
        runs = {name: functools.partial(_first_call, name, x) for name in negations(size)}
        yield Case(f"first call with compilation, {title}", runs, -x, unit="ms")


def _first_call(contender: str, x: jax.Array) -> jax.Array:
    """A new function has a new plan, whose first call is audited in full."""
    function = negations(x.size)[contender]
    if contender == "jaxcb":
        function = jaxcb.buffer_callback(functools.partial(function.__wrapped__))
    return jax.jit(lambda x: function(x))(x)
