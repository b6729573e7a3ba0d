"""A callback with finite differences that notes where it is called."""

import jax
import numpy as np

from jaxcb import buffer_callback

from support import to_host

METHODS = ["central", "forward", "complex"]
_OF_DIFFERENCES = ("method", "bounds", "sparsity", "scale", "step")


def recorded(function, result=None, **options):
    """Returns the callback, and the list of its arguments so far."""
    own = {name: options.pop(name) for name in _OF_DIFFERENCES if name in options}
    points = []

    def model(x):
        points.append(to_host(x))
        return function(x)

    f = buffer_callback(model, result, **options)
    f.def_finite_difference(**own)
    return f, points


def count(points, function, *args):
    """What a function gives, and how many calls that takes."""
    points.clear()
    return jax.block_until_ready(function(*args)), len(points)


def chain(x, np=np):
    """Its Jacobian is tridiagonal."""
    padded = np.concatenate([0 * x[:1], x, 0 * x[:1]])
    return np.exp(x) * padded[2:] + np.sin(padded[:-2]) + x
