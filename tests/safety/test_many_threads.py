"""Threads that share one callback. They take turns under a GIL, and race without one."""

import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcb import CallbackError, buffer_callback
from jaxcb._base import portable
from jaxcb._safety import lifetime

from support import assert_close, eager_and_jit, raises_in_call, random, run, run_script

pytestmark = pytest.mark.cpu_only

THREADS = 8


def together(work):
    barrier = threading.Barrier(THREADS, timeout=60)
    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(lambda thread: (barrier.wait(), work(thread))[1], range(THREADS)))


def test_the_import_leaves_the_gil_as_it_was():
    printed = run_script("""
        assert jaxcb.buffer_callback(lambda x: -x)(1.0) == -1
        print(getattr(sys, "_is_gil_enabled", lambda: True)())
    """)
    assert printed.strip() == str("t" not in sys.abiflags)


@eager_and_jit
@pytest.mark.parametrize(
    "options", [{}, {"thread_safe": True}, {"vmap_method": "parallel"}], ids=str
)
def test_gradients_of_one_callback(mode, options):
    f = buffer_callback(lambda x, out: np.sin(x, out=out), **options)
    f.def_fwd(lambda x: (np.sin(x), np.cos(x)))
    f.def_vjp(lambda primals, cotangent, residual: residual * cotangent)
    gradient = mode(jax.vmap(jax.grad(lambda x: f(f(x)).sum())))

    def work(thread):
        inputs = [random((6, 3), seed=100 * thread + step) for step in range(10)]
        return [(np.asarray(x), np.asarray(gradient(x))) for x in inputs]

    x, found = np.moveaxis(together(work), 2, 0)
    assert_close(found, np.cos(np.sin(x)) * np.cos(x))


def test_a_function_that_is_not_thread_safe_loses_no_update():
    total = [0]

    @buffer_callback
    def count(x):
        seen = total[0]
        sum(number for number in range(200))
        total[0] = seen + 1
        return x + 1

    program = jax.jit(jax.vmap(count))
    together(lambda thread: [run(program, np.zeros(50, "f4")) for _ in range(10)])
    assert total[0] == THREADS * 500


def test_arrays_that_pass_through_the_functions_own_threads_are_not_kept():
    @buffer_callback
    def f(x, out):
        with ThreadPoolExecutor(2) as pool:
            rows = list(pool.map(lambda row: row[::-1], x))
        out[...] = rows

    x = random((10, 4, 3))
    assert_close(jax.vmap(f)(x), x[..., ::-1])


def test_the_search_for_one_calls_kept_array_does_not_accuse_another_call(monkeypatch):
    kept, is_inside, is_searching, has_ended = [], *(threading.Event() for _ in range(3))
    is_borrowed = lifetime.BorrowedMemory._is_borrowed

    def slow_is_borrowed(memory, item):
        if not is_searching.is_set():
            is_searching.set()
            has_ended.wait(0.5)
        return is_borrowed(memory, item)

    def innocent(x):
        arrays = [x]
        is_inside.set()
        assert is_searching.wait(60)
        return -arrays[0]

    def call_innocent():
        x = jnp.ones(3, device=jax.devices()[1])
        try:
            return run(buffer_callback(innocent), x)
        finally:
            has_ended.set()

    monkeypatch.setattr(lifetime.BorrowedMemory, "_is_borrowed", slow_is_borrowed)
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(call_innocent)
        assert is_inside.wait(60)
        with raises_in_call(CallbackError, "kept a reference"):
            run(buffer_callback(lambda x: kept.append(x) or -x), random(3))
        assert other.result().tolist() == [-1] * 3


def test_threads_that_first_use_an_unpickled_callback_share_its_state(monkeypatch):
    f = pickle.loads(pickle.dumps(buffer_callback(np.negative)))
    barrier, follow = threading.Barrier(THREADS, timeout=60), portable._follow
    monkeypatch.setattr(portable, "_follow", lambda *args: (follow(*args), barrier.wait())[0])
    declarations = together(lambda thread: f._declaration)
    assert all(declaration is f._declaration for declaration in declarations)
    assert f(1.0) == -1
