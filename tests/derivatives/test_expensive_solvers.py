"""Keeping a solve under `jax.checkpoint`, and operators of old code."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from scipy.sparse.linalg import LinearOperator

from jaxcb import buffer_callback

from support import assert_close, random

pytestmark = pytest.mark.cpu_only


@pytest.mark.sampled
@pytest.mark.parametrize("nan_on", [None, ValueError])
@pytest.mark.parametrize("rule", ["residual", "result", "jacobian", "operator"])
@pytest.mark.parametrize("is_kept", [True, False])
def test_a_policy_keeps_a_solve_by_name(rule, is_kept, nan_on):
    solves = []

    @buffer_callback(nan_on=nan_on)
    def solve(x):
        solves.append(1)
        return np.exp(x)

    if rule == "residual":
        solve.def_fwd(lambda x: (solve.__wrapped__(x), np.exp(x)))
        solve.def_vjp(lambda primals, cotangent, residual: cotangent * residual)
    elif rule == "result":
        solve.def_vjp(lambda primals, cotangent, result: cotangent * result)
    else:
        solve.def_value_and_jacobian(
            lambda x: (solve.__wrapped__(x), np.diag(np.exp(x))), operator=rule == "operator"
        )

    def program(f):
        policy = jax.checkpoint_policies.save_only_these_names("solve" if is_kept else "other")
        step = jax.checkpoint(lambda x, _: (jnp.tanh(jax.vmap(f)(x)), None), policy=policy)
        return jax.jit(jax.value_and_grad(lambda x: jax.lax.scan(step, x, length=3)[0].sum()))

    assert_close(program(solve)(-random((2, 2))), program(jnp.exp)(-random((2, 2))))
    assert len(solves) == 6 * (1 if is_kept else 2)


@pytest.mark.parametrize("copy_inputs", [True, "x"])
@pytest.mark.parametrize("jacobian", [jax.jacfwd, jax.jacrev])
def test_operators_that_overwrite_their_directions(jacobian, copy_inputs):
    def double(v):
        v *= 2
        return v

    f = buffer_callback(lambda x, y: 2 * (x + y), copy_inputs=copy_inputs)
    operator = LinearOperator((3, 3), double, double, dtype="f4")
    f.def_value_and_jacobian(
        lambda x, y: (2 * (x + y), (operator, operator)), wrt=("x", "y"), operator=True
    )
    assert_close(jacobian(f, (0, 1))(random(3), random(3)), (2 * jnp.eye(3),) * 2)


def test_an_operator_with_an_empty_argument_on_an_explicit_mesh():
    f = buffer_callback(lambda x, empty: 2 * x, "x")
    matrices = 2 * np.eye(3, dtype="f4"), np.ones((3, 0), "f4")
    f.def_value_and_jacobian(lambda x, empty: (2 * x, matrices), wrt=("x", "empty"), operator=True)
    with jax.set_mesh(jax.make_mesh((4,), ("i",))):
        x, empty = jax.device_put((random((4, 3)), random((4, 2, 0))), P("i"))
        assert_close(jax.jvp(jax.vmap(f), (x, empty), (x, empty))[1], 2 * x)
        found, nothing = jax.vjp(jax.vmap(f), x, empty)[1](x)
        assert_close(found, 2 * x)
        assert nothing.shape == empty.shape
