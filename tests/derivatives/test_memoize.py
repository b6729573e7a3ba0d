import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg

from jaxcb import buffer_callback, memoize

from support import assert_close, eager_and_jit, random

SIZE = 5
COUPLING = np.float32(4 * np.eye(SIZE) - np.eye(SIZE, k=1) - 2 * np.eye(SIZE, k=-1))


class Factors:
    def __init__(self, diagonal):
        self.solve = scipy.sparse.linalg.splu(
            scipy.sparse.csc_array(COUPLING + np.diag(diagonal))
        ).solve


@pytest.fixture
def solver():
    alive = weakref.WeakSet()

    @memoize
    def factorize(diagonal):
        alive.add(factors := Factors(diagonal))
        return factors

    solve = buffer_callback(lambda d, b: factorize(d).solve(b), arrays="numpy")
    solve.def_transpose(lambda d, ct: factorize(d).solve(ct, "T"), wrt="b")
    solve.def_jax_jvp(lambda p, t, result: -solve(p.d, t.d * result), wrt="d")
    return lambda d: (solve(d, random(SIZE)) ** 3).sum(), factorize, alive


@eager_and_jit
def test_a_hessian_factorises_once(solver, mode):
    loss, factorize, _ = solver
    expected = jax.hessian(
        lambda d: (jnp.linalg.solve(COUPLING + jnp.diag(d), random(SIZE)) ** 3).sum()
    )
    assert_close(mode(jax.hessian(loss))(random(SIZE)), jax.jit(expected)(random(SIZE)), rtol=1e-3)
    assert factorize.cache_info().misses == 1


def test_a_thousand_gradients_hold_maxsize_factorisations(solver):
    loss, factorize, alive = solver
    gradient = jax.jit(jax.grad(loss))
    for step in range(1000):
        gradient(np.full(SIZE, step, "f4")).block_until_ready()
        assert len(alive) <= 4
    assert factorize.cache_info() == (1000, 1000, 4, 4)
    factorize.cache_clear()
    assert (len(alive), factorize.cache_info()) == (0, (0, 0, 4, 0))


def test_keys_are_bits_shape_and_dtype():
    identity = memoize(maxsize=None)(lambda x: x)
    zeros = np.zeros(4, "f4")
    distinct = [zeros, -zeros, zeros.reshape(2, 2), zeros.view("i4"), zeros + np.nan, 0, 0.0, "0"]
    for value in distinct * 2:
        identity(value)
    assert identity.cache_info()[:2] == (8, 8)
    matrix = np.arange(4).reshape(2, 2)
    assert identity(matrix) is identity(np.asfortranarray(matrix)) is not identity(matrix.T)


def test_the_function_gets_private_copies():
    identity = memoize(lambda x: x)
    array = np.ones(2)
    kept = identity({"a": array})["a"]
    array[0] = 5
    assert kept.tolist() == [1, 1]
    assert kept.flags.writeable


def test_least_recently_used_goes_first():
    f = memoize(2)(lambda x: object())
    first, second = f(1), f(2)
    f(1), f(3)
    assert f(1) is first
    assert f(2) is not second


def test_threads_share_one_computation():
    barrier = threading.Barrier(8)
    slow = memoize(lambda x: (time.sleep(0.05), object())[1])
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda _: (barrier.wait(), slow(np.ones(2)))[1], range(8)))
    assert len(set(results)) == 1


def test_a_failure_is_not_cached():
    answers = iter([0, 1])
    f = memoize(lambda x: x / next(answers))
    with pytest.raises(ZeroDivisionError):
        f(2)
    assert f(2) == 2


@pytest.mark.cpu_only
def test_each_device_has_its_own_values():
    cached = memoize(maxsize=1)(lambda x: x)
    f = buffer_callback(lambda x: cached(x))
    for device in jax.devices()[:2] * 2:
        f(jnp.ones(2, device=device)).block_until_ready()
    assert cached.cache_info() == (2, 2, 1, 2)


@pytest.mark.parametrize("value", [scipy.sparse.eye_array(2), np.array([None]), {1}])
def test_what_cannot_be_compared_is_refused(value):
    with pytest.raises(TypeError, match="cannot compare"):
        memoize(lambda x: x)(value)
