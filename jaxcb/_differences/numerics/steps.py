"""How far a value is moved first, how far it may be moved, and to which side."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, Any]
Method: TypeAlias = Literal["central", "forward", "complex"]

#: Where a step cannot go to both sides, its nearer point lies at this fraction of it.
_NEARER = 0.4472


@dataclass(frozen=True)
class Scheme:
    """The kind of difference to take, and the accuracy to ask of it."""

    method: Method
    #: The machine epsilon, and the smallest normal number, of the narrowest type.
    epsilon: float
    least: float
    #: The user's step for a value of 1.
    step: float | None = None
    #: In a difference of differences, the "inner" one gives the function of the "outer" one.
    role: Literal["alone", "inner", "outer"] = "alone"

    @cached_property
    def is_central(self) -> bool:
        """Whether a first step has two points. An inner difference has to be accurate."""
        return self.method == "central" or self.role == "inner"

    @cached_property
    def noise(self) -> float:
        """The relative error that the function's values are expected to have."""
        noise = self.epsilon
        if self.step and self.method != "complex":
            noise = self.step ** (3 if self.method == "central" else 2)
        # The outer difference magnifies the inner one's noise, but not its smooth error.
        return float(noise ** {"alone": 1, "inner": 0.87, "outer": 2 / 3}[self.role])

    @cached_property
    def rounding(self) -> float:
        """The same, as far as it is certain: a user's step may be long for other reasons."""
        return float(self.epsilon ** (2 / 3 if self.role == "outer" else 1)) / 2

    @cached_property
    def unit(self) -> float:
        """The central step for a value of 1, which balances noise against the formula's error."""
        return float(self.noise ** (1 / 3))

    @cached_property
    def tolerance(self) -> float:
        """The relative error at which a slope needs no search."""
        return float(max(min(self.epsilon**0.25, 3e-3), 4 * self.unit**2))

    @cached_property
    def tight_tolerance(self) -> float:
        """The same where the error is the step's fault, and not the function's."""
        factor = {"alone": 1e4, "inner": 1, "outer": 100}[self.role]
        return min(self.tolerance, factor * self.unit**2)

    @cached_property
    def floor(self) -> float:
        """The fraction of a line's largest slope below which its others count as that large."""
        best = self.noise**0.5 if self.method == "forward" else self.unit**2
        return min(1e3 * best / self.tolerance, 1)


class Reach(NamedTuple):
    """Lengths, one of each kind for each value or line. All but `size` are zero for a constant."""

    #: That of a change which matters, as far as is known.
    size: Array
    #: The first step of the scheme's method, and of a central difference.
    first: Array
    central: Array
    #: The central step if the value were at least 1.
    usual: Array
    shortest: Array
    longest: Array
    #: The room on each side.
    above: Array
    below: Array

    def farther(self, step: Array) -> Array:
        return np.where(self.above >= step, step, -step)

    def offsets(self, step: Array) -> tuple[Array, Array]:
        """The two points of a second-order difference: on both sides, if there is room."""
        far = self.farther(step)
        return np.where(np.minimum(self.above, self.below) >= step, -far, _NEARER * far), far


def reach_of(
    x: Array,
    scheme: Scheme,
    *,
    modulus: Array,
    scale: Array,
    lower: Array,
    upper: Array,
    resolution: Array,
) -> Reach:
    """`x` may be one part of a complex value. `scale` is NaN where the user gave none."""
    known = np.where(np.isfinite(x), x, 0)
    has_scale = scale > 0
    size = np.where(has_scale, scale, np.where((modulus > 0) & (modulus < np.inf), modulus, 1))
    # At most half of the way to zero, where the domain of log(x) ends.
    margin = np.where(modulus == np.abs(known), known / 2, 0)
    above = np.minimum(_room(upper - known), np.where(margin < 0, -margin, np.inf))
    below = np.minimum(_room(known - lower), np.where(margin > 0, margin, np.inf))
    room = np.maximum(above, below)
    shortest = np.maximum(1.15 * resolution * np.abs(known), 4 * scheme.least)

    # Below 1 a step shrinks more slowly than its value, which suits both log(x) and exp(x).
    knee = (2 * scheme.rounding) ** (1 / 3)
    smallness = np.where(has_scale, 1, np.clip(size, knee, 1))
    first = central = np.maximum(scheme.unit * size / np.cbrt(smallness), shortest)
    if scheme.method == "forward" and not scheme.is_central:
        unit = scheme.noise ** (0.5 if scheme.role == "alone" else 0.42)
        first = np.maximum(unit * size / np.sqrt(smallness), shortest)
    elif scheme.method == "complex":
        # Nothing is subtracted, so the step has only to be far below its value and above underflow.
        first = np.minimum(size * scheme.epsilon, scheme.least ** (1 / 3) * np.maximum(size, 1))
        first = np.maximum(scheme.step * size if scheme.step else first, 2**10 * scheme.least)
    usual = np.maximum(scheme.unit * np.where(has_scale, size, np.maximum(size, 1)), central)
    longest = np.maximum(0.1 * np.maximum(np.maximum(size, np.abs(known)), 1), usual)
    steps = (np.minimum(step, room) for step in (first, central, usual, shortest, longest))
    return Reach._make([size, *steps, above, below])


def _room(distance: Array) -> Array:
    """A little less, so that rounding cannot carry a point past its bound."""
    room: Array = np.maximum(distance * (1 - 2.0**-49), 0)
    return room


def parabola(
    near: Array, far: Array, at_near: Array | int, at_far: Array | int
) -> tuple[Array, Array]:
    """Through the origin and two changes: its slope, and what its bend adds to that over `far`."""
    secant = at_near / near
    bend = (at_far / far - secant) * (far / (far - near))
    return secant - bend * (near / far), bend * np.sign(far)


def noise_gain(near: Array, far: Array) -> Array:
    """The error of such a slope, for each unit of error in the function's values."""
    gain: Array = np.where(near == -far, 1, 6) / np.abs(far)
    return gain
