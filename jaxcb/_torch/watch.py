"""Watches the operations of a trial: a run whose values are thrown away."""

from __future__ import annotations

import contextlib
import logging
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from jaxcb._torch.tensors import has_address, nodes_of, tensors_in

SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
#: The schema of batch normalisation does not say that it writes these.
_STATISTICS = ("running_mean", "running_var")
_READING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_EXPORTS = (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__)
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


class StaleWeight(ValueError):
    """The module computes with one of its own weights, where `params` has another."""


def storage_of(tensor: Any) -> Any:
    return tensor.untyped_storage() if tensor.layout is torch.strided else tensor


class _Storages:
    """A set of the memory of tensors, which keeps none alive."""

    def __init__(self) -> None:
        self._known: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def update(self, tensors: Iterable[Any]) -> None:
        for storage in map(storage_of, tensors):
            self._known[id(storage)] = storage

    def __contains__(self, tensor: Any) -> bool:
        return id(storage_of(tensor)) in self._known


class Watch(TorchDispatchMode):  # type: ignore[misc]
    """Follows what derives from the sources, and undoes writes to all that existed before.

    With a `fake_mode`, only operations on derived tensors are fake. So a table that the code makes
    from nothing is real, and does no harm in a cache.
    """

    supports_higher_order_operators = True

    def __init__(self, name: str, fake_mode: Any = None) -> None:
        super().__init__()
        self._name, self.fake_mode = name, fake_mode
        self.derived, self.written, self._new = _Storages(), _Storages(), _Storages()
        #: Those on derived tensors.
        self.operations: list[Any] = []
        #: Whether Python has seen the value of a derived tensor.
        self.has_read = False
        #: Whether it has changed a tensor that existed before.
        self.has_undone = False
        self._forbidden: dict[int, str] = {}
        self._undo: dict[int, Callable[[], Any]] = {}

    def paused(self) -> Any:
        return _disable_current_modes()

    def source(self, make: Callable[[], Any]) -> Any:
        with self.paused(), self.fake_mode or contextlib.nullcontext():
            tensor = make()
        self.derived.update([tensor])
        self._new.update([tensor])
        return tensor

    def forbid(self, weights: Mapping[str, Any]) -> None:
        self._forbidden = {x.data_ptr(): n for n, x in weights.items() if has_address(x)}

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.enable_grad())
            stack.enter_context(torch.random.fork_rng(devices))
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.callback(self._undo_writes)
            if self.fake_mode is None:
                stack.enter_context(_Exports(self))
            for logger in _LOGGERS:
                logger.addFilter(_drop)
                stack.callback(logger.removeFilter, _drop)
            stack.enter_context(self)
            yield

    def _undo_writes(self) -> None:
        while self._undo:
            self._undo.popitem()[1]()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "prim":
            return func(*args, **kwargs)
        leaves = _pytree.tree_leaves((args, kwargs))
        tensors = tensors_in(leaves)
        derived = [tensor for tensor in tensors if tensor in self.derived]
        self._check_weights([tensor for tensor in tensors if tensor not in self.derived])
        # One of a higher order, such as `torch.cond`, is pure.
        is_plain = isinstance(func, torch._ops.OpOverload)
        targets = _targets(func, args, kwargs) if is_plain else []
        self.written.update(targets)
        self._save(targets, [leaf for leaf in leaves if isinstance(leaf, torch.Generator)])

        if derived or any(isinstance(leaf, SYMBOLS) for leaf in leaves):
            if func is not torch.ops.aten.detach.default:  # Autograd adds these as it likes.
                self.operations.append((func, *(str(tensor.shape) for tensor in derived)))
            self.has_read |= not is_plain or not _READING.isdisjoint(func.tags)
            with self.fake_mode or contextlib.nullcontext():
                result = func(*args, **kwargs)
            self.derived.update([*targets, *tensors_in(result)])
        else:
            result = func(*args, **kwargs)
        given = {id(storage_of(tensor)) for tensor in tensors}
        is_fresh = func is torch.ops.aten.lift_fresh.default
        self._new.update(
            x for x in tensors_in(result) if is_fresh or id(storage_of(x)) not in given
        )
        return result

    def _save(self, targets: Iterable[Any], generators: Iterable[Any]) -> None:
        for target in targets:
            if target not in self._new and id(target) not in self._undo:
                copy, self.has_undone = target.clone(), True
                self._undo[id(target)] = lambda x=target, copy=copy: x.data.copy_(copy)  # type: ignore[misc]
        for generator in generators:
            state = generator.get_state()
            self._undo.setdefault(id(generator), lambda g=generator, s=state: g.set_state(s))  # type: ignore[misc]

    def _check_weights(self, tensors: list[Any]) -> None:
        """Looks at the tensors, and at those that autograd says they were computed from."""
        if not self._forbidden:
            return
        sources = [node.variable for node, _ in nodes_of(tensors) if hasattr(node, "variable")]
        for tensor in filter(has_address, tensors + sources):
            if path := self._forbidden.get(tensor.data_ptr()):
                raise StaleWeight(
                    f"{self._name}: the module computes with its own {path}, or a value cached "
                    "from it, though params has another. Have it read that weight from its "
                    "attribute in each call; clear its cache; or leave the weight out of params."
                )


def _targets(func: Any, args: Any, kwargs: Mapping[str, Any]) -> list[Any]:
    """The tensors that an operation writes."""
    parameters = func._schema.arguments
    given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | {**kwargs}
    statistics = _STATISTICS if given.get("training") else ()
    written = [p.name for p in parameters if p.alias_info and p.alias_info.is_write]
    return tensors_in([given.get(name) for name in (*written, *statistics)])


class _Exports(TorchFunctionMode):  # type: ignore[misc]
    """These read values without an operation."""

    def __init__(self, watch: Watch) -> None:
        super().__init__()
        self._watch = watch

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _EXPORTS and args[0] in self._watch.derived:
            self._watch.has_read = True
            self._watch.operations.append(func)
        return func(*args, **(kwargs or {}))
