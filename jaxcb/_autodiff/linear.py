"""`def_transpose`: a function that is linear in some arguments.

Take the number <cotangent, f(a, x, ...)>, which is linear in the cotangent and in each linear
argument. Its gradient in the cotangent is f, and its gradient in an argument is a `Transpose`.
A JVP of either replaces one value by its tangent, and a transposition takes the gradient in
another value instead. Neither gives a new kind of operation, so every order of derivative exists.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxcb._autodiff.approximation import Curvature, second_derivative
from jaxcb._autodiff.rule import (
    CodeRule,
    Derivative,
    DirectRule,
    Point,
    by_direct_rule,
    declared,
)
from jaxcb._autodiff.rule_builder import RuleBuilder
from jaxcb._autodiff.values import Values, add_up, conform, inexact, zeros
from jaxcb._model.nodes import NONE, Group, Node, Static
from jaxcb._model.operation import Port
from jaxcb._model.parameters import arrange
from jaxcb._primitive import primitive
from jaxcb._tracing.arguments import Argument
from jaxcb._tracing.declaration import Declaration
from jaxcb._tracing.origin import Origin, TracedCall
from jaxcb._tracing.trace import trace_call


class TransposeRule(CodeRule, DirectRule):
    kind = "transpose"
    rank = 0

    def fitted_to(self, owner: Declaration) -> Self:
        if self.callback is None:
            return self
        locks = (*self.callback.callee.locks, *owner.callee.locks)
        return dataclasses.replace(self, callback=self.callback.with_callee(locks=locks))

    def covered(self, origin: Origin) -> list[Argument]:
        return self._named_or_first(origin)

    def tangents(self, point: Point, tangents: Values) -> Values:
        operands = dict(enumerate(point.operands))
        call, operands = self.along(point.call, operands, tangents, point.batch_rank)
        return _apply(call, operands, point.batch_rank)

    def along(
        self, call: TracedCall, operands: Values, direction: Values, batch_rank: int
    ) -> tuple[TracedCall, Values]:
        """The call with a direction in place of the linear arguments, and zero for their rest.

        That rest includes defaults and integers, which have no tangent but would add their value.
        """
        covered = self.covered(call.origin)
        call = _with_zero_defaults(call, [a for a in covered if a.passing == "default"])
        at_zero = operands | self.zeros(call, batch_rank)
        integers = [i for a in covered for i in a.operands if not call.operands[i].is_inexact]
        if integers:
            at_zero |= _without_constant_terms(call, at_zero, integers, batch_rank)
        return call, at_zero | direction

    def zeros(self, call: TracedCall, batch_rank: int) -> Values:
        return {i: zeros(call.operands[i], batch_rank) for i in self.covered_operands(call)}

    def bind_transpose(
        self, call: TracedCall, operands: Values, cotangents: Values, batch_rank: int
    ) -> Values:
        """The cotangents of the linear operands, as an operation that has derivatives itself."""
        transpose = Transpose(call, self, tuple(cotangents))
        others = [operands[index] for index in transpose.others]
        values = primitive.bind(transpose, [*others, *cotangents.values()], batch_rank)
        return dict(zip(transpose.linear, values, strict=True))

    def run(self, call: TracedCall, others: Values, cotangents: Values, batch_rank: int) -> Values:
        """Calls the rule's code. `others` are the operands that it does not declare linear."""
        builder = RuleBuilder(call, self, batch_rank)
        linear, linear_operands = self.covered(call.origin), self.covered_operands(call)
        cotangent = builder.cotangent(cotangents)

        def structure(of: Callable[[Argument], Node]) -> Node:
            parts = tuple(of(a) if a.is_traced or a.operands else NONE for a in linear)
            return Group(parts, tuple(a.name for a in linear)) if self.is_joint else parts[0]

        if (callback := self.callback) is not None:
            positional, keywords = self._like_function(builder, others, cotangent)
            positional, keywords = arrange(self.code.parameters.public, positional, keywords)
            return builder.trace(
                lambda *args, **kwargs: trace_call(callback, None, args, kwargs),
                positional,
                keywords,
                structure(lambda argument: argument.node),
                {index: call.operands[index] for index in linear_operands},
            )

        prefix = "out." if self.is_joint else "the cotangent of "
        out = structure(lambda argument: builder.outputs(argument.node, call.operands, prefix))
        is_inplace = tuple(port.donor for port in call.results) == linear_operands
        if is_inplace and not self.code.parameters.takes_out:
            cotangent = builder.in_place(cotangent)
        return builder.run(*self._like_function(builder, others, cotangent), out)

    def _like_function(
        self, builder: RuleBuilder, others: Values, cotangent: Node
    ) -> tuple[list[Node], dict[str, Node]]:
        """The function's own arguments, with the cotangent in place of the linear ones."""
        origin, parameters = builder.call.origin, self.code.parameters
        linear = {argument.name for argument in self.covered(origin)}
        first = next(a for a in origin.arguments if a.name in linear and a.is_traced)
        passed: list[tuple[Argument, Node]] = []
        keywords: dict[str, Node] = {}
        for argument in origin.arguments:
            if argument is first:
                passed.append((argument, cotangent))
            elif argument.constant is not None and self.names(argument.name):
                keywords[argument.name] = argument.constant
            elif argument.name not in linear and argument.passing != "default":
                passed.append((argument, builder.primal(argument, others)))

        # The rule may leave out the static arguments that it has no use for.
        for kept in (passed, [pair for pair in passed if not pair[0].is_static]):
            positional = [node for argument, node in kept if argument.passing == "position"]
            named = keywords | {a.name: node for a, node in kept if a.passing == "keyword"}
            try:
                arrange(parameters.public, positional, named)
            except TypeError:
                continue
            return positional, named
        names = ", ".join("cotangent" if a is first else a.name for a, _ in passed)
        raise TypeError(
            f"{builder.name}: the rule's parameters {parameters.signature} do not fit the call. "
            f"Take ({names}, out)."
        )


@dataclass(frozen=True)
class Transpose(Derivative):
    """The transpose of a call in the arguments that `rule` declares linear.

    Its operands are the call's other operands, and then the cotangents of the results `live`.
    """

    call: TracedCall
    rule: TransposeRule
    live: tuple[int, ...]

    def __str__(self) -> str:
        return f"transpose({self.call})"

    @functools.cached_property
    def linear(self) -> tuple[int, ...]:
        return self.rule.covered_operands(self.call)

    @functools.cached_property
    def others(self) -> tuple[int, ...]:
        linear = set(self.linear)
        return tuple(index for index in range(len(self.call.operands)) if index not in linear)

    @property
    def results(self) -> tuple[Port, ...]:
        return tuple(self.call.operands[index] for index in self.linear)

    def expand(self, operands: Sequence[jax.Array], batch_rank: int) -> Sequence[jax.Array]:
        others, cotangents = self._split(dict(enumerate(operands)))
        values = self.rule.run(self.call, others, cotangents, batch_rank)
        values = conform(values, operands, batch_rank)
        return [values[index] for index in self.linear]

    def jvp(self, operands: Sequence[jax.Array], tangents: Values, batch_rank: int) -> Values:
        call, own_rule = self.call, self.rule
        others, cotangents = self._split(dict(enumerate(operands)))
        other_tangents, cotangent_tangents = self._split(tangents)

        def contribution(rule: DirectRule | None, own: list[int]) -> Values:
            part = {index: other_tangents[index] for index in own}
            if rule is None:
                moved = {self.others.index(index): tangent for index, tangent in part.items()}
                of = Curvature(self, operands, batch_rank, first=self.linear)
                changes = second_derivative(of, moved, own)
                return {self.linear[position]: change for position, change in changes.items()}
            if isinstance(rule, TransposeRule):
                along, changed = rule.along(call, others, part, batch_rank)
                return own_rule.bind_transpose(along, changed, cotangents, batch_rank)

            # The derivative of f(a, u) in a is linear in u, and its transpose in u is wanted.
            def derivative(linear: Values) -> Values:
                values = [value for _, value in sorted((others | linear).items())]
                changes = rule.tangents(Point(call, values, batch_rank), part)
                return conform({i: changes[i] for i in cotangents}, operands, batch_rank)

            at_zero = conform(own_rule.zeros(call, batch_rank), operands, batch_rank)
            _, pullback = jax.vjp(derivative, at_zero)
            return dict(pullback(conform(cotangents, operands, batch_rank))[0])

        groups = by_direct_rule(call, list(other_tangents))
        parts = [contribution(*group) for group in groups.items()]
        if cotangent_tangents:
            parts.append(own_rule.bind_transpose(call, others, cotangent_tangents, batch_rank))
        total = add_up(parts)
        return {position: total[index] for position, index in enumerate(self.linear)}

    def transpose(
        self, known: Values, unknown: list[int], cotangents: Values, batch_rank: int
    ) -> Values:
        call, others, linear = self.call, self.others, self.linear
        operands, known_cotangents = self._split(known)
        given = {linear[position]: value for position, value in cotangents.items()}
        call, operands = self.rule.along(call, operands, given, batch_rank)
        if min(unknown) >= len(others):
            results = _apply(call, operands, batch_rank)
            return {p: results[self.live[p - len(others)]] for p in unknown}
        wanted = [others[position] for position in unknown if position < len(others)]
        if len(wanted) < len(unknown):
            raise _not_linear(call, [*wanted, *linear])
        values = transpose_call(call, operands, wanted, known_cotangents, batch_rank)
        return {position: values[others[position]] for position in unknown}

    def _split(self, by_position: Values) -> tuple[Values, Values]:
        """Divides values for some of its operands into the call's operands, and cotangents."""
        others = self.others
        return (
            {others[p]: value for p, value in by_position.items() if p < len(others)},
            {self.live[p - len(others)]: v for p, v in by_position.items() if p >= len(others)},
        )


def transpose_call(
    call: TracedCall, known: Values, unknown: list[int], cotangents: Values, batch_rank: int
) -> Values:
    for rule in declared(call.origin, TransposeRule):
        if set(unknown) <= set(rule.covered_operands(call)):
            return rule.bind_transpose(call, known, cotangents, batch_rank)
    raise _not_linear(call, unknown)


def _with_zero_defaults(call: TracedCall, defaults: Sequence[Argument]) -> TracedCall:
    changed = {}
    for argument in defaults:
        assert argument.constant is not None
        value = argument.constant.value
        if any(np.any(leaf) for leaf in jax.tree.leaves(value) if _is_numeric(leaf)):
            zero = jax.tree.map(lambda leaf: _zero_like(leaf) if _is_numeric(leaf) else leaf, value)
            changed[argument.name] = Static(zero)
    if not changed:
        return call
    arguments = tuple(
        dataclasses.replace(a, constant=changed.get(a.name, a.constant))
        for a in call.origin.arguments
    )
    return dataclasses.replace(
        call,
        keywords=(*call.keywords, *changed.items()),
        origin=dataclasses.replace(call.origin, arguments=arguments),
    )


def _is_numeric(value: object) -> bool:
    return isinstance(value, int | float | complex | np.generic | np.ndarray)


def _zero_like(value: Any) -> Any:
    return np.zeros_like(value) if isinstance(value, np.ndarray) else type(value)(0)


def _without_constant_terms(
    call: TracedCall, at_zero: Values, integers: Sequence[int], batch_rank: int
) -> Values:
    """Zeroes integers that are terms of a sum, and keeps those that are indices or counts.

    One call tells them apart: only with terms is the result nonzero when all else linear is zero.
    """
    # An operand that is being transposed has no value, and the call is linear in it.
    point = {
        i: jax.lax.stop_gradient(at_zero[i]) if i in at_zero else 1 + zeros(port, batch_rank)
        for i, port in enumerate(call.operands)
    }
    are_terms = functools.reduce(
        operator.or_,
        (
            jnp.any(jnp.abs(result) > 0, range(batch_rank, result.ndim))
            for result in _apply(call, point, batch_rank).values()
        ),
    )

    def neutral(value: jax.Array) -> jax.Array:
        condition = jnp.expand_dims(are_terms, range(batch_rank, value.ndim))
        return jnp.where(condition, jnp.zeros((), value.dtype), value)

    return {index: neutral(at_zero[index]) for index in integers}


def _apply(call: TracedCall, operands: Values, batch_rank: int) -> Values:
    results = primitive.bind(call, [operands[i] for i in range(len(call.operands))], batch_rank)
    return {index: results[index] for index in inexact(call.results)}


def _not_linear(call: TracedCall, operands: Sequence[int]) -> TypeError:
    names = call.origin.names(operands)
    wrt = names[0] if len(names) == 1 else tuple(names)
    return TypeError(
        f"{call}: cannot transpose it in {', '.join(names)}, since it is not declared linear "
        f"there. If it is, add {call}.def_transpose(rule, wrt={wrt!r})."
    )
