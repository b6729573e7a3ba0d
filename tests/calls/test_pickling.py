import copy
import dataclasses
import pickle

import numpy as np
import pytest

from jaxcb import buffer_callback, memoize

duplicators = pytest.mark.parametrize(
    "duplicate",
    [copy.copy, copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))],
    ids=["copy", "deepcopy", "pickle"],
)


@buffer_callback
def double(x):
    return 2 * x


@memoize
def triple(x):
    return 3 * x


@dataclasses.dataclass(eq=False)
class Scaler:
    factor: float

    @buffer_callback
    def scale(this, x):
        return this.factor * x


@duplicators
@pytest.mark.parametrize("function", [double, triple, Scaler.scale])
def test_a_decorated_function_goes_by_its_name(duplicate, function):
    assert duplicate(function) is function


def test_a_method_follows_the_copy_of_its_object():
    original = Scaler(2.0).scale
    for duplicate in (copy.deepcopy(original), pickle.loads(pickle.dumps(original))):
        duplicate.__self__.factor = 5.0
        assert (original(1.0), duplicate(1.0)) == (2, 5)


@duplicators
@pytest.mark.parametrize("wrap", [buffer_callback, memoize])
@pytest.mark.parametrize("function", [np.sin, lambda x: x, double.__wrapped__])
def test_any_other_is_refused(duplicate, wrap, function):
    with pytest.raises(TypeError, match=rf"{function.__name__}: .* by its name.*top level"):
        duplicate(wrap(function))
