import jax
import jax.numpy as jnp
import pytest

import stored
from support import assert_close

pytest.importorskip("torch")


def test_a_torch_callback_that_a_release_has_pickled():
    f = stored.load("pytorch")["function"]
    assert_close(jax.value_and_grad(f)(1.0), jax.value_and_grad(jnp.sin)(1.0))
