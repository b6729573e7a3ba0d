"""The mistakes of a first call of an f2py routine, which these functions imitate."""

import numpy as np
import pytest

from jaxcb import CallbackError, buffer_callback

from support import raises_in_call, random, run

pytestmark = pytest.mark.cpu_only


def test_a_result_beside_an_update_that_the_signature_describes():
    f = buffer_callback(lambda x, y: 2 * y, signature="(n),(n)->(n)", inplace="y")
    with raises_in_call(CallbackError, "only results are the arguments in inplace=.* declare the"):
        run(f, random(3), random(3))


def test_a_name_for_a_routine_that_publishes_none():
    axpy = pytest.importorskip("scipy.linalg.blas").saxpy
    with pytest.raises(TypeError, match=r"does not publish the names.* Give its position"):
        buffer_callback(axpy, inplace="y")(random(3), random(3))


def test_an_inout_argument_that_is_read_only():
    def routine(y):
        raise ValueError("failed to initialize intent(inout) array -- input not fortran contiguous")

    with raises_in_call(ValueError, "f2py says so of a read-only array too.* inplace="):
        run(buffer_callback(routine), random(3))


@pytest.mark.parametrize("step", [{"x": 0.1}, np.full(3, 0.1), [0.1], "0.1"])
def test_a_step_for_each_value(step):
    with pytest.raises(TypeError, match=r"one relative step for all values.* scale="):
        buffer_callback(np.sin).def_finite_difference(step=step)
