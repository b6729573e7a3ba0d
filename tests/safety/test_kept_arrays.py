"""The function keeps an array beyond the call."""

import gc
import weakref

import jax
import numpy as np
import pytest

from jaxcb import CallbackError, buffer_callback

from support import assert_close, raises_in_call, random, run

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
    with raises_in_call(CallbackError, r"keeper kept a reference to y.*\.copy\(\).*memoize"):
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
    before = gc.get_stats()[2]["collections"]
    assert_close(jax.vmap(cyclic)(x), -x)
    assert gc.get_stats()[2]["collections"] - before <= 2
    assert gc.isenabled()
