"""Follows each operation of a run, to learn the code's habits and to find stale values."""

from __future__ import annotations

import contextlib
import functools
import gc
import operator
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._higher_order_ops.cond import cond_op
from torch._higher_order_ops.flex_attention import flex_attention
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from jaxcb._torch import process, randomness
from jaxcb._torch.habits import FirstRead, Habits, RequiresGrad
from jaxcb._torch.origins import RANDOM, SETUP, STALE, UNDONE, Origins, stale_cache
from jaxcb._torch.tensors import address_of, is_inexact, storage_of, tensors_in

#: The schema of batch normalisation does not say that it writes these.
STATISTICS = ("running_mean", "running_var")
_OVERWRITING = ("copy_", "fill_", "zero_", "index_put_")
_EXPORTS = (
    torch.Tensor.tolist,
    torch.Tensor.numpy,
    torch.Tensor.__array__,
    torch.Tensor.__dlpack__,
)
_AUTOGRAD = (torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward)


class Restart(Exception):
    """The run cannot go on. The habits now tell the next one what it needs."""


class Watch(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True
    is_trial = False

    def __init__(self, name: str, habits: Habits, *, copies_all: bool) -> None:
        """With `copies_all`, the run gets no tensor that it may not change."""
        super().__init__()
        self.name, self.habits, self.copies_all = name, habits, copies_all
        self.origins = Origins(habits)
        #: The first operation that drew from a default generator.
        self.drawn: Any = None
        #: Set beside `Restart`, which the code may catch.
        self.must_restart = self.needs_copies = False
        #: The origins of all that Python has seen, and of the real numbers among that.
        self.seen = self.exported = 0
        self._branches: list[bool] = []
        self._first_number: int | None = None
        self._guarded: dict[int, tuple[Any, Hashable, bool]] = {}
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> Any:
        process.within_a_mode.__enter__()
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        process.within_a_mode.__exit__()

    def add_argument(self, index: int, tensor: Any, *, is_weight: bool) -> None:
        self.origins.add_argument(index, tensor, is_weight=is_weight, is_trial=self.is_trial)

    def guard(self, tensor: Any, key: Hashable, *, is_shared: bool) -> None:
        """A write to it is noted in the habits. If it is shared, the write does not happen."""
        storage = storage_of(tensor)
        self._guarded[id(storage)] = storage, key, is_shared

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with self._stack, process.uncompiled, _Calls(self), self:
            self._stack.callback(self._guarded.clear)
            yield

    def restart(self) -> Restart:
        self.must_restart = True
        return Restart()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "prim":
            return func(*args, **(kwargs or {}))
        with torch._C.DisableTorchFunction():
            return self._follow(func, args, kwargs or {})

    def _follow(self, func: Any, args: Any, kwargs: Mapping[str, Any]) -> Any:
        tensors, origins = tensors_in((args, kwargs)), self.origins
        self.habits.uses_forward_mode |= forward_ad._current_level >= 0
        # One of a higher order, such as `torch.cond`, has no tags, and is pure.
        tags = getattr(func, "tags", ())
        targets = _targets(func, args, kwargs) if hasattr(func, "_schema") else {}
        may_draw = torch.Tag.nondeterministic_seeded in tags or not hasattr(func, "tags")
        for parameter, target in targets.values():
            is_replaced = parameter.is_out or parameter.name in STATISTICS or may_draw
            gone = STALE | SETUP if is_replaced or func._opname in _OVERWRITING else 0
            origins.note([target], origins.of(target) & ~(gone | UNDONE))
        bits = 0
        for tensor in tensors[1:] if is_about_shape(func) else tensors:
            bits |= origins.of(tensor)

        def run() -> Any:
            return self.compute(func, args, kwargs, bits, targets)

        result, has_drawn = self.drawing(run) if may_draw else (run(), False)
        if has_drawn:
            self.drawn, bits = self.drawn or func, bits | RANDOM
        if torch.Tag.data_dependent_output in tags:
            self.read(tensors[0], bits, result)
        self.habits.reads_values |= torch.Tag.dynamic_output_shape in tags and bool(bits)
        if bits:
            known = {id(storage_of(tensor)) for tensor in tensors}
            new = [x for x in tensors_in(result) if id(storage_of(x)) not in known]
            origins.note([*new, *(target for _, target in targets.values())], bits)
        return result

    def compute(self, func: Any, args: Any, kwargs: Any, bits: int, targets: Any) -> Any:
        self.check_writes([target for _, target in targets.values()])
        return func(*args, **kwargs)

    def check_writes(self, targets: Sequence[Any]) -> None:
        for target in targets:
            if guarded := self._guarded.get(id(storage_of(target))):
                self.habits.written.add(guarded[1])
                if guarded[2] and address_of(target):
                    self.needs_copies = True
                    raise self.restart()

    def is_guarded(self, tensor: Any) -> bool:
        return id(storage_of(tensor)) in self._guarded

    def drawing(self, run: Callable[[], Any]) -> tuple[Any, bool]:
        with process.LOCK:
            before = randomness.states()
            return run(), randomness.states() != before

    def read(self, tensor: Any, bits: int, value: Any = None) -> None:
        """Python has seen a value."""
        self.seen |= bits
        self.habits.reads_values |= bool(bits)
        if isinstance(value, bool):
            self._branches += [value] * (self._first_number is None and bool(bits))
            return
        if self._first_number is None and bits:
            self._first_number = bits
        self.export(tensor, bits)

    def export(self, tensor: Any, bits: int) -> None:
        if is_inexact(tensor):
            self.habits.exports, self.exported = True, self.exported | bits

    def origins_of(self, result: Sequence[Any]) -> int:
        """With those of the values that have decided the code's course."""
        return functools.reduce(operator.or_, map(self.origins.of, result), self.seen)

    def compare_first_read(self) -> None:
        """A number cannot be followed into a cache. It shows by not being read again."""
        origins, bits, earlier = self.origins, self._first_number or 0, self.habits.first_read
        read = FirstRead(tuple(self._branches), tuple(origins.leaves_in(bits)))
        is_alike = earlier and read.branches[: len(earlier.branches)] == earlier.branches
        if is_alike and earlier and read.leaves != earlier.leaves:
            if self.is_trial:
                return
            raise stale_cache(self.name)
        is_passing = origins.are_arguments_alone(bits) and (self.is_trial or bits & origins.params)
        self.habits.first_read = read if is_passing else None

    def result_of(self, tensor: Any) -> Any:
        """A copy, so that the tensor itself lives on only if the code has kept it."""
        with torch.no_grad():
            return tensor.clone()

    def settle(self, *, is_recorded: bool) -> None:
        """Call it once nothing of jaxcb's holds the values of the run."""
        habits, origins = self.habits, self.origins
        if not habits.first_read and any(storage() is not None for storage in origins.made):
            gc.collect(1)
        habits.has_kept_nothing = not habits.first_read and all(x() is None for x in origins.made)
        if not habits.has_kept_nothing:
            habits.settled.clear()
        else:
            habits.given = [*(x for x in habits.given if x() is not None), *origins.given]
            habits.settled[is_recorded].add(habits)


def follow_higher_orders(kind: type[Watch]) -> None:
    """PyTorch 2.6 wants a rule for each pair of a mode and such an operator."""
    for operation in (cond_op, flex_attention):
        operation.py_impl(kind)(
            lambda watch, *args, _func=operation, **kwargs: watch._follow(_func, args, kwargs)
        )


follow_higher_orders(Watch)


def is_about_shape(func: Any) -> bool:
    """Whether it takes only the shape and dtype of its first operand."""
    name = getattr(func, "_opname", "")
    return name.endswith("_like") or name.startswith("new_")


def _targets(func: Any, args: Any, kwargs: Mapping[str, Any]) -> dict[int, tuple[Any, Any]]:
    """The tensors that an operation writes, each with its parameter."""
    schema = func._schema
    if not (schema.is_mutable or "norm" in schema.name) or torch.Tag.inplace_view in func.tags:
        return {}
    given = dict(zip((p.name for p in schema.arguments), args, strict=False)) | {**kwargs}
    return {
        id(tensor): (p, tensor)
        for p in schema.arguments
        if (p.alias_info and p.alias_info.is_write)
        or (p.name in STATISTICS and given.get("training"))
        for tensor in tensors_in(given.get(p.name))
    }


class _Calls(TorchFunctionMode):  # type: ignore[misc]
    """Sees what is no operation: a value that leaves PyTorch, and the code's own autograd."""

    def __init__(self, watch: Watch) -> None:
        super().__init__()
        self._watch = watch

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        watch = self._watch
        if func in _EXPORTS:
            watch.read(args[0], watch.origins.of(args[0]))
        elif func is torch.Tensor.data_ptr:
            watch.export(args[0], watch.origins.of(args[0]))
        elif func in _AUTOGRAD and watch.habits.requires_grad is not RequiresGrad.ALL:
            needed = tensors_in(args[:2] if func is torch.autograd.grad else args[0])
            if not all(tensor.requires_grad for tensor in needed):
                watch.habits.requires_grad = RequiresGrad(watch.habits.requires_grad + 1)
                raise watch.restart()
        return func(*args, **(kwargs or {}))
