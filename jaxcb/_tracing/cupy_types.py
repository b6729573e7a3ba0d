"""The types that one of CuPy's own functions takes and gives, found with no device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from jaxcb._base import dtypes
from jaxcb._base.dtypes import DType
from jaxcb._model.cupy_functions import CuPyFunction
from jaxcb._model.gufunc import Shape
from jaxcb._model.operation import Callee

#: An array's dtype, or the type of a Python number, which adapts to the arrays.
Given = DType | type


def ufunc_loop(name: str, ufunc: Any, given: Sequence[Given]) -> list[DType]:
    """The dtypes of the inputs and the outputs: those of the first loop that can take `given`."""
    arrays = [_category(kind) for kind in given if isinstance(kind, np.dtype)]
    adapts = bool(arrays) and max(arrays) >= max(_category(np.dtype(kind)) for kind in given)

    def fits(kind: Given, dtype: DType) -> bool:
        if adapts and not isinstance(kind, np.dtype):
            return dtypes.holds_kind(dtype, np.dtype(kind))
        return bool(np.can_cast(kind, dtype))

    for text in ufunc.types:
        loop = [np.dtype(jnp.bfloat16 if c == "E" else c) for c in text.replace("->", "")]
        if all(map(fits, given, loop)):
            return loop
    raise TypeError(
        f"{name}: the ufunc has no loop for arguments of type {given}. Convert them to one of "
        f"{ufunc.types}."
    )


def _category(dtype: DType) -> int:
    return (dtype.kind != "b") + dtypes.is_inexact(dtype)


def kernel_dtypes(
    callee: Callee, kernel: CuPyFunction, given: Sequence[Given | None]
) -> list[DType | None]:
    """The dtype of each parameter, or None if nothing decides it.

    A kernel converts no array. `given` has None for a static number, which CuPy converts.
    """

    def as_seen(dtype: DType) -> DType:
        return dtypes.at_precision(dtype, callee.compute_dtype)

    def as_traced(dtype: DType) -> DType:
        narrow = dtypes.canonical(dtype, dtypes.is_x64())
        return narrow if as_seen(narrow) == dtype else dtype

    pairs = list(zip(kernel.parameters, given, strict=False))
    by_letter: dict[str, DType] = {}
    for letter in {p.ctype for p, kind in pairs if p.dtype is None and kind is not None}:
        kinds = [kind for p, kind in pairs if p.ctype == letter and kind is not None]
        arrays = [kind for kind in kinds if isinstance(kind, np.dtype)]
        by_letter[letter] = arrays[0] if arrays else np.dtype(jnp.result_type(*kinds))
    wanted = [
        by_letter.get(p.ctype) if p.dtype is None else as_traced(np.dtype(p.dtype))
        for p in kernel.parameters
    ]

    for name, kind, dtype in zip(kernel.names, given, wanted, strict=False):
        if kind is None or dtype is None:
            continue
        if isinstance(kind, np.dtype):
            fits, found = as_seen(kind) == as_seen(dtype), str(kind)
        else:
            is_available = dtypes.allows_wide() or not dtypes.is_wide(dtype)
            fits = is_available and dtypes.holds_kind(dtype, np.dtype(kind))
            found = f"a traced Python {kind.__name__}"
        if not fits:
            remedy = "Convert it with .astype()"
            if dtypes.is_wide(dtype) and not dtypes.allows_wide():
                remedy = "Turn on jax_enable_x64, pass compute_dtype=np.float64, or make it static"
            raise TypeError(
                f"{callee.name}: {name} is {found}, but the kernel needs {dtype} there. {remedy}."
            )
    return wanted


def kernel_shape(
    name: str, kernel: CuPyFunction, shapes: Sequence[Shape], options: dict[str, Any]
) -> Shape:
    """Of each result. One that a kernel indexes itself is taken to be like its inputs."""
    if options.get("size", -1) != -1:
        return (options["size"],)
    looped = kernel.looped(shapes)
    try:
        shape = tuple(jnp.broadcast_shapes(*(looped if any(looped) or kernel.reduces else shapes)))
    except ValueError:
        found = ", ".join(f"{n} {shape}" for n, shape in zip(kernel.names, shapes, strict=False))
        raise ValueError(
            f"{name}: the arguments' shapes do not broadcast ({found}). Make them agree, or "
            "declare the result of a kernel with raw parameters in result_shape_dtypes."
        ) from None
    if not kernel.reduces:
        return shape
    axis = range(len(shape)) if options.get("axis") is None else options["axis"]
    try:
        axes = normalize_axis_tuple(axis, len(shape))
    except (TypeError, ValueError):
        raise ValueError(
            f"{name}: got axis={axis!r} for arguments of shape {shape}. Give one of their axes, a "
            "tuple of them, or None."
        ) from None
    if options.get("keepdims"):
        return tuple(1 if index in axes else size for index, size in enumerate(shape))
    return tuple(size for index, size in enumerate(shape) if index not in axes)
