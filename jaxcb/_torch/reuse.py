"""Lets a module's copy serve call after call, for as long as neither of the two has changed."""

from __future__ import annotations

import gc
import itertools
import operator
from typing import Any

from jaxcb._torch.copying import PrivateCopy
from jaxcb._torch.weights import weights_of


class _Parts:
    """A snapshot of what some objects refer to. Comparing it runs no Python code for each one."""

    def __init__(self, parts: list[Any]) -> None:
        self._parts, self._dicts = parts, [x for x in parts if isinstance(x, dict) and x]
        self._before = self._referents()

    def _referents(self) -> list[Any]:
        """The collector leaves out keys that are strings."""
        found = gc.get_referents(*self._parts)
        found.extend(itertools.chain.from_iterable(map(dict.keys, self._dicts)))
        return found

    def are_unchanged(self) -> bool:
        now = self._referents()
        return len(now) == len(self._before) and all(map(operator.is_, now, self._before))


class ReusableCopy:
    """A module's private copy, with a snapshot of it and of the module to compare with."""

    def __init__(self, module: Any) -> None:
        self.copy = PrivateCopy(module)
        if bases := self.copy.shared_bases():
            self.copy = PrivateCopy(module, bases)
        self.weights = weights_of(self.copy.module)
        self.places = [
            (store, key, own)
            for store in filter(None, self.copy.stores)
            for key, own in store.items()
            if own is not None
        ]
        self._sides = [
            _Parts(parts if self.copy.is_reusable else []) for parts in self.copy.parts()
        ]

    def is_current(self) -> bool:
        return self._sides[0].are_unchanged()

    def unload(self) -> bool:
        """Takes a call's weights out, and returns whether the copy is still as it was made."""
        if not self.copy.is_reusable:
            return False
        self.copy.tensors.clear()
        for store, key, own in self.places:
            store[key] = own
        return self._sides[1].are_unchanged()
