"""Exchanges a running call's residual for a ticket, and its ticket for a residual."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable
from typing import Any, NamedTuple, Protocol

from jaxcb import _core
from jaxcb._model.operation import Call
from jaxcb._residuals import tickets
from jaxcb._residuals.calls import NoResidual, TakesResidual, maker_of
from jaxcb._residuals.changes import HeldResidual
from jaxcb._residuals.store import Entry, ResidualStore
from jaxcb._residuals.tickets import CallStamp, Rows


class Claim(NamedTuple):
    """What the store has for a rule's ticket."""

    #: None if the residual has to be computed again.
    held: HeldResidual | None
    #: The elements of the call's batch that the program has asked for; None for all.
    rows: Rows | None
    #: Under which to keep a residual that is computed again.
    key: Hashable = None
    #: If several forward passes have made the batch, and all their residuals are there.
    parts: tuple[Claim, ...] = ()


def ticket_port(call: Call) -> int:
    if isinstance(call.residual, TakesResidual):
        return [port.name for port in call.operands].index(tickets.PORT.name)
    return len(call.operands) + len(call.results) - 1


class Ports(Protocol):
    """The buffers of one call. `_core` has these for the call that is running."""

    def port_shape(self, port: int, /) -> tuple[int, ...]: ...
    def read_port(self, port: int, /) -> bytes: ...
    def fill_port(self, port: int, pattern: bytes) -> None: ...


class Exchange(Protocol):
    """What the wrappers of `def_fwd` and of a rule need. An executor's worker has its own."""

    def make_room(self) -> None: ...
    def hold(self, box: list[Any]) -> HeldResidual: ...
    def deposit(self, held: HeldResidual) -> None: ...
    def withdraw(self) -> Claim | NoResidual: ...
    def replace(self, claim: Claim, held: HeldResidual) -> None: ...


class StoreExchange:
    """The exchange with this process's store. Use it on the handler's thread."""

    def __init__(self, call: Call, *, on_gpu: bool) -> None:
        role, self._maker, self._on_gpu = call.residual, maker_of(call), on_gpu
        self.is_rule = isinstance(role, TakesResidual)
        self._primals = role.primals if isinstance(role, TakesResidual) else ()
        self._issuer = role.issuer if isinstance(role, TakesResidual) else self._maker.stamp
        self._port = ticket_port(call)

    def make_room(self) -> None:
        self._store.make_room(*_core.current_run())

    def hold(self, box: list[Any]) -> HeldResidual:
        """Call it on the thread that has made the residual, before a later call can change it."""
        return HeldResidual(box, self._store.inboxes)

    def deposit(self, held: HeldResidual, ports: Ports = _core) -> None:
        run, device = _core.current_run()
        source = self._source(ports, device)
        entry = None if held.value is NoResidual.DEFERRED else Entry(held, source)
        serial = self._store.deposit(run, device, entry)
        ports.fill_port(self._port, tickets.issue(self._issuer, run, serial, source[1]))

    def withdraw(self, ports: Ports = _core) -> Claim | NoResidual:
        data, device = ports.read_port(self._port), _core.current_run()[1]
        own, rows = tickets.read(data, self._issuer)
        if not own:
            return NoResidual.FAILED if data.strip(b"\0") else NoResidual.UNASKED
        store, source, parts = self._store, self._source(ports, device), []
        for ticket, own_rows in own.items():
            if not ticket.is_local:
                self.make_room()  # This process may never see a forward pass of its own.
            elif self._issuer is self._maker.stamp:
                entry = store.withdraw(ticket, device)
                if entry and entry.source == source and ticket.element == 0:
                    parts.append(Claim(entry.held, own_rows))
        if len(parts) == len(own):
            return parts[0] if len(parts) == 1 else Claim(None, rows, parts=tuple(parts))
        # Branches share the places of their saved values, so one ticket can meet other primals.
        digests = [hashlib.sha256(ports.read_port(port)).digest() for port in self._primals]
        key = (self._issuer, source, data, *digests)
        return Claim(store.find_recomputed(device, key), rows, key)

    def replace(self, claim: Claim, held: HeldResidual) -> None:
        if claim.key is not None:
            self._store.keep_recomputed(_core.current_run()[1], claim.key, held)
        elif claim.held is not None:  # The store's own has changed.
            claim.held.take_over(held)

    def _source(self, ports: Ports, device: int) -> tuple[CallStamp, tuple[int, ...], int | None]:
        batch_shape = ports.port_shape(self._port)[:-1]
        return self._maker.stamp, batch_shape, device if self._on_gpu else None

    @property
    def _store(self) -> ResidualStore:
        store: Any = self._maker.store.value
        return store or ResidualStore()  # Its callback is gone, and so is any use for it.
