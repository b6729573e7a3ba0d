"""The calls that make and take a residual, and where the ticket stands among their ports."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from jaxcb._base.fingerprints import fingerprint
from jaxcb._model import nodes
from jaxcb._model.functions import PythonFunction
from jaxcb._model.nodes import Static
from jaxcb._model.operation import LOOPED_METHODS, Call, Callee, Port, ResidualRole
from jaxcb._primitive import primitive
from jaxcb._residuals import tickets
from jaxcb._residuals.store import ResidualStore
from jaxcb._residuals.tickets import CallStamp


class Residual:
    """As a static value, stands for the residual in a rule's arguments."""


class NoResidual(enum.Enum):
    """Why a rule has no residual to work with."""

    #: JAX has put zeros for the ticket, as in a branch that was not taken. The rule gives zeros.
    UNASKED = enum.auto()
    #: The forward pass has failed under `nan_on`, or was another call's. The rule gives NaN.
    FAILED = enum.auto()
    #: The plain function has run, and the rule is to run `def_fwd`.
    DEFERRED = enum.auto()


_DEFER = PythonFunction(lambda: NoResidual.DEFERRED)


@dataclass(frozen=True)
class MakesResidual(ResidualRole):
    """Marks a call of `def_fwd`. Its last result is a ticket."""

    store: Static
    stamp: CallStamp = field(repr=False)

    def weakened(self) -> Self:
        return dataclasses.replace(self, store=nodes.weak_static(self.store.value))

    def for_worker(self) -> Self:
        return dataclasses.replace(self, store=nodes.NONE)


@dataclass(frozen=True)
class TakesResidual(ResidualRole):
    """Marks a call of a rule. Its last operand is a ticket."""

    #: Computes a residual that is missing, from the rule's operands at `primals`.
    forward: Call
    primals: tuple[int, ...]
    #: Of the call that has issued the ticket. It is another's if the rules have several `def_fwd`.
    issuer: CallStamp = field(repr=False)

    def weakened(self) -> Self:
        return dataclasses.replace(self, forward=self.forward.for_eager_program())

    def for_worker(self) -> Self:
        return dataclasses.replace(self, forward=self.forward.for_worker())


def maker_of(call: Call) -> MakesResidual:
    role = call.residual
    role = role.forward.residual if isinstance(role, TakesResidual) else role
    assert isinstance(role, MakesResidual)
    return role


def with_ticket(results: Sequence[Port]) -> tuple[Port, ...]:
    return (*results, tickets.PORT)


def making(call: Call, store: ResidualStore) -> Call:
    """The call of a `def_fwd`, with a ticket as one more result."""
    seen = call.at_compute_precision()
    key = seen.for_eager_program()
    with store.guard:
        if (stamp := store.stamps.get(key)) is None:
            signature = fingerprint(seen) % 2**31 | 1
            stamp = store.stamps[key] = CallStamp(signature, hash((key, store)) % 2**31)
    role = MakesResidual(Static(store), stamp)
    return dataclasses.replace(call, results=with_ticket(call.results), residual=role)


def deferred_ticket(forward: Call, batch_rank: int) -> jax.Array:
    """Makes a rule compute the residual itself, and keep it.

    It is issued at run time, so that a later gradient, for which the function's state may have
    changed, does not get the same one. XLA drops the call if no rule takes the ticket.
    """
    call = Call(
        callee=Callee(forward.callee.name, _DEFER, "numpy", "sequential", None, False, locks=()),
        operands=(),
        results=with_ticket(()),
        positional=(),
        keywords=(),
        out=None,
        x64=forward.x64,
        residual=forward.residual,
    )
    return jnp.expand_dims(primitive.bind(call, [], 0)[0], range(batch_rank))


class SavedTicket(NamedTuple):
    """The ticket that a forward pass has left for a rule, and the calls behind it."""

    #: The call that can make the rule's residual again, and the one that has run.
    forward: Call
    issuer: Call
    ticket: jax.Array


def bind_rule(
    rule: Call,
    operands: Sequence[jax.Array],
    saved: SavedTicket,
    primals: tuple[int, ...],
    direction_axes: Sequence[int],
) -> list[jax.Array]:
    """Binds a rule's call, with the ticket as one more operand.

    `direction_axes` are the batch axes that the forward pass lacked, such as `jacrev`'s. The
    handler loops over those, so that the rule sees the batch that its residual was made for.
    """
    role, ticket = TakesResidual(saved.forward, primals, maker_of(saved.issuer).stamp), saved.ticket
    axes = list(range(ticket.ndim - 1))
    looped = () if rule.callee.vmap_method in LOOPED_METHODS else direction_axes
    order = sorted(axes, key=lambda axis: axis not in looped)
    call = dataclasses.replace(
        rule, operands=with_ticket(rule.operands), residual=role, looped_axes=len(looped)
    )
    if order == axes:  # Outside jit, moving no axis would still copy.
        return primitive.bind(call, [*operands, ticket], len(axes))
    values = [jnp.moveaxis(value, order, axes) for value in (*operands, ticket)]
    return [jnp.moveaxis(result, axes, order) for result in primitive.bind(call, values, len(axes))]
