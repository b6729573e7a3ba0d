"""Gradients by finite differences, beside SciPy's `approx_derivative`: calls, error and time."""

import concurrent.futures
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import loky
import numpy as np
import scipy.sparse
from scipy.optimize._numdiff import approx_derivative, group_columns

import jaxcb

from cores import CORES, simulate
from timing import Case, best_times, compare, number, print_table

INPUTS = 16
SIDE = 256

#: From the model and an executor, to a program that gives the gradient.
Contender = Callable[[Any, Any], Callable[[], Any]]


@dataclass(frozen=True)
class Job:
    title: str
    model: Callable[[Any], Any]
    contenders: dict[str, Contender]
    exact: Any


def slow_model(x: Any) -> float:
    """Holds the GIL for about 10 ms."""
    return simulate(1) * math.fsum(map(math.exp, x))


def slow_gradient() -> Job:
    x = np.linspace(0.5, 1.5, INPUTS)

    def ours(model: Any, pool: Any) -> Any:
        f = jaxcb.buffer_callback(model, signature="(n)->()", executor=pool)
        f.def_finite_difference()
        return functools.partial(jax.jit(jax.grad(f)), jnp.asarray(x))

    contenders: dict[str, Contender] = {
        "jaxcb": ours,
        "SciPy, on one core": lambda model, pool: lambda: approx_derivative(model, x),
        "SciPy, on the same workers": lambda model, pool: (
            lambda: approx_derivative(model, x, workers=pool.map)
        ),
    }
    return Job(f"A slow model of {INPUTS} inputs", slow_model, contenders, simulate(1) * np.exp(x))


def pde_residual(u: Any, np: Any = np) -> Any:
    """Of nonlinear diffusion with a source, on a square with a five-point stencil."""
    grid = np.pad(u.reshape(SIDE, SIDE), 1)
    potential = grid + grid * grid * grid / 3
    around = potential[:-2, 1:-1] + potential[2:, 1:-1] + potential[1:-1, :-2] + potential[1:-1, 2:]
    return (around - 4 * potential[1:-1, 1:-1]).ravel() + np.exp(u)


def misfit_gradient() -> Job:
    u, observed = np.random.default_rng(0).uniform(0.5, 1.5, (2, SIDE * SIDE))
    line = scipy.sparse.diags_array([1.0, 1.0, 1.0], offsets=[-1, 0, 1], shape=(SIDE, SIDE))
    pattern = scipy.sparse.kronsum(line, line, "csc")
    groups = group_columns(pattern)

    def gradient_of(f: Any) -> Any:
        gradient = jax.jit(jax.grad(lambda u: jnp.sum((f(u) - observed) ** 2) / 2))
        return functools.partial(gradient, jnp.asarray(u))

    def ours(model: Any, pool: Any) -> Any:
        f = jaxcb.buffer_callback(lambda u: model(u))
        f.def_finite_difference(method="forward", sparsity=pattern)
        return gradient_of(f)

    def with_scipy(model: Any) -> Any:
        value = model(u)
        jacobian = approx_derivative(model, u, "2-point", f0=value, sparsity=(pattern, groups))
        return jacobian.T @ (value - observed)

    contenders: dict[str, Contender] = {
        "jaxcb": ours,
        "SciPy": lambda model, pool: lambda: with_scipy(model),
    }
    exact = gradient_of(functools.partial(pde_residual, np=jnp))()
    return Job(
        f"A PDE's misfit, {SIDE * SIDE:,} inputs", pde_residual, contenders, np.asarray(exact)
    )


def ufunc_gradient() -> Job:
    x = np.linspace(0.5, 1.5, 2000)
    structure = scipy.sparse.eye_array(len(x), format="csc"), np.zeros(len(x), int)

    def ours(model: Any, pool: Any) -> Any:
        f = jaxcb.buffer_callback(model, signature="()->()", vmap_method="expand_dims")
        f.def_finite_difference()
        return functools.partial(jax.jit(jax.vmap(jax.grad(f))), jnp.asarray(x))

    contenders: dict[str, Contender] = {
        "jaxcb": ours,
        "SciPy": lambda model, pool: (
            lambda: approx_derivative(model, x, sparsity=structure).diagonal()
        ),
    }
    return Job(f"{len(x):,} scalars through a ufunc", np.exp, contenders, np.exp(x))


def count_calls(contender: Contender, model: Any) -> int:
    """On threads, which can share the count."""
    calls: list[None] = []

    def counted(x: Any) -> Any:
        calls.append(None)
        return model(x)

    with concurrent.futures.ThreadPoolExecutor(CORES) as pool:
        jax.block_until_ready(contender(counted, pool)())
    return len(calls)


def rows(job: Job, pool: Any, rounds: int) -> Iterator[list[str]]:
    runs = {name: contender(job.model, pool) for name, contender in job.contenders.items()}
    times = best_times(Case(job.title, runs, None, unit="ms"), rounds)
    for name, run in runs.items():
        error = np.abs(run() - job.exact).max() / np.abs(job.exact).max()
        assert error < 1e-6, name
        yield [
            job.title if name == "jaxcb" else "",
            name,
            str(count_calls(job.contenders[name], job.model)),
            f"{error:.0e}",
            number(times[name]),
            f"{times[name] / times['jaxcb']:.2f}×",
        ]


def worst_errors(method: Any, dtype: str) -> list[str]:
    """Of the first and second derivatives of exp, and then of log."""
    f = jaxcb.buffer_callback(lambda x, is_log: np.log(x) if is_log else np.exp(x))
    f.def_finite_difference(method=method)
    both = jax.jit(jax.vmap(jax.value_and_grad(jax.grad(f)), (0, None)))
    points = np.logspace(-15, 0, 1000, dtype=dtype)
    x = points.astype(float)
    found = [*both(points, False), *both(points, True)]
    pairs = zip(found, [np.exp(x), np.exp(x), 1 / x, -1 / x**2], strict=True)
    return [f"{np.abs(np.asarray(own) / exact - 1).max():.0e}" for own, exact in pairs]


def report_errors() -> None:
    with jax.enable_x64(True):
        table = [
            [dtype, method, *worst_errors(method, dtype)]
            for dtype in ("float64", "float32")
            for method in ("central", "forward", "complex")
        ]
    print_table(["Type", "Method", "exp, first", "exp, second", "log, first", "log, second"], table)


def compilation(title: str, derivative: Any, leaves: int) -> Case:
    """The limit has an exact rule."""

    def compile_with(declare: Callable[[Any], Any]) -> None:
        f = jaxcb.buffer_callback(lambda tree: [x**3 for x in tree], "tree")
        declare(f)
        program = jax.jit(derivative(lambda tree: sum(map(jnp.sum, f(tree)))))
        program.lower([np.ones(2, "f4")] * leaves).compile()

    def exact(f: Any) -> None:
        if derivative is jax.grad:
            f.def_vjp(lambda p, cts: ([3 * x * x * ct for x, ct in zip(p.tree, cts, strict=True)],))
        else:
            f.def_jax_jvp(
                lambda p, t: [3 * x * x * dx for x, dx in zip(p.tree, t.tree, strict=True)]
            )

    runs = {"jaxcb": lambda f: f.def_finite_difference(), "limit": exact}
    runs = {name: functools.partial(compile_with, declare) for name, declare in runs.items()}
    return Case(f"compiling {title}", runs, None, unit="ms")


def report_compilation(rounds: int) -> None:
    cases = [
        compilation("a gradient of 1 leaf", jax.grad, 1),
        compilation("a gradient of 10 leaves", jax.grad, 10),
        compilation("a gradient of 100 leaves", jax.grad, 100),
        compilation("a Hessian of 1 leaf", jax.hessian, 1),
    ]
    compare(cases, min(rounds, 7))


def report(rounds: int) -> None:
    with jax.enable_x64(True), loky.ProcessPoolExecutor(CORES) as pool:
        jobs = [slow_gradient(), misfit_gradient(), ufunc_gradient()]
        table = [row for job in jobs for row in rows(job, pool, min(rounds, 7))]
    print_table(["Gradient", "By", "Calls", "Error", "Time, ms", "Over jaxcb's"], table)
