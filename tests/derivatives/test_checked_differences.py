"""What the check and the search of finite differences mean for a JAX program."""

import concurrent.futures
import ctypes
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.integrate
import scipy.sparse

import jaxcb
from jaxcb import buffer_callback
from jaxcb._differences.numerics import lines

from black_box import METHODS, chain, count, recorded
from support import VMAP_METHODS, Type, assert_close, raises_in_call, random, run, xp

pytestmark = pytest.mark.usefixtures("x64")
ON_STAIRS = pytest.mark.filterwarnings("ignore:.*short steps")
BAND = abs(np.subtract.outer(range(12), range(12))) <= 1


def gradient(f):
    return jax.grad(lambda x: f(x).sum())


def rounded(function):
    return lambda x: xp().round(function(x), 6)


@ON_STAIRS
@pytest.mark.parametrize("vmap_method", VMAP_METHODS)
def test_rounded_output_in_every_mode(vmap_method):
    f, _ = recorded(rounded(lambda x: np.sin(x * x)), vmap_method=vmap_method)
    x = random((3, 4), float)

    def derivatives(f):
        return jax.jit(
            jax.vmap(lambda x: (gradient(f)(x), jax.jacfwd(f)(x), jax.jvp(f, [x], [x])[1]))
        )(x)

    for found, expected in zip(derivatives(f), derivatives(lambda x: jnp.sin(x * x)), strict=True):
        np.testing.assert_allclose(found, expected, atol=0.005)


@ON_STAIRS
def test_a_hessian_of_rounded_output():
    f, _ = recorded(lambda x: xp().round(np.exp(x[0] * x[1]), 9), Type((), float))
    x = jnp.array([0.7, 1.2])
    np.testing.assert_allclose(
        jax.hessian(f)(x), jax.hessian(lambda x: jnp.exp(x[0] * x[1]))(x), 0.01
    )


@ON_STAIRS
def test_the_search_takes_its_calls_by_colour():
    size = 3000
    pattern = scipy.sparse.diags_array([1.0, 1.0, 1.0], offsets=[-1, 0, 1], shape=(size, size))
    (f, points), x = recorded(rounded(chain), sparsity=pattern), random(size, float)
    found, calls = count(points, gradient(f), x)
    np.testing.assert_allclose(found, gradient(lambda x: chain(x, jnp))(x), 0.01)
    assert calls <= 30 * 3


@pytest.mark.sampled
@ON_STAIRS
@pytest.mark.parametrize("sparsity", [None, BAND])
@pytest.mark.parametrize("method", ["central", "forward"])
def test_a_search_over_several_batches(monkeypatch, method, sparsity):
    monkeypatch.setattr(lines, "BATCH_BYTES", 2 * 8 * 24)
    monkeypatch.setattr("jaxcb._differences.saving._MOST_BYTES", 0)
    f, x = recorded(rounded(chain), method=method, sparsity=sparsity)[0], random((2, 12), float)
    for derivative in gradient, jax.jacfwd:
        expected = jax.vmap(derivative(lambda x: chain(x, jnp)))(x)
        np.testing.assert_allclose(jax.vmap(derivative(f))(x), expected, 0.01)


@ON_STAIRS
def test_a_round_is_one_batch_for_all_the_elements():
    f, batches = recorded(rounded(np.exp), signature="()->()", vmap_method="expand_dims")
    x = random(500, float)
    found, calls = count(batches, jax.vmap(jax.grad(f)), x)
    np.testing.assert_allclose(found, np.exp(x), 0.005)
    assert calls <= 12


def test_a_jump_is_nan_only_where_it_is_asked_for():
    f, _ = recorded(lambda x: np.floor(x) + x)
    x = jnp.array([2.0, 2.5])
    with pytest.warns(match=r"out\[0\] in x\[0\] is NaN.* were .* at .*step="):
        pullback = jax.block_until_ready(jax.vjp(f, x)[1])
    np.testing.assert_allclose(pullback(jnp.ones(2))[0], [np.nan, 1])
    np.testing.assert_allclose(pullback(jnp.array([0.0, 1]))[0], [0, 1])
    np.testing.assert_allclose(jax.jvp(f, [x], [jnp.array([0.0, 1])])[1], [0, 1])


def test_stairs_warn_once_and_nothing_else_is_remembered():
    f, points = recorded(np.floor)
    with pytest.warns(match="short steps in x changed nothing.*nondiff_argnames"):
        first = count(points, jax.grad(f), 1000.5)
    assert run(jax.grad(f), 2.5) == 0
    assert count(points, jax.grad(f), 1000.5) == first


def below_one(x):
    if (x >= 1).any():
        raise ArithmeticError("too large")
    return np.log(1 - x)


@pytest.mark.parametrize("vmap_method", VMAP_METHODS)
def test_a_point_that_raises_is_a_step_too_long(vmap_method):
    f, x = recorded(below_one, vmap_method=vmap_method)[0], jnp.array([0.5, 1 - 1e-8, 0.9])
    np.testing.assert_allclose(jax.vmap(jax.grad(f))(x), -1 / (1 - x), 1e-4)


@pytest.mark.cpu_only
def test_so_it_is_on_an_executor_and_under_nan_on():
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        f, _ = recorded(below_one, executor=pool, nan_on=ArithmeticError)
        np.testing.assert_allclose(jax.grad(f)(1 - 1e-8), -1e8, 1e-4)


@pytest.mark.cpu_only
def test_so_is_the_status_of_a_c_function():
    @ctypes.CFUNCTYPE(
        ctypes.c_int, ctypes.POINTER(ctypes.c_double), ctypes.POINTER(ctypes.c_double)
    )
    def model(x, out):
        out[0] = np.log(1 - x[0]) if x[0] < 1 else 0
        return x[0] >= 1

    f = jaxcb.native_callback(
        model, dtypes="f8", arguments=lambda x, out: (x, out), returns_status=True
    )
    f.def_finite_difference()
    np.testing.assert_allclose(jax.grad(f)(1 - 1e-8), -1e8, 1e-4)


@pytest.mark.parametrize("options", [{}, {"step": 1e-5}, {"step": 1e-5, "scale": 1}])
def test_what_every_step_raises_is_the_calls_error(options):
    def only_at_one(x):
        if x != 1:
            raise LookupError("not in the table")
        return x

    with raises_in_call(LookupError, "not in the table"):
        run(jax.grad(recorded(only_at_one, **options)[0]), 1.0)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("jacobian", [jax.jacfwd, jax.jacrev])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_value_that_is_nan_has_no_slope_and_costs_no_calls(method, jacobian):
    f, points = recorded(np.sqrt, method=method)
    found, calls = count(points, jacobian(f), -1.0)
    assert np.isnan(found)
    assert calls == 1


@pytest.mark.parametrize("jacobian", [jax.jacfwd, jax.jacrev])
def test_code_that_is_not_analytic(jacobian):
    with raises_in_call(jaxcb.CallbackError, "not analytic"):
        run(jacobian(recorded(lambda x: np.abs(x) * x, method="complex")[0]), random(3, float))


@ON_STAIRS
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("entry", [(0, 1), (1, 0), (5, 5), (11, 10)])
def test_a_pattern_that_lacks_an_entry(method, entry):
    pattern = BAND.copy()
    pattern[entry] = False
    for function in [chain, rounded(chain)][: 1 if method == "complex" else 2]:
        with raises_in_call(
            jaxcb.CallbackError, rf"out\[{entry[0]}\] by .* sparsity lacks an entry"
        ):
            run(gradient(recorded(function, method=method, sparsity=pattern)[0]), random(12, float))


def test_a_kink_does_not_contradict_a_pattern():
    f, _ = recorded(
        lambda x: xp().stack([x[:3].max(), x[3]]),
        Type((2,), float),
        sparsity=[[1, 1, 1, 0], [0, 0, 0, 1]],
    )
    np.testing.assert_allclose(gradient(f)(jnp.ones(4)), [0.5, 0.5, 0.5, 1])


def test_zeros_that_a_diagonal_matrix_stores():
    f, _ = recorded(lambda x: x * x + x, sparsity=scipy.sparse.diags_array([0.0, 1, 1]))
    assert_close(gradient(f)(x := random(3, float)), 2 * x + 1, 1e-8)


@pytest.mark.parametrize("late", [False, True])
def test_too_many_columns_are_refused_before_any_call(late):
    (f, points), x = recorded(np.sin), Type((100_001,), float)

    def transposed(x):
        return jax.linear_transpose(jax.linearize(f, x)[1], x)(x)

    with pytest.raises(ValueError, match=r"100,001 columns.* sparsity, or an exact rule"):
        jax.jit(transposed if late else gradient(f)).lower(x)
    assert not points
    f.def_finite_difference(sparsity=scipy.sparse.eye_array(100_001))
    assert_close(gradient(f)(jnp.zeros(100_001)), jnp.ones(100_001), 1e-8)


@pytest.mark.sampled
@pytest.mark.cpu_only
@pytest.mark.parametrize("how", ["sequential", "parallel", "executor"])
@pytest.mark.parametrize("derivative", [jax.grad, jax.jacfwd, jax.hessian])
def test_the_index_is_the_members_own(how, derivative):
    def model(x):
        where = jaxcb.context()
        assert where.batch_shape == (2, 3)
        return (x * x).sum() * (1 + np.ravel_multi_index(where.index, (2, 3))) / 2

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        options = {"executor": pool} if how == "executor" else {"vmap_method": how}
        f, _ = recorded(model, Type((), float), **options)
        found = run(jax.vmap(jax.vmap(derivative(f))), jnp.ones((2, 3, 2)))
    np.testing.assert_allclose(found.reshape(6, -1)[:, 0], np.arange(1, 7), 1e-5)


@pytest.mark.cpu_only
def test_bounds_for_each_value_of_a_ufunc_on_a_mesh_beside_an_empty_argument():
    upper, seen = np.arange(1.0, 9), []

    @buffer_callback(signature="(),(n)->()", vmap_method="expand_dims")
    def f(x, nothing):
        seen.extend(x.ravel() % 1)
        return x * x + nothing.sum(-1)

    f.def_finite_difference(bounds={"x": (None, upper)})
    with jax.set_mesh(jax.make_mesh((4,), ("i",))):
        both = jax.jit(jax.grad(lambda x, nothing: f(x, nothing).sum(), (0, 1)))
        found, empty = both(jax.device_put(upper, jax.P("i")), np.zeros(0))
    np.testing.assert_allclose(found, 2 * upper, 1e-8)
    assert empty.shape == (0,)
    assert all(part == 0 or part > 0.9 for part in seen)


@pytest.mark.sampled
@pytest.mark.parametrize("shape", [(0, 3), (3, 0)])
@pytest.mark.parametrize("derivative", [gradient, jax.jacfwd, jax.hessian])
def test_empty_batches_and_arguments(shape, derivative):
    expected = jax.vmap(derivative(jnp.sin))(jnp.zeros(shape))
    assert jax.vmap(derivative(recorded(np.sin)[0]))(jnp.zeros(shape)).shape == expected.shape


def test_a_gradient_has_as_many_custom_calls_whatever_the_leaves():
    f = buffer_callback(lambda tree: [x**3 for x in tree], "tree")
    f.def_finite_difference()
    program = jax.jit(jax.grad(lambda tree: sum(map(jnp.sum, f(tree)))))
    few, many = (program.lower([np.ones(2)] * leaves).as_text() for leaves in (2, 20))
    assert few.count("custom_call") == many.count("custom_call")
    assert len(many) < 10 * len(few)


@pytest.mark.parametrize("arguments", [[np.array([0.5, 1, 1.5])], [0.5, 1.0, 1.5]])
def test_check_takes_few_calls(arguments):
    calls = []
    f = buffer_callback(lambda *xs: (calls.append(1), np.sin(sum(xs)).sum())[1], Type((), float))
    f.def_finite_difference()
    assert all(line.startswith("ok: ") for line in jaxcb.check(f, *arguments).lines)
    assert len(calls) <= 60


@pytest.mark.sampled
@ON_STAIRS
@pytest.mark.parametrize("method", ["central", "forward"])
@pytest.mark.parametrize("size", [1, 3, 20])
@pytest.mark.parametrize("function", [np.exp, rounded(np.exp), lambda x: np.sin(x * 1e7)])
def test_the_options_that_check_prints_save_the_search(function, size, method):
    (f, points), x = recorded(function, method=method), random(size, float)
    expected = run(gradient(f), x)
    advice = re.search(r"relative error of about .*: (.*step=.*)", str(jaxcb.check(f, x)))
    options = {"method": method} | eval(f"dict({advice[1]})")
    f.def_finite_difference(**options)
    found, calls = count(points, gradient(f), x)
    assert_close(found, expected, 0.005)
    assert calls == 1 + size * (2 if options["method"] == "central" else 1)


@pytest.mark.cpu_only
@pytest.mark.parametrize(("rtol", "is_doubted"), [(1e-3, True), (1e-9, False)])
def test_check_doubts_the_slope_of_a_solvers_own_steps(rtol, is_doubted):
    def prey(p):
        def rates(_, y):
            return [y[0] * (p[0] - p[1] * y[1]), y[1] * (p[3] * y[0] - p[2])]

        return scipy.integrate.solve_ivp(rates, (0, 10), [1, 1], rtol=rtol, atol=rtol / 1e3).y[
            0, -1
        ]

    report = jaxcb.check(recorded(prey, Type((), float))[0], np.array([1.5, 1, 3, 1]))
    assert ("tolerance" in str(report)) == is_doubted
