"""Reverse mode, for a function from a list of tensors to another. It can be differentiated again.

Values are by position, and what is absent is zero.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, TypeAlias

import torch
from torch.autograd import forward_ad
from torch.autograd.graph import _engine_run_backward

from jaxcb._base.errors import CallbackError
from jaxcb._torch import process
from jaxcb._torch.process import NO_SCOPE
from jaxcb._torch.recording import Recording, recordings
from jaxcb._torch.sinks import GradientSinks
from jaxcb._torch.tensors import nodes_of

Flat: TypeAlias = Callable[[Sequence[Any]], list[Any]]
Tensors: TypeAlias = dict[int, Any]


class MissingDerivative(CallbackError):
    def __init__(self, name: str, reason: object, lacking: str = "a second derivative") -> None:
        self.reason = reason
        super().__init__(
            f"{name}: PyTorch lacks {lacking} for one of its operations ({reason}). Keep to "
            "jax.grad, or write that step with other operations. A torch.autograd.Function needs "
            "a differentiable `backward`; for forward mode alone, a `jvp` that agrees with it "
            "will do."
        )


def is_about_missing_derivative(error: RuntimeError) -> bool:
    is_lacking = isinstance(error, MissingDerivative | NotImplementedError)
    return is_lacking or "not implemented" in str(error)


class Graph:
    """One recorded run."""

    def __init__(
        self, name: str, function: Flat, tensors: Sequence[Any], moving: Collection[int] = ()
    ) -> None:
        """It records what is `moving`, and what requires a gradient already."""
        self.name, self._recording = name, Recording(name)
        self.inputs = [_recorded(x) if i in moving else x for i, x in enumerate(tensors)]
        recordings.open.append(self._recording)
        try:
            self.outputs = function(self.inputs)
        finally:
            recordings.open.pop().is_open = False
            # Nodes of the graph refer to the recording, and a module may refer to them.
            self._calls, self._recording.calls = self._recording.calls, []

    def __del__(self) -> None:
        if endings := self._recording.endings:
            vars(self).clear()
            for ending in endings:
                ending()

    def has_users_backward(self) -> bool:
        """Whether the backward pass runs code other than PyTorch's own formulas."""
        return self._recording.has_hooks or bool(_custom_nodes(self.outputs))

    def adjoint(
        self,
        cotangents: Tensors,
        wanted: Sequence[int],
        *,
        is_differentiable: bool = False,
        sinks: Tensors | None = None,
    ) -> Tensors:
        """A result that has a sink may be written there as soon as it is known, and be that."""
        recording = self._recording
        recording.check_outputs(self.outputs[index] for index in cotangents)
        live = [i for i in cotangents if getattr(self.outputs[i], "requires_grad", False)]
        wanted = [index for index in wanted if self.inputs[index].requires_grad]
        if not live or not wanted:
            recording.check_exports(self.outputs, [self.inputs[index] for index in wanted])
            return {}
        for call in self._calls:
            call.refuse_edited_weights()
        outputs = [self.outputs[index] for index in live]
        # A checkpoint rewinds the generators, from which another thread may be drawing.
        lock = process.LOCK if self._calls or recording.is_seeded else NO_SCOPE
        scope: Any = NO_SCOPE
        if is_differentiable:
            cotangents = {index: _recorded(value) for index, value in cotangents.items()}
            scope = _watching_custom_functions(self.name, outputs)
        elif sinks:
            scope = GradientSinks(sinks).attached(outputs, self.inputs)
        with lock, scope as written:
            # This is `torch.autograd.grad` less its own checks, which the engine makes again.
            values = _engine_run_backward(
                tuple(outputs),
                tuple([cotangents[index] for index in live]),
                keep_graph=True,
                create_graph=is_differentiable,
                inputs=tuple([self.inputs[index] for index in wanted]),
                allow_unreachable=True,
                accumulate_grad=False,
            )
        found = {i: value for i, value in zip(wanted, values, strict=True) if value is not None}
        for index, sink in (written or {}).items():  # An input may be an output too.
            found[index] = sink.add_(found[index]) if index in found else sink
        if len(found) < len(wanted):
            unreached = [self.inputs[index] for index in wanted if index not in found]
            recording.check_inputs(found, unreached)
            recording.check_exports(self.outputs, unreached)
        return found


@contextlib.contextmanager
def twice_differentiable(tensors: Sequence[Any]) -> Iterator[None]:
    """Turns off compiled code and fused kernels, which have only a first derivative."""
    on_gpu = [x for x in tensors if getattr(x, "is_cuda", False)]
    with process.uncompiled, contextlib.ExitStack() as stack:
        # On a GPU, another kernel would draw other numbers from the same key.
        if not any(x.dtype == torch.uint32 for x in on_gpu):
            stack.enter_context(process.unfused_attention)
            if on_gpu:
                stack.enter_context(process.without_cudnn)
        yield


def _recorded(tensor: Any) -> Any:
    """A new node, so that a derivative in it is a partial one."""
    if tensor.requires_grad:
        return tensor.view_as(tensor)
    # `detach` would drop a tangent of forward mode.
    is_dual = forward_ad.unpack_dual(tensor).tangent is not None
    return (tensor.clone() if is_dual else tensor.detach()).requires_grad_()


def _custom_nodes(outputs: Sequence[Any]) -> list[Any]:
    """Those of `autograd.Function`s, in Python or C++, and of custom operators."""
    in_python = torch.autograd.function.BackwardCFunction
    return [x for x, _ in nodes_of(outputs) if isinstance(x, in_python) or "CppNode" in x.name()]


@contextlib.contextmanager
def _watching_custom_functions(name: str, outputs: Sequence[Any]) -> Iterator[None]:
    """PyTorch takes a `backward` that it cannot see through for a constant, in silence."""
    opaque = []

    def watch(node: Any) -> Any:
        def check(results: Sequence[Any], cotangents: Sequence[Any]) -> None:
            if any(c is not None and c.requires_grad for c in cotangents):
                for result in (result for result in results if result is not None):
                    is_refused = type(result.grad_fn).__name__ == "Error"
                    if is_refused or not (
                        result.requires_grad or _is_deliberate_zero(result, cotangents)
                    ):
                        opaque.append(label)

        label = node.name()
        return node.register_hook(check)

    handles = [watch(node) for node in _custom_nodes(outputs)]
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()
    if opaque:
        raise MissingDerivative(name, f"{opaque[0]} is not differentiable")


def _is_deliberate_zero(result: Any, cotangents: Sequence[Any]) -> bool:
    return not result.any() and any(c is not None and c.any() for c in cotangents)
