"""Runs a module on other parameters, and leaves it as it was.

`torch.func.functional_call` would not do. It leaves behind what a module caches, such as an LSTM's
weights, and its swap is over when a checkpointed block runs again in the backward pass.
"""

from __future__ import annotations

import collections
import contextlib
import threading
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from jaxcb._torch import state
from jaxcb._torch.state import Change, Place, Snapshot
from jaxcb._torch.tensors import has_address

#: For all that PyTorch shares among threads: modules, generators, and the level of forward mode.
SHARED_STATE = threading.RLock()
NO_SCOPE = contextlib.nullcontext()

_NORMALISATIONS = torch.nn.modules.batchnorm._NormBase


class Weight(NamedTuple):
    """One name of a parameter or buffer."""

    store: Any
    key: str
    #: All the names of its tensor. There are several if it is tied.
    names: list[str]
    #: Whether it is a running statistic, in which PyTorch has no derivative.
    is_statistic: bool

    @property
    def own(self) -> Any:
        return self.store[self.key]


def memory_of(tensor: Any) -> Hashable:
    """Equal for two tensors that show the same memory in the same way."""
    if not has_address(tensor):
        return id(tensor)
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


class Layout:
    """What a module holds, for as long as the snapshot is current."""

    def __init__(self, module: Any, outside: Sequence[Any]) -> None:
        self.snapshot = Snapshot([*filter(state.is_holder, state.reachable([module])), *outside])
        self.weights: dict[str, Weight] = {}
        #: Another thread may call train() or eval() during a call.
        self.modes: set[Place] = set()
        names: dict[Hashable, list[str]] = collections.defaultdict(list)
        changing = []
        for prefix, part in module.named_modules(remove_duplicate=False):
            self.modes.add((id(vars(part)), "training"))
            for store, is_buffer in ((part._parameters, False), (part._buffers, True)):
                for key, own in store.items():
                    if own is not None:
                        path, tied = f"{prefix}.{key}" if prefix else key, names[memory_of(own)]
                        tied.append(path)
                        is_statistic = is_buffer and isinstance(part, _NORMALISATIONS)
                        # An embedding with `max_norm` rescales its weight in place.
                        if is_buffer or vars(part).get("max_norm") is not None:
                            changing.append(tied)
                        self.weights[path] = Weight(store, key, tied, is_statistic)
        #: The weights that a call may change in place, whatever a trial has shown.
        self.changing = {path for tied in changing for path in tied}
        self.ties = [tied for tied in names.values() if len(tied) > 1]


class Model:
    """A module, and what trials have shown of it. Use it with `SHARED_STATE` held."""

    def __init__(self, name: str, module: Any) -> None:
        if any(map(torch.nn.parameter.is_lazy, module.state_dict(keep_vars=True).values())):
            raise ValueError(f"{name}: the module has lazy parameters. Call it once first.")
        self.name, self.module = name, module
        #: What its first call sets up, from a trial. The next real call puts it in place.
        self.setup: list[Change] = []
        #: Whether a trial has looked for a setup.
        self.is_rehearsed = False
        #: The parameters that it changes in place.
        self.written: set[str] = set()
        #: Holders and `lru_cache`s outside it, in which it caches what it derives from a call.
        self._outside: dict[int, Any] = {}
        self._layout: Layout | None = None

    def layout(self) -> Layout:
        if self._layout is None or not self._layout.snapshot.is_current():
            holders = [*filter(state.is_holder, self._outside.values())]
            self._layout = Layout(self.module, holders)
        return self._layout

    def take_setup(self) -> list[Change]:
        """Applies it, unless the module has been set up in another way since."""
        setup, self.setup = self.setup, []
        if not all(change.can_apply() for change in setup):
            return []
        for change in setup:
            change.apply()
        return setup

    def add_outside_caches(self, caches: Sequence[Any]) -> None:
        self._outside |= {id(cache): cache for cache in caches}
        self._layout = None

    def clear_lru_caches(self) -> None:
        for cache in self._outside.values():
            if type(cache) is state.LRU_CACHE:
                cache.cache_clear()

    def check_names(self, params: Any, layout: Layout) -> None:
        if not isinstance(params, Mapping):
            raise TypeError(
                f"{self.name}: got a {type(params).__name__} as the first argument. A module's "
                "callback takes a dict of its parameters and buffers first; {} means its own."
            )
        if unknown := params.keys() - layout.weights.keys():
            raise ValueError(
                f"{self.name}: params has {min(map(str, unknown))!r}, which is no parameter or "
                f"buffer of the module. Choose from {', '.join(layout.weights):.400}."
            )

    def check_ties(self, params: Mapping[str, Any], layout: Layout) -> None:
        for tied in layout.ties:
            first, *others = [name for name in tied if name in params] or [""]
            for other in others:
                if not _is_same(params[first], params[other]):
                    raise ValueError(
                        f"{self.name}: params has different values for {first} and {other}, which "
                        "are one tied weight in the module. Keep only one of its names in params, "
                        "as named_parameters() does, so that it gets the whole gradient."
                    )


def _is_same(first: Any, second: Any) -> bool:
    if first is second:
        return True
    while torch._C._functorch.is_batchedtensor(first):  # `torch.vmap` cannot compare.
        first, second = map(torch._C._functorch.get_unwrapped, (first, second))
    first, second = first.detach(), second.detach()
    return first.shape == second.shape and (
        torch.equal(first, second) or bool((first == second).eq(first == first).all())
    )


class Swap:
    """The module with one call's tensors in it, and with what it has noted during that call."""

    def __init__(self, model: Model, params: Any, *, marks: bool, is_trial: bool = False) -> None:
        """`marks` makes parameters require a gradient, as they do in plain PyTorch."""
        self._model, layout = model, model.layout()
        self._fresh_layout: Layout | None = layout
        model.check_names(params, layout)
        if not is_trial:
            model.check_ties(params, layout)
        #: Taken back between its uses.
        self.notes: list[Change] = []
        #: The parameters and buffers to which the module has assigned others.
        self.replaced: set[Place] = set()
        self._tensors: list[tuple[Any, str, Any]] = []
        self._own: list[tuple[str, Any, int]] = []
        self._entries: list[tuple[Layout, list[Any]]] = []
        made: dict[str, Any] = {}
        for path, weight in layout.weights.items():
            # A tied weight has several names, and one of them is enough.
            source = path
            if path not in params:
                source = next(filter(params.__contains__, weight.names), weight.names[0])
            if source not in made:
                changes = source in layout.changing or source in model.written
                made[source] = self._tensor(weight, params.get(source), changes, marks)
            self._tensors.append((weight.store, weight.key, made[source]))

    def _tensor(self, weight: Weight, given: Any, changes: bool, marks: bool) -> Any:
        tensor = given
        if given is None or weight.is_statistic:
            tensor = (weight.own if given is None else given).detach()
        if changes:
            tensor = tensor.clone()
        elif given is None:
            self._own.append((weight.names[0], tensor, tensor._version))
        if marks and weight.own.requires_grad and not tensor.requires_grad:
            tensor = tensor.detach().requires_grad_()
        return tensor

    def __enter__(self) -> None:
        layout, self._fresh_layout = self._fresh_layout or self._model.layout(), None
        self._model.clear_lru_caches()
        for change in self.notes:
            change.apply()
        # They may be another swap's, when a derivative is differentiated.
        self._entries.append((layout, [store[key] for store, key, _ in self._tensors]))
        for store, key, tensor in self._tensors:
            store[key] = tensor

    def __exit__(self, *error: object) -> None:
        self._leave()

    def _leave(self) -> list[Change]:
        layout, displaced = self._entries.pop()
        for (store, key, _), tensor in zip(self._tensors, displaced, strict=True):
            store[key] = tensor
        self._model.clear_lru_caches()
        changes = layout.snapshot.changes()
        changes = changes and state.without(changes, layout.modes)
        for change in changes:
            change.revert()
        return changes

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any], scope: Any = NO_SCOPE) -> Any:
        self.__enter__()
        try:
            with scope:
                result = self._model.module(*args, **kwargs)
            self.replaced = {
                (id(store), key)
                for store, key, tensor in self._tensors
                # A scripted module keeps its tensors in C++, behind objects that are not dicts.
                if isinstance(store, dict) and store.get(key) is not tensor
            }
        finally:
            self.notes = self._leave()
        for path, tensor, version in self._own:
            if tensor._version != version:
                raise ValueError(
                    f"{self._model.name}: the module has changed its own parameter {path} in "
                    "place. Pass that in params, so that it gets a copy."
                )
        return result
