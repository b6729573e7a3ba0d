"""`def_fwd`: a forward pass that leaves a residual for the rules."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import jax

from jaxcb._autodiff.rule import CodeRule, ForwardPass
from jaxcb._model.nodes import Static
from jaxcb._model.operation import Call, MakesResidual, Port
from jaxcb._model.parameters import Label
from jaxcb._primitive import primitive
from jaxcb._runtime.residuals import TICKET_DTYPE, TICKET_SHAPE, ResidualStore
from jaxcb._tracing.arguments import Argument
from jaxcb._tracing.declaration import Declaration
from jaxcb._tracing.origin import Origin, TracedCall

TICKET = Port("the residual's ticket", TICKET_SHAPE, TICKET_DTYPE)


@dataclass(frozen=True, eq=False, kw_only=True)
class ForwardRule(CodeRule):
    kind = "fwd"
    rank = 0

    #: As the user gave it, until `fitted_to` has turned names into labels.
    copy_inputs: bool | tuple[Label, ...]
    store: ResidualStore = field(default_factory=ResidualStore)

    def fitted_to(self, owner: Declaration) -> Self:
        self._require_plain_function(owner)
        if isinstance(self.copy_inputs, bool):
            return self
        labels = owner.parameters.resolve(f"{owner.name}.def_fwd", "copy_inputs", self.copy_inputs)
        return dataclasses.replace(self, copy_inputs=labels)

    def covered(self, origin: Origin) -> list[Argument]:
        return []

    def call_for(self, call: TracedCall) -> Call:
        labels = () if isinstance(self.copy_inputs, bool) else self.copy_inputs
        named = {i for a in call.origin.primals if a.is_in(labels) for i in a.operands}
        own = call.run_by(self.code)
        return dataclasses.replace(
            own,
            callee=dataclasses.replace(
                own.callee,
                name=f"{call}.def_fwd",
                copies_inputs=own.callee.copies_inputs or self.copy_inputs is True,
            ),
            operands=tuple(
                dataclasses.replace(port, copied=port.copied or index in named)
                for index, port in enumerate(own.operands)
            ),
            results=(*own.results, TICKET),
            residual=MakesResidual(Static(self.store)),
        )


@dataclass(frozen=True)
class Forward(ForwardPass):
    """The call's results, and a ticket for the residual."""

    call: TracedCall
    rule: ForwardRule

    def __str__(self) -> str:
        return f"fwd({self.call})"

    @property
    def results(self) -> tuple[Port, ...]:
        return (*self.call.results, TICKET)

    def expand(self, operands: Sequence[jax.Array], batch_rank: int) -> Sequence[jax.Array]:
        return primitive.bind(self.rule.call_for(self.call), operands, batch_rank)
