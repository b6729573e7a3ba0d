"""The rule, which binds the operations for first and second derivatives."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar, get_args

import jax
import numpy as np

from jaxcb._autodiff.approximation import Approximation, Curvature, second_derivative
from jaxcb._autodiff.rule import DeferredRule, DirectRule, Point, choose, declared, missing_order
from jaxcb._autodiff.values import Values, add_up, inexact
from jaxcb._base import dtypes
from jaxcb._base.warn_once import WarnOnce
from jaxcb._differences import call_patterns, complex_step, options
from jaxcb._differences.exact_columns import ExactColumnsRule
from jaxcb._differences.numerics.sparsity import Pattern
from jaxcb._differences.numerics.steps import Method
from jaxcb._differences.operations import Differences, OfDifferences
from jaxcb._differences.options import ByArgument, SteppedOperand, for_argument
from jaxcb._differences.record import Record, ValueRecord
from jaxcb._differences.saving import SavedDifferencesRule, can_save
from jaxcb._model.operation import LOOPED_METHODS
from jaxcb._model.parameters import Selection
from jaxcb._primitive import primitive
from jaxcb._tracing.arguments import Argument
from jaxcb._tracing.declaration import Declaration, one_of
from jaxcb._tracing.origin import TracedCall

D = TypeVar("D", bound=OfDifferences)


@dataclass(frozen=True, eq=False, kw_only=True)
class FiniteDifferenceRule(Approximation):
    kind = "finite_difference"
    rank = 4

    method: Method
    step: float | None
    scales: ByArgument[options.Scale]
    bounds: ByArgument[options.Bounds]
    patterns: ByArgument[Pattern]
    once: WarnOnce = field(default_factory=WarnOnce, repr=False)

    @classmethod
    def declare(
        cls,
        owner: Declaration,
        wrt: Selection | None,
        step: float | None,
        scale: Any,
        method: Method,
        bounds: Any,
        sparsity: Any,
    ) -> Self:
        name, parameters = f"{owner.name}.def_finite_difference", owner.parameters
        one_of(name, "method", method, get_args(Method))
        if method == "complex":
            complex_step.check_callee(name, owner.callee)
        if step is not None and (np.ndim(step) or np.asarray(step).dtype.kind not in "fiu"):
            raise TypeError(
                f"{name}: got step={step!r:.60}, but it is one relative step for all values. For a "
                "step of each argument or value, give their typical sizes in scale=."
            )
        if step is not None and not 0 < step < 1:
            raise ValueError(
                f"{name}: got step={step!r}. The step is relative; give a number between 0 and 1."
            )
        return cls(
            method=method,
            step=step and float(step),
            scales=options.by_argument(name, "scale", scale, parameters, options.checked_scale),
            bounds=options.by_argument(name, "bounds", bounds, parameters, options.checked_bounds),
            patterns=options.by_argument(
                name, "sparsity", sparsity, parameters, options.checked_pattern
            ),
            **cls.selection(owner, wrt),
        )

    def record(self, call: TracedCall, *, with_value: bool) -> Record:
        return (ValueRecord if with_value else Record).of(call, self.depth(call))

    def record_at(self, point: Point) -> Record:
        """The record operation that the point already has, or else a new one."""
        known = (own for own in (point.forward_pass, *point.computed) if isinstance(own, Record))
        return next(known, None) or self.record(point.call, with_value=False)

    @staticmethod
    def depth(call: TracedCall) -> int:
        """How many batch axes the arrays of any rule's `scale` and `bounds` reach over."""
        depths = [0]
        for rule in declared(call.origin, FiniteDifferenceRule):
            for argument, operands in call.origin.owners(rule.covered_operands(call)):
                scale, bounds = (for_argument(own, argument) for own in (rule.scales, rule.bounds))
                arrays = [
                    *(vars(scale).values() if scale else ()),
                    *(vars(bounds).values() if bounds else ()),
                ]
                depths += [x.ndim - len(call.operands[i].shape) for x in arrays for i in operands]
        return max(depths)

    def reverse_of(self, rule: DeferredRule) -> DeferredRule:
        return ExactColumnsRule(jvp=rule, differences=self, wrt=None, is_joint=False)

    def in_forward_pass(self, point: Point, operands: Sequence[int]) -> DirectRule | None:
        self.check(point, operands)
        saved = SavedDifferencesRule(rule=self, wrt=self.wrt, is_joint=False)
        return saved if can_save(self, point, operands) else None

    def check(self, point: Point, operands: Sequence[int]) -> None:
        self.first_differences(point, operands, ()).check_shapes(point.operands)

    def push_forward(self, point: Point, tangents: Values, live: Sequence[int]) -> Values:
        differences = self.first_differences(point, [*tangents], live)
        return dict(zip(live, self.bind(differences, point, [*tangents.values()]), strict=True))

    def pull_back(self, point: Point, cotangents: Values, wanted: Sequence[int]) -> Values:
        differences = self.first_differences(point, wanted, [*cotangents]).flipped()
        return dict(zip(wanted, self.bind(differences, point, [*cotangents.values()]), strict=True))

    def own_curvature(
        self,
        point: Point,
        tangents: Values,
        linear: Values,
        operands: Sequence[int],
        live: Sequence[int],
        *,
        transposed: bool,
    ) -> Values:
        first = self.first_differences(point, operands, live)
        first = first.flipped() if transposed else first
        inputs, outputs = (live, operands) if transposed else (operands, live)
        record = point.outputs(self.record_at(point))[-1]
        values = [*point.operands, record, *(linear[index] for index in inputs)]
        changes = first.jvp(values, tangents, point.batch_rank)
        return {outputs[position]: change for position, change in changes.items()}

    def curvature(self, of: Curvature, moved: dict[int, int], tangents: Values) -> Values:
        derivative, call = of.derivative, of.derivative.call
        inner = derivative if isinstance(derivative, Differences) else None
        if of.record:
            layout, record = of.record[0].layout, of.record[1]  # type: ignore[attr-defined]
        else:
            recorder = self.record(call, with_value=False)
            layout = dataclasses.replace(recorder.layout, operands=len(of.operands))
            constants = jax.lax.stop_gradient(of.operands)
            recorder = dataclasses.replace(recorder, layout=layout)
            record = primitive.bind(recorder, constants, of.batch_rank)[0]
        stepped = (
            dataclasses.replace(own, position=position, patterns=_patterns_of(of, own))
            for position, own in zip(moved, self.stepped(call, [*moved.values()]), strict=True)
        )
        differences = Differences(
            call=call,
            function=derivative,
            function_size=len(of.operands),
            layout=layout,
            # Complex steps cannot be nested, and a rule need not be analytic.
            method="central" if self.method == "complex" else self.method,
            step=None if self.method == "complex" else self.step,
            stepped=tuple(stepped),
            live=tuple(inexact(derivative.results) if of.live is None else of.live),
            is_batched=self.can_batch(call, [*moved.values()]),
            once=self.once,
            role="outer" if inner and inner.role == "inner" else "alone",
        )
        differences.check_shapes(of.operands)
        values = [*of.operands, record, *(tangents[position] for position in moved)]
        found = primitive.bind(differences, values, of.batch_rank)
        return dict(zip(differences.live, found, strict=True))

    def first_differences(
        self, point: Point, operands: Sequence[int], live: Sequence[int]
    ) -> FirstDifferences:
        return self.operation(FirstDifferences, point, operands, live)

    def operation(
        self, kind: type[D], point: Point, operands: Sequence[int], live: Sequence[int]
    ) -> D:
        """Raises if the options do not fit the call."""
        call, complex_operands = point.call, list[int]()
        if self.method == "complex":
            name = f"{call}.def_finite_difference"
            complex_step.check_callee(name, call.callee)
            ports = [*(call.operands[i] for i in operands), *(call.results[i] for i in live)]
            complex_step.check_real(name, ports)
            complex_operands = [i for own, _ in call.origin.owners(operands) for i in own.operands]
        return kind(
            call=call,
            function=call,
            function_size=len(call.operands),
            layout=self.record_at(point).layout,
            method=self.method,
            step=self.step,
            stepped=self.stepped(call, operands),
            live=tuple(live),
            is_batched=self.can_batch(call, operands),
            once=self.once,
            complex_operands=tuple(complex_operands),
        )

    def bind(
        self, operation: OfDifferences, point: Point, rest: Sequence[jax.Array]
    ) -> list[jax.Array]:
        operation.check_shapes(point.operands)
        operands = [*point.operands, point.outputs(self.record_at(point))[-1], *rest]
        return primitive.bind(operation, operands, point.batch_rank)

    def stepped(self, call: TracedCall, operands: Sequence[int]) -> tuple[SteppedOperand, ...]:
        owners = {i: argument for argument, own in call.origin.owners(operands) for i in own}

        def stepped(operand: int, argument: Argument) -> SteppedOperand:
            port, bounds = call.operands[operand], for_argument(self.bounds, argument)
            if bounds and dtypes.is_complex(port.dtype):
                raise TypeError(
                    f"{call}.def_finite_difference: {port.name} is complex, and so has no bounds. "
                    "Give bounds to the real arguments only, in a dict by name."
                )
            whole, scale = (
                for_argument(self.patterns, argument),
                for_argument(self.scales, argument),
            )
            patterns = call_patterns.by_result(call, whole, operand) if whole else None
            return SteppedOperand(operand, port, scale, bounds, patterns)

        return tuple(stepped(operand, owners[operand]) for operand in operands)

    @staticmethod
    def can_batch(call: TracedCall, moved: Collection[int]) -> bool:
        """Whether the function can take many points in one batch.

        Without a signature, a new leading axis misaligns arrays of different ranks.
        """
        method = call.callee.vmap_method
        ranks = {
            len(port.shape)
            for index, port in enumerate(call.operands)
            if port.shape or index in moved or method != "expand_dims"
        }
        return method in LOOPED_METHODS or call.origin.has_signature or len(ranks) <= 1


def _patterns_of(of: Curvature, own: SteppedOperand) -> tuple[Pattern, ...] | None:
    """The sparsity of a first derivative's results in one of the call's operands."""
    call = of.derivative.call
    if not (own.patterns and of.live_in):
        return None
    live, is_transposed = of.live_in
    if not is_transposed:
        return tuple(own.patterns[result] for result in live)
    chosen = choose(call.origin, declared(call.origin, FiniteDifferenceRule))

    def pattern_of(argument: Argument) -> Pattern | None:
        rule = chosen.get(argument.name)
        return for_argument(rule.patterns, argument) if rule else None

    return call_patterns.by_cotangent(call, pattern_of, of.first, own.position)


@dataclass(frozen=True)
class FirstDifferences(Differences):
    """The differences of the call itself, which can be differenced once more."""

    def jvp(self, operands: Sequence[jax.Array], tangents: Values, batch_rank: int) -> Values:
        parts = [self._linear_tangents(operands, tangents, batch_rank)]
        size = self.function_size
        if moved := {index: tangent for index, tangent in tangents.items() if index < size}:
            role: Any = "alone" if self.method == "complex" else "inner"
            of = Curvature(
                dataclasses.replace(self, role=role, saved=(), saved_results=()),
                [*operands[: size + 1], *operands[self.point_size :]],
                batch_rank,
                first=[own.position for own in self.stepped],
                live_in=(self.live, self.transposed),
                record=(self, operands[size]),
            )
            parts.append(second_derivative(of, moved, [*moved]))
        return add_up(parts)

    def _not_linear(self, positions: Sequence[int]) -> TypeError:  # type: ignore[override]
        second = [position for position in positions if position < self.function_size]
        return missing_order(self.call, [own.position for own in self.stepped], second)
