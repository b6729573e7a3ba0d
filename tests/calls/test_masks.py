"""A masked call, which derivatives use to keep a function from points that nobody asked for."""

import concurrent.futures

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcb import buffer_callback
from jaxcb._primitive.masking import bind_where

from support import VMAP_METHODS, assert_close, random, to_host


@pytest.mark.parametrize("method", [*VMAP_METHODS, "executor"])
@pytest.mark.parametrize("mask", [[[0, 1, 1], [0, 0, 1]], [[0, 1, 0]], [[0], [0]], [[1]]])
def test_the_function_sees_only_wanted_elements(method, mask):
    seen = set()

    def product(x, y):
        seen.update((to_host(x) + 100 * to_host(y)).ravel().tolist())
        return x * y

    x, y, mask = random((2, 3, 4)), random((2, 1, 4), seed=1), jnp.array(mask, bool)
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        options = {"executor": pool} if method == "executor" else {"vmap_method": method}
        (equation,) = jax.make_jaxpr(buffer_callback(product, **options))(x[0, 0], y[0, 0]).eqns
        (found,) = bind_where(equation.params["operation"], [x, y], mask, 2)
        assert_close(found, jnp.where(mask[..., None], x * y, 0))
    wanted = np.broadcast_to(mask, (2, 3))
    assert seen == set((np.asarray(x) + 100 * np.asarray(y))[wanted].ravel().tolist())
