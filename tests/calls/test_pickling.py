import copy
import dataclasses
import functools
import inspect
import pickle
import subprocess
import sys
import threading

import jax
import numpy as np
import pytest

from jaxcb import buffer_callback, memoize

duplicators = pytest.mark.parametrize(
    "duplicate",
    [copy.copy, copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))],
    ids=["copy", "deepcopy", "pickle"],
)


@buffer_callback
def double(x):
    return 2 * x


@memoize
def triple(x):
    return 3 * x


@dataclasses.dataclass(eq=False)
class Scaler:
    factor: float

    @buffer_callback
    def scale(this, x):
        return this.factor * x


@duplicators
@pytest.mark.parametrize("function", [double, triple, Scaler.scale])
def test_a_decorated_function_goes_by_its_name(duplicate, function):
    assert duplicate(function) is function


def test_a_method_follows_the_copy_of_its_object():
    original = Scaler(2.0).scale
    for duplicate in (copy.deepcopy(original), pickle.loads(pickle.dumps(original))):
        duplicate.__self__.factor = 5.0
        assert (original(1.0), duplicate(1.0)) == (2, 5)


@duplicators
@pytest.mark.parametrize("wrap", [buffer_callback, memoize])
def test_one_without_a_name_goes_by_value(duplicate, wrap):
    assert duplicate(wrap(np.negative))(1.0) == -1


def test_deepcopy_always_works():
    class Locked:
        def __init__(self):
            self.lock = threading.Lock()

        def __call__(self, x):
            return -x

    for function in (lambda x: -x, functools.partial(np.multiply, -1), Locked()):
        assert copy.deepcopy({"f": buffer_callback(function, 0)})["f"](1.0) == -1


class Model:
    def __init__(self, factor):
        self.factor = factor
        self.callback = buffer_callback(self.scale)
        self.callback.def_transpose(self.scale)

    def scale(self, x):
        return self.factor * x


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_the_copy_of_a_model_has_a_callback_of_its_own(duplicate):
    original = Model(2.0)
    other = duplicate(original)
    other.factor = 5.0
    assert jax.value_and_grad(other.callback)(1.0) == (5, 5)
    assert jax.value_and_grad(original.callback)(1.0) == (2, 2)


def test_a_closure_travels_with_its_options_and_rules():
    cloudpickle = pytest.importorskip("cloudpickle")

    @buffer_callback(static_argnames="n", compute_dtype="f8", signature="(k)->()", arrays="numpy")
    def f(x, n, out):
        assert x.dtype == np.float64
        out[...] = np.sum(x**n)

    f.def_finite_difference(scale=1)
    f.def_vjp(lambda primals, cotangent, n: n * primals.x ** (n - 1) * cotangent)
    for _ in range(2):
        f = pickle.loads(cloudpickle.dumps(f))
    assert (f.__name__, str(inspect.signature(f))) == ("f", "(x, n)")
    for jacobian in (jax.jacfwd, jax.jacrev):
        np.testing.assert_allclose(jacobian(f)(np.float32([1, 2]), 3), [3, 12], 1e-5)


SCRIPT = """
import concurrent.futures, multiprocessing, pickle
import jax, jaxcb, loky, numpy as np

cosine = jaxcb.memoize(lambda x: np.cos(x))

@jaxcb.memoize
def sine(x):
    return np.sin(x)

@jaxcb.buffer_callback
def wave(x, phase, out):
    out[...] = cosine(x) if phase else sine(x)

@wave.def_jax_jvp(wrt="x")
def slope(primals, tangents):
    return (1 - 2 * primals.phase) * wave(primals.x, 1 - primals.phase) * tangents.x

def curvature(f):
    return float(jax.hessian(f)(1.0, 0))

if __name__ == "__main__":
    assert pickle.loads(pickle.dumps(wave)) is wave
    spawn = multiprocessing.get_context("spawn")
    for pool in (loky.ProcessPoolExecutor(1), concurrent.futures.ProcessPoolExecutor(1, spawn)):
        with pool:
            np.testing.assert_allclose(pool.submit(curvature, wave).result(), -np.sin(1), 1e-6)
"""


@pytest.mark.cpu_only
def test_a_script_reaches_worker_processes(tmp_path):
    pytest.importorskip("loky")
    (tmp_path / "script.py").write_text(SCRIPT)
    subprocess.run([sys.executable, "script.py"], cwd=tmp_path, check=True, timeout=200)


def test_a_pickle_of_format_1_keeps_loading():
    stored = (
        b"cjaxcb._base.portable\nrestore\n(cjaxcb.callback\nBufferCallback\n"
        b"(Vversion\nI1\nVmaker\n(cjaxcb.callback\nbuffer_callback\n(cnumpy\nnegative\nNt"
        b"(Varrays\nVnumpy\ndtVsteps\n((Vdef_transpose\n(Vwrt\nNdcnumpy\nnegative\ntldtR."
    )
    assert jax.value_and_grad(pickle.loads(stored))(2.0) == (-2, -1)
    with pytest.raises(ValueError, match=r"format 2.* Upgrade jaxcb"):
        pickle.loads(stored.replace(b"I1", b"I2"))(2.0)


def by_value(value):
    return pickle.loads(pytest.importorskip("cloudpickle").dumps(value))


@pytest.mark.parametrize("wrap", [jax.vmap, jax.jacrev, jax.jit])
@pytest.mark.parametrize("is_fresh", [True, False], ids=["fresh", "unpickled"])
def test_a_transformed_callback_travels_as_a_transformed_function_does(wrap, is_fresh):
    f, x = buffer_callback(lambda x: 3 * x), np.ones(2, np.float32)
    f.def_transpose(lambda cotangent: 3 * cotangent)
    found = by_value(wrap(f if is_fresh else by_value(f)))(x)
    np.testing.assert_array_equal(found, wrap(lambda x: 3 * x)(x))


def test_a_wrapper_of_a_memoized_function_travels():
    square = memoize(lambda x: x * x)
    assert by_value(functools.wraps(square)(lambda x: square(x) + 1))(3) == 10


@pytest.mark.parametrize("length", [1, 2, 3])
def test_transposes_that_form_a_cycle_travel(length):
    cycle = [buffer_callback(lambda x: 3 * x) for _ in range(length)]
    for f, transpose in zip(cycle, [*cycle[1:], cycle[0]], strict=True):
        f.def_transpose(transpose)
    f = by_value(by_value(cycle[0]))
    assert (
        jax.hessian(lambda x: f(x) ** 2)(1.0) == jax.hessian(lambda x: cycle[0](x) ** 2)(1.0) == 18
    )
