"""Code that keeps its inputs, overwrites them, or demands that it could."""

import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.integrate
import scipy.sparse
import scipy.sparse.linalg

import jaxcb
from jaxcb import CallbackError, buffer_callback

from support import (
    VMAP_METHODS,
    Type,
    assert_close,
    eager_and_jit,
    raises_in_call,
    random,
    run,
    to_host,
)


@eager_and_jit
@pytest.mark.parametrize("method", VMAP_METHODS)
@pytest.mark.parametrize("copy_inputs", [True, "x", 0, ("x",)])
def test_a_copy_may_be_kept_and_overwritten(mode, method, copy_inputs):
    kept = []

    @buffer_callback(copy_inputs=copy_inputs, vmap_method=method, order="F")
    def f(x, y, out):
        assert x[(0,) * (x.ndim - 2)].flags.f_contiguous
        x *= 2
        kept.append(x)
        out[...] = x + y

    x = random((2, 2, 3))
    assert_close(run(mode(jax.vmap(f)), x, x), 3 * random((2, 2, 3)))
    assert_close(x, random((2, 2, 3)))
    assert_close(sum(to_host(k).sum() for k in kept), 2 * x.sum())


def test_only_the_named_arguments_are_copies():
    kept = []
    f = buffer_callback(lambda x, y: (kept.append(y), x + y)[1], copy_inputs="x")
    with raises_in_call(CallbackError, "kept a reference to y"):
        run(f, 1.0, 2.0)


def test_an_inplace_argument_is_copied_in_and_back():
    kept = []

    @buffer_callback(copy_inputs=True, inplace="state", result_shape_dtypes="x")
    def step(state, x, out):
        state["u"] += x
        state["t"] = state["t"] + 1
        kept.append(state["u"])
        out[...] = -x

    x = random(3)
    found = step({"u": x, "t": 0.0}, x)
    assert_close(found, (-x, {"u": 2 * x, "t": jnp.float32(1)}))
    assert_close(to_host(kept[0]), 2 * x)


def test_a_kept_out_has_its_own_remedy():
    kept = []
    f = buffer_callback(lambda x, out: kept.append(np.negative(x, out=out)), copy_inputs=True)
    with raises_in_call(CallbackError, "Remove the parameter `out`"):
        run(f, random(3))


@pytest.mark.parametrize("copy_inputs", [True, "x"])
def test_rules_inherit_it(copy_inputs):
    kept = []
    f = buffer_callback(lambda x: x * x, copy_inputs=copy_inputs)
    f.def_jvp(lambda p, t: (kept.extend([p.x, t.x]), 2 * p.x * t.x)[1])
    f.def_vjp(lambda p, ct: (kept.extend([p.x, ct] if copy_inputs is True else p), 2 * p.x * ct)[1])
    assert jax.jacfwd(f)(3.0) == jax.grad(f)(3.0) == 6


@pytest.mark.cpu_only
def test_raw_buffers():
    kept = []
    f = buffer_callback(
        lambda x: kept.append(x) or 0, Type((), "i4"), arrays="dlpack", copy_inputs=True
    )
    run(f, random(3))
    assert kept[0].writeable
    assert_close(np.from_dlpack(kept[0]), random(3))


def test_a_static_argument_is_refused():
    with pytest.raises(ValueError, match="copy_inputs names 'n', which is static"):
        buffer_callback(lambda x, n: x, static_argnames="n", copy_inputs="n")


def needs_the_option(function, *args, **options):
    """Returns the result with `copy_inputs`, once the error without it has named that."""
    with pytest.raises(jax.errors.JaxRuntimeError, match="copy_inputs"):
        run(buffer_callback(function, arrays="numpy", **options), *args)
    return buffer_callback(function, arrays="numpy", copy_inputs=True, **options)(*args)


@pytest.mark.cpu_only
def test_scipys_ode():
    def decay(rate):
        solver = scipy.integrate.ode(lambda t, y: -rate * y).set_integrator("dopri5")
        return solver.set_initial_value([1.0], 0).integrate(1)[0]

    np.testing.assert_allclose(buffer_callback(decay, copy_inputs=True)(1.0), np.exp(-1), 1e-5)


@pytest.mark.cpu_only
def test_a_finufft_plan_keeps_its_points():
    finufft = pytest.importorskip("finufft")
    plan = finufft.Plan(1, (8,), dtype="complex64", eps=1e-5, nthreads=1)

    def transform(points, weights):
        plan.setpts(points)
        return plan.execute(weights)

    points, weights = random(20), random(20, "c8", seed=1)
    expected = jnp.exp(1j * jnp.arange(-4, 4)[:, None] * points) @ weights
    found = needs_the_option(transform, points, weights, result_shape_dtypes=Type((8,), "c8"))
    assert_close(found, expected, 1e-4)
    assert_close(plan.execute(np.array(weights)), expected, 1e-4)


@pytest.mark.cpu_only
def test_a_numba_kernel_with_a_typed_signature():
    numba = pytest.importorskip("numba")
    total = numba.njit("f4(f4[:])")(lambda x: x.sum())
    found = needs_the_option(total, random(5), result_shape_dtypes=Type((), "f4"))
    assert_close(found, random(5).sum())


@pytest.mark.cpu_only
def test_spsolve_sorts_its_matrix():
    def solve(data, indices, b):
        matrix = scipy.sparse.csr_array((data, indices, np.int32([0, 2, 4])))
        return scipy.sparse.linalg.spsolve(matrix, b)

    data, indices = jnp.array([1.0, 2, 3, 1]), jnp.array([1, 0, 1, 0])
    found = needs_the_option(solve, data, indices, jnp.array([4.0, 7]), result_shape_dtypes="b")
    assert_close(found, jnp.array([1.0, 2]))
    assert indices.tolist() == [1, 0, 1, 0]


def test_pure_callback_copies_small_inputs(caplog):
    def double(x):
        logging.warning("x is %s", x)
        return 2 * x

    assert [jaxcb.pure_callback(double, Type((), "f4"), x) for x in (1.0, 2.0)] == [2, 4]
    assert caplog.messages == ["x is 1.0", "x is 2.0"]


@pytest.mark.cpu_only
def test_pure_callback_copies_large_inputs_too():
    kept, x = [], jnp.ones(2**18)
    for _ in range(2):
        run(jaxcb.pure_callback, lambda x: (kept.append(x), x.fill(3), x)[-1], x, x)
    assert (x.max(), kept[1].min()) == (1, 3)
