from collections import namedtuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from jax.experimental import sparse

from jaxcb import CallbackError, buffer_callback

from support import Type, assert_close, eager_and_jit, raises_in_call, random, run, xp


@eager_and_jit
def test_the_default_is_the_broadcast_shape_and_promoted_dtype(mode):
    add = buffer_callback(lambda x, y, out: np.add(x, y, out=out, casting="unsafe"))
    for x, y in [
        (random((2, 1)), random(3)),
        (jnp.arange(3), 0.5),
        (jnp.ones(2, "f2"), 2.0),
        (random(2), random(2, "c8")),
    ]:
        assert_close(mode(add)(x, y), x + y)


@pytest.mark.parametrize(
    "declared",
    [Type((2,), "f4"), np.zeros(2, "f4"), "y", 1, lambda x, y: y, lambda y: y, lambda *a: a[1]],
)
def test_ways_to_declare_a_result(declared):
    head = buffer_callback(lambda x, y, out: np.add(x[:2], y, out=out), declared)
    assert_close(head(random(5), random(2)), random(5)[:2] + random(2))


def test_a_shape_function_sees_static_values_and_types():
    @buffer_callback(result_shape_dtypes=lambda x, n: Type((n,), x.dtype), static_argnames="n")
    def head(x, n, out):
        out[...] = x[:n]

    for n in (0, 1, 3):
        assert_close(head(jnp.arange(5), n), jnp.arange(n))


def test_no_arguments():
    count = buffer_callback(lambda: xp().arange(3), Type((3,), "i4"))
    assert_close(jax.jit(count)(), jnp.arange(3))
    assert_close(count(), jnp.arange(3))


@eager_and_jit
def test_a_returned_result_is_canonicalised(mode):
    types = (Type((2,), "f4"), {"n": Type((), "i4"), "ok": Type((), bool)})
    f = buffer_callback(lambda x: (x.astype("f8")[::-1], {"n": 3, "ok": True}), types)
    x = random(2)
    assert_close(mode(f)(x), (x[::-1], {"n": jnp.int32(3), "ok": jnp.bool(True)}))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x[:1], r"returned float32\[1\] for out, which is declared as float32\[2\]"),
        (lambda x: x.astype("i4"), "returned int32"),
        (lambda x: x * 1j, "returned complex64"),
        (lambda x: 1.0, r"returned float64\[\]"),
        (lambda x: None, "returned None for out"),
        (lambda x: (x, x), r"returned float32\[2, 2\]|does not match"),
    ],
)
@pytest.mark.cpu_only
def test_a_returned_result_must_match(function, message):
    with raises_in_call(CallbackError, message):
        run(buffer_callback(function), random(2))


@pytest.mark.parametrize("x", [-1.0, np.float32([1, -1])], ids=["scalar", "array"])
def test_a_mask_is_not_dropped(x):
    log = buffer_callback(lambda x: np.ma.log(x), arrays="numpy")
    assert_close(log(abs(x)), jnp.log(np.float32(abs(x))))
    with raises_in_call(CallbackError, r"masked elements for out.*\.filled"):
        run(log, x)


Declared = namedtuple("Declared", "low high")


@pytest.mark.parametrize("fields", ["low high", "first second"])
def test_another_named_tuple_is_taken_by_position(fields):
    f = buffer_callback(lambda x: namedtuple("Other", fields)(x, 2 * x), lambda x: Declared(x, x))
    assert f(1.0) == Declared(low=1, high=2)


@pytest.mark.parametrize("container", [list, Declared._make])
def test_another_container_is_taken_without_printing_its_arrays(container):
    printed = []

    class Watched(np.ndarray):
        def __repr__(self):
            printed.append(self.shape)
            return "Watched"

    def pair(x):
        return container([(2 * x).view(Watched), (3 * x).view(Watched)])

    x = random(2)
    assert_close(buffer_callback(pair, (x, x), arrays="numpy")(x), (2 * x, 3 * x))
    assert not printed


@pytest.mark.parametrize("other", [namedtuple("Other", "high low"), lambda **fields: [fields]])
def test_values_are_not_swapped_against_their_names(other):
    f = buffer_callback(lambda x: other(low=x, high=2 * x), lambda x: Declared(x, x))
    with raises_in_call(CallbackError, "high is in the place of low"):
        run(f, 1.0)


def test_cotangents_are_not_swapped_against_their_names():
    f = buffer_callback(lambda low, high: low + 2 * high)
    f.def_vjp(lambda primals, ct: namedtuple("Other", "high low")(2 * ct, ct))
    with raises_in_call(CallbackError, "high is in the place of low"):
        run(jax.grad(f), 1.0, 1.0)


def test_returning_the_buffers_is_fine():
    x = random(4)
    assert_close(buffer_callback(lambda x, out: np.negative(x, out=out))(x), -x)
    assert_close(buffer_callback(lambda x, out: np.negative(x, out=out).reshape(2, 2))(x), -x)
    assert_close(buffer_callback(lambda x, out: np.sum(x, out=out), Type((), "f4"))(x), x.sum())
    both = buffer_callback(lambda x, out: xp().modf(x, *out), ("x", "x"))
    assert_close(both(x), jnp.modf(x))


def test_a_scalar_may_be_returned_for_a_0d_out():
    assert_close(buffer_callback(lambda x, out: x * 2)(1.5), jnp.float32(3))


@eager_and_jit
def test_zero_out(mode):
    @buffer_callback(zero_out=True)
    def first_only(x, out):
        out[0] += x[0]

    x = random((3, 1000))
    assert_close(mode(jax.vmap(first_only))(x), x.at[:, 1:].set(0))


@eager_and_jit
def test_signature_broadcasts_leading_axes(mode):
    @buffer_callback(signature="(m,n),(n)->(m)")
    def matvec(a, x, out):
        assert (a.shape, x.shape, out.shape) == ((2, 3), (3,), (2,))
        np.matmul(a, x, out=out)

    a, x = random((4, 1, 2, 3)), random((5, 3))
    assert_close(mode(matvec)(a, x), jnp.einsum("...mn,...n->...m", a, x, precision="highest"))


def test_signature_with_declared_core_result():
    @buffer_callback(
        signature="(n)->(k),()",
        result_shape_dtypes=lambda x: (Type((2 * x.shape[0],), x.dtype), Type((), "i4")),
    )
    def twice(x):
        return np.concatenate([x, x]), len(x)

    x = random((2, 3))
    assert_close(twice(x), (jnp.tile(x, 2), jnp.full(2, 3, "i4")))


@eager_and_jit
@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("negative", [random((2, 3))]),
        ("add", [random((2, 1)), 2]),
        ("add", [jnp.arange(3, dtype="i1"), 2]),
        ("sqrt", [jnp.arange(3)]),
        ("less", [random(3), 1.0]),
        ("absolute", [random(3, "c8")]),
        ("frexp", [random(3)]),
        ("matmul", [random((5, 2, 3)), random((3, 4))]),
        ("matmul", [random(3), random((5, 3, 4))]),
        ("matmul", [random(3), random(3)]),
    ],
)
def test_a_ufunc_brings_its_signature_and_dtypes(mode, name, args):
    f = buffer_callback(getattr(np, name), arrays="numpy")
    with jax.default_matmul_precision("highest"):
        assert_close(mode(f)(*args), getattr(jnp, name)(*args))


def test_scipy_ufunc_under_vmap_aligns_ranks():
    jv = buffer_callback(scipy.special.jv, arrays="numpy")
    orders, x = jnp.arange(3.0), random(3)
    expected = scipy.special.jv(np.asarray(orders)[:, None], np.asarray(x))
    assert_close(jax.vmap(jv, (0, None))(orders, x), expected)


@eager_and_jit
@pytest.mark.parametrize("order", ["F", {"x": "F"}, {"out": "F"}, {0: "F", "out": "C"}])
def test_order(mode, order):
    wanted = dict.fromkeys(["x", "out"], "F") if order == "F" else order

    @buffer_callback(order=order)
    def double(x, out):
        assert x.flags.f_contiguous == (wanted.get("x", wanted.get(0)) == "F")
        assert out.flags.f_contiguous == (wanted.get("out") == "F")
        np.add(x, x, out=out)

    x = random((5, 2, 3, 4))
    assert_close(mode(double)(x[0]), 2 * x[0])
    assert_close(mode(jax.vmap(double, 2))(x), 2 * jnp.moveaxis(x, 2, 0))


def test_fortran_order_keeps_batch_axes_outermost():
    @buffer_callback(order="F", vmap_method="expand_dims")
    def copy(x, out):
        assert x[1].flags.f_contiguous
        assert out[1].flags.f_contiguous
        out[...] = x

    x = random((5, 2, 3))
    assert_close(jax.vmap(copy)(x), x)


@eager_and_jit
def test_compute_dtype_with_x64_off(mode):
    @buffer_callback(compute_dtype=np.float64, result_shape_dtypes=("x", "z", "n"))
    def f(x, z, n, out):
        assert [a.dtype for a in (x, z, n, *out)] == ["f8", "c16", "i4"] * 2
        out[0][...], out[1][...], out[2][...] = (x + 1e10) - 1e10, z, n

    args = (random(3), random(3, "c8"), jnp.arange(3))
    assert_close(mode(f)(*args), args)


def test_a_ufunc_with_several_results_on_the_platforms_own_arrays():
    assert_close(buffer_callback(np.modf)(random(3)), jnp.modf(random(3)))


@pytest.mark.parametrize("shape", [(3, 0), (0, 3), (2, 0, 3)])
@pytest.mark.parametrize("order", ["C", "F", {"a": "F"}, {"out": "F"}])
def test_an_empty_result_beside_another(shape, order):
    f = buffer_callback(lambda a, b: (2 * a, 2 * b), ("a", "b"), order=order)
    a, b = jnp.ones(shape), random((2, 3))
    assert_close(f(a, b), (a, 2 * b))
    assert_close(jax.vmap(f, (0, None))(a, b)[1], jnp.tile(2 * b, (len(a), 1, 1)))


@pytest.mark.parametrize("declared", ["matrix", lambda matrix: matrix, sparse.eye(5)])
def test_a_result_like_a_sparse_matrix_is_sparse(declared):
    def double(matrix, out):
        out.data[...], out.indices[...] = 2 * matrix.data, matrix.indices

    assert_close(buffer_callback(double, declared)(sparse.eye(5)).todense(), 2 * jnp.eye(5))


def test_a_named_tuple_of_a_shape_and_a_dtype_is_one_array():
    declared = namedtuple("Spec", "shape dtype")((2,), np.dtype("f4"))
    assert_close(buffer_callback(lambda x: -x, declared)(random(2)), -random(2))


def test_an_eager_call_asks_the_shape_function_again():
    settings = {"points": 3}

    class Grid:
        @buffer_callback(result_shape_dtypes=lambda self, x: Type((self.points,), x.dtype))
        def fill(self, x, out):
            out[...] = x

    grid = Grid()
    fill = buffer_callback(Grid.fill.__wrapped__, lambda: Type((settings["points"],), "f4"))
    for points in (3, 5, 3):
        grid.points = settings["points"] = points
        assert grid.fill(1.0).shape == fill(None, 1.0).shape == (points,)
