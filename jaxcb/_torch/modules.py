"""One call of a module: a private copy of it, with the call's weights in place of its own."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import torch

from jaxcb._base.errors import CallbackError
from jaxcb._torch.habits import Habits
from jaxcb._torch.origins import RANDOM, SETUP, Refusal
from jaxcb._torch.reuse import ReusableCopy
from jaxcb._torch.tensors import address_of, is_same, over
from jaxcb._torch.watch import Watch
from jaxcb._torch.weights import Weight, check_names, memory_of

#: In bytes. Up to this size, a tensor that a module holds is copied in case it is changed.
_SMALL = 2**16
_NORMALISATIONS = torch.nn.modules.batchnorm._NormBase


class ModuleCall:
    def __init__(self, name: str, module: Any, spare: deque[Any]) -> None:
        """It takes a copy from `spare` if one is there, and leaves one."""
        try:
            reusable = spare.pop()
        except IndexError:
            reusable = None
        self._reusable: ReusableCopy = (
            reusable if reusable and reusable.is_current() else ReusableCopy(module)
        )
        self._name, self._spare = name, spare
        self.copy, self.weights = self._reusable.copy, self._reusable.weights
        #: The persistent buffers as the call found them.
        self._buffers: dict[str, Any] = {}
        #: The tensors whose memory is the user's, with their versions: the copy's and the user's.
        self._shared: list[tuple[Any, int]] = []
        self._frozen: list[tuple[Any, int]] = []

    def __del__(self) -> None:
        if hasattr(self, "_reusable") and self._reusable.unload():
            self._spare.append(self._reusable)

    def load(self, params: Any, habits: Habits, watch: Watch | None) -> None:
        check_names(self._name, params, self.weights)
        copy, given = self.copy, self._given(params, is_trial=watch is not None and watch.is_trial)
        for path, weight in self.weights.items():
            if watch:
                watch.origins.add_own_weight(path, weight.own, is_replaced=id(weight.own) in given)
            if weight.is_buffer and weight.is_persistent:
                self._buffers[path] = given.get(id(weight.own), weight.own)
            if (weight.is_buffer or habits.requires_grad) and path == weight.names[0]:
                self._prepare(weight, given, watch)
        for store, key, own in self._reusable.places:
            store[key] = given[id(own)] if id(own) in given else copy.tensor(own)
        if copy.tensors:
            self._separate(habits, watch)

    def _prepare(self, weight: Weight, given: dict[int, Any], watch: Watch | None) -> None:
        """A given buffer is copied, and a parameter requires a gradient as its own does."""
        if (tensor := given.get(id(weight.own))) is None:
            return
        with watch or contextlib.nullcontext():
            if isinstance(weight.part, _NORMALISATIONS) and weight.is_buffer:
                tensor = tensor.detach()  # PyTorch has no derivative in a running statistic.
            if weight.is_buffer:
                tensor = tensor.clone()
            elif weight.own.requires_grad and not tensor.requires_grad:
                tensor = tensor.detach().requires_grad_()
        given |= {id(self.weights[name].own): tensor for name in weight.names}

    def _given(self, params: Mapping[str, Any], *, is_trial: bool) -> dict[int, Any]:
        """By the identity of the weight that it replaces. One name of a tied weight is enough."""
        given = {}
        for path, tensor in params.items():
            for other in self.weights[path].names:
                given[id(self.weights[other].own)] = tensor
                is_pair = other < path and other in params and not is_trial
                if is_pair and not is_same(params[other], tensor):
                    raise ValueError(
                        f"{self._name}: params has different values for {other} and {path}, which "
                        "are one tied weight in the module. Keep only one of its names in params, "
                        "as named_parameters() does, so that it gets the whole gradient."
                    )
        return given

    def _separate(self, habits: Habits, watch: Watch | None) -> None:
        """Gives memory of its own to each of the module's tensors that the call may change."""
        known: dict[int, tuple[tuple[str, int], Any]] = {}
        parameters = {id(weight.own) for weight in self.weights.values() if not weight.is_buffer}
        for own, tensor in self.copy.tensors.values():
            if tensor is own or not address_of(own):
                continue
            storage, is_parameter = own.untyped_storage(), id(own) in parameters
            if id(storage) not in known:
                key = "own", len(known)
                is_likely = storage.nbytes() <= _SMALL and (habits.reads_values or not is_parameter)
                is_copied = is_likely or key in habits.written or (watch and watch.copies_all)
                known[id(storage)] = key, storage.clone() if is_copied else None
            key, separate = known[id(storage)]
            if separate is not None:
                tensor.data = over(separate, own)
            elif watch:  # The same memory, in a storage that the watch may put its notes on.
                tensor.data = over(storage[:], own)
            if separate is None and not own.is_inference():
                self._shared.append((tensor, tensor._version))
                self._frozen.append((own, own._version))
            if watch:
                watch.origins.note([tensor], watch.origins.of(own) | watch.origins.of(tensor))
                watch.guard(tensor, key, is_shared=separate is None)
            if own.requires_grad and (habits.requires_grad or not is_parameter):
                tensor.requires_grad_()

    def check_shared(self, habits: Habits) -> None:
        if any(tensor._version != version for tensor, version in self._shared):
            habits.settled.clear()
            raise ValueError(
                f"{self._name}: the module has changed one of its own large tensors in place, "
                "which it did not do in its first call. Pass that in params, which are copies."
            )

    def refuse_edited_weights(self) -> None:
        if any(tensor._version != version for tensor, version in self._frozen):
            raise CallbackError(
                f"{self._name}: one of the module's own tensors was changed in place between the "
                "forward and the backward pass. Wait for the derivative first, or pass the tensor "
                "in params."
            )

    def refuse_random_setup(self, watch: Watch, run: Callable[[Any], list[Any]]) -> None:
        """A draw that the module keeps is a setup if a second call uses it, and draws no other."""
        origins, again = watch.origins, ModuleCall(self._name, self.copy.module, deque())
        held = [own for own, _ in again.copy.tensors.values()]
        held += [x.own for path, x in again.weights.items() if path not in self._buffers]
        drawn = [x for x in held if origins.of(x) & (RANDOM | origins.inputs) == RANDOM]
        if not drawn:
            return
        for tensor in drawn:
            origins.note([tensor], origins.of(tensor) | SETUP)
        watch.copies_all = True
        again.load({}, Habits(requires_grad=watch.habits.requires_grad), watch)
        with watch.running():
            result = run(again.copy.module)
        if watch.origins_of(result) & SETUP:
            raise Refusal(
                f"{self._name}: the module draws random numbers to set itself up, and would do so "
                "anew in each call. Call the module once in PyTorch before you wrap it."
            )

    def buffers(self) -> dict[str, Any]:
        """The persistent ones, as they are now."""
        return {path: self._now(path) for path in self._buffers}

    def _now(self, path: str) -> Any:
        weight = self.weights[path]
        return getattr(weight.part, weight.key)

    def refuse_changed_buffers(self) -> None:
        for path, before in self._buffers.items():
            now = self._now(path)
            if now is None or not (memory_of(now) == memory_of(before) or is_same(before, now)):
                raise ValueError(
                    f"{self._name}: the call changes the module's buffer {path}, and that would be "
                    "lost. To train, pass return_buffers=True and give the buffers back in params. "
                    "Otherwise call the module's eval(), or register the buffer with "
                    "persistent=False."
                )
