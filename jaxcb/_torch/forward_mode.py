"""Forward mode, as the derivative of the backward pass.

That pass is what a model's author has tested. PyTorch's own forward mode drops the tangents of
custom operators, and goes through `no_grad` sections, in silence. So it comes last, and is checked.
"""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import torch
from torch.autograd import forward_ad

from jaxcb._base.errors import CallbackError
from jaxcb._torch import process
from jaxcb._torch.autograd import (
    Flat,
    Graph,
    MissingDerivative,
    Tensors,
    is_about_missing_derivative,
    twice_differentiable,
)
from jaxcb._torch.tensors import is_inexact

Linear: TypeAlias = Callable[[Tensors], Tensors]

#: An iterative solver's two modes agree only to its tolerance.
_LEAST_TOLERANCE = 1e-3


class PushForward:
    """The derivative at one point, in the inputs `moved`. Further directions share its work."""

    def __init__(
        self,
        name: str,
        function: Flat,
        tensors: Sequence[Any],
        moved: Sequence[int],
        graph: Graph | None = None,
    ) -> None:
        """`graph` is a run at that point, if there has been one."""
        self._name, self._function, self._tensors, self._moved = name, function, tensors, moved
        self._graph = graph
        self._method: Linear | None = None

    def __call__(self, tangents: Tensors) -> Tensors:
        for make in self._candidates():
            try:
                method = make()
                found = method(tangents)
            except Exception as error:  # One of the function's own is raised again below.
                if isinstance(error, CallbackError) and not isinstance(error, MissingDerivative):
                    raise
            else:
                self._method = method
                return found
        pairing = self._pairing()
        self._method = functools.partial(
            _by_dual_numbers, self._name, self._function, self._tensors, pairing
        )
        return self._method(tangents)

    def _candidates(self) -> Iterator[Callable[[], Linear]]:
        method, graph = self._method, self._graph
        if method is not None:
            yield lambda: method
        if graph is not None:
            yield lambda: _ByReverseMode(graph, self._moved)
        yield lambda: _ByReverseMode(self._record(), self._moved)

    def _record(self) -> Graph:
        with twice_differentiable(self._tensors):
            return Graph(self._name, self._function, self._tensors, self._moved)

    def _pairing(self) -> _Pairing | None:
        """None if the code has no backward pass to agree with."""
        graph = self._record()
        cotangents = _random_cotangents(graph)
        try:
            return _Pairing(self._name, cotangents, graph.adjoint(cotangents, self._moved))
        except RuntimeError as error:
            if not is_about_missing_derivative(error):
                raise
            return None


def _random_cotangents(graph: Graph) -> Tensors:
    generator = torch.Generator().manual_seed(0)

    def like(output: Any) -> Any:
        dtype = torch.complex64 if output.is_complex() else torch.float32
        return torch.randn(output.shape, generator=generator, dtype=dtype, device="cpu").to(output)

    return {index: like(y.detach()) for index, y in enumerate(graph.outputs) if is_inexact(y)}


class _Pairing:
    """Cotangents u with their J*u. A right Jv has <u, Jv> = <J*u, v>."""

    def __init__(self, name: str, cotangents: Tensors, pulled: Tensors) -> None:
        self._name, self._cotangents = name, cotangents
        self._pulled = {index: value.detach().to_dense() for index, value in pulled.items()}

    def check(self, tangents: Tensors, found: Tensors) -> None:
        pairs = [(u, found[i]) for i, u in self._cotangents.items() if i in found]
        pairs += [(-w, tangents[i]) for i, w in self._pulled.items()]
        terms = [(_widened(a).conj() * _widened(b)).real for a, b in pairs]
        epsilon = max((torch.finfo(a.dtype).eps for a, _ in pairs), default=0)
        # The second part is for a direction in which the derivative is only rounding.
        tolerance = max(epsilon ** (1 / 3), _LEAST_TOLERANCE) * _norm(terms)
        tolerance += 10 * epsilon * _largest(self._pulled) * _norm(tangents.values())
        if abs(sum(float(term.sum()) for term in terms)) > tolerance:
            raise MissingDerivative(self._name, "its tangents disagree with the backward pass")


def _widened(tensor: Any) -> Any:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _norm(tensors: Any) -> float:
    return math.hypot(*(float(torch.linalg.vector_norm(_widened(x))) for x in tensors))


def _largest(tensors: Tensors) -> float:
    return max((float(x.abs().max()) for x in tensors.values() if x.numel()), default=0.0)


class _ByReverseMode:
    """The adjoint of the adjoint."""

    def __init__(self, graph: Graph, moved: Sequence[int]) -> None:
        # The adjoint is linear, so any values would do, but zeros could hide a missing derivative.
        cotangents = _random_cotangents(graph)
        self._live, self._moved = list(cotangents), moved

        def adjoint(values: Sequence[Any]) -> list[Any]:
            given = dict(zip(self._live, values, strict=True))
            found = graph.adjoint(given, moved, is_differentiable=True)
            return [found.get(index) for index in moved]

        self._adjoint = Graph(graph.name, adjoint, [*cotangents.values()], range(len(cotangents)))
        self._pairing = None
        if graph.has_users_backward():  # A part of it may be hidden from autograd, or not linear.
            pairs = zip(moved, self._adjoint.outputs, strict=True)
            self._pairing = _Pairing(
                graph.name, cotangents, {i: w for i, w in pairs if w is not None}
            )

    def __call__(self, tangents: Tensors) -> Tensors:
        given = {position: tangents[index] for position, index in enumerate(self._moved)}
        values = self._adjoint.adjoint(given, range(len(self._live)))
        found = {self._live[position]: value for position, value in values.items()}
        if self._pairing is not None:
            self._pairing.check(tangents, found)
        return found


def _by_dual_numbers(
    name: str, function: Flat, tensors: Sequence[Any], pairing: _Pairing | None, tangents: Tensors
) -> Tensors:
    try:
        with process.LOCK, twice_differentiable(tensors), forward_ad.dual_level():
            _load_forward_mode()
            duals = [
                forward_ad.make_dual(x, tangents[i]) if i in tangents else x
                for i, x in enumerate(tensors)
            ]
            outputs = enumerate(function(duals))
            found = {i: forward_ad.unpack_dual(y).tangent for i, y in outputs if is_inexact(y)}
        found = {index: value.detach() for index, value in found.items() if value is not None}
        if pairing is not None:
            pairing.check(tangents, found)
    except Exception as error:  # The function has run without tangents.
        if isinstance(error, CallbackError) and not isinstance(error, MissingDerivative):
            raise
        reason = getattr(error, "reason", str(error).split("\n")[0])
        raise MissingDerivative(name, reason, "forward mode") from error
    return found


@functools.cache
def _load_forward_mode() -> None:
    """PyTorch does so through a part of itself that it has deprecated, and warns the user."""
    with warnings.catch_warnings(action="ignore"):
        forward_ad.make_dual(torch.zeros(()), torch.zeros(()))


class Tangents(torch.autograd.Function):  # type: ignore[misc]
    """`PushForward`, differentiated by reverse mode alone.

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
            found = PushForward(name, function, plain[:count], moved)(tangents)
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
