"""Lowers the primitive to one custom call."""

from __future__ import annotations

import contextlib
import importlib.util
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.mlir import ir, lower_with_sharding_in_types
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from jaxcb import _core
from jaxcb._base import _compat, dtypes
from jaxcb._base.dtypes import DType
from jaxcb._lowering import cupy_calls, drivers, partitioning, run_once, via_host
from jaxcb._lowering.plan import plan_for
from jaxcb._model.operation import Call, Driver, Operation, Port
from jaxcb._primitive import primitive

TARGETS = {"cpu": "jaxcb_cpu", "cuda": "jaxcb_cuda"}


def register(name: str, handler: Any, platform: str) -> None:
    try:
        jax.ffi.register_ffi_target(name, handler, platform=platform)
    except jax.errors.JaxRuntimeError as error:
        raise ImportError(
            f"jaxcb: this jaxlib refuses its handler ({error}). Build jaxcb against the jaxlib "
            "that is installed: `pip install scikit-build-core nanobind`, and then in its clone "
            "`pip install --no-build-isolation --force-reinstall --no-deps .`"
        ) from error


register(TARGETS["cpu"], _core.cpu_handler, "cpu")
# Under the name "cuda", the registration would stay queued for ever.
register(TARGETS["cuda"], _core.cuda_handler, "CUDA")


def platform_of(ctx: Any, call: Operation) -> str:
    platforms = ctx.platforms or ctx.module_context.platforms
    if len(platforms) > 1:
        raise NotImplementedError(
            f"{call}: a callback cannot be lowered for several platforms ({', '.join(platforms)}) "
            "or exported. Compile the program in the process that runs it."
        )
    if platforms[0] != "cpu" and _compat.is_offloaded_to_host():
        raise NotImplementedError(
            f'{call}: a callback cannot be inside compute_on("device_host"). Move it out; with '
            'arrays="numpy" it runs on the host.'
        )
    return str(platforms[0])


def _lower(ctx: Any, *operands: Any, operation: Operation, batch_rank: int) -> Sequence[Any]:
    if not isinstance(operation, Call | Driver):
        return _lower_as(ctx, operation.expand, operands, batch_rank, operation.needs_x64())

    platform = platform_of(ctx, operation)
    if isinstance(operation, Driver):
        operation = drivers.call_of(operation, ctx.avals_in, batch_rank, platform)
    elif replacement := cupy_calls.replacement(operation, platform):
        return _lower_as(ctx, replacement, operands, batch_rank, needs_x64=False)
    on_host = via_host.is_needed(operation, platform)
    if not on_host and run_once.is_needed(ctx, operation):
        results = run_once.lower(ctx, operation, batch_rank, operands)
    else:
        with _location(ctx, operation):
            results = _lower_call(ctx, operation, batch_rank, operands, platform, on_host)
    return [
        lower_with_sharding_in_types(ctx, result, aval)
        for result, aval in zip(results, ctx.avals_out, strict=True)
    ]


def _location(ctx: Any, call: Call) -> Any:
    """XLA names an instruction after its location, and profiles show that name."""
    if not str(ctx.name_stack):  # For JAX's cache, which adds each call site's own location.
        return ir.Location.name(str(call))
    return ir.Location.name(f"{ctx.name_stack}/{call}", ir.Location.current)


def _lower_as(
    ctx: Any,
    function: cupy_calls.Expansion,
    operands: Sequence[Any],
    batch_rank: int,
    needs_x64: bool,
) -> Sequence[Any]:
    # The program may have been traced in an x64 block that has ended since.
    needs_x64 |= any(dtypes.is_wide(aval.dtype) for aval in (*ctx.avals_in, *ctx.avals_out))
    with jax.enable_x64(True) if needs_x64 else contextlib.nullcontext():
        return list(mlir.lower_fun(lambda *values: function(values, batch_rank))(ctx, *operands))


def _lower_call(
    ctx: Any, call: Call, batch_rank: int, operands: Sequence[Any], platform: str, on_host: bool
) -> Sequence[Any]:
    shapes = tuple(aval.shape[:batch_rank] for aval in ctx.avals_in)
    plan = plan_for(call, batch_rank, shapes, platform, on_host, _num_devices(ctx))
    token = ctx.tokens_in.get(_compat.effect(ordered=True)) if call.callee.ordered else None
    operands = _fenced(operands, platform)
    if on_host:
        results, token = via_host.emit(ctx, plan, call, batch_rank, operands, token)
    else:
        # Unlike add_keepalive, this outlasts queued work, and makes jax.export refuse the program.
        ctx.module_context.add_host_callback(plan)
        results, token = _emit(ctx, TARGETS[platform], plan, call, batch_rank, operands, token)
    if call.callee.ordered:
        tokens = mlir.TokenSet({_compat.effect(ordered=True): token})
        ctx.set_tokens_out(ctx.tokens_in.update_tokens(tokens))
    return _fenced(results, platform)


def _fenced(values: Sequence[Any], platform: str) -> Sequence[Any]:
    """Keeps XLA's GPU compiler from fusing the call with a slice next to it.

    That fusion gives an input and `out` the same memory, repeats effects, drops aliases, and
    aborts on a token. Each value has its own barrier, so that none waits for another.
    """
    if platform not in ("cuda", "rocm"):
        return values
    return [stablehlo.OptimizationBarrierOp([value]).results[0] for value in values]


def _emit(
    ctx: Any,
    target: str,
    plan: _core.Plan,
    call: Call,
    batch_rank: int,
    operands: Sequence[Any],
    token: Any,
) -> tuple[Sequence[Any], Any]:
    seen = call.at_compute_precision()
    tokens = [] if token is None else [token]

    def types(avals: Sequence[Any], ports: Sequence[Port]) -> list[Any]:
        arrays = [a.update(dtype=_stored(port.dtype)) for a, port in zip(avals, ports, strict=True)]
        return [*arrays, *[_compat.TOKEN_TYPE] * len(tokens)]

    def layouts(avals: Sequence[Any], ports: Sequence[Port]) -> list[tuple[int, ...]]:
        return [*map(_minor_to_major, avals, ports), *[()] * len(tokens)]

    inner = ctx.replace(
        avals_in=types(ctx.avals_in, seen.operands), avals_out=types(ctx.avals_out, seen.results)
    )
    operands = [*map(_to_buffer, operands, seen.operands), *tokens]
    custom_call = partitioning.CustomCall(
        target=target,
        key=plan.key,
        batch_rank=batch_rank,
        operand_layouts=layouts(ctx.avals_in, call.operands),
        result_layouts=layouts(ctx.avals_out, call.results),
        aliases=[(p.donor, i) for i, p in enumerate(call.results) if p.donor is not None],
    )

    is_partitioned = isinstance(ctx.module_context.axis_context, mlir.ShardingContext)
    if batch_rank and is_partitioned and _num_devices(ctx) > 1:
        emitted = partitioning.emit(inner, custom_call, operands)
    else:
        emitted = jax.ffi.build_ffi_lowering_function(
            target,
            operand_layouts=custom_call.operand_layouts,
            result_layouts=custom_call.result_layouts,
            operand_output_aliases=dict(custom_call.aliases),
            has_side_effect=call.callee.has_side_effect,
            backend_config={"plan": mlir.i64_attr(plan.key)},
        )(inner, *operands)

    results = list(emitted.results)
    token = results.pop() if tokens else None
    return list(map(_from_buffer, results, seen.results, call.results)), token


def _minor_to_major(aval: Any, port: Port) -> tuple[int, ...]:
    batch_rank = aval.ndim - len(port.shape)
    core = range(batch_rank, aval.ndim)
    # XLA replaces an empty array by a constant in C order, and aborts if that changes its layout.
    is_fortran = port.fortran and aval.size > 0
    return (*(core if is_fortran else reversed(core)), *reversed(range(batch_rank)))


def _stored(dtype: DType) -> DType:
    """The type of the buffer. NumPy has a narrow value in the low bits of a byte of its own."""
    return np.dtype(np.uint8) if dtypes.packed_bits(dtype) else dtype


def _to_buffer(value: Any, seen: Port) -> Any:
    value = _convert(value, mlir.dtype_to_ir_type(seen.dtype))
    if bits := dtypes.packed_bits(seen.dtype):
        value = _bitcast(value, ir.IntegerType.get_unsigned(bits))
        value = _convert(value, ir.IntegerType.get_unsigned(8))
    return value


def _from_buffer(value: Any, seen: Port, declared: Port) -> Any:
    if bits := dtypes.packed_bits(seen.dtype):
        value = _convert(value, ir.IntegerType.get_unsigned(bits))
        value = _bitcast(value, mlir.dtype_to_ir_type(seen.dtype))
    return _convert(value, mlir.dtype_to_ir_type(declared.dtype))


def _bitcast(value: Any, element_type: Any) -> Any:
    return stablehlo.bitcast_convert(ir.RankedTensorType.get(value.type.shape, element_type), value)


def _convert(value: Any, element_type: Any) -> Any:
    """Casts below JAX's own type rules, which allow no float64 while x64 is off."""
    if value.type.element_type == element_type:
        return value
    return stablehlo.convert(ir.RankedTensorType.get(value.type.shape, element_type), value)


def _num_devices(ctx: Any) -> int:
    axis_context = ctx.module_context.axis_context
    if isinstance(axis_context, mlir.SPMDAxisContext):
        return int(axis_context.mesh.size)
    return int(axis_context.num_devices)


# JAX's cache lasts for one module, which so gets every plan. On a TPU, each host callback needs
# channels of its own.
mlir.register_lowering(
    primitive.callback_p, _lower, cacheable=not importlib.util.find_spec("libtpu")
)
mlir.register_lowering(primitive.placed_callback_p, _lower, cacheable=False)
