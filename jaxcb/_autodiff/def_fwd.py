"""`def_fwd`: a forward pass that leaves a residual for the rules."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import jax

from jaxcb._autodiff.rule import CodeRule, ForwardPass, Point, Rule, declared
from jaxcb._autodiff.values import conform
from jaxcb._model.operation import Call, Port
from jaxcb._model.parameters import Label
from jaxcb._primitive import primitive
from jaxcb._residuals import calls
from jaxcb._residuals.calls import SavedTicket
from jaxcb._residuals.store import ResidualStore
from jaxcb._tracing.arguments import Argument
from jaxcb._tracing.declaration import Declaration
from jaxcb._tracing.origin import Origin, TracedCall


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
        own = dataclasses.replace(
            own,
            callee=own.callee.for_rule(
                self.kind, copies_inputs=own.callee.copies_inputs or self.copy_inputs is True
            ),
            operands=tuple(
                dataclasses.replace(port, copied=port.copied or index in named)
                for index, port in enumerate(own.operands)
            ),
        )
        # One store for all, so that what an older `def_fwd` has left goes with the next gradient.
        return calls.making(own, [self, *declared(call.origin, ForwardRule)][-1].store)


def declared_beside(rule: Rule, origin: Origin) -> ForwardRule | None:
    """The `def_fwd` whose residual a rule takes.

    Declarations come in sets, and a new set begins when something is declared again. A rule belongs
    to the `def_fwd` of its set, or else to the one before. One that has a set to itself replaces
    the one before.
    """
    sets: list[dict[object, Rule]] = []
    for other in reversed(origin.rules.newest_first if origin.rules else ()):
        if isinstance(other, ForwardRule) or other.names("residual"):
            if not sets or (other.kind, other.wrt) in sets[-1]:
                sets.append({})
            sets[-1][other.kind, other.wrt] = other
    found, is_past_rule = None, False
    for rules in sets:
        for forward in (other for other in rules.values() if isinstance(other, ForwardRule)):
            if found and is_past_rule and len(rules) > 1:
                return found
            found = forward
        is_past_rule |= rule in rules.values()
    return found


class _Token:
    """Stands for one traced forward pass, in all the copies that JAX makes of its equation."""


#: The forward passes whose residual a transposition has asked for since they were traced.
_required: weakref.WeakSet[_Token] = weakref.WeakSet()


@dataclass(frozen=True)
class Forward(ForwardPass):
    """The forward pass of a `def_fwd`. It gives the call's results, and then a ticket."""

    call: TracedCall
    rule: ForwardRule
    #: Set if only a rule of the other mode would take the residual. `jax.linear_transpose` can
    #: still choose that mode, after this has been traced and before it is lowered.
    optional: _Token | None = None

    def __str__(self) -> str:
        return f"fwd({self.call})"

    @property
    def results(self) -> tuple[Port, ...]:
        return calls.with_ticket(self.call.results)

    def on_demand(self) -> Forward:
        return dataclasses.replace(self, optional=_Token())

    def require(self) -> None:
        if self.optional:
            _required.add(self.optional)

    def expand(self, operands: Sequence[jax.Array], batch_rank: int) -> Sequence[jax.Array]:
        own = self.rule.call_for(self.call)
        if self.optional is None or self.optional in _required:
            return primitive.bind(own, operands, batch_rank)
        deferred = conform({0: calls.deferred_ticket(own, batch_rank)}, operands, batch_rank)
        return [*primitive.bind(self.call, operands, batch_rank), deferred[0]]


def residual_at(point: Point, rule: Rule) -> SavedTicket | None:
    """The ticket for a rule at a point, or None if the rule takes no residual."""
    own, made = point.passes.get(rule), point.forward_pass
    if not (isinstance(own, Forward) and isinstance(made, Forward)):
        return None
    forward = own.rule.call_for(point.call)
    issuer = forward if own.rule is made.rule else made.rule.call_for(point.call)
    return SavedTicket(forward, issuer, point.outputs(made)[-1])
