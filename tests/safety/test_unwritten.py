"""The function forgets `out`, or writes where it should not."""

import ctypes

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

import jaxcb
from jaxcb import CallbackError, buffer_callback

from support import Type, assert_close, eager_and_jit, raises_in_call, random, run, run_script


def rebinds(x, out):
    out = x + x  # noqa: F841


@pytest.mark.cpu_only
@eager_and_jit
@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("dtype", ["f2", "bfloat16", "f4", "f8", "c8", "i1", "i4", "u8", "bool"])
def test_a_rebound_out(mode, dtype):
    with raises_in_call(CallbackError, r"rebinds never wrote to out.*only rebinds the name"):
        run(mode(buffer_callback(rebinds)), jnp.ones(10, dtype))


@pytest.mark.cpu_only
@pytest.mark.parametrize("dtype", ["f4", "i4", "bool"])
def test_a_forgotten_scalar(dtype):
    with raises_in_call(CallbackError, "never wrote to out"):
        run(buffer_callback(rebinds), jnp.ones((), dtype))


@pytest.mark.cpu_only
def test_one_forgotten_leaf_of_one_element():
    @buffer_callback(result_shape_dtypes={"a": "x", "b": "x"})
    def f(x, out):
        out["a"][...] = x
        if x != 2:
            out["b"][...] = x

    with pytest.raises(jax.errors.JaxRuntimeError, match=r"(?s)element 2.*wrote to out\['b'\]"):
        run(jax.vmap(f), jnp.arange(4.0))


@pytest.mark.parametrize("dtype", ["u1", "i2", "f2", "bfloat16"])
def test_debug_looks_at_types_with_few_bits(dtype):
    f = buffer_callback(rebinds, arrays="numpy")
    with jaxcb.debug(), raises_in_call(CallbackError, "never wrote to out"):
        run(f, jnp.ones((), dtype))


@pytest.mark.cpu_only
@pytest.mark.parametrize("dtype", ["u1", "i2", "f2", "i4", "f4"])
@pytest.mark.parametrize("size", [1, 100])
def test_no_false_alarm_even_if_the_result_is_the_mark(dtype, size):
    memory = []

    @buffer_callback
    def unlucky(x, out):
        if not memory:
            memory.append(out.copy())
        out[...] = memory[0]

    assert np.asarray(unlucky(jnp.ones(size, dtype))).tobytes() == memory[0].tobytes()


@pytest.mark.parametrize(
    "function", [lambda x, out: x + 1, lambda x, out: x, lambda x, out: (out.fill(0), 1)[1]]
)
def test_a_stray_return_value(function):
    with raises_in_call(CallbackError, r"returned .* which would be lost"):
        run(buffer_callback(function), random(3))


def test_an_inplace_function_that_returns_a_new_array():
    with raises_in_call(CallbackError, "would be lost"):
        run(buffer_callback(lambda u: u + 1, inplace="u"), random(3))


def test_a_status_does_not_overwrite_a_scalar():
    with raises_in_call(CallbackError, "returned 0, which would be lost"):
        run(buffer_callback(lambda x, out: (out.fill(5), 0)[1]), 1.0)


@pytest.mark.parametrize(
    "write",
    [
        lambda x: x.fill(0),
        lambda x: np.negative(x, out=x),
        lambda x: x.setflags(write=True),
        lambda x: (ctypes.c_float * 3).from_buffer(x),
    ],
)
def test_writing_to_an_input_suggests_inplace(write):
    f = buffer_callback(lambda x, out: write(x), arrays="numpy")
    with pytest.raises(jax.errors.JaxRuntimeError, match="declare it in inplace="):
        run(f, random(3))


def test_debug_catches_code_that_ignores_the_flag_and_repairs_the_input():
    @buffer_callback(order="F", arrays="numpy")
    def factorize(a):
        return scipy.linalg.lapack.sgetrf(a, overwrite_a=True)[0]

    @buffer_callback(arrays="numpy")
    def clear(x):
        ctypes.memset(x.ctypes.data, 0, 4)
        return x

    x = random((3, 3))
    for function, name in [(factorize, "a"), (clear, "x")]:
        with jaxcb.debug(), raises_in_call(CallbackError, f"changed its read-only input {name}"):
            run(function, x)
    assert_close(x, random((3, 3)))


def test_debug_applies_to_compiled_code_and_only_in_the_block():
    f = jax.jit(
        buffer_callback(lambda x: (ctypes.memset(x.ctypes.data, 0, 4), x)[1], arrays="numpy")
    )
    x = jnp.ones(3)
    run(f, x)
    with jaxcb.debug(), raises_in_call(CallbackError, "changed its read-only input x"):
        run(f, x)
    assert f(x).tolist() == [0, 1, 1]


def test_debug_leaves_right_results_alone():
    @buffer_callback(inplace="u", result_shape_dtypes=Type((300,), "u1"))
    def f(u, out):
        u += 1
        out[...] = jaxcb.context().xp.arange(300) % 256

    with jaxcb.debug():
        assert_close(run(f, jnp.zeros(2)), (jnp.arange(300).astype("u1"), jnp.ones(2)))


def test_the_environment_variable():
    code = """
        f = jaxcb.buffer_callback(lambda x: np.asarray(jnp.sin(x)))
        try:
            f(jnp.ones(9)).block_until_ready()
        except jax.errors.JaxRuntimeError as error:
            print(error)
    """
    assert "called JAX" in run_script(code, JAXCB_DEBUG="1")


@pytest.mark.cpu_only
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "tamper",
    [
        lambda a: setattr(a, "shape", (3, 2)),
        lambda a: setattr(a, "shape", (6,)),
        lambda a: setattr(a, "dtype", np.int32),
        lambda a: setattr(a, "dtype", np.uint8),
        lambda a: a.setflags(write=False),
        lambda a: a.setflags(align=False),
    ],
)
def test_changing_an_array_object_affects_no_later_call(tamper):
    @buffer_callback
    def f(x, out):
        assert [(a.shape, a.dtype, a.flags.aligned) for a in (x, out)] == [((2, 3), "f4", True)] * 2
        np.negative(x, out=out)
        tamper(x), tamper(out)

    x = random((4, 2, 3))
    for _ in range(2):
        assert_close(jax.vmap(f)(x), -x)
