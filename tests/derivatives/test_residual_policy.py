"""Which residual a rule gets, where the solver runs, and when and where residuals die."""

import concurrent.futures
import contextlib
import dataclasses
import gc
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxcb
from jaxcb import buffer_callback
from jaxcb._residuals.store import KEPT_RUNS, ResidualStore

from solvers import Sine, scanned, total
from support import VMAP_METHODS, assert_close, eager_and_jit, random, run, to_host


@pytest.fixture(params=["kept", "lost"])
def kept_or_lost(request, monkeypatch):
    if request.param == "lost":
        monkeypatch.setattr(ResidualStore, "withdraw", lambda *_: None)


#: A capital stands for a def_fwd, and a small letter for a rule that reads its residual.
DECLARATIONS = {
    "A": lambda f: f.def_fwd(lambda x: (np.sin(x), np.cos(x))),
    "B": lambda f: f.def_fwd(lambda x: (np.sin(x), x)),
    "jvp-a": lambda f: f.def_jvp(lambda primals, t, residual: residual * t.x),
    "jvp-b": lambda f: f.def_jvp(lambda primals, t, residual: np.cos(residual) * t.x),
    "vjp-a": lambda f: f.def_vjp(lambda primals, c, residual: residual * c),
    "vjp-b": lambda f: f.def_vjp(lambda primals, c, residual: np.cos(residual) * c),
}


@eager_and_jit
@pytest.mark.parametrize(
    ("first", "later"),
    [
        ("A jvp-a vjp-a", "B jvp-b vjp-b"),
        ("A jvp-a vjp-a", "B vjp-b"),
        ("A jvp-a vjp-a", "jvp-b B"),
        ("jvp-a vjp-a A", "jvp-b vjp-b B"),
        ("vjp-a A jvp-a", "vjp-a B jvp-b vjp-b"),
    ],
)
def test_a_rule_gets_the_residual_that_it_was_declared_beside(first, later, mode):
    f, x = buffer_callback(lambda x: np.sin(x)), random(2)
    for name in first.split():
        DECLARATIONS[name](f)
    pullback, linear = jax.vjp(f, x)[1], jax.linearize(f, x)[1]
    for name in later.split():
        DECLARATIONS[name](f)

    def every_route(x, v):
        new_pullback, new_linear = jax.vjp(f, x)[1], jax.linearize(f, x)[1]
        found = [pullback(v)[0], linear(v), new_pullback(v)[0], new_linear(v)]
        found += jax.linear_transpose(new_linear, x)(v)
        return [*found, *jax.linear_transpose(new_pullback, x)((v,))]

    assert_close(mode(every_route)(x, 2 * x), [jnp.cos(x) * 2 * x] * 6)


@pytest.mark.sampled
@pytest.mark.usefixtures("kept_or_lost")
@pytest.mark.parametrize("method", VMAP_METHODS)
@pytest.mark.parametrize("shape", [(1, 1), (1, 3), (2, 3)])
def test_a_residual_has_the_batch_axes_of_the_primals(method, shape):
    f, x = buffer_callback(lambda x: np.sin(x), vmap_method=method), random(shape)
    f.def_fwd(lambda x: (np.sin(x), np.cos(x)))

    def rule(primals, direction, residual):
        assert residual.shape == primals.x.shape
        return residual * jax.tree.leaves(direction)[0]

    f.def_jvp(rule), f.def_vjp(rule)

    def program(f, x):
        jacobians = (jax.jacfwd, jax.jacrev)
        return [(jax.vmap(j(f))(x), j(jax.vmap(f))(x)) for j in jacobians]

    assert_close(jax.jit(lambda x: program(f, x))(x), jax.jit(lambda x: program(jnp.sin, x))(x))


def logarithm(points, **options):
    def record(x):
        points.update(to_host(x).ravel().tolist())
        return np.log(x)

    f = buffer_callback(record, **options)
    f.def_fwd(lambda x: (record(x), 1 / x))
    f.def_vjp(lambda primals, cotangent, residual: residual * cotangent)
    return f


@pytest.mark.sampled
@pytest.mark.usefixtures("kept_or_lost")
@pytest.mark.parametrize("method", [*VMAP_METHODS, "executor"])
@pytest.mark.parametrize("indices", [[0, 1, 2, 0], [2, 2, 1, 2]])
def test_a_solver_does_not_run_at_another_branchs_values(method, indices):
    def program(f, g):
        branches = [lambda x: f(x + 10), lambda x: g(x + 20), lambda x: jnp.sin(-x) * jnp.exp(x)]
        slope = jax.grad(lambda x, index: lax.switch(index, branches, x))
        return jax.jit(jax.vmap(slope))(jnp.arange(4.0), jnp.array(indices))

    of_f, of_g = set(), set()
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        options = {"executor": pool} if method == "executor" else {"vmap_method": method}
        found = program(logarithm(of_f, **options), logarithm(of_g, **options))
        assert_close(found, program(jnp.log, jnp.log))
    assert (of_f, of_g) == ({10, 11, 12, 13}, {20, 21, 22, 23})


@pytest.mark.parametrize("method", [*VMAP_METHODS, "executor"])
def test_one_callback_in_several_branches_solves_once_in_each(method):
    def program(f):
        branches = [lambda x: f(x + 10), lambda x: f(jnp.sin(-x) * 0 + x + 20), lambda x: f(x + 30)]
        slope = jax.grad(lambda x, index: lax.switch(index, branches, x))
        return jax.jit(jax.vmap(slope))(jnp.arange(4.0), jnp.array([0, 1, 2, 1]))

    points = set()
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        options = {"vmap_method": "expand_dims", "executor": pool}
        f = logarithm(points, **options if method == "executor" else {"vmap_method": method})
        assert_close(program(f), program(jnp.log))
    assert points == {base + x for base in (10, 20, 30) for x in range(4)}


def test_a_pullback_of_zeros_gives_zeros_and_runs_nothing():
    points = set()
    pullback = jax.vjp(logarithm(points), 2.0)[1]
    assert jax.tree.map(jnp.zeros_like, pullback)(1.0) == (0,)
    assert points == {2}


def only_reverse_mode_reads():
    sine = Sine()
    sine.f.def_jvp(lambda primals, tangents: np.cos(primals.x) * tangents.x)
    return sine


@eager_and_jit
@pytest.mark.parametrize("loop", [jax.vmap, scanned], ids=["vmap", "scan"])
def test_forward_mode_makes_no_residual_that_only_reverse_mode_reads(loop, mode):
    def program(f):
        return lambda x: (jax.jvp(loop(f), [x], [x]), jax.linearize(loop(f), x)[1](x))

    sine, x = only_reverse_mode_reads(), random((5, 2))
    assert_close(mode(program(sine.f))(x), program(jnp.sin)(x))
    assert not sine.forward


@pytest.mark.parametrize(
    ("pull_back", "mode", "runs"),
    [
        (lambda f, x: jax.vjp(f, x), lambda f: f, 1),
        (lambda f, x: jax.vjp(jax.checkpoint(lambda x: f(x) ** 2), x), jax.jit, 2),
        (lambda f, x: (x, jax.linear_transpose(jax.linearize(f, x)[1], x)), jax.jit, 1),
        (lambda f, x: (x, jax.linear_transpose(jax.linearize(f, x)[1], x)), lambda f: f, 2),
    ],
)
def test_reverse_mode_still_gets_it_however_that_is_reached(pull_back, mode, runs):
    def program(f, x):
        y, pullback = pull_back(f, x)
        return y, pullback(x) if mode is jax.jit else pullback(*pullback(x))

    sine, x = only_reverse_mode_reads(), random(2)
    assert_close(mode(lambda x: program(sine.f, x))(x), program(jnp.sin, x))
    assert sine.runs <= runs


def test_a_pullback_between_other_gradients_solves_at_most_twice():
    sine, x = Sine(), random((4, 2))
    pullback, gradient = jax.vjp(jax.vmap(sine.f), x)[1], jax.jit(jax.grad(sine.f))
    for _ in range(12):
        assert_close(pullback(x)[0], jnp.cos(x) * x)
        for _ in range(5):
            run(gradient, 1.0)
    assert sine.runs == 2 * 4 + 12 * 5
    for _ in range(KEPT_RUNS + 1):
        run(gradient, 1.0)
    assert len(sine.tapes) < 4


@pytest.mark.cpu_only
def test_a_loop_that_seldom_pulls_back_keeps_two_rounds():
    def program(f):
        def step(x, index):
            y, pullback = jax.vjp(f, x)
            return y + lax.cond(index % 30 == 0, lambda: pullback(y)[0], lambda: 0.0), None

        return jax.jit(lambda x: lax.scan(step, x, jnp.arange(600))[0])(1.0)

    sine = Sine()
    assert_close(program(sine.f), program(jnp.sin), 1e-3)
    assert sine.most_alive <= 60
    assert sine.runs == 600


@pytest.mark.cpu_only
def test_gradients_within_a_pending_one_solve_once():
    def program(f, x):
        y, pullback = jax.vjp(scanned(f), x)
        return pullback(lax.fori_loop(0, 60, lambda _, y: jax.grad(total(f))(y), y))

    sine, x = Sine(), random((50, 2))
    assert_close(jax.jit(lambda x: program(sine.f, x))(x), program(jnp.sin, x), 1e-3)
    assert sine.runs == 110


@pytest.mark.cpu_only
def test_the_residuals_of_branches_not_taken_go_with_the_next_gradient():
    sine, x = Sine(), np.linspace(-1, 1, 10, dtype=np.float32)
    gradient = jax.jit(jax.vmap(jax.grad(lambda x: lax.cond(x > 0, sine.f, jnp.exp, x))))
    for _ in range(KEPT_RUNS):
        run(gradient, x)
    assert sine.runs == 10 * KEPT_RUNS
    assert sine.most_alive <= 50


def test_a_long_loop_outside_jit_gets_room_and_gives_it_back():
    def steps(x):
        for _ in range(KEPT_RUNS + 20):
            x = sine.f(x)
        return x

    sine = Sine()
    run(jax.grad(steps), 1.0), sine.forward.clear()
    run(jax.grad(steps), 1.0)
    assert sine.runs == KEPT_RUNS + 20
    run(jax.grad(sine.f), 1.0)
    for _ in range(2 * KEPT_RUNS):
        run(jax.vjp, sine.f, 1.0)
    assert len(sine.tapes) < KEPT_RUNS + 10


class Factorisation:
    """Notes the thread that frees it, as SuperLU does."""

    def __init__(self, log):
        self._log, self._thread = log, threading.get_ident()

    def __del__(self):
        self._log.append(self._thread == threading.get_ident())


@pytest.mark.cpu_only
@pytest.mark.parametrize("threads", ["parallel", "executor"])
@pytest.mark.parametrize("holder", ["residual", "memoize"])
def test_a_value_is_released_on_the_thread_that_made_it(threads, holder):
    log, both = [], threading.Barrier(2)

    def factorise(x):
        with contextlib.suppress(threading.BrokenBarrierError):
            both.wait(0.02)
        both.reset()
        return Factorisation(log)

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        options = {"executor": pool} if threads == "executor" else {"vmap_method": threads}
        f = buffer_callback(lambda x: x, **options)
        make = jaxcb.memoize(factorise, maxsize=2) if holder == "memoize" else factorise
        f.def_fwd(lambda x: (x, make(x[0])))
        f.def_vjp(lambda primals, cotangent, residual: cotangent)
        gradient = jax.jit(jax.grad(total(jax.vmap(f))))
        for seed in range(12):
            run(gradient, random((4, 1000), seed=seed))
        assert len(log) > 20
        assert all(log)


@pytest.mark.cpu_only
@pytest.mark.parametrize("event", ["a plain call", "its end", "the callback's end"])
def test_what_a_residual_waits_for(event):
    log = []
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        f = buffer_callback(lambda x: x)
        f.def_fwd(lambda x: (x, Factorisation(log)))
        f.def_vjp(lambda primals, cotangent, residual: cotangent)
        one = np.float32(1)
        pool.submit(run, jax.jit(jax.grad(f)), one).result()
        run(jax.jit(lambda x: jax.vjp(f, x)), one)
        assert not log
        if event == "a plain call":
            pool.submit(run, buffer_callback(lambda x: -x), one).result()
            assert log == [True]
        elif event == "its end":
            pool.shutdown()
            assert log == [True]
        else:
            del f
            jax.clear_caches()
            # With no GIL, more kinds of object are freed only by the collector, one after another.
            for _ in range(6 if "t" in sys.abiflags else 2):
                gc.collect()
            assert len(log) == 2


def test_static_arguments_whose_hashes_collide():
    @dataclasses.dataclass(frozen=True)
    class Rate:
        value: float

    f = buffer_callback(lambda x, rate: rate.value * x, static_argnames="rate")
    f.def_fwd(lambda x, rate: (rate.value * x, rate.value))
    f.def_vjp(lambda primals, cotangent, residual: residual * cotangent)
    assert hash(Rate(-1.0)) == hash(Rate(-2.0))
    first, second = (jax.vjp(lambda x, r=Rate(r): f(x, r), 1.0)[1] for r in (-1.0, -2.0))
    swapped = jax.tree.unflatten(jax.tree.structure(second), jax.tree.leaves(first))
    assert (first(1.0), second(1.0), swapped(1.0)) == ((-1,), (-2,), (-2,))


@eager_and_jit
@pytest.mark.parametrize("route", ["a transposed JVP", "two operators"])
def test_a_later_gradient_sees_state_that_has_changed(route, mode):
    state, x = {}, random(3)
    f = buffer_callback(lambda a, b: state["k"] * a * b, arrays="numpy")
    if route == "two operators":
        for wrt, other in (("a", 1), ("b", 0)):
            f.def_value_and_jacobian(
                lambda a, b, i=other: (state["k"] * a * b, np.diag(state["k"] * (a, b)[i])),
                wrt=wrt,
                operator=True,
            )
    else:
        f.def_fwd(lambda a, b: (state["k"] * a * b, state["k"]))
        f.def_jvp(lambda p, t: state["k"] * (p.a * t.b + t.a * p.b))
        f.def_vjp(lambda p, c, residual: (residual * p.b * c, residual * p.a * c))
    gradient = mode(lambda x: jax.linear_transpose(jax.linearize(f, x, x)[1], x, x)(x))
    for state["k"] in (2.0, 5.0):
        assert_close(run(gradient, x), (state["k"] * x * x,) * 2)
