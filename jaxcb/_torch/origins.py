"""What each value in a watched run has come from, as a set of bits.

The bits are noted on a tensor's storage. So a later run that meets the tensor, in whatever cache it
was kept, can tell whether it still holds for that run's weights.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from jaxcb._torch.habits import Habits
from jaxcb._torch.tensors import address_of, nodes_of, storage_of

#: From a draw; from `params` or placeholders of another run; from a write that a trial has undone;
#: and from a draw that the module has kept. Each further bit is one tensor of the call.
RANDOM, STALE, UNDONE, SETUP = 1, 2, 4, 8

_NOTE = "_jaxcb_origins"


class Refusal(ValueError):
    """The result would be wrong, because of where one of its values has come from."""


class _Legend:
    """What a run's bits mean to another. It holds no tensor."""

    def __init__(self, habits: Habits) -> None:
        self.habits = habits
        #: The bits that hold for this run alone.
        self.passing = STALE
        #: By the address of one of the module's own weights.
        self.weights: dict[int, int] = {}


class _Note(NamedTuple):
    legend: _Legend
    bits: int


class Origins:
    """The origins of the tensors of one watched run."""

    def __init__(self, habits: Habits) -> None:
        self._legend, self._next = _Legend(habits), SETUP << 1
        #: The bits of `params`, and of the other arguments.
        self.params = self.inputs = 0
        #: The names of the module's own weights for which `params` has others, by their bits.
        self._replaced: dict[int, str] = {}
        #: Another thread may note the same arguments, so their bits are kept here too.
        self._arguments: dict[int, int] = {}
        self._leaves: dict[int, int] = {}
        #: The storages of `params`, and those that have been computed from weights or
        #: placeholders.
        self.given: list[weakref.ref[Any]] = []
        self.made: list[weakref.ref[Any]] = []
        self._weights = 0

    def _new_bit(self) -> int:
        bit, self._next = self._next, self._next << 1
        return bit

    def add_argument(self, index: int, tensor: Any, *, is_weight: bool, is_trial: bool) -> None:
        bit = self._leaves[index] = self._new_bit()
        storage = storage_of(tensor)
        self._arguments[id(storage)] = self._arguments.get(id(storage), 0) | bit
        setattr(storage, _NOTE, _Note(self._legend, self._arguments[id(storage)]))
        if is_weight:
            self.params, self._weights = self.params | bit, self._weights | bit
        else:
            self.inputs |= bit
        if is_weight or is_trial:
            self._legend.passing |= bit
            (self.made if is_trial else self.given).append(weakref.ref(storage))

    def add_own_weight(self, path: str, tensor: Any, *, is_replaced: bool) -> None:
        if (address := address_of(tensor)) and address not in self._legend.weights:
            bit = self._legend.weights[address] = self._new_bit()
            self._weights |= bit
            if is_replaced:
                self._replaced[bit] = path

    def leaves_in(self, bits: int) -> Iterator[int]:
        return (index for index, bit in self._leaves.items() if bit & bits)

    def are_arguments_alone(self, bits: int) -> bool:
        """Whether they are of `params` or of the inputs, and not of an activation."""
        return not bits & self._weights if bits & self.inputs else bool(bits & self.params)

    def of(self, tensor: Any) -> int:
        storage = storage_of(tensor)
        note = getattr(storage, _NOTE, None)
        if note is not None and note.legend is self._legend:
            return int(note.bits)
        if id(storage) in self._arguments:
            return self._arguments[id(storage)]
        weights = self._legend.weights
        # A value from a call in plain PyTorch has no note, but autograd knows where it came from.
        leaves = [node.variable for node, _ in nodes_of([tensor]) if hasattr(node, "variable")]
        bits = sum({weights.get(address_of(x), 0) for x in (tensor, *leaves)})
        if note is not None:
            legend, habits = note.legend, self._legend.habits
            earlier = STALE * bool(note.bits & legend.passing)
            earlier |= sum(weights.get(a, 0) for a, b in legend.weights.items() if b & note.bits)
            habits.has_cache |= bool(earlier)
            bits |= earlier | (note.bits & UNDONE if legend.habits is habits else 0)
        return bits

    def note(self, tensors: Iterable[Any], bits: int) -> None:
        counted = self._weights | self._legend.passing
        for storage in map(storage_of, tensors):
            known = getattr(storage, _NOTE, None)
            setattr(storage, _NOTE, _Note(self._legend, bits))
            is_counted = known and known.legend is self._legend and known.bits & counted
            if bits & counted and not is_counted:
                self.made.append(weakref.ref(storage))

    def refuse_stale(self, name: str, bits: int) -> None:
        for bit, path in self._replaced.items():
            if bit & bits:
                raise Refusal(
                    f"{name}: the module computes with its own {path}, or a value cached from it, "
                    "though params has another. Have it read that weight from its attribute in "
                    "each call; clear its cache; or leave the weight out of params."
                )
        if bits & (STALE | UNDONE):
            raise stale_cache(name)


def stale_cache(name: str) -> Refusal:
    return Refusal(
        f"{name}: it reads a cached value that an earlier call made from its params, or that the "
        "trial which infers shapes made from placeholders. Clear that cache before each call, or "
        "keep it in the module. If it does not come from params, declare result_shape_dtypes."
    )
