import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcb import buffer_callback, check

from support import Type, assert_close, eager_and_jit, random, run


def black_box(function, result=None, **options):
    f = buffer_callback(function, result, compute_dtype=np.float64, **options)
    f.def_finite_difference()
    return f


@pytest.mark.sampled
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
    assert len(calls) == 1 + 2 + 2
    calls.clear()
    run(mode(jax.value_and_grad(f)), x, y)
    assert len(calls) == 1 + 2 * x.size + 2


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


def differenced(function, **options):
    f = buffer_callback(lambda x: function(x))
    f.def_finite_difference(**options)
    return f


SLOPES = {
    "1/x": (lambda x: 1 / x, lambda x: -1 / x**2),
    "log": (np.log, np.reciprocal),
    "exp": (np.exp, np.exp),
    "exp - 1": (lambda x: np.exp(x) - 1, np.exp),
    "square": (np.square, lambda x: 2 * x),
}


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("name", SLOPES)
@pytest.mark.parametrize(("dtype", "rtol", "least"), [("f8", 3e-5, -30), ("f4", 2e-2, -15)])
def test_values_of_every_size_in_both_modes(name, dtype, rtol, least):
    function, derivative = SLOPES[name]
    x = np.logspace(least, 1, 97).astype(dtype)
    f, expected = differenced(function), derivative(x.astype("f8"))
    rtol *= 2 if name == "exp - 1" else 1  # The function itself cancels its digits.
    for jacobian in (jax.jacfwd, jax.jacrev):
        np.testing.assert_allclose(jax.jit(jax.vmap(jacobian(f)))(x), expected, rtol)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(("dtype", "size"), [("f8", 1e-30), ("f8", 1e-10), ("f4", 1e-10)])
def test_a_function_that_is_straight_far_from_a_tiny_value(dtype, size):
    f = differenced(lambda x: np.hypot(x, size))
    np.testing.assert_allclose(jax.grad(f)(np.array(-size, dtype)), -(0.5**0.5), 1e-2)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(("dtype", "rtol"), [("f8", 1e-4), ("f4", 3e-2)])
@pytest.mark.parametrize("name", ["1/x", "log", "square"])
def test_a_jvp_along_values_of_mixed_size(dtype, rtol, name):
    function, derivative = SLOPES[name]
    f = differenced(function)
    jvp = jax.jit(lambda x, v: jax.jvp(f, [x], [v])[1])
    for seed in range(10):
        generator = np.random.default_rng(seed)
        x = (10.0 ** generator.integers(-12, 8, 6) * generator.uniform(1, 2, 6)).astype(dtype)
        v = (generator.choice([-1, 1], 6) * 10.0 ** (6 * generator.integers(-1, 2, 6))).astype(
            dtype
        )
        found, expected = jvp(x, v), derivative(x.astype("f8")) * v
        # A logarithm's own size makes its rounding coarser.
        np.testing.assert_allclose(found, expected, rtol * (10 if name == "log" else 1))


def test_one_value_that_is_not_finite_spoils_no_other():
    x, v = jnp.array([np.nan, 2.0]), jnp.full(2, 2.0)
    np.testing.assert_allclose(jax.jvp(differenced(np.square), [x], [v])[1], [np.nan, 8], 1e-3)


def test_a_random_direction_takes_two_calls_and_its_check():
    calls = []
    f = differenced(lambda x: (calls.append(1), np.sin(x))[1])
    run(jax.jvp, f, [random(1000)], [np.random.default_rng(0).normal(size=1000).astype("f4")])
    assert len(calls) == 1 + 2 + 2


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(("dtype", "rtol"), [("f8", 1e-4), ("f4", 1e-2)])
@pytest.mark.parametrize("scale", [1, np.ones(2), {"x": [1, 1]}])
def test_scale(dtype, rtol, scale):
    f, x = differenced(np.sin, scale=scale), np.array([1e6, 0.5], dtype)
    v = np.array([0.3, -0.7], dtype)
    np.testing.assert_allclose(jax.jvp(f, [x], [v])[1], np.cos(x) * v, rtol)
    np.testing.assert_allclose(jax.vjp(f, x)[1](v)[0], np.cos(x) * v, rtol)


def test_a_wrong_scale():
    for scale in (0, -1.0, "large", {"x": np.nan}):
        with pytest.raises(ValueError, match="Give a positive number"):
            differenced(np.sin, scale=scale)
    with pytest.raises(ValueError, match="scale names 'y'"):
        differenced(np.sin, scale={"y": 1})
    with pytest.raises(ValueError, match=r"scale has shape \(3,\), which does not fit x"):
        jax.jacfwd(differenced(np.sin, scale=np.ones(3)))(random(2))


@pytest.mark.usefixtures("x64")
def test_check_names_scale_when_the_step_is_unfit():
    with pytest.raises(AssertionError, match=r"def_finite_difference in x .* Give scale="):
        check(differenced(np.sin, step=1e-5), 1e6)
    assert "ok: def_finite_difference" in str(check(differenced(np.sin, step=1e-5, scale=1), 1e6))


def test_in_an_x64_block_inside_jit():
    product = buffer_callback(lambda a, b: a * b)
    product.def_finite_difference()

    def slope(x):
        with jax.enable_x64(True):
            return (2 * jax.grad(product)(w := x.astype("f8"), w + 1e-9)).astype("f4")

    np.testing.assert_allclose(jax.jit(slope)(1.0), 2, rtol=1e-5)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    ("function", "derivative"),
    [
        (lambda x, size: 1 / (x + size), lambda x, size: -1 / (x + size) ** 2),
        (lambda x, size: np.hypot(x, size) + x, lambda x, size: x / np.hypot(x, size) + 1),
        (
            lambda x, size: size * np.logaddexp(0, x / size),
            lambda x, size: 1 / (1 + np.exp(-x / size)),
        ),
    ],
)
def test_a_function_whose_scale_lies_between_a_tiny_value_and_1(function, derivative):
    f = buffer_callback(function)
    f.def_finite_difference()
    x, scale = 10 ** np.sort(np.random.default_rng(0).uniform(-24, -3, (2, 600)), 0)
    np.testing.assert_allclose(jax.vmap(jax.grad(f))(x, scale), derivative(x, scale), 1e-4)


def test_the_step_suits_a_result_that_is_narrower_than_the_argument(x64):
    f = buffer_callback(lambda x: (np.exp(x), np.exp(x).astype("f4")), ("x", Type((), "f4")))
    f.def_finite_difference(scale=1)
    np.testing.assert_allclose(jax.grad(lambda x: f(x)[0])(0.3), np.exp(0.3), 1e-9)
    np.testing.assert_allclose(jax.grad(lambda x: f(x)[1])(0.3), np.exp(0.3), 1e-4)
