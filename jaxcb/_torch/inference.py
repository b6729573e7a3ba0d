"""Finds the types of a function's result, by trials."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import torch

from jaxcb._base import dtypes
from jaxcb._base.cache import Cache
from jaxcb._torch.arguments import Arguments
from jaxcb._torch.function import TorchFunction
from jaxcb._torch.habits import Habits
from jaxcb._torch.origins import Refusal
from jaxcb._torch.process import within_a_mode
from jaxcb._torch.tensors import address_of, over
from jaxcb._torch.trial import Fakes, Outline, Trial
from jaxcb._torch.weights import check_names, weights_of


def with_buffer_types(declared: Any, module: Any) -> Any:
    """For a declared result, beside which the module's buffers are returned."""
    weights = weights_of(module)
    buffers = {
        path: jax.ShapeDtypeStruct(weight.own.shape, dtypes.declared(weight.own.dtype))
        for path, weight in weights.items()
        if weight.is_persistent
    }
    if not callable(declared):
        return declared, buffers
    return functools.wraps(declared)(lambda *args, **kwargs: (declared(*args, **kwargs), buffers))


class ResultTypes:
    """A function for `result_shape_dtypes`. Outside `jit` it is asked on every call."""

    def __init__(self, function: TorchFunction) -> None:
        self._function, self._known = function, Cache()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        arguments = Arguments(self._function.forms, args, kwargs)
        mode = getattr(self._function.module, "training", None)
        # True and 1 are equal.
        leaves = (*arguments.leaves, *map(type, arguments.leaves))
        key = (arguments.structure, *leaves, dtypes.is_x64(), mode)
        return self._known.get(key, lambda: self._infer(arguments), is_plain=False)

    def _infer(self, arguments: Arguments) -> Any:
        name, cause = self._function.name, None
        for device, fakes in _ways():
            try:
                result = self._try(arguments, device, fakes)
            except Refusal:
                raise
            except Exception as error:
                cause = cause or (None if fakes else error)
            else:
                return jax.tree.map_with_path(functools.partial(self._type, arguments), result)
            finally:
                if fakes:
                    fakes.make_real()
        if cause is not None and str(cause).startswith(f"{name}: "):
            raise cause
        raise TypeError(
            f"{name}: cannot infer the result's shape, since a trial on placeholder values failed "
            f"with {type(cause).__name__}: {cause}. If the arguments are right, declare it with "
            "result_shape_dtypes; a number that PyTorch needs as such belongs in static_argnames."
        ) from cause

    def _try(self, arguments: Arguments, device: str, fakes: Fakes | None) -> Any:
        trials = []

        def make_watch(name: str, habits: Habits, *, copies_all: bool) -> Trial:
            trials.append(Trial(name, habits, fakes, copies_all=copies_all))
            return trials[-1]

        with torch.inference_mode(False), torch.enable_grad():
            result = self._function(
                arguments, self._stand_ins(arguments, device, fakes), make_watch
            )
        trials[-1].settle(is_recorded=False)
        return result

    def _stand_ins(self, arguments: Arguments, device: str, fakes: Fakes | None) -> list[Any]:
        """The module's own weights stand for `params`, so that its caches get what PyTorch's do."""
        function, own = self._function, {}
        if function.module is not None:
            weights = weights_of(function.module)
            places = arguments.rebuilt(range(len(arguments.leaves)))[0][0]
            check_names(function.name, places, weights)
            own = {index: weights[path].own for path, index in places.items()}
        precision = function.forms.declaration.callee.compute_dtype

        def stand_in(leaf: Any, weight: Any) -> Any:
            dtype = dtypes.with_wide_indices(dtypes.at_precision(leaf.dtype, precision))
            kind = getattr(torch, dtype.name)
            found = address_of(weight) and (weight.shape, weight.dtype, weight.device.type)
            if found == (leaf.shape, kind, device):
                return over(weight.untyped_storage()[:], weight)
            with within_a_mode, fakes.mode if fakes else contextlib.nullcontext():
                return torch.full(leaf.shape, dtypes.is_inexact(dtype), dtype=kind, device=device)

        leaves = enumerate(arguments.leaves)
        return [stand_in(leaf, own.get(i)) if _is_type(leaf) else leaf for i, leaf in leaves]

    def _type(self, arguments: Arguments, path: Any, tensor: Outline) -> jax.ShapeDtypeStruct:
        if not all(isinstance(size, int) for size in tensor.shape):
            raise TypeError(
                f"{self._function.name}: the shape of the result{jax.tree_util.keystr(path)} "
                "depends on the data, and JAX needs it beforehand. Pad it to a fixed size; or, if "
                "you know it, declare it with result_shape_dtypes."
            )
        dtype = dtypes.declared(tensor.dtype)
        given = [x.dtype for x in arguments.leaves if _is_type(x) and dtypes.is_inexact(x.dtype)]
        if given and self._function.forms.declaration.callee.compute_dtype is not None:
            dtype = dtypes.at_precision(dtype, jnp.finfo(jnp.result_type(*given)).dtype)
        return jax.ShapeDtypeStruct(tuple(tensor.shape), dtype)


def _is_type(leaf: Any) -> bool:
    return isinstance(leaf, jax.ShapeDtypeStruct)


def _ways() -> Iterator[tuple[str, Fakes | None]]:
    """Fake tensors have no values, so code that needs some gets real placeholders.

    Symbols for those values come last, since they could stay in a user's log.
    """
    devices = ["cuda"] * (jax.default_backend() == "gpu" and torch.cuda.is_available()) + ["cpu"]
    yield from ((device, Fakes(gives_symbols=False)) for device in devices)
    yield from ((device, None) for device in devices)
    yield from ((device, Fakes(gives_symbols=True)) for device in devices)
