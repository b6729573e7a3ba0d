import importlib
import sys
import warnings
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax.sharding import PartitionSpec as P
from scipy.sparse.linalg import aslinearoperator

import jaxcb
from jaxcb import CallbackError, buffer_callback, native_callback
from jaxcb.device import cupy_arrays, libraries

from no_gpu import STREAM
from support import VMAP_METHODS, Type, assert_close, eager_and_jit, raises_in_call, random, run, xp

pytestmark = pytest.mark.usefixtures("stand_in")


def copy(x, out):
    xp().copyto(out, x)


@eager_and_jit
def test_cupy_arrays_over_xlas_buffers_with_no_synchronisation(mode, stand_in, driver):
    seen = []

    @buffer_callback
    def f(x, out):
        import cupy

        assert type(x) is type(out) is cupy.ndarray
        assert jaxcb.context() == type(jaxcb.context())("cuda", 0, STREAM, cupy, (), ())
        seen.extend([x.data.ptr, out.data.ptr])
        copy(x, out)

    x, program = random((2, 3)), mode(f)
    counts = driver.count_synchronizations(), driver.count_allocations()
    run(program, x)  # The audit of a first call waits, and frees its copies.
    assert driver.count_synchronizations() > counts[0]
    assert driver.count_allocations() == counts[1]
    before = driver.count_synchronizations()
    y = run(program, x)
    assert_close(y, x)
    assert seen[2:] == [x.unsafe_buffer_pointer(), y.unsafe_buffer_pointer()]
    assert stand_in.operations == [(0, STREAM)] * 2
    assert (stand_in.synchronizations, driver.count_synchronizations()) == (0, before)


def test_each_device_has_its_own_stream_current_and_temporaries_use_it(stand_in):
    @buffer_callback
    def through_a_temporary(x, out):
        temporary = xp().empty_like(x)
        assert x.device.id == temporary.device.id == jaxcb.context().device_id
        copy(x, temporary), copy(temporary, out)

    with jax.set_mesh(jax.make_mesh((4,), ("i",))):
        x = jax.device_put(random(8), P("i"))
        assert_close(jax.jit(jax.vmap(through_a_temporary))(x), x)
    assert sorted(stand_in.operations) == [(d, STREAM + d) for d in range(4) for _ in range(4)]


@pytest.mark.parametrize("method", VMAP_METHODS)
def test_vmap_and_rules(method):
    f = buffer_callback(copy, vmap_method=method)
    f.def_jvp(lambda primals, tangents, out: copy(tangents.x, out))
    f.def_vjp(lambda primals, cotangent: cotangent)
    g = buffer_callback(copy, vmap_method=method)
    g.def_transpose(copy)
    x = random((2, 3))
    assert_close(jax.vmap(f)(x), x)
    for jacobian in (jax.jacfwd, jax.jacrev):
        assert_close(jacobian(lambda x: g(f(x)))(x[0]), jnp.eye(3))


def test_inplace_fortran_order_and_zero_out():
    @buffer_callback(inplace="u", order="F", zero_out=True, result_shape_dtypes="u")
    def f(u, out):
        assert u.flags.f_contiguous
        assert out.flags.f_contiguous
        copy(u[:, 0], out[:, 1])
        u[:, 0].fill(0)

    u = random((50, 2))
    expected = jnp.zeros_like(u).at[:, 1].set(u[:, 0]), u.at[:, 0].set(0)
    assert_close(f(u), expected)


def test_a_returned_result_is_copied_on_the_stream(stand_in):
    f = buffer_callback(lambda x: x[1], Type((3,), "f4"))
    assert_close(f(random((2, 3))), random((2, 3))[1])
    assert (stand_in.operations, stand_in.synchronizations) == ([(0, STREAM)], 0)
    with raises_in_call(CallbackError, r"returned float32\[2\]"):
        run(f, random((2, 2)))


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("dtype", ["bool", "i1", "u8", "f2", "bfloat16", "f8", "c16"])
@pytest.mark.parametrize("shape", [(), (0, 2), (3,)])
def test_dtypes_and_shapes(dtype, shape):
    @buffer_callback
    def f(x, out):
        assert (x.dtype, x.shape) == (np.dtype(dtype), shape)
        copy(x, out)

    if dtype == "bfloat16" and importlib.import_module("cupy").__version__.startswith("13."):
        with pytest.raises(TypeError, match=r"which cupy 13\..* cannot hold"):
            f(jnp.ones(shape, dtype))
    else:
        assert_close(f(jnp.ones(shape, dtype)), jnp.ones(shape, dtype))


@pytest.mark.parametrize("keep", [lambda x: x, lambda x: x[1:], lambda x: x.data])
def test_a_kept_array(keep):
    kept = []
    with raises_in_call(CallbackError, "kept a reference to x"):
        run(buffer_callback(lambda x, out: kept.append(keep(x))), random(3))


def test_a_stray_result():
    with raises_in_call(CallbackError, "returned another array"):
        run(buffer_callback(lambda x, out: xp().empty_like(x)), random(3))


def test_a_traceback_holds_no_device_array():
    def fail(x, out):
        raise ArithmeticError

    with raises_in_call(ArithmeticError, None) as caught:
        run(buffer_callback(fail), random(3))
    assert caught.traceback[-1].name == "fail"
    assert not caught.traceback[-1].locals


def test_debug_synchronises_and_finds_mistakes(driver):
    before = driver.count_synchronizations()
    with jaxcb.debug():
        assert_close(run(buffer_callback(copy), random(3)), random(3))
        assert driver.count_synchronizations() > before
        with raises_in_call(CallbackError, "only part of out: element 2"):
            run(buffer_callback(lambda x, out: copy(x[:2], out[:2])), random(3))
        with raises_in_call(CallbackError, "changed its read-only input x"):
            run(buffer_callback(lambda x, out: x.fill(0)), random(3))


def test_raw_buffers_and_the_stream_argument():
    @buffer_callback(arrays="dlpack", zero_out=True)
    def f(x, out):
        import cupy

        assert (x.__dlpack_device__(), jaxcb.context().stream) == ((2, 0), STREAM)
        assert x.__cuda_array_interface__["stream"] == STREAM
        assert x.__cuda_array_interface__["data"] == (x.ptr, True)
        for stream in (STREAM, -1):
            assert "dltensor" in repr(x.__dlpack__(stream=stream))
        for stream in (None, 1, 2, STREAM + 1):
            with pytest.raises(BufferError, match="would race"):
                x.__dlpack__(stream=stream)
        with pytest.raises(BufferError, match="would race"):
            cupy.from_dlpack(x)
        with pytest.raises(BufferError, match="CUDA memory"):
            np.asarray(x)

    run(f, random(3))


def test_def_platform_picks_the_cuda_function():
    f = buffer_callback(np.negative)
    f.def_platform("cuda")(copy)
    assert_close(f(random(3)), random(3))


def test_numpy_code_goes_through_the_host():
    def f(x, out):
        assert jaxcb.context().platform == "cpu"
        np.negative(x, out=out)

    program = jax.jit(buffer_callback(f, arrays="numpy"))
    assert_close(program(random(3)), -random(3))
    assert "xla_ffi_python_cpu_callback" in program.lower(random(3)).as_text()


@pytest.mark.parametrize("jacobian", [jax.jacfwd, jax.jacrev])
@pytest.mark.parametrize("kind", [np.asarray, scipy.sparse.csr_array, aslinearoperator])
def test_an_operator_on_the_host_names_the_remedy(kind, jacobian):
    def double(**options):
        f = buffer_callback(lambda x: 2 * x, **options)
        f.def_value_and_jacobian(lambda x: (2 * x, kind(2 * np.eye(3))), operator=True)
        return run(jacobian(f), random(3))

    with raises_in_call(TypeError, "Jacobian in x, .* multiply cupy's arrays.*arrays='numpy'"):
        double()
    assert_close(double(arrays="numpy"), 2 * jnp.eye(3))


def test_native_functions_get_the_stream(driver):
    options = {"result_shape_dtypes": Type((), "i4"), "dtypes": (), "platform": "cuda"}
    by_default = native_callback(driver.stream_third, **options)
    by_name = native_callback(
        driver.stream_first, arguments=lambda stream, out: (stream, out), **options
    )
    assert by_default() == by_name() == STREAM
    with pytest.raises(ValueError, match="platform='cpu', but the program is compiled for cuda"):
        native_callback(driver.stream_third, dtypes="f4")(1.0)


def test_lowering_fails_with_the_remedy(monkeypatch):
    with pytest.raises(TypeError, match=r"x has dtype float8_e5m2, which cupy .*arrays='numpy'"):
        buffer_callback(copy)(jnp.ones(2, "float8_e5m2"))
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(
        ImportError, match=r"copy: .* extra cuda12 or cuda13, or pass arrays='numpy'"
    ):
        buffer_callback(copy)(1.0)


def test_each_call_waits_for_the_default_stream_without_the_host(driver):
    program = jax.jit(lambda x: buffer_callback(copy)(buffer_callback(copy)(x)))
    run(program, random(3))
    before = driver.count_waits_for_default_stream(), driver.count_synchronizations()
    run(program, random(3))
    assert driver.count_waits_for_default_stream() == before[0] + 2
    assert driver.count_synchronizations() == before[1]


def test_a_misaligned_element_is_a_view_so_that_an_fft_copies_it():
    seen = []

    def look(x, out):
        seen.append((x.data.ptr % 16, x.base is not None))
        copy(x, out)

    run(jax.vmap(buffer_callback(look)), random((4, 3)))
    assert seen == [(0, False), (12, True), (8, True), (4, True)]


def test_an_array_that_was_reshaped_or_weakly_kept_is_not_used_again():
    shapes, references = [], []

    def spoil(x, out):
        shapes.append((x.shape, out.shape))
        assert all(reference() is None for reference in references)
        copy(x, out)
        x.shape = (8,)
        references.append(weakref.ref(out))

    x = random((3, 2, 4))
    assert_close(jax.vmap(buffer_callback(spoil))(x), x)
    assert shapes == [((2, 4), (2, 4))] * 3


@pytest.mark.parametrize(
    "collect",
    [
        lambda x: [x.sum(), x.max()],
        lambda x: (x[0], 2.5),
        lambda x: [[x[0], np.float32(1)], x[1:]],
        lambda x: [x, -x],
    ],
)
def test_a_list_of_device_values_is_an_array(collect, stand_in):
    x = random((2, 3))
    expected = jnp.stack([jnp.array(collect(row)) for row in x])
    assert_close(jax.vmap(buffer_callback(collect, expected[0]))(x), expected)
    assert stand_in.synchronizations == 0


def test_memoize_compares_device_arrays_by_their_contents(cupy):
    kept = jaxcb.memoize(lambda x: x)
    f = buffer_callback(lambda x: 2 * kept(x))
    x = random((2, 3))[jnp.array([0, 1, 0, 0])]
    assert_close(jax.vmap(f)(x), 2 * x)
    assert kept.cache_info()[:2] == (2, 2)
    for array in (np.ones(2), cupy.ones(2), cupy.ones(4)[::2], np.ones(2)):
        assert type(kept(array)) is type(array)
    assert kept.cache_info()[:2] == (4, 4)


def refuses_to_move(array):
    raise AttributeError("attribute 'ptr' is not writable")


def stays(array):
    return lambda address: array, array


def moves_but_for_kernels(array, movable=cupy_arrays._movable):
    class Stale(type(array)):
        def __cupy_override_elementwise_kernel__(self, kernel, *args):
            return kernel(first)

    first, (at, *parts) = array.copy(), movable(array)
    return lambda address: at(address).view(Stale), *parts


@pytest.mark.parametrize("movable", [None, refuses_to_move, stays, moves_but_for_kernels])
def test_arrays_are_reused_only_if_cupy_lets_them_move(movable, monkeypatch, cupy):
    library, seen, kept = cupy_arrays.CuPy(cupy), [], []
    monkeypatch.setattr(libraries, "_library", lambda *args: library)
    if movable:
        monkeypatch.setattr(cupy_arrays, "_movable", movable)

    @buffer_callback
    def f(x):
        seen.append(x.base is not None)
        return -x

    x = random((4, 3))
    assert_close(jax.vmap(f)(x), -x)
    assert seen == [False, True, True, True]
    assert library._can_move is (movable is None)
    with raises_in_call(CallbackError, "kept a reference to x"):
        run(buffer_callback(lambda x, out: kept.append(x[1:])), x)


def test_which_calls_synchronise(driver):
    """docs/gpus.md lists the cases."""

    def fails(x, out):
        raise ValueError

    def with_rule(declare):
        declare(f := buffer_callback(copy))
        return jax.grad(lambda x: f(x).sum())

    def residual(f):
        f.def_fwd(lambda x, out: copy(x, out))
        f.def_vjp(lambda primals, cotangent, residual: cotangent)

    def count(function, size=3):
        program, x = jax.jit(function), random(size)
        with warnings.catch_warnings(action="ignore"):
            run(program, x)
            before = driver.count_synchronizations()
            run(program, x)
        return driver.count_synchronizations() - before

    assert count(jax.vmap(buffer_callback(copy))) == 0
    assert count(buffer_callback(lambda x: -x)) == 0
    assert count(buffer_callback(lambda u: None, inplace="u")) == 0
    assert count(buffer_callback(copy, nan_on=ValueError), 100) == 0
    assert count(with_rule(lambda f: f.def_vjp(lambda primals, cotangent: cotangent))) == 0
    assert count(with_rule(residual)) == 1
    assert count(with_rule(lambda f: f.def_finite_difference())) > 0
    assert count(buffer_callback(fails, nan_on=ValueError), 100) > 0
    with jaxcb.debug():
        assert count(buffer_callback(copy)) > 0
