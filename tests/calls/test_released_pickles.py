"""What a release has pickled opens, whole, in every later one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stored
from support import assert_close, random

X = random(3)


@pytest.mark.parametrize("name", stored.sines())
def test_every_rule_and_option(name, on_gpu):
    f = stored.load("sines")[name]
    # That one is the identity, but for its function for the CPU.
    assert_close(f(X), X if on_gpu and name == "platform" else jnp.sin(X))
    for jacobian in (jax.jacfwd, jax.jacrev):
        assert_close(jacobian(f)(X), jnp.diag(jnp.cos(X)), 1e-3)


def test_options_that_change_the_call():
    made = stored.load("others")
    assert_close(jax.linear_transpose(made["transpose"], X)(X), (-X,))
    assert_close(jax.grad(made["static"], (0, 2))(2.0, 3, 0.5), (jnp.float32(6), jnp.float32(0)))
    assert_close(made["static_by_position"](X, 2, 3.0), 3 * X**2)
    for name, factor in {"zero_out": 1, "aliases": 2, "inplace": 2, "effect": 1}.items():
        assert_close(made[name](X), factor * X)
    assert jax.make_jaxpr(made["effect"])(X).effects
    with pytest.warns(match="gave NaN"):
        assert np.isnan(made["nan_on"](-X)).all()


def test_functions_that_go_by_name_and_a_memoized_one():
    made = stored.load("others")
    assert made["decorated"] is stored.decorated
    assert made["function_of_decorated"] is stored.decorated.__wrapped__
    assert [made["memoized"](5) for _ in range(2)] == [5, 5]
    assert made["memoized"].cache_info() == (1, 1, 2, 1)


def test_every_public_name():
    assert stored.load("public_names").items() <= stored.public_names().items()
