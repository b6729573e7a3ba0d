"""CuPy's ufuncs and kernels as callbacks."""

import copy
import itertools
import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

import jaxcb
from jaxcb import buffer_callback
from jaxcb._lowering import lowering
from jaxcb._tracing import cupy_types

from support import VMAP_METHODS, Type, assert_close, eager_and_jit, random, run, run_script

pytestmark = pytest.mark.usefixtures("stand_in")


@pytest.fixture
def axpy(cupy):
    return cupy.ElementwiseKernel("T a, T x, T y", "T z", "z = a * x + y", "axpy")


@pytest.fixture
def dot(cupy):
    return cupy.ReductionKernel("T x, T y", "T z", "x * y", "a + b", "z = a", "0", "dot")


@pytest.fixture
def launches(stand_in, driver):
    """Runs a function, and returns its result and how many kernels that took. Nothing is copied."""

    def count(function, *args):
        before = driver.count_launches()
        result = run(function, *args)
        assert (stand_in.operations, stand_in.synchronizations) == ([], 0)
        return result, driver.count_launches() - before

    return count


def nested(f):
    return jax.vmap(jax.vmap(f, (0, None, 0)), (None, 0, 0))


@eager_and_jit
def test_an_elementwise_kernel_broadcasts_and_takes_a_batch_in_one_launch(mode, axpy, launches):
    f, args = buffer_callback(axpy), (random(3), random((3, 3), seed=1), random((3, 3, 2, 1)))
    result, count = launches(mode(nested(f)), *args)
    assert_close(result, nested(lambda a, x, y: a * x + y)(*args))
    assert count == 1
    assert_close(mode(f)(2, random(3), 0.5), 2 * random(3) + 0.5)


@pytest.mark.parametrize("options", [{}, {"arrays": "numpy"}, {"vmap_method": "parallel"}])
def test_so_it_does_as_a_platforms_function(axpy, launches, options):
    f = buffer_callback(lambda a, x, y: 1 / 0, **options)
    f.def_platform("cuda")(axpy)
    args = random(3), random((3, 3), seed=1), random((3, 3, 2, 1))
    result, count = launches(jax.jit(nested(f)), *args)
    assert_close(result, nested(lambda a, x, y: a * x + y)(*args))
    assert count == 1
    assert_close(f(2.0, y=random(3), x=random(3, seed=1)), 2 * random(3, seed=1) + random(3))


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("isnan", [jnp.array([1, jnp.nan])]),
        ("sqrt", [jnp.arange(3)]),
        ("abs", [random(3, "c8")]),
        ("add", [random(3, "f2"), 2.0]),
        ("multiply", [jnp.arange(3, dtype="u1"), 3]),
        ("modf", [random(3)]),
        ("frexp", [random(3)]),
    ],
)
def test_a_ufunc_gives_its_own_types(cupy, name, args):
    found = jax.jit(buffer_callback(getattr(cupy, name)))(*args)
    assert_close(found, getattr(jnp, name)(*args), 1e-3)


def test_a_special_function_beside_scipys(cupy):
    import cupyx.scipy.special

    gamma = buffer_callback(scipy.special.gamma)
    gamma.def_platform("cuda")(cupyx.scipy.special.gamma)
    assert_close(gamma(4 * random(3)), scipy.special.gamma(np.asarray(4 * random(3))))


def test_the_types_of_every_ufunc_are_those_that_cupy_picks(cupy):
    import cupyx.scipy.special

    kinds = [*map(np.dtype, ["?", "u1", "i2", "i4", "u8", "f2", "f4", "f8", "c8"]), int, float]
    # CuPy 13 lacks bfloat16, and goes by the value of a Python number.
    is_new = not cupy.__version__.startswith("13.")
    kinds = [*kinds, complex, np.dtype("bfloat16")] if is_new else kinds[:-2]
    values = {**vars(cupy), **vars(cupyx.scipy.special)}.values()
    ufuncs = [f for f in values if isinstance(f, cupy.ufunc) and f.nin <= 2]
    assert len(ufuncs) > 100
    for ufunc in ufuncs:
        for given in itertools.product(kinds, repeat=ufunc.nin):
            args = [kind(1) if isinstance(kind, type) else cupy.empty(0, kind) for kind in given]
            # As in JAX, and unlike in CuPy, a Python float does not widen bfloat16.
            is_apart = float in map(type, args) and "bfloat16" in map(str, given)
            if is_apart or all(isinstance(kind, type) for kind in given):
                continue
            try:
                expected = [y.dtype for y in jax.tree.leaves(ufunc(*args))]
            except TypeError:
                continue
            assert cupy_types.ufunc_loop("f", ufunc, given)[ufunc.nin :] == expected, (ufunc, given)


def test_a_kernel_gives_its_own_types(cupy):
    code = "big = x > n; half = x / 2"
    f = buffer_callback(cupy.ElementwiseKernel("T x, int32 n", "bool big, T half", code))
    x = random(4)
    assert_close(f(x, 1), (x > 1, x / 2))
    with pytest.raises(TypeError, match="n is a traced Python float, but the kernel needs int32"):
        f(x, 1.5)
    with pytest.raises(TypeError, match=r"n is float32, but the kernel needs int32 .*astype"):
        f(x, x)
    with pytest.raises(TypeError, match="x is neither one traced array"):
        f((x, x), 1)

    convert = cupy.ElementwiseKernel("T x", "U y", "y = x")
    assert_close(buffer_callback(convert, Type((), "i4"))(3 * x), (3 * x).astype("i4"))
    with pytest.raises(ValueError, match=r"type letter .* result_shape_dtypes"):
        buffer_callback(convert)(x)


def test_a_kernel_in_double_precision_without_x64(cupy):
    kernel = cupy.ElementwiseKernel("float64 x, float64 a", "float64 y", "y = (x + a) - a")
    assert_close(buffer_callback(kernel, compute_dtype="f8")(random(3), 1e9), random(3))
    with pytest.raises(TypeError, match=r"x is float32, .* needs float64 .* compute_dtype"):
        buffer_callback(kernel)(random(3), 1e9)


@pytest.mark.parametrize("method", VMAP_METHODS)
@pytest.mark.parametrize(
    ("inputs", "code", "twin"),
    [
        ("T x", {"operation": "y = x + i"}, lambda x: x + jnp.arange(3)),
        ("T x", {"operation": "y = x / _ind.size()"}, lambda x: x / 3),
        (
            "T x",
            {"operation": "y = x + AT", "preamble": "#define AT \\\n i"},
            lambda x: x + jnp.arange(3),
        ),
        ("raw T x", {"operation": "y = x[_ind.size() - 1 - i]"}, lambda x: x[::-1]),
    ],
)
def test_a_kernel_that_uses_positions_sees_one_element_at_a_time(cupy, inputs, code, twin, method):
    kernel, x = cupy.ElementwiseKernel(inputs, "T y", **code), random((2, 3))
    f = buffer_callback(kernel, vmap_method=method)
    assert_close(jax.vmap(f)(x), jax.vmap(twin)(x))


def test_raw_parameters(cupy):
    take = cupy.ElementwiseKernel("raw T table, int32 at", "T y", "y = table[at]")
    table, at = random(5), jnp.array([[4, 0], [1, 1]])
    assert_close(buffer_callback(take)(table, at), table[at])
    constant = cupy.asarray(np.asarray(table))
    assert_close(buffer_callback(take, static_argnames="table")(constant, at), table[at])
    evens = cupy.ElementwiseKernel("raw T x", "raw T y", "y[i] = x[2 * i]")
    assert_close(buffer_callback(evens)(table, size=3), table[::2])


@pytest.mark.parametrize("method", VMAP_METHODS)
@pytest.mark.parametrize("options", [{}, {"axis": 0}, {"axis": (-1,), "keepdims": True}])
def test_a_reduction(dot, method, options, launches):
    def batched(f):
        return jax.jit(jax.vmap(jax.vmap(lambda x, y: f(x, y, **options), (0, None)), (None, 0)))

    x, y = random((3, 3, 3)), random((3, 3), seed=1)
    result, count = launches(batched(buffer_callback(dot, vmap_method=method)), x, y)
    assert_close(result, batched(lambda x, y, **options: (x * y).sum(**options))(x, y))
    assert count == (9 if method in ("sequential", "parallel") else 1)


def test_a_reduction_takes_its_axes_from_the_result(dot):
    x = random((2, 3))
    assert_close(buffer_callback(dot)(x, 2, axis=1), 2 * x.sum(1))
    assert_close(buffer_callback(dot, signature="(n),(n)->()")(x, x[0]), x @ x[0])
    for options in ({}, {"axis": 0}, {"axis": 1}, {"axis": 0, "keepdims": True}):
        expected = (x * x).sum(**options)
        assert_close(buffer_callback(dot, expected)(x, x), expected)
    f = buffer_callback(np.vecdot)
    f.def_platform("cuda")(dot)
    assert_close(jax.vmap(f, (0, None))(x, x), x @ x.T)
    with pytest.raises(ValueError, match=r"more than one choice of axes .* axis="):
        buffer_callback(dot, x[0])(random((3, 3)), 1.0)
    with pytest.raises(ValueError, match=r"no choice of axes reduces shape \(2, 3\) to \(4,\)"):
        buffer_callback(dot, random(4))(x, x)
    with pytest.raises(ValueError, match=r"got axis=2 for arguments of shape \(2, 3\)"):
        buffer_callback(dot)(x, x, axis=2)


@pytest.mark.parametrize(
    "way", ["input", "output", "alias", "ufunc", "platform", "platform output"]
)
def test_in_place_with_no_copy(cupy, way, launches):
    add = cupy.ElementwiseKernel("T x, T u", "T v", "v = u + x")
    accumulate = cupy.ElementwiseKernel("T x", "T u", "u += x")
    if way.startswith("platform"):
        f = buffer_callback(lambda x, u: 1 / 0, inplace="u")
        f.def_platform("cuda")(add if way == "platform" else accumulate)
    else:
        function, options = {
            "input": (add, {"inplace": "u"}),
            "output": (accumulate, {"inplace": "u"}),
            "ufunc": (cupy.add, {"inplace": 1}),
            "alias": (cupy.add, {"input_output_aliases": {1: 0}}),
        }[way]
        f = buffer_callback(function, **options)
    x, u = random(3), random((2, 3), seed=1)
    expected, address = u + x, u.unsafe_buffer_pointer()
    result, count = launches(jax.jit(jax.vmap(f, (None, 0)), donate_argnums=1), x, u)
    assert_close(result, expected)
    assert (count, result.unsafe_buffer_pointer()) == (1, address)


def test_a_kernel_reads_the_old_values_of_the_inputs_that_it_overwrites(cupy, launches):
    code = "u = SUM; v = a - b // A comment."
    inputs, preamble = "T a, T b, raw float32 table", "#define SUM a + b + table[1]"
    kernel = cupy.ElementwiseKernel(inputs, "T u, T v", code, preamble=preamble)
    a, b = random(3), random(3, seed=1)
    result, count = launches(buffer_callback(kernel, inplace=("b", "a")), a, b, a)
    assert_close(result, (a + b + a[1], a - b))
    assert count == 1
    reverse = cupy.ElementwiseKernel("raw T x", "T y", "y = x[2 - i]")
    with pytest.raises(TypeError, match="would overwrite its input x"):
        buffer_callback(reverse, inplace="x")(a)


def test_outputs_in_place_come_back_in_the_order_of_inplace(cupy):
    kernel = cupy.ElementwiseKernel("T step", "T u, T v", "u += step; v -= step")
    u, v = random(3), random(3, seed=1)
    assert_close(buffer_callback(kernel, inplace=("v", "u"))(1, u, v), (v - 1, u + 1))


def test_what_cannot_be_launched_is_refused(cupy, dot):
    with pytest.raises(TypeError, match=r"got inplace='x'. Name all of its outputs \(y1, y2\)"):
        buffer_callback(cupy.modf, inplace="x")
    f = buffer_callback(lambda u, x: None, inplace="u")
    f.def_platform("cuda")(cupy.ElementwiseKernel("T x", "T u", "u += x", "accumulate"))
    with pytest.raises(TypeError, match=r"accumulate reads \(x\) and writes \(u\), which"):
        f(random(3), random(3))
    f = buffer_callback(lambda x, y, *, axis: None, Type((), "f4"))
    f.def_platform("cuda")(dot)
    with pytest.raises(TypeError, match="static_argnames='axis'"):
        f(random(3), random(3), axis=0)
    with pytest.raises(TypeError, match=r"cannot run on the host.*def_platform\('cuda'\)"):
        buffer_callback(cupy.sqrt, arrays="numpy")


def test_rules(cupy, axpy, dot):
    f = buffer_callback(axpy)
    f.def_jvp(lambda p, t: t.a * p.x + p.a * t.x + t.y)
    f.def_vjp(lambda p, cotangent: (cotangent * p.x, cotangent * p.a, cotangent))
    total = buffer_callback(dot)
    total.def_finite_difference()
    negate = buffer_callback(cupy.negative)
    negate.def_transpose(cupy.negative)
    args = random(()), random(3), random(3, seed=1)
    for jacobian in (jax.jacfwd, jax.jacrev):
        assert_close(
            jacobian(lambda a, x, y: total(negate(f(a, x, y)), x), (0, 1, 2))(*args),
            jacobian(lambda a, x, y: -(a * x + y) @ x, (0, 1, 2))(*args),
            1e-3,
        )


def test_options_pickles_and_copies(axpy):
    x = random((2, 3))
    f = buffer_callback(axpy, order="F", static_argnames="a", nan_on=ValueError, zero_out=True)
    for twin in (f, pickle.loads(pickle.dumps(f)), copy.deepcopy(f)):
        assert_close(twin(2, x, x[0]), 2 * x + x[0])
    with jaxcb.debug():
        assert_close(jax.lax.map(lambda row: f(3, row, 1.0), x), 3 * x + 1)
    assert_close(f(2, x[:0], 1.0), x[:0])


def test_lowering_for_the_cpu_names_def_platform(cupy, axpy, dot, monkeypatch):
    monkeypatch.setattr(lowering, "platform_of", lambda ctx, call: "cpu")
    for function in (cupy.sqrt, axpy, dot):
        with pytest.raises(TypeError, match=r"only on CUDA, .* def_platform\('cpu'\)"):
            buffer_callback(function)(*[random(3)] * function.nin)
    f = buffer_callback(cupy.sqrt)
    f.def_platform("cpu")(np.sqrt)
    assert_close(f(random(3)), jnp.sqrt(random(3)))


def test_tracing_needs_no_device():
    """In this process, nothing stands in for one."""
    run_script("""
        import cupy

        square = cupy.ElementwiseKernel("T x", "T y", "y = x * x")
        total = cupy.ReductionKernel("T x", "T y", "x", "a + b", "y = a", "0")
        f, g, h = map(jaxcb.buffer_callback, (square, total, cupy.isnan))
        found = jax.eval_shape(jax.vmap(lambda x: h(g(f(x), axis=0))), jnp.ones((2, 3, 4)))
        assert (found.shape, found.dtype) == ((2, 4), bool)
    """)


def test_the_manuals_code(request):
    """Its other blocks are marked `python`, and run with the other pages, where CuPy is missing."""
    page = (request.config.rootpath / "docs/gpus.md").read_text()
    (code,) = re.findall(r"^```py\n(.*?)^```", page, re.M | re.S)
    exec(code, {"jax": jax, "jnp": jnp, "jaxcb": jaxcb})
