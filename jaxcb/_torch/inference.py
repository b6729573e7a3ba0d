"""Finds the types of a program's result."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from jaxcb._base import dtypes
from jaxcb._base.cache import Cache
from jaxcb._torch.modules import SHARED_STATE
from jaxcb._torch.program import Arguments, Forms, Program


class ResultTypes:
    """A function for `result_shape_dtypes`. Outside `jit` it is asked on every call."""

    def __init__(self, program: Program, forms: Forms) -> None:
        self._program, self._forms, self._known = program, forms, Cache()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        arguments = Arguments(self._forms, args, kwargs)
        key = (arguments.structure, *arguments.leaves, dtypes.is_x64())
        return self._known.get(key, lambda: self._infer(arguments), is_plain=False)

    def _infer(self, arguments: Arguments) -> Any:
        name, errors = self._program.name, []
        devices = ["cuda"] * (jax.default_backend() == "gpu" and torch.cuda.is_available())
        # Fake tensors have no values. Code that needs some gets real ones.
        for run in (_without_values, _with_values):
            for device in (*devices, "cpu"):
                try:
                    result = run(functools.partial(self._run, arguments, device))
                except Exception as error:
                    errors.append(error)
                else:
                    return jax.tree.map_with_path(functools.partial(self._type, arguments), result)
        cause = errors[-1 - len(devices)]
        if str(cause).startswith(f"{name}: "):
            raise cause
        raise TypeError(
            f"{name}: cannot infer the result's shape, since a trial on placeholder values failed "
            f"with {type(cause).__name__}: {cause}. If the arguments are right, declare it with "
            "result_shape_dtypes; a number that PyTorch needs as such belongs in static_argnames."
        ) from cause

    def _run(self, arguments: Arguments, device: str) -> Any:
        def placeholder(leaf: Any) -> Any:
            dtype = dtypes.at_precision(leaf.dtype, self._forms.declaration.callee.compute_dtype)
            kind = getattr(torch, dtypes.with_wide_indices(dtype).name)
            return torch.full(leaf.shape, dtypes.is_inexact(dtype), dtype=kind, device=device)

        args, kwargs = arguments.rebuilt([*map(placeholder, arguments.leaves)])
        kwargs.pop("rng_key", None)
        return self._program.unseeded(args, kwargs)

    def _type(self, arguments: Arguments, path: Any, tensor: Any) -> jax.ShapeDtypeStruct:
        if not all(isinstance(size, int) for size in tensor.shape):
            raise TypeError(
                f"{self._program.name}: the shape of the result{jax.tree_util.keystr(path)} "
                "depends on the data, and JAX needs it beforehand. Pad it to a fixed size; or, if "
                "you know it, declare it with result_shape_dtypes."
            )
        dtype = dtypes.declared(tensor.dtype)
        given = [x.dtype for x in arguments.leaves if dtypes.is_inexact(x.dtype)]
        if given and self._forms.declaration.callee.compute_dtype is not None:
            dtype = dtypes.at_precision(dtype, jnp.finfo(jnp.result_type(*given)).dtype)
        return jax.ShapeDtypeStruct(tuple(tensor.shape), dtype)


def _without_values(run: Callable[[], Any]) -> Any:
    with FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True):
        return run()


def _with_values(run: Callable[[], Any]) -> Any:
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with SHARED_STATE, torch.random.fork_rng(devices):
        return run()
