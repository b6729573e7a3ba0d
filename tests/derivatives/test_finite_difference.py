import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcb import buffer_callback

from support import Type, assert_close, eager_and_jit, random, run


def black_box(function, result=None, **options):
    f = buffer_callback(function, result, compute_dtype=np.float64, **options)
    f.def_finite_difference()
    return f


@eager_and_jit
@pytest.mark.parametrize("jacobian", [jax.jacfwd, jax.jacrev])
@pytest.mark.parametrize(
    ("function", "derivative", "points"),
    [
        (np.exp, np.exp, [0, 1e-12, 1e-4, 1, -20]),
        (np.log, np.reciprocal, [1e-4, 0.5, 1e6, 1e20]),
        (lambda x: 1e4 + np.sin(x), np.cos, [0, 1, 3]),
    ],
)
def test_a_float64_black_box_in_a_float32_program(mode, jacobian, function, derivative, points):
    x = np.float32(points)
    found = mode(jax.vmap(jacobian(black_box(lambda x: function(x)))))(x)
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, derivative(x.astype("f8")), rtol=1e-6)


def test_float32_gets_a_step_for_its_precision():
    f = buffer_callback(lambda x: np.exp(x))
    f.def_finite_difference()
    assert_close(jax.jacrev(f)(random(3)), jnp.diag(jnp.exp(random(3))), rtol=1e-4)


def test_a_step_for_a_noisy_function():
    f = buffer_callback(lambda x: np.round(x * x, 4), compute_dtype="f8")
    f.def_finite_difference(step=0.1)
    assert_close(jax.grad(f)(1.2345), jnp.float32(2.469), rtol=1e-3)


@pytest.mark.parametrize("mode", ["jvp", "vjp"])
def test_complex_and_several_arguments(mode):
    def function(z, x):
        return z.conj() * z * z * x

    def derivative(f):
        args = random(2, "c8"), random(2)
        return jax.jvp(f, args, args) if mode == "jvp" else jax.vjp(f, *args)[1](args[0])

    assert_close(derivative(black_box(function)), derivative(function))


@eager_and_jit
def test_the_number_of_calls(mode):
    calls = []
    f = black_box(lambda x, y: (calls.append(1), (x * x).sum() * y.sum())[1], Type((), "f4"))
    x, y = random(5), random(100)
    run(mode(lambda x, y: jax.jvp(f, (x, y), (x, y))), x, y)
    assert len(calls) == 1 + 2
    calls.clear()
    run(mode(jax.value_and_grad(f)), x, y)
    assert len(calls) == 1 + 2 * x.size


def test_zero_tangents_inplace_and_signature():
    @buffer_callback(
        inplace="u", signature="(n),()->(n)", compute_dtype="f8", vmap_method="expand_dims"
    )
    def f(u, a):
        u *= u * a[..., None]

    f.def_finite_difference()
    u, a = random(3), random(2)
    for jacobian in (jax.jacfwd, jax.jacrev):
        expected = jacobian(lambda u, a: u * u * a[:, None], (0, 1))(u, a)
        assert_close(jacobian(f, (0, 1))(u, a), expected)
    assert not jax.jvp(f, (u, a), (0 * u, 0 * a))[1].any()
