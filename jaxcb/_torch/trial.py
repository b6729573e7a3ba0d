"""A trial runs the code to learn about it, and leaves no trace.

For a module, it also tells its setup, which may stay, from what it notes about a call, which must
not. Keeping a flag without the value that it guards would be wrong, so a setup stays only if the
module is then seen to do just what it did in its first call.
"""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree

from jaxcb._torch import state
from jaxcb._torch.modules import Model, Swap
from jaxcb._torch.state import Change, Place, Snapshot
from jaxcb._torch.watch import SYMBOLS, Watch

_NUMBERS = (int, float, complex, np.generic, np.ndarray, torch.Tensor, *SYMBOLS)


def _is_derived(watch: Watch, values: Sequence[Any]) -> bool:
    """Whether the values may depend on the tensors of the call."""
    if watch.has_read:
        found = state.reachable(values, modules=False)
        if any(isinstance(x, _NUMBERS) and not isinstance(x, bool) for x in found):
            return True
    found = state.reachable(values, code=True)
    return any(issubclass(type(x), torch.Tensor) and x in watch.derived for x in found)


def _derived_places(watch: Watch, changes: Sequence[Change]) -> set[Place]:
    pairs = (pair for change in changes for pair in change.new_values())
    return {place for place, values in pairs if _is_derived(watch, values)}


class Surroundings:
    """All that the code can reach: globals, closures, classes and `lru_cache`s."""

    def __init__(self, roots: Sequence[Any]) -> None:
        found = list(state.reachable(roots, code=True))
        self._snapshot = Snapshot(filter(state.is_holder, found))
        self._caches = [(x, x.cache_info().misses) for x in found if type(x) is state.LRU_CACHE]

    def derived_holders(self, watch: Watch) -> list[Any]:
        """If one holds a derived value, all that have changed, since another may be its flag."""
        changes = self._snapshot.changes()
        holders = [change.holder for change in changes] if _derived_places(watch, changes) else []
        grown = [cache for cache, misses in self._caches if cache.cache_info().misses != misses]
        return holders + [x for x in grown if _is_derived(watch, _cached_values(x))]

    def restore(self, watch: Watch, *, has_setup: bool) -> None:
        derived = self.derived_holders(watch)
        for cache in derived:
            if type(cache) is state.LRU_CACHE:
                cache.cache_clear()
        changes = self._snapshot.changes()
        # Otherwise it is a log, or a flag for something that must not be done twice.
        is_trace = watch.has_undone or any(map(_is_in_model, changes))
        if derived or (is_trace and not has_setup):
            for change in changes:
                change.revert()


def _is_in_model(change: Change) -> bool:
    """Whether it is in a class or a module, or adds a tensor."""
    if isinstance(change.holder, type) or "_parameters" in change.before:
        return True
    found = state.reachable([values for _, values in change.new_values()], modules=False)
    return any(issubclass(type(value), torch.Tensor) for value in found)


def _cached_values(cache: Any) -> list[Any]:
    """An `lru_cache` shows them only to the garbage collector."""
    own = {id(type(cache)), id(cache.__wrapped__), id(vars(cache))}
    return [value for value in gc.get_referents(cache) if id(value) not in own]


@dataclass(frozen=True)
class Outcome:
    result: Any
    notes: list[Change]
    replaced: set[Place]
    operations: list[Any]

    @property
    def places(self) -> set[Place]:
        return state.places_of(self.notes) | self.replaced


class ModuleTrial:
    def __init__(
        self,
        model: Model,
        watch: Watch,
        params: Mapping[str, Any],
        call: Callable[[Swap], Any],
        marks: bool,
    ) -> None:
        """`params` has all the weights. `call` runs the module on new arguments."""
        self._model, self._watch, self._params, self._call = model, watch, params, call
        self._marks = marks

    def run(self, setup: Sequence[Change] = ()) -> Outcome:
        for change in setup:
            change.apply()
        try:
            swap = Swap(self._model, self._params, marks=self._marks, is_trial=True)
            operations: list[Any] = []
            self._watch.operations = operations
            return Outcome(self._call(swap), swap.notes, swap.replaced, operations)
        finally:
            self._watch.operations = []
            for change in setup:
                change.revert()

    def passing_places(self, first: Outcome) -> set[Place]:
        """Those that the first run has changed, and that must not stay so."""
        passing = _derived_places(self._watch, first.notes) | first.replaced
        # A flag may guard a write that the trial undoes.
        if first.places <= passing or self._watch.has_undone:
            return first.places
        try:
            passing |= first.places & self.run(first.notes).places
            if first.places <= passing:
                return passing
            later = self.run(state.without(first.notes, passing))
        except Exception:
            return first.places
        is_alike = later.places == passing and later.operations == first.operations
        return passing if is_alike else first.places

    def note_outside_caches(self, first: Outcome, surroundings: Surroundings) -> None:
        """A holder is a cache, and not a log, if it changes what the module does."""
        holders = surroundings.derived_holders(self._watch)
        if holders and self.run().operations != first.operations:
            self._model.add_outside_caches(holders)


def all_weights(
    model: Model, watch: Watch, params: Mapping[str, Any], stand_in: Callable[[Any], Any]
) -> dict[str, Any]:
    """Adds stand-ins for the module's own weights, which another call may replace."""
    layout = model.layout()
    model.check_names(params, layout)
    weights, replaced = dict(params), {}
    for path, weight in layout.weights.items():
        if params.keys().isdisjoint(weight.names):
            if path == weight.names[0]:
                weights[path] = stand_in(weight.own.data)
                watch.derived.update([weights[path]])
        else:
            replaced[path] = weight.own
    watch.forbid(replaced)
    return weights


def keep_setup(
    model: Model, swap: Swap, params: Any, args: Any, kwargs: Any, *, marks: bool
) -> None:
    """After the first call of a module that has had no trial on fake tensors."""
    model.is_rehearsed, watch = True, Watch(model.name)

    def alias(tensor: Any) -> Any:
        watch.derived.update([tensor])
        return tensor.data.requires_grad_(tensor.requires_grad and tensor.is_leaf)

    def call(swap: Swap) -> Any:
        return swap.call(*_pytree.tree_map_only(torch.Tensor, alias, (args, kwargs)))

    # The setup is then made anew in each call, which costs only time.
    with contextlib.suppress(Exception):
        given = {path: alias(tensor) for path, tensor in params.items()}
        trial = ModuleTrial(
            model, watch, all_weights(model, watch, given, torch.clone), call, marks
        )
        with watch.running():
            first = trial.run()
            passing = trial.passing_places(first)
        # Each hook has a key of its own, so only the holders of a setup are the same in each run.
        holders = {holder for holder, _ in first.places - passing}
        if holders == {holder for holder, _ in state.places_of(swap.notes) - passing}:
            for change in state.without(swap.notes, passing):
                change.apply()
