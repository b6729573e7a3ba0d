"""The calls that make and take a residual, and where the ticket stands among their ports."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import jax
import jax.numpy as jnp

from jaxcb._base.fingerprints import fingerprint
from jaxcb._model import nodes
from jaxcb._model.nodes import Static
from jaxcb._model.operation import LOOPED_METHODS, Call, Port, ResidualRole
from jaxcb._primitive import primitive
from jaxcb._residuals import tickets
from jaxcb._residuals.store import ResidualStore
from jaxcb._residuals.tickets import Stamp


class Residual:
    """As a static value, stands for the residual in a rule's arguments."""


@dataclass(frozen=True)
class MakesResidual(ResidualRole):
    """Marks a call of `def_fwd`. Its last result is a ticket."""

    store: Static
    stamp: Stamp = field(repr=False)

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
    """The call, returning a residual for the store as well."""
    seen = call.at_compute_precision()
    stamp = Stamp(fingerprint(seen) % 2**31 | 1, hash((seen, store)) % 2**31)
    role = MakesResidual(Static(store), stamp)
    return dataclasses.replace(call, results=with_ticket(call.results), residual=role)


def deferred_ticket(forward: Call, batch_rank: int) -> jax.Array:
    """Makes a rule compute the residual itself, and keep it."""
    return jnp.expand_dims(tickets.for_no_residual(maker_of(forward).stamp), range(batch_rank))


def exchanged_ticket(ticket: jax.Array, issuer: Call, forward: Call) -> jax.Array:
    """For a rule that was declared beside another `def_fwd` than the one that has run."""
    was_issued = ticket[..., :1] == maker_of(issuer).stamp.signature
    return jnp.where(was_issued, deferred_ticket(forward, ticket.ndim - 1), 0)


def bind_rule(
    rule: Call,
    operands: Sequence[jax.Array],
    role: TakesResidual,
    ticket: jax.Array,
    direction_axes: Sequence[int],
) -> list[jax.Array]:
    """`direction_axes` are the batch axes that the forward pass lacked, such as `jacrev`'s.

    The handler loops over those, so that the rule sees the batch that its residual was made for.
    """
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
