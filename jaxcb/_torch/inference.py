"""Finds the types of a function's result, by trials."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from jaxcb._base import dtypes
from jaxcb._base.cache import Cache
from jaxcb._torch import results, state, trial
from jaxcb._torch.arguments import Arguments
from jaxcb._torch.function import TorchFunction, integer_choices, with_tensors_at
from jaxcb._torch.modules import SHARED_STATE, Model, Swap
from jaxcb._torch.watch import StaleWeight, Watch


class ResultTypes:
    """A function for `result_shape_dtypes`. Outside `jit` it is asked on every call."""

    def __init__(self, function: TorchFunction) -> None:
        self._function, self._known = function, Cache()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        arguments, model = Arguments(self._function.forms, args, kwargs), self._function.model
        mode = model and model.module.training
        # True and 1 are equal.
        leaves = (*arguments.leaves, *map(type, arguments.leaves))
        key = (arguments.structure, *leaves, dtypes.is_x64(), mode)
        return self._known.get(key, lambda: self._infer(arguments), is_plain=False)

    def _infer(self, arguments: Arguments) -> Any:
        name, cause = self._function.name, None
        for attempt in self._trials(arguments):
            try:
                with SHARED_STATE:
                    result = attempt.run()
            except StaleWeight:
                raise
            except Exception as error:
                cause = cause or (None if attempt.is_fake else error)
            else:
                return jax.tree.map_with_path(functools.partial(self._type, arguments), result)
        if cause is not None and str(cause).startswith(f"{name}: "):
            raise cause
        raise TypeError(
            f"{name}: cannot infer the result's shape, since a trial on placeholder values failed "
            f"with {type(cause).__name__}: {cause}. If the arguments are right, declare it with "
            "result_shape_dtypes; a number that PyTorch needs as such belongs in static_argnames."
        ) from cause

    def _trials(self, arguments: Arguments) -> Iterator[_Trial]:
        devices = ["cuda"] * (jax.default_backend() == "gpu" and torch.cuda.is_available())
        for choice in integer_choices(arguments):
            # Fake tensors have no values. Code that needs some gets real ones.
            for is_fake in (True, False):
                for device in (*devices, "cpu"):
                    yield _Trial(self._function, arguments, choice, device, is_fake=is_fake)

    def _type(self, arguments: Arguments, path: Any, tensor: Any) -> jax.ShapeDtypeStruct:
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


class _Trial:
    """On fake tensors, or on placeholders."""

    def __init__(
        self,
        function: TorchFunction,
        arguments: Arguments,
        as_tensors: Sequence[int],
        device: str,
        *,
        is_fake: bool,
    ) -> None:
        self._function, self._arguments, self._as_tensors = function, arguments, as_tensors
        self._device, self.is_fake = device, is_fake
        mode = None
        if is_fake:
            mode = FakeTensorMode(
                allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True
            )
        self._watch = Watch(function.name, mode)
        self._inputs: list[Any] = []

    def run(self) -> Any:
        """Returns the result, and notes in the function what else the trial has shown."""
        function, watch, model = self._function, self._watch, self._function.model
        earlier = model.take_setup() if model else []
        surroundings = trial.Surroundings([function.fn, self._arguments.statics])
        setup: list[state.Change] = []
        try:
            with watch.running():
                if model is None:
                    result = self._marked(self._run_function)
                else:
                    result, setup = self._run_module(model, surroundings)
                result = results.as_tensors(function.name, result, keeps_classes=True)
            lets_go = self.is_fake and not surroundings.derived_holders(watch)
        finally:
            surroundings.restore(watch, has_setup=bool(setup))
            for change in earlier:
                change.revert()
            if model is not None:
                model.setup = state.combined(earlier, setup)
        function.lets_go = lets_go and function.lets_go is not False
        function.is_known |= self.is_fake
        function.written |= {x.shape for x in self._inputs if x in watch.written}
        return result

    def _marked(self, run: Any) -> Any:
        try:
            return run(self._function.marks)
        except RuntimeError as error:
            return self._function.with_more_marks(run, error, ())

    def _run_function(self, marks: int) -> Any:
        args, kwargs = self._given((), marks)
        return self._function.fn(*args, **kwargs)

    def _run_module(self, model: Model, surroundings: trial.Surroundings) -> tuple[Any, list[Any]]:
        arguments, watch = self._arguments, self._watch
        leaves = [
            self._stand_in(x) if i in arguments.first else x for i, x in enumerate(arguments.leaves)
        ]
        own = watch.fake_mode.from_tensor if self.is_fake else lambda tensor: tensor
        with watch.paused():
            weights = trial.all_weights(model, watch, arguments.rebuilt(leaves)[0][0], own)

        def call(swap: Swap, marks: int) -> Any:
            args, kwargs = self._given(arguments.first, marks)
            return swap.call(args[1:], kwargs)

        def run_first(marks: int) -> tuple[trial.ModuleTrial, trial.Outcome]:
            runs = trial.ModuleTrial(
                model, watch, weights, lambda swap: call(swap, marks), marks > 0
            )
            return runs, runs.run()

        runs, first = self._marked(run_first)
        model.written |= {
            name
            for path, tensor in weights.items()
            if tensor in watch.written
            for name in model.layout().weights[path].names
        }
        runs.note_outside_caches(first, surroundings)
        if not self.is_fake:  # What it has set up may come from the placeholders' values.
            return first.result, []
        model.is_rehearsed = True
        return first.result, state.without(first.notes, runs.passing_places(first))

    def _given(self, params: Sequence[int], marks: int) -> tuple[Any, Any]:
        leaves = self._arguments.leaves
        leaves = [x if i in params else self._stand_in(x) for i, x in enumerate(leaves)]
        self._inputs += [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        args, kwargs = self._arguments.rebuilt(with_tensors_at(self._as_tensors, leaves))
        kwargs.pop("rng_key", None)
        return self._function.marked(args, kwargs, marks)

    def _stand_in(self, leaf: Any) -> Any:
        if not _is_type(leaf):
            return leaf
        precision = self._function.forms.declaration.callee.compute_dtype
        dtype = dtypes.with_wide_indices(dtypes.at_precision(leaf.dtype, precision))
        kind, value = getattr(torch, dtype.name), dtypes.is_inexact(dtype)
        return self._watch.source(
            lambda: torch.full(leaf.shape, value, dtype=kind, device=self._device)
        )
