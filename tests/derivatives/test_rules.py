import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

from jaxcb import buffer_callback

from cases import sine_with_rules
from support import Type, address, assert_close, eager_and_jit, random, run

both_modes = pytest.mark.parametrize("jacobian", [jax.jacfwd, jax.jacrev])


@pytest.fixture
def counted():
    calls = collections.Counter()

    def count(name, function):
        return lambda *args: (calls.update([name]), function(*args))[1]

    f = buffer_callback(count("f", np.sin))
    f.def_jvp(count("jvp", lambda primals, tangents: np.cos(primals[0]) * tangents[0]))
    f.def_vjp(count("vjp", lambda primals, cotangent: np.cos(primals[0]) * cotangent))
    return f, calls


@eager_and_jit
def test_each_function_is_called_as_often_as_the_mode_needs(counted, mode):
    f, calls = counted
    run(mode(jax.grad(lambda x: (f(x) ** 2).sum())), random(3))
    assert calls == {"f": 1, "vjp": 1}
    calls.clear()
    run(mode(jax.jacfwd(lambda x: f(x) ** 2)), random(3))
    assert calls == {"f": 1, "jvp": 3}


def test_an_unused_primal_result_is_not_computed(counted):
    f, calls = counted
    assert_close(jax.jit(jax.grad(lambda x: f(x).sum()))(random(3)), jnp.cos(random(3)))
    assert calls == {"vjp": 1}


@both_modes
def test_pytrees_integers_and_several_results(jacobian):
    @buffer_callback(result_shape_dtypes=lambda p, n: {"y": p["x"], "n": n, "s": p["a"]})
    def f(p, n, out):
        out["y"][...], out["n"][...], out["s"][...] = p["a"] * p["x"] * n, n + 1, p["x"].sum()

    @f.def_jvp
    def _(primals, tangents, out):
        (p, n), (dp, dn) = primals, tangents
        assert dn is dp["i"] is out["n"] is None
        out["y"][...] = (dp["a"] * p["x"] + p["a"] * dp["x"]) * n
        out["s"][...] = dp["x"].sum()

    @f.def_vjp
    def _(primals, cotangent, out):
        p, n = primals
        assert cotangent["n"] is out.n is out.p["i"] is None
        out.p["a"][...] = (p["x"] * cotangent["y"]).sum() * n
        out.p["x"][...] = p["a"] * n * cotangent["y"] + cotangent["s"]

    def found(a, x):
        result = f({"a": a, "x": x, "i": 0}, 3)
        return result["y"] * result["n"], result["s"]

    args = random(), random(3)
    expected = jacobian(lambda a, x: (12 * a * x, x.sum()), (0, 1))(*args)
    assert_close(jacobian(found, (0, 1))(*args), expected)


@both_modes
def test_result_static_and_default_arguments(jacobian):
    @buffer_callback(static_argnames="rate")
    def grow(x, rate, scale=2.0):
        return scale * np.exp(rate * x)

    @grow.def_jvp
    def _(primals, tangents, result, rate):
        return result * (rate * tangents.x + tangents.scale / primals.scale)

    @grow.def_vjp
    def _(primals, cotangent, rate, result):
        return rate * result * cotangent, (result * cotangent).sum() / primals.scale

    def expected(x, scale=2.0):
        return scale * jnp.exp(3 * x)

    x = random(2)
    assert_close(jacobian(lambda x: grow(x, 3))(x), jacobian(expected)(x))
    assert_close(jacobian(lambda s: grow(x, 3, s))(x[0]), jacobian(expected, 1)(x, x[0]))


@both_modes
def test_nondiff_arguments_are_constants(jacobian):
    f = buffer_callback(lambda x, w: x * w, nondiff_argnames="w")
    f.def_jvp(lambda primals, tangents: tangents.x * primals.w)
    f.def_vjp(lambda primals, cotangent: (cotangent * primals.w, None))
    assert_close(jacobian(lambda x: f(x, x))(random(2)), jnp.diag(random(2)))


@both_modes
def test_rules_for_separate_arguments_add_up(jacobian):
    f = buffer_callback(lambda x, y, z: x * x * y + z**3, compute_dtype="f8")
    f.def_finite_difference()
    f.def_jvp(lambda p, t: 2 * p.x * p.y * t.x if t.y is t.z is None else None, wrt="x")
    f.def_vjp(lambda p, ct: (2 * p.x * p.y * ct, None, None), wrt=0)
    f.def_jax_jvp(lambda p, t: p.x * p.x * t.y, wrt="y")
    x = random(2)
    assert_close(jacobian(lambda x: f(x, 2 * x, 3 * x))(x), jnp.diag(87 * x * x))


def test_symbolic_zeros():
    seen = []
    f = buffer_callback(lambda x, y: (x + y, x - y), ("x", "x"))

    @f.def_jvp(symbolic_zeros=True)
    def _(primals, tangents):
        seen.append([t is None for t in tangents])
        return tangents.y, -tangents.y

    @f.def_vjp(symbolic_zeros=True)
    def _(primals, cotangent, out):
        seen.append([value is None for value in (*cotangent, *out)])
        out.y[...] = -cotangent[1]

    for derivative in (jax.jacfwd, jax.grad):
        assert derivative(lambda y: f(1.0, y)[1])(2.0) == -1
    assert seen == [[True, False], [True, False, True, False]]


def test_an_unwanted_output_may_be_left_unwritten():
    f = buffer_callback(lambda x, y: x * y)
    f.def_vjp(lambda primals, cotangent, out: np.multiply(cotangent, primals.y, out=out.x))
    assert jax.grad(f)(2.0, 3.0) == 3


@both_modes
def test_inplace_rules_see_the_old_values(jacobian, on_gpu):
    @buffer_callback(inplace="u", order="F")
    def square(u):
        u *= u

    @square.def_jvp
    def _(primals, tangents, out):
        assert tangents.u.flags.f_contiguous
        assert on_gpu or not primals.u.flags.writeable
        out[...] = 2 * primals.u * tangents.u

    square.def_vjp(lambda primals, cotangent: 2 * primals.u * cotangent)
    u = random((2, 3))
    assert_close(jax.jit(jacobian(lambda u: square(square(u))))(u), jacobian(lambda u: u**4)(u))


@both_modes
def test_cotangents_are_summed_over_broadcast_batch_axes(jacobian):
    f = sine_with_rules(signature="(),()->()", vmap_method="expand_dims")
    args = random((2, 1)), random(3)
    assert_close(jacobian(f, (0, 1))(*args), jacobian(lambda x, y: jnp.sin(x) * y, (0, 1))(*args))


def test_python_scalars_and_reverse_mode_without_a_jvp():
    f = buffer_callback(np.exp)
    f.def_vjp(lambda primals, cotangent, result: result * cotangent)
    assert_close(jax.value_and_grad(f)(1.0), (jnp.exp(1.0),) * 2)


def test_bessel_function_to_fourth_order():
    jv = buffer_callback(scipy.special.jv, nondiff_argnames=0, arrays="numpy", compute_dtype="f8")

    @jv.def_jax_jvp
    def _(primals, tangents):
        v, x = primals
        return (jv(v - 1, x) - jv(v + 1, x)) / 2 * tangents[1]

    x, f = 3 * random(5), lambda x: jv(2.0, x)
    for order, derivative in enumerate([jax.grad, jax.jacfwd, jax.grad, jax.grad], 1):
        f = derivative(f)
        expected = scipy.special.jvp(2, np.asarray(x, "f8"), order).astype("f4")
        assert_close(jax.jit(jax.vmap(f))(x), expected)


@pytest.mark.cpu_only
def test_a_rules_output_is_not_copied():
    seen = []
    f = buffer_callback(lambda x: x.sum(), Type((), "f4"))
    f.def_vjp(lambda p, ct, out: (seen.append(address(out.x)), out.x.fill(ct))[1])
    g = buffer_callback(lambda x: -x)
    g.def_jvp(lambda p, t, out: (seen.append(address(out)), np.negative(t.x, out=out))[1])
    x = random(100_000)
    results = [run(jax.jit(jax.grad(f)), x), run(jax.jit(lambda x: jax.jvp(g, [x], [x])[1]), x)]
    assert seen == [result.unsafe_buffer_pointer() for result in results]
