"""Reverse mode takes its differences in the forward pass, so that a pullback can be reused."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

from jaxcb._autodiff.rule import DirectRule, Point
from jaxcb._autodiff.values import Values, inexact
from jaxcb._base import _compat
from jaxcb._differences.groups import check_columns
from jaxcb._differences.operations import SavedSlopes
from jaxcb._differences.record import ValueRecord
from jaxcb._primitive import primitive
from jaxcb._tracing.origin import TracedCall

if TYPE_CHECKING:
    from jaxcb._differences.rule import FiniteDifferenceRule

_MOST_BYTES = 64 * 2**20
#: A loop saves the slopes of every step, and does not say how many steps it has.
_ASSUMED_STEPS = 1024


def can_save(rule: FiniteDifferenceRule, point: Point, operands: Sequence[int]) -> bool:
    call = point.call
    live, precise = inexact(call.results), call.at_compute_precision().results
    slopes = rule.operation(SavedSlopes, point, operands, live)
    check_columns(str(call), slopes.stepped, slopes.live_ports)
    # It is not known yet which results will have a cotangent. The others must neither coarsen the
    # step nor be refused for dropping an imaginary part.
    if len({jnp.finfo(precise[index].dtype).dtype for index in live}) > 1:
        return False
    if rule.method == "complex" and len(live) > 1:
        return False
    mapped, is_in_loop = _compat.enclosing_repetitions()
    batch = primitive.batch_shape(point.operands, point.batch_rank)
    copies = math.prod(batch) * mapped * (_ASSUMED_STEPS if is_in_loop else 1)
    return copies * sum(p.shape[0] * p.dtype.itemsize for p in slopes.results) <= _MOST_BYTES


@dataclass(frozen=True, eq=False, kw_only=True)
class SavedDifferencesRule(DirectRule):
    rule: FiniteDifferenceRule

    def forward_pass(self, call: TracedCall) -> ValueRecord:
        return ValueRecord.of(call, self.rule.depth(call))

    def tangents(self, point: Point, tangents: Values) -> Values:
        live = inexact(point.call.results)
        slopes = self.rule.operation(SavedSlopes, point, [*tangents], live)
        slopes.check_shapes(point.operands)
        # A second derivative is taken of the product, which is much smaller than the Jacobian.
        record = point.outputs(self.rule.record_at(point))[-1]
        blocks = primitive.bind(
            slopes, [*jax.lax.stop_gradient(point.operands), record], point.batch_rank
        )
        product = self.rule.first_differences(point, [*tangents], live)
        product = dataclasses.replace(product, saved=tuple(tangents), saved_results=live)
        values = self.rule.bind(product, point, [*blocks, *tangents.values()])
        return dict(zip(live, values, strict=True))
