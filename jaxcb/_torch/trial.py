"""A trial: a watched run on placeholders, whose values are thrown away."""

from __future__ import annotations

import contextlib
import logging
import math
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils import _pytree
from torch.utils.weak import TensorWeakRef

from jaxcb._torch import process, randomness
from jaxcb._torch.habits import Habits
from jaxcb._torch.origins import UNDONE
from jaxcb._torch.tensors import is_inexact, storage_of, tensors_in
from jaxcb._torch.watch import STATISTICS, Watch, follow_higher_orders, is_about_shape

_FAKE = (FakeTensor, torch.SymInt, torch.SymFloat, torch.SymBool)
#: These report it as an error when code asks a fake tensor for its value.
_LOGGERS = [
    logging.getLogger(f"torch.{name}")
    for name in (
        "_subclasses.fake_tensor",
        "fx.experimental.symbolic_shapes",
        "fx.experimental.recording",
    )
]


def _drop(record: logging.LogRecord) -> bool:
    return False


@dataclass(frozen=True)
class Outline:
    """A result's shape and dtype. A size that depends on the data is a symbol."""

    shape: tuple[Any, ...]
    dtype: Any


class Fakes:
    """The fake tensors of a trial. None may outlast it, since it would give garbage later."""

    def __init__(self, *, gives_symbols: bool) -> None:
        """With `gives_symbols`, code that asks for a number gets a symbol, and not an error."""
        self.mode = FakeTensorMode(
            allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True
        )
        self.gives_symbols = gives_symbols
        self.made: list[TensorWeakRef] = []

    def add(self, tree: Any) -> None:
        self.made += [TensorWeakRef(x) for x in tensors_in(tree) if isinstance(x, FakeTensor)]

    def make_real(self) -> None:
        """Those that the code has kept become NaN. The last go first, to free what they hold."""
        self.mode.fake_tensor_converter.meta_converter.tensor_memo.clear()
        while self.made:
            if isinstance(fake := self.made.pop()(), FakeTensor) and not weakref.getweakrefs(fake):
                shape = [size if isinstance(size, int) else 0 for size in fake.shape]
                value = math.nan if is_inexact(fake) else 0
                real = torch.full(shape, value, dtype=fake.dtype, device=fake.device)
                vars(storage_of(real)).update(vars(storage_of(fake)))
                with contextlib.suppress(RuntimeError):  # A graph holds it, which has no values.
                    torch.utils.swap_tensors(fake, real)


class Trial(Watch):
    """It puts back the generators, and what the placeholders have changed in older tensors.

    With `fakes`, only what derives from a fake tensor is fake. So a table that the code makes from
    shapes is real, and may stay in a cache.
    """

    is_trial = True

    def __init__(self, name: str, habits: Habits, fakes: Fakes | None, *, copies_all: bool) -> None:
        super().__init__(name, habits, copies_all=copies_all)
        self._fakes = fakes
        #: The origins whose values are unknown.
        self._unknown = 0
        self._new: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def add_argument(self, index: int, tensor: Any, *, is_weight: bool) -> None:
        super().add_argument(index, tensor, is_weight=is_weight)
        if self._fakes and isinstance(tensor, FakeTensor):
            self._unknown |= self.origins.of(tensor)
            self._fakes.add(tensor)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        for logger in _LOGGERS:
            logger.addFilter(_drop)
            self._stack.callback(logger.removeFilter, _drop)
        with super().running():
            yield

    def compute(self, func: Any, args: Any, kwargs: Any, bits: int, targets: Any) -> Any:
        leaves = _pytree.tree_leaves((args, kwargs))
        self.check_writes([target for _, target in targets.values()])
        for parameter, target in targets.values():
            is_older = id(storage_of(target)) not in self._new and not self.is_guarded(target)
            is_step = bits & (self.origins.params | self.origins.inputs) or func._opname == "add_"
            if is_older and is_step and not isinstance(target, FakeTensor):
                self._stack.callback(self._undo, target, target.clone(), parameter.name)
        for generator in (leaf for leaf in leaves if isinstance(leaf, torch.Generator)):
            self._stack.callback(generator.set_state, generator.get_state())

        fakes = self._fakes
        if fakes and is_about_shape(func) and isinstance(args[0], FakeTensor):
            args = (_blank_like(args[0]), *args[1:])
            leaves = _pytree.tree_leaves((args, kwargs))
        if fakes and (bits & self._unknown or any(isinstance(x, _FAKE) for x in leaves)):
            if torch.Tag.data_dependent_output in getattr(func, "tags", ()):
                self._refuse_unless(fakes.gives_symbols)
            with fakes.mode:
                result = func(*args, **kwargs)
            fakes.add(result)
        else:
            result = func(*args, **kwargs)
        older = {id(storage_of(tensor)) for tensor in tensors_in(leaves)}
        for storage in map(storage_of, tensors_in(result)):
            if func is torch.ops.aten.lift_fresh.default or id(storage) not in older:
                self._new[id(storage)] = storage
        return result

    def _undo(self, target: Any, before: Any, parameter: str) -> None:
        """A flag may say that the write is done. So reading the tensor without one is an error."""
        target.data.copy_(before)
        self.origins.note([target], 0 if parameter in STATISTICS else UNDONE)

    def drawing(self, run: Callable[[], Any]) -> tuple[Any, bool]:
        with process.LOCK:
            states = [(x, x.get_state()) for x in randomness.generators()]
            result, has_drawn = super().drawing(run)
            if has_drawn and self.drawn is None:
                self._stack.enter_context(process.LOCK)
                for generator, state in states:
                    self._stack.callback(generator.set_state, state)
            return result, has_drawn

    def export(self, tensor: Any, bits: int) -> None:
        if self._fakes and bits & self._unknown:
            self._refuse_unless(self._fakes.gives_symbols)
        super().export(tensor, bits)

    def _refuse_unless(self, is_allowed: bool) -> None:
        self.habits.reads_values = True
        if not is_allowed:
            raise RuntimeError("a fake tensor has no value")

    def result_of(self, tensor: Any) -> Any:
        return Outline(tuple(tensor.shape), tensor.dtype)

    def settle(self, *, is_recorded: bool) -> None:
        """On placeholders, code that reads values may take another course than in a call."""
        if self._fakes and not self.habits.reads_values:
            super().settle(is_recorded=is_recorded)


follow_higher_orders(Trial)


def _blank_like(fake: Any) -> Any:
    if not all(isinstance(size, int) for size in fake.shape):
        return fake
    return torch.empty_strided(fake.shape, fake.stride(), dtype=fake.dtype, device=fake.device)
