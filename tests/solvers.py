"""A callback with a residual that records what is done with it."""

import weakref

import jax
import jax.numpy as jnp
import numpy as np

from jaxcb import buffer_callback


class Tape:
    def __init__(self, slope):
        self.slope = slope


class Sine:
    """A solver that counts its runs and its live residuals."""

    def __init__(self, **options):
        self.plain, self.forward, self.tapes = [], [], weakref.WeakSet()
        self.most_alive = 0
        self.f = buffer_callback(lambda x: (self.plain.append(1), np.sin(x))[1], **options)
        self.f.def_fwd(self._forward)
        self.f.def_jvp(lambda primals, tangents, residual: residual.slope * tangents.x)
        self.f.def_vjp(lambda primals, cotangent, residual: residual.slope * cotangent)

    def _forward(self, x):
        self.forward.append(1)
        tape = Tape(np.cos(x))
        self.tapes.add(tape)
        self.most_alive = max(self.most_alive, len(self.tapes))
        return np.sin(x), tape

    @property
    def runs(self):
        return len(self.plain) + len(self.forward)


def total(f):
    return lambda x: jnp.sum(f(x) ** 2)


def scanned(f):
    return lambda xs: jax.lax.scan(lambda c, x: (y := f(x + c / 4), y), xs[0] * 0, xs)[1]
