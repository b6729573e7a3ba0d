"""`executor=`, with real pools and a real cluster."""

import concurrent.futures
import contextlib
import copy
import gc
import os
import pickle
import signal
import sys
import threading
import time
import weakref

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcb
from jaxcb import CallbackError, buffer_callback

import simulators
from support import (
    JAX_ERRORS,
    VMAP_METHODS,
    Type,
    assert_close,
    dask_executor,
    finish,
    quick_processes,
    raises_in_call,
    random,
    run,
    run_forked,
    start_script,
)

pytestmark = pytest.mark.cpu_only


@contextlib.contextmanager
def started(kind):
    if kind == "threads":
        pool = concurrent.futures.ThreadPoolExecutor(2)
    elif kind == "standard":
        pool = concurrent.futures.ProcessPoolExecutor(2, quick_processes())
    elif kind == "loky":
        pool = pytest.importorskip("loky").ProcessPoolExecutor(2, context=quick_processes())
    else:
        pool = dask_executor(2)
    with pool as executor:
        yield executor


@pytest.fixture(
    scope="module",
    params=["threads", "standard", pytest.param("loky", marks=pytest.mark.exhaustive), "dask"],
)
def executor(request):
    with started(request.param) as pool:
        yield pool


@pytest.fixture
def threads():
    with started("threads") as pool:
        yield pool


class Watched(concurrent.futures.Executor):
    """Notes the size of each task, and how many elements are ever in flight."""

    def __init__(self, pool):
        self._pool, self.sizes, self.futures, self.most_pending = pool, [], [], 0

    def submit(self, task):
        self.sizes.append(len(cloudpickle.dumps(task)))
        self.futures = [f for f in self.futures if not f.done()] + [self._pool.submit(task)]
        self.most_pending = max(self.most_pending, len(self.futures))
        return self.futures[-1]


def is_threads(executor):
    return isinstance(executor, concurrent.futures.ThreadPoolExecutor)


class TestEachExecutor:
    @pytest.mark.sampled
    @pytest.mark.parametrize("method", VMAP_METHODS)
    @pytest.mark.parametrize("order", ["C", "F"])
    def test_nested_vmap(self, executor, method, order):
        f = buffer_callback(simulators.affine, executor=executor, vmap_method=method, order=order)
        args = random((5, 7, 2, 3)), random((5, 2, 3), seed=1), random((7, 2, 3), seed=2)

        def nested(f):
            return jax.jit(jax.vmap(jax.vmap(f, (0, None, 0)), (0, 0, None)))

        assert_close(nested(f)(*args), nested(lambda x, w, b: x * w + b)(*args))

    def test_no_batch_an_empty_one_and_inplace(self, executor):
        f = buffer_callback(simulators.step, inplace="u", executor=executor)
        u, k = random((6, 3)), random((6,))
        assert_close(f(u, 2.0), u * 2)
        assert_close(jax.vmap(f)(u, k), u * k[:, None])
        assert_close(jax.vmap(f)(u[:0], k[:0]), u[:0])

    def test_context_under_shard_map(self, executor):
        f = buffer_callback(simulators.whereabouts, Type((6,), np.int32), executor=executor)
        mesh = jax.make_mesh((2,), ("i",), (jax.sharding.AxisType.Auto,), devices=jax.devices()[:2])
        mapped = jax.shard_map(
            jax.vmap(jax.vmap(f)), mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i")
        )
        found = np.asarray(jax.jit(mapped)(jnp.zeros((4, 3)))).reshape(12, 6)
        assert found[:, 1:].tolist() == [[*index, 2, 3] for index in np.ndindex(2, 2, 3)]
        assert (os.getpid() in found[:, 0]) == is_threads(executor)

    @pytest.mark.parametrize("method", ["sequential", "expand_dims"])
    @pytest.mark.parametrize("rule", ["array", "closure", "differences"])
    def test_derivatives(self, executor, rule, method):
        f, x = (
            buffer_callback(simulators.sine, executor=executor, vmap_method=method),
            random((4, 2)),
        )
        if rule == "differences":
            f.def_finite_difference(scale=1)
        else:
            f.def_fwd(getattr(simulators, f"sine_with_{rule}"))
            f.def_vjp(getattr(simulators, f"from_{rule}"))
        assert_close(jax.jit(jax.jacrev(jax.vmap(f)))(x), jax.jacrev(jnp.sin)(x), 1e-3)

    def test_a_residual_that_can_travel_is_not_computed_again(self, executor):
        f = buffer_callback(simulators.sine, executor=executor)
        f.def_fwd(simulators.sine_with_array)
        f.def_vjp(simulators.age_of_residual)
        _, pullback = run(jax.vjp, jax.vmap(f), jnp.ones(4))
        time.sleep(0.2)
        assert pullback(jnp.ones(4))[0].min() >= 0.2

    @pytest.mark.filterwarnings("ignore:.* residual of several calls")
    def test_a_residual_leaves_its_worker_before_the_next_element_runs(self, executor):
        f, x = buffer_callback(simulators.sine, executor=executor), random((200,))
        f.def_fwd(simulators.sine_with_work_array)
        f.def_vjp(simulators.times_residual)
        if is_threads(executor):  # Two threads would race for the work array.
            return
        assert_close(jax.vmap(jax.grad(f))(x), jnp.cos(x))

    def test_errstate_reaches_the_worker(self, executor):
        log = buffer_callback(np.log, executor=executor)
        with np.errstate(divide="raise"), raises_in_call(FloatingPointError, "divide by zero"):
            run(log, np.zeros(3, np.float32))

    def test_quick_elements_go_in_chunks(self, executor):
        watched, x = Watched(executor), random((30_000,))
        assert_close(jax.vmap(buffer_callback(simulators.sine, executor=watched))(x), jnp.sin(x))
        assert len(watched.sizes) < 600

    def test_a_large_unmapped_argument_is_sent_a_few_times(self, executor):
        watched, table = Watched(executor), jnp.arange(2.0**18)
        f = buffer_callback(simulators.look_up, Type((), np.float32), executor=watched)
        assert_close(jax.vmap(f, (0, None))(jnp.arange(20), table), table[:20])
        assert sum(watched.sizes) < 9 * table.nbytes

    @pytest.mark.sampled
    @pytest.mark.parametrize(
        ("how", "kind", "message"),
        [
            ("raise", KeyError, "three"),
            ("stubborn", Exception, "1 and 2"),
            ("skip", CallbackError, "never wrote to out"),
            ("keep", CallbackError, "kept a reference to x"),
        ],
    )
    def test_a_failure_in_a_worker(self, executor, how, kind, message):
        f = buffer_callback(simulators.misbehave, static_argnames="how", executor=executor)
        program, x = jax.vmap(lambda x: f(x, how)), jnp.arange(6.0)
        with pytest.raises(
            JAX_ERRORS, match=f"(?s)failed on batch element 3 .*{message}"
        ) as caught:
            run(program, x)
        assert ("in misbehave" in str(caught.value)) == (kind is not CallbackError)
        with raises_in_call(kind, message):
            run(program, x)
        assert_close(program(x + 4), x + 4)

    def test_nan_on(self, executor):
        f = buffer_callback(
            simulators.misbehave, static_argnames="how", executor=executor, nan_on=KeyError
        )
        with pytest.warns(UserWarning, match="(?s)on batch element 1:.*in misbehave"):
            found = run(jax.vmap(lambda x: f(x, "raise")), jnp.arange(2.0, 5))
        np.testing.assert_array_equal(found, [2, np.nan, 4])

    def test_debug_reaches_the_worker(self, executor):
        with jaxcb.debug(), raises_in_call(CallbackError, "wrote only part of out"):
            run(buffer_callback(simulators.partly, executor=executor), jnp.ones(4))

    def test_a_function_that_cannot_be_pickled(self, executor):
        lock, x = threading.Lock(), jnp.ones(3)
        f = jax.vmap(buffer_callback(lambda x: x + lock.locked(), executor=executor))
        if is_threads(executor):
            assert_close(f(x), x)
        else:
            with raises_in_call(CallbackError, "<lambda>: its executor, .* must be picklable"):
                run(f, x)


@pytest.mark.unsanitized
@pytest.mark.parametrize("kind", ["standard", "loky"])
def test_a_worker_that_segfaults(kind):
    with started(kind) as pool:
        f = buffer_callback(simulators.misbehave, static_argnames="how", executor=pool)
        with raises_in_call(CallbackError, "A worker has died"):
            run(jax.vmap(lambda x: f(x, "segfault")), jnp.arange(6.0))


def test_a_worker_keeps_few_functions_and_needs_no_collector_to_free_the_others():
    class Table:
        pass

    def counting(table):
        def count(x):
            gc.disable()
            tables = vars(sys).setdefault("tables", weakref.WeakSet())
            tables.add(table)
            return np.float32(len(tables))

        return count

    with pytest.importorskip("loky").ProcessPoolExecutor(1, context=quick_processes()) as pool:
        callbacks = [buffer_callback(counting(Table()), executor=pool) for _ in range(6)]
        counts = [jax.vmap(f)(jnp.ones(4)).max() for f in callbacks for _ in range(3)]
    assert max(counts[:3]) == 1
    assert max(counts) == 3


SCRIPT = """
import concurrent.futures, multiprocessing, sys
import jax, jax.numpy as jnp, jaxcb, loky, numpy as np

class Diverged(Exception): ...

def make(pool):
    @jaxcb.buffer_callback(executor=pool)
    def scaled(x):
        return 3 * x
    return scaled

kind = sys.argv[-1]
if kind == "spawn":
    pool = concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
elif __name__ != "__main__":
    pool = None
elif kind == "loky":
    pool = loky.get_reusable_executor(1)
else:
    import distributed
    client = distributed.Client(n_workers=1, host="127.0.0.1", dashboard_address="127.0.0.1:0")
    pool = client.get_executor()

@jaxcb.buffer_callback(executor=pool)
def f(x):
    if x < 0:
        raise Diverged
    return x * x

@f.def_jvp
def _(primals, tangents):
    return 2 * primals.x * tangents.x

@f.def_vjp
def _(primals, cotangent):
    return 2 * f.__wrapped__(primals.x) / primals.x * cotangent

if __name__ == "__main__":
    x = jnp.arange(1.0, 4)
    assert jax.vmap(jax.jacfwd(f))(x).tolist() == jax.vmap(jax.grad(f))(x).tolist() == [2, 4, 6]
    assert kind == "spawn" or make(pool)(2.0) == 6
    try:
        with jaxcb.original_errors():
            f(-1.0).block_until_ready()
    except Diverged:
        print("caught")
    if kind == "dask":
        client.shutdown()
"""


@pytest.mark.parametrize(
    "kind", ["spawn", "loky", pytest.param("dask", marks=pytest.mark.exhaustive)]
)
def test_decorated_functions_of_a_script(kind, tmp_path):
    (path := tmp_path / "script.py").write_text(SCRIPT)
    code = f"import os; os.execv({sys.executable!r}, [{sys.executable!r}, {str(path)!r}, {kind!r}])"
    assert finish(start_script(code, preamble="")) == "caught\n"


def test_threads_work_on_xlas_memory_and_overlap(threads):
    pair = threading.Barrier(2, timeout=30)
    f = buffer_callback(
        lambda x: (pair.wait(), x.ctypes.data % 2**30)[1], Type((), np.int32), executor=threads
    )
    x = jnp.ones((2, 8))
    start = x.unsafe_buffer_pointer()
    program = jax.jit(jax.vmap(f))
    run(program, x)  # The first call gets copies.
    assert program(x).tolist() == [start % 2**30, (start + 32) % 2**30]


def test_one_thread_pins_the_function_and_its_rules():
    seen = set()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        f = buffer_callback(lambda x: (seen.add(threading.get_ident()), x)[1], executor=pool)
        f.def_vjp(lambda primals, cotangent: (seen.add(threading.get_ident()), cotangent)[1])
        run(jax.vmap(jax.value_and_grad(f)), jnp.ones(5))
        assert seen == {pool.submit(threading.get_ident).result()}


def test_an_executor_that_runs_each_task_at_once():
    class Inline(concurrent.futures.Executor):
        def submit(self, task):
            (future := concurrent.futures.Future()).set_result(task())
            return future

    x = random((5,))
    assert_close(jax.vmap(buffer_callback(simulators.sine, executor=Inline()))(x), jnp.sin(x))


def test_an_ordered_effect_keeps_its_order(threads):
    seen = []
    log = buffer_callback(
        lambda x: time.sleep(0.002 * (x == 0)) or seen.append(int(x)),
        (),
        ordered=True,
        executor=threads,
    )
    jax.jit(jax.vmap(log))(jnp.arange(50))
    jax.effects_barrier()
    assert seen == list(range(50))


def test_bytes_in_flight_are_bounded(threads, monkeypatch):
    monkeypatch.setattr("jaxcb._routes.executors.batch._BYTES_IN_FLIGHT", 2**20)
    watched = Watched(threads)
    f = buffer_callback(lambda x: (time.sleep(0.005), x)[1], executor=watched)
    run(jax.vmap(f), jnp.ones((os.cpu_count() + 40, 2**16)))
    assert watched.most_pending <= os.cpu_count() + 1


def test_a_failure_cancels_the_rest_and_waits_for_what_runs(threads):
    began, ended, both = [], [], threading.Barrier(2, timeout=30)

    def simulate(x, out):
        began.append(1)
        if x < 2:
            both.wait()
        if x == 0:
            raise KeyError
        time.sleep(0.2)
        out[...] = x
        ended.append(1)

    with raises_in_call(KeyError, None):
        run(jax.vmap(buffer_callback(simulate, executor=threads)), jnp.arange(100.0))
    assert len(ended) == len(began) - 1 <= 4


def test_an_executor_that_has_been_shut_down(threads):
    f = buffer_callback(
        lambda x: threads.shutdown(False, cancel_futures=True) or x, executor=threads
    )
    for _ in ("during the batch", "before it"):
        with raises_in_call(CallbackError, "its executor, a ThreadPoolExecutor, .* shut down"):
            run(jax.vmap(f), jnp.ones(100))


@pytest.mark.parametrize(
    "wait",
    ["work()", "waiter.submit(work), [time.sleep(0.1) for _ in range(200)]"],
    ids=["main", "other"],
)
def test_ctrl_c_cancels_the_batch_on_any_thread(wait):
    code = f"""
        import concurrent.futures, signal
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
        calls = []
        def simulate(x):
            calls.append(os.write(1, b"started\\n" * (jaxcb.context().index == (0,))))
            time.sleep(0.03)
            return x
        f = jaxcb.buffer_callback(simulate, executor=concurrent.futures.ThreadPoolExecutor(2))
        work = lambda: jax.vmap(f)(jnp.ones(100_000)).block_until_ready()
        waiter = concurrent.futures.ThreadPoolExecutor(1)
        try:
            {wait}
        except KeyboardInterrupt:
            time.sleep(0.25)
            count = len(calls)
            time.sleep(0.25)
            print(len(calls) - count)
    """
    process = start_script(code)
    assert process.stdout.readline() == "started\n"
    process.send_signal(signal.SIGINT)
    assert finish(process, 30) == "0\n"


@pytest.mark.cpu_only
def test_only_a_second_ctrl_c_breaks_into_the_executor():
    code = """
        import concurrent.futures, signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        jax.config.update("jax_cpu_enable_async_dispatch", False)
        class Interrupted(concurrent.futures.ThreadPoolExecutor):
            def submit(self, task):
                assert threading.current_thread() is threading.main_thread()
                for _ in range(presses):
                    signal.raise_signal(signal.SIGINT)
                futures.append(super().submit(task))
                return futures[-1]
        for presses in (1, 2):
            f, futures = jaxcb.buffer_callback(lambda x: x, executor=Interrupted(2)), []
            try:
                jax.vmap(f)(jnp.ones(100)).block_until_ready()
            except KeyboardInterrupt:
                print(len(futures))
            try:
                signal.raise_signal(signal.SIGINT)
            except KeyboardInterrupt:
                print("no longer held")
    """
    assert run_forked(code) == "1\nno longer held\n0\nno longer held\n"


def test_a_copy_keeps_the_executor_and_a_pickle_leaves_it_behind(threads):
    class Where:
        def __call__(self, x):
            return np.float32(threading.current_thread().name.startswith("ThreadPool"))

    f = buffer_callback(Where(), executor=threads)
    assert copy.deepcopy(f)(1.0) == 1
    assert pickle.loads(cloudpickle.dumps(f))(1.0) == 0


def test_refusals(threads):
    with pytest.raises(TypeError, match=r"sin: got executor=4\. Give a concurrent"):
        buffer_callback(np.sin, executor=4)
    with pytest.raises(ValueError, match="workers get NumPy arrays, but arrays='dlpack'"):
        buffer_callback(np.sin, executor=threads, arrays="dlpack")
    f = buffer_callback(np.sin, executor=threads)
    f.def_vjp(buffer_callback(lambda primals, cotangent: cotangent, arrays="dlpack"))
    with pytest.raises(TypeError, match=r"inherits an executor.* executor=None"):
        jax.grad(f)(1.0)
