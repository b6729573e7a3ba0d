"""The function keeps an array beyond the call."""

import gc
import logging
import sys
import threading
import weakref

import jax
import numpy as np
import pytest
import scipy.integrate

from jaxcb import CallbackError, buffer_callback

from support import assert_close, raises_in_call, random, run, start_script

WAYS_TO_KEEP = {
    "itself": lambda x: x,
    "slice": lambda x: x[1:],
    "view of a view": lambda x: x.reshape(2, -1).T[1:],
    "strided": lambda x: np.lib.stride_tricks.as_strided(x, (2,), (8,)),
    "dlpack": np.from_dlpack,
    "frombuffer": np.frombuffer,
}


def overwrite_xlas_memory():
    for _ in range(3):
        run(jax.jit(lambda x: buffer_callback(lambda x: x * 0)(x * 0)), random(1000))


@pytest.mark.cpu_only
@pytest.mark.parametrize("way", WAYS_TO_KEEP)
def test_it_is_an_error_and_the_array_leaves_xlas_memory(way):
    kept, ranges = [], []

    @buffer_callback
    def keeper(x, y, out):
        kept.append(WAYS_TO_KEEP[way](y))
        ranges.append(range(y.ctypes.data, y.ctypes.data + y.nbytes))
        out[...] = x

    x = random(1000)
    with raises_in_call(CallbackError, r"keeper kept a reference to y.*copy_inputs.*\.copy\(\)"):
        run(jax.jit(lambda x: keeper(x, x + 1)), x)
    overwrite_xlas_memory()
    assert kept[0].ctypes.data not in ranges[0]
    np.testing.assert_array_equal(kept[0], WAYS_TO_KEEP[way](np.array(x + 1)))


def test_a_kept_out_on_every_platform_and_the_next_call_works():
    kept = []

    @buffer_callback
    def f(x, out):
        out[...] = x
        if not kept:
            kept.append(out[1:])

    with raises_in_call(CallbackError, "kept a reference to out"):
        run(f, random(3))
    assert_close(f(random(3)), random(3))


@pytest.mark.cpu_only
def test_a_memoryview_is_released():
    kept = []
    with raises_in_call(CallbackError, "kept a reference to x"):
        run(buffer_callback(lambda x: (kept.append(memoryview(x)), x + 1)[1]), random(3))
    with pytest.raises(ValueError, match="released"):
        kept[0][0]


@pytest.mark.cpu_only
def test_a_capsule_is_found():
    kept = []
    f = buffer_callback(lambda x: (kept.append(x.__dlpack__(max_version=(1, 0))), x + 1)[1])
    with raises_in_call(CallbackError, "kept a reference to x"):
        run(f, random(3))


@pytest.mark.cpu_only
def test_a_large_kept_array_is_emptied_and_not_copied():
    kept = []
    with raises_in_call(CallbackError, "kept a reference"):
        run(buffer_callback(lambda x: (kept.append(x), x)[1]), np.ones(2**25, "f4"))
    assert kept[0].size == 0


@pytest.mark.cpu_only
def test_an_array_kept_by_a_failing_function():
    kept = []
    with raises_in_call(ZeroDivisionError, None):
        run(
            jax.jit(lambda x: buffer_callback(lambda x: kept.extend([x, x[1:]]) or 1 / 0)(x + 1)),
            random(1000),
        )
    overwrite_xlas_memory()
    assert_close(kept, [random(1000) + 1, random(1000)[1:] + 1])


@pytest.mark.cpu_only
def test_a_weak_reference_dies_with_the_call():
    references = []
    run(buffer_callback(lambda x: (references.append(weakref.ref(x)), x + 1)[1]), random(3))
    assert references[0]() is None


@pytest.mark.parametrize("allocations", [0, 20_000])
def test_a_garbage_cycle_is_no_error_and_costs_no_full_collection_per_call(allocations):
    @buffer_callback
    def cyclic(x, out):
        cycle = [x[1:], out]
        cycle.append(cycle)
        # Enough of these make Python promote the cycle to an older generation.
        cycle.append([[] for _ in range(allocations)])
        np.negative(x, out=out)

    x = random((100, 3))
    run(jax.vmap(cyclic), x)
    count, result = full_collections_of(jax.vmap(cyclic), x)
    assert_close(result, -x)
    # With many allocations, Python starts some by itself.
    assert count <= (25 if allocations else 2)


class Solver:
    def remember(self, value):
        self.history = [value]


def closure_over(value):
    def right_hand_side():
        return value

    return right_hand_side


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("keep", "find"),
    [
        (lambda x: (solver := Solver(), solver.remember(x))[0], lambda kept: kept.history[0]),
        (lambda x: closure_over(x[:]), lambda kept: kept()),
        (lambda x: logging.makeLogRecord({"args": (x[:],)}), lambda kept: kept.args[0]),
    ],
)
def test_an_array_inside_another_object_is_found(keep, find):
    kept = []
    with raises_in_call(CallbackError, "kept a reference to x"):
        run(buffer_callback(lambda x: (kept.append(keep(x)), x + 1)[1]), x := random(3))
    assert not np.shares_memory(find(kept[0]), np.asarray(x))
    np.testing.assert_array_equal(find(kept[0]), x)


@pytest.mark.cpu_only
def test_the_search_covers_every_module_that_the_suite_imports(request, monkeypatch):
    gc.unfreeze()
    request.addfinalizer(gc.freeze)
    keep = lambda x: monkeypatch.setattr(scipy.integrate, "kept", x[:], raising=False)  # noqa: E731
    with raises_in_call(CallbackError, "kept a reference to x"):
        run(buffer_callback(lambda x: keep(x) or x + 1), x := random(3))
    assert not np.shares_memory(scipy.integrate.kept, np.asarray(x))


def test_a_frame_that_only_a_debugger_holds():
    sessions = ["c", "n\np x\nn\nc", "r\nc", "up\ndown\nc"]
    code = """
        def helper(x):
            breakpoint()
            return 2 * x
        def f(x, out):
            out[...] = helper(x)
        for _ in range(4):
            assert jaxcb.buffer_callback(lambda x, out: f(x, out))(1.0) == 2
    """
    process = start_script(code, stdin=True, JAX_PLATFORMS="cpu")
    output, errors = process.communicate("\n".join(sessions) + "\n", timeout=100)
    assert process.returncode == 0, output + errors


def full_collections_of(function, *args):
    before = gc.get_stats()[2]["collections"]
    result = run(function, *args)
    return gc.get_stats()[2]["collections"] - before, result


@pytest.mark.cpu_only
def test_overlapping_solves_do_not_each_collect_the_whole_heap():
    def solve(k):
        return scipy.integrate.solve_ivp(lambda t, y: -k * y, (0, 20), [1.0], rtol=1e-6).y[0, -1]

    f = jax.jit(jax.vmap(buffer_callback(solve, vmap_method="parallel")))
    run(f, random(40))
    assert full_collections_of(f, random(40))[0] <= 2


def test_old_garbage_is_collected_once_and_the_collector_stays_on():
    seen = []

    @buffer_callback(inplace="u", result_shape_dtypes="x")
    def f(x, u, out):
        seen.append((gc.isenabled(), getattr(x.flags, "writeable", False)))
        cycle = [x, u, out]
        cycle.append(cycle)
        gc.collect(1)  # The cycle is now in the oldest generation.
        u += x
        np.negative(x, out=out)

    x = random((50, 3))
    count, result = full_collections_of(jax.vmap(f), x, x)
    assert_close(result, (-x, 2 * x))
    assert count <= 3
    assert set(seen) == {(True, False)}


def test_a_frame_that_a_profiler_holds_for_a_moment(monkeypatch):
    held, is_waiting = [], threading.Event()
    sampler = threading.Thread(target=lambda: (is_waiting.wait(30), held.clear()))
    monkeypatch.setattr("jaxcb._safety.lifetime.clear_debugged_frames", is_waiting.set)
    sampler.start()
    assert_close(buffer_callback(lambda x: held.append(sys._getframe()) or -x)(1.0), np.float32(-1))
    sampler.join()
