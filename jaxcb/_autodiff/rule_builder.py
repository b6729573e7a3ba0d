"""Builds one call of a rule's code, from the values of the call that it differentiates."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxcb._autodiff.rule import CodeRule, Point
from jaxcb._autodiff.values import Values, zeros
from jaxcb._base import dtypes
from jaxcb._model import nodes
from jaxcb._model.nodes import NONE, Node, Operand, Output
from jaxcb._model.operation import Call, Port
from jaxcb._primitive import primitive
from jaxcb._primitive.batching import map_elements
from jaxcb._residuals import calls
from jaxcb._tracing.arguments import Argument
from jaxcb._tracing.origin import TracedCall


class RuleBuilder:
    """Collects the operands and results of one call of a rule."""

    def __init__(self, call: TracedCall, rule: CodeRule, batch_rank: int) -> None:
        self.call, self.rule = call, rule
        self.name = f"{call}.def_{rule.kind}"
        self._batch_rank = batch_rank
        self._operands: list[Port] = []
        self._values: list[jax.Array] = []
        self._results: list[Port] = []
        #: For each of the rule's results, the function's operand or result that it belongs to.
        self._meanings: list[int] = []
        #: Where each of the function's operands is among the rule's.
        self._primal_places: dict[int, int] = {}

    def primal(self, argument: Argument, values: Values, prefix: str = "") -> Node:
        def operand(index: int) -> Node:
            self._primal_places[index] = len(self._values)
            return self._operand(self.call.operands[index], prefix, values[index])

        return argument.constant or nodes.substitute(argument.node, operand)

    def primals(self, point: Point, reads: Callable[[Argument], bool] = lambda _: True) -> Node:
        origin, values = self.call.origin, dict(enumerate(point.operands))
        return origin.over_primals(
            [self.primal(a, values, "primals.") if reads(a) else NONE for a in origin.primals]
        )

    def tangents(self, values: Values) -> Node:
        ports = self.call.operands
        return self.over_covered(lambda node: self._linear(node, ports, "tangents.", values))

    def cotangent(self, values: Values) -> Node:
        conjugated = {index: self._conjugate(value) for index, value in values.items()}
        return self._linear(
            self.call.origin.returned, self.call.results, "the cotangent of ", conjugated
        )

    def over_covered(self, of: Callable[[Node], Node]) -> Node:
        """A tuple over the traced arguments, with None for those that the rule does not cover."""
        origin = self.call.origin
        covered = {argument.name for argument in self.rule.covered(origin) if argument.operands}
        return origin.over_primals(
            [of(argument.node) if argument.name in covered else NONE for argument in origin.primals]
        )

    def keywords(self, point: Point) -> dict[str, Node]:
        origin = self.call.origin
        keywords = {
            argument.name: argument.node
            for argument in origin.arguments
            if argument.is_static and self.rule.names(argument.name)
        }
        if self.rule.names("result") and "result" not in keywords:
            keywords["result"] = nodes.substitute(
                origin.returned,
                lambda i: self._operand(self.call.results[i], "the value of ", point.results[i]),
            )
        return keywords

    def outputs(
        self, node: Node, ports: Sequence[Port], prefix: str, wanted: Collection[int] | None = None
    ) -> Node:
        def output(index: int) -> Node:
            port, is_wanted = ports[index], wanted is None or index in wanted
            if not port.is_inexact or (self.rule.symbolic_zeros and not is_wanted):
                return NONE
            if prefix == "out":
                name = port.name if port.name.startswith("out") else f"out ({port.name})"
            else:
                name = prefix + port.name
            self._results.append(
                dataclasses.replace(port, name=name, donor=None, wanted=is_wanted, copied=False)
            )
            self._meanings.append(index)
            return Output(len(self._results) - 1)

        return nodes.substitute(node, output)

    def in_place(self, cotangent: Node) -> Node:
        """Makes the results overwrite the cotangent, as the function overwrites its argument."""
        donors = [leaf.index for leaf in nodes.leaves(cotangent)]
        if len(donors) != len(self._results):
            return cotangent
        self._results = [
            dataclasses.replace(port, donor=donor)
            for port, donor in zip(self._results, donors, strict=True)
        ]
        return nodes.substitute(cotangent, lambda index: Output(donors.index(index)))

    def run(self, positional: Sequence[Node], keywords: dict[str, Node], out: Node) -> Values:
        """Calls a rule that is written for buffers, through the handler."""
        call = self._call(positional, keywords, out)
        return self._by_meaning(primitive.bind(call, self._values, self._batch_rank))

    def run_with_residual(
        self,
        positional: Sequence[Node],
        keywords: dict[str, Node],
        out: Node,
        point: Point,
        saved: calls.SavedTicket,
    ) -> Values:
        for index, port in enumerate(self.call.operands):
            if index not in self._primal_places:
                self._primal_places[index] = len(self._values)
                self._operand(port, "primals.", point.operands[index])
        places = tuple(place for _, place in sorted(self._primal_places.items()))
        call = self._call(positional, keywords, out)
        return self._by_meaning(
            calls.bind_rule(call, self._values, saved, places, point.direction_axes)
        )

    def _call(self, positional: Sequence[Node], keywords: dict[str, Node], out: Node) -> Call:
        call = Call(
            callee=self.call.callee.for_rule(self.rule.kind),
            operands=tuple(self._operands),
            results=tuple(self._results),
            positional=tuple(positional),
            keywords=tuple(keywords.items()),
            out=out,
            x64=self.call.x64,
        )
        return call.run_by(self.rule.code)

    def _by_meaning(self, results: Sequence[jax.Array]) -> Values:
        return dict(zip(self._meanings, map(self._conjugate, results), strict=True))

    def trace(
        self,
        function: Callable[..., Any],
        positional: Sequence[Node],
        keywords: dict[str, Node],
        returned: Node,
        expected: dict[int, Port],
        *,
        broadcasts_scalars: bool = False,
    ) -> Values:
        """Calls a rule that is JAX code, on one batch element at a time."""

        def apply(values: Sequence[jax.Array]) -> list[jax.Array]:
            value = function(
                *(nodes.realize(node, values) for node in positional),
                **{name: nodes.realize(node, values) for name, node in keywords.items()},
            )
            try:
                parts = dict(nodes.match(returned, value))
            except ValueError as error:
                raise TypeError(
                    f"{self.name} returned the wrong structure ({error}). Return one value for "
                    f"each of {', '.join(port.name for port in expected.values())}, and no more."
                ) from None
            return [
                self._conform(parts[index], port, broadcasts_scalars)
                for index, port in expected.items()
            ]

        results = map_elements(apply, self._values, self._batch_rank)
        return dict(zip(expected, map(self._conjugate, results), strict=True))

    def _conform(self, value: Any, port: Port, broadcasts_scalars: bool) -> jax.Array:
        found = type(value).__name__
        if hasattr(value, "dtype") or isinstance(value, int | float | complex):
            value = jnp.asarray(value)
            found = f"{value.dtype}{list(value.shape)}"
            fits = value.shape == port.shape or (broadcasts_scalars and value.ndim == 0)
            if fits and dtypes.holds_kind(port.dtype, value.dtype):
                return jnp.broadcast_to(value.astype(port.dtype), port.shape)
        raise TypeError(
            f"{self.name} returned {found} for {port.name}, which is "
            f"{port.dtype}{list(port.shape)}. Return a value of that type, and not the primal "
            "result too."
        )

    def _linear(self, node: Node, ports: Sequence[Port], prefix: str, values: Values) -> Node:
        def leaf(index: int) -> Node:
            port = ports[index]
            if not port.is_inexact or (self.rule.symbolic_zeros and index not in values):
                return NONE
            value = values[index] if index in values else zeros(port, self._batch_rank)
            return self._operand(port, prefix, value)

        return nodes.substitute(node, leaf)

    def _operand(self, port: Port, prefix: str, value: jax.Array) -> Node:
        self._operands.append(dataclasses.replace(port, name=prefix + port.name, donor=None))
        self._values.append(value)
        return Operand(len(self._values) - 1)

    def _conjugate(self, value: jax.Array) -> jax.Array:
        """The transpose of a map is `conj(adjoint(conj(cotangent)))`."""
        return jnp.conj(value) if self.rule.adjoint and dtypes.is_complex(value.dtype) else value
