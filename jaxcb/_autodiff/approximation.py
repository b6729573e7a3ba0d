"""What the other rules need to know of one that approximates, as finite differences do."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import jax

from jaxcb._autodiff.rule import (
    DeferredRule,
    Derivative,
    DirectRule,
    Mode,
    Point,
    choose,
    declared,
    missing_order,
)
from jaxcb._autodiff.values import Values, add_up
from jaxcb._tracing.origin import Origin, TracedCall


@dataclass(frozen=True)
class Curvature:
    """A first derivative that is to be differentiated again."""

    derivative: Derivative
    operands: Sequence[jax.Array]
    batch_rank: int
    #: The call's operands that it is the derivative in.
    first: Sequence[int]
    #: Its own results that are wanted; by default, all floating ones.
    live: Sequence[int] | None = None
    #: For a product with the Jacobian: the call's results that take part, and whether it is
    #: transposed.
    live_in: tuple[Sequence[int], bool] | None = None
    #: The record that was saved with the operands, after an operation that describes it.
    record: tuple[Derivative, jax.Array] | None = None


class Approximation(DeferredRule):
    """Serves where no exact rule does, and gives the second derivative of any first."""

    def record(self, call: TracedCall, *, with_value: bool) -> Derivative:
        """An operation whose last result is saved with the primals, and vouches for them.

        `with_value` makes it a forward pass, which also gives the function's value.
        """
        raise NotImplementedError

    def reverse_of(self, rule: DeferredRule) -> DeferredRule:
        """A rule for reverse mode, made of one that has only forward mode."""
        raise NotImplementedError

    def in_forward_pass(self, point: Point, operands: Sequence[int]) -> DirectRule | None:
        """A rule that does the work of reverse mode at once, if what that saves is small."""
        raise NotImplementedError

    def check(self, point: Point, operands: Sequence[int]) -> None:
        """Reports options that do not fit the call, before the function runs."""
        raise NotImplementedError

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
        """The tangents of `pull_back` or `push_forward`, for those of the call's operands."""
        raise NotImplementedError

    def curvature(self, of: Curvature, moved: dict[int, int], tangents: Values) -> Values:
        """The tangents of a first derivative's results.

        `moved` maps the position of each operand that has a tangent to the call's own operand.
        """
        raise NotImplementedError


def deferred_rules(origin: Origin) -> list[DeferredRule]:
    """In order of precedence. An exact JVP serves reverse mode before an approximation does."""
    rules = declared(origin, DeferredRule)
    approximations = [rule for rule in rules if isinstance(rule, Approximation)]
    exact = [rule for rule in rules if rule not in approximations]
    pairs = itertools.product(
        [rule for rule in exact if "reverse" not in rule.modes], approximations
    )
    return [*exact, *(other.reverse_of(rule) for rule, other in pairs), *approximations]


def by_approximation(
    origin: Origin, operands: Sequence[int], mode: Mode
) -> dict[Approximation, list[int]]:
    """Groups the operands that no exact rule covers in a mode, by their approximation."""
    chosen = choose(origin, deferred_rules(origin), mode)
    groups: dict[Approximation, list[int]] = collections.defaultdict(list)
    for argument, own in origin.owners(operands):
        if isinstance(rule := chosen.get(argument.name), Approximation):
            groups[rule] += own
    return groups


def second_derivative(of: Curvature, tangents: Values, second: Sequence[int]) -> Values:
    """`tangents` are by position in `of.operands`, and belong to the call's operands `second`."""
    call = of.derivative.call
    chosen = choose(call.origin, declared(call.origin, Approximation))
    rules = {
        i: chosen.get(own.name) for own, indices in call.origin.owners(second) for i in indices
    }
    uncovered = [index for index in second if rules[index] is None]
    if uncovered or not second:
        raise missing_order(call, of.first, uncovered)
    pairs = list(zip(tangents, second, strict=True))
    return add_up(
        rule.curvature(of, {at: index for at, index in pairs if rules[index] is rule}, tangents)
        for rule in dict.fromkeys(filter(None, rules.values()))
    )
