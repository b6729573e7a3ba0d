"""Second derivatives as differences of the first, and how reverse-mode differences are batched."""

import itertools
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcb import buffer_callback

from black_box import METHODS, chain, count, recorded
from support import Type, assert_close, random, run, xp

pytestmark = pytest.mark.usefixtures("x64")
# For tests that are slow to compile, and differ from the others only in JAX's arithmetic.
ONE_PLATFORM = pytest.mark.cpu_only


def value(x, np=np):
    return np.exp(x[0] * x[1]) + np.sin(x[2]) * x[0]


def slope(x):
    e = np.exp(x[0] * x[1])
    return xp().stack([x[1] * e + np.sin(x[2]), x[0] * e, np.cos(x[2]) * x[0]])


def with_residual(f):
    f.def_fwd(lambda x: (value(x), slope(x)))
    f.def_vjp(lambda primals, cotangent, residual: residual * cotangent, needs=())


FIRST_ORDER = {
    "none": lambda f: None,
    "vjp": lambda f: f.def_vjp(lambda primals, cotangent: slope(primals.x) * cotangent),
    "jvp": lambda f: f.def_jvp(lambda primals, tangents: slope(primals.x) @ tangents.x),
    "jacobian": lambda f: f.def_value_and_jacobian(lambda x: (value(x), slope(x))),
    "residual": with_residual,
}


def black_box(kind, scale=1):
    f = buffer_callback(lambda x: value(x), signature="(n)->()")
    FIRST_ORDER[kind](f)
    f.def_finite_difference(scale=scale)
    return f


@pytest.mark.sampled
@pytest.mark.parametrize("kind", FIRST_ORDER)
@pytest.mark.parametrize("outer", [jax.jacfwd, pytest.param(jax.jacrev, marks=ONE_PLATFORM)])
@pytest.mark.parametrize("inner", [pytest.param(jax.jacfwd, marks=ONE_PLATFORM), jax.jacrev])
def test_hessian(kind, outer, inner):
    x = random((3,), float)
    expected = jax.hessian(lambda x: value(x, jnp))(x)
    assert_close(jax.jit(outer(inner(black_box(kind))))(x), expected, 1e-5)


def test_hessian_outside_jit_with_steps_from_the_values():
    x = jnp.array([0.0, 1e-12, 3.0])
    expected = jax.hessian(lambda x: value(x, jnp))(x)
    assert_close(jax.hessian(black_box("vjp", scale=None))(x), expected, 1e-5)


@ONE_PLATFORM
def test_newton_converges_in_a_batch():
    f = buffer_callback(lambda x: np.cosh(x - 1).sum() + (x[0] - x[1]) ** 2, signature="(n)->()")
    f.def_finite_difference()
    step = jax.jit(jax.vmap(lambda x: x - jnp.linalg.solve(jax.hessian(f)(x), jax.grad(f)(x))))
    x = random((2, 2), float)
    for _ in range(3):
        x = step(x)
    assert_close(x, jnp.ones((2, 2)), 1e-7)


def test_a_third_derivative_is_refused():
    with pytest.raises(TypeError, match=r"cannot take a third derivative.* Add <lambda>.def_jax"):
        jax.jacfwd(jax.hessian(black_box("vjp")))(random((3,), float))


@pytest.mark.parametrize(("size", "most_calls"), [(100, 2), (3000, 20)])
def test_a_vectorised_function_gets_many_points_at_once(size, most_calls):
    sizes = []
    f = buffer_callback(
        lambda x: (sizes.append(x.nbytes), np.sin(x).sum(-1))[1],
        signature="(n)->()",
        vmap_method="expand_dims",
    )
    f.def_finite_difference()
    x = random((size,), float)
    assert_close(jax.jit(jax.grad(f))(x), jnp.cos(x), 1e-6)
    assert len(sizes) <= most_calls
    assert max(sizes) <= 16 * 2**20


@pytest.mark.cpu_only
def test_a_parallel_function_is_differenced_on_the_pool():
    pair, x = threading.Barrier(2, timeout=30), random((2,), float)
    centre = np.array(x)

    @buffer_callback(signature="(n)->()", vmap_method="parallel")
    def f(x):
        if (x != centre).any():
            pair.wait()
        return x.sum()

    f.def_finite_difference()
    assert_close(run(jax.jit(jax.grad(f)), x), jnp.ones(2))


@pytest.mark.parametrize("method", METHODS)
@ONE_PLATFORM
@pytest.mark.parametrize("stride", [3, pytest.param(1, marks=pytest.mark.exhaustive)])
def test_a_hessian_however_near_zero(method, stride):
    def model(x, np=np):
        """The last two results hide their rounding, since they cancel."""
        smooth = np.exp(x[0] + 2 * x[1]) + np.sin(x[1]) * (1 + x[0] * x[0] * x[0])
        return np.stack([smooth, np.exp(x[0]) + np.exp(x[1]) - 2, np.log(1 + x[0]) * np.cos(x[1])])

    f, _ = recorded(lambda x: model(x, xp()), Type((3,), float), method=method)
    sizes = [0, 1e-300, 1e-20, -3e-17, -1e-12, 1e-8, 1e-5, -1e-3, 0.02, 0.03, 1]
    x = jnp.array([*itertools.product(sizes, sizes)][::stride])
    found, expected = (jax.jit(jax.vmap(jax.hessian(g)))(x) for g in (f, lambda x: model(x, jnp)))
    np.testing.assert_allclose(found, expected, 2e-4, 3e-4)


@pytest.mark.parametrize("method", METHODS)
@ONE_PLATFORM
def test_a_second_derivative_that_grows_near_zero(method):
    f, points = recorded(np.log, method=method, bounds=(0, 1))
    x = jnp.logspace(-30, 0, 61)
    np.testing.assert_allclose(jax.jit(jax.vmap(jax.jacfwd(jax.jacfwd(f))))(x), -1 / x**2, 1e-3)
    assert 0 < np.min(np.real(points)) <= np.max(np.real(points)) <= 1


@pytest.mark.parametrize(
    ("method", "outer", "calls"),
    [
        ("central", jax.jacfwd, 1 + (2 * 5 + 3) * (2 * 3 + 3)),
        ("forward", jax.jacrev, 1 + (5 + 3) * (2 * 3 + 3)),
    ],
)
def test_a_hessian_with_bounds_and_sparsity(method, outer, calls):
    x = random(12, float).clip(0.7, 1.2)
    pattern = abs(np.subtract.outer(range(12), range(12))) <= 1
    f, points = recorded(chain, method=method, sparsity=pattern, bounds=(0.7, 1.2), scale=1)
    found, taken = count(points, jax.jit(outer(jax.grad(lambda x: f(x).sum()))), x)
    assert_close(found, jax.jit(jax.hessian(lambda x: chain(x, jnp).sum()))(x), 1e-3, atol=1e-5)
    assert 0.7 <= np.min(points) <= np.max(points) <= 1.2
    assert taken <= calls


def test_a_hessian_of_arguments_with_different_rules():
    def model(x, y, np=np):
        return np.exp(x * y) * y

    f = buffer_callback(lambda x, y: model(x, y))
    f.def_vjp(lambda p, ct: (ct * p.y * model(*p), None), wrt="x")
    f.def_finite_difference(scale=1)
    f.def_finite_difference(wrt="y", method="complex")
    found, expected = (jax.hessian(g, (0, 1)) for g in (f, lambda x, y: model(x, y, jnp)))
    assert_close(jax.jit(found)(0.5, 0.7), jax.jit(expected)(0.5, 0.7), 1e-7)


def test_a_tiny_input_costs_only_its_own_calls_of_an_exact_rule():
    f, calls = recorded(np.exp, vmap_method="parallel")[0], []
    f.def_vjp(lambda p, ct: (calls.append(1), np.exp(p.x) * ct)[1])
    x = random(20, float).at[3].set(1e-30)
    found, taken = count(calls, jax.jit(jax.hessian(lambda x: f(x).sum())), x)
    assert_close(found, jnp.diag(jnp.exp(x)), 1e-8)
    assert taken <= 2 * 20 + 3 + 9
