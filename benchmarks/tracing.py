"""Costs that must grow no faster than the program."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxcb

from contenders import BUFFER, PURE, Function, negations
from timing import Case, best_times, number, print_table

X = jnp.ones(16)


def _lowering(function: Callable[..., Any], argument: Any) -> Callable[[], Any]:
    """Gives the shape of the result, to be checked. A new function is traced anew."""
    return lambda: jax.tree.leaves(jax.jit(lambda x: function(x)).lower(argument).out_info)[0].shape


def _chain(step: Function) -> Function:
    return lambda x: functools.reduce(lambda x, _: step(x), range(300), x)


def cases() -> Iterator[Case]:
    steps = negations(X.size) | {"limit": jax.lax.neg}
    runs = {name: _lowering(_chain(step), X) for name, step in steps.items()}
    yield Case("tracing and lowering 300 call sites", runs, X.shape, unit="ms")

    # JAXbind takes no array by keyword.
    like = jax.ShapeDtypeStruct(X.shape, X.dtype)
    by_keyword = {
        "jaxcb": lambda x: steps["jaxcb"](x=x),
        PURE: lambda x: jax.pure_callback(_by_keyword, like, x=x, vmap_method="sequential"),
        BUFFER: lambda x: steps[BUFFER](x=x),
        "limit": jax.lax.neg,
    }
    runs = {name: _lowering(_chain(step), X) for name, step in by_keyword.items()}
    yield Case("the same, with the argument by keyword", runs, X.shape, unit="ms")


def _by_keyword(x: Any) -> Any:
    return np.negative(np.asarray(x))


def _gradient_over(count: int) -> Callable[[], Any]:
    add = jaxcb.buffer_callback(lambda *terms: sum(terms))
    add.def_vjp(lambda primals, cotangent: (cotangent,) * count)
    return _lowering(jax.grad(lambda terms: add(*terms).sum()), [X] * count)


def _returning(count: int) -> Callable[[], Any]:
    program = jax.jit(jaxcb.buffer_callback(lambda x: [x] * count, [X] * count))
    return lambda: jax.block_until_ready(program(X))[-1]


def growth(rounds: int) -> None:
    rows = []
    for title, make, expected in (
        ("tracing and lowering a gradient, per argument", _gradient_over, X.shape),
        ("returning a list, per leaf", _returning, X),
    ):
        counts = {"100": 100, "1,000": 1000}
        runs = {name: make(count) for name, count in counts.items()}
        times = best_times(Case(title, runs, expected, counts=counts), min(rounds, 5))
        rows.append([f"{title}, µs", *map(number, times.values())])
    print_table(["Case", "100", "1,000"], rows)
