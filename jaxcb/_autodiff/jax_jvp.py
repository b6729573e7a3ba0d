"""`def_jax_jvp`: the tangent as JAX code."""

from __future__ import annotations

from typing import Any, Self

from jaxcb._autodiff.rule import CodeRule, DirectRule, Point
from jaxcb._autodiff.rule_builder import RuleBuilder
from jaxcb._autodiff.values import Values, inexact
from jaxcb._model.parameters import arrange
from jaxcb._tracing.declaration import Declaration


class JaxJvpRule(CodeRule, DirectRule):
    kind = "jax_jvp"
    rank = 1
    is_jax_code = True

    def fitted_to(self, owner: Declaration) -> Self:
        if self.callback or self.code.parameters.requires_out:
            raise TypeError(
                f"{owner.name}.def_jax_jvp: the rule writes into a buffer, but must be JAX code "
                "that takes (primals, tangents) and returns the tangent. For NumPy code, use "
                "def_jvp."
            )
        self._check_parameters(owner, "(primals, tangents)")
        return self

    def tangents(self, point: Point, tangents: Values) -> Values:
        call = point.call
        builder = RuleBuilder(call, self, point.batch_rank)
        positional, keywords = arrange(
            self.code.parameters.signature,
            [builder.primals(point), builder.tangents(tangents)],
            builder.keywords(point),
        )
        function: Any = self.code.function.get()
        expected = {index: call.results[index] for index in inexact(call.results)}
        # A tangent may leave broadcasting to us, as it can in JAX's own arithmetic.
        return builder.trace(
            function, positional, keywords, call.origin.returned, expected, broadcasts_scalars=True
        )
