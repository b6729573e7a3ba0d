import ctypes
import dataclasses
import functools
import inspect
import pydoc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcb
from jaxcb import buffer_callback

from support import Type, assert_close, eager_and_jit, hlo, random, run, to_host, xp


@buffer_callback
def axpy(x, y, out, a=2.0):
    """Scales and adds."""
    out[...] = a * x + y


@eager_and_jit
def test_position_keyword_and_default(mode):
    x, y = random(3), random(3, seed=1)
    assert_close(mode(axpy)(x, y), 2 * x + y)
    assert_close(mode(axpy)(y=y, x=x), 2 * x + y)
    assert_close(mode(axpy)(x, y, 3.0), 3 * x + y)
    assert_close(mode(axpy)(x, a=-1, y=y), y - x)


@eager_and_jit
def test_pytrees_keep_their_structure(mode):
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Pair:
        first: jax.Array
        second: jax.Array

    @buffer_callback(result_shape_dtypes={"sum": Type((2,), "f4"), "parts": [Type((), "i4"), None]})
    def combine(tree, *rest, out, **named):
        assert tree["nothing"] is None
        out["sum"][...] = tree["pair"].first + tree["pair"].second + rest[1] + named["extra"]
        out["parts"][0][...] = len(rest)

    x = random(2)
    result = mode(combine)({"pair": Pair(x, 2 * x), "nothing": None}, 0, x, extra=1.0)
    assert_close(result, {"sum": 4 * x + 1, "parts": [jnp.int32(2), None]})


def test_leaves_are_real_contiguous_arrays(on_gpu):
    seen = []

    @buffer_callback
    def look(x, scalar, out):
        seen.append([type(x) is xp().ndarray, x.flags.c_contiguous, scalar.shape == ()])
        assert on_gpu or (out.flags.writeable and not x.flags.writeable)
        out[...] = x

    x = random((2, 3))
    assert_close(jax.jit(lambda x: look(x.T, 1.5))(x), x.T)
    assert seen == [[True] * 3]


@eager_and_jit
def test_a_key_arrives_as_its_data(mode):
    echo = buffer_callback(lambda key: key.copy())
    key = jax.random.key(7)
    assert_close(mode(echo)(key), jax.random.key_data(key))


def test_out_may_come_first():
    negate = buffer_callback(lambda out, x: np.negative(x, out=out))
    assert_close(negate(random(2)), -random(2))


def test_partials_and_callable_objects():
    class Scale:
        def __call__(self, x, out):
            np.multiply(x, 3, out=out)

    x = random(2)
    assert_close(buffer_callback(Scale())(x), 3 * x)
    assert_close(buffer_callback(functools.partial(axpy.__wrapped__, a=5))(x, x), 6 * x)


class Model:
    def __init__(self, factor):
        self.factor = factor

    @buffer_callback
    def scale(self, x, out):
        np.multiply(x, self.factor, out=out)

    @scale.def_transpose
    def _(self, x, out):
        np.multiply(x, self.factor, out=out)

    @buffer_callback
    def unusual(this, x):
        return x * this.factor

    def plain(self, x, out):
        np.multiply(x, self.factor, out=out)


@eager_and_jit
def test_methods(mode):
    x = random(3)
    for factor in (2, 5):
        model = Model(factor)
        for method in (model.scale, model.unusual, buffer_callback(model.plain)):
            assert_close(mode(method)(x), factor * x)
        assert_close(mode(jax.jacrev(model.scale))(x), factor * jnp.eye(3))
    assert_close(Model.scale(model, x), 5 * x)


@pytest.mark.parametrize("option", [{"static_argnames": "value"}, {"static_argnums": 1}])
@pytest.mark.parametrize(
    "value", ["text", None, ctypes.c_void_p(5), np.array([1e-300]), [1], {"a": 1}, object(), 2**80]
)
def test_a_static_argument_arrives_untouched(option, value):
    seen = []
    record = buffer_callback(lambda x, value: (seen.append(value), x.copy())[1], **option)
    run(record, 1.0, value)
    run(record, 1.0, value=value)
    run(jax.jit(lambda x: record(x, value)), 1.0)
    assert [found is value for found in seen] == [True] * 3


def test_equal_statics_of_other_type_or_bits_are_told_apart():
    seen = []
    record = buffer_callback(
        lambda x, value: (seen.append(repr(value)), x.copy())[1], static_argnames="value"
    )
    values = [1, 1.0, True, 0.0, -0.0, (1,), (1.0,), np.float32(1), np.float64(1), 1 + 0j]
    for value in values:
        run(record, 1.0, value)
    assert seen == list(map(repr, values))
    seen.clear()
    run(jax.jit(lambda x: [record(x, value) for value in values]), 1.0)
    assert sorted(seen) == sorted(map(repr, values))


def test_a_static_argument_is_kept_alive_and_read_at_run_time():
    add = buffer_callback(lambda x, box: x + box[0], static_argnames="box")
    kept_alive = jax.jit(lambda x: add(x, [3]))
    box = [1]
    shared = jax.jit(lambda x: add(x, box))
    assert (kept_alive(1.0), shared(1.0)) == (4, 2)
    box[0] = 10
    assert (kept_alive(1.0), shared(1.0)) == (4, 11)


def test_many_operands():
    total = buffer_callback(lambda *xs: sum(xs))
    assert total(*jnp.arange(200.0)) == 199 * 100


def test_context(on_gpu, request):
    seen = []

    @buffer_callback
    def look(x):
        seen.append(jaxcb.context())
        return x.copy()

    assert to_host(look(1.0)) == 1
    (context,) = seen
    assert context.platform == ("cuda" if on_gpu else "cpu")
    assert request.config.option.platform == "via-host" or context.device_id == 0
    assert context.xp.__name__ == ("cupy" if on_gpu else "numpy")
    assert (context.stream is not None) == on_gpu
    with pytest.raises(RuntimeError, match="no callback is running"):
        jaxcb.context()


def test_def_platform(on_gpu):
    which = buffer_callback(lambda x: x + 0)
    assert which(0.0) == 0
    which.def_platform("cpu")(lambda x: x + 1)
    which.def_platform("cuda")(lambda x, out: np.add(x, 2, out=out))
    assert which(0.0) == jax.jit(which)(0.0) == (2 if on_gpu else 1)


def test_it_shows_the_functions_name_and_signature():
    assert (axpy.__name__, axpy.__doc__) == ("axpy", "Scales and adds.")
    assert str(inspect.signature(axpy)) == "(x, y, a=2.0)"
    assert str(inspect.signature(Model(1).scale)) == "(x)"
    assert "axpy(x, y, a=2.0)" in pydoc.plain(pydoc.render_doc(axpy))
    assert "axpy" in str(jax.make_jaxpr(lambda x: axpy(x, x))(1.0))
    assert "axpy" in hlo(lambda x: axpy(x, x), 1.0)


def test_call_sites_that_repeat_with_keywords_in_any_order():
    f = buffer_callback(lambda a, b, *, c, **rest: a + 10 * b + 100 * c + 1000 * rest["d"])

    def program(w, x, y, z):
        sites = [
            lambda: f(w, x, c=y, d=z),
            lambda: f(w, d=z, c=y, b=x),
            lambda: f(d=z, b=x, a=w, c=y),
        ]
        same = f(w, d=w, c=w, b=w)
        return [same, *(site() for site in sites * 2)]

    assert jnp.stack(jax.jit(program)(1.0, 2.0, 3.0, 4.0)).tolist() == [1111] + [4321] * 6
