"""Takes finite differences of a NumPy function, with no JAX."""

import dataclasses

import numpy as np

from jaxcb._differences.numerics import products
from jaxcb._differences.numerics.findings import Findings
from jaxcb._differences.numerics.lines import Lines, Neighbourhood
from jaxcb._differences.numerics.steps import Scheme, reach_of


@dataclasses.dataclass
class Outcome:
    points: list
    findings: Findings
    slopes: np.ndarray = None


def differences(
    function,
    x,
    method="central",
    *,
    dtype=np.float64,
    bounds=(-np.inf, np.inf),
    step=None,
    scale=np.nan,
    tangent=None,
):
    """The Jacobian, or its product with `tangent`. `points` lacks that of the value."""
    x, limits = np.atleast_1d(np.asarray(x, dtype)).astype(float)[None], np.finfo(dtype)
    outcome = Outcome([], Findings())

    def at(point):
        is_real = point.dtype.kind == "f"
        value = np.atleast_1d(function(point.astype(dtype) if is_real else point))
        return value.astype(dtype).astype(float) if is_real else value

    def batch(_, points):
        outcome.points.extend(points)
        return np.array([*map(at, points)])

    with np.errstate(all="ignore"):
        scheme = Scheme(method, float(limits.eps), float(limits.tiny), step)
        resolution, (lower, upper) = np.full_like(x, limits.eps), bounds
        reach = reach_of(
            x, scheme, modulus=abs(x), scale=scale, lower=lower, upper=upper, resolution=resolution
        )
        value, inputs = at(x[0])[None], np.arange(x.size)[None]
        around = Neighbourhood(batch, scheme, np.arange(1), x, value, reach, resolution, inputs)
        if tangent is None:
            outcome.slopes = products.jacobian(Lines(around, reach), outcome.findings)[0].T
        else:
            tangents = np.reshape(tangent, (1, 1, -1))
            outcome.slopes = products.push_forward(around, None, tangents, outcome.findings)[0, 0]
    return outcome
