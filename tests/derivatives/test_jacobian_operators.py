"""`def_value_and_jacobian(operator=True)`."""

import concurrent.futures
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax.flatten_util import ravel_pytree
from scipy.linalg import lu_factor, lu_solve
from scipy.sparse.linalg import LinearOperator, aslinearoperator

import jaxcb
from jaxcb import buffer_callback

from support import VMAP_METHODS, Type, assert_close, eager_and_jit, raises_in_call, random, run, xp

pytestmark = pytest.mark.usefixtures("x64")
both_modes = pytest.mark.parametrize("jacobian", [jax.jacfwd, jax.jacrev])

COUPLING = np.eye(4, k=1) - 0.5 * np.eye(4, k=-1)


def implicit_solve(events, **options):
    def factorize(k):
        return lu_factor(COUPLING + np.diag(k))

    solve = buffer_callback(lambda k: lu_solve(factorize(k), np.ones(4)), arrays="numpy", **options)

    @solve.def_value_and_jacobian(operator=True)
    def _(k):
        events.append("factorise")
        lu = factorize(k)
        u = lu_solve(lu, np.ones(4))

        def forward(v):
            events.append(v.shape)
            return -lu_solve(lu, u[:, None] * v)

        def reverse(w):
            events.append(w.shape)
            return -u[:, None] * lu_solve(lu, w, trans=1)

        return u, LinearOperator((4, 4), forward, reverse, forward, float, reverse)

    return solve


def dense_solve(k):
    return jnp.linalg.solve(COUPLING + jnp.diag(k), jnp.ones(4))


def sine_and_jacobian(x):
    return np.sin(x), scipy.sparse.diags_array(np.cos(x))


def sine(rule=sine_and_jacobian, **options):
    f = buffer_callback(np.sin, signature="(n)->(n)", arrays="numpy", **options)
    f.def_value_and_jacobian(rule, operator=True)
    return f


@pytest.mark.sampled
@eager_and_jit
@both_modes
def test_one_factorisation_and_one_product(jacobian, mode):
    events, k = [], random(4, float)
    assert_close(mode(jacobian(implicit_solve(events)))(k), jacobian(dense_solve)(k), 1e-12)
    assert events == ["factorise", (4, 4)]


@pytest.mark.sampled
@both_modes
@pytest.mark.parametrize("method", [*VMAP_METHODS, "executor"])
def test_each_batch_element_has_its_own(jacobian, method):
    events, k = [], random((3, 4), float)
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        options = {"executor": pool} if method == "executor" else {"vmap_method": method}
        found = run(jax.jit(jax.vmap(jacobian(implicit_solve(events, **options)))), k)
    assert_close(found, jax.vmap(jacobian(dense_solve))(k), 1e-12)
    assert sorted(events, key=str) == [(4, 4)] * 3 + ["factorise"] * 3


def test_directions_from_several_vmaps_are_one_product():
    events, k, v = [], random((3, 4), float), random((2, 3, 5, 4), float)

    def products(f):
        inner = jax.vmap(lambda k, v: jax.jvp(f, [k], [v])[1], (None, 0))
        return jax.jit(jax.vmap(jax.vmap(inner), (None, 0)))(k, v)

    assert_close(products(implicit_solve(events)), products(dense_solve), 1e-12)
    assert events == ["factorise"] * 3 + [(4, 10)] * 3


@both_modes
def test_pytrees_several_arguments_and_an_update_in_place(jacobian):
    def model(p, count, u):
        return {"y": p["b"] * u[:2] + p["a"][0], "s": (u * u).sum()}, u * p["a"][1]

    def step(p, count, u):
        result, u[...] = model(p, count, u.copy())
        return result

    f = buffer_callback(
        step, {"y": Type((2,), float), "s": Type((), float)}, inplace="u", arrays="numpy"
    )
    p, u = {"a": random(2, float), "b": random((), float, 1)}, random(3, float)
    flat_p, unravel = ravel_pytree(p)
    by_u, by_p = jax.jit(jax.jacfwd(lambda u, p: ravel_pytree(model(unravel(p), 2, u))[0], (0, 1)))(
        u, flat_p
    )
    matrices = np.asarray(by_u), scipy.sparse.csr_matrix(by_p)
    f.def_value_and_jacobian(
        lambda p, n, u: (model(p, n, u), matrices), wrt=("u", "p"), operator=True
    )
    for chosen in [(0, 2), 0]:
        assert_close(*(jax.jit(jacobian(g, chosen))(p, 2, u) for g in (f, model)), 1e-12)


@pytest.mark.parametrize("kind", [np.asarray, scipy.sparse.csr_array, aslinearoperator])
@pytest.mark.parametrize("dtype", [float, complex])
def test_a_complex_operator_that_is_the_same_at_every_point(kind, dtype):
    matrix = np.asarray(random((3, 2), complex))
    operator, x, w = kind(matrix), random((4, 2), dtype), random((4, 3), complex, 1)
    f = buffer_callback(lambda x: matrix @ x, Type((3,), complex), arrays="numpy")
    f.def_value_and_jacobian(lambda x: (matrix @ x, operator), operator=True)

    def derivatives(f):
        return jax.jvp(jax.vmap(f), [x], [x]), jax.vjp(jax.vmap(f), x)[1](w)

    assert_close(derivatives(f), derivatives(lambda x: matrix @ x), 1e-12)


def test_an_array_that_is_a_view_of_the_input_in_a_narrower_program():
    with jax.enable_x64(False):
        f = buffer_callback(lambda x: (x * x).sum() / 2, signature="(n)->()", compute_dtype="f8")
        f.def_value_and_jacobian(lambda x: ((x * x).sum() / 2, x[None]), operator=True)
        x = random((3, 4))
        assert_close(jax.jit(jax.grad(lambda x: jax.lax.map(f, x).sum()))(x), x)


def test_200_000_rows():
    x = random(200_000, float)
    assert_close(jax.jit(jax.grad(lambda x: sine()(x).sum()))(x), jnp.cos(x), 1e-12)


def test_a_second_derivative_beside_another_rule():
    f = buffer_callback(lambda x, y: np.sin(x) * y)
    f.def_value_and_jacobian(lambda x, y: (np.sin(x) * y, xp().diag(np.cos(x) * y)), operator=True)
    f.def_fwd(lambda x, y: (np.sin(x) * y, np.sin(x)))
    f.def_vjp(lambda p, ct, residual: (None, residual * ct), wrt="y")
    f.def_finite_difference(scale=1)

    def hessian(f):
        return jax.jit(jax.hessian(lambda x, y: f(x, y).sum(), (0, 1)))(x, x + 1)

    x = random(2, float)
    assert_close(hessian(f), hessian(lambda x, y: jnp.sin(x) * y), 1e-8)


def test_it_survives_pickling():
    x = random(3, float)
    assert_close(jax.jacrev(pickle.loads(pickle.dumps(sine())))(x), jnp.diag(jnp.cos(x)))


@pytest.mark.parametrize(
    ("operator", "message"),
    [
        (
            scipy.sparse.eye_array(3, 2),
            r"operator of shape \(3, 2\) for the Jacobian in x.*\(3, 3\)",
        ),
        (np.ones(3), r"operator of shape \(3,\)"),
        (None, "a NoneType for the Jacobian in x"),
        (1j * np.eye(3), "a complex operator for x"),
    ],
)
def test_a_wrong_operator(operator, message):
    with raises_in_call(jaxcb.CallbackError, f"sin.def_value_and_jacobian returned .*{message}"):
        run(jax.jacrev(sine(lambda x: (np.sin(x), operator))), random(3, float))


@pytest.mark.parametrize("kind", [scipy.sparse.csr_array, aslinearoperator])
def test_without_the_option_the_error_names_it(kind):
    f = buffer_callback(lambda x: x, arrays="numpy")
    f.def_value_and_jacobian(lambda x: (x, kind(np.eye(3))))
    with raises_in_call(jaxcb.CallbackError, "operator=True"):
        run(jax.jacrev(f), random(3, float))


def test_check():
    x, reused = random(3, float), np.eye(3)
    assert all(line.startswith("ok") for line in jaxcb.check(sine(), x).lines)

    def wrong_transpose(x):
        jacobian = np.diag(np.cos(x))
        return np.sin(x), LinearOperator((3, 3), jacobian.dot, (-jacobian).dot)

    def overwritten(x):
        np.fill_diagonal(reused, np.cos(x))
        return np.sin(x), reused

    with pytest.raises(AssertionError, match=r"\.T is not its transpose"):
        jaxcb.check(sine(wrong_transpose), x)
    assert "a part that later calls reuse" in str(jaxcb.check(sine(overwritten), x))
