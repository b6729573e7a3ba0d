import ctypes
import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg.cython_blas
import scipy.linalg.cython_lapack
from jax.sharding import PartitionSpec as P

from jaxcb import CallbackError, buffer_callback, check, native_callback

from support import JAX_ERRORS, Type, assert_close, eager_and_jit, raises_in_call, random, run

pytestmark = pytest.mark.cpu_only


def numba_multiply_add():
    numba = pytest.importorskip("numba")
    pointer = numba.types.CPointer

    @numba.cfunc(numba.void(pointer(numba.float32), pointer(pointer(numba.float32))))
    def multiply_add(out, inputs):
        out[0] = inputs[0][0] * inputs[1][0] + inputs[2][0]

    return multiply_add


@pytest.mark.parametrize(
    "source",
    [
        "library",
        "cython_module",
        pytest.param("pybind11_module", marks=pytest.mark.exhaustive),
        "numba",
    ],
)
def test_multiply_add(source, request):
    def target():
        return (
            numba_multiply_add()
            if source == "numba"
            else request.getfixturevalue(source).multiply_add
        )

    f = native_callback(target(), dtypes=np.float32)
    gc.collect()
    assert f(2.0, 3, 4.0) == jax.jit(f)(2.0, 3.0, 4.0) == 10
    x, y = random((4, 3)), random(4)
    nested = jax.vmap(jax.vmap(f, (0, None, None)), (0, 0, None))
    assert_close(jax.jit(nested)(x, y, 1.0), x * y[:, None] + 1)


def test_several_results(library):
    f = native_callback(library.sum_and_difference, [Type((), "f4")] * 2, dtypes="f4")
    assert_close(jax.vmap(f)(random(3), jnp.ones(3)), [random(3) + 1, random(3) - 1])


@eager_and_jit
@pytest.mark.parametrize("method", ["sequential", "expand_dims", "parallel"])
def test_arguments_with_a_size_a_null_and_a_transpose(library, mode, method):
    scale = native_callback(
        library.scale,
        dtypes=np.float64,
        compute_dtype=np.float64,
        arguments=lambda x, factor, out: (x, factor, out, x.size),
        vmap_method=method,
    )
    scale.def_transpose(scale)
    x = random((2, 3))
    assert_close(mode(jax.vmap(scale, (0, None)))(x, 2.0), 2 * x)
    assert_close(mode(scale)(x, None), x)
    assert_close(mode(jax.jacrev(scale))(x[0], 2.0), 2 * jnp.eye(3))


def test_a_size_is_that_of_the_shard(library):
    copy = native_callback(
        library.scale,
        dtypes=np.float64,
        compute_dtype=np.float64,
        arguments=lambda x, out: (sizes.append(x.size), (x, None, out, x.size))[1],
        signature="()->()",
        vmap_method="expand_dims",
    )
    sizes, x = [], random((8, 1000))
    with jax.set_mesh(jax.make_mesh((4,), ("i",))):
        assert_close(jax.jit(copy)(jax.device_put(x, P("i"))), x)
    assert sizes[-1] == 2000


def test_the_objects_in_arguments_are_kept_alive(library):
    for factor in (lambda: np.array([3.0]), lambda: ctypes.byref(ctypes.c_double(3))):
        f = native_callback(
            library.scale,
            dtypes="f8",
            compute_dtype="f8",
            arguments=lambda x, out, factor=None, make=factor: (x, make(), out, 1),
        )
        compiled = jax.jit(f).lower(2.0).compile()
        del f
        gc.collect()
        litter = [(np.array([9.0]), ctypes.c_double(9)) for _ in range(100)]
        assert compiled(2.0) == 6, litter


def test_integers_of_several_widths_and_a_static_argument(library):
    f = native_callback(
        library.weigh_integers,
        Type((), "i4"),
        dtypes=(),
        static_argnames="last",
        arguments=lambda last, out: (
            -1,
            np.int8(-2),
            3 << 40,
            ctypes.c_int(4),
            True,
            6,
            7,
            last,
            out,
        ),
    )
    assert f(8) == -1 - 4 + 9 + 16 + 5 + 36 + 49 + 64


def test_the_gil_is_not_held(library):
    holds_gil = ctypes.pythonapi.PyGILState_Check
    f = native_callback(
        library.call_predicate, Type((), "i4"), dtypes=(), arguments=lambda out: (holds_gil, out)
    )
    assert (holds_gil(), f()) == (1, 0)


def test_a_status_fails_the_call(library):
    f = native_callback(
        library.require_positive,
        dtypes="f4",
        arguments=lambda x, out: (x, out),
        returns_status=True,
    )
    with pytest.raises(JAX_ERRORS, match=r"(?s)element 1 .*require_positive returned status -7"):
        run(jax.vmap(f), jnp.array([1.0, -1]))
    assert f(2.0) == 2


def test_an_unwritten_result_is_found(library):
    with raises_in_call(CallbackError, "forget never wrote to out"):
        run(native_callback(library.forget, dtypes="f4"), 1.0)


@pytest.mark.parametrize(("method", "overlaps"), [("sequential", False), ("parallel", True)])
def test_calls_overlap_only_if_declared(library, method, overlaps):
    f = native_callback(library.count_overlaps, dtypes="f4", vmap_method=method)
    with jax.set_mesh(jax.make_mesh((4,), ("i",))):
        counts = jax.jit(jax.vmap(f))(jax.device_put(random(40), P("i")))
        assert (counts.max() > 1) == overlaps


def test_lapack_from_scipys_capsules():
    def arguments(a, out):
        size = ctypes.byref(ctypes.c_int(len(a)))
        return b"L", size, a, size, out

    cholesky = native_callback(
        scipy.linalg.cython_lapack.__pyx_capi__["spotrf"],
        Type((), "i4"),
        dtypes=np.float32,
        arguments=arguments,
        inplace="a",
        order="F",
    )
    a = random((5, 3, 3))
    a = a @ a.mT + jnp.eye(3)
    info, factors = jax.jit(jax.vmap(cholesky))(a.at[4].multiply(-1))
    assert info.tolist() == [0, 0, 0, 0, 1]
    assert_close(jnp.tril(factors[:4]), jnp.linalg.cholesky(a[:4]))
    assert "every output is written" in str(check(cholesky, a[0]))


def test_cython_that_demands_a_writable_buffer_gets_a_hint(cython_module):
    f = buffer_callback(lambda x: cython_module.first(x), Type((), "f4"))
    with pytest.raises(JAX_ERRORS, match="declare it in inplace="):
        run(f, random(3))


def takes_float():
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_double)(lambda out, x: None)


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        (
            None,
            {"dtypes": "f8"},
            r"inputs\[0\] has dtype float32, but the C function reads float64",
        ),
        (None, {"dtypes": ("f4", "f4")}, "dtypes covers 2 arguments"),
        (
            None,
            {"arguments": lambda x, out: (x, out, 0.5)},
            "value 2 .* A float goes by value only",
        ),
        (None, {"arguments": lambda x, out: (x, out, "L")}, "value 2 .* neither a pointer"),
        (None, {"arguments": lambda x, out: (x, out) * 17}, "34 values, and at most 32"),
        (None, {"arguments": lambda x: (x,)}, "no parameter `out`"),
        (None, {"platform": "cuda"}, "platform='cuda', but the program is compiled for cpu"),
        (None, {"platform": "tpu"}, "platform='tpu'. Choose"),
        (takes_float(), {}, "parameter 1 of target is a float"),
        (ctypes.CFUNCTYPE(None)(), {}, "null pointer"),
        (np.sin, {}, "for Python code, use buffer_callback"),
        (
            scipy.linalg.cython_lapack.__pyx_capi__["spotrf"],
            {},
            "takes 5 arguments, but would get 2",
        ),
        (scipy.linalg.cython_blas.__pyx_capi__["sdot"], {}, "returns a float"),
    ],
)
def test_mistakes_are_refused_before_anything_runs(library, target, options, message):
    target = library.forget if target is None else target
    with pytest.raises((TypeError, ValueError), match=message):
        jax.jit(native_callback(target, **{"dtypes": "f4"} | options)).lower(random())
