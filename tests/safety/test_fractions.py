"""The result is an integer only because the arguments are."""

import concurrent.futures

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcb import CallbackError, buffer_callback

from support import Type, raises_in_call, run


def item_by_item(values, out):
    for index, value in enumerate(values):
        out[index] = float(value)


STORES = {
    "whole": lambda values, out: out.__setitem__(..., values),
    "slice": lambda values, out: out[:].reshape(2, 2).__setitem__(..., values.reshape(2, 2)),
    "list": lambda values, out: out.__setitem__(slice(None), values.tolist()),
    "items": item_by_item,
    "put": lambda values, out: out.put(range(4), values),
    "fill": lambda values, out: (out.fill(values[1]), item_by_item(values // 1, out))[1],
    "sum": lambda values, out: np.sum(values[None], 0, out=out),
    "mean": lambda values, out: np.mean([2 * values, 0 * values], 0, out=out),
    "unsafe": lambda values, out: np.add(values, 0, out=out, casting="unsafe"),
    "at": lambda values, out: (out.fill(0), np.add.at(out, range(4), values))[1],
    "flat": lambda values, out: setattr(out, "flat", values),
    "flat items": lambda values, out: item_by_item(values, out.flat),
    "real": lambda values, out: setattr(out, "real", values),
    "diagonal": lambda values, out: (
        np.fill_diagonal(out.reshape(2, 2), values[1]),
        item_by_item(values // 1, out),
    )[1],
    "place": lambda values, out: np.place(out, values >= 0, values.tolist()),
    "putmask": lambda values, out: np.putmask(out, values >= 0, values=values.tolist()),
    "take": lambda values, out: np.take(values, range(4), 0, out, "clip"),
    "choose": lambda values, out: np.choose(np.zeros(4, int), [values], out=out),
    "compress": lambda values, out: np.compress(values >= 0, values, out=out),
}


# NumPy 2.5 says so of any floats that `take` and `compress` store in integers.
@pytest.mark.filterwarnings("ignore:Implicit casting of output:DeprecationWarning")
@pytest.mark.parametrize("store", STORES)
def test_a_fraction_is_an_error_and_a_whole_number_is_not(store):
    f = buffer_callback(lambda x, out: STORES[store](x / 2, out), arrays="numpy")
    assert f(2 * jnp.arange(4)).tolist() == [0, 1, 2, 3]
    with raises_in_call(CallbackError, r"stored 0\.5 in out.*result_shape_dtypes"):
        run(f, jnp.arange(4))


def root(x, out):
    out[...] = np.sqrt(x)


def test_with_a_signature_a_boolean_and_an_executor():
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        for options in ({"signature": "()->()"}, {"executor": pool}, {"nan_on": Exception}):
            with raises_in_call(CallbackError, "result_shape_dtypes"):
                run(jax.vmap(buffer_callback(root, arrays="numpy", **options)), jnp.arange(3))
    with raises_in_call(CallbackError, "is bool only because"):
        run(buffer_callback(lambda x, out: out.fill(x / 2), arrays="numpy"), True)


def test_numpys_own_refusal_names_the_remedy():
    f = buffer_callback(lambda x, out: np.sqrt(x, out=out), arrays="numpy")
    with pytest.raises(jax.errors.JaxRuntimeError, match="result_shape_dtypes"):
        run(f, 2)


def test_what_is_meant_to_be_truncated():
    def with_temporaries(x, out):
        out[...] = x
        out += 1
        for temporary in (out.copy(), out * 2, np.empty_like(out)[:]):
            temporary[...] = 0.5
        return np.multiply(out, 2, out=out)

    assert buffer_callback(root, Type((), "i4"), arrays="numpy")(2) == 1
    assert buffer_callback(with_temporaries, arrays="numpy")(jnp.arange(2)).tolist() == [2, 4]


def test_flat_reads_as_numpys_own_does():
    def count(x, out):
        out.flat = x.flat
        out.flat[1] += 10
        flat = out.flat
        first = next(flat)
        assert (first, flat.index, flat.coords, len(flat)) == (0, 1, (0, 1), 4)
        assert list(flat) == [11, 2, 3]
        assert (out.flat == 11).tolist() == [False, True, False, False]
        assert np.sum(out.flat) == out.flat.copy().sum() == np.take(out, range(4)).sum() == 16

    f = buffer_callback(count, arrays="numpy")
    assert f(jnp.arange(4).reshape(2, 2)).tolist() == [[0, 11], [2, 3]]


def test_a_kept_slice_is_rescued():
    kept = []
    f = buffer_callback(lambda x, out: (out.fill(7), kept.append(out[1:]))[1], arrays="numpy")
    with raises_in_call(CallbackError, "kept a reference to out"):
        run(f, jnp.arange(3))
    assert kept[0].tolist() == [7, 7]
    assert kept[0].base.flags.owndata
