"""Both modes of differentiation, for a function from a list of tensors to another.

Each can be differentiated again. Values are by position, and what is absent is zero.
"""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, TypeAlias

import torch
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend

from jaxcb._base.errors import CallbackError
from jaxcb._torch import modules
from jaxcb._torch.program import is_inexact

Flat: TypeAlias = Callable[[Sequence[Any]], list[Any]]
Tensors: TypeAlias = dict[int, Any]


class MissingDerivative(CallbackError):
    def __init__(self, name: str, reason: object, lacking: str = "a second derivative") -> None:
        super().__init__(
            f"{name}: PyTorch lacks {lacking} for one of its operations ({reason}). Keep to "
            "jax.grad, or write that step with other operations. A torch.autograd.Function needs "
            "a `jvp` for forward mode, and a differentiable `backward` for second derivatives."
        )


class Graph:
    """One recorded run."""

    def __init__(
        self, name: str, function: Flat, tensors: Sequence[Any], moving: Collection[int] = ()
    ) -> None:
        """It records what is `moving`, and what requires a gradient already."""
        self._name = name
        self.inputs = [_recorded(x) if i in moving else x for i, x in enumerate(tensors)]
        self._swaps: list[modules.Swap] = []
        modules.recorders.lists.append(self._swaps)
        try:
            self.outputs = function(self.inputs)
        finally:
            modules.recorders.lists.pop()

    def adjoint(
        self, cotangents: Tensors, wanted: Sequence[int], *, is_differentiable: bool = False
    ) -> Tensors:
        live = [i for i in cotangents if getattr(self.outputs[i], "requires_grad", False)]
        if not live or not wanted:
            return {}
        outputs = [self.outputs[index] for index in live]
        with contextlib.ExitStack() as stack:
            if self._swaps:
                stack.enter_context(modules.SHARED_STATE)
            for swap in self._swaps:
                stack.enter_context(swap)
            if is_differentiable:
                cotangents = {index: _recorded(value) for index, value in cotangents.items()}
                stack.enter_context(_watching_custom_functions(self._name, outputs))
            found = torch.autograd.grad(
                outputs,
                [self.inputs[index] for index in wanted],
                [cotangents[index] for index in live],
                retain_graph=True,
                create_graph=is_differentiable,
                allow_unused=True,
            )
        return {i: value for i, value in zip(wanted, found, strict=True) if value is not None}


def push_forward(name: str, function: Flat, tensors: Sequence[Any], tangents: Tensors) -> Tensors:
    try:
        with modules.SHARED_STATE, forward_ad.dual_level():
            _load_forward_mode()
            duals = [
                forward_ad.make_dual(x, tangents[i]) if i in tangents else x
                for i, x in enumerate(tensors)
            ]
            outputs = enumerate(function(duals))
            found = {i: forward_ad.unpack_dual(y).tangent for i, y in outputs if is_inexact(y)}
        return {index: value for index, value in found.items() if value is not None}
    except RuntimeError as error:
        if isinstance(error, CallbackError) and not isinstance(error, MissingDerivative):
            raise
        reason = str(error).split("\n")[0]
    try:
        return _by_reverse_mode(name, function, tensors, tangents)
    except RuntimeError as error:
        if not is_about_missing_derivative(error):
            raise
        raise MissingDerivative(name, reason, "forward mode") from error


@functools.cache
def _load_forward_mode() -> None:
    """PyTorch does so through a part of itself that it has deprecated, and warns the user."""
    with warnings.catch_warnings(action="ignore"):
        forward_ad.make_dual(torch.zeros(()), torch.zeros(()))


class Tangents(torch.autograd.Function):  # type: ignore[misc]
    """`push_forward`, differentiated by reverse mode alone.

    PyTorch's reverse mode over its forward mode is wrong for batch normalisation, in silence. The
    derivative of <u, Jv> is that of <J*u, v>, which needs no forward mode.
    """

    @staticmethod
    def forward(
        context: Any, name: str, function: Flat, moved: Sequence[int], zeros: Tensors, *values: Any
    ) -> tuple[Any, ...]:
        """`values` end with the tangents of those at `moved`. `zeros` stand for the results."""
        context.save_for_backward(*values)
        context.details = name, function, moved, list(zeros)
        plain, count = [value.detach() for value in values], len(values) - len(moved)
        with torch.enable_grad():
            tangents = dict(zip(moved, plain[count:], strict=True))
            found = push_forward(name, function, plain[:count], tangents)
        return tuple((zeros | found)[index].detach().clone() for index in zeros)

    @staticmethod
    def backward(context: Any, *cotangents: Any) -> tuple[Any, ...]:
        (name, function, moved, live), values = context.details, context.saved_tensors
        count, is_differentiable = len(values) - len(moved), torch.is_grad_enabled()

        def pairing(values: Sequence[Any]) -> list[Any]:
            graph = Graph(name, function, values[:count], moved)
            given = dict(zip(live, cotangents, strict=True))
            pulled = graph.adjoint(given, moved, is_differentiable=True)
            pairs = zip(moved, values[count:], strict=True)
            return [sum((pulled[i].conj() * v).real.sum() for i, v in pairs if i in pulled)]

        wanted = [
            index for index, is_needed in enumerate(context.needs_input_grad[4:]) if is_needed
        ]
        with torch.enable_grad(), twice_differentiable(values):
            graph = Graph(name, pairing, values, wanted)
            one = {0: torch.ones_like(torch.as_tensor(graph.outputs[0]))}
            found = graph.adjoint(one, wanted, is_differentiable=is_differentiable)
        return (None,) * 4 + tuple(map(found.get, range(len(values))))


def is_about_missing_derivative(error: RuntimeError) -> bool:
    return isinstance(error, MissingDerivative) or "not implemented" in str(error)


def _by_reverse_mode(
    name: str, function: Flat, tensors: Sequence[Any], tangents: Tensors
) -> Tensors:
    """The adjoint of the adjoint. Many operations have a second derivative and no forward mode."""
    with twice_differentiable(tensors):
        graph = Graph(name, function, tensors, tangents)
    live, wanted = [i for i, y in enumerate(graph.outputs) if is_inexact(y)], list(tangents)

    def adjoint(cotangents: Sequence[Any]) -> list[Any]:
        found = graph.adjoint(
            dict(zip(live, cotangents, strict=True)), wanted, is_differentiable=True
        )
        return [found.get(index) for index in wanted]

    # Any values would do, since the adjoint is linear, but zeros could hide a missing derivative.
    ones = [torch.ones_like(graph.outputs[index]) for index in live]
    found = Graph(name, adjoint, ones, range(len(live))).adjoint(
        dict(enumerate(tangents.values())),
        range(len(live)),
        is_differentiable=any(
            getattr(x, "requires_grad", False) for x in (*tensors, *tangents.values())
        ),
    )
    return {live[position]: value for position, value in found.items()}


@contextlib.contextmanager
def twice_differentiable(tensors: Sequence[Any]) -> Iterator[None]:
    """Turns off the fused kernels that have only a first derivative."""
    on_gpu = [x for x in tensors if getattr(x, "is_cuda", False)]
    # On a GPU, another kernel would draw other numbers from the same key.
    if any(x.dtype == torch.uint32 for x in on_gpu):
        yield
        return
    with modules.SHARED_STATE, sdpa_kernel(SDPBackend.MATH):
        was_enabled = torch.backends.cudnn.enabled
        torch.backends.cudnn.enabled = was_enabled and not on_gpu
        try:
            yield
        finally:
            torch.backends.cudnn.enabled = was_enabled


def _recorded(tensor: Any) -> Any:
    """A new node, so that a derivative in it is a partial one."""
    if tensor.requires_grad:
        return tensor.view_as(tensor)
    # `detach` would drop a tangent of forward mode.
    is_dual = forward_ad.unpack_dual(tensor).tangent is not None
    return (tensor.clone() if is_dual else tensor.detach()).requires_grad_()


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

    handles, seen, pending = [], set(), [output.grad_fn for output in outputs]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
            if isinstance(node, torch.autograd.function.BackwardCFunction):
                handles.append(watch(node))
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()
    if opaque:
        raise MissingDerivative(name, f"{opaque[0]} is not differentiable")


def _is_deliberate_zero(result: Any, cotangents: Sequence[Any]) -> bool:
    return not result.any() and any(c is not None and c.any() for c in cotangents)
