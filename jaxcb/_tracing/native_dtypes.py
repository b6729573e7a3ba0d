"""Checks a call's arguments against the dtypes that a C function reads."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import jax

from jaxcb._base import dtypes
from jaxcb._base.dtypes import DType
from jaxcb._model.native_function import NativeFunction, wrong_dtype
from jaxcb._model.operation import Callee
from jaxcb._tracing.arguments import Argument, Leaf


def check_dtypes(
    function: NativeFunction, callee: Callee, arguments: Sequence[Argument], leaves: Sequence[Leaf]
) -> dict[int, Any]:
    """Returns the dtype to give each operand that is a Python scalar."""
    if function.dtypes is None:
        return {}
    traced = [argument for argument in arguments if argument.is_traced]
    scalars = {}
    for argument, expected in zip(traced, _dtypes_for(function, callee, traced), strict=True):
        for index in argument.operands:
            aval = jax.typeof(leaves[index].value)
            dtype = aval.dtype
            if aval.weak_type and dtypes.holds_kind(expected, dtype):
                dtype = scalars[index] = dtypes.canonical(expected, dtypes.allows_wide())
            if dtypes.at_precision(dtype, callee.compute_dtype) != expected:
                raise wrong_dtype(callee.name, leaves[index].name, dtype, expected)
    return scalars


def _dtypes_for(
    function: NativeFunction, callee: Callee, traced: Sequence[Argument]
) -> Sequence[DType]:
    assert function.dtypes is not None
    if isinstance(function.dtypes, Mapping):
        by_label = function.dtypes
        found = ([by_label[key] for key in a.labels if key in by_label] for a in traced)
        expected = [matches[0] for matches in found if matches]
    else:
        expected = (
            [*function.dtypes]
            if isinstance(function.dtypes, tuple)
            else [function.dtypes] * len(traced)
        )
    if len(expected) != len(traced):
        raise TypeError(
            f"{callee.name}: dtypes covers {len(expected)} arguments, but the call has "
            f"{len(traced)} traced ones ({', '.join(a.name for a in traced)}). Give one each."
        )
    return expected
