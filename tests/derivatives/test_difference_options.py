"""`method`, `bounds` and `sparsity`, alone and together."""

import ctypes
import pickle
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from scipy.optimize._numdiff import approx_derivative

import jaxcb
from jaxcb import buffer_callback
from jaxcb._differences import options
from jaxcb._differences.numerics import sparsity

from black_box import METHODS, chain, count, recorded
from support import VMAP_METHODS, Type, assert_close, raises_in_call, random, run, xp

pytestmark = pytest.mark.usefixtures("x64")

SCIPY_METHODS = {"central": "3-point", "forward": "2-point", "complex": "cs"}


def is_inside(points, lower, upper):
    return bool(np.all((lower <= np.real(points)) & (np.real(points) <= upper)))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("vmap_method", VMAP_METHODS)
@pytest.mark.parametrize("has_bounds", [False, True])
@pytest.mark.parametrize("is_sparse", [False, True])
def test_every_combination_of_options(method, vmap_method, has_bounds, is_sparse):
    seed = zlib.crc32(repr((method, vmap_method, has_bounds, is_sparse)).encode())
    generator = np.random.default_rng(seed)
    rows, size = 4, 5
    weights = generator.normal(size=(rows, size)) * (generator.random((rows, size)) < 0.5)
    lower, upper = -generator.choice([0, 1, np.inf], size), generator.choice([1, np.inf], size)

    def model(x, np=np):
        return np.sin((x[..., None, :] * np.asarray(weights)).sum(-1) + 1)

    f, points = recorded(
        lambda x: model(x, xp()),
        Type((rows,), float),
        signature="(n)->(m)",
        vmap_method=vmap_method,
        method=method,
        bounds=(lower, upper) if has_bounds else None,
        sparsity=weights != 0 if is_sparse else None,
    )
    x = np.clip(generator.choice([-2, -1e-9, 0, 1e-14, 0.3, 1 - 1e-9, 2], (8, size)), lower, upper)
    v = generator.normal(size=x.shape)

    def derivatives(x, v):
        return jax.jacfwd(f)(x), jax.jacrev(f)(x), jax.jvp(f, [x], [v])[1]

    found = jax.jit(jax.vmap(derivatives))(x, v)
    exact = np.cos(x @ weights.T + 1)[..., None] * weights
    tolerance = {"central": 3e-7, "forward": 2e-6, "complex": 1e-13}[method]
    for own, expected in zip(found, (exact, exact, (exact * v[:, None]).sum(-1)), strict=True):
        np.testing.assert_allclose(own, expected, atol=tolerance)
    for own, point in zip(np.asarray(found[0]), x, strict=True):
        other = approx_derivative(model, point, SCIPY_METHODS[method], bounds=(lower, upper))
        np.testing.assert_allclose(own, other.reshape(own.shape), atol=2 * tolerance)
    assert not has_bounds or all(is_inside(point, lower, upper) for point in points)


def test_a_one_sided_formula_keeps_the_order_and_the_calls():
    f, points = recorded(lambda x: np.exp(x).sum(), Type((), float), bounds=(0, 1))
    x = jnp.array([0, 0.5, 1])
    (_, found), calls = count(points, jax.value_and_grad(f), x)
    assert_close(found, jnp.exp(x), 1e-9)
    assert calls == 9
    assert is_inside(points, 0, 1)


@pytest.mark.parametrize("method", METHODS)
def test_equal_narrow_and_violated_bounds(method):
    lower, upper = np.array([1, 1, 0]), np.array([1, 1 + 1e-7, 1])
    f, points = recorded(np.exp, method=method, bounds=(lower, upper))
    x, expected = jnp.array([1.0, 1, 2]), jnp.array([0, np.e, np.e**2])
    found = jax.jit(lambda: (jax.jvp(f, [x], [jnp.ones(3)])[1], jax.vjp(f, x)[1](jnp.ones(3))[0]))()
    assert_close(found, (expected, expected), 1e-6)
    assert is_inside(points, lower, [1, 1 + 1e-7, 2])


def test_a_bound_that_float32_cannot_hold_is_not_rounded_outwards():
    f, points = recorded(np.square, bounds=(0.7, 0.7001))
    run(jax.vmap(jax.grad(f)), np.float32([0.70001, 0.70009]))
    assert is_inside(np.float64(points), 0.7, 0.7001)


def test_a_tangent_that_is_not_finite_leads_to_no_call():
    f, points = recorded(np.sqrt, bounds=(0, None))
    found, calls = count(points, lambda: jax.jvp(f, [jnp.ones(2)], [jnp.array([1, np.inf])])[1])
    assert np.isnan(found).all()
    assert calls == 1


@pytest.mark.parametrize("jacobian", [jax.jacfwd, jax.jacrev])
def test_a_slope_that_is_not_finite_spoils_no_other(jacobian):
    f, _ = recorded(lambda x: xp().where(x < 0, np.nan, x * x), scale=1)
    with pytest.warns(match=r"out\[0\] in x\[0\] is NaN"):
        found = run(jacobian(f), jnp.array([0.0, 2]))
    np.testing.assert_allclose(found, [[np.nan, 0], [0, 4]], 1e-9)


@pytest.mark.parametrize("jacobian", [jax.jacfwd, jax.jacrev])
def test_options_by_name_with_pytrees_and_complex_values(jacobian):
    def model(p, z, gain):
        return {"b": gain * p["v"] ** 2 * p["u"], "a": (z * z.conj() * z).real}

    calls, eye, none = [], np.eye(3), np.zeros((3, 3))
    f = buffer_callback(
        lambda p, z, gain: (calls.append(1), model(p, z, gain))[1],
        dict.fromkeys("ab", Type((3,), float)),
    )
    patterns = {"p": np.block([[none, none], [eye, eye]]), "z": np.vstack([eye, none])}
    f.def_finite_difference(sparsity=patterns, bounds={"gain": (None, 2)}, scale=1)

    def derivatives(f):
        def of_parts(p, re, im, gain):
            return f(p, re + 1j * im, gain)

        p = {"u": random(3, float), "v": random(3, float, 1)}
        return jax.jit(jacobian(of_parts, (0, 1, 2, 3)))(p, p["v"], p["u"], 2.0)

    found, taken = count(calls, derivatives, f)
    assert_close(found, derivatives(model), 1e-8)
    assert taken == 3 + 2 * (2 + 1)


@pytest.mark.parametrize("kind", ["csr", "csc", "coo", "dia", "lil", "dok", "bsr", "dense", "list"])
def test_formats_of_a_pattern(kind):
    dense = np.eye(4, 6) + np.eye(4, 6, 1)
    if kind in ("dense", "list"):
        matrix = dense if kind == "dense" else dense.tolist()
    else:
        matrix = scipy.sparse.bsr_matrix(dense, blocksize=(2, 2) if kind == "bsr" else (1, 1))
        matrix = matrix.asformat(kind)
    (pattern,) = options.by_argument(
        "f", "sparsity", matrix, None, options.checked_pattern
    ).values()
    np.testing.assert_array_equal([pattern.rows, pattern.columns], dense.nonzero())


def test_a_stored_zero_is_an_entry():
    assert options.checked_pattern("f", scipy.sparse.csr_array(([0.0], ([1], [2])))).size == 1


@pytest.mark.parametrize("seed", range(5))
def test_columns_of_one_colour_share_no_row(seed):
    dense = np.random.default_rng(seed).random((30, 40)) < 0.08
    pattern = options.checked_pattern("f", dense)
    colours = sparsity.colour_columns(dense.shape, pattern.rows, pattern.columns)
    assert max(dense[:, colours == colour].sum(1).max() for colour in set(colours)) == 1
    np.testing.assert_array_equal(colours < 0, ~dense.any(0))
    shared = pattern.sharing_a_row(pattern)
    np.testing.assert_array_equal([shared.rows, shared.columns], (dense.T @ dense).nonzero())


def test_complex_steps_through_buffers_leave_other_arguments_real():
    @buffer_callback(inplace="u", compute_dtype="f8")
    def advance(u, rate, times):
        u *= np.exp(rate * np.floor(times))

    advance.def_finite_difference(method="complex")
    u, times = random(3), jnp.float32([0.5, 1.5, 2.5])
    found = jax.grad(lambda rate: advance(u, rate, times).sum())(np.float32(0))
    assert_close(found, u[1] + 2 * u[2], 1e-6)


@pytest.mark.parametrize("function", [np.abs, lambda x: float(x.real)])
def test_complex_steps_through_a_function_that_drops_the_imaginary_part(function):
    f, _ = recorded(function, method="complex")
    with raises_in_call(jaxcb.CallbackError, "imaginary part"):
        run(jax.grad(f), 1.0)


@pytest.mark.cpu_only
def test_a_failed_complex_step_is_nan():
    f, _ = recorded(
        lambda x: x / int(x.real > 0) if x.real > 0 else 1 / 0,
        method="complex",
        nan_on=ZeroDivisionError,
    )
    with pytest.warns(match="NaN"):
        np.testing.assert_array_equal(jax.vmap(jax.grad(f))(jnp.array([1.0, -1])), [1, np.nan])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"method": "backward"}, "method.*backward.*central"),
        ({"bounds": (1, 0)}, "lower bound above the upper"),
        ({"bounds": ([0, 2], [1, 1])}, "lower bound above the upper"),
        ({"bounds": (0, 1, 2)}, "not a pair"),
        ({"bounds": 0}, "not a pair"),
        ({"bounds": [(0, 1), (0, 1)]}, "a pair for each value"),
        ({"bounds": ((0, 1), (0, 2))}, "or a pair for each of two values"),
        ({"bounds": [[0, 1], [0, None]]}, "or a pair for each of two values"),
        ({"bounds": (np.nan, None)}, "not all real numbers"),
        ({"bounds": (1j, None)}, "not all real numbers"),
        ({"bounds": (np.zeros(2), np.ones(3))}, r"shapes \(2,\) and \(3,\)"),
        ({"bounds": {"y": (0, 1)}}, "bounds names 'y'"),
        ({"sparsity": {"y": np.eye(2)}}, "sparsity names 'y'"),
        ({"sparsity": np.ones(3)}, "not a matrix"),
        ({"sparsity": "banded"}, "not a matrix"),
        ({"sparsity": [[1], [1, 1]]}, "not a matrix"),
    ],
)
def test_what_is_wrong_in_a_declaration(given, message):
    with pytest.raises(ValueError, match=f"model.def_finite_difference: .*{message}"):
        recorded(chain, **given)


@pytest.mark.parametrize("derivative", [jax.vjp, lambda f, x: jax.jvp(f, [x], [x])])
@pytest.mark.parametrize(
    ("given", "dtype", "message"),
    [
        ({"sparsity": np.eye(2)}, float, r"sparsity has shape \(2, 2\).* in x has \(3, 3\)"),
        ({"bounds": (np.zeros(2), None)}, float, r"bounds has shape \(2,\), which does not fit x"),
        ({"method": "complex"}, complex, "is for real arguments and results, and x is complex128"),
        ({"bounds": (0, 1)}, complex, "x is complex, and so has no bounds"),
    ],
)
def test_what_does_not_fit_a_call_is_refused_before_it_runs(derivative, given, dtype, message):
    f, points = recorded(chain, **given)
    with pytest.raises((ValueError, TypeError), match=message):
        derivative(f, random(3, dtype))
    assert not points


def test_the_options_survive_pickling():
    f = buffer_callback(np.sqrt, signature="(n)->(n)")
    diagonal = scipy.sparse.csr_array(np.eye(3))
    f.def_finite_difference(method="complex", bounds=([1, 0, 0], [1, 9, 9]), sparsity=diagonal)
    diagonal.indices[:] = 0  # Too late to count.
    found = jax.jacrev(pickle.loads(pickle.dumps(f)))(jnp.array([1.0, 4, 4]))
    np.testing.assert_allclose(found, np.diag([0, 0.25, 0.25]), 1e-15)


@pytest.mark.cpu_only
def test_an_explicit_mesh_with_a_shared_argument_under_strict_promotion():
    f = buffer_callback(
        lambda x, w: np.sin(x) * w, signature="(n),(n)->(n)", vmap_method="expand_dims"
    )
    f.def_finite_difference(method="forward", bounds={"w": (0, 1)}, sparsity={"x": np.eye(3)})
    x = random((4, 3), float)
    with jax.set_mesh(jax.make_mesh((4,), ("i",))), jax.numpy_dtype_promotion("strict"):
        gradient = jax.jit(jax.grad(lambda x, w: f(x, w).sum(), (0, 1)))
        found = gradient(jax.device_put(np.asarray(x), jax.P("i")), np.ones(3))
    assert_close(found, (np.cos(x), np.sin(x).sum(0)), 1e-6)


@pytest.mark.cpu_only
def test_complex_steps_are_refused_for_a_c_function():
    nothing = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(lambda x, out: None)
    with pytest.raises(TypeError, match="a C function has fixed types"):
        jaxcb.native_callback(nothing, dtypes="f8").def_finite_difference(method="complex")
