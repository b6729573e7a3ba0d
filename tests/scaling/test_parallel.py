import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxcb
from jaxcb import buffer_callback

from support import JAX_ERRORS, assert_close, raises_in_call, random, run

pytestmark = pytest.mark.cpu_only


def test_elements_run_at_the_same_time():
    barrier = threading.Barrier(2, timeout=30)

    @buffer_callback(vmap_method="parallel")
    def meet(x, out):
        barrier.wait()
        assert jaxcb.context().platform == "cpu"
        np.negative(x, out=out)

    assert_close(jax.jit(jax.vmap(meet))(random((2, 3))), -random((2, 3)))


def test_no_deadlock_when_nested_under_shard_map_and_beside_other_calls():
    f = buffer_callback(lambda x: (time.sleep(1e-4), 2 * x)[1], vmap_method="parallel")
    nested = jax.vmap(jax.vmap(f))
    mesh = jax.make_mesh((4,), ("i",), (jax.sharding.AxisType.Auto,))

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=P("i"), out_specs=P())
    def program(x):
        return jax.lax.psum(sum(nested(x + shift) for shift in range(6)), "i")

    x = random((8, 5))
    for _ in range(10):
        assert_close(program(x), (12 * x + 30).reshape(4, 2, 5).sum(0))


def test_the_first_error_wins_and_names_its_element():
    started = []

    @buffer_callback(vmap_method="parallel")
    def f(x):
        started.append(int(x))
        time.sleep(0.001 if x != 3 else 0.5)
        if x in (3, 5):
            raise ArithmeticError(f"at {x}")
        return x

    with pytest.raises(JAX_ERRORS, match=r"(?s)batch element 5 .*at 5"):
        run(jax.vmap(f), jnp.arange(1000))
    assert len(started) < 500


@pytest.mark.parametrize("function", [np.log, lambda x: (time.sleep(0.002), np.log(x))[1]])
def test_errstate_reaches_every_thread(function):
    f = jax.jit(jax.vmap(buffer_callback(function, vmap_method="parallel")))
    for zero in range(0, 40, 5):
        x = jnp.ones(40).at[zero].set(0).block_until_ready()
        with np.errstate(divide="ignore"):
            assert f(x)[zero] == -np.inf
        with np.errstate(divide="raise"), raises_in_call(FloatingPointError, "divide by zero"):
            run(f, x)
