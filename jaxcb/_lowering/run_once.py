"""Runs a call on one device of a partitioned program: an effect, or `pure_callback(sharding=)`.

XLA keeps a one-device sharding only on JAX's own callbacks. So this is plain JAX: every device
enters a `shard_map`, one makes the call, and the others get its results.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, AxisType, PartitionSpec

from jaxcb._base import dtypes
from jaxcb._model.operation import Call
from jaxcb._primitive import primitive


def is_needed(ctx: Any, call: Call) -> bool:
    if not call.callee.has_side_effect and call.callee.sharding is None:
        return False
    context = ctx.module_context.axis_context
    if not isinstance(context, mlir.SPMDAxisContext):
        return bool(context.num_devices > 1)
    if call.callee.sharding is not None:
        raise ValueError(
            f"{call}: got sharding= inside shard_map, where each shard makes the call. Remove it."
        )
    if free := set(context.mesh.axis_names) - set(context.manual_axes):
        raise NotImplementedError(
            f"{call}: has_side_effect=True inside a shard_map that leaves the mesh axes "
            f"{sorted(free)} automatic. Map over every axis, or make the call outside."
        )
    return False


def lower(ctx: Any, call: Call, batch_rank: int, operands: Sequence[Any]) -> Sequence[Any]:
    context = ctx.module_context.axis_context
    chosen = _device_index(call, context.device_assignment)
    local = dataclasses.replace(call, callee=dataclasses.replace(call.callee, sharding=None))
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty:
        mesh = AbstractMesh((context.num_devices,), ("devices",), (AxisType.Auto,))

    def on_each_device(*values: jax.Array) -> list[jax.Array]:
        results = jax.lax.cond(
            jax.lax.axis_index(mesh.axis_names) == chosen,
            lambda: primitive.bind(local, values, batch_rank),
            lambda: [jnp.zeros(aval.shape, aval.dtype) for aval in ctx.avals_out],
        )
        return [_share(result, mesh.axis_names) for result in results]

    def unplaced(avals: Sequence[Any]) -> list[Any]:
        return [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in avals]

    whole = PartitionSpec()
    program = jax.shard_map(
        on_each_device, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False
    )
    inner = ctx.replace(avals_in=unplaced(ctx.avals_in), avals_out=unplaced(ctx.avals_out))
    results = mlir.lower_fun(program)(inner, *operands)
    if inner.tokens_out is not None:
        ctx.set_tokens_out(inner.tokens_out)
    return list(results)


def _share(value: jax.Array, axes: tuple[str, ...]) -> jax.Array:
    """Adds bytes, because adding zeros as floats would change -0.0 and subnormals."""
    if dtypes.is_complex(value.dtype):
        return jax.lax.complex(_share(value.real, axes), _share(value.imag, axes))
    total: jax.Array = jax.lax.psum(value.reshape(-1).view(jnp.uint8), axes)
    return total.view(value.dtype).reshape(value.shape)


def _device_index(call: Call, devices: Sequence[Any]) -> int:
    sharding = call.callee.sharding
    if sharding is None:
        return 0
    named = [index for index, device in enumerate(devices) if device in sharding.device_set]
    if len(sharding.device_set) != 1 or not named:
        raise ValueError(
            f"{call}: got sharding={sharding}. Give a sharding that has just one of the "
            "program's devices."
        )
    return named[0]
