"""The linear operation that stands for a call's deferred rules.

Reverse mode traces the forward map and then transposes it. So which rule runs is left open until
the operation is evaluated or lowered, and that is how one callback has both a JVP and a VJP.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from jaxcb._autodiff.approximation import (
    Approximation,
    Curvature,
    by_approximation,
    deferred_rules,
    second_derivative,
)
from jaxcb._autodiff.rule import (
    DeferredRule,
    Derivative,
    ForwardPass,
    LinearAtPoint,
    Mode,
    Point,
    Rule,
    choose,
    declared,
    missing_order,
)
from jaxcb._autodiff.values import Values, add_up, conform, inexact
from jaxcb._model.operation import Port
from jaxcb._primitive import primitive
from jaxcb._primitive.batching import map_elements
from jaxcb._tracing.arguments import Argument
from jaxcb._tracing.origin import Origin, TracedCall


@dataclass(frozen=True, eq=False, kw_only=True)
class SecondOrderRule(Rule):
    """Makes the derivatives that other rules give differentiable. Those must save every primal."""

    kind = "second_order"
    rank = 5

    extends: tuple[Rule, ...]

    def covered(self, origin: Origin) -> list[Argument]:
        return []

    def first_derivative(self, jacobian: Jacobian) -> Callable[..., Any]:
        """JAX code for one element, from lists of the primals and the linear operands."""
        raise NotImplementedError


@dataclass(frozen=True)
class Jacobian(LinearAtPoint):
    """The Jacobian of a call, or its transpose.

    Its operands are the call's operands `saved`, any `record`, the call's results if a rule wants
    them, and the last result of `forward_pass` if there is one. After those come the tangents of
    `perturbed` or, when transposed, the cotangents of `live`.
    """

    call: TracedCall
    rules: tuple[DeferredRule, ...]
    saved: tuple[int, ...]
    needs_results: bool
    forward_pass: ForwardPass | None
    perturbed: tuple[int, ...]
    live: tuple[int, ...]
    transposed: bool = False
    #: Whether it runs the forward pass itself, and has no operands for what that gives.
    is_self_contained: bool = False
    #: Each rule's own forward pass, as it was when the derivative was traced.
    passes: tuple[tuple[Rule, ForwardPass], ...] = ()
    #: For each `vmap` since then, the outermost first: whether the forward pass lacks its axis.
    is_direction: tuple[bool, ...] = ()
    #: For the differences that it, or its own derivative, may take.
    record: Derivative | None = None

    @classmethod
    def of(
        cls,
        call: TracedCall,
        perturbed: Sequence[int],
        *,
        is_reverse: bool = False,
        running: ForwardPass | None = None,
    ) -> Jacobian:
        """`is_reverse` says that it is going to be transposed. Without it, that may still happen.

        `running` is a forward pass that the program has already.
        """
        origin = call.origin
        rules = tuple(deferred_rules(origin))
        names = origin.names(perturbed)
        forward, reverse = (
            {chosen[name]: None for name in names if name in chosen}
            for chosen in (choose(origin, rules, "forward"), choose(origin, rules, "reverse"))
        )
        used = forward | reverse
        passes = {rule: own for rule in used if (own := rule.forward_pass(call))}
        expected = reverse if is_reverse or len(forward) == 0 else forward
        wanted = next((passes[rule] for rule in expected if rule in passes), None)
        forward_pass = wanted or next((own.on_demand() for own in passes.values()), None)
        if running and forward_pass and running.rule is forward_pass.rule:
            forward_pass = running
        if wanted and forward_pass:
            forward_pass.require()
        record = None
        if approximations := declared(origin, Approximation):
            is_needed = any(isinstance(rule, Approximation) for rule in expected)
            record = approximations[0].record(call, with_value=is_needed and not forward_pass)
        # A residual may have to be computed again, and so may everything for a second derivative.
        if forward_pass or record:
            saved = list(range(len(call.operands)))
        else:
            readers = reverse if is_reverse else used
            read = (a for a in origin.primals if any(rule.reads(a) for rule in readers))
            saved = sorted(index for argument in read for index in argument.operands)
        needs_results = any(rule.names("result") for rule in used)
        return cls(
            call,
            rules,
            tuple(saved),
            needs_results,
            forward_pass,
            tuple(perturbed),
            inexact(call.results),
            passes=tuple(passes.items()),
            record=record,
        )

    def __str__(self) -> str:
        return f"{'vjp' if self.transposed else 'jvp'}({self.call})"

    @property
    def inputs(self) -> tuple[int, ...]:
        return self.live if self.transposed else self.perturbed

    @property
    def outputs(self) -> tuple[int, ...]:
        return self.perturbed if self.transposed else self.live

    @property
    def results(self) -> tuple[Port, ...]:
        ports = self.call.operands if self.transposed else self.call.results
        return tuple(ports[index] for index in self.outputs)

    @property
    def point_size(self) -> int:
        """How many operands come before those that it is linear in."""
        extra = self.needs_results * len(self.call.results) + (self.forward_pass is not None)
        return len(self.saved) + (0 if self.is_self_contained else bool(self.record) + extra)

    def restricted(self, inputs: Collection[int], outputs: Collection[int]) -> Jacobian:
        kept_inputs = tuple(self.inputs[position] for position in inputs)
        kept_outputs = tuple(self.outputs[position] for position in outputs)
        if self.transposed:
            return dataclasses.replace(self, live=kept_inputs, perturbed=kept_outputs)
        return dataclasses.replace(self, live=kept_outputs, perturbed=kept_inputs)

    def transpose(
        self, known: Values, unknown: list[int], cotangents: Values, batch_rank: int
    ) -> Values:
        mode: Mode = "forward" if self.transposed else "reverse"
        if self.forward_pass and any(
            mode in rule.modes and own.rule is self.forward_pass.rule for rule, own in self.passes
        ):
            self.forward_pass.require()
        return super().transpose(known, unknown, cotangents, batch_rank)

    def with_batch_axis(self, is_mapped: Sequence[bool]) -> Jacobian:
        if self.forward_pass is None or self.is_self_contained:
            return self
        is_new = not is_mapped[self.point_size - 1]
        return dataclasses.replace(self, is_direction=(is_new, *self.is_direction))

    def pruned(self, used: Sequence[bool]) -> tuple[Jacobian, Sequence[bool]]:
        outputs = [position for position, is_used in enumerate(used) if is_used]
        return self.restricted(range(len(self.inputs)), outputs), used

    def operands_by_rule(self) -> dict[DeferredRule, list[int]]:
        """Raises if an argument has no rule for this mode."""
        origin = self.call.origin
        mode: Mode = "reverse" if self.transposed else "forward"
        chosen = choose(origin, self.rules, mode)
        groups: dict[DeferredRule, list[int]] = collections.defaultdict(list)
        for argument, own in origin.owners(self.perturbed):
            if argument.name not in chosen:
                raise TypeError(
                    f"{self.call}: {mode}-mode differentiation with respect to {argument.name} "
                    f"needs a rule that it lacks. Add {self.call}.def_"
                    f"{'vjp' if self.transposed else 'jvp'}."
                )
            groups[chosen[argument.name]] += own
        return groups

    def apply(self, point: Point, linear: Sequence[jax.Array]) -> Values:
        for rule, own in by_approximation(self.call.origin, self.perturbed, "forward").items():
            rule.check(point, own)
        values = primitive.bind(self, [*self.point_operands(point), *linear], point.batch_rank)
        return dict(zip(self.outputs, values, strict=True))

    def point_operands(self, point: Point) -> list[jax.Array]:
        operands = [point.operands[index] for index in self.saved]
        operands += point.outputs(self.record)[-1:] if self.record else []
        operands += point.results if self.needs_results else []
        operands += point.outputs(self.forward_pass)[-1:] if self.forward_pass else []
        return operands

    def _point(self, operands: Sequence[jax.Array], batch_rank: int) -> Point:
        call, count = self.call, len(self.saved)
        saved = dict(zip(self.saved, operands, strict=False))
        forward_pass = self.forward_pass
        if forward_pass and self.is_self_contained:
            own = (own for rule, own in self.passes if rule in self.operands_by_rule())
            forward_pass = next(own, None)
            if call.callee.vmap_method == "broadcast_all":
                saved = conform(saved, operands, batch_rank)
        if forward_pass is not None:  # Its call may have been given another precision.
            forward_pass = dataclasses.replace(forward_pass, call=call)  # type: ignore[type-var]
        point = Point(call, [*map(saved.get, range(len(call.operands)))], batch_rank, forward_pass)
        point.passes = dict(self.passes)
        if not self.is_self_contained:
            if self.record:
                point.computed[self.record], count = [operands[count]], count + 1
            point.computed[forward_pass or call] = operands[count : self.point_size]
            point.direction_axes = [axis for axis, is_new in enumerate(self.is_direction) if is_new]
        return point

    def _check_saved(self, rule: DeferredRule) -> None:
        saved = set(self.saved)
        for argument in self.call.origin.primals:
            if rule.reads(argument) and not saved.issuperset(argument.operands):
                raise TypeError(
                    f"{self.call}: transposing its pullback runs def_{rule.kind}, which reads "
                    f"{argument.name}, and that was not saved. Add it to needs= of def_vjp."
                )

    def expand(self, operands: Sequence[jax.Array], batch_rank: int) -> Sequence[jax.Array]:
        point = self._point(operands, batch_rank)
        linear = dict(zip(self.inputs, operands[self.point_size :], strict=True))

        def contribution(rule: DeferredRule, own: list[int]) -> Values:
            self._check_saved(rule)
            if not self.transposed:
                return rule.push_forward(point, {index: linear[index] for index in own}, self.live)
            cotangents = rule.pull_back(point, linear, own)
            return {index: cotangents[index] for index in own}

        total = add_up(contribution(*group) for group in self.operands_by_rule().items())
        total = conform(total, operands, batch_rank)
        return [total[index] for index in self.outputs]

    def jvp(self, operands: Sequence[jax.Array], tangents: Values, batch_rank: int) -> Values:
        parts = [self._linear_tangents(operands, tangents, batch_rank)]
        if min(tangents) < self.point_size:
            parts.append(self._second_derivative(operands, tangents, batch_rank))
        return add_up(parts)

    def _second_derivative(
        self, operands: Sequence[jax.Array], tangents: Values, batch_rank: int
    ) -> Values:
        # The results follow from the primals, so their tangents are not needed.
        count = len(self.saved)
        moved = {position: tangent for position, tangent in tangents.items() if position < count}
        for rule in declared(self.call.origin, SecondOrderRule):
            if all(first in rule.extends for first in self.operands_by_rule()):
                return self._tangents_by(rule, operands, moved, batch_rank)
        linear = dict(zip(self.inputs, operands[self.point_size :], strict=True))
        parts, exact = [], list(self.perturbed)
        for first, own in self.operands_by_rule().items():
            if isinstance(first, Approximation):
                point, mode = self._point(operands, batch_rank), self.transposed
                parts.append(
                    first.own_curvature(point, moved, linear, own, self.live, transposed=mode)
                )
                exact = [index for index in exact if index not in own]
        if exact:
            rest = dataclasses.replace(self, perturbed=tuple(exact), is_self_contained=True)
            of = Curvature(
                rest,
                [*operands[:count], *(linear[index] for index in rest.inputs)],
                batch_rank,
                first=exact,
                live_in=(self.live, self.transposed),
                record=(self.record, operands[count]) if self.record else None,
            )
            changes = second_derivative(of, moved, [self.saved[position] for position in moved])
            parts.append({rest.outputs[position]: change for position, change in changes.items()})
        return {self.outputs.index(index): change for index, change in add_up(parts).items()}

    def _tangents_by(
        self, rule: SecondOrderRule, operands: Sequence[jax.Array], moved: Values, batch_rank: int
    ) -> Values:
        first, count = rule.first_derivative(self), len(self.saved)

        def at(*values: jax.Array) -> list[jax.Array]:
            primals = dict(enumerate(operands[:count])) | dict(zip(moved, values, strict=True))
            given = [*primals.values(), *operands[self.point_size :]]
            return map_elements(lambda v: first([*v[:count]], [*v[count:]]), given, batch_rank)

        return dict(enumerate(jax.jvp(at, [operands[p] for p in moved], [*moved.values()])[1]))

    def _not_linear(self, positions: Collection[int]) -> TypeError:
        second = [self.saved[position] for position in positions if position < len(self.saved)]
        return missing_order(self.call, self.perturbed, second)
