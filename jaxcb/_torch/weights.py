"""A module's parameters and buffers, by the names that `params` uses."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

from jaxcb._torch.tensors import address_of


@dataclass(slots=True)
class Weight:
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
    _add_weights(module, "", weights)
    if len({address_of(weight.own) for weight in weights.values()}) < len(weights):
        names: dict[Hashable, list[str]] = {}
        for path, weight in weights.items():
            weight.names = names.setdefault(memory_of(weight.own), [])
            weight.names.append(path)
    return weights


def _add_weights(part: Any, prefix: str, weights: dict[str, Weight]) -> None:
    for store, is_buffer in ((part._parameters, False), (part._buffers, True)):
        for key, own in store.items():
            if own is not None:
                weights[prefix + key] = Weight(own, part, key, is_buffer, [prefix + key])
    for key, child in part._modules.items():
        if child is not None:
            _add_weights(child, f"{prefix}{key}.", weights)


def check_names(name: str, params: Any, weights: Mapping[str, Weight]) -> None:
    if type(params) is not dict and not isinstance(params, Mapping):
        raise TypeError(
            f"{name}: got a {type(params).__name__} as the first argument. A module's callback "
            "takes a dict of its parameters and buffers first; {} means its own."
        )
    if unknown := params.keys() - weights.keys():
        raise ValueError(
            f"{name}: params has {min(map(str, unknown))!r}, which is no parameter or buffer of "
            f"the module. Choose from {', '.join(weights):.400}."
        )
