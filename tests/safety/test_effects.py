import time

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import io_callback

from jaxcb import buffer_callback

from support import eager_and_jit, random


@pytest.fixture(params=["has_side_effect", "ordered"])
def logger(request):
    entries = []

    def logged():
        jax.effects_barrier()
        return entries if request.param == "ordered" else sorted(entries)

    return buffer_callback(lambda x: entries.append(x.item()), (), **{request.param: True}), logged


@eager_and_jit
def test_effects_are_neither_dropped_nor_merged(logger, mode):
    log, logged = logger
    program = mode(lambda x: [log(x), log(x), log(x + 1)])
    assert program(1) == [()] * 3
    assert logged() == [1, 1, 2]


def test_an_effect_with_an_unused_result_and_no_arguments():
    calls = []
    tick = buffer_callback(lambda: calls.append(1) or 0, jnp.int32(0), has_side_effect=True)
    jax.jit(lambda: (tick(), tick(), None)[2])()
    jax.effects_barrier()
    assert calls == [1, 1]


@eager_and_jit
def test_control_flow_and_vmap(logger, mode):
    log, logged = logger

    def body(carry, x):
        jax.lax.cond(x % 2 == 0, log, lambda x: (), x)
        return carry, None

    mode(lambda xs: jax.lax.scan(body, 0, xs))(jnp.arange(5))
    mode(lambda x: jax.lax.while_loop(lambda x: x < 7, lambda x: (log(x), x + 1)[1], x))(5)
    mode(jax.vmap(log))(jnp.arange(7, 10))
    assert logged() == [0, 2, 4, 5, 6, 7, 8, 9]


def test_vmap_does_not_run_the_effects_of_a_branch_not_taken(logger):
    log, logged = logger
    with pytest.raises((NotImplementedError, ValueError), match="IO effect"):
        jax.vmap(lambda x: jax.lax.cond(x > 0, log, lambda x: (), x))(jnp.arange(2))
    assert logged() == []


@eager_and_jit
def test_beside_differentiated_code(logger, mode):
    log, logged = logger

    def loss(x):
        def body(y, _):
            log(y)
            return y * x, None

        log(x)
        return jax.lax.scan(body, x, length=2)[0]

    assert mode(jax.grad(loss))(3.0) == 27
    assert logged() == [3, 3, 9]


def test_inside_checkpoint(logger):
    log, logged = logger
    assert jax.jit(jax.grad(jax.checkpoint(lambda x: (log(x), x * x)[1])))(3.0) == 6
    assert set(logged()) == {3}


def test_one_order_with_io_callback_and_across_programs():
    entries = []
    log = buffer_callback(lambda x: entries.append(int(x)), (), ordered=True)

    @jax.jit
    def program(start, matrix):
        log(start + (matrix @ matrix).sum() * 0)
        io_callback(lambda x: entries.append(int(x)), None, start + 1, ordered=True)
        log(start + 2)

    for start in range(0, 30, 3):
        program(start, random((300 - 9 * start,) * 2))
    jax.effects_barrier()
    assert entries == list(range(30))


@eager_and_jit
def test_effects_barrier_waits(mode):
    done = []
    slow = buffer_callback(lambda x: time.sleep(0.1) or done.append(1), (), has_side_effect=True)
    program, x = mode(slow), random((500, 500))
    for count in (1, 2, 3):
        program(x @ x)
        jax.effects_barrier()
        assert len(done) == count
