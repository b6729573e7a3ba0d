"""The linear operation that stands for the finite differences of another operation."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcb._autodiff.rule import LinearAtPoint
from jaxcb._autodiff.stepping import Differentiator, Steps
from jaxcb._autodiff.values import Values, zeros
from jaxcb._base import dtypes
from jaxcb._model.nodes import Static
from jaxcb._model.operation import Call, Callee, Operation, Port
from jaxcb._primitive import primitive

#: The size of the arrays that reverse mode gives the function at once. Several are live together.
_BATCH_BYTES = 16 * 2**20


@dataclass(frozen=True)
class Move:
    """How one operand of the function is perturbed."""

    position: int
    port: Port
    step: float | None
    #: An array, or None.
    scale: Static
    is_noisy: bool = False


@dataclass(frozen=True)
class Differences(LinearAtPoint):
    """The derivative of `function` at its operands, applied to the operands that follow them."""

    function: Operation
    moves: tuple[Move, ...]
    #: The function's results that have a (co)tangent.
    live: tuple[int, ...]
    point_size: int
    #: Whether reverse mode evaluates the function at many points in one batch.
    is_batched: bool
    transposed: bool = False

    def __str__(self) -> str:
        return f"differences({self.function})"

    @property
    def callee(self) -> Callee:
        return self.function.callee

    @property
    def results(self) -> tuple[Port, ...]:
        if self.transposed:
            return tuple(move.port for move in self.moves)
        ports = self.function.results
        return tuple(ports[index] for index in self.live)

    def needs_x64(self) -> bool:
        return self.callee.compute_dtype == "float64"

    def has_loops(self) -> bool:
        return True

    def for_eager_program(self) -> Differences | None:
        if not isinstance(self.function, Call):
            return None
        return dataclasses.replace(self, function=self.function.for_eager_program())

    def jvp(self, operands: Sequence[jax.Array], tangents: Values, batch_rank: int) -> Values:
        if min(tangents) < self.point_size:
            raise self._not_linear(tangents)
        return self._linear_tangents(operands, tangents, batch_rank)

    def expand(self, operands: Sequence[jax.Array], batch_rank: int) -> Sequence[jax.Array]:
        # Everything stays at the function's precision until the differences have been taken.
        precision = self.callee.compute_dtype
        precise = [x.astype(dtypes.at_precision(x.dtype, precision)) for x in operands]
        point, linear = precise[: self.point_size], precise[self.point_size :]
        steps = {move.position: self._steps(point[move.position], move) for move in self.moves}
        if self.transposed:
            values = [self._gradient(point, *pair, linear, batch_rank) for pair in steps.items()]
        else:
            values = self._along(point, steps, dict(zip(steps, linear, strict=True)), batch_rank)
        return [value.astype(port.dtype) for value, port in zip(values, self.results, strict=True)]

    def restricted(self, inputs: Collection[int], outputs: Collection[int]) -> Differences:
        moves, live = (outputs, inputs) if self.transposed else (inputs, outputs)
        return dataclasses.replace(
            self, moves=tuple(self.moves[p] for p in moves), live=tuple(self.live[p] for p in live)
        )

    def _not_linear(self, positions: Collection[int]) -> TypeError:
        name = self.callee.name
        return TypeError(
            f"{name}: cannot take a third derivative, since the second is a finite difference. Add "
            f"{name}.def_jax_jvp, or def_transpose for an argument that it is linear in."
        )

    def _steps(self, x: jax.Array, move: Move) -> Steps:
        scale: Any = move.scale.value
        shape = np.shape(scale)
        pairs = zip(shape[::-1], x.shape[::-1], strict=False)
        if len(shape) > x.ndim or any(size not in (1, own) for size, own in pairs):
            raise ValueError(
                f"{self.callee.name}.def_finite_difference: scale has shape {shape}, which does "
                f"not fit {move.port.name}, of shape {x.shape}. Give each argument its own, in a "
                "dict by name."
            )
        return Steps.of(x, move.step, scale, is_noisy=move.is_noisy)

    def _along(
        self, point: Sequence[jax.Array], steps: dict[int, Steps], tangents: Values, batch_rank: int
    ) -> list[jax.Array]:
        function = self.function.at_compute_precision()

        def shifted(offsets: Values) -> list[jax.Array]:
            moved = [x + offsets[i] if i in offsets else x for i, x in enumerate(point)]
            results = primitive.bind(function, moved, batch_rank)
            return [results[index] for index in self.live]

        differentiator = Differentiator(shifted, steps, [*point, *tangents.values()], batch_rank)
        ports = function.results
        return differentiator.along(tangents, [zeros(ports[i], batch_rank) for i in self.live])

    def _gradient(
        self,
        point: Sequence[jax.Array],
        index: int,
        steps: Steps,
        cotangents: Sequence[jax.Array],
        batch_rank: int,
    ) -> jax.Array:
        """One derivative for each real number in an operand."""
        x = point[index]
        core_shape = x.shape[batch_rank:]
        positions = jnp.arange(math.prod(core_shape))

        def partial(position: jax.Array, direction: complex) -> jax.Array:
            is_moved = positions.reshape(core_shape) == position
            # Along one step and not along 1, since a slope can overflow where its product does not.
            tangent = jnp.where(is_moved, steps.size * direction, 0).astype(x.dtype)
            changes = self._along(point, {index: steps}, {index: tangent}, batch_rank)
            terms = (
                jnp.real(change * cotangent).sum(range(batch_rank, change.ndim))
                for change, cotangent in zip(changes, cotangents, strict=True)
            )
            return sum(terms, start=jnp.zeros((), steps.size.dtype))

        batch_size = None
        if self.is_batched and positions.size > 1:
            elements = math.prod(primitive.batch_shape(point, batch_rank))
            each = sum(math.prod(a.shape[batch_rank:]) * a.dtype.itemsize for a in point)
            each += sum(math.prod(p.shape) * p.dtype.itemsize for p in self.function.results)
            batch_size = min(max(_BATCH_BYTES // max(elements * each, 1), 1), positions.size)

        def partials(direction: complex) -> jax.Array:
            stacked = jax.lax.map(lambda p: partial(p, direction), positions, batch_size=batch_size)
            return jnp.moveaxis(stacked, 0, -1).reshape(stacked.shape[1:] + core_shape) / steps.size

        # JAX's cotangent of a + ib is d/da - i d/db.
        return partials(1) - 1j * partials(1j) if dtypes.is_complex(x.dtype) else partials(1)
