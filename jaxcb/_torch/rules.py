"""The function and the rules of a `torch_callback`, which run on XLA's buffers."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import jax
import torch

from jaxcb._base.errors import CallbackError
from jaxcb._model.operation import LOOPED_METHODS
from jaxcb._residuals.changes import Unchanging
from jaxcb._runtime.context import context
from jaxcb._torch import autograd
from jaxcb._torch.arguments import Arguments
from jaxcb._torch.autograd import Graph, Tensors
from jaxcb._torch.forward_mode import PushForward
from jaxcb._torch.function import TorchFunction
from jaxcb._torch.tensors import is_inexact

#: In bytes. For a smaller gradient, a hook costs more than it saves.
_LEAST_SINK = 2**17


class Run(Unchanging):
    """One call as a flat function. It is the residual, and holds the graph."""

    def __init__(self, function: TorchFunction, args: Any, kwargs: Any) -> None:
        self._function, self.arguments = function, Arguments(function.forms, args, kwargs)
        method = function.forms.declaration.callee.vmap_method
        self.batch = () if method in LOOPED_METHODS else context().batch_shape
        self.tensors = self.arguments.leaves
        if self.batch and kwargs.get("rng_key") is not None:
            raise CallbackError(
                f"{function.name}: rng_key seeds one element, but vmap_method={method!r} runs a "
                "batch at once. Use 'sequential'."
            )
        if self.batch:
            # Each element needs a cotangent of its own, also in an argument that is not mapped.
            self.tensors[:] = [_spread(x, self.batch) for x in self.tensors]
        self._structure: Any = None
        self._graph: Graph | None = None
        self._push_forward: tuple[list[int], PushForward] | None = None

    def __call__(self, tensors: Sequence[Any]) -> list[Any]:
        function = self._element
        axes = [0 if isinstance(x, torch.Tensor) else None for x in tensors] if self.batch else []
        for _ in self.batch:
            function = torch.vmap(function, (axes,))
        return function(list(tensors))

    def _element(self, tensors: Sequence[Any]) -> list[Any]:
        result = self._function(self.arguments, tensors)
        leaves: list[Any]
        leaves, self._structure = jax.tree_util.default_registry.flatten(result)
        return leaves

    def result(self, outputs: Sequence[Any]) -> Any:
        return self._structure.unflatten(outputs)

    def by_output(self, tree: Any) -> Tensors:
        """The tensors among a rule's cotangents or outputs, which have the declared structure."""
        if isinstance(tree, torch.Tensor):
            return {0: tree}
        places = _with_nones(self.result(range(self._structure.num_leaves)))
        pairs = zip(places, _with_nones(tree), strict=True)
        return {index: leaf for index, leaf in pairs if leaf is not None}

    def alias_params(self) -> None:
        """Replaces `params`, which are over XLA's buffers, by aliases that a graph may hold."""
        self.arguments.are_params_borrowed = not self.batch
        for index in self.arguments.first:
            tensor = self.tensors[index]
            self.tensors[index] = tensor.clone() if self.batch else _alias(tensor)

    def at(self, primals: Sequence[Any]) -> Run:
        """This run, or a new one if the rule finds `params` at other addresses."""
        if not self.arguments.are_params_borrowed:
            return self
        params = jax.tree.leaves(primals[0])
        if all(a.data_ptr() == b.data_ptr() for a, b in zip(params, self.tensors, strict=False)):
            return self
        moved = copy.copy(self)
        moved.tensors = [*map(_alias, params), *self._detached()[len(params) :]]
        moved._graph = moved._push_forward = None
        return moved

    def record(self) -> Sequence[Any]:
        """Runs with a graph for every input, since it is not yet known which the rule will need."""
        for index, tensor in enumerate(self.tensors):
            if is_inexact(tensor) and index not in self.arguments.constant:
                tensor.requires_grad_()
        try:
            graph = Graph(self._function.name, self, self.tensors)
        except CallbackError:
            raise
        except RuntimeError:  # An input may be one that PyTorch refuses to differentiate.
            self.tensors = self._detached()
            return self(self.tensors)
        self._graph = graph
        return graph.outputs

    def pull_back(self, cotangents: Tensors, out: Tensors) -> None:
        name, wanted = self._function.name, list(out)
        graph = self._graph or Graph(name, self, self._detached(), wanted)
        sinks = {index: buffer for index, buffer in out.items() if buffer.nbytes >= _LEAST_SINK}
        try:
            _write(graph.adjoint(self._whole(cotangents), wanted, sinks=sinks), out)
        except RuntimeError as error:
            if isinstance(error, CallbackError) or not autograd.is_about_missing_derivative(error):
                raise
            raise autograd.MissingDerivative(name, error, "a derivative of this order") from error

    def push_forward(self, tangents: Tensors, out: Tensors) -> None:
        moved, known = list(tangents), self._push_forward
        if known is None or known[0] != moved:
            # A copy, so that no cycle keeps the graph alive.
            function = copy.copy(self)
            function._push_forward = None
            linear = PushForward(
                self._function.name, function, self._detached(), moved, self._graph
            )
            known = self._push_forward = moved, linear
        _write(known[1](self._whole(tangents)), out)

    def _whole(self, linear: Tensors) -> Tensors:
        """A tangent or cotangent has size 1 along the axes that it is not mapped over."""
        return (
            {index: _spread(x, self.batch) for index, x in linear.items()} if self.batch else linear
        )

    def _detached(self) -> list[Any]:
        return [x.detach() if isinstance(x, torch.Tensor) else x for x in self.tensors]


def _spread(tensor: Any, batch: tuple[int, ...]) -> Any:
    if not isinstance(tensor, torch.Tensor):
        return tensor
    return tensor.expand(batch + tensor.shape[len(batch) :]).contiguous()


def _alias(tensor: Any) -> Any:
    """A tensor over the same memory, which it does not keep alive."""
    address, size = tensor.data_ptr(), tensor.nbytes
    storage = torch._C._construct_storage_from_data_pointer(address, tensor.device, size)
    return tensor.new_empty(0).set_(storage, 0, tensor.shape, tensor.stride())


def _write(values: Tensors, out: Tensors) -> None:
    for index, buffer in out.items():
        if (value := values.get(index)) is None:
            buffer.zero_()
        elif value is not buffer:
            value = value.to_dense() if value.is_sparse else value
            buffer.copy_(value.detach() if value.requires_grad else value)


def _with_nones(tree: Any) -> list[Any]:
    return jax.tree.leaves(tree, lambda value: value is None)


def jvp(primals: Any, tangents: Any, out: Any, residual: Run) -> None:
    residual.at(primals).push_forward(residual.arguments.by_leaf(tangents), residual.by_output(out))


def vjp(primals: Any, cotangent: Any, out: Any, residual: Run) -> None:
    residual.at(primals).pull_back(residual.by_output(cotangent), residual.arguments.by_leaf(out))
