"""One run of the user's code, with the copies and the checks that its habits call for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import torch

from jaxcb._torch import process, randomness
from jaxcb._torch.arguments import Arguments
from jaxcb._torch.habits import Habits, RequiresGrad
from jaxcb._torch.modules import ModuleCall
from jaxcb._torch.origins import STALE, UNDONE
from jaxcb._torch.process import NO_SCOPE
from jaxcb._torch.recording import InnerAutograd, recordings
from jaxcb._torch.tensors import is_inexact, storage_of
from jaxcb._torch.watch import Watch

if TYPE_CHECKING:
    from jaxcb._torch.function import TorchFunction


class Attempt:
    """One run. It is void if it finds that it needed a precaution which it had not taken."""

    def __init__(
        self,
        function: TorchFunction,
        arguments: Arguments,
        leaves: Sequence[Any],
        call: ModuleCall | None,
        habits: Habits,
        watch: Watch | None,
    ) -> None:
        self._function, self._arguments, self._leaves = function, arguments, leaves
        self._call, self._habits, self._watch = call, habits, watch
        self._params = arguments.first if call else range(0)
        self._is_trial = watch is not None and watch.is_trial
        self._recording = recordings.open[-1] if recordings.open and not self._is_trial else None
        #: Whether its result is of no use, and a watched run must follow.
        self.is_void = False

    def run(self) -> Any:
        args, kwargs = self._arguments.rebuilt(self._tensors())
        key, name = kwargs.pop("rng_key", None), self._function.name
        if self._is_trial:
            return self._checked(args, kwargs)
        if key is not None:
            for recording in recordings.open:
                recording.is_seeded = True
            with randomness.seeded(name, key):
                return self._checked(args, kwargs)
        before = randomness.positions()
        result = self._checked(args, kwargs)
        if self._watch is None:  # Another thread may be what has changed a generator.
            self.is_void |= randomness.positions() != before
        elif self._watch.drawn is not None:
            raise randomness.missing_key(name, self._watch.drawn)
        return result

    def _tensors(self) -> Sequence[Any]:
        """The leaves, with a copy of each that the code may change or must not keep."""
        habits, watch, arguments = self._habits, self._watch, self._arguments
        are_variables = habits.requires_grad is RequiresGrad.ALL
        if not (watch or habits.written or habits.reads_values or are_variables):
            return self._leaves
        tensors = {i: x for i, x in enumerate(self._leaves) if isinstance(x, torch.Tensor)}
        # A first gradient is watched in any case, and must not hold the weights twice for that.
        is_unsure = habits.reads_values or (watch and habits.may_keep_tensors())
        copies_params = (is_unsure and arguments.are_params_borrowed) or (
            watch and watch.copies_all
        )
        copied = {
            index
            for index in tensors
            if index in habits.written or (copies_params if index in self._params else is_unsure)
        }
        if watch:
            for index, tensor in tensors.items():
                watch.add_argument(index, tensor, is_weight=index in self._params)
        with watch or NO_SCOPE:
            for index in copied:
                tensors[index] = tensors[index].clone()
            for index, tensor in tensors.items() if are_variables else ():
                is_variable = index not in self._params and index not in arguments.constant
                if is_variable and is_inexact(tensor) and not tensor.requires_grad:
                    tensors[index] = tensor.detach().requires_grad_()
        if watch:
            for index, tensor in tensors.items():
                watch.guard(tensor, index, is_shared=index not in copied)
        return [tensors.get(index, leaf) for index, leaf in enumerate(self._leaves)]

    def _checked(self, args: list[Any], kwargs: dict[str, Any]) -> Any:
        function, call, habits, watch = self._function, self._call, self._habits, self._watch
        code, params = function.fn, ()
        if call is not None:
            code, params = call.copy.module, args.pop(0)
            call.load(params, habits, watch)
            for recording in recordings.open:
                recording.calls.append(call)
        inner = InnerAutograd((args, kwargs), params) if self._recording else None

        def run(code: Any) -> Any:
            with process.LOCK if habits.uses_forward_mode else NO_SCOPE, inner or NO_SCOPE:
                result = code(*args, **kwargs)
            return function.as_tensors(result)

        if watch is None:
            result = run(code)
            self.is_void = inner is not None and inner.has_exported and not habits.exports
        else:
            result = self._watched(watch, run, code)
        if self.is_void:
            return None
        if self._recording and habits.exported:
            names = habits.exported.items()
            self._recording.exported = {id(storage_of(self._leaves[i])): n for i, n in names}
        return result if call is None else self._with_buffers(call, result)

    def _watched(self, watch: Watch, run: Any, code: Any) -> Any:
        name, origins = self._function.name, watch.origins
        try:
            with watch.running():
                result = run(code)
        except Exception:
            if not watch.must_restart:
                origins.refuse_stale(name, watch.seen)
                raise
        if watch.must_restart:
            self.is_void = True
            return None
        # A cache has the right shapes, and the user may clear it before the call.
        harmless = STALE | UNDONE if self._is_trial else 0
        origins.refuse_stale(name, watch.origins_of(jax.tree.leaves(result)) & ~harmless)
        watch.compare_first_read()
        for index in set(origins.leaves_in(watch.exported)) - self._habits.exported.keys():
            self._habits.exported = self._habits.exported | {index: self._arguments.name_of(index)}
        if self._call is not None and watch.drawn is not None:
            self._call.refuse_random_setup(watch, lambda module: jax.tree.leaves(run(module)))
        return result

    def _with_buffers(self, call: ModuleCall, result: Any) -> Any:
        call.check_shared(self._habits)
        if not self._function.returns_buffers:
            if not self._is_trial:
                call.refuse_changed_buffers()
            return result
        buffers = {path: tensor.detach() for path, tensor in call.buffers().items()}
        if self._recording and self._recording.calls_autograd:  # These are not cut from the graph.
            for tensor in filter(is_inexact, buffers.values()):
                tensor.requires_grad_()
        return result, buffers
