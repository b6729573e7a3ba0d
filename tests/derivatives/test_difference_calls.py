"""How many calls finite differences take, and where."""

import concurrent.futures
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

from jaxcb import buffer_callback
from jaxcb._differences import saving

from black_box import METHODS, chain, count, recorded
from support import Type, assert_close, random, run, to_host

pytestmark = pytest.mark.usefixtures("x64")

PER_LINE = {"central": 2, "forward": 1, "complex": 1}
VALUE_AND_CHECK = 3
RTOL = {"central": 1e-9, "forward": 1e-6, "complex": 1e-14}


def twin(x):
    return chain(x, jnp)


def tridiagonal(size):
    return scipy.sparse.diags_array([1.0, 1.0, 1.0], offsets=[-1, 0, 1], shape=(size, size))


def with_value(jacobian):
    return lambda f: jacobian(lambda x: (f(x),) * 2, has_aux=True)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("jacobian", [jax.jacfwd, jax.jacrev])
@pytest.mark.parametrize(("sparsity", "lines"), [(None, 7), (tridiagonal(7), 3)])
def test_a_jacobian(method, jacobian, sparsity, lines):
    (f, points), x = recorded(chain, method=method, sparsity=sparsity), random(7, float)
    found, calls = count(points, with_value(jacobian)(f), x)
    assert_close(found, jax.jit(with_value(jacobian)(twin))(x), RTOL[method])
    assert calls == PER_LINE[method] * lines + VALUE_AND_CHECK


@pytest.mark.parametrize("method", METHODS)
def test_a_jvp(method):
    (f, points), x, v = recorded(chain, method=method), random(7, float), random(7, float, 1) - 1
    found, calls = count(points, jax.jit(lambda: jax.jvp(f, [x], [v])))
    assert_close(found, jax.jvp(twin, [x], [v]), RTOL[method])
    assert calls == PER_LINE[method] + VALUE_AND_CHECK


def test_forward_differences_share_a_value_that_is_wider_than_the_program():
    with jax.enable_x64(False):
        f, points = recorded(chain, method="forward", compute_dtype="f8")
        found, calls = count(points, jax.jit(with_value(jax.jacrev)(f)), x := random(4))
        assert_close(found, jax.jit(with_value(jax.jacrev)(twin))(x), 1e-6)
    assert calls == 4 + VALUE_AND_CHECK


@pytest.mark.parametrize(
    ("method", "sparsity"), [("central", None), ("forward", None), ("central", np.eye(5))]
)
def test_one_tiny_input_in_a_batch_costs_at_most_ten_calls(method, sparsity):
    f, points = recorded(np.exp, method=method, sparsity=sparsity, vmap_method="parallel")
    x = random((3, 5), float)
    gradient = jax.jit(jax.vmap(jax.value_and_grad(lambda x: f(x).sum())))
    _, usual = count(points, gradient, x)
    for tiny in (1e-8, 1e-16, -1e-300):
        (_, found), calls = count(points, gradient, x.at[1, 2].set(tiny))
        assert_close(found, jnp.exp(x.at[1, 2].set(tiny)), 1e-6)
        assert calls <= usual + 10


def test_complex_steps_need_no_search():
    x = jnp.array([1e-200, 1e-20, 1, 1e100])
    f, points = recorded(np.sqrt, method="complex")
    found, calls = count(points, jax.grad(lambda x: f(x).sum()), x)
    np.testing.assert_allclose(found, 0.5 / np.sqrt(x), 1e-15)
    assert calls == 4 + VALUE_AND_CHECK


def test_a_pullback_takes_its_differences_once_if_they_fit(monkeypatch):
    (f, points), x = recorded(chain), random(6, float)

    def three_products(f):
        pullback = jax.vjp(f, x)[1]
        return pullback(x), jax.lax.map(pullback, jnp.stack([2 * x, x * x]))

    for most_bytes, passes in [(6 * 6 * 8, 1), (6 * 6 * 8 - 1, 3)]:
        monkeypatch.setattr(saving, "_MOST_BYTES", most_bytes)
        found, calls = count(points, three_products, f)
        assert_close(found, three_products(twin), 1e-9)
        assert calls == 1 + passes * (12 + 2)


def test_differences_that_nothing_uses_are_not_taken():
    calls, x, y = [], random(20, float), random(2, float)
    f = buffer_callback(lambda x, y: (calls.append(1), x.sum() * y.sum())[1], Type((), float))
    f.def_finite_difference(scale=1)
    assert count(calls, jax.jit(lambda: jax.vjp(f, x, y)[0]))[1] == 1
    found, taken = count(calls, jax.jit(lambda: jax.grad(f, (0, 1))(x, y)[1]))
    assert_close(found, jnp.full(2, x.sum()))
    assert taken == 4 + VALUE_AND_CHECK
    assert count(calls, lambda: jax.linearize(f, x, y)[1](x, y))[1] == 2 + VALUE_AND_CHECK


@pytest.mark.cpu_only
def test_eight_arguments_and_their_check_keep_eighteen_workers_busy():
    everyone = threading.Barrier(16 + 2, timeout=30)

    def total(*xs):
        if set(map(float, xs)) != {1}:
            everyone.wait()
        return sum(xs)

    with concurrent.futures.ThreadPoolExecutor(16 + 2) as pool:
        f = buffer_callback(total, executor=pool)
        f.def_finite_difference()
        found = run(jax.jit(jax.grad(lambda xs: f(*xs))), [*jnp.ones(8)])
    np.testing.assert_allclose(found, 1)


def test_a_long_tridiagonal_map_is_never_dense():
    size = 100_000
    f, points = recorded(chain, method="forward", sparsity=tridiagonal(size))
    x = random(size, float)

    def gradient(f):
        return jax.jit(jax.grad(lambda x: jnp.sum(f(x) ** 2))).lower(x).compile()

    program = gradient(f)
    found, calls = count(points, program, x)
    assert_close(found, gradient(twin)(x), 1e-6)
    assert calls == 3 + VALUE_AND_CHECK
    assert program.memory_analysis().temp_size_in_bytes < 50 * x.nbytes


@pytest.mark.cpu_only
@pytest.mark.parametrize("is_arrow", [False, True])
def test_memory_stays_bounded_where_every_input_needs_its_own_calls(is_arrow):
    size = 20_000
    arrow = scipy.sparse.eye_array(size, format="lil")
    arrow[0, :] = arrow[:, 0] = 1
    f, _ = recorded(chain, vmap_method="parallel", sparsity=arrow if is_arrow else None)
    program = jax.jit(jax.grad(lambda x: f(x).sum())).lower(Type((size,), float)).compile()
    assert program.memory_analysis().temp_size_in_bytes < 128 * 2**20


@pytest.mark.cpu_only
@pytest.mark.parametrize("repeat", ["scan", "vmap"])
def test_a_long_loop_or_a_large_batch_saves_no_jacobians(repeat):
    f, _ = recorded(chain, scale=1)

    def after_steps(x):
        return jax.lax.scan(lambda x, _: (f(x), None), x[0], length=len(x))[0].sum()

    gradient = jax.grad(after_steps) if repeat == "scan" else jax.vmap(jax.grad(lambda x: f(x)[0]))
    program = jax.jit(gradient).lower(Type((1000, 300), float)).compile()
    assert program.memory_analysis().temp_size_in_bytes < 64 * 2**20


@pytest.mark.parametrize("vmap_method", ["sequential", "expand_dims"])
def test_reverse_mode_takes_its_columns_from_an_exact_jvp(vmap_method):
    f, points = recorded(lambda x: np.sin(1e6 * x), sparsity=np.eye(5), vmap_method=vmap_method)
    directions, solves, x = [], [], random((2, 5), float)
    f.def_fwd(lambda x: (solves.append(1), (np.sin(1e6 * x), 1e6 * np.cos(1e6 * x)))[1])
    f.def_jvp(lambda p, t, residual: (directions.append(1), residual * t.x)[1])
    found = run(jax.vmap(jax.grad(lambda x: f(x).sum())), x)
    assert_close(found, 1e6 * jnp.cos(1e6 * x), 1e-13)
    assert len(directions) == len(solves) == (2 if vmap_method == "sequential" else 1)
    assert not points


def _transposed_linearization(f):
    return lambda x: jax.linear_transpose(jax.linearize(f, x)[1], x)(1.0)[0]


@pytest.mark.parametrize(
    "derivative",
    [
        jax.grad,
        _transposed_linearization,
        lambda f: lambda x: jax.linearize(f, x)[1](1.0),
        lambda f: jax.jacfwd(jax.grad(f)),
        lambda f: jax.grad(jax.grad(f)),
    ],
    ids=["saved", "late", "forward", "second", "second in reverse"],
)
def test_no_differences_are_taken_at_the_values_of_another_branch(derivative):
    (f, of_f), (g, of_g) = recorded(np.log, scale=1), recorded(np.sqrt, scale=1)

    def piecewise(f, g):
        branches = [lambda x: f(x + 10), lambda x: g(x + 20), lambda x: jnp.sin(x) * f(x + 10)]
        return jax.jit(jax.vmap(derivative(lambda x: jax.lax.switch(x.astype(int), branches, x))))

    x = jnp.array([0.5, 1.5, 2.5])
    assert_close(piecewise(f, g)(x), piecewise(jnp.log, jnp.sqrt)(x), 1e-5)
    # Under vmap, every branch runs for every element.
    assert {*np.round(of_f, 2)} <= {10.5, 11.5, 12.5}
    assert {*np.round(of_g, 2)} <= {20.5, 21.5, 22.5}


def test_an_exact_rule_is_not_differenced_at_the_zeros_of_a_branch_not_taken():
    f, seen = recorded(np.log, scale=1)[0], []
    f.def_vjp(lambda p, ct: (seen.append(to_host(p.x)), ct / np.maximum(p.x, 1))[1])
    piecewise = jax.grad(lambda x: jax.lax.cond(x > 2, lambda x: f(x + 1), jnp.sin, x))
    found = jax.jit(jax.vmap(jax.grad(piecewise)))(jnp.array([1.0, 3.0]))
    assert_close(found, jnp.array([-np.sin(1), -1 / 16]), 1e-6)
    assert not [x for x in seen if 0 < abs(x) < 1]


@pytest.mark.cpu_only
def test_no_differences_are_taken_at_an_optimisers_first_state():
    optimistix = pytest.importorskip("optimistix")
    f, points = recorded(np.log, scale=1)
    method = optimistix.LevenbergMarquardt(1e-6, 1e-6)
    fit = optimistix.least_squares(lambda x, _: f(x) - 1, method, jnp.array([2.0, 3]))
    np.testing.assert_allclose(fit.value, np.e, 1e-6)
    assert np.min(points) > 1
