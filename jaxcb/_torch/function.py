"""A function or a module, as a pure function of tensors."""

from __future__ import annotations

import collections
import inspect
from collections.abc import Callable, Sequence
from inspect import Parameter
from typing import Any

import jax
import torch

from jaxcb._base.cache import Cache
from jaxcb._model.parameters import signature_of
from jaxcb._torch import randomness, results
from jaxcb._torch.arguments import Arguments, ParameterForms
from jaxcb._torch.attempt import Attempt
from jaxcb._torch.habits import Habits, Settled
from jaxcb._torch.modules import ModuleCall
from jaxcb._torch.recording import recordings
from jaxcb._torch.watch import Watch


class TorchFunction:
    def __init__(
        self, name: str, fn: Callable[..., Any], *, is_users: bool, returns_buffers: bool
    ) -> None:
        """If it is not the user's, it is a derivative of what is."""
        self.name, self.fn, self.returns_buffers = name, fn, returns_buffers
        self.module: Any = fn if isinstance(fn, torch.nn.Module) else None
        self.forms = ParameterForms()
        self.signature = self._signature()
        #: Whether it is one elementwise operation, which neither draws numbers nor changes inputs.
        self.is_pointwise = _is_pointwise(fn)
        self._is_trusted = self.is_pointwise or not is_users
        #: Whether its result may be of the user's classes.
        self.keeps_classes = True
        self._habits, self._settled = Cache(), Settled()
        self._spare: collections.deque[Any] = collections.deque(maxlen=1)
        #: Those of trials, which may have left placeholders in a cache.
        self._unsettled: set[Habits] = set()
        #: With this many tensors by position, a function needs none of its habits.
        self._plain_count: int | None = None

    def _signature(self) -> inspect.Signature:
        """That of the function without `out`, or of `forward` after `params`; and `rng_key`."""
        code = self.fn
        if self.module is not None:  # A compiled module's own `forward` takes anything.
            code = getattr(code, "_orig_mod", code).forward  # type: ignore[union-attr]
        own = signature_of(code).parameters
        if "rng_key" in own or ("out" in own and own["out"].default is Parameter.empty):
            raise TypeError(
                f"{self.name}: it has a parameter {'rng_key' if 'rng_key' in own else 'out'}, "
                "which torch_callback cannot fill. Remove or rename it, and return the result."
            )
        first = "_params" if "params" in own else "params"
        parameters = [Parameter(first, Parameter.POSITIONAL_ONLY)] * (self.module is not None)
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
        fn, positions, tensor = self.fn, randomness.positions, torch.Tensor

        def pointwise(*args: Any, rng_key: Any = None, **kwargs: Any) -> Any:
            if "out" in kwargs:
                raise TypeError(f"{self.name}: got out=. Use the value that the call returns.")
            return fn(*args, **kwargs)

        def general(*args: Any, **kwargs: Any) -> Any:
            if kwargs or len(args) != self._plain_count:
                arguments = Arguments(self.forms, args, kwargs)
                result = self(arguments, arguments.leaves)
                if not kwargs and self._is_plain(arguments, args):
                    self._plain_count = len(args)
                return result
            before = positions()
            result = fn(*args)
            if positions() != before:  # Another thread may be what has drawn.
                arguments = Arguments(self.forms, args, kwargs)
                self(arguments, arguments.leaves, Watch)
            return result if type(result) is tensor else self.as_tensors(result)

        return pointwise if self.is_pointwise else general

    def _is_plain(self, arguments: Arguments, args: Sequence[Any]) -> bool:
        if self.module is not None or not all(isinstance(x, torch.Tensor) for x in args):
            return False
        habits = self._habits_for(arguments, arguments.leaves, None)
        self._unsettled -= {x for x in list(self._unsettled) if x in self._settled[False]}
        needs_nothing = not (
            habits.need_a_watch(is_recorded=False)
            or habits.requires_grad
            or habits.uses_forward_mode
        )
        return self._is_trusted or (needs_nothing and not self._unsettled)

    def as_tensors(self, result: Any) -> Any:
        if type(result) is torch.Tensor:
            return result
        return results.as_tensors(self.name, result, keeps_classes=self.keeps_classes)

    def __call__(
        self,
        arguments: Arguments,
        leaves: Sequence[Any],
        make_watch: Callable[..., Watch] | None = None,
    ) -> Any:
        """Leaves its inputs as they are, so that it can run again."""
        if self._is_trusted and make_watch is None:
            args, kwargs = arguments.rebuilt(leaves)
            kwargs.pop("rng_key", None)
            return self.as_tensors(self.fn(*args, **kwargs))
        copies_all = False
        while True:
            call = None if self.module is None else ModuleCall(self.name, self.module, self._spare)
            habits, watch = self._habits_for(arguments, leaves, call), None
            if make_watch or habits.need_a_watch(is_recorded=bool(recordings.open)):
                watch = (make_watch or Watch)(self.name, habits, copies_all=copies_all)
                if watch.is_trial and call is None:
                    self._unsettled.add(habits)
                    self._plain_count = None
            attempt = Attempt(self, arguments, leaves, call, habits, watch)
            result = attempt.run()
            if not attempt.is_void:
                break
            make_watch, copies_all = make_watch or Watch, bool(watch and watch.needs_copies)
        if watch is None:
            return result
        if recordings.open and not watch.is_trial:
            if call is None:
                watch.settle(is_recorded=True)
            else:
                # What it has kept shows only when its graph is gone. A plain call may come first.
                self._settled[False].clear()
                recordings.open[-1].endings.append(lambda: watch.settle(is_recorded=True))
            return result
        result = jax.tree.map(watch.result_of, result)
        del call, attempt
        if not watch.is_trial:  # Its placeholders are still in use.
            watch.settle(is_recorded=False)
        return result

    def _habits_for(
        self, arguments: Arguments, leaves: Sequence[Any], call: ModuleCall | None
    ) -> Habits:
        types = [(x.shape, x.dtype) if isinstance(x, torch.Tensor) else x for x in leaves]
        key = arguments.structure, *types, *(call.copy.settings if call else ())
        habits: Habits = self._habits.get(
            key, lambda: Habits(settled=self._settled), is_plain=False
        )
        return habits


def _is_pointwise(fn: Any) -> bool:
    if not inspect.isbuiltin(fn) or not (fn.__module__ or "").startswith("torch"):
        return False
    packet = getattr(torch.ops.aten, fn.__name__, None)
    if packet is None or fn.__name__.endswith("_"):
        return False
    tags = {tag for overload in packet.overloads() for tag in getattr(packet, overload).tags}
    return torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags
