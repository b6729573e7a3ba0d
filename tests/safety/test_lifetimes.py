"""Queued work, exit, memory and caches."""

import gc
import sys
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import serialize_executable

import jaxcb
from jaxcb import buffer_callback

from support import Type, random, run, run_forked, run_script

SLOW_INPUT = """
    slow = jax.jit(lambda x: jax.lax.fori_loop(0, 30, lambda i, x: x @ x / 600, x))
    ones = jnp.ones((600, 600))
    slow = slow.lower(ones).compile()  # It outlasts jax.clear_caches.
"""


def test_dropping_the_function_while_work_is_queued():
    code = """
    for place, call in enumerate([
        lambda fn, x: jaxcb.buffer_callback(fn)(x),
        lambda fn, x: jax.jit(jaxcb.buffer_callback(fn))(x),
        lambda fn, x: jax.vmap(jaxcb.buffer_callback(fn))(x),
        lambda fn, x: jaxcb.pure_callback(fn, x, x),
        lambda fn, x: jaxcb.buffer_callback(fn)(x[0]),
        lambda fn, x: jax.jit(lambda y: y + 0, donate_argnums=0)(jaxcb.buffer_callback(fn)(x[0])),
    ]):
        x = slow(slow(slow(ones)))
        results = [call(lambda x, k=[k]: x + k[0], x) for k in range(2)]
        jax.clear_caches(), gc.collect()
        assert np.allclose([*map(np.mean, map(np.asarray, results))], [1, 2], rtol=1e-3), place
    """
    run_forked(SLOW_INPUT + code)


@pytest.mark.parametrize(
    "options",
    [
        "",
        "has_side_effect=True",
        pytest.param("vmap_method='parallel'", marks=pytest.mark.exhaustive),
    ],
)
def test_exit_with_work_queued(options):
    code = f"""
    f = jaxcb.buffer_callback(lambda x: (time.sleep(0.0002), x + 0)[1], {options})
    program = jax.jit(lambda x: jax.vmap(f)(x))
    results = [program(slow(ones)) for _ in range(3)]
    results[0].block_until_ready()
    """
    run_script(SLOW_INPUT + code)


def test_exit_while_a_daemon_thread_is_in_a_call():
    run_script("""
        f = jaxcb.buffer_callback(lambda x: (time.sleep(0.001), x + 0)[1])
        loop = jax.jit(lambda x: jax.lax.fori_loop(0, 10**8, lambda i, x: f(x), x))
        loop = loop.lower(1.0).compile()
        threading.Thread(target=loop, args=(1.0,), daemon=True).start()
        time.sleep(0.3)
    """)


@pytest.mark.parametrize(
    "call",
    [
        lambda fn, x: buffer_callback(fn)(x),
        lambda fn, x: jax.jit(buffer_callback(fn))(x),
        lambda fn, x: jax.jit(lambda x: jaxcb.pure_callback(fn, x, x))(x),
        lambda fn, x: jax.vmap(buffer_callback(fn))(x),
        lambda fn, x: jaxcb.pure_callback(fn, x, x),
        lambda fn, x: jax.grad(lambda x: _linear(fn)(x).sum())(x),
        lambda fn, x: jax.jit(jax.grad(lambda x: _with_vjp(fn)(x).sum()))(x),
        lambda fn, x: jax.grad(lambda x: _with_vjp(fn)(x).sum())(x),
    ],
)
def test_fresh_closures_are_released(call):
    references = []
    for _ in range(4):
        payload = np.ones(3, "f4")
        references.append(weakref.ref(payload))
        run(call, _scaling_by(payload), random(3))
    del payload
    for _ in range(2):
        run(jax.jit(lambda x: x + 1), 1.0)  # JAX lets go of finished work on a later call.
        gc.collect()
    assert sum(reference() is not None for reference in references) <= 1


def _scaling_by(payload):
    return lambda x: x * float(payload[0])


def _linear(fn):
    f = buffer_callback(fn)
    f.def_transpose(fn)
    return f


def _with_vjp(fn):
    f = buffer_callback(fn)
    f.def_vjp(lambda primals, cotangent: fn(cotangent))
    return f


@pytest.mark.cpu_only
@pytest.mark.unsanitized
def test_large_closures_leave_no_memory_and_no_executable():
    pytest.importorskip("resource")
    code = """
        import resource
        def call(wrap):
            payload = np.ones(2**21, "u1")
            f = jaxcb.buffer_callback(lambda x, out: np.add(x, payload[0], out=out))
            assert wrap(f)(np.float32(1)).item() == 2
        def peak():
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        call(jax.jit)
        before = peak()
        for wrap in [jax.jit, lambda f: f] * 40:
            call(wrap)
        assert len(jax.devices()[0].client.live_executables()) < 20
        print((peak() - before) / (2**20 if sys.platform == "darwin" else 2**10))
    """
    assert float(run_script(code, JAX_PLATFORMS="cpu")) < 50


@pytest.fixture
def compilations():
    events = []

    def listen(event, duration, **details):
        events.extend([event] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


class Scaler:
    def scale(self, x):
        return 2 * x


def test_calling_again_never_recompiles(compilations):
    def function(x, n=0):
        return x + n

    f, x, scaler = _with_vjp(function), random(3), Scaler()
    static, handle = buffer_callback(function, static_argnames="n"), np.float32([1])[0]
    calls = [
        lambda: f(x),
        lambda: jax.vmap(f)(x),
        lambda: jax.grad(lambda x: f(x).sum())(x),
        lambda: static(x, handle),
        lambda: jaxcb.pure_callback(function, Type((3,), "f4"), x),
        lambda: jaxcb.pure_callback(scaler.scale, x, x),
        lambda: jaxcb.pure_callback(np.sin, x, x),
        lambda: jax.vmap(lambda x: jaxcb.pure_callback(function, x, x, vmap_method="sequential"))(
            x
        ),
    ]
    for call in calls:
        compilations.clear()
        run(call)
        assert compilations
        compilations.clear()
        gc.collect()
        run(call)
        assert not compilations


def test_calls_leave_reference_counts_flat():
    handle = object()
    function = lambda x, handle, out: np.negative(x["a"], out=out)  # noqa: E731
    f = buffer_callback(function, static_argnames="handle")
    program, x = jax.jit(jax.vmap(lambda x: f({"a": x}, handle))), random(1000)

    def counts():
        run(program, x)
        return [sys.getrefcount(item) for item in (handle, function, x.dtype)]

    counts()
    assert counts() == counts()


def test_the_persistent_cache_hits_and_runs_this_processs_function(tmp_path):
    code = """
        import hashlib
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        hits = []
        jax.monitoring.register_event_listener(lambda e, **_: hits.append("cache_hits" in e))
        offset, x = float(os.environ["OFFSET"]), np.float32(1)
        def add(x):
            return np.asarray(x) + np.float32(offset)
        program = jax.jit(lambda x: jaxcb.pure_callback(add, x, x))
        assert program(x).item() == 1 + offset
        print(sum(hits), hashlib.sha256(program.lower(x).as_text().encode()).hexdigest())
    """
    outputs = [
        run_script(code, JAX_COMPILATION_CACHE_DIR=str(tmp_path), OFFSET=offset).split()
        for offset in "12"
    ]
    (_, first_program), (hits, second_program) = outputs
    assert first_program == second_program
    if jax.__version_info__ >= (0, 12):  # JAX 0.10 stores no program that has a callback.
        assert int(hits) == 1


def test_namesakes_in_one_program_are_told_apart():
    callbacks = [buffer_callback(lambda x, k=(k,): x + k[0]) for k in range(5)]
    for _ in range(2):
        program = jax.jit(lambda x, callbacks=callbacks: [f(x) for f in callbacks])
        assert jnp.stack(program(0.0)).tolist() == [*range(5)]
        callbacks = [buffer_callback(lambda x, f=f: f.__wrapped__(x)) for f in callbacks]


def test_export_and_serialisation_are_refused():
    f = jax.jit(buffer_callback(lambda x: -x))
    with pytest.raises(NotImplementedError, match="callback"):
        jax.export.export(f)(1.0)
    with pytest.raises(NotImplementedError, match="callback"):
        jax.export.export(f, platforms=["cpu", "tpu"])(1.0)
    with pytest.raises((TypeError, ValueError, AttributeError), match=r"(?i)callback"):
        serialize_executable.serialize(f.lower(1.0).compile())


class Method:
    @buffer_callback
    def run(self, x):
        return x * 1


class Shaped:
    @buffer_callback(result_shape_dtypes=lambda self, x: x)
    def run(self, x):
        return x * 1


class Owner:
    def __init__(self):
        self.callback = buffer_callback(self.function, static_argnames="owner")

    def function(self, x, owner):
        return x * 1

    def run(self, x):
        return self.callback(x, self)


@pytest.mark.parametrize("kind", [Method, Shaped, Owner])
@pytest.mark.parametrize("transform", [lambda f: f, jax.vmap], ids=["eager", "vmap"])
def test_an_eager_call_does_not_keep_its_static_object(kind, transform):
    model = kind()
    run(transform(model.run), jnp.ones(3))
    reference, model = weakref.ref(model), None
    gc.collect(), gc.collect()
    assert reference() is None


def test_a_static_object_outlives_its_queued_call():
    code = """
    class Offset:
        value = 2
    f = jaxcb.buffer_callback(lambda x, offset: x + offset.value, static_argnames="offset")
    x = slow(slow(slow(ones)))
    results = [f(x, Offset()), jax.vmap(lambda x: f(x, Offset()))(x)]
    gc.collect()
    assert all(np.allclose(result, 3, rtol=1e-3) for result in results)
    """
    run_forked(SLOW_INPUT + code)


@pytest.mark.cpu_only
def test_a_forked_child_does_not_wait_for_its_parents_call():
    code = """
        running, may_end = threading.Event(), threading.Event()
        f = jaxcb.buffer_callback(lambda x: (running.set(), may_end.wait(), x * 1)[2])
        threading.Thread(target=f, args=(1.0,)).start()
        running.wait()
        if (pid := os.fork()) == 0:
            signal.alarm(20)  # Exit waits for running calls for longer than this.
            sys.exit()
        status = os.waitpid(pid, 0)[1]
        may_end.set()
        assert not (os.WIFSIGNALED(status) and os.WTERMSIG(status) == signal.SIGALRM)
    """
    run_script("\n        import signal" + code)


def test_a_collection_frees_a_finished_call_and_asks_jax_nothing_itself():
    code = """
    import weakref
    from jaxcb._primitive import programs
    class Offset:
        value = 2
    f = jaxcb.buffer_callback(lambda x, offset: x + offset.value, static_argnames="offset")
    offset = Offset()
    f(ones, offset).block_until_ready()
    f(slow(slow(ones)), offset).block_until_ready()
    # JAX 0.12 ends a program with a callback before it returns, so that one may not be queued.
    programs.keep_while_queued(offset, (None, slow(ones)))
    reference, offset, asked = weakref.ref(offset), None, []
    programs._queued[-1][0].block_until_ready()
    sys.setprofile(lambda frame, event, function: asked.append(frame.f_code.co_name))
    gc.collect()
    sys.setprofile(None)
    assert "_before_collection" in asked and "_drop_finished" not in asked, asked
    assert reference() is None
    """
    run_forked(SLOW_INPUT + code)
