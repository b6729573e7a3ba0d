"""A wrong declaration or call is refused before anything runs, by name and with a remedy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcb
from jaxcb import buffer_callback

from support import Type, eager_and_jit


def solver(x, y, out=None):
    pytest.fail("The function ran.")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"static_argnames": "z"}, r"static_argnames names 'z'.*Choose from \(x, y\)"),
        ({"static_argnums": 2}, "static_argnums names 2"),
        ({"nondiff_argnames": 1.5}, "nondiff_argnames got 1.5"),
        ({"inplace": "out"}, "inplace names 'out'"),
        ({"inplace": ("x", 0)}, "repeats an argument"),
        ({"inplace": "x", "static_argnums": 0}, "both inplace and static"),
        ({"order": "K"}, "order='K'. Choose from 'C', 'F'"),
        ({"order": {"z": "F"}}, "order names 'z'"),
        ({"vmap_method": "vectorized"}, "vmap_method='vectorized'. Choose"),
        ({"vmap_method": "parallel", "ordered": True}, "ordered=True cannot hold"),
        ({"arrays": "jax"}, "arrays='jax'. Choose"),
        ({"compute_dtype": int}, "compute_dtype=.*Give a floating type"),
        ({"signature": "n->n"}, "not a gufunc signature"),
        ({"result_shape_dtypes": "z"}, "result_shape_dtypes names 'z'"),
        ({"result_shape_dtypes": np.float32}, "has no shape and dtype"),
        ({"input_output_aliases": [(0, 0)]}, "Give a dict"),
        ({"vectorized": True}, "unknown option 'vectorized'"),
    ],
)
def test_at_decoration(options, message):
    with pytest.raises((TypeError, ValueError), match=f"^solver: .*{message}"):
        buffer_callback(solver, **options)


@eager_and_jit
@pytest.mark.parametrize(
    ("options", "args", "message"),
    [
        ({}, [1.0], r"missing a required argument: 'y'. Call it as solver\(x, y\)"),
        ({}, [1.0, {"k": "text"}], r"y\['k'\] is str.*static_argnames='y'"),
        ({}, [1.0, 2**70], "y is int"),
        ({}, [np.array(["a"]), 1.0], "x is ndarray"),
        ({}, [np.ones(2), np.ones(3)], r"do not broadcast \(x \(2,\), y \(3,\)\)"),
        ({}, [None, None], "do not determine the result's dtype"),
        ({"signature": "(n)->(n)"}, [np.ones(2)] * 2, "has 1 inputs, but the call has 2"),
        ({"signature": "(n),(n)->()"}, [np.ones(2), np.ones(3)], "y has shape .* is 2, not 3"),
        ({"signature": "(n),()->()"}, [1.0, 1.0], "x has shape .* at least 1 axes"),
        ({"signature": "(),()->(k)"}, [1.0, 1.0], r"size of \(k\)"),
        ({"signature": "(),()->()"}, [np.ones(2), np.ones(3)], "batch axes do not broadcast"),
        ({"input_output_aliases": {0: 0}}, [1.0, np.ones(2)], r"x is float32\[\] .* float32\[2\]"),
        ({"input_output_aliases": {2: 0}}, [1.0, 1.0], "has 2 input leaves"),
        ({"result_shape_dtypes": Type((), "f8")}, [1.0, 1.0], "x64 is off.*compute_dtype"),
        ({"result_shape_dtypes": lambda x, y: (2,)}, [1.0, 1.0], "gives 2 for out"),
        ({"result_shape_dtypes": lambda z: z}, [1.0, 1.0], "does not fit the call"),
        ({"result_shape_dtypes": Type((1,) * 65, "f4")}, [1.0, 1.0], "out has 65 dimensions"),
    ],
)
def test_at_the_call(mode, options, args, message):
    f = buffer_callback(solver, **options)
    with pytest.raises((TypeError, ValueError), match=f"^solver: .*{message}"):
        mode(lambda: f(*args))()


def test_a_tracer_as_a_static_argument():
    with pytest.raises(TypeError, match="static argument y holds a traced value"):
        jax.jit(buffer_callback(solver, static_argnames="y"))(1.0, [1.0])


def test_passing_out():
    with pytest.raises(TypeError, match="XLA provides that buffer"):
        buffer_callback(solver)(1.0, 1.0, out=jnp.ones(()))


def test_arguments_in_the_wrong_place():
    with pytest.raises(TypeError, match="Pass a callable first"):
        buffer_callback(Type((), "f4"))
    with pytest.raises(TypeError, match="is a callback already"):
        buffer_callback(buffer_callback(solver))
    with pytest.raises(TypeError, match="solver: got result_shape_dtypes="):
        jaxcb.pure_callback(solver, (2, 3), 1.0, 1.0)
    with pytest.raises(ValueError, match="platform='gpu'"):
        buffer_callback(solver).def_platform("gpu")
