"""What watched runs have shown of some code, for one kind of arguments.

Watching is slow, so later runs go unwatched, and take only the precautions that are noted here.
"""

from __future__ import annotations

import collections
import enum
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class RequiresGrad(enum.IntEnum):
    """Which tensors must require a gradient, for code that calls autograd itself."""

    NONE = 0
    PARAMS = 1
    ALL = 2


class FirstRead(NamedTuple):
    """The first number that Python took from a tensor, as by `.item()`.

    A module that sets `self.scale = self.bias.sum().item()` once reads it in its first run only. So
    a later run that does not read it again has cached it.
    """

    #: The truth values that it had taken before.
    branches: tuple[bool, ...]
    #: The arguments that the number came from; none if it took no number.
    leaves: tuple[int, ...]


class Settled(collections.defaultdict[bool, "weakref.WeakSet[Habits]"]):
    """The habits with a watched run that has ended with nothing kept from the weights.

    The key is whether that run recorded a graph, since many caches fill only without a gradient.
    """

    def __init__(self) -> None:
        super().__init__(weakref.WeakSet)


@dataclass(eq=False)
class Habits:
    #: What it changes in place: the index of an argument, or a key for a tensor of the module's.
    written: set[Hashable] = field(default_factory=set)
    #: Whether Python sees values, so that another run may take another course.
    reads_values: bool = False
    #: A number that it took from `params` alone or from placeholders, and may have cached.
    first_read: FirstRead | None = None
    #: Whether real numbers leave PyTorch, and the names of the arguments that they come from.
    exports: bool = False
    exported: dict[int, str] = field(default_factory=dict)
    uses_forward_mode: bool = False
    requires_grad: RequiresGrad = RequiresGrad.NONE
    #: Whether it has read a value that an earlier run made from weights or placeholders.
    has_cache: bool = False
    #: Whether its last watched run has ended with nothing kept that it had made from the weights.
    has_kept_nothing: bool = False
    #: One for all of a function's habits, since any run can read a cache that another has filled.
    settled: Settled = field(default_factory=Settled)
    #: The storages of the settled runs' `params`, of which it may have kept views.
    given: Sequence[weakref.ref[Any]] = ()

    def need_a_watch(self, *, is_recorded: bool) -> bool:
        return self.may_keep_tensors() or self not in self.settled[is_recorded]

    def may_keep_tensors(self) -> bool:
        if self.given and not any(storage() is not None for storage in self.given):
            self.given = ()
        return self.has_cache or not self.has_kept_nothing or bool(self.given)
