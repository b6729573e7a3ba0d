"""Makes the arguments of a call ones that JAX can trace."""

from __future__ import annotations

import inspect
import re
from collections.abc import Mapping, Sequence
from inspect import Parameter
from typing import Any

import jax
import numpy as np
import torch

from jaxcb._base import dtypes
from jaxcb._model.nodes import Static
from jaxcb._torch.weights import memory_of, weights_of
from jaxcb._tracing.arguments import Verbatim
from jaxcb._tracing.declaration import Declaration

_FOREIGN = (str, torch.Tensor)


def _takes_integer(parameter: Parameter) -> bool:
    """Whether its default or its annotation is `int` or `bool`, alone or in a union."""
    text = inspect.formatannotation(parameter.annotation)
    return isinstance(parameter.default, int) or bool(re.search(r"\b(int|bool)\b", text))


class Adapter:
    def __init__(self, signature: inspect.Signature, module: Any) -> None:
        self._module = module
        self._integers = {p.name for p in signature.parameters.values() if _takes_integer(p)}

    def __call__(
        self, declaration: Declaration, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        return (
            [self._adapted(declaration, place, value) for place, value in enumerate(args)],
            {name: self._adapted(declaration, name, value) for name, value in kwargs.items()},
        )

    def _adapted(self, declaration: Declaration, place: int | str, value: Any) -> Any:
        if isinstance(value, jax.Array):
            return value
        parameters = declaration.parameters
        labels = parameters.labels(place)
        if declaration.is_static(labels, value):
            return value
        # A signature counts every number among the traced arguments.
        if isinstance(value, int) and declaration.signature is None:
            is_flag = isinstance(value, bool) and parameters.rest_keywords in labels
            return Verbatim(Static(value)) if is_flag or self._integers & {*labels} else value
        kinds = set(map(type, jax.tree.leaves(value)))
        if not any(issubclass(kind, _FOREIGN) for kind in kinds):
            return value
        if place == 0 and self._module is not None and isinstance(value, Mapping):
            value = _less_own_weights(self._module, value, declaration.callee.compute_dtype)

        def adapted(path: Any, leaf: Any) -> Any:
            if isinstance(leaf, torch.Tensor):
                return _as_array(declaration.name, f"{labels[0]}{jax.tree_util.keystr(path)}", leaf)
            return Verbatim(Static(leaf)) if isinstance(leaf, str) else leaf

        return jax.tree.map_with_path(adapted, value)


def _less_own_weights(module: Any, params: Mapping[str, Any], precision: Any) -> dict[str, Any]:
    """Those of the module's own `state_dict()` need no copy, and no place in a program."""
    weights = weights_of(module)
    own = {
        path
        for path, value in params.items()
        if isinstance(value, torch.Tensor)
        and path in weights
        and memory_of(value) == memory_of(weights[path].own)
        and (precision is None or dtypes.from_torch(value.dtype) == precision)
    }
    # If another name of a tied weight has another value, the call must see both to refuse them.
    others = params.keys() - own
    return {
        path: value
        for path, value in params.items()
        if path in others or not others.isdisjoint(weights[path].names)
    }


def _as_array(owner: str, name: str, tensor: Any) -> Any:
    """A copy, since JAX may read it after the caller has changed the tensor."""
    if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_meta:
        raise TypeError(
            f"{owner}: {name} is a sparse, quantised or meta tensor, which JAX cannot hold. Make "
            "it dense, or let the function or module own it."
        )
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
    dtype = dtypes.from_torch(tensor.dtype)
    # NumPy lacks bfloat16, as far as PyTorch knows.
    array: np.ndarray[Any, Any] = copy.reshape(-1).view(torch.uint8).numpy().view(dtype)
    narrow = dtypes.canonical(dtype, dtypes.is_x64())
    if dtype.kind in "iu" and narrow != dtype and (value := dtypes.outlier(array, narrow)):
        raise ValueError(
            f"{owner}: {name} has the value {value}, which {narrow} cannot hold. Turn "
            "jax_enable_x64 on."
        )
    with jax.ensure_compile_time_eval():  # On the CPU, this takes over the copy.
        return jax.device_put(array.reshape(tensor.shape))
