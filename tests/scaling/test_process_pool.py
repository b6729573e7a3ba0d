"""`jaxcb.ProcessPool`, with members that stop, crash and hang."""

import ctypes
import gc
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
import types
from concurrent.futures import BrokenExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcb
from jaxcb import CallbackError, buffer_callback

from support import assert_close, raises_in_call, run

pytest.importorskip("loky")
pytestmark = [
    pytest.mark.cpu_only,
    pytest.mark.unsanitized,
    pytest.mark.filterwarnings("ignore:.* gave NaN"),
]
LOSSES = (BrokenExecutor, TimeoutError)
STOP, SEGFAULT, HANG = -1, -2, -3


@pytest.fixture(scope="module")
def pool():
    with jaxcb.ProcessPool(2, timeout=0.5) as pool:
        yield pool


def legacy(log=None):
    """A closure, which is sent by value."""

    def member(x):
        if log:
            with open(log, "a") as file:
                print(int(x), file=file)
        if x == STOP:
            ctypes.CDLL(None).exit(0)
        if x == SEGFAULT:
            signal.signal(signal.SIGSEGV, signal.SIG_DFL)
            os.kill(os.getpid(), signal.SIGSEGV)
        if x == HANG:
            ctypes.PyDLL(None).sleep(1000)  # It keeps the GIL.
        return 2 * x

    return member


def has_ended(pid):
    for _ in range(200):
        state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True).stdout
        if state.strip()[:1] in (b"", b"Z"):
            return True
        time.sleep(0.05)
    return False


@pytest.mark.parametrize("has_side_effect", [False, True])
def test_only_the_guilty_members_are_lost_and_none_runs_again(
    has_side_effect, pool, tmp_path, capsys
):
    x, log = np.arange(300, dtype="f4"), tmp_path / "log"
    x[[150, 151, 290]] = STOP, SEGFAULT, HANG
    options = {"nan_on": LOSSES, "has_side_effect": has_side_effect, "progress": True}
    f = buffer_callback(legacy(log), executor=pool, signature="()->()", **options)
    np.testing.assert_array_equal(f(x.reshape(3, 100)).ravel(), np.where(x < 0, np.nan, 2 * x))
    runs = list(map(int, log.read_text().split()))
    assert sorted(n for n in runs if n < 0 or has_side_effect) == sorted(
        x[(x < 0) | has_side_effect]
    )
    assert "failed=3" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("how", "kind", "text"),
    [
        (STOP, BrokenExecutor, "EXIT"),
        (SEGFAULT, BrokenExecutor, "SEGV"),
        (HANG, TimeoutError, "=0.5 s"),
    ],
)
def test_without_nan_on_the_error_names_the_member(how, kind, text, pool):
    f = jax.vmap(buffer_callback(legacy(), executor=pool))
    with raises_in_call(kind, f"{text}.* nan_on={kind.__name__}"):
        run(f, np.float32([1, 2, how]))
    with pytest.raises(Exception, match="on batch element 2"):
        run(f, np.float32([1, 2, how]))
    assert f(jnp.ones(2)).tolist() == [2, 2]


def test_the_limit_is_for_each_member_and_leaves_out_imports(pool):
    class SlowToLoad:
        def __reduce__(self):
            return time.sleep, (0.6,)

    slow = SlowToLoad()

    def member(x):
        time.sleep(0.15 * (x > 0))
        return x if slow is None else -x

    x = np.float32([0] * 100 + [1] * 8 + [0] * 400)
    assert_close(jax.vmap(buffer_callback(member, executor=pool))(x), x)


def test_the_programs_of_a_late_member_end(pool, tmp_path):
    def member(x):
        subprocess.run(f"sleep 1000 & echo $! > {tmp_path}/pid; wait", shell=True)

    assert np.isnan(buffer_callback(member, executor=pool, nan_on=TimeoutError)(1.0))
    assert has_ended(int((tmp_path / "pid").read_text()))


@pytest.mark.parametrize("rule", ["residual", "differences"])
def test_a_masked_loss_adds_nothing_to_a_gradient(rule, pool):
    member = legacy()
    f = buffer_callback(lambda k, x: k * member(x), executor=pool, nan_on=LOSSES)
    if rule == "residual":
        f.def_fwd(lambda k, x: (k * member(x), 2 * x))
        f.def_vjp(lambda primals, cotangent, residual: (residual * cotangent, None), wrt="k")
    else:
        f.def_finite_difference(wrt="k")
    x = np.float32([1, STOP, 3])
    assert_close(
        jax.grad(lambda k: jnp.nansum(jax.vmap(f, (None, 0))(k, x)))(1.0), np.float32(8), 1e-3
    )


def test_it_is_an_executor(pool):
    class Own(Exception):
        pass

    def fail():
        raise Own

    assert list(pool.map(lambda n: n * n, range(4))) == [0, 1, 4, 9]
    assert pool.submit(lambda: threading.current_thread() is threading.main_thread()).result()
    assert isinstance(pool.submit(fail).exception(), Own)
    assert isinstance(pool.submit(os._exit, 0).exception(), BrokenExecutor)
    assert isinstance(pool.submit(time.sleep, 1000).exception(), TimeoutError)


def test_a_worker_that_dies_while_it_is_idle_costs_nothing(pool):
    os.kill(pid := pool.submit(os.getpid).result(), signal.SIGKILL)
    assert pool.submit(os.getpid).result() != pid


def test_a_function_that_cannot_reach_a_worker_is_an_error_and_not_nan(pool, monkeypatch):
    module, lock = types.ModuleType("only_here"), threading.Lock()
    exec("def double(x): return 2 * x", vars(module))
    monkeypatch.setitem(sys.modules, "only_here", module)
    for function, text in [
        (module.double, "only_here.* fails before any element has run"),
        (lambda x: x + lock.locked(), "must be picklable"),
    ]:
        with raises_in_call(CallbackError, text):
            run(jax.vmap(buffer_callback(function, executor=pool, nan_on=Exception)), jnp.ones(3))


def test_a_pool_that_is_dropped_leaves_no_process():
    pool = jaxcb.ProcessPool(1)
    pids = pool.submit(lambda: (os.getpid(), os.getppid())).result()
    del pool
    gc.collect()
    assert all(map(has_ended, pids))


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_a_script_with_no_guard_and_a_hung_member_leaves_no_process(ending, tmp_path):
    code = """
        import ctypes, signal, subprocess
        signal.signal(signal.SIGINT, signal.default_int_handler)
        print("script", flush=True)

        @jaxcb.buffer_callback(executor=jaxcb.ProcessPool(1))
        def hang(x):
            print(os.getpid(), os.getppid(), subprocess.Popen(["sleep", "1000"]).pid, flush=True)
            ctypes.PyDLL(None).sleep(1000)

        try:
            hang(1.0).block_until_ready()
        except KeyboardInterrupt:
            print("stopped")
    """
    script = tmp_path / "script.py"
    script.write_text("import os, jaxcb\n" + textwrap.dedent(code))
    process = subprocess.Popen(
        [sys.executable, script], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )
    assert process.stdout.readline() == "script\n"
    pids = process.stdout.readline().split()
    process.send_signal(ending)
    output, _ = process.communicate(timeout=60)
    assert output == ("stopped\n" if ending == signal.SIGINT else "")
    assert [has_ended(pid) for pid in pids] == [True] * 3


@pytest.mark.parametrize(
    "options",
    [{"workers": 0}, {"workers": 1.5}, {"timeout": -1}, {"timeout": "1"}, {"timeout": np.nan}],
)
def test_bad_options(options):
    with pytest.raises((TypeError, ValueError), match=f"ProcessPool: got {next(iter(options))}="):
        jaxcb.ProcessPool(**options)


def test_without_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "loky", None)
    with pytest.raises(ImportError, match="Install jaxcb's extra processes"):
        jaxcb.ProcessPool()
