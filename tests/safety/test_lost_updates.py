"""Writes that look like updates in Python, but would not reach XLA's buffers."""

import collections
import dataclasses
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcb
from jaxcb import CallbackError, buffer_callback

from support import Type, assert_close, eager_and_jit, raises_in_call, random, run, xp


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class State:
    t: object


@eager_and_jit
def test_a_rebound_item_is_applied(mode):
    @buffer_callback(inplace="state")
    def advance(state):
        state["t"] = state["t"] + 1
        state["pair"][1][0] = 2 * state["pair"][0]
        state["object"].t = 7
        return state

    x = random((4, 2))
    found = mode(jax.vmap(advance))({"t": x, "pair": (x, [x]), "object": State(x[:, 0])})
    assert_close(found, {"t": x + 1, "pair": (x, [2 * x]), "object": State(jnp.full(4, 7, "f4"))})


@pytest.mark.parametrize("is_debugged", [False, True])
def test_a_rebound_item_of_out(is_debugged):
    def f(x, out):
        out["u"] = -x

    f, x = buffer_callback(f, {"u": "x"}), random(3)
    assert_close(jaxcb.debug()(run)(f, x) if is_debugged else f(x), {"u": -x})


def test_items_that_swap_places_or_turn_around():
    @buffer_callback(inplace="levels")
    def rotate(levels):
        levels[0], levels[1] = levels[1], levels[0][::-1]

    a, b = random(3), random(3, seed=1)
    assert_close(rotate([a, b]), [b, a[::-1]])


def test_a_rule_rebinds_an_item():
    f = buffer_callback(lambda p: 3 * p["w"])

    @f.def_vjp
    def _(primals, cotangent, out):
        out.p["w"] = 3 * cotangent

    assert_close(jax.grad(f)({"w": 1.0}), {"w": jnp.float32(3)})


def test_writing_through_a_reshaped_or_removed_item():
    def f(x, out):
        out["a"] = out["a"].reshape(-1)
        out["a"][:] = x.reshape(-1)
        out.pop("b")[...] = -x

    x = random((2, 3))
    assert_close(buffer_callback(f, {"a": "x", "b": "x"})(x), {"a": x, "b": -x})


def test_a_rebound_item_must_fit():
    def f(state):
        state["t"] = xp().zeros(5, "f4")

    with raises_in_call(CallbackError, r"float32\[5\] for state\['t'\]"):
        run(buffer_callback(f, inplace="state"), {"t": random(2)})


def warnings_of(function, *args):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run(function, *args)
        result = run(function, *args)
    return result, [str(warning.message) for warning in caught]


def test_an_added_item_brings_a_warning():
    f = buffer_callback(lambda state: state.update(T=state["t"] + 1), inplace="state")
    (message,) = warnings_of(f, {"t": 1.0})[1]
    assert "added the item ['T']" in message


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("view", [lambda a: a[::-1], lambda a: a.T, lambda a: a[:, ::-1]])
def test_a_rearranging_view_is_an_error(view, order):
    def negate(x, out):
        return view(xp().negative(x, out=out))

    f, x = buffer_callback(negate, order=order), random((4, 3, 3))
    with raises_in_call(jaxcb.CallbackError, "negate returned a view that rearranges out.*None"):
        run(jax.vmap(f), x)


@pytest.mark.parametrize("order", "CF")
def test_other_views_are_fine(order):
    for view in [lambda a: a[...], lambda a: a[1:], lambda a: a.ravel(order), lambda a: a.T]:
        f = buffer_callback(lambda x, out, view=view: view(xp().negative(x, out=out)), order=order)
        assert warnings_of(f, random((2, 3)))[1] == []


def test_buffers_returned_in_another_order():
    @buffer_callback(inplace=("old", "new"))
    def leapfrog(old, new):
        old += 10 * new
        return new, old

    with raises_in_call(jaxcb.CallbackError, r"as \(new, old\).*return None"):
        run(leapfrog, 1.0, 2.0)


Pair = collections.namedtuple("Pair", "first second")


@pytest.mark.parametrize("make", [lambda a, b: (a, b), lambda a, b: [a, b], Pair, State])
@pytest.mark.parametrize("way", ["write", "write and return", "return", "rebind"])
def test_each_way_to_give_a_result_in_each_container(make, way):
    def pack(a, b):
        return State([a, b]) if make is State else make(a, b)

    def write(x, out):
        for factor, leaf in enumerate(jax.tree.leaves(out), 2):
            xp().multiply(x, factor, out=leaf)
        return out if way == "write and return" else None

    def rebind(x, out):
        out["all"] = pack(2 * x, 3 * x)

    function = {"return": lambda x: {"all": pack(2 * x, 3 * x)}, "rebind": rebind}.get(way, write)
    f = buffer_callback(function, lambda x: {"all": pack(x, x)})
    for x in (random(()), random((0,)), random((2, 3))):
        assert_close(f(x), {"all": pack(2 * x, 3 * x)})


@pytest.mark.parametrize("status", [0.0, np.float32(0), np.array(0, "f4"), "on the platform"])
def test_a_returned_scalar_does_not_overwrite_a_written_out(status):
    def f(x, out):
        out.fill(5)
        return 0 * x if isinstance(status, str) else status

    with raises_in_call(CallbackError, "which would be lost"):
        run(buffer_callback(f), 1.0)


@pytest.mark.parametrize("dtype", ["f4", "i4", "f2", "bool"])
def test_a_returned_scalar_fills_an_unwritten_out(dtype):
    f = buffer_callback(lambda x, out: np.dtype(dtype).type(1), Type((), dtype))
    assert_close(f(1.0), jnp.ones((), dtype))
