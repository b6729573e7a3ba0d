"""Reverse mode takes its differences in the forward pass, so that a pullback can be reused."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jaxcb._autodiff.differences.exact_columns import with_exact_columns
from jaxcb._autodiff.differences.operations import SavedSlopes
from jaxcb._autodiff.differences.record import ValueRecord
from jaxcb._autodiff.differences.rule import (
    FiniteDifferenceRule,
    FirstDifferences,
    operands_by_differences,
)
from jaxcb._autodiff.rule import DeferredRule, DirectRule, ForwardPass, Point, declared
from jaxcb._autodiff.values import Values, inexact
from jaxcb._base import _compat
from jaxcb._primitive import primitive
from jaxcb._tracing.origin import TracedCall

_MOST_BYTES = 64 * 2**20
#: A loop saves the slopes of every step, and does not say how many steps it has.
_ASSUMED_STEPS = 1024


def with_saved_differences(
    call: TracedCall, groups: dict[DirectRule | None, list[int]], batch: Sequence[int]
) -> dict[DirectRule | None, list[int]]:
    """Takes the operands whose slopes can be saved from those that wait for the mode."""
    groups = dict(groups)
    mapped, is_in_loop = _compat.enclosing_repetitions()
    copies = math.prod(batch) * mapped * (_ASSUMED_STEPS if is_in_loop else 1)
    rules = with_exact_columns(declared(call.origin, DeferredRule))
    for rule, own in operands_by_differences(call, groups.get(None, ()), rules, "reverse").items():
        if _can_save(rule, call, own, copies):
            groups[SavedDifferencesRule(rule=rule, wrt=rule.wrt, is_joint=False)] = own
            groups[None] = [index for index in groups[None] if index not in own]
    return groups


def _can_save(
    rule: FiniteDifferenceRule, call: TracedCall, operands: Sequence[int], copies: int
) -> bool:
    # It is not known yet which results will have a cotangent. The others must neither coarsen the
    # step nor be refused for dropping an imaginary part.
    live, precise = inexact(call.results), call.at_compute_precision().results
    if len({jnp.finfo(precise[index].dtype).dtype for index in live}) > 1:
        return False
    if rule.scheme.method == "complex" and len(live) > 1:
        return False
    blocks = rule.operation(SavedSlopes, call, operands, live).results
    return copies * sum(math.prod(p.shape) * p.dtype.itemsize for p in blocks) <= _MOST_BYTES


@dataclass(frozen=True, eq=False, kw_only=True)
class SavedDifferencesRule(DirectRule):
    rule: FiniteDifferenceRule

    def forward_pass(self, call: TracedCall) -> ForwardPass | None:
        record = self.rule.record(call)
        return record if isinstance(record, ValueRecord) else None

    def tangents(self, point: Point, tangents: Values) -> Values:
        call, live = point.call, inexact(point.call.results)
        slopes = self.rule.operation(SavedSlopes, call, [*tangents], live)
        slopes.check_shapes(point.operands)
        # A second derivative is taken of the product, which is much smaller than the Jacobian.
        constants = [*jax.lax.stop_gradient(point.operands), slopes.record.at(point)]
        blocks = primitive.bind(slopes, constants, point.batch_rank)
        product = self.rule.operation(FirstDifferences, call, [*tangents], live)
        product = dataclasses.replace(product, saved=tuple(slopes.blocks))
        values = self.rule.bind(product, point, [*blocks, *tangents.values()])
        return dict(zip(live, values, strict=True))
