import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcb import buffer_callback, check

from support import Type, assert_close, eager_and_jit, random, xp


def operator(matrix, **options):
    matrix = np.asarray(matrix)
    f = buffer_callback(lambda x: xp().asarray(matrix) @ x, Type(matrix.shape[:1], matrix.dtype))
    transposed = matrix.conj().T if options.get("adjoint") else matrix.T
    f.def_transpose(lambda y: xp().asarray(transposed) @ y, **options)
    return f


@eager_and_jit
@pytest.mark.parametrize("adjoint", [False, True])
def test_linear_transpose_twice(mode, adjoint):
    a, x, y = random((2, 3), "c8"), random(3, "c8"), random(2, "c8")
    transposed = jax.linear_transpose(operator(a, adjoint=adjoint), x)
    assert_close(mode(transposed)(y), (np.asarray(a).T @ np.asarray(y),))
    assert_close(mode(jax.linear_transpose(transposed, y))((x,)), (np.asarray(a) @ np.asarray(x),))


def test_real_to_complex():
    f = buffer_callback(lambda x: np.fft.fft(x), Type((4,), "c8"))
    f.def_transpose(lambda y: np.fft.ifft(y, norm="forward").real, adjoint=True)

    def loss(f):
        return lambda x: (f(x) ** 3 * random(4, "c8")).real.sum()

    for derivative in (jax.grad, jax.hessian):
        assert_close(derivative(loss(f))(random(4)), derivative(loss(jnp.fft.fft))(random(4)))


def test_complex_to_real():
    f = buffer_callback(lambda z: z.imag, Type((), "f4"))
    f.def_transpose(lambda y: 1j * y, adjoint=True)
    assert_close(jax.grad(f)(random((), "c8")), jax.grad(jnp.imag)(random((), "c8")))


def test_trilinear_with_a_signature():
    f = buffer_callback(lambda u, a, v: u @ a @ v, signature="(m),(m,n),(n)->()")
    f.def_transpose(lambda ct, a, v: ct * (a @ v))
    f.def_transpose(lambda u, ct, v: ct * np.outer(u, v), wrt="a")
    f.def_transpose(lambda u, a, ct: ct * (u @ a), wrt="v")

    def third(f):
        hessian = jax.hessian(lambda *args: (f(*args) ** 2).sum(), (0, 1, 2))
        return jax.jit(jax.jacrev(hessian, 1))(random((2, 2)), random((2, 3)), random(3))

    assert_close(third(f), third(lambda u, a, v: (u[..., None] * a * v).sum((-1, -2))))


def test_the_rule_may_be_another_callback():
    forward = buffer_callback(
        lambda x, n: x[:n], lambda x, n: Type((n,), x.dtype), static_argnums=1
    )

    @buffer_callback(result_shape_dtypes=Type((4,), "f4"), zero_out=True, static_argnums=1)
    def pad(y, n, out):
        out[:n] = y

    forward.def_transpose(pad)
    assert_close(jax.jacrev(lambda x: forward(x, 2))(random(4)), jnp.eye(2, 4))


def test_an_inplace_transpose():
    @buffer_callback(inplace="x")
    def cumulate(x):
        x[...] = np.cumsum(x)

    @cumulate.def_transpose
    def _(x):
        x[...] = np.cumsum(x[::-1])[::-1]

    assert_close(jax.jit(jax.jacrev(cumulate))(random(3)), jnp.tri(3))


@pytest.mark.parametrize("name", ["cg", "bicgstab"])
def test_jaxs_iterative_solvers(name):
    a = np.asarray(random((4, 4))) + 4 * np.eye(4, dtype="f4")
    a = a + a.T if name == "cg" else a
    solver, matvec = getattr(jax.scipy.sparse.linalg, name), operator(a)

    def found(b, shift):
        return (solver(lambda x: matvec(x) + shift * x, b, tol=1e-7)[0] ** 2).sum()

    def expected(b, shift):
        return (jnp.linalg.solve(a + shift * jnp.eye(4), b) ** 2).sum()

    args = random(4), random()
    gradients = (jax.jit(jax.value_and_grad(f, (0, 1)))(*args) for f in (found, expected))
    assert_close(*gradients, rtol=1e-3)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_lineax_least_squares():
    lineax = pytest.importorskip("lineax")
    a = np.asarray(random((5, 3))) + np.eye(5, 3, dtype="f4")
    wrapped = lineax.FunctionLinearOperator(operator(a), Type((3,), "f4"))

    def solve(b):
        return lineax.linear_solve(wrapped, b, lineax.Normal(lineax.CG(1e-5, 1e-5))).value

    for jacobian in (jax.jacfwd, jax.jacrev):
        assert_close(jacobian(solve)(random(5)), np.linalg.pinv(a), rtol=1e-3)


def blend_with(default):
    f = buffer_callback(lambda x, b=default: 2 * x + xp().asarray(b, x.dtype))

    @f.def_transpose(wrt=("x", "b"))
    def _(cotangent, out):
        out.x[...] = 2 * cotangent
        if out.b is not None:
            out.b[...] = cotangent

    return f


@pytest.mark.parametrize(
    ("default", "given"),
    [(0.0, (3,)), (0.0, (True,)), (1.5, ()), (4, ()), (np.ones(()), ()), (0.0, (1.5,))],
)
def test_a_constant_among_jointly_linear_arguments_has_no_tangent(default, given):
    f = blend_with(default)

    def cube(x):
        return f(x, *given) ** 3

    value = f(1.0, *given)
    for derivative in (jax.jacfwd, jax.jacrev):
        assert_close(derivative(cube)(1.0), 6 * value**2)
        assert_close(jax.jit(derivative(jax.grad(cube)))(1.0), 24 * value)
    assert "ok: linear" in str(check(f, 1.0, *given))


def test_integers_in_a_linear_argument_may_be_indices_or_terms():
    gather = buffer_callback(lambda p: p["values"][p["indices"]], Type((3,), "f4"))
    add = buffer_callback(lambda p: p["values"] + p["indices"].astype("f4"))
    x, indices = random(3), jnp.array([2, 0, 0])
    for f, expected in [(gather, x[indices]), (add, x)]:
        f.def_transpose(lambda cotangent: None)
        tangent = jax.jvp(lambda x, f=f: f({"values": x, "indices": indices}), [x], [x])[1]
        assert_close(tangent, expected)


def test_a_constant_in_a_function_that_is_linear_in_two_ways():
    f = buffer_callback(lambda a, x, b: a * (x + b.astype(x.dtype)))
    f.def_transpose(lambda ct, x, b: ct * (x + b.astype(x.dtype)), wrt="a")
    f.def_transpose(lambda a, ct: (a * ct, a * ct), wrt=("x", "b"))
    for outer, inner in itertools.product([jax.jacfwd, jax.jacrev], repeat=2):
        found, expected = (
            jax.jit(outer(inner(lambda v, g=g: g(v[0], v[1], 5) ** 2)))(random(2))
            for g in (f, lambda a, x, b: a * (x + b))
        )
        assert_close(found, expected)
