"""Gives Python numbers the dtype that a ufunc or a C function expects, without wrapping around."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

from jaxcb._base import dtypes
from jaxcb._base.dtypes import DType
from jaxcb._model.functions import PythonFunction
from jaxcb._model.nodes import Operand, Output, Static
from jaxcb._model.operation import Call, Callee, Port
from jaxcb._primitive import primitive
from jaxcb._tracing.arguments import Leaf


def convert(owner: str, leaf: Leaf, dtype: DType) -> jax.Array:
    value = leaf.value
    if dtype.kind not in "iu" or value.dtype.kind not in "iu" or np.can_cast(value.dtype, dtype):
        return value.astype(dtype)
    label = f"{owner}: {leaf.name}"
    if isinstance(leaf.given, int):
        _narrow(np.asarray(leaf.given), label, np.empty((), dtype))
        return value.astype(dtype)
    # A traced number is known only when the program runs.
    call = Call(
        callee=Callee(owner, _NARROW, "numpy", "expand_dims", None, zero_out=False, locks=()),
        operands=(Port(leaf.name, (), value.dtype),),
        results=(Port(leaf.name, (), dtype),),
        positional=(Operand(0), Static(label)),
        keywords=(),
        out=Output(0),
        x64=True,
    )
    return primitive.bind(call, [value], value.ndim)[0]


def _narrow(integers: Any, label: str, out: Any) -> None:
    if (outlier := dtypes.outlier(integers, out.dtype)) is not None:
        raise OverflowError(
            f"{label} is the Python integer {outlier}, which {out.dtype} cannot hold. Pass it as "
            "an array of a wider dtype that the function accepts."
        )
    out[...] = integers


_NARROW = PythonFunction(_narrow)
