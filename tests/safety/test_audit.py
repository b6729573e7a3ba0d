"""With default settings, a function writes through a read-only input or skips a part of `out`."""

import concurrent.futures
import ctypes
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

import jaxcb
from jaxcb import CallbackError, buffer_callback

from support import Type, address, assert_close, eager_and_jit, raises_in_call, random, run, xp

BEYOND_COPIES = 2**24 + 1024


def forced(x):
    """A writable array over the same memory, as LAPACK sees it."""
    if not isinstance(x, np.ndarray):
        return x
    return np.ctypeslib.as_array((ctypes.c_float * x.size).from_address(x.ctypes.data))


def doubled(x):
    forced(x).reshape(-1)[:] *= 2
    return x


@eager_and_jit
@pytest.mark.parametrize("shape", [(3,), (4, 5000)])
@pytest.mark.parametrize("method", ["sequential", "parallel", "expand_dims"])
def test_an_overwritten_input(method, shape, mode):
    f, x = mode(jax.vmap(buffer_callback(doubled, vmap_method=method))), random(shape)
    for _ in range(3):
        assert_close(f(x), 2 * random(shape))
        assert_close(x, random(shape))


def test_lapack_in_a_function_and_in_its_rule():
    factors = scipy.linalg.lu_factor(matrix := np.float32([[4, 1], [2, 3]]))

    def solve(b, trans=0):
        return scipy.linalg.lu_solve(factors, b, trans, overwrite_b=True)

    f, b = buffer_callback(solve, arrays="numpy"), jnp.array([1.0, 2])
    f.def_vjp(lambda primals, cotangent: (solve(cotangent, 1), None))
    for _ in range(2):
        value, pullback = jax.vjp(f, b)
        assert_close(
            (value, *pullback(b)), tuple(jnp.linalg.solve(a, b) for a in (matrix, matrix.T))
        )
    assert b.tolist() == [1, 2]


@pytest.mark.cpu_only
@pytest.mark.parametrize("threads", ["parallel", "executor"])
@pytest.mark.parametrize("first_write", [0, 2])
def test_members_that_overlap_never_see_a_write_to_what_they_share(threads, first_write):
    def member(shared, round):
        time.sleep(0.005)
        if round >= first_write:
            forced(shared)[:] += 1
        time.sleep(0.005)
        return shared[0]

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        options = {"executor": pool} if threads == "executor" else {"vmap_method": threads}
        f = jax.vmap(buffer_callback(member, Type((), "f4"), **options), (None, 0))
        shared = jnp.zeros(1000)
        for round in range(4):
            assert f(shared, jnp.full(4, round)).tolist() == [round >= first_write] * 4


def overwrites_if_negative(x, seconds):
    time.sleep(seconds)
    if x[0] < 0:
        forced(x)[:] = 0
    return x[:1].sum()


@pytest.mark.cpu_only
@pytest.mark.parametrize(("size", "seconds"), [(8, 0), (10_000, 0.005)])
def test_a_later_write_is_undone_if_the_audit_is_cheap(size, seconds):
    f = buffer_callback(lambda x: overwrites_if_negative(x, seconds), Type((), "f4"))
    run(f, jnp.ones(size)), run(f, jnp.ones(size))
    x = -jnp.ones(size)
    assert (f(x), f(x), x.max()) == (0, 0, -1)


@pytest.mark.cpu_only
@pytest.mark.parametrize(("size", "earlier_calls"), [(2**23, 20), (BEYOND_COPIES, 0)])
def test_a_write_that_only_a_sample_saw(size, earlier_calls):
    f, ones = (
        buffer_callback(lambda x: overwrites_if_negative(x, 0), Type((), "f4")),
        jnp.ones(size),
    )
    for _ in range(earlier_calls):
        run(f, ones)
    with raises_in_call(CallbackError, "input x.* is now spoilt.*copy_inputs"):
        run(f, -ones)
    x = -ones
    assert (f(x), x.max()) == (0, -1)


@pytest.mark.cpu_only
def test_a_function_that_fails_leaves_its_input_whole():
    def fails(x):
        if overwrites_if_negative(x, 0) == 0:
            raise ArithmeticError("singular")
        return x

    f, x = buffer_callback(fails), -jnp.ones(3)
    run(f, -x)
    with raises_in_call(ArithmeticError, "singular"):
        run(f, x)
    assert x.tolist() == [-1] * 3


@pytest.mark.cpu_only
def test_a_later_write_to_an_array_that_was_passed_twice():
    f = buffer_callback(lambda a, b: overwrites_if_negative(a, 0) + b)
    x = -jnp.ones(3)
    run(f, -x, -x)
    with raises_in_call(CallbackError, "changed its read-only input a"):
        run(f, x, x)
    assert f(x, x).tolist() == [-1] * 3


def test_a_copy_is_aligned_as_xlas_memory_is():
    f = buffer_callback(lambda x: address(x) % 16, Type((), "i4"))
    assert jax.vmap(f)(jnp.ones((5, 3))).tolist() == [0, 12, 8, 4, 0]


@pytest.mark.cpu_only
def test_a_first_batch_copies_what_its_elements_share_only_once():
    table, addresses = jnp.ones(2**22), []
    f = buffer_callback(
        lambda table, i: (addresses.append(address(table)), table[i])[1], Type((), "f4")
    )
    run(jax.jit(jax.vmap(f, (None, 0))), table, jnp.arange(100))
    assert addresses[0] != table.unsafe_buffer_pointer()
    assert addresses.count(table.unsafe_buffer_pointer()) > 90


def stencil(u, out):
    out[1:-1] = u[2:]


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "c8", "i1", "u2", "i4", "i8", "bool"])
def test_a_stencil_that_skips_the_edges(dtype):
    f = buffer_callback(stencil)
    for _ in range(2):
        with raises_in_call(CallbackError, "only part of out: element 0,.*zero_out"):
            run(f, jnp.ones(1001, dtype))


@pytest.mark.parametrize("options", [{}, {"has_side_effect": True}, {"inplace": "u"}])
@pytest.mark.parametrize("hole", [0, 501, 1000])
def test_one_hole_in_the_last_element_of_a_first_batch(hole, options):
    def skips(u, out):
        out[:hole], out[hole + 1 :] = 1, 1
        if u[0] < 2:
            out[hole] = 1

    f = buffer_callback(skips, Type((1001,), "f4"), **options)
    with raises_in_call(CallbackError, f"only part of out: element {hole},"):
        run(jax.vmap(f), jnp.arange(3.0)[:, None])


def test_a_hole_in_a_rule_and_in_an_imaginary_part():
    f = buffer_callback(lambda u: u)
    f.def_jvp(lambda primals, tangents, out: stencil(tangents.u, out))
    with raises_in_call(CallbackError, "def_jvp wrote only part"):
        run(jax.jvp, f, [random(9)], [random(9)])
    with raises_in_call(CallbackError, "only part of out"):
        run(buffer_callback(lambda x, out: out.real.fill(1)), random(9, "c8"))


def test_a_result_too_large_to_fill_is_sampled_on_every_page():
    def skips_a_page(x, out):
        out[:12_345], out[12_345 + 1024 :] = x, x

    with raises_in_call(CallbackError, "only part of out"):
        run(buffer_callback(skips_a_page, Type((BEYOND_COPIES,), "f4")), 1.0)


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("size", "seconds", "hole"), [(9, 0, 3), (1000, 0.005, 123), (2**22, 0, 0)]
)
def test_a_hole_that_later_data_opens(size, seconds, hole):
    @buffer_callback
    def inverse(u, out):
        time.sleep(seconds)
        np.divide(1, u, out=out, where=u != 0)

    u = jnp.ones(size)
    for _ in range(3):
        run(inverse, u)
    with raises_in_call(CallbackError, f"element {hole},"):
        run(inverse, u.at[hole].set(0))


def test_a_hole_in_an_executors_worker():
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        f = buffer_callback(stencil, executor=pool)
        with raises_in_call(CallbackError, "only part of out"):
            run(jax.vmap(f), jnp.ones((3, 9)))


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("has_side_effect", [False, True])
@pytest.mark.parametrize("dtype", ["u1", "i2", "f2", "i4", "f4", "f8"])
def test_random_bits_are_never_taken_for_a_hole_and_do_not_double_every_call(
    dtype, has_side_effect
):
    generator, calls, size = np.random.default_rng(0), [], 2**16

    @buffer_callback(result_shape_dtypes=Type((size,), dtype), has_side_effect=has_side_effect)
    def noise(out):
        calls.append(time.sleep(0.003))
        out[...] = xp().asarray(np.frombuffer(generator.bytes(out.nbytes), dtype))

    for _ in range(12):
        run(noise)
    assert len(calls) <= (12 if has_side_effect else 20)


@pytest.mark.cpu_only
def test_threads_that_make_the_first_call_together():
    f, x = jax.jit(buffer_callback(doubled, thread_safe=True)), random(100_000)
    together = threading.Barrier(4)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda _: (together.wait(), run(f, x))[1], range(4)))
    assert_close([*found, 2 * x], [2 * random(100_000)] * 5)


@pytest.mark.cpu_only
def test_a_c_function():
    kind = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_float), ctypes.POINTER(ctypes.c_float))

    def first_only(x, out):
        x[0] += 1
        out[0] = x[0]

    def bound(size):
        types = Type((size,), "f4")
        return jaxcb.native_callback(target, types, dtypes="f4", arguments=lambda x, out: (x, out))

    target, x = kind(first_only), jnp.zeros(2)
    f = bound(1)
    assert (f(x), f(x), x[0]) == (1, 1, 0)
    with raises_in_call(CallbackError, "only part of out: element 1"):
        run(bound(2), x)
    with raises_in_call(CallbackError, "spoilt.*inplace"):
        run(f, jnp.zeros(BEYOND_COPIES))
