"""Members that take their worker with them. Most tests have a pool of threads that pretends."""

import concurrent.futures
import contextlib
import signal
import sys
import threading
import types
import warnings
from concurrent.futures import BrokenExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcb import CallbackError, buffer_callback

import simulators
from support import dask_executor, finish, quick_processes, raises_in_call, run, start_script

pytestmark = [
    pytest.mark.cpu_only,
    pytest.mark.unsanitized,
    pytest.mark.filterwarnings("ignore:.* gave NaN"),
]


def members(count, **guilty):
    x = np.arange(count, dtype=np.float32)
    x[list(guilty.values())] = [{"segfault": -1, "exit": -2, "hang": -3}[how] for how in guilty]
    return x


def assert_only_the_guilty_are_lost(found, x):
    np.testing.assert_array_equal(found, np.where(x < 0, np.nan, 2 * x))


class Factory:
    def __init__(self, make):
        self._make, self.made = make, []

    def __call__(self):
        self.made.append(self._make())
        return self.made[-1]

    def close(self):
        for executor in self.made:
            executor.shutdown()


@contextlib.contextmanager
def breakable(kind):
    """Gives `executor` and `nan_on`."""
    if kind == "pebble":
        pebble = pytest.importorskip("pebble")
        with pebble.ProcessPool(1, context=quick_processes()) as pool:
            yield pool, pebble.ProcessExpired
    elif kind == "dask":
        with dask_executor(1) as executor:
            yield executor, sys.modules["distributed"].KilledWorker
    else:
        makers = {
            "standard": lambda: concurrent.futures.ProcessPoolExecutor(1, quick_processes()),
            "loky": lambda: pytest.importorskip("loky").get_reusable_executor(2, quick_processes()),
        }
        with contextlib.closing(Factory(makers[kind])) as factory:
            yield factory, BrokenExecutor


@pytest.mark.parametrize(
    ("kind", "guilty"),
    [
        ("loky", {"exit": 57}),
        ("standard", {"exit": 57}),
        ("pebble", {"hang": 57}),
        ("dask", {"segfault": 57}),
    ],
)
def test_only_the_guilty_member_is_lost(kind, guilty):
    x = members(200, **guilty)
    with breakable(kind) as (executor, death), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        f = jax.vmap(buffer_callback(simulators.fragile, executor=executor, nan_on=death))
        assert_only_the_guilty_are_lost(f(x), x)
        assert_only_the_guilty_are_lost(f(members(200)), members(200))
        assert len(getattr(executor, "made", "")) <= 1 + 3 * len(guilty)
    (message,) = (str(w.message) for w in caught if "gave NaN" in str(w.message))
    assert "on batch element 57, and took its worker with it" in message


def test_a_worker_that_cannot_import_the_function_is_an_error(monkeypatch):
    module = types.ModuleType("only_here")
    exec("def double(x): return 2 * x", vars(module))
    monkeypatch.setitem(sys.modules, "only_here", module)
    with breakable("standard") as (executor, _):
        f = buffer_callback(module.double, executor=executor, nan_on=Exception)
        with raises_in_call(CallbackError, "fails before any element has run"):
            run(jax.vmap(f), jnp.ones(3))


def test_ctrl_c_during_a_recovery_leaves_no_process():
    code = f"""
        import concurrent.futures, multiprocessing, signal
        sys.path.append({simulators.__file__.rpartition("/")[0]!r})
        import simulators
        signal.signal(signal.SIGINT, signal.default_int_handler)
        spawn, made = multiprocessing.get_context("spawn"), []
        def make():
            made.append(concurrent.futures.ProcessPoolExecutor(1, spawn))
            os.write(1, b"recovering\\n" * (len(made) == 2))
            return made[-1]
        f = jaxcb.buffer_callback(simulators.fragile, executor=make, nan_on=Exception)
        try:
            jax.vmap(f)(-jnp.ones(100)).block_until_ready()
        except KeyboardInterrupt:
            made[-1].shutdown()
            print(len(made), len(multiprocessing.active_children()))
    """
    process = start_script(code)
    assert process.stdout.readline() == "recovering\n"
    process.send_signal(signal.SIGINT)
    assert finish(process, 60) == "2 0\n"


class Crash(BaseException):
    pass


class Brittle(concurrent.futures.ThreadPoolExecutor):
    """Breaks as a process pool does, with every unfinished task, when a member calls `crash`."""

    running = threading.local()

    def __init__(self):
        super().__init__(2)
        self.is_broken, self.was_shut_down = False, False
        self._pending, self._guard = set(), threading.RLock()

    def submit(self, task):
        def work():
            Brittle.running.pool = self
            outcome = None if self.is_broken else task()
            with self._guard:
                if not self.is_broken and future.set_running_or_notify_cancel():
                    self._pending.remove(future)
                    future.set_result(outcome)

        with self._guard:
            if self.is_broken:
                raise BrokenExecutor
            self._pending.add(future := concurrent.futures.Future())
            super().submit(work)
        return future

    def shutdown(self, wait=True):
        self.was_shut_down = True
        super().shutdown(wait)

    @staticmethod
    def crash():
        pool = Brittle.running.pool
        with pool._guard:
            pool.is_broken = True
            while pool._pending:
                if (future := pool._pending.pop()).set_running_or_notify_cancel():
                    future.set_exception(BrokenExecutor())
        raise Crash


def fragile(x):
    return Brittle.crash() if (x < 0).any() else 2 * x


@pytest.fixture
def factory():
    with contextlib.closing(Factory(Brittle)) as factory:
        yield factory
        assert all(pool.was_shut_down for pool in factory.made if pool.is_broken)


@pytest.mark.parametrize(
    "x", [[-1], [-1] * 5, [*range(300), -1, *range(300), -1, -1], [[1, -1, 2], [3, 4, -1]]]
)
def test_any_number_of_crashes_at_a_few_restarts_each(x, factory):
    x = np.float32(x)
    f = buffer_callback(fragile, executor=factory, nan_on=BrokenExecutor, signature="()->()")
    assert not factory.made
    assert_only_the_guilty_are_lost(f(x), x)
    assert len(factory.made) <= 1 + (2 if x.size <= 64 else 3) * (x < 0).sum()


@pytest.mark.parametrize("recurs", [False, True])
def test_a_loss_in_a_long_batch_is_cleared_in_few_tasks(recurs, factory, monkeypatch):
    tasks, crashes, submit = [], [], Brittle.submit
    monkeypatch.setattr(Brittle, "submit", lambda self, task: tasks.append(1) or submit(self, task))

    def member(x):
        if x < 0 and (recurs or not crashes):
            crashes.append(1)
            Brittle.crash()
        return 2 * x

    x = members(20_000, exit=9000)
    found = jax.vmap(buffer_callback(member, executor=factory, nan_on=BrokenExecutor))(x)
    np.testing.assert_array_equal(found, np.where((x < 0) & recurs, np.nan, 2 * x))
    assert len(tasks) < 500
    assert len(crashes) <= 4


def test_a_factory_of_pebbles_pools():
    pebble, made = pytest.importorskip("pebble"), []

    def make():
        made.append(pebble.ProcessPool(1, context=quick_processes()))
        if len(made) == 1:
            made[0].schedule = broken
        return made[-1]

    def broken(task):
        (future := concurrent.futures.Future()).set_exception(BrokenExecutor())
        return future

    f = buffer_callback(simulators.fragile, executor=make, nan_on=BrokenExecutor)
    assert_only_the_guilty_are_lost(jax.vmap(f)(members(3)), members(3))
    assert not made[0].active
    made[1].stop()
    made[1].join()


def test_a_vectorised_batch_is_one_member(factory):
    f = buffer_callback(fragile, executor=factory, nan_on=Exception, vmap_method="expand_dims")
    assert np.isnan(jax.vmap(f)(members(3, exit=1))).all()


def test_threads_share_a_pool_that_breaks(factory):
    f = jax.jit(jax.vmap(buffer_callback(fragile, executor=factory, nan_on=BrokenExecutor)))
    batches = [members(60, exit=seed) if seed % 2 else members(60) for seed in range(24)]
    with concurrent.futures.ThreadPoolExecutor(3) as callers:
        for x, found in zip(batches, callers.map(lambda x: run(f, x), batches), strict=True):
            assert_only_the_guilty_are_lost(found, x)


@pytest.mark.parametrize("rule", ["residual", "crashing rule", "differences"])
def test_a_masked_crash_adds_nothing_to_the_gradient(rule, factory):
    f = buffer_callback(lambda k, x: k * fragile(x), executor=factory, nan_on=BrokenExecutor)
    if rule == "residual":
        f.def_fwd(lambda k, x: (k * fragile(x), 2 * x))
        f.def_vjp(lambda primals, cotangent, residual: (residual * cotangent, None), wrt="k")
    elif rule == "crashing rule":
        f.def_vjp(lambda primals, cotangent: (fragile(primals.x) * cotangent, None), wrt="k")
    else:
        f.def_finite_difference(wrt="k")
    x = members(4, exit=2)
    assert jax.grad(lambda k: jnp.nansum(jax.vmap(f, (None, 0))(k, x)))(1.0) == pytest.approx(
        8, 1e-3
    )
    assert np.isnan(jax.grad(lambda k: jnp.sum(jax.vmap(f, (None, 0))(k, x)))(1.0))


def test_without_nan_on_it_is_an_error_and_the_next_call_works(factory):
    f = jax.vmap(buffer_callback(fragile, executor=factory))
    with raises_in_call(CallbackError, "has died.* nan_on=concurrent.futures.BrokenExecutor"):
        run(f, members(9, exit=3))
    assert_only_the_guilty_are_lost(f(members(9)), members(9))


def test_an_executor_that_is_no_factory_stays_broken():
    with Brittle() as pool:
        f = jax.vmap(buffer_callback(fragile, executor=pool, nan_on=Exception))
        for x in (members(9, exit=3), members(9)):
            with raises_in_call(CallbackError, "would recover with a factory"):
                run(f, x)


def test_side_effects_are_not_repeated(factory):
    seen = []
    options = {"executor": factory, "nan_on": BrokenExecutor, "has_side_effect": True}
    f = jax.vmap(buffer_callback(lambda x: fragile(seen.append(x.item()) or x), **options))
    with raises_in_call(CallbackError, "do not run again, since they have side effects"):
        run(f, members(50, exit=30))
    assert -2 in seen
    assert len(seen) == len(set(seen))


def test_a_factory_that_gives_no_working_executor():
    (dead := Brittle()).is_broken = True

    def shut_down():
        (pool := concurrent.futures.ThreadPoolExecutor(1)).shutdown()
        return pool

    for make, message in [
        (lambda: 4, "returned 4. Return a concurrent"),
        (lambda: dead, "has died"),
        (shut_down, "shut down"),
    ]:
        f = buffer_callback(fragile, executor=make, nan_on=Exception)
        for _ in range(2):
            with raises_in_call(CallbackError, f"{message}|one that has failed"):
                run(f, 1.0)


def test_an_executor_that_another_has_shut_down_is_replaced(factory):
    f = buffer_callback(fragile, executor=factory)
    assert f(1.0) == 2
    factory.close()
    assert f(2.0) == 4
