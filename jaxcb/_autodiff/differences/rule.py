"""The rule, which binds the operations for first and second derivatives."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar, get_args

import jax

from jaxcb._autodiff.differences import call_patterns, complex_step, options
from jaxcb._autodiff.differences.evaluation import can_batch
from jaxcb._autodiff.differences.operations import Differences, OfDifferences
from jaxcb._autodiff.differences.options import ByArgument, SteppedOperand, for_argument
from jaxcb._autodiff.differences.record import Record, ValueRecord
from jaxcb._autodiff.differences.sparsity import Pattern
from jaxcb._autodiff.differences.steps import Method, Role, Scheme
from jaxcb._autodiff.rule import (
    DeferredRule,
    Derivative,
    Mode,
    Point,
    choose,
    declared,
    missing_order,
)
from jaxcb._autodiff.values import Values, add_up, inexact
from jaxcb._base import dtypes
from jaxcb._model.parameters import Selection
from jaxcb._primitive import primitive
from jaxcb._tracing.arguments import Argument
from jaxcb._tracing.declaration import Declaration, one_of
from jaxcb._tracing.origin import TracedCall

D = TypeVar("D", bound=OfDifferences)


@dataclass(frozen=True, eq=False, kw_only=True)
class FiniteDifferenceRule(DeferredRule):
    kind = "finite_difference"
    rank = 4

    scheme: Scheme
    scales: ByArgument[options.Scale]
    bounds: ByArgument[options.Bounds]
    patterns: ByArgument[Pattern]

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
        if step is not None and not 0 < step < 1:
            raise ValueError(
                f"{name}: got step={step!r}. The step is relative; give a number between 0 and 1."
            )
        return cls(
            scheme=Scheme(method, step and float(step)),
            scales=options.by_argument(name, "scale", scale, parameters, options.checked_scale),
            bounds=options.by_argument(name, "bounds", bounds, parameters, options.checked_bounds),
            patterns=options.by_argument(
                name, "sparsity", sparsity, parameters, options.checked_pattern
            ),
            **cls.selection(owner, wrt),
        )

    def record(self, call: TracedCall) -> Record:
        """With the value, if a formula uses it. A search does not make `grad` compute that."""
        method = self.scheme.method
        is_one_sided = method == "forward" or (method == "central" and bool(self.bounds))
        return (ValueRecord if is_one_sided else Record).of(call)

    def push_forward(self, point: Point, tangents: Values, live: Sequence[int]) -> Values:
        differences = self.operation(FirstDifferences, point.call, [*tangents], live)
        return dict(zip(live, self.bind(differences, point, [*tangents.values()]), strict=True))

    def pull_back(self, point: Point, cotangents: Values, wanted: Sequence[int]) -> Values:
        differences = self.operation(FirstDifferences, point.call, wanted, [*cotangents]).flipped()
        return dict(zip(wanted, self.bind(differences, point, [*cotangents.values()]), strict=True))

    def curvature(
        self,
        point: Point,
        tangents: Values,
        linear: Values,
        operands: Sequence[int],
        live: Sequence[int],
        *,
        transposed: bool,
    ) -> Values:
        """The tangents of `pull_back` or `push_forward`, for those of the call's operands."""
        first = self.operation(FirstDifferences, point.call, operands, live)
        first = first.flipped() if transposed else first
        inputs, outputs = (live, operands) if transposed else (operands, live)
        values = [*point.operands, first.record.at(point), *(linear[index] for index in inputs)]
        changes = first.jvp(values, tangents, point.batch_rank)
        return {outputs[position]: change for position, change in changes.items()}

    def operation(
        self, kind: type[D], call: TracedCall, operands: Sequence[int], live: Sequence[int]
    ) -> D:
        """Raises if the options do not fit the call."""
        owners = call.origin.owners(operands)
        argument_of = {index: argument for argument, own in owners for index in own}
        complex_operands: list[int] = []
        if self.scheme.method == "complex":
            ports = [*(call.operands[i] for i in operands), *(call.results[i] for i in live)]
            complex_step.check_real(f"{call}.def_finite_difference", ports)
            complex_operands = [index for argument, _ in owners for index in argument.operands]
        return kind(
            function=call,
            function_size=len(call.operands),
            record=self.record(call),
            scheme=self.scheme,
            stepped=tuple(self.stepped(call, argument_of[index], index) for index in operands),
            live=tuple(live),
            is_batched=can_batch(call, operands),
            complex_operands=tuple(complex_operands),
        )

    @staticmethod
    def bind(operation: OfDifferences, point: Point, rest: Sequence[jax.Array]) -> list[jax.Array]:
        operation.check_shapes(point.operands)
        operands = [*point.operands, operation.record.at(point), *rest]
        return primitive.bind(operation, operands, point.batch_rank)

    def stepped(self, call: TracedCall, argument: Argument, operand: int) -> SteppedOperand:
        port, bounds = call.operands[operand], for_argument(self.bounds, argument)
        if bounds and dtypes.is_complex(port.dtype):
            raise TypeError(
                f"{call}.def_finite_difference: {port.name} is complex, and so has no bounds. Give "
                "bounds to the real arguments only, in a dict by name."
            )
        whole = for_argument(self.patterns, argument)
        patterns = call_patterns.by_result(call, whole, operand) if whole else None
        return SteppedOperand(operand, port, for_argument(self.scales, argument), bounds, patterns)


def records_for(
    call: TracedCall, operands: Sequence[int], rules: Sequence[DeferredRule], mode: Mode
) -> tuple[Record, ...]:
    """What differences in these operands need, in the expected mode or for a second derivative."""
    if not any(isinstance(rule, FiniteDifferenceRule) for rule in rules):
        return ()
    groups = operands_by_differences(call, operands, rules, mode)
    return tuple(dict.fromkeys(rule.record(call) for rule in groups)) or (Record.of(call),)


def check_options(point: Point, operands: Sequence[int], rules: Sequence[DeferredRule]) -> None:
    """Reports those that do not fit the call, before the function runs."""
    call = point.call
    for rule, own in operands_by_differences(call, operands, rules, "forward").items():
        rule.operation(Differences, call, own, ()).check_shapes(point.operands)


def operands_by_differences(
    call: TracedCall, operands: Sequence[int], rules: Sequence[DeferredRule], mode: Mode
) -> dict[FiniteDifferenceRule, list[int]]:
    chosen = choose(call.origin, rules, mode)
    groups: dict[FiniteDifferenceRule, list[int]] = collections.defaultdict(list)
    for argument, own in call.origin.owners(operands):
        if isinstance(rule := chosen.get(argument.name), FiniteDifferenceRule):
            groups[rule] += own
    return groups


@dataclass(frozen=True)
class FirstDifferences(Differences):
    """Those of the call itself, which can be differenced once more."""

    def jvp(self, operands: Sequence[jax.Array], tangents: Values, batch_rank: int) -> Values:
        parts = [self._linear_tangents(operands, tangents, batch_rank)]
        size, first = self.function_size, [own.position for own in self.stepped]
        if moved := {index: tangent for index, tangent in tangents.items() if index < size}:
            role: Role = "alone" if self.scheme.method == "complex" else "inner"
            scheme = dataclasses.replace(self.scheme, role=role)
            parts.append(
                second_derivative(
                    dataclasses.replace(self, scheme=scheme, saved=(), is_differenced=True),
                    [*operands[:size], *operands[self.point_size :]],
                    moved,
                    batch_rank,
                    first=first,
                    second=[*moved],
                    live_in=(self.live, self.transposed),
                    record=operands[size],
                )
            )
        return add_up(parts)

    def _not_linear(self, positions: Sequence[int]) -> TypeError:  # type: ignore[override]
        second = [position for position in positions if position < self.function_size]
        return missing_order(self.call, [own.position for own in self.stepped], second)


def second_derivative(
    derivative: Derivative,
    operands: Sequence[jax.Array],
    tangents: Values,
    batch_rank: int,
    *,
    first: Sequence[int],
    second: Sequence[int],
    live: Sequence[int] | None = None,
    live_in: tuple[Sequence[int], bool] | None = None,
    record: jax.Array | None = None,
) -> Values:
    """The tangents of a first derivative in the call's operands `first`, by differences.

    `tangents` are by position among its own operands, and belong to the call's operands `second`.
    If it is a product with the Jacobian, `live_in` has the call's results that take part, and
    whether it is transposed. `record` is the one that was saved with the operands.
    """
    call = derivative.call
    chosen = choose(call.origin, declared(call.origin, FiniteDifferenceRule))
    owners = {i: argument for argument, own in call.origin.owners(second) for i in own}
    uncovered = [index for index in second if owners[index].name not in chosen]
    if uncovered or not second:
        raise missing_order(call, first, uncovered)
    recorder = Record.of(call)
    if record is None:
        recorder = dataclasses.replace(recorder, size=len(operands))
        record = primitive.bind(recorder, jax.lax.stop_gradient(operands), batch_rank)[0]

    def pattern_of(argument: Argument) -> Pattern | None:
        rule = chosen.get(argument.name)
        return for_argument(rule.patterns, argument) if rule else None

    def stepped(index: int, position: int) -> SteppedOperand:
        rule = chosen[owners[index].name]
        own = rule.stepped(call, owners[index], index)
        patterns = None
        if own.patterns and live_in and not live_in[1]:
            patterns = tuple(own.patterns[result] for result in live_in[0])
        elif own.patterns and live_in:
            patterns = call_patterns.by_cotangent(call, pattern_of, first, index)
        return dataclasses.replace(own, position=position, patterns=patterns)

    def by_rule(rule: FiniteDifferenceRule) -> Values:
        pairs = zip(second, tangents, strict=True)
        moved = {position: i for i, position in pairs if chosen[owners[i].name] is rule}
        # Complex steps cannot be nested, and a rule need not be analytic.
        scheme = Scheme("central", None) if rule.scheme.method == "complex" else rule.scheme
        if isinstance(derivative, Differences) and derivative.scheme.role == "inner":
            scheme = dataclasses.replace(scheme, role="outer")
        differences = Differences(
            function=derivative,
            function_size=len(operands),
            record=recorder,
            scheme=scheme,
            stepped=tuple(stepped(index, position) for position, index in moved.items()),
            live=tuple(inexact(derivative.results) if live is None else live),
            is_batched=can_batch(call, [*moved.values()]),
            complex_operands=(),
        )
        differences.check_shapes(operands)
        values = [*operands, record, *(tangents[position] for position in moved)]
        found = primitive.bind(differences, values, batch_rank)
        return dict(zip(differences.live, found, strict=True))

    return add_up(map(by_rule, dict.fromkeys(chosen[owners[index].name] for index in second)))
