"""Host code in an accelerator's program: JAX's host callback moves the data, and the plan runs."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxcb import _compat, _core, primitive
from jaxcb.call import Call, Port
from jaxcb.functions import PythonFunction


def is_needed(call: Call, platform: str) -> bool:
    if platform == "cuda":
        is_python = isinstance(call.kernel.function_for(platform), PythonFunction)
        return is_python and call.kernel.arrays == "numpy"
    return platform != "cpu"


def emit(
    ctx: Any, plan: _core.Plan, call: Call, batch_rank: int, operands: Sequence[Any], token: Any
) -> tuple[Sequence[Any], Any]:
    return _compat.emit_host_callback(
        ctx,
        functools.partial(_run, plan, call.at_compute_precision(), ctx.avals_out, batch_rank),
        operands,
        token,
        has_side_effect=call.kernel.has_side_effect,
        sharding=call.kernel.sharding,
    )


def _run(
    plan: _core.Plan, call: Call, avals: Sequence[Any], batch_rank: int, *operands: Any
) -> tuple[Any, ...]:
    inputs = []
    for port, operand in zip(call.operands, operands, strict=True):
        stored = _in_memory_order(np.asarray(operand), port, batch_rank)
        inputs.append(_in_memory_order(np.asarray(stored, port.dtype, order="C"), port, batch_rank))
    batch = primitive.batch_shape(inputs, batch_rank)
    outputs = [
        _in_memory_order(
            np.empty(batch + (port.shape[::-1] if port.fortran else port.shape), port.dtype),
            port,
            batch_rank,
        )
        for port in call.results
    ]
    if failure := plan([(array.ctypes.data, array.shape) for array in (*inputs, *outputs)]):
        raise RuntimeError(failure)
    return tuple(
        np.asarray(output, aval.dtype, order="C")
        for output, aval in zip(outputs, avals, strict=True)
    )


def _in_memory_order(array: Any, port: Port, batch_rank: int) -> Any:
    """Reverses the core axes of a Fortran-ordered array. It is its own inverse."""
    if not port.fortran:
        return array
    return array.transpose(*range(batch_rank), *reversed(range(batch_rank, array.ndim)))
