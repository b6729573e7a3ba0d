"""What the user has to be told of a derivative."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from jaxcb._differences.numerics.steps import Array


class Place(NamedTuple):
    element: int
    #: Those that moved.
    inputs: Array
    result: int


class Contradiction(NamedTuple):
    """A real step in many inputs has another effect than complex steps, or the pattern, predict."""

    place: Place
    real: float
    predicted: float
    is_sparse: bool


@dataclass
class Findings:
    """What went wrong in one derivative. It keeps the first case of each kind."""

    #: With the steps that were tried, and their slopes.
    unsteady: tuple[Place, Array, Array] | None = None
    stairs: Place | None = None
    contradiction: Contradiction | None = None
    #: The elements in which some line had no finite value at any step.
    failed: set[int] = field(default_factory=set)
