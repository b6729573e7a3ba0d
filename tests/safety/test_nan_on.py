import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcb
from jaxcb import buffer_callback

from support import Type, assert_close, eager_and_jit, raises_in_call, run

pytestmark = pytest.mark.filterwarnings("ignore:.* gave NaN")
NAN = np.nan


def root(x):
    if x < 0:
        raise ArithmeticError("negative")
    return np.sqrt(x)


@pytest.mark.parametrize("method", ["sequential", "parallel"])
def test_every_kind_of_result(method):
    def solve(u, out):
        u += 1
        for part in out:
            part[...] = 1
        root(u - 1)

    types = Type((2,), np.complex64), Type((), np.int32), Type((), bool)
    f = buffer_callback(solve, types, inplace="u", nan_on=ArithmeticError, vmap_method=method)
    (z, count, flag), u = jax.vmap(f)(jnp.array([1.0, -1, 2]))
    np.testing.assert_array_equal(u, [2, NAN, 3])
    np.testing.assert_array_equal(z.imag[:, 0], [0, NAN, 0])
    assert count.tolist() == flag.tolist() == [1, 0, 1]


def test_only_the_first_failure_warns():
    f = buffer_callback(root, nan_on=(KeyError, ArithmeticError))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run(jax.vmap(f), jnp.array([1.0, -1, -2]))
        run(f, -1.0)
    (message,) = (str(warning.message) for warning in caught)
    assert "on batch element 1:\nTraceback" in message
    assert "ArithmeticError: negative" in message


def test_other_exceptions_and_misuse_still_fail():
    with raises_in_call(ArithmeticError, "negative"):
        run(buffer_callback(root, nan_on=KeyError), -1.0)
    with raises_in_call(jaxcb.CallbackError, r"returned float32\[1\]"):
        run(buffer_callback(lambda x: x[None], nan_on=Exception), 1.0)


def test_an_exception_that_is_stored_keeps_no_array():
    stored = KeyError()

    def fail(x):
        raise stored

    assert np.isnan(buffer_callback(fail, nan_on=KeyError)(1.0))


@pytest.mark.parametrize("rule", ["raises", "residual", "differences"])
def test_derivatives(rule):
    f = buffer_callback(root, nan_on=ArithmeticError)
    if rule == "raises":
        f.def_vjp(lambda primals, cotangent: cotangent / 2 / root(primals.x))
    elif rule == "residual":
        f.def_fwd(lambda x: (root(x),) * 2)
        f.def_vjp(lambda primals, cotangent, residual: cotangent / 2 / residual)
    else:
        f.def_finite_difference(scale=1)
    value, slope = jax.jit(jax.vmap(jax.value_and_grad(f)))(jnp.array([4.0, -1, 1]))
    np.testing.assert_array_equal(value, [2, NAN, 1])
    np.testing.assert_allclose(slope, [0.25, NAN, 0.5], 1e-3)


@pytest.mark.cpu_only
def test_a_failing_shard_before_a_collective():
    f, mesh = buffer_callback(root, nan_on=ArithmeticError), jax.sharding.Mesh(jax.devices(), "i")
    total = jax.shard_map(
        lambda x: jax.lax.psum(jnp.nansum(f(x)), "i"),
        mesh=mesh,
        in_specs=jax.P("i"),
        out_specs=jax.P(),
    )
    assert jax.jit(total)(jnp.array([1.0, -1, 4, 9])) == 6


@pytest.mark.cpu_only
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_nuts_samples_through_a_solver_that_sometimes_raises():
    infer, failures = pytest.importorskip("numpyro.infer"), []

    def potential(x):
        if x > 1:
            failures.append(1)
            raise ArithmeticError
        return x * x / 2

    f = buffer_callback(potential, nan_on=ArithmeticError)
    f.def_value_and_jacobian(lambda x: (potential(x), x))
    chain = infer.MCMC(
        infer.NUTS(potential_fn=f), num_warmup=300, num_samples=4000, progress_bar=False
    )
    chain.run(jax.random.key(0), init_params=jnp.float32(0))
    samples = chain.get_samples()
    assert failures
    assert samples.max() <= 1
    # The mean of a standard normal below 1.
    assert samples.mean() == pytest.approx(-0.2876, abs=0.12)


def test_an_instance_is_refused():
    with pytest.raises(TypeError, match=r"root: got nan_on=KeyError\(\)\. Give an exception type"):
        buffer_callback(root, nan_on=KeyError())


def scaled_root(rate, x):
    return rate * rate * root(x)


def declare_rule(f, rule):
    def slopes(rate, x):
        return 2 * rate * root(x), rate * rate / 2 / root(x)

    if rule == "vjp":
        f.def_vjp(lambda primals, cotangent: [s * cotangent for s in slopes(*primals)])
    elif rule == "residual":
        f.def_fwd(lambda rate, x: (scaled_root(rate, x), slopes(rate, x)))
        f.def_vjp(lambda primals, cotangent, residual: [s * cotangent for s in residual])
    elif rule == "jacobian":
        f.def_value_and_jacobian(
            lambda rate, x: (scaled_root(rate, x), slopes(rate, x)), wrt=("rate", "x")
        )
    elif rule == "jax_jvp":
        f.def_jax_jvp(lambda p, t, result: result * (2 * t.rate / p.rate + t.x / p.x / 2))
    else:
        f.def_finite_difference(scale=1)


def masked_loss(f, masks=True):
    def loss(rate, x):
        found = jax.vmap(f, (None, 0))(rate, x)
        return jnp.sum(jnp.where(masks & (x < 0), 0, found) ** 2)

    return loss


@eager_and_jit
@pytest.mark.parametrize("rule", ["vjp", "residual", "jacobian", "jax_jvp", "differences"])
def test_masking_a_failed_member_masks_its_gradient(rule, mode):
    f, x = buffer_callback(scaled_root, nan_on=ArithmeticError), jnp.array([4.0, -1, 1])
    declare_rule(f, rule)
    found = mode(jax.grad(masked_loss(f), (0, 1)))(2.0, x)
    assert_close(found, (jnp.float32(160), jnp.array([16.0, 0, 16])), 1e-3)
    shared, own = mode(jax.grad(masked_loss(f, masks=False), (0, 1)))(2.0, x)
    assert np.isnan(shared)
    np.testing.assert_allclose(own, [16, NAN, 16], 1e-3)


def test_masking_with_a_transpose():
    f = buffer_callback(lambda rate, x: rate * root(x), nan_on=ArithmeticError)
    f.def_transpose(lambda cotangent, x: cotangent * root(x), wrt="rate")
    assert jax.grad(masked_loss(f))(2.0, jnp.array([4.0, -1, 1])) == 20


def test_masking_leaves_second_derivatives_and_transposes_right():
    f, x = buffer_callback(scaled_root, nan_on=ArithmeticError), jnp.array([4.0, -1, 1])
    declare_rule(f, "jax_jvp")
    assert_close(jax.hessian(masked_loss(f))(2.0, x), jnp.float32(240))
    # At this minimum the cotangent is zero, and its derivative is not.
    for outer in (jax.jacfwd, jax.jacrev):
        assert outer(jax.grad(lambda rate: (f(rate, 4.0) - 8) ** 2))(2.0) == 128
    pullback = jax.vjp(lambda rate: f(rate, 4.0), 2.0)[1]
    assert jax.linear_transpose(pullback, 1.0)((1.0,)) == (8,)
    assert jax.jacfwd(pullback)(0.0) == (8,)


def cubic(rate, x):
    root(x)
    return rate**3 * x


def declare_finite_rule(f, rule):
    """These give a number, or a NaN that is no exception, where the function has failed."""
    if rule == "modes":
        f.def_jvp(lambda p, t: 3 * p.rate**2 * p.x * t.rate, wrt="rate")
        f.def_vjp(lambda p, c: (3 * p.rate**2 * p.x * c, None), wrt="rate")
        f.def_finite_difference(wrt="rate", scale=1)
    elif rule == "finite":
        f.def_jax_jvp(lambda p, t: 3 * p.rate**2 * p.x * t.rate, wrt="rate")
    else:
        f.def_jax_jvp(lambda p, t: 3 * p.rate**2 * jnp.sqrt(p.x) ** 2 * t.rate, wrt="rate")


@pytest.mark.parametrize("rule", ["modes", "finite", "nan"])
def test_a_failed_member_in_every_order(rule):
    f, x = buffer_callback(cubic, nan_on=ArithmeticError), jnp.array([4.0, -1, 1])
    declare_finite_rule(f, rule)

    def derivatives(mask):
        def loss(rate):
            return jnp.sum(jnp.where(mask, 0, jax.vmap(f, (None, 0))(rate, x)))

        modes = (jax.jacfwd, jax.grad)
        first = [mode(loss) for mode in modes]
        return jnp.stack([g(2.0) for g in (*first, *(mode(g) for mode in modes for g in first))])

    derivatives = jax.jit(derivatives)
    np.testing.assert_allclose(derivatives(x < 0), [60] * 6, 1e-2)
    assert np.isnan(derivatives(x > 9)).all()


def test_the_curvature_of_a_failed_linear_function_is_nan():
    f = buffer_callback(lambda rate, x: rate * root(x), nan_on=ArithmeticError)
    f.def_transpose(lambda cotangent, x: cotangent * x, wrt="rate")
    curvature = jax.vmap(jax.grad(jax.grad(f)), (None, 0))(2.0, jnp.array([1.0, -1]))
    np.testing.assert_array_equal(curvature, [0, NAN])
