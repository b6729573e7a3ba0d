"""The function and the rules of a `torch_callback`, which run on XLA's buffers."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import torch

from jaxcb._base.errors import CallbackError
from jaxcb._model.operation import LOOPED_METHODS
from jaxcb._runtime.context import context
from jaxcb._torch import autograd
from jaxcb._torch.autograd import Graph, Tensors
from jaxcb._torch.program import Arguments, Forms, Program, is_inexact


class Run:
    """One call as a flat function. It is the residual, and holds the graph."""

    def __init__(self, program: Program, forms: Forms, args: Any, kwargs: Any) -> None:
        self._program, self.arguments = program, Arguments(forms, args, kwargs)
        method = forms.declaration.callee.vmap_method
        self._is_vectorised = method not in LOOPED_METHODS
        self.batch, self.tensors = self._current_batch(), self.arguments.leaves
        if self.batch and kwargs.get("rng_key") is not None:
            raise CallbackError(
                f"{program.name}: rng_key seeds one element, but vmap_method={method!r} runs a "
                "batch at once. Use 'sequential'."
            )
        if self.batch:
            # Each element needs a cotangent of its own, also in an argument that is not mapped.
            self.tensors = [_spread(x, self.batch) for x in self.tensors]
        self._structure: Any = None
        self._graph: Graph | None = None

    def __call__(self, tensors: Sequence[Any]) -> list[Any]:
        function = self._element
        for _ in self.batch:
            function = torch.vmap(function)
        return function(tensors)

    def _element(self, tensors: Sequence[Any]) -> list[Any]:
        result = self._program.on_copies(*self.arguments.rebuilt(tensors), tensors)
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

    def record(self) -> Sequence[Any]:
        """It is not yet known which inputs the derivative is in."""
        for index, tensor in enumerate(self.tensors):
            if is_inexact(tensor) and index not in self.arguments.constant:
                tensor.requires_grad_()
        try:
            graph = Graph(self._program.name, self, self.tensors)
        except CallbackError:
            raise
        except RuntimeError:  # An input may be one that PyTorch refuses to differentiate.
            self.tensors = self._detached()
            return self(self.tensors)
        self._graph = graph
        return graph.outputs

    def pull_back(self, cotangents: Tensors, out: Tensors) -> None:
        name, wanted = self._program.name, list(out)
        graph = self._graph or Graph(name, self, self.tensors, wanted)
        try:
            self._apply(lambda given: graph.adjoint(given, wanted), cotangents, out)
        except RuntimeError as error:
            if isinstance(error, CallbackError) or not autograd.is_about_missing_derivative(error):
                raise
            raise autograd.MissingDerivative(name, error, "a derivative of this order") from error

    def push_forward(self, tangents: Tensors, out: Tensors) -> None:
        linear = functools.partial(
            autograd.push_forward, self._program.name, self, self._detached()
        )
        self._apply(linear, tangents, out)

    def _apply(self, linear: Callable[[Tensors], Tensors], given: Tensors, out: Tensors) -> None:
        batch = self._current_batch()
        if not batch:
            _write(linear(given), out)
            return
        # A rule's batch is the function's, after any axes of its own, such as those of jacrev.
        shape = (math.prod(batch) // max(math.prod(self.batch), 1), *self.batch)
        given = {
            index: _spread(value, batch).reshape(shape + value.shape[len(batch) :])
            for index, value in given.items()
        }
        out = {index: value.view(shape + value.shape[len(batch) :]) for index, value in out.items()}
        for row in range(shape[0]):
            found = linear({index: value[row].contiguous() for index, value in given.items()})
            _write(found, {index: value[row] for index, value in out.items()})

    def _detached(self) -> list[Any]:
        return [tensor.detach() for tensor in self.tensors]

    def _current_batch(self) -> tuple[int, ...]:
        return context().batch_shape if self._is_vectorised else ()


def _spread(tensor: Any, batch: tuple[int, ...]) -> Any:
    return tensor.expand(batch + tensor.shape[len(batch) :]).contiguous() if batch else tensor


def _write(values: Tensors, out: Tensors) -> None:
    for index, buffer in out.items():
        if (value := values.get(index)) is not None:
            buffer.copy_(value.detach() if value.requires_grad else value)
        else:
            buffer.zero_()


def _with_nones(tree: Any) -> list[Any]:
    return jax.tree.leaves(tree, lambda value: value is None)


def jvp(primals: Any, tangents: Any, out: Any, residual: Run) -> None:
    residual.push_forward(residual.arguments.by_leaf(tangents), residual.by_output(out))


def vjp(primals: Any, cotangent: Any, out: Any, residual: Run) -> None:
    residual.pull_back(residual.by_output(cotangent), residual.arguments.by_leaf(out))
