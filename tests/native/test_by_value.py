"""C functions that take and return numbers, and that need work arrays."""

import concurrent.futures
import ctypes
import ctypes.util
import os
import subprocess
from ctypes import c_bool, c_char, c_double, c_float, c_int, c_int8, c_int64, c_uint8, c_void_p

import jax
import numpy as np
import pytest
import scipy.linalg.cython_blas
import scipy.special
import scipy.special.cython_special

from jaxcb import CallbackError, native_callback

from support import Type, assert_close, eager_and_jit, raises_in_call, random, run

pytestmark = pytest.mark.cpu_only

KINDS = {"double": c_double, "float": c_float, "int": c_int, "signed char": c_int8, "long": c_int64}
#: More floats and more integers than have registers, in turns.
MIXED = ["double", "int", "float", "long", "float", "signed char", "double"] * 3
SOURCE = f"""
#include <unistd.h>
double mixed({", ".join(f"{kind} x{i}" for i, kind in enumerate(MIXED))}) {{
  return {" + ".join(f"{i + 1}.0 * x{i}" for i in range(len(MIXED)))};
}}
double floats({", ".join(f"double x{i}" for i in range(10))}, int n) {{ return x8 - x9 * n; }}
float halve(float x) {{ return x / 2; }}
signed char negate(unsigned char x) {{ return -x; }}
long widen(int x) {{ return (long)x << 20; }}
_Bool is_positive(double x) {{ return x > 0; }}
double scaled_sum(char how, int n, double factor, const float* x) {{
  double total = 0;
  while (n--) total += x[n];
  return how == 'N' ? -factor * total : factor * total;
}}
void scale(float by, int n, const float* x, float* out) {{ while (n--) out[n] = by * x[n]; }}
/* The state must be 1, as in a solver's first call. */
float through(float x, volatile float* work, volatile float* same, int* state) {{
  work[1] = x;
  usleep(200);
  return same[0] * (*state)++;
}}
float through_struct(float x, volatile float** holder) {{
  **holder = x;
  usleep(200);
  return **holder;
}}
"""


@pytest.fixture(scope="module")
def c(tmp_path_factory):
    path = tmp_path_factory.mktemp("by_value") / "numbers.so"
    command = [os.environ.get("CXX", "c++"), "-O2", "-shared", "-fPIC", "-xc", "-o", path, "-"]
    subprocess.run(command, input=SOURCE, text=True, check=True)

    def declared(name, returns, *parameters):
        return ctypes.CFUNCTYPE(returns, *parameters)((name, ctypes.CDLL(path)))

    return declared


def bessel(**options):
    jn = ctypes.CDLL(ctypes.util.find_library("m")).jn
    jn.argtypes, jn.restype = (c_int, c_double), c_double
    return native_callback(jn, **options)


@eager_and_jit
@pytest.mark.parametrize("options", [{}, {"vmap_method": "parallel"}, {"compute_dtype": "f8"}])
def test_a_function_of_numbers_broadcasts(mode, options):
    n, x = np.int32([[0], [2]]), random(3)
    assert_close(mode(bessel(**options))(n, x), np.float32(scipy.special.jv(n, x)))


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("options", [{}, {"static_argnums": 0}])
def test_derivatives_scan_and_sharding(options):
    f, x = bessel(**options), random(8, float)
    f.def_finite_difference()
    assert_close(f(2, np.float32(1)), np.float64(scipy.special.jv(2, 1)), 1e-14)
    assert_close(jax.lax.map(jax.grad(lambda x: f(2, x)), x), scipy.special.jvp(2, x), 1e-7)
    sharded = jax.device_put(
        x, jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "i"), jax.P("i"))
    )
    assert_close(jax.jit(lambda x: f(2, x))(sharded), scipy.special.jv(2, x), 1e-13)


@pytest.mark.parametrize("is_constant", [False, True])
def test_more_numbers_than_registers(c, is_constant):
    values = [(-1) ** i * (i + (0.5 if kind[0] in "df" else 2)) for i, kind in enumerate(MIXED)]
    target = c("mixed", c_double, *(KINDS[kind] for kind in MIXED))
    if is_constant:
        found = native_callback(target, arguments=lambda x: (x, *values[1:]))(values[0])
    else:
        found = native_callback(target)(*values)
    assert found == target(*values)
    assert native_callback(c("floats", c_double, *[c_double] * 10, c_int))(*range(10), 3) == -19


def test_the_dtypes_come_from_the_signature(c):
    assert_close(native_callback(c("halve", c_float, c_float))(3), np.float32(1.5))
    assert_close(native_callback(c("negate", c_int8, c_uint8))(3), np.int8(-3))
    assert_close(
        native_callback(c("is_positive", c_bool, c_double))(np.float32([-1, 1])),
        np.array([False, True]),
    )


def test_an_integer_never_wraps_around(c):
    negate, widen = (
        native_callback(c("negate", c_int8, c_uint8)),
        native_callback(c("widen", c_int64, c_int)),
    )
    for x in (256, -1):
        with raises_in_call(CallbackError, "x1 .* type cannot hold"):
            run(negate, x)
    assert widen(-3) == -3 * 2**20
    with raises_in_call(CallbackError, "cannot hold.* jax_enable_x64"):
        run(widen, 2**20)


def test_numbers_beside_pointers(c):
    x = random(3)
    total = native_callback(
        c("scaled_sum", c_double, c_char, c_int, c_double, c_void_p),
        dtypes="f4",
        signature="(),(n)->()",
        arguments=lambda factor, x: (b"N", x.size, factor, x),
    )
    assert_close(total(x, x), -x * x.sum())
    target = c("scale", None, c_float, c_int, c_void_p, c_void_p)
    scale = native_callback(target, dtypes="f4", arguments=lambda x, out: (3, x.size, x, out))
    assert_close(scale(x), 3 * x)


def test_scipys_capsules():
    special, x = scipy.special.cython_special.__pyx_capi__, random(3)
    assert_close(
        native_callback(special["gammainc"])(2, x), np.float32(scipy.special.gammainc(2, x))
    )
    (with_options,) = (
        v for k, v in special.items() if k.endswith("spherical_jn") and '"double' in repr(v)
    )
    assert_close(native_callback(with_options)(1, x), np.float32(scipy.special.spherical_jn(1, x)))
    with pytest.raises(TypeError, match=r"parameter 0 of target, .* is a complex number"):
        native_callback(special["wofz"])

    def arguments(x):
        size, one = (ctypes.byref(c_int(n)) for n in (x.size, 1))
        return size, x, one, x, one

    dot = scipy.linalg.cython_blas.__pyx_capi__["sdot"]
    assert_close(native_callback(dot, dtypes="f4", arguments=arguments)(x), (x * x).sum())


class Pair(ctypes.Structure):
    _fields_ = (("first", c_double), ("second", c_double))


SUM = (c_double, c_char, c_int, c_double, c_void_p)


@pytest.mark.parametrize(
    ("types", "options", "message"),
    [
        ((c_double, Pair), {}, "parameter 0 of target, Pair, is a struct"),
        ((Pair, c_double), {}, "the result of target, Pair, is a struct"),
        ((c_double, ctypes.c_longdouble), {}, "is a long double"),
        ((c_double, c_int), {}, r"x1: float32.* takes it as int32"),
        (
            (c_double, c_double),
            {"vmap_method": "expand_dims"},
            r"float32\[3\].* takes one c_double",
        ),
        ((c_double, c_double), {"result_shape_dtypes": Type((), "i4")}, "returns one c_double"),
        ((c_double, c_double), {"platform": "cuda"}, "in the GPU's memory"),
        (SUM, {"arguments": lambda x: (b"N", 3, 1.0, x)}, "x goes by pointer.* dtypes="),
        (SUM, {"arguments": lambda x: (b"N", 0.5, 1.0, None)}, "0.5, but .* takes one c_int"),
        (SUM, {"arguments": lambda x: (b"N", 2**31, 1.0, None)}, "int32 cannot hold"),
        (
            SUM,
            {"arguments": lambda x: (b"N", 3, x[0], None)},
            "reads a value of x.* Index .* in JAX",
        ),
        (
            SUM,
            {"arguments": lambda x, out: (b"N", 3, 1.0, x)},
            "returns a float, which would be lost",
        ),
    ],
)
def test_what_cannot_be_served_is_refused(c, types, options, message):
    with pytest.raises((TypeError, OverflowError), match=message):
        jax.jit(native_callback(c("scaled_sum", *types), **options)).lower(random(3))


def work_array(x):
    work = np.zeros(2**15, "f4")
    return x, work, work[1:].ctypes.data_as(c_void_p), ctypes.byref(c_int(1))


def ctypes_values(x):
    work = (c_float * 2)()
    return x, work, ctypes.byref(work, 4), ctypes.pointer(c_int(1))


def nested(x):
    return x, ctypes.pointer(ctypes.pointer(c_float()))


@pytest.mark.parametrize("arguments", [work_array, ctypes_values, nested])
def test_calls_that_overlap_have_work_arrays_of_their_own(c, arguments):
    name, count = ("through_struct", 1) if arguments is nested else ("through", 3)
    target = c(name, c_float, c_float, *[c_void_p] * count)
    f = jax.jit(
        native_callback(target, arguments=arguments, signature="()->()", vmap_method="parallel")
    )
    batches = [random(100, seed=seed) for seed in range(4)]
    with concurrent.futures.ThreadPoolExecutor(2) as callers:
        assert_close([*callers.map(lambda x: run(f, x), batches)], batches)


def test_an_array_that_arguments_only_names_is_the_users_own(c):
    work, state = np.zeros(2, "f4"), c_int(1)
    target = c("through", c_float, c_float, *[c_void_p] * 3)
    f = native_callback(target, arguments=lambda x: (x, work, work[1:], ctypes.byref(state)))
    assert [f(3.0), f(3.0)] == [3, 6]
    assert (work[1], state.value) == (3, 3)
