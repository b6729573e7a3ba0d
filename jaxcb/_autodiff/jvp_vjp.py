"""`def_jvp` and `def_vjp`: one mode each, as code that runs on XLA's buffers."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from inspect import Parameter
from typing import ClassVar, Self

from jaxcb._autodiff.def_fwd import Forward, declared_beside, residual_at
from jaxcb._autodiff.rule import CodeRule, DeferredRule, Point
from jaxcb._autodiff.rule_builder import RuleBuilder
from jaxcb._autodiff.values import Values
from jaxcb._model.nodes import Node, Static
from jaxcb._model.parameters import Label
from jaxcb._residuals import calls
from jaxcb._tracing.declaration import Declaration
from jaxcb._tracing.origin import TracedCall


@dataclass(frozen=True, eq=False, kw_only=True)
class _OneModeRule(CodeRule, DeferredRule):
    rank = 3
    expected: ClassVar[str]

    #: As the user gave it, until `fitted_to` has turned names into labels.
    needs: tuple[Label, ...] | None = None

    def fitted_to(self, owner: Declaration) -> Self:
        self._check_parameters(owner, self.expected, "residual")
        if self.needs is None:
            return self
        labels = owner.parameters.resolve(f"{owner.name}.def_{self.kind}", "needs", self.needs)
        return dataclasses.replace(self, needs=labels)

    def forward_pass(self, call: TracedCall) -> Forward | None:
        if not self.names("residual"):
            return None
        name = f"{call}.def_{self.kind}"
        if rule := declared_beside(self, call.origin):
            if self.code.options:
                raise TypeError(
                    f"{name}: the rule is a callback, which cannot take a residual. Give a plain "
                    "Python function."
                )
            return Forward(call, rule)
        is_static = any(a.name == "residual" and a.is_static for a in call.origin.arguments)
        if is_static or self.code.parameters.named["residual"].default is not Parameter.empty:
            return None
        raise TypeError(
            f"{name}: the rule has a parameter `residual`, but nothing makes one. Add "
            f"{call}.def_fwd, or remove the parameter."
        )

    def _run(self, builder: RuleBuilder, point: Point, positional: list[Node], out: Node) -> Values:
        keywords = builder.keywords(point)
        residual = residual_at(point, self)
        if residual is None:
            return builder.run(positional, keywords, out)
        keywords["residual"] = Static(calls.Residual)
        return builder.run_with_residual(positional, keywords, out, point, residual)


class JvpRule(_OneModeRule):
    kind = "jvp"
    modes = ("forward",)
    expected = "(primals, tangents, out)"

    def push_forward(self, point: Point, tangents: Values, live: Sequence[int]) -> Values:
        call = point.call
        builder = RuleBuilder(call, self, point.batch_rank)
        arguments = [builder.primals(point, self.reads), builder.tangents(tangents)]
        out = builder.outputs(call.origin.returned, call.results, "out", set(live))
        return self._run(builder, point, arguments, out)


class VjpRule(_OneModeRule):
    kind = "vjp"
    modes = ("reverse",)
    expected = "(primals, cotangent, out)"

    def pull_back(self, point: Point, cotangents: Values, wanted: Sequence[int]) -> Values:
        ports, chosen = point.call.operands, set(wanted)
        builder = RuleBuilder(point.call, self, point.batch_rank)
        arguments = [builder.primals(point, self.reads), builder.cotangent(cotangents)]
        out = builder.over_covered(lambda node: builder.outputs(node, ports, "out.", chosen))
        return self._run(builder, point, arguments, out)
