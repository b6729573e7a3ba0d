"""`def_value_and_jacobian`: one call gives the result and a matrix, which JAX multiplies."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import jax
import jax.numpy as jnp

from jaxcb._autodiff.approximation import Curvature, second_derivative
from jaxcb._autodiff.rule import CodeRule, DirectRule, ForwardPass, Point
from jaxcb._autodiff.values import Values, add_up, inexact
from jaxcb._base import dtypes
from jaxcb._model import nodes
from jaxcb._model.nodes import NONE, Group, Node, Operand, Output
from jaxcb._model.operation import Call, Port
from jaxcb._primitive import primitive
from jaxcb._primitive.batching import map_elements
from jaxcb._tracing.arguments import Argument
from jaxcb._tracing.declaration import Declaration
from jaxcb._tracing.origin import Origin, TracedCall


class JacobianCodeRule(CodeRule):
    """Code that returns the result and its Jacobian, in whatever form."""

    kind = "value_and_jacobian"
    rank = 2

    def fitted_to(self, owner: Declaration) -> Self:
        self._require_plain_function(owner)
        if self.code.parameters.takes_out:
            raise TypeError(
                f"{owner.name}.def_value_and_jacobian: the rule has a parameter `out`. Remove it, "
                "and return (result, jacobian)."
            )
        return self

    def covered(self, origin: Origin) -> list[Argument]:
        return self._named_or_first(origin)


class ValueAndJacobianRule(JacobianCodeRule, DirectRule):
    def forward_pass(self, call: TracedCall) -> ValueAndJacobian:
        return ValueAndJacobian(call, self)

    def tangents(self, point: Point, tangents: Values) -> Values:
        call, operation = point.call, self.forward_pass(point.call)
        matrices = point.outputs(operation)[len(call.results) :]

        def product(result: int, operand: int, matrix: jax.Array) -> Values:
            def one(values: Sequence[jax.Array]) -> list[jax.Array]:
                tangent = values[1].astype(matrix.dtype)
                return [jnp.tensordot(values[0], tangent, tangent.ndim, precision="highest")]

            return {result: map_elements(one, [matrix, tangents[operand]], point.batch_rank)[0]}

        return add_up(
            product(result, operand, matrix)
            for (result, operand), matrix in zip(operation.blocks, matrices, strict=True)
            if operand in tangents
        )


@dataclass(frozen=True)
class ValueAndJacobian(ForwardPass):
    """The call's results, and then a block of the Jacobian for each of `blocks`."""

    call: TracedCall
    rule: ValueAndJacobianRule

    def __str__(self) -> str:
        return f"{self.call}.def_value_and_jacobian"

    @functools.cached_property
    def blocks(self) -> list[tuple[int, int]]:
        """Pairs of a result and an operand."""
        operands = self.rule.covered_operands(self.call)
        return [(result, operand) for result in inexact(self.call.results) for operand in operands]

    @functools.cached_property
    def results(self) -> tuple[Port, ...]:
        return (*returning(self.call).results, *(self._port(*block) for block in self.blocks))

    def _port(self, result: int, operand: int) -> Port:
        of, by = self.call.results[result], self.call.operands[operand]
        check_holomorphic(self.call, result, operand)
        return Port(f"the Jacobian of {of.name} in {by.name}", of.shape + by.shape, of.dtype)

    def expand(self, operands: Sequence[jax.Array], batch_rank: int) -> Sequence[jax.Array]:
        call, origin = self.call, self.call.origin
        places = {block: len(call.results) + place for place, block in enumerate(self.blocks)}
        covered = self.rule.covered(origin)

        def row(result: int) -> Node:
            def block(operand: int) -> Node:
                return Output(places[result, operand]) if (result, operand) in places else NONE

            parts = tuple(nodes.substitute(argument.node, block) for argument in covered)
            if not call.results[result].is_inexact:
                return NONE
            return Group(parts, tuple(a.name for a in covered)) if self.rule.is_joint else parts[0]

        own = dataclasses.replace(
            returning(call),
            callee=call.callee.for_rule(self.rule.kind),
            results=self.results,
            out=Group((origin.returned, nodes.substitute(origin.returned, row))),
        )
        return primitive.bind(own.run_by(self.rule.code), operands, batch_rank)

    def extra_tangents(self, point: Point, tangents: Values) -> Values:
        count = len(self.call.results)
        first, live = (
            [operand for _, operand in self.blocks],
            range(count, count + len(self.blocks)),
        )
        of = Curvature(self, point.operands, point.batch_rank, first, live)
        return second_derivative(of, tangents, list(tangents))


def returning(call: TracedCall) -> Call:
    """The call for code that returns every result, and updates no argument in place."""

    def read_only(node: Node) -> Node:
        if isinstance(node, Output):
            return Operand(call.results[node.index].donor or 0)
        if isinstance(node, nodes.Tree | Group):
            return dataclasses.replace(node, children=tuple(map(read_only, node.children)))
        return node

    return dataclasses.replace(
        call.without_origin(),
        results=tuple(dataclasses.replace(port, donor=None) for port in call.results),
        positional=tuple(map(read_only, call.positional)),
        keywords=tuple((name, read_only(node)) for name, node in call.keywords),
        out=call.origin.returned,
    )


def check_holomorphic(call: TracedCall, result: int, operand: int) -> None:
    of, by = call.results[result], call.operands[operand]
    if dtypes.is_complex(by.dtype) and not dtypes.is_complex(of.dtype):
        raise TypeError(
            f"{call}.def_value_and_jacobian: {of.name} is real and {by.name} is complex, so there "
            "is no holomorphic Jacobian. Use def_jvp and def_vjp, or pass the real and imaginary "
            "parts apart."
        )
