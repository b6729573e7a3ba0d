"""One call of a module: a private copy of it, with the call's weights in place of its own."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import torch

from jaxcb._base.errors import CallbackError
from jaxcb._torch.copying import SMALL, PrivateCopy
from jaxcb._torch.habits import Habits
from jaxcb._torch.origins import RANDOM, SETUP, Refusal
from jaxcb._torch.tensors import address_of, is_same, over
from jaxcb._torch.watch import Watch

_NORMALISATIONS = torch.nn.modules.batchnorm._NormBase


class Weight(NamedTuple):
    """One name of a parameter or buffer."""

    own: Any
    #: The module that holds it, and its name there.
    part: Any
    key: str
    is_buffer: bool
    #: All the names of its tensor. There are several if it is tied.
    names: list[str]

    @property
    def is_persistent(self) -> bool:
        """Whether it is a buffer of the `state_dict()`."""
        return self.is_buffer and self.key not in self.part._non_persistent_buffers_set


def memory_of(tensor: Any) -> Hashable:
    """Equal for two tensors that show the same memory in the same way."""
    address = address_of(tensor)
    return (address, tensor.dtype, tensor.shape, tensor.stride()) if address else id(tensor)


def weights_of(module: Any) -> dict[str, Weight]:
    weights: dict[str, Weight] = {}
    names: dict[Hashable, list[str]] = {}
    for prefix, part in module.named_modules(remove_duplicate=False):
        for store, is_buffer in ((part._parameters, False), (part._buffers, True)):
            for key, own in list(store.items()):
                if own is not None:
                    path = f"{prefix}.{key}" if prefix else key
                    tied = names.setdefault(memory_of(own), [])
                    tied.append(path)
                    weights[path] = Weight(own, part, key, is_buffer, tied)
    return weights


def check_names(name: str, params: Any, weights: Mapping[str, Weight]) -> None:
    if not isinstance(params, Mapping):
        raise TypeError(
            f"{name}: got a {type(params).__name__} as the first argument. A module's callback "
            "takes a dict of its parameters and buffers first; {} means its own."
        )
    if unknown := params.keys() - weights.keys():
        raise ValueError(
            f"{name}: params has {min(map(str, unknown))!r}, which is no parameter or buffer of "
            f"the module. Choose from {', '.join(weights):.400}."
        )


class ModuleCall:
    def __init__(self, name: str, module: Any) -> None:
        self._name, self.copy = name, PrivateCopy(module)
        self.weights = weights_of(self.copy.module)
        #: The persistent buffers as the call found them.
        self._buffers: dict[str, Any] = {}
        #: The tensors whose memory is the user's, with their versions: the copy's and the user's.
        self._shared: list[tuple[Any, int]] = []
        self._frozen: list[tuple[Any, int]] = []

    def load(self, params: Any, habits: Habits, watch: Watch | None) -> None:
        check_names(self._name, params, self.weights)
        given = self._given(params, is_trial=watch is not None and watch.is_trial)
        copy, parameters = self.copy, set()
        for path, weight in self.weights.items():
            if watch:
                watch.origins.add_own_weight(path, weight.own, is_replaced=id(weight.own) in given)
            if not weight.is_buffer:
                parameters.add(id(weight.own))
            elif weight.is_persistent:
                self._buffers[path] = given.get(id(weight.own), weight.own)
        if habits.marks or len(parameters) < len(self.weights):
            with watch or contextlib.nullcontext():
                for key, weight in {id(x.own): x for x in self.weights.values()}.items():
                    if key in given:
                        given[key] = _as_weight(given[key], weight, marks=habits.marks > 0)
        for store in filter(None, copy.stores):
            for key, own in list(store.items()):
                if own is not None:
                    store[key] = given[id(own)] if id(own) in given else copy.tensor(own)
        self._separate(parameters, habits, watch)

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

    def _separate(self, parameters: set[int], habits: Habits, watch: Watch | None) -> None:
        """Gives memory of its own to each of the module's tensors that the call may change."""
        known: dict[int, tuple[Hashable, Any]] = {}
        for own, tensor in self.copy.tensors.values():
            if tensor is own or not address_of(own):
                continue
            storage, is_parameter = own.untyped_storage(), id(own) in parameters
            if id(storage) not in known:
                key = "own", len(known)
                is_likely = storage.nbytes() <= SMALL and (habits.reads_values or not is_parameter)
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
            if own.requires_grad and (habits.marks or not is_parameter):
                tensor.requires_grad_()

    def check_shared(self, habits: Habits) -> None:
        if any(tensor._version != version for tensor, version in self._shared):
            habits.is_settled = False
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
        origins, again = watch.origins, ModuleCall(self._name, self.copy.module)
        held = [own for own, _ in again.copy.tensors.values()]
        held += [x.own for path, x in again.weights.items() if path not in self._buffers]
        drawn = [x for x in held if origins.of(x) & (RANDOM | origins.inputs) == RANDOM]
        if not drawn:
            return
        for tensor in drawn:
            origins.note([tensor], origins.of(tensor) | SETUP)
        watch.copies_all = True
        again.load({}, Habits(marks=watch.habits.marks), watch)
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


def _as_weight(tensor: Any, weight: Weight, *, marks: bool) -> Any:
    """`marks` makes a parameter require a gradient, as it does in plain PyTorch."""
    if weight.is_buffer:
        # PyTorch has no derivative in a running statistic.
        return (tensor.detach() if isinstance(weight.part, _NORMALISATIONS) else tensor).clone()
    if marks and weight.own.requires_grad and not tensor.requires_grad:
        return tensor.detach().requires_grad_()
    return tensor
