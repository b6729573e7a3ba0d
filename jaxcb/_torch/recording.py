"""What code does, besides building a graph, while its graph is recorded.

Code that calls autograd itself, as a potential does for its forces, cuts the graph unless it passes
`create_graph=True`. A derivative through such a cut would be zero, so it is an error.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode

from jaxcb._base.errors import CallbackError
from jaxcb._torch.tensors import is_inexact, nodes_of, storage_of, tensors_in

_GRAD = torch.autograd.grad
_READ_GRAD, _SET_FLAG = torch.Tensor.grad.__get__, torch.Tensor.requires_grad.__set__
_BACKWARD, _BACKWARD_METHOD = torch.autograd.backward, torch.Tensor.backward
_HOOK = torch.Tensor.register_hook
_EXPORTS = frozenset(
    getattr(torch.Tensor, name)
    for name in ("item", "tolist", "numpy", "data_ptr", "__array__", "__float__", "__dlpack__")
)
_NOTED = _EXPORTS | {_GRAD, _BACKWARD, _BACKWARD_METHOD, _HOOK, _READ_GRAD, _SET_FLAG}


class Recording:
    def __init__(self, name: str) -> None:
        self.name, self.is_open = name, True
        #: Of modules. The backward pass needs them, for checkpointed blocks and adjoint solvers.
        self.calls: list[Any] = []
        #: To be called when the graph is gone.
        self.endings: list[Callable[[], None]] = []
        self.is_seeded = False
        #: The names of the arguments whose values leave PyTorch, by the identity of a storage.
        self.exported: dict[int, str] = {}
        self.has_hooks = False
        self.calls_autograd = False
        #: The shapes of the leaves, other than its arguments, in which the code differentiates.
        self.detached: set[Any] = set()
        #: The identities of the tensors among the arguments, `params` aside.
        self.arguments: set[int] = set()

    def check_outputs(self, outputs: Iterable[Any]) -> None:
        if self.calls_autograd and not all(output.requires_grad for output in outputs):
            raise self.cut("a result is detached from the graph")

    def check_inputs(self, reached: Collection[Any], unreached: Sequence[Any]) -> None:
        lost = (x for x in unreached if id(x) in self.arguments and x.shape in self.detached)
        if self.detached and (not reached or next(lost, None) is not None):
            raise self.cut("it does so in a detached tensor")

    def check_exports(self, outputs: Sequence[Any], unreached: Sequence[Any]) -> None:
        for tensor in unreached:
            name = self.exported.get(id(storage_of(tensor)))
            if name and not _has_path(tensor, outputs):
                raise CallbackError(
                    f"{self.name}: the values of {name} leave PyTorch, as by .numpy() or .item(), "
                    "and autograd has no path from it to a result, so its derivative would be "
                    "zero. Compute with tensors; or, if it is meant to be constant, name it in "
                    "nondiff_argnames or pass it through jax.lax.stop_gradient."
                )

    def cut(self, reason: str) -> CallbackError:
        return CallbackError(
            f"{self.name} calls autograd itself, and {reason}, so its own derivative would be "
            "wrong. Have it differentiate in its arguments themselves, with create_graph=True; a "
            "module often does so after train(). For what is meant to be constant, use .detach() "
            "within the code, jax.lax.stop_gradient on a result, or nondiff_argnames."
        )


def _has_path(tensor: Any, outputs: Sequence[Any]) -> bool:
    node = get_gradient_edge(tensor).node
    return any(y is tensor for y in outputs) or any(x is node for x, _ in nodes_of(outputs))


class _Recordings(threading.local):
    def __init__(self) -> None:
        #: Outermost first. They nest when a derivative is differentiated.
        self.open: list[Recording] = []


recordings = _Recordings()


class _Cut(torch.autograd.Function):  # type: ignore[misc]
    """A gradient with no graph, which depends on `sources` all the same."""

    @staticmethod
    def forward(recording: Recording, gradient: Any, *sources: Any) -> Any:
        return gradient.detach()

    @staticmethod
    def setup_context(context: Any, inputs: Sequence[Any], output: Any) -> None:
        context.recording = inputs[0]

    @staticmethod
    def backward(context: Any, cotangent: Any) -> tuple[None, ...]:
        if not context.recording.is_open:
            raise context.recording.cut("leaves out create_graph=True")
        return (None,) * len(context.needs_input_grad)


class InnerAutograd(TorchFunctionMode):  # type: ignore[misc]
    """Fills in the innermost recording, while the user's code runs."""

    def __init__(self, arguments: Any, params: Any) -> None:
        super().__init__()
        self._recording, self._given = recordings.open[-1], (arguments, params)
        #: What the code has called `backward` on.
        self._roots: list[Any] = []
        self.has_exported = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _NOTED:
            return self._watched(func, args, kwargs or {})
        return func(*args, **kwargs) if kwargs else func(*args)

    @torch._disable_dynamo  # type: ignore[untyped-decorator]
    def _watched(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func in _EXPORTS or (func == _READ_GRAD and not self._roots):
            self.has_exported |= func in _EXPORTS and is_inexact(args[0])
            return func(*args, **kwargs)
        if func == _SET_FLAG:  # PyTorch allows it only for a leaf, and this may be a copy of one.
            return None if args[1] and args[0].requires_grad else func(*args)
        if func is _HOOK:
            self._recording.has_hooks = True
            return func(*args, **kwargs)
        if func == _READ_GRAD:
            self._note(args)
            return self._marked(func(*args), self._roots)
        if func is not _GRAD:
            for tensor in tensors_in(self._given):
                if tensor.grad_fn is not None:
                    tensor.retain_grad()
        # The code's own pass must not free the graph that is being recorded.
        found = func(*args, **kwargs | {"retain_graph": True})
        sources = tensors_in((args[0], kwargs.get("grad_outputs"), kwargs.get("gradient")))
        if func is not _GRAD:
            self._roots += [] if kwargs.get("create_graph") else sources
            return found
        self._note(tensors_in(args[1]))
        if kwargs.get("create_graph"):
            return found
        return tuple(self._marked(gradient, sources) for gradient in found)

    def _note(self, variables: Sequence[Any]) -> None:
        recording, (arguments, params) = self._recording, self._given
        recording.calls_autograd = True
        recording.arguments = set(map(id, tensors_in(arguments)))
        given = recording.arguments | set(map(id, tensors_in(params)))
        recording.detached |= {x.shape for x in variables if x.is_leaf and id(x) not in given}

    def _marked(self, gradient: Any, sources: Sequence[Any]) -> Any:
        if gradient is None or not torch.is_grad_enabled():
            return gradient
        return _Cut.apply(self._recording, gradient, *sources)
