"""Families of functions whose derivative is known, and of black boxes that stand for them."""

import zlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.integrate
import scipy.optimize


class Family(NamedTuple):
    #: Analytic, so that a complex step gives its derivative.
    exact: Callable
    draw: Callable
    #: What stands for it, if that is not itself.
    rough: Callable | None = None

    def black_box(self, x):
        return np.atleast_1d(np.asarray((self.rough or self.exact)(x), np.float64))

    def points(self, count, seed=0):
        rng = np.random.default_rng(seed)
        return [np.asarray(self.draw(rng), np.float64) for _ in range(count)]

    def error(self, x, jacobian):
        """The worst entry over the largest, with each input in units of its size."""
        units = np.where(x == 0, 1, abs(x))
        steps = 1e-40j * np.diag(units)
        exact = 1e40 * np.stack([np.atleast_1d(self.exact(x + e)).imag for e in steps], 1)
        return np.max(abs(np.reshape(jacobian, exact.shape) * units - exact)) / np.max(abs(exact))


GRID = np.linspace(0.2, 3, 8)


def ringing(p):
    return p[0] * np.exp(-0.3 * p[1] * GRID) * np.cos(p[2] * GRID)


def misfit(p):
    return np.sum((ringing(p) - 0.1) ** 2)


def banana(x):
    return np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def arrhenius(p):
    return p[0] * np.exp(-p[1] / (8.314 * p[2]))


def printed(values, form):
    return np.array([float(format(value, form)) for value in np.atleast_1d(values)])


def noise(x, shape=()):
    return np.random.default_rng(zlib.crc32(x.tobytes())).standard_normal(shape)


def cube_root(a):
    return a ** (1 / 3)


def fixed_point(a):
    if a[0] <= 0:
        return np.nan
    y, previous = 1.0, 0.0
    while abs(y - previous) > 1e-5:
        y, previous = 0.9 * y + 0.1 * a[0] / y**2, y
    return y


def logistic(p):
    return 1 / (1 + (1 / p[0] - 1) * np.exp(-p[1] * GRID))


def logistic_by_solver(p):
    if not 0 < p[0] < 1:  # The solution could blow up, and the solver never end.
        return np.nan * GRID
    options = {"t_eval": GRID, "method": "LSODA", "rtol": 1e-6, "atol": 1e-9}
    return scipy.integrate.solve_ivp(lambda _, y: p[1] * y * (1 - y), (0, 3), p[:1], **options).y[0]


def uniform(low, high, size=1):
    return lambda rng: rng.uniform(low, high, size)


def decades(low, high, size=1):
    return lambda rng: 10 ** rng.uniform(low, high, size)


def beside(point, low, high):
    return lambda rng: point + rng.choice([-1, 1]) * decades(low, high)(rng)


three = uniform(0.5, 2, 3)

SMOOTH = {
    "a damped wave": Family(ringing, three),
    "a sum of squares": Family(misfit, three),
    "Rosenbrock": Family(banana, uniform(1.2, 3, 10)),
    "SI units": Family(arrhenius, lambda rng: [1e13, 8e4, 600] * three(rng)),
    "a product": Family(np.prod, decades(-4, 4, 5)),
    "log of a tiny value": Family(np.log, decades(-200, -5)),
    "a power law": Family(lambda x: x[0] ** 2 / x[1], decades(-12, -6, 2)),
}

ROUGH = {
    "prints 4 digits": Family(ringing, three, lambda p: printed(ringing(p), ".4g")),
    "prints 6 digits": Family(ringing, three, lambda p: printed(ringing(p), ".6g")),
    "prints 7 digits of a sum": Family(misfit, three, lambda p: printed(misfit(p), ".7g")),
    "prints 5 decimals": Family(np.sqrt, uniform(0.01, 9), lambda x: printed(np.sqrt(x), ".5f")),
    "reads 4 decimals": Family(ringing, three, lambda p: ringing(printed(p, ".4f"))),
    "reads 6 digits": Family(
        arrhenius, SMOOTH["SI units"].draw, lambda p: arrhenius(printed(p, ".6g"))
    ),
    "reads one input short": Family(misfit, three, lambda p: misfit([*p[:2], p[2].round(4)])),
    "float32 inside": Family(misfit, three, lambda p: np.float32(misfit(p.astype("f4")))),
    "jitter of 1e-10": Family(misfit, three, lambda p: misfit(p) * (1 + 1e-10 * noise(p))),
    "jitter of 1e-5": Family(ringing, three, lambda p: ringing(p) + 1e-5 * noise(p, 8)),
    "a ripple": Family(np.exp, uniform(0.5, 2), lambda x: np.exp(x) + 1e-7 * np.sin(1e9 * x)),
    "bisection": Family(
        cube_root,
        uniform(1, 9),
        lambda a: scipy.optimize.bisect(lambda y: y**3 - a[0], 0, 7, xtol=1e-5),
    ),
    "a fixed point": Family(cube_root, uniform(2, 9), fixed_point),
    "an ODE solver": Family(logistic, uniform([0.1, 1], [0.4, 2], 2), logistic_by_solver),
    "a large offset": Family(lambda x: 1e11 + np.cos(x), uniform(0.5, 2)),
    "a hidden offset": Family(np.cos, uniform(0.5, 2), lambda x: (1e9 + np.cos(x)) - 1e9),
    "a date with a trend": Family(
        lambda t: 0.01 * (t - 2.46e6) + np.sin(2.3 * (t - 2.46e6)), uniform(2.46e6, 2.4601e6)
    ),
    "a date and 7 digits": Family(
        lambda t: np.sin(t - 2.46e6 + GRID),
        uniform(2.46e6, 2.4601e6),
        lambda t: printed(np.sin(t - 2.46e6 + GRID), ".7g"),
    ),
    "Unix time": Family(
        lambda p: p[1] * np.sin((p[0] - 1.7e9) / 60 + GRID), uniform([1.7e9, 1], [1.71e9, 2], 2)
    ),
    "a narrow line": Family(
        lambda w: 1 - 0.5 * np.exp(-(((w - 589) * 1e4) ** 2)), beside(589, -5, -4)
    ),
    "a small scale at zero": Family(lambda x: np.arctan(x * 1e13 + 0.3), uniform(0, 0)),
    "near a pole": Family(lambda x: 1 / (x - 2), beside(2, -9, -3)),
    "near the end of a domain": Family(np.arccos, lambda rng: 1 - decades(-9, -3)(rng)),
    "near a kink": Family(lambda x: np.where(x.real > 1, 3 * x - 2, x**2), beside(1, -8, -5)),
    "near a jump": Family(lambda x: np.sin(x) + (x.real > 1), beside(1, -9, -5)),
    "a steep rise": Family(lambda x: np.exp((x - 1) * 1e6), beside(1, -7, -5)),
    "exp of a tiny value": Family(np.exp, decades(-200, -5)),
    "hidden rounding": Family(lambda x: np.exp(x) - 1, decades(-20, -6)),
    "saturation": Family(lambda x: 1 + x / (x + 1e-11), decades(-40, -12)),
}
