"""Second derivatives as differences of the first, and how reverse-mode differences are batched."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcb import buffer_callback

from support import assert_close, random, run, xp

pytestmark = pytest.mark.usefixtures("x64")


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


@pytest.mark.parametrize("kind", FIRST_ORDER)
@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
@pytest.mark.parametrize("inner", [jax.jacfwd, jax.jacrev])
def test_hessian(kind, outer, inner):
    x = random((3,), float)
    expected = jax.hessian(lambda x: value(x, jnp))(x)
    assert_close(jax.jit(outer(inner(black_box(kind))))(x), expected, 1e-5)


def test_hessian_outside_jit_with_steps_from_the_values():
    x = jnp.array([0.0, 1e-12, 3.0])
    expected = jax.hessian(lambda x: value(x, jnp))(x)
    assert_close(jax.hessian(black_box("vjp", scale=None))(x), expected, 1e-5)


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
    pair = threading.Barrier(2, timeout=30)
    f = buffer_callback(
        lambda x: (pair.wait(), x.sum())[1], signature="(n)->()", vmap_method="parallel"
    )
    f.def_finite_difference()
    assert_close(run(jax.jit(jax.grad(f)), random((2,), float)), jnp.ones(2))
