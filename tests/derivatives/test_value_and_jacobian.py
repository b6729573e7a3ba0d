import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcb
from jaxcb import buffer_callback

from support import VMAP_METHODS, Type, assert_close, eager_and_jit, raises_in_call, random, run, xp


def energy_of(calls, **options):
    f = buffer_callback(
        lambda x: (calls.append("plain"), np.sin(x).sum(-1))[1], signature="(n)->()", **options
    )
    f.def_value_and_jacobian(lambda x: (calls.append("both"), (np.sin(x).sum(-1), np.cos(x)))[1])
    return f


def twin(x):
    return jnp.sin(x).sum(-1)


@eager_and_jit
@pytest.mark.parametrize("transform", [jax.value_and_grad, jax.jacfwd, jax.jacrev])
def test_one_call(transform, mode):
    calls, x = [], random((12,))
    assert_close(mode(transform(energy_of(calls)))(x), transform(twin)(x))
    assert calls == ["both"]


@pytest.mark.parametrize("method", VMAP_METHODS)
@pytest.mark.parametrize("transform", [jax.jacfwd, jax.jacrev])
def test_one_call_for_each_element(transform, method):
    calls, x = [], random((5, 3))
    f = energy_of(calls, vmap_method=method)
    assert_close(jax.jit(transform(f))(x), transform(twin)(x))
    assert calls == ["both"] * (5 if method in ("sequential", "parallel") else 1)


def test_the_function_runs_where_no_derivative_is_used():
    calls = []
    f = energy_of(calls)
    run(jax.jit(lambda x: jax.jvp(f, [x], [x])[0]), random((3,)))
    assert calls == ["plain"]


@pytest.mark.parametrize("transform", [jax.jacfwd, jax.jacrev])
def test_pytrees_and_several_arguments(transform):
    def model(p, count, x):
        return {"y": p["a"] * x + p["b"], "s": (x * x).sum()}

    f = buffer_callback(model, {"y": "x", "s": Type((), np.float32)})

    @f.def_value_and_jacobian(wrt=("x", "p"))
    def _(p, count, x):
        eye, one, zero = xp().eye(3, dtype=x.dtype), xp().ones_like(x), 0.0
        rows = {"y": (p["a"] * eye, {"a": x, "b": one}), "s": (2 * x, {"a": zero, "b": zero})}
        return model(p, count, x), rows

    args = {"a": random(), "b": random(seed=1)}, 2, random((3,))
    assert_close(transform(f, (0, 2))(*args), transform(model, (0, 2))(*args))


def test_a_complex_jacobian_is_holomorphic():
    f = buffer_callback(lambda z: z * z)
    f.def_value_and_jacobian(lambda z: (z * z, xp().diag(2 * z)))
    z = random((2,), np.complex64)
    found, expected = (jax.grad(lambda z, g=g: abs(g(z)).sum())(z) for g in (f, jnp.square))
    assert_close(found, expected)


def test_an_inplace_function():
    f = buffer_callback(lambda u: np.multiply(u, u, out=u), inplace="u")
    f.def_value_and_jacobian(lambda u: (u * u, xp().diag(2 * u)))
    u = random((3,))
    assert_close(jax.jvp(f, [u], [u]), (u * u, 2 * u * u))


def test_rank():
    f = buffer_callback(lambda x: x)
    f.def_value_and_jacobian(lambda x: (x, 2.0))
    f.def_vjp(lambda primals, cotangent: 3 * cotangent)
    assert jax.grad(f)(1.0) == 2
    f.def_jax_jvp(lambda primals, tangents: 4 * tangents.x)
    assert jax.grad(f)(1.0) == 4


def test_a_jacobian_of_the_wrong_shape():
    f = buffer_callback(np.sin, "x", signature="(n)->(n)")
    f.def_value_and_jacobian(lambda x: (np.sin(x), np.cos(x)))
    with raises_in_call(jaxcb.CallbackError, r"float32\[3\] for the Jacobian .* float32\[3, 3\]"):
        run(jax.jacfwd(f), random((3,)))


def test_check():
    f, x = energy_of([]), random((3,))
    assert "ok: def_value_and_jacobian in x agrees" in repr(jaxcb.check(f, x))
    f.def_value_and_jacobian(lambda x: (np.sin(x).sum(-1), -np.cos(x)))
    with pytest.raises(AssertionError, match=r"def_value_and_jacobian in x .* wrong sign"):
        jaxcb.check(f, x)
    f.def_value_and_jacobian(lambda x: (np.sin(x).sum(-1) + 1, np.cos(x)))
    with pytest.raises(AssertionError, match="gives another result than the function"):
        jaxcb.check(f, x)
