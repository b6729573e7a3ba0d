import threading
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import pytest

import jaxcb
from jaxcb import buffer_callback

from support import assert_close, random, run


class Overlap:
    """A function that counts how many of its calls ran at once."""

    def __init__(self):
        self.inside = self.most = 0

    def __call__(self, x):
        self.inside += 1
        self.most = max(self.most, self.inside)
        time.sleep(0.0005)
        self.inside -= 1
        return 2 * x


def in_threads(function, count=8):
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(function, range(count)))


def test_a_function_its_rules_and_its_other_wrappers_never_overlap():
    overlap = Overlap()
    f, other = buffer_callback(overlap), buffer_callback(overlap, order="F")
    f.def_vjp(lambda primals, cotangent: overlap(cotangent))
    program = jax.jit(jax.value_and_grad(lambda x: f(x) + f(x + 1)))

    def work(thread):
        return [(*map(float, program(float(thread))), float(other(1.0))) for _ in range(10)]

    assert in_threads(work) == [[(4 * thread + 2, 4, 2)] * 10 for thread in range(8)]
    assert overlap.most == 1


@pytest.mark.cpu_only
@pytest.mark.parametrize("style", ["thread_safe", "pure_callback"])
def test_calls_may_overlap_if_declared(style):
    barrier = threading.Barrier(2, timeout=30)

    def meet(x):
        barrier.wait()
        return x + 0

    f = buffer_callback(meet, thread_safe=True)
    program = f if style == "thread_safe" else lambda x: jaxcb.pure_callback(meet, x, x)
    inputs = [jnp.ones((), device=device) for device in jax.devices()[:2]]
    assert in_threads(lambda thread: float(program(inputs[thread])), 2) == [1, 1]


def test_threads_keep_their_own_arrays():
    @buffer_callback(thread_safe=True)
    def slow_copy(x, out):
        time.sleep(0.0001)
        out[...] = x

    program, inputs = jax.jit(jax.vmap(slow_copy)), [random((50, 3), seed=i) for i in range(8)]
    assert_close(in_threads(lambda thread: run(program, inputs[thread])), inputs)


@pytest.mark.cpu_only
def test_threading_local_survives_between_calls_on_a_worker():
    local, firsts = threading.local(), []

    @buffer_callback(vmap_method="parallel")
    def f(x):
        time.sleep(0.001)
        if not hasattr(local, "seen"):
            local.seen = firsts.append(threading.get_native_id())
        return x + 0

    program, x = jax.jit(jax.vmap(f)), random(8)
    for _ in range(30):
        run(program, x)
    assert set(firsts) - {threading.get_native_id()}
    assert len(firsts) == len(set(firsts))
