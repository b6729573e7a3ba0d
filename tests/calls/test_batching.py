import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcb import buffer_callback

from support import VMAP_METHODS, Type, assert_close, eager_and_jit, random, run

negate = buffer_callback(lambda x, out: np.negative(x, out=out))


@eager_and_jit
@pytest.mark.parametrize("method", VMAP_METHODS)
@pytest.mark.parametrize("outer", [(0, 0), (1, None), (None, 2)])
@pytest.mark.parametrize("inner", [(0, 1), (0, None), (None, 0)])
def test_nested_vmap(mode, method, outer, inner):
    def nest(f):
        return jax.vmap(jax.vmap(f, inner, out_axes=1), outer)

    def argument(position):
        rank = 1 + (outer[position] is not None) + (inner[position] is not None)
        return random((3,) * rank, seed=position)

    if outer[1] == 2 and inner[1] is None:
        outer = (None, 1)
    f = buffer_callback(lambda x, y, out: np.subtract(x, 2 * y, out=out), vmap_method=method)
    args = argument(0), argument(1)
    assert_close(mode(nest(f))(*args), nest(lambda x, y: x - 2 * y)(*args))


@pytest.mark.parametrize(
    ("method", "shapes"),
    [
        ("sequential", [((2,), (), (2,))] * 4),
        ("expand_dims", [((4, 2), (1,), (4, 2))]),
        ("broadcast_all", [((4, 2), (4,), (4, 2))]),
    ],
)
def test_what_each_method_passes(method, shapes):
    seen = []

    @buffer_callback(vmap_method=method)
    def look(x, y, out):
        seen.append((x.shape, y.shape, out.shape))
        out[...] = 0

    run(jax.vmap(look, (0, None)), random((4, 2)), 1.0)
    assert seen == shapes


@pytest.mark.parametrize("method", VMAP_METHODS)
@pytest.mark.parametrize("size", [0, 1, 3])
def test_a_signature_aligns_ranks(method, size):
    @buffer_callback(signature="(n),()->()", vmap_method=method)
    def weighted(x, w, out):
        np.multiply(x.sum(-1), w, out=out)

    x, w = random((3, 2)), random(size)
    assert_close(jax.vmap(weighted, (None, 0))(x, w), x.sum(-1) * w[:, None])


def test_a_pytree_result_of_other_shapes():
    f = buffer_callback(
        lambda x: {"n": x.argmax(), "y": x[:2]}, {"n": Type((), "i4"), "y": Type((2,), "f4")}
    )
    x = random((5, 3))
    assert_close(jax.vmap(f)(x), {"n": x.argmax(1), "y": x[:, :2]})


@eager_and_jit
def test_control_flow(mode):
    def program(f, x):
        x, history = jax.lax.scan(lambda x, a: (f(x) * a, f(x)), x, jnp.arange(1.0, 4))
        x = jax.lax.while_loop(lambda x: abs(f(x)).sum() < 100, lambda x: 2 * f(x), x)
        return jax.lax.cond(x[0] > 0, f, lambda x: 3 * f(x), x), history

    x = random((4, 3)) - 0.8
    for transform in (lambda f: f, jax.vmap, jax.checkpoint):
        found = mode(transform(lambda x: program(negate, x)))
        expected = transform(lambda x: program(jnp.negative, x))
        argument = x if transform is jax.vmap else x[0]
        assert_close(found(argument), expected(argument))


def test_with_jit_disabled():
    with jax.disable_jit():
        assert_close(negate(random(2)), -random(2))
        assert_close(jax.jit(jax.vmap(negate))(random(2)), -random(2))


def test_unused_calls_are_dropped():
    calls = []
    f = buffer_callback(lambda x: (calls.append(1), -x)[1])
    assert jax.jit(lambda x: (f(x), x)[1])(1.0) == 1
    assert not calls
