"""`sin(x) * y` with rules. The record is in a module, so that pickled copies share it."""

import threading
import weakref

import jax
import jax.numpy as jnp
import numpy as np

from support import to_host

#: The pairs at which the function has run, and at which its twin has.
points, twins_points = [], []
tapes = weakref.WeakSet()


def clear():
    points.clear(), twins_points.clear(), tapes.clear()


def _pairs(x, y):
    return np.stack(np.broadcast_arrays(to_host(x), to_host(y)), -1).reshape(-1, 2).tolist()


def twin(x, y):
    jax.debug.callback(lambda x, y: twins_points.extend(_pairs(x, y)), x, y)
    return jnp.sin(x) * y


def function(x, y):
    points.extend(_pairs(x, y))
    return np.sin(x) * y


def with_jacobian(x, y):
    value = function(x, y)
    return value, (np.cos(x) * y, np.sin(x) + 0 * y)


def jvp(primals, tangents):
    return np.cos(primals.x) * primals.y * tangents.x + np.sin(primals.x) * tangents.y


class Tape:
    def __init__(self, x, y, sign):
        self.slopes = sign * np.cos(x) * y, sign * np.sin(x)
        self.shapes, self.thread = (x.shape, y.shape), threading.get_ident()
        tapes.add(self)

    def applied(self, primals, sign, dx, dy):
        assert self.shapes == (primals.x.shape, primals.y.shape)
        return sign * self.slopes[0] * dx, sign * self.slopes[1] * dy


def declare_residual(f, sign, modes):
    """Rules of one sign are wrong with a residual of the other."""
    f.def_fwd(lambda x, y: (function(x, y), Tape(x, y, sign)))
    if "forward" in modes:
        f.def_jvp(lambda p, t, residual: sum(residual.applied(p, sign, t.x, t.y)))
    if "reverse" in modes:
        f.def_vjp(lambda p, c, residual: residual.applied(p, sign, c, c))
