"""Puts a callback together from a program, its result types and its rules."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import torch

from jaxcb._autodiff.jacobian import Jacobian, SecondOrderRule
from jaxcb._base.cache import Cache
from jaxcb._model import nodes
from jaxcb._model.functions import PythonFunction
from jaxcb._model.operation import LOOPED_METHODS
from jaxcb._torch import autograd, rules
from jaxcb._torch.inference import ResultTypes
from jaxcb._torch.program import Forms, Program
from jaxcb._tracing.declaration import Options, declare
from jaxcb.callback import BufferCallback


def assemble(name: str, fn: Any, result_shape_dtypes: Any, options: Options) -> BufferCallback:
    program, forms = Program(name, fn), Forms()

    def whole_batch(*args: Any, **kwargs: Any) -> Any:
        run = rules.Run(program, forms, args, kwargs)
        return run.result(run(run.tensors))

    def forward(*args: Any, **kwargs: Any) -> Any:
        run = rules.Run(program, forms, args, kwargs)
        return run.result(run.record()), run

    is_looped = options.get("vmap_method") in (None, "sequential_unrolled", *LOOPED_METHODS)
    function: Any = program.as_function() if is_looped else whole_batch
    if inspect.isfunction(fn):
        functools.update_wrapper(function, fn, updated=())
    function.__signature__ = forward.__signature__ = program.signature()  # type: ignore[attr-defined]

    inferred = ResultTypes(program, forms)
    types = inferred if result_shape_dtypes is None else result_shape_dtypes
    defaults: Options = {"arrays": "torch", "copy_inputs": not program.is_pointwise}
    declaration = declare(name, PythonFunction(function), types, defaults | options)
    declaration = forms.declaration = declaration.with_callee(
        widens_indices=True, records_gradients=True
    )

    callback = BufferCallback(declaration, function)
    callback.def_fwd(forward)
    callback.def_jvp(rules.jvp, needs=(), symbolic_zeros=True)
    callback.def_vjp(rules.vjp, needs=(), symbolic_zeros=True, adjoint=True)
    extended = callback._rules.newest_first
    callback._rules.add(_AutogradAgain(wrt=None, is_joint=False, extends=extended, program=program))
    return callback


@dataclass(frozen=True, eq=False, kw_only=True)
class _AutogradAgain(SecondOrderRule):
    """A first derivative is a PyTorch function too, and so gets a callback of its own."""

    program: Program
    known: Cache = field(default_factory=Cache)

    def first_derivative(self, jacobian: Jacobian) -> Callable[..., Any]:
        made: Callable[..., Any] = self.known.get(
            jacobian, lambda: self._make(jacobian), is_plain=False
        )
        return made

    def _make(self, jacobian: Jacobian) -> BufferCallback:
        program, call = self.program, jacobian.call
        name, outputs = program.name, jacobian.outputs
        seen = jacobian.at_compute_precision().results

        def flat(tensors: Sequence[Any]) -> list[Any]:
            args = [nodes.realize(node, tensors) for node in call.positional]
            kwargs = {key: nodes.realize(node, tensors) for key, node in call.keywords}
            return jax.tree.leaves(program.on_copies(args, kwargs, tensors))

        def derivative(primals: Sequence[Any], linear: Sequence[Any]) -> list[Any]:
            zeros = {
                index: linear[0].new_zeros(port.shape, dtype=getattr(torch, port.dtype.name))
                for index, port in zip(outputs, seen, strict=True)
            }
            if not jacobian.transposed:
                inputs = jacobian.inputs
                return list(autograd.Tangents.apply(name, flat, inputs, zeros, *primals, *linear))
            with autograd.twice_differentiable(primals):
                graph = autograd.Graph(name, flat, primals, outputs)
            # JAX's transpose is the conjugate of PyTorch's adjoint.
            given = {i: value.conj() for i, value in zip(jacobian.inputs, linear, strict=True)}
            found = graph.adjoint(given, outputs, is_differentiable=True)
            return [found.get(index, zero).conj() for index, zero in zeros.items()]

        types = [jax.ShapeDtypeStruct(port.shape, port.dtype) for port in jacobian.results]
        callback = assemble(name, derivative, types, {"compute_dtype": call.callee.compute_dtype})
        callee = call.callee
        callback._declare(
            callback._declaration.with_callee(locks=callee.locks, nan_on=callee.nan_on)
        )
        return callback
