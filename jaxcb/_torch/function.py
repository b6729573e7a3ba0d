"""A function or a module, as a pure function of tensors."""

from __future__ import annotations

import contextlib
import functools
import inspect
import re
import time
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter
from typing import Any

import jax
import torch

from jaxcb._base.errors import CallbackError
from jaxcb._model.parameters import signature_of
from jaxcb._torch import adapting, modules, randomness, results, trial
from jaxcb._torch.arguments import Arguments, Forms, is_inexact
from jaxcb._torch.recording import InnerAutograd, recordings

_LACKS_GRAD = re.compile(r"require.? grad|requires_grad")
#: For how many seconds after a call has begun its generator states may serve the next call.
_STATES_SERVE = 1e-4


class TorchFunction:
    def __init__(self, name: str, fn: Callable[..., Any], *, is_users: bool) -> None:
        """If it is not the user's, it is a derivative of what is."""
        self.name, self.fn, self._is_users = name, fn, is_users
        self.model = modules.Model(name, fn) if isinstance(fn, torch.nn.Module) else None
        self.forms = Forms()
        self.signature = self._signature()
        #: Whether it is one elementwise operation, which neither draws numbers nor changes inputs.
        self.is_pointwise = _is_pointwise(fn)
        #: Whether its result may be of the user's classes.
        self.keeps_classes = True
        #: The shapes of the inputs that it changes in place.
        self.written: set[Any] = set()
        #: Whether a trial on fake tensors, which has only one course to take, has shown all those.
        self.is_known = not is_users or self.is_pointwise
        #: Whether trials have shown that it keeps no tensor; None before the first.
        self.lets_go: bool | None = None
        #: Of `params` and the other arguments, how many must require a gradient for it to run.
        self.marks = 0
        #: Whether it must get copies of all its inputs, or of none; None while that is open.
        self._copies: bool | None = None

    def _signature(self) -> inspect.Signature:
        """That of the function without `out`, or of `forward` after `params`; and `rng_key`."""
        code = self.fn
        if self.model is not None:  # A compiled module's own `forward` takes anything.
            code = getattr(code, "_orig_mod", code).forward  # type: ignore[union-attr]
        own = signature_of(code).parameters
        if "rng_key" in own or ("out" in own and own["out"].default is Parameter.empty):
            raise TypeError(
                f"{self.name}: it has a parameter {'rng_key' if 'rng_key' in own else 'out'}, "
                "which torch_callback cannot fill. Remove or rename it, and return the result."
            )
        first = "_params" if "params" in own else "params"
        parameters = [Parameter(first, Parameter.POSITIONAL_ONLY)] * (self.model is not None)
        is_after_out = False
        for parameter in own.values():
            is_after_out |= parameter.name == "out"
            if is_after_out and parameter.kind is Parameter.POSITIONAL_OR_KEYWORD:
                parameter = parameter.replace(kind=Parameter.KEYWORD_ONLY)
            parameters += [parameter] * (parameter.name != "out")
        parameters.append(Parameter("rng_key", Parameter.KEYWORD_ONLY, default=None))
        return inspect.Signature(sorted(parameters, key=lambda parameter: parameter.kind))

    def for_values(self) -> Callable[..., Any]:
        """The fastest way to call it, for its values alone."""
        fn, states, now = self.fn, randomness.states, time.perf_counter
        may_get_integers = any(map(adapting.takes_integer, self.signature.parameters.values()))
        last: list[Any] = [None, 0.0]

        def pointwise(*args: Any, rng_key: Any = None, **kwargs: Any) -> Any:
            if "out" in kwargs:
                raise TypeError(f"{self.name}: got out=. Use the value that the call returns.")
            return fn(*args, **kwargs)

        def general(*args: Any, rng_key: Any = None, **kwargs: Any) -> Any:
            if may_get_integers or kwargs:
                arguments = Arguments(self.forms, args, kwargs | {"rng_key": rng_key})
                if arguments.integers():
                    return self(arguments, arguments.leaves)
            if rng_key is not None:
                return self._seeded(args, kwargs, rng_key)
            # Reading the states is much of a small call. Stale ones cost only a second run.
            start = now()
            before = last[0] if start < last[1] else states()
            result = self.unseeded(args, kwargs)
            last[:] = after, _ = states(), start + _STATES_SERVE
            if after != before:
                randomness.refuse_draws(self.name, lambda: self.unseeded(args, kwargs))
            return result

        return pointwise if self.is_pointwise else general

    def __call__(self, arguments: Arguments, leaves: Sequence[Any]) -> Any:
        """Leaves its inputs as they are, so that it can run again."""
        try:
            return self._on_copies(arguments, leaves)
        except CallbackError:
            raise
        except Exception:
            for choice in integer_choices(arguments)[1:]:
                with contextlib.suppress(Exception):
                    return self._on_copies(arguments, with_tensors_at(choice, leaves))
            raise

    def _on_copies(self, arguments: Arguments, leaves: Sequence[Any]) -> Any:
        """Code may change only a copy of a graph's leaf, and set `requires_grad` only on a leaf."""
        params = arguments.first if self.model is not None else ()
        inputs = {
            i: x for i, x in enumerate(leaves) if isinstance(x, torch.Tensor) and i not in params
        }

        def run(copies: bool | None) -> Any:
            given = list(leaves)
            for index, x in inputs.items():
                is_likely = x.shape in self.written or not self.is_known
                if is_likely if copies is None else copies:
                    given[index] = x.clone()
            args, kwargs = arguments.rebuilt(given)
            return self._seeded(args, kwargs, kwargs.pop("rng_key", None))

        try:
            return run(self._copies)
        except RuntimeError as error:
            if self._copies is not None or "leaf" not in str(error).lower():
                raise
            copies = "in-place" in str(error) or "inplace" in str(error)
        result = run(copies)
        self._copies = copies
        return result

    def _seeded(self, args: Sequence[Any], kwargs: Mapping[str, Any], rng_key: Any) -> Any:
        if rng_key is not None:
            with randomness.seeded(self.name, rng_key):
                return self.unseeded(args, kwargs)
        before = randomness.states()
        result = self.unseeded(args, kwargs)
        if randomness.states() != before:
            randomness.refuse_draws(self.name, lambda: self.unseeded(args, kwargs))
        return result

    def unseeded(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        try:
            if self.model is None and not (self.marks or recordings.open):
                result = self.fn(*args, **kwargs)
            else:
                result = self._run(args, kwargs, self.marks)
        except RuntimeError as error:
            run = functools.partial(self._run, args, kwargs)
            result = self.with_more_marks(run, error, jax.tree.leaves((args, kwargs)))
        if type(result) is torch.Tensor:
            return result
        return results.as_tensors(self.name, result, keeps_classes=self.keeps_classes)

    def with_more_marks(
        self, run: Callable[[int], Any], error: RuntimeError, inputs: Sequence[Any]
    ) -> Any:
        """Code that calls autograd may count on `requires_grad`. Call it while handling `error`."""
        is_changed = any(isinstance(x, torch.Tensor) and x._version for x in inputs)
        if _LACKS_GRAD.search(str(error)) and not is_changed:
            for marks in range(max(self.marks + 1, 1 if self.model else 2), 3):
                with contextlib.suppress(RuntimeError):
                    result = run(marks)
                    self.marks = marks
                    return result
        raise

    def marked(self, args: Sequence[Any], kwargs: Mapping[str, Any], marks: int) -> tuple[Any, Any]:
        if marks < 2:
            return args, kwargs
        arguments = Arguments(self.forms, args, kwargs)
        kept = {*arguments.constant, *(arguments.first if self.model else ())}
        leaves = [
            x.detach().requires_grad_()
            if is_inexact(x) and not (x.requires_grad or i in kept)
            else x
            for i, x in enumerate(arguments.leaves)
        ]
        return arguments.rebuilt(leaves)

    def _run(self, args: Sequence[Any], kwargs: Mapping[str, Any], marks: int) -> Any:
        args, kwargs = self.marked(args, kwargs, marks)
        model, is_watched = self.model, recordings.open and self._is_users and not self.is_pointwise
        if model is None:
            with InnerAutograd((args, kwargs), ()) if is_watched else modules.NO_SCOPE:
                return self.fn(*args, **kwargs)
        params, args = args[0], args[1:]
        with modules.SHARED_STATE:
            if model.setup:
                model.take_setup()
            swap = modules.Swap(model, params, marks=marks > 0)
            for recording in recordings.open:
                recording.swaps.append(swap)
            watch = InnerAutograd((args, kwargs), params) if is_watched else modules.NO_SCOPE
            result = swap.call(args, kwargs, watch)
            if swap.notes and not model.is_rehearsed:
                trial.keep_setup(model, swap, params, args, kwargs, marks=marks > 0)
            return result


def integer_choices(arguments: Arguments) -> list[Sequence[int]]:
    """Which of Python's integers to give as tensors, in the order in which that is tried."""
    integers = arguments.integers()
    return [(), *([index] for index in integers), *([integers] if len(integers) > 1 else ())]


def with_tensors_at(indices: Sequence[int], leaves: Sequence[Any]) -> list[Any]:
    device = next((leaf.device for leaf in leaves if isinstance(leaf, torch.Tensor)), None)
    return [torch.tensor(x, device=device) if i in indices else x for i, x in enumerate(leaves)]


def _is_pointwise(fn: Any) -> bool:
    if not inspect.isbuiltin(fn) or not (fn.__module__ or "").startswith("torch"):
        return False
    packet = getattr(torch.ops.aten, fn.__name__, None)
    if packet is None or fn.__name__.endswith("_"):
        return False
    tags = {tag for overload in packet.overloads() for tag in getattr(packet, overload).tags}
    return torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags
