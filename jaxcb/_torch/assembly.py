"""Puts a callback together from a PyTorch function, its result types and its rules."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import torch
from torch.nn.parameter import is_lazy

from jaxcb._autodiff.jacobian import Jacobian, SecondOrderRule
from jaxcb._base.cache import Cache
from jaxcb._model import nodes
from jaxcb._model.functions import PythonFunction
from jaxcb._model.operation import AUTOGRAD, LOOPED_METHODS
from jaxcb._torch import autograd, results, rules
from jaxcb._torch.arguments import Arguments
from jaxcb._torch.forward_mode import Tangents
from jaxcb._torch.function import TorchFunction
from jaxcb._torch.inference import ResultTypes, with_buffer_types
from jaxcb._torch.to_jax import Adapter
from jaxcb._tracing.declaration import Options, declare
from jaxcb.callback import BufferCallback


def assemble(
    name: str,
    fn: Any,
    result_shape_dtypes: Any,
    options: Options,
    *,
    is_users: bool = True,
    returns_buffers: bool = False,
) -> BufferCallback:
    function = TorchFunction(name, fn, is_users=is_users, returns_buffers=returns_buffers)
    _check_module(function, options)
    types, function.keeps_classes = results.as_declared(result_shape_dtypes)
    if returns_buffers and types is not None:
        types = with_buffer_types(types, fn)
    names = list(function.signature.parameters)

    def whole_batch(*args: Any, **kwargs: Any) -> Any:
        run = rules.Run(function, args, kwargs)
        return run.result(run(run.tensors))

    def forward(*args: Any, **kwargs: Any) -> Any:
        run = rules.Run(function, args, kwargs)
        if uncopied:
            run.alias_params()
        return run.result(run.record()), run

    is_looped = options.get("vmap_method") in (None, "sequential_unrolled", *LOOPED_METHODS)
    plain: Any = function.for_values() if is_looped else whole_batch
    if inspect.isfunction(fn):
        functools.update_wrapper(plain, fn, updated=())
    plain.__signature__ = forward.__signature__ = function.signature  # type: ignore[attr-defined]

    defaults: Options = {"arrays": "torch", "copy_inputs": not function.is_pointwise}
    declaration = declare(
        name,
        PythonFunction(plain),
        ResultTypes(function) if types is None else types,
        defaults | options,
    )
    declaration = function.forms.declaration = dataclasses.replace(
        declaration.with_callee(arrays=AUTOGRAD),
        adapt=Adapter(function.signature, function.module),
    )
    is_copied = declaration.callee.copies_inputs or names[0] in declaration.copied
    uncopied = () if function.module is None or is_copied else (names[0],)

    callback = BufferCallback(declaration, plain)
    callback.def_fwd(forward, copy_inputs=tuple(names[1:]) if uncopied else True)
    callback.def_jvp(rules.jvp, needs=uncopied, symbolic_zeros=True)
    callback.def_vjp(rules.vjp, needs=uncopied, symbolic_zeros=True, adjoint=True)
    extended = callback._rules.newest_first
    callback._rules.add(
        _AutogradAgain(wrt=None, is_joint=False, extends=extended, function=function)
    )
    return callback


def _check_module(function: TorchFunction, options: Options) -> None:
    name, module = function.name, function.module
    if function.returns_buffers and (module is None or options.get("signature")):
        found = "it is a function" if module is None else "it has a signature"
        raise TypeError(
            f"{name}: got return_buffers=True, but {found}. Wrap the torch.nn.Module itself, and "
            "batch it with jax.vmap."
        )
    if module is not None and any(map(is_lazy, (*module.parameters(), *module.buffers()))):
        raise ValueError(f"{name}: the module has lazy parameters. Call it once first.")


@dataclass(frozen=True, eq=False, kw_only=True)
class _AutogradAgain(SecondOrderRule):
    """A first derivative is a PyTorch function too, and so gets a callback of its own."""

    function: TorchFunction
    known: Cache = field(default_factory=Cache)

    def first_derivative(self, jacobian: Jacobian) -> Callable[..., Any]:
        made: Callable[..., Any] = self.known.get(
            jacobian, lambda: self._make(jacobian), is_plain=False
        )
        return made

    def _make(self, jacobian: Jacobian) -> BufferCallback:
        function, call = self.function, jacobian.call
        name, outputs = function.name, jacobian.outputs
        seen = jacobian.at_compute_precision().results

        def flat(tensors: Sequence[Any]) -> list[Any]:
            args = [nodes.realize(node, tensors) for node in call.positional]
            kwargs = {key: nodes.realize(node, tensors) for key, node in call.keywords}
            arguments = Arguments(function.forms, args, kwargs)
            return jax.tree.leaves(function(arguments, arguments.leaves))

        def derivative(primals: Sequence[Any], linear: Sequence[Any]) -> list[Any]:
            zeros = {
                index: linear[0].new_zeros(port.shape, dtype=getattr(torch, port.dtype.name))
                for index, port in zip(outputs, seen, strict=True)
            }
            if not jacobian.transposed:
                inputs = jacobian.inputs
                return list(Tangents.apply(name, flat, inputs, zeros, *primals, *linear))
            with autograd.twice_differentiable(primals):
                graph = autograd.Graph(name, flat, primals, outputs)
            # JAX's transpose is the conjugate of PyTorch's adjoint.
            given = {i: value.conj() for i, value in zip(jacobian.inputs, linear, strict=True)}
            found = graph.adjoint(given, outputs, is_differentiable=True)
            return [found.get(index, zero).to_dense().conj() for index, zero in zeros.items()]

        types = [jax.ShapeDtypeStruct(port.shape, port.dtype) for port in jacobian.results]
        options: Options = {"compute_dtype": call.callee.compute_dtype}
        callback = assemble(name, derivative, types, options, is_users=False)
        callee = call.callee
        callback._declare(
            callback._declaration.with_callee(locks=callee.locks, nan_on=callee.nan_on)
        )
        return callback
