"""Works out the structure, shapes and dtypes of a call's declared result."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcb._base import dtypes
from jaxcb._base.dtypes import DType
from jaxcb._model import gufunc, nodes
from jaxcb._model.cupy_functions import CuPyFunction
from jaxcb._model.nodes import Node, Output
from jaxcb._model.operation import Port
from jaxcb._model.parameters import Parameters, arrange, signature_of
from jaxcb._tracing import cupy_types
from jaxcb._tracing.arguments import Argument, Leaf, check_dtype, float0_array, select
from jaxcb._tracing.declaration import Declaration, FixedResult, has_type

_PYTHON_TYPES = {"i": int, "u": int, "f": float, "c": complex}
_COMPARISONS = (np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal)


@dataclass(frozen=True)
class Inputs:
    """What a result may depend on."""

    arguments: Sequence[Argument]
    leaves: Sequence[Leaf]
    operands: Sequence[Port]
    split: gufunc.Split | None

    @property
    def traced(self) -> list[int]:
        return [i for argument in self.arguments if argument.is_traced for i in argument.operands]

    @functools.cached_property
    def _structs(self) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(port.shape, port.dtype) for port in self.operands]

    def types(self, node: Node) -> Any:
        return nodes.realize(node, self._structs)


def declare_result(declaration: Declaration, inputs: Inputs) -> tuple[Node | None, list[Port]]:
    """Returns the template of `out`, or None for a purely in-place call, and its leaves."""
    if declaration.result_shape_dtypes is not None:
        types = _declared(declaration, inputs)
    elif declaration.inplace and not _signature_adds_result(declaration, inputs):
        return None, []
    elif inputs.split is not None:
        types = _from_signature(declaration, inputs, inputs.split)
    elif declaration.cupy:
        types = _from_kernel(declaration, declaration.cupy, inputs)
    else:
        shape = _broadcast_shape(declaration.name, inputs)
        types = jax.ShapeDtypeStruct(shape, _promoted_dtype(declaration.name, inputs))

    found, treedef = jax.tree.flatten_with_path(types, is_leaf=has_type)
    ports: list[Port] = []
    children: list[Node] = []
    for path, leaf in found:
        if dtypes.is_float0(leaf):
            children.append(float0_array(tuple(leaf.shape)))
        else:
            children.append(Output(len(ports)))
            ports.append(_port(declaration, "out" + jax.tree_util.keystr(path), leaf))
    if declaration.result_shape_dtypes is None and not (declaration.cupy or declaration.ufunc):
        ports = [dataclasses.replace(port, refuses_fractions=not port.is_inexact) for port in ports]
    return nodes.tree(treedef, children), ports


def ufunc_dtypes(
    declaration: Declaration, arguments: Sequence[Argument], leaves: Sequence[Leaf]
) -> list[Any] | None:
    """The dtypes that a ufunc or a CuPy kernel picks: its arguments', then its results'."""
    cupy = declaration.cupy
    if not cupy and not isinstance(declaration.ufunc, np.ufunc):
        return None
    if cupy and cupy.parameters:
        return _kernel_dtypes(declaration, cupy, arguments, leaves)

    given = [_operand_type(argument, leaves) for argument in arguments]
    is_wide = dtypes.is_x64() or any(dtypes.is_wide(leaf.value.dtype) for leaf in leaves)
    if cupy:
        loop = cupy_types.ufunc_loop(declaration.name, cupy.target, given[: cupy.target.nin])
        return [dtypes.canonical(dtype, is_wide) for dtype in loop]
    is_integer = [
        kind is int or (isinstance(kind, np.dtype) and kind.kind in "iu") for kind in given
    ]
    if declaration.ufunc in _COMPARISONS and all(is_integer):
        # NumPy compares integers of any two types exactly, so none needs converting.
        return [*(dtypes.canonical(np.dtype(kind), is_wide) for kind in given), np.dtype(bool)]
    try:
        resolved = declaration.ufunc.resolve_dtypes((*given, *[None] * declaration.ufunc.nout))
    except TypeError as error:
        raise TypeError(
            f"{declaration.name}: the ufunc has no loop for arguments of type {given}. Convert "
            f"them to one of {declaration.ufunc.types}."
        ) from error
    return [dtypes.canonical(dtype, is_wide) for dtype in resolved]


def _operand_type(argument: Argument, leaves: Sequence[Leaf]) -> Any:
    if argument.constant is not None:
        value = argument.constant.value
        return type(value) if type(value) in (int, float, complex) else np.asarray(value).dtype
    aval = jax.typeof(leaves[argument.operands[0]].value)
    return _PYTHON_TYPES.get(aval.dtype.kind, aval.dtype) if aval.weak_type else aval.dtype


def _kernel_dtypes(
    declaration: Declaration,
    kernel: CuPyFunction,
    arguments: Sequence[Argument],
    leaves: Sequence[Leaf],
) -> list[DType | None]:
    def given(argument: Argument) -> Any:
        if argument.constant is not None:
            value = argument.constant.value
            return None if jnp.isscalar(value) else getattr(value, "dtype", None)
        if not isinstance(argument.node, nodes.Operand):
            raise TypeError(
                f"{declaration.name}: {argument.name} is not one array, as a kernel needs. Pass "
                "an array, or launch the kernel from a function."
            )
        return _operand_type(argument, leaves)

    kinds = [given(argument) for argument in arguments if argument.name not in kernel.options]
    return cupy_types.kernel_dtypes(declaration.callee, kernel, kinds)


def _own_dtypes(declaration: Declaration, inputs: Inputs, count: int) -> list[DType]:
    """Of the results, where none is declared."""
    loop = ufunc_dtypes(declaration, inputs.arguments, inputs.leaves)
    if not loop:
        return [_promoted_dtype(declaration.name, inputs) for _ in range(count)]
    if any(dtype is None for dtype in loop[-count:]):
        raise ValueError(
            f"{declaration.name}: no traced argument has the type letter of the kernel's result, "
            "so its dtype is unknown. Declare it with result_shape_dtypes."
        )
    return loop[len(loop) - count :]


def _from_kernel(declaration: Declaration, kernel: CuPyFunction, inputs: Inputs) -> Any:
    found = _own_dtypes(declaration, inputs, kernel.target.nout)
    values = {a.name: inputs.types(a.constant or a.node) for a in inputs.arguments}
    options = {name: values.pop(name) for name in kernel.options}
    shapes = [tuple(getattr(value, "shape", ())) for value in values.values()]
    shape = cupy_types.kernel_shape(declaration.name, kernel, shapes, options)
    results = [jax.ShapeDtypeStruct(shape, dtype) for dtype in found]
    return results[0] if len(results) == 1 else tuple(results)


def _port(declaration: Declaration, name: str, leaf: Any) -> Port:
    owner = declaration.name
    try:
        shape: tuple[Any, ...] = tuple(
            n if jax.export.is_symbolic_dim(n) else operator.index(n) for n in leaf.shape
        )
        dtype = dtypes.declared(leaf.dtype)
    except (AttributeError, TypeError):
        shape, dtype = (-1,), None
    if any(isinstance(size, int) and size < 0 for size in shape):
        raise TypeError(
            f"{owner}: result_shape_dtypes gives {leaf!r} for {name}. Give "
            "jax.ShapeDtypeStruct(shape, dtype), with a shape of non-negative integers."
        )
    check_dtype(owner, name, dtype)
    if dtypes.is_wide(dtype) and not dtypes.allows_wide():
        raise ValueError(
            f"{owner}: {name} is declared as {dtype}, but jax_enable_x64 is off. Turn it on, or "
            "declare a 32-bit result and, for floating types, pass compute_dtype=np.float64."
        )
    return Port(name, shape, np.dtype(dtype), declaration.is_fortran(["out"]))


def _declared(declaration: Declaration, inputs: Inputs) -> Any:
    declared = declaration.result_shape_dtypes
    if isinstance(declared, FixedResult):
        return declared.types
    if callable(declared):
        types = _call_shape_function(declaration, inputs)
    else:

        def imitate(leaf: Any) -> Any:
            if has_type(leaf):
                return leaf
            owner, parameters = declaration.name, declaration.parameters
            return inputs.types(
                select(owner, "result_shape_dtypes", leaf, inputs.arguments, parameters)
            )

        types = jax.tree.map(imitate, declared)
    if declaration.ufunc is None or inputs.split is None:
        return types
    return _as_ufunc_cores(declaration, inputs.split, types)


def _as_ufunc_cores(declaration: Declaration, split: gufunc.Split, types: Any) -> Any:
    """A ufunc's signature is not the user's, so a whole shape is as natural to give as a core."""
    assert declaration.signature is not None
    cores = declaration.signature.outputs
    leaves = jax.tree.leaves(types, is_leaf=has_type)
    if len(leaves) != len(cores):
        raise ValueError(
            f"{declaration.name}: result_shape_dtypes has {len(leaves)} leaves, but the ufunc "
            f"has {len(cores)} results. Declare each one."
        )
    results = []
    for leaf, core in zip(leaves, cores, strict=True):
        shape = gufunc.core_shape(core, split.sizes)
        if shape is None:
            shape = tuple(leaf.shape[-len(core) :])
        present = tuple(n for n, dim in zip(shape, core, strict=True) if dim not in split.absent)
        if tuple(leaf.shape) not in (shape, split.batch_shape + present):
            raise ValueError(
                f"{declaration.name}: result_shape_dtypes has shape {leaf.shape}, but the ufunc "
                f"gives {split.batch_shape + present}. Declare that, or leave it out."
            )
        results.append(jax.ShapeDtypeStruct(shape, leaf.dtype))
    return results[0] if len(results) == 1 else tuple(results)


def _call_shape_function(declaration: Declaration, inputs: Inputs) -> Any:
    function = declaration.result_shape_dtypes
    wanted = Parameters(signature_of(function))
    values = {a.name: inputs.types(a.constant or a.node) for a in inputs.arguments}
    if not (wanted.rest or wanted.rest_keywords) and wanted.named.keys() <= values.keys():
        positional, keywords = [], {name: values[name] for name in wanted.named}
    else:
        positional = [values[a.name] for a in inputs.arguments if a.passing == "position"]
        keywords = {
            a.name: values[a.name]
            for a in inputs.arguments
            if a.passing == "keyword" or (a.passing == "default" and a.name in wanted.named)
        }
    try:
        positional, keywords = arrange(wanted.signature, positional, keywords)
    except TypeError as error:
        raise TypeError(
            f"{declaration.name}: result_shape_dtypes{inspect.signature(function)} does not fit "
            f"the call ({error}). Give it the parameters {declaration.parameters.public}."
        ) from None
    return nodes.with_named_tuples(function(*positional, **keywords))


def _signature_adds_result(declaration: Declaration, inputs: Inputs) -> bool:
    """Whether the outputs of an in-place function's signature are more than its updated values."""
    if declaration.signature is None or inputs.split is None or not declaration.signature.outputs:
        return False
    updated = [
        inputs.operands[leaf.index].shape
        for label in declaration.inplace
        for leaf in nodes.leaves(
            select(declaration.name, "inplace", label, inputs.arguments, declaration.parameters)
        )
    ]
    sizes = inputs.split.sizes
    outputs = [gufunc.core_shape(core, sizes) for core in declaration.signature.outputs]
    return declaration.parameters.requires_out or outputs != updated


def _from_signature(declaration: Declaration, inputs: Inputs, split: gufunc.Split) -> Any:
    assert declaration.signature is not None
    cores = declaration.signature.outputs
    results = []
    for core, dtype in zip(cores, _own_dtypes(declaration, inputs, len(cores)), strict=True):
        shape = gufunc.core_shape(core, split.sizes)
        if shape is None:
            raise ValueError(
                f"{declaration.name}: no argument gives the size of ({','.join(core)}) in "
                f"signature '{declaration.signature.text}'. Declare it with result_shape_dtypes."
            )
        results.append(jax.ShapeDtypeStruct(shape, dtype))
    return results[0] if len(results) == 1 else tuple(results)


def _broadcast_shape(owner: str, inputs: Inputs) -> tuple[int, ...]:
    ports = [inputs.operands[index] for index in inputs.traced]
    try:
        return tuple(jnp.broadcast_shapes(*(port.shape for port in ports)))
    except ValueError:
        found = ", ".join(f"{port.name} {port.shape}" for port in ports)
        raise ValueError(
            f"{owner}: the arguments' shapes do not broadcast ({found}), so the result's shape "
            "is unknown. Declare it with result_shape_dtypes or signature."
        ) from None


def _promoted_dtype(owner: str, inputs: Inputs) -> DType:
    leaves = [inputs.leaves[index] for index in inputs.traced]
    try:
        return np.dtype(jnp.result_type(*(leaf.value for leaf in leaves)))
    except ValueError:
        found = ", ".join(f"{leaf.name} {leaf.value.dtype}" for leaf in leaves) or "there is none"
        raise ValueError(
            f"{owner}: the traced arguments ({found}) do not determine the result's dtype. "
            "Declare it with result_shape_dtypes."
        ) from None
