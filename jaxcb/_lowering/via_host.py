"""Host code in an accelerator's program: JAX's host callback moves the data, and the plan runs."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from jaxcb import _core
from jaxcb._base import _compat, dtypes
from jaxcb._base.dtypes import DType
from jaxcb._model.functions import PythonFunction
from jaxcb._model.operation import Call, Port
from jaxcb._primitive import primitive
from jaxcb._runtime.context import UNKNOWN_DEVICE


def is_needed(call: Call, platform: str) -> bool:
    if platform == "cuda":
        is_python = isinstance(call.callee.function, PythonFunction)
        return is_python and call.callee.arrays == "numpy"
    return platform != "cpu"


def emit(
    ctx: Any, plan: _core.Plan, call: Call, batch_rank: int, operands: Sequence[Any], token: Any
) -> tuple[Sequence[Any], Any]:
    avals, platform = ctx.avals_out, ctx.module_context.platforms[0]
    parts, token = _compat.emit_host_callback(
        ctx.replace(avals_out=[part for aval in avals for part in _part_types(aval)]),
        functools.partial(_run, plan, call.at_compute_precision(), avals, batch_rank, platform),
        operands,
        token,
        has_side_effect=call.callee.has_side_effect,
        sharding=call.callee.sharding,
    )
    remaining = iter(parts)
    return [_join(aval, remaining) for aval in avals], token


def _run(
    plan: _core.Plan,
    call: Call,
    avals: Sequence[Any],
    batch_rank: int,
    platform: str,
    *operands: Any,
) -> tuple[Any, ...]:
    buffers = host_buffers(call, operands, batch_rank)
    arrays = [(array.ctypes.data, array.shape) for array in buffers]
    if failure := plan(arrays, _device_id(call, platform)):
        raise RuntimeError(failure)
    return tuple(
        part
        for output, aval in zip(buffers[len(operands) :], avals, strict=True)
        for part in _split(np.asarray(output, aval.dtype, order="C"))
    )


def _device_id(call: Call, platform: str) -> int:
    """JAX does not tell a host callback which device has called it."""
    sharding = call.callee.sharding
    devices = sharding.device_set if sharding else jax.local_devices(backend=platform)
    device, *others = devices
    return UNKNOWN_DEVICE if others else int(device.local_hardware_id)


def host_buffers(call: Call, operands: Sequence[Any], batch_rank: int) -> list[Any]:
    """For each port, an array with the type and the layout that the handler expects."""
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
    return [*inputs, *outputs]


def _in_memory_order(array: Any, port: Port, batch_rank: int) -> Any:
    """Reverses the core axes of a Fortran-ordered array. It is its own inverse."""
    if not port.fortran:
        return array
    return array.transpose(*range(batch_rank), *reversed(range(batch_rank, array.ndim)))


# JAX narrows a callback's 64-bit results unless x64 is on in the thread that happens to run it.
# So each 64-bit number travels as two 32-bit words, and a complex one as two such parts.


def _part_types(aval: Any) -> list[Any]:
    if not dtypes.is_wide(aval.dtype):
        return [aval]
    return [jax.core.ShapedArray((*aval.shape, 2), np.uint32)] * (aval.dtype.itemsize // 8)


def _split(array: Any) -> list[Any]:
    if not dtypes.is_wide(array.dtype):
        return [array]
    parts = (array.real, array.imag) if dtypes.is_complex(array.dtype) else (array,)
    return [np.asarray(part[..., None], order="C").view(np.uint32) for part in parts]


def _join(aval: Any, parts: Iterator[Any]) -> Any:
    def number(dtype: DType) -> Any:
        wide = ir.RankedTensorType.get(aval.shape, mlir.dtype_to_ir_type(dtype))
        return stablehlo.bitcast_convert(wide, next(parts))

    if not dtypes.is_wide(aval.dtype):
        return next(parts)
    if dtypes.is_complex(aval.dtype):
        return stablehlo.complex(number(np.dtype(np.float64)), number(np.dtype(np.float64)))
    return number(aval.dtype)
