"""Splits a batched call over the devices of a sharded `jit`.

The lowering emits a placeholder, which XLA's partitioner hands back here once shardings are
known. XLA's own batch partitioner would not do: it drops aliases, splits operands that are only
broadcast, and runs the function on padding. All state is in the placeholder's text, so the
compilation cache works.
"""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.interpreters import mlir

from jaxcb._base import _compat

_PLACEHOLDER = "jaxcb_partitioned"

#: Device numbers, with an axis for each batch axis and a last one for replicas.
Tiles: TypeAlias = np.ndarray[Any, Any]


@dataclass(frozen=True)
class CustomCall:
    """What the handler's custom call needs besides shapes."""

    target: str
    key: int
    batch_rank: int
    operand_layouts: Sequence[Sequence[int]]
    result_layouts: Sequence[Sequence[int]]
    #: Pairs of an operand's index and a result's.
    aliases: Sequence[tuple[int, int]]


def emit(ctx: Any, call: CustomCall, operands: Sequence[Any]) -> Any:
    _compat.register_partitioner(_PLACEHOLDER, _partition, _infer_sharding)
    avals = [*ctx.avals_in, *ctx.avals_out]
    element_types = [str(mlir.dtype_to_ir_type(aval.dtype)) for aval in avals]
    placeholder = jax.ffi.build_ffi_lowering_function(
        _PLACEHOLDER,
        api_version=2,
        backend_config=json.dumps([dataclasses.asdict(call), element_types]),
        skip_ffi_layout_processing=True,
    )(ctx, *operands)

    factors = [
        [
            f"batch{axis}" if axis < call.batch_rank and size != 1 else f"whole{index}_{axis}"
            for axis, size in enumerate(aval.shape)
        ]
        for index, aval in enumerate(avals)
    ]
    whole = [factor for array in factors for factor in array if factor.startswith("whole")]
    placeholder.attributes["sdy.sharding_rule"] = _compat.sharding_rule(
        factors[: len(operands)], factors[len(operands) :], whole, placeholder
    )
    return placeholder


def _keep_axes(devices: Tiles, kept: Sequence[bool]) -> Tiles:
    """Turns the split along every other axis into replication."""
    axes = [axis for axis, keep in enumerate(kept) if keep]
    shape = [devices.shape[axis] if keep else 1 for axis, keep in enumerate(kept)]
    return np.moveaxis(devices, axes, range(len(axes))).reshape(*shape, -1)


def _choose_tiles(shardings: Sequence[Any], batch_shape: Sequence[int]) -> Tiles | None:
    """The finest even split of the batch that any of the shardings has."""
    candidates = []
    for sharding in shardings:
        if sharding.is_tiled():
            devices = np.reshape(
                sharding.tile_assignment_devices(), sharding.tile_assignment_dimensions()
            )
            even = [n % tiles == 0 for n, tiles in zip(batch_shape, devices.shape, strict=False)]
            candidates.append(_keep_axes(devices, even))
    return min(candidates, key=lambda tiles: tiles.shape[-1], default=None)


def _split(tiles: Tiles | None, shape: Sequence[int]) -> tuple[Any, list[int]]:
    """The sharding of an array, and the shape of one shard."""
    if tiles is not None:
        *counts, replicas = (
            tiles := _keep_axes(tiles, [size != 1 for size in shape[: tiles.ndim - 1]])
        ).shape
        counts += [1] * (len(shape) - len(counts))
        if math.prod(counts) > 1:
            devices = np.ascontiguousarray(tiles.reshape(*counts, replicas), np.int64)
            sharding = _compat.tiled_sharding(devices)
            return sharding, [size // count for size, count in zip(shape, counts, strict=True)]
    return _compat.hlo_sharding().replicate(), list(shape)


def _partition(
    operand_shapes: Sequence[Any],
    operand_shardings: Sequence[Any],
    result_shape: Any,
    result_sharding: Any,
    description: bytes,
) -> tuple[bytes, list[Any], Any]:
    fields, element_types = json.loads(description)
    call = CustomCall(**fields)
    is_tuple = result_shape.is_tuple()
    result_shapes = result_shape.tuple_shapes() if is_tuple else [result_shape]
    known = [] if result_sharding is None else result_sharding.tuple_elements() or [result_sharding]

    shapes = [shape.dimensions() for shape in (*operand_shapes, *result_shapes)]
    tiles = _choose_tiles(
        [sharding for sharding in (*known, *operand_shardings) if sharding is not None],
        shapes[-1][: call.batch_rank],
    )
    shardings, shard_shapes = zip(*(_split(tiles, shape) for shape in shapes), strict=True)
    types = [
        f"tensor<{'x'.join([*map(str, shape), element_type])}>"
        for shape, element_type in zip(shard_shapes, element_types, strict=True)
    ]
    count = len(operand_shapes)
    results = list(shardings[count:])
    return (
        _module(call, types[:count], types[count:]).encode(),
        list(shardings[:count]),
        _compat.hlo_sharding().tuple_sharding(result_shape, results) if is_tuple else results[0],
    )


def _infer_sharding(
    operand_shapes: Sequence[Any], shardings: Sequence[Any], result_shape: Any, description: bytes
) -> Any:
    """Used by GSPMD. Shardy reads the placeholder's sharding rule instead."""
    return _partition(operand_shapes, shardings, result_shape, None, description)[2]


def _module(call: CustomCall, operand_types: Sequence[str], result_types: Sequence[str]) -> str:
    """The StableHLO for one shard."""

    def layouts(orders: Sequence[Sequence[int]]) -> str:
        return ", ".join(f"dense<{list(order)}> : tensor<{len(order)}xindex>" for order in orders)

    aliases = ", ".join(
        "#stablehlo.output_operand_alias<"
        f"output_tuple_indices = {[result] if len(result_types) > 1 else []}, "
        f"operand_index = {operand}, operand_tuple_indices = []>"
        for operand, result in call.aliases
    )
    operands = [f"%operand{index}" for index in range(len(operand_types))]
    parameters = ", ".join(map(": ".join, zip(operands, operand_types, strict=True)))
    results = ", ".join(f"%result{index}" for index in range(len(result_types)))
    returned = ", ".join(result_types)
    return f"""
      func.func @main({parameters}) -> ({returned}) {{
        {results} = stablehlo.custom_call @{call.target}({", ".join(operands)}) {{
          api_version = 4 : i32,
          backend_config = {{plan = {call.key} : i64}},
          operand_layouts = [{layouts(call.operand_layouts)}],
          result_layouts = [{layouts(call.result_layouts)}],
          output_operand_aliases = [{aliases}]
        }} : ({", ".join(operand_types)}) -> ({returned})
        return {results} : {returned}
      }}"""
