"""The audit of a Numba kernel, and floats that it stores in an integer result."""

import jax.numpy as jnp
import numpy as np
import pytest

from jaxcb import CallbackError, buffer_callback

from support import Type, raises_in_call, run

numba = pytest.importorskip("numba")


def by_index(x, out):
    for i in numba.prange(x.size):
        out[i] = x[i] / 2


def through_a_view(x, out):
    rows = out.reshape(2, 2)
    for row in rows:
        row.fill(x[0] / 2)


helper = numba.njit(by_index)


def through_a_helper(x, out):
    helper(x, out=out[:])


@pytest.mark.parametrize(
    ("kernel", "options"),
    [
        (helper, {}),
        (helper, {"nan_on": ValueError}),
        *((numba.njit(f), {}) for f in (through_a_view, through_a_helper)),
    ],
)
def test_a_stored_float_is_refused(kernel, options):
    with pytest.raises(TypeError, match=r"stores float64 in out.*result_shape_dtypes"):
        buffer_callback(kernel, **options)(jnp.arange(4))


def test_what_stores_only_integers_or_is_declared():
    @numba.njit
    def rounds(x, out):
        work = np.empty_like(out)
        for i in range(x.size):
            work[i] = x[i] / 2
            out[i] = int(x[i] / 2) + work[i]

    x = jnp.arange(4)
    assert buffer_callback(rounds)(x).tolist() == [0, 0, 2, 2]
    assert buffer_callback(lambda x, out: rounds(x, out))(x).tolist() == [0, 0, 2, 2]
    assert buffer_callback(helper, Type((4,), "i4"))(x).tolist() == [0, 0, 1, 1]


def test_a_kernel_that_skips_an_element():
    @numba.njit
    def skips(x, out):
        out[1:] = x[1:]

    with raises_in_call(CallbackError, "only part of out: element 0"):
        run(buffer_callback(skips), jnp.ones(100))
