"""Reverse mode from `def_jvp`, whose columns are exact and cost no more than differences."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jaxcb._autodiff.differences import flat
from jaxcb._autodiff.differences.columns import Chunk, Columns, column_groups, over_chunks
from jaxcb._autodiff.differences.evaluation import Estimate, Evaluator, can_batch, rounded
from jaxcb._autodiff.differences.options import SteppedOperand
from jaxcb._autodiff.differences.rule import FiniteDifferenceRule
from jaxcb._autodiff.rule import DeferredRule, ForwardPass, Point
from jaxcb._autodiff.values import Values, add_up
from jaxcb._tracing.arguments import Argument
from jaxcb._tracing.origin import Origin, TracedCall


def with_exact_columns(rules: Sequence[DeferredRule]) -> list[DeferredRule]:
    """Puts them, for each `def_jvp`, just before the differences that would serve otherwise."""
    differences = [rule for rule in rules if isinstance(rule, FiniteDifferenceRule)]
    others = [rule for rule in rules if rule not in differences]
    pairs = itertools.product([rule for rule in others if "reverse" not in rule.modes], differences)
    exact = [ExactColumnsRule(jvp=a, differences=b, wrt=None, is_joint=False) for a, b in pairs]
    return [*others, *exact, *differences]


@dataclass(frozen=True, kw_only=True)
class ExactColumnsRule(DeferredRule):
    kind = "jvp"
    modes = ("reverse",)

    jvp: DeferredRule
    differences: FiniteDifferenceRule

    def covered(self, origin: Origin) -> list[Argument]:
        names = {argument.name for argument in self.differences.covered(origin)}
        return [argument for argument in self.jvp.covered(origin) if argument.name in names]

    def names(self, parameter: str) -> bool:
        return self.jvp.names(parameter)

    def forward_pass(self, call: TracedCall) -> ForwardPass | None:
        return self.jvp.forward_pass(call)

    @flat.with_standard_promotion()
    def pull_back(self, point: Point, cotangents: Values, wanted: Sequence[int]) -> Values:
        call, live = point.call, [*cotangents]
        # Before the loop, which would repeat what a second derivative has left to be computed.
        if self.jvp.names("result") or self.jvp.forward_pass(call):
            _ = point.results
        stepped = [
            self.differences.stepped(call, argument, index)
            for argument, own in call.origin.owners(wanted)
            for index in own
        ]
        groups = column_groups(stepped, live, [call.results[index] for index in live])
        return add_up(self._product(point, cotangents, *group) for group in groups)

    def _product(
        self, point: Point, cotangents: Values, stepped: Sequence[SteppedOperand], columns: Columns
    ) -> Values:
        call, rank, live = point.call, point.batch_rank, [*cotangents]
        indices, ports = [own.position for own in stepped], [own.port for own in stepped]
        results = [call.results[index] for index in live]
        dtype, size = flat.dtype_for([*ports, *results]), sum(map(flat.width, ports))
        # JAX's cotangent of a + ib is d/da - i d/db.
        vector = flat.flatten([*map(jnp.conj, cotangents.values())], rank, dtype)

        def push_forward(operands: Sequence[jax.Array], _: jax.Array, own_rank: int) -> Estimate:
            at = point if own_rank == rank else point.with_direction_axis()
            values = self.jvp.push_forward(at, {index: operands[index] for index in indices}, live)
            return rounded([values[index] for index in live], own_rank, dtype)

        evaluator = Evaluator(push_forward, point.operands, rank, can_batch(call, indices))

        def add(total: jax.Array, chunk: Chunk) -> jax.Array:
            ones = chunk.of_inputs(jnp.ones((1,) * rank + (size,), dtype))
            tangents = dict(zip(indices, flat.unflatten(chunk.offsets(ones), ports), strict=True))
            found = evaluator.at(tangents, ones.any(-1)).value
            slopes = jnp.where(chunk.per_entry(ones != 0), chunk.entries(found), 0)
            return chunk.add_product(total, slopes, vector, transposed=True)

        zero = flat.placed(jnp.zeros((1,) * rank + (size,), dtype), [*point.operands, vector], rank)
        lines = evaluator.most_points(call.callee, indices, size + vector.shape[-1])
        total = flat.unflatten(over_chunks(columns, lines, add, zero), ports)
        return dict(zip(indices, map(jnp.conj, total), strict=True))
