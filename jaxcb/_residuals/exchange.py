"""Exchanges a running call's residual for a ticket, and its ticket for a residual."""

from __future__ import annotations

import enum
import hashlib
from collections.abc import Hashable
from typing import Any, NamedTuple, Protocol

from jaxcb import _core
from jaxcb._base.homebound import Homebound
from jaxcb._model.operation import Call
from jaxcb._residuals import tickets
from jaxcb._residuals.calls import TakesResidual, maker_of
from jaxcb._residuals.store import Entry, ResidualStore
from jaxcb._residuals.tickets import Rows


class Absent(enum.Enum):
    #: JAX has put zeros for the ticket, as in a branch that was not taken. The rule gives zeros.
    UNASKED = enum.auto()
    #: The forward pass has failed under `nan_on`, or was another call's. The rule gives NaN.
    FAILED = enum.auto()


class Claim(NamedTuple):
    """What a rule's ticket stands for."""

    #: None if the residual has to be computed again.
    held: Homebound | None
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
    def hold(self, residual: Any) -> Any: ...
    def deposit(self, held: Any) -> None: ...
    def withdraw(self) -> Claim | Absent: ...
    def replace(self, claim: Claim, held: Any) -> None: ...


class StoreExchange:
    """For a call that makes or takes a residual. Use it on the handler's thread."""

    def __init__(self, call: Call, *, on_gpu: bool) -> None:
        role, self._maker, self._on_gpu = call.residual, maker_of(call), on_gpu
        self.is_rule = isinstance(role, TakesResidual)
        self._name = str(role.forward if isinstance(role, TakesResidual) else call)
        self._primals = role.primals if isinstance(role, TakesResidual) else ()
        self._port = ticket_port(call)

    def make_room(self) -> None:
        self._store.make_room(*_core.current_run())

    def hold(self, residual: Any) -> Homebound:
        """Call it on the thread that has made the residual, before a later call can change it."""
        store = self._store
        held = Homebound(residual, store.homes)
        if store.watch:
            store.watch.note(self._name, held)
        return held

    def deposit(self, held: Homebound, ports: Ports = _core) -> None:
        run, device = _core.current_run()
        batch_shape = ports.port_shape(self._port)[:-1]
        entry = Entry(held, batch_shape, device if self._on_gpu else None)
        place = self._store.deposit(run, device, entry)
        ports.fill_port(self._port, tickets.issue(self._maker.stamp, run, *place, batch_shape))

    def withdraw(self, ports: Ports = _core) -> Claim | Absent:
        data, (run, device) = ports.read_port(self._port), _core.current_run()
        own, rows = tickets.read(data, self._maker.stamp)
        if not own:
            return Absent.FAILED if data.strip(b"\0") else Absent.UNASKED
        store, batch_shape = self._store, ports.port_shape(self._port)[:-1]
        place, parts = (batch_shape, device if self._on_gpu else None), []
        for ticket, own_rows in own.items():
            entry = ticket.is_local and store.withdraw(ticket, run, device)
            if entry and entry[1:] == place and ticket.element == 0:
                parts.append(Claim(entry.held, own_rows))
        if len(parts) == len(own):
            return parts[0] if len(parts) == 1 else Claim(None, rows, parts=tuple(parts))
        # Branches share the places of their saved values, so one ticket can meet other primals.
        digests = [hashlib.sha256(ports.read_port(port)).digest() for port in self._primals]
        key = (self._maker.stamp, data, place, *digests)
        return Claim(store.find_recomputed(key), rows, key)

    def replace(self, claim: Claim, held: Homebound) -> None:
        self._store.keep_recomputed(_core.current_run()[0], claim.key, held)

    @property
    def _store(self) -> ResidualStore:
        store: Any = self._maker.store.value
        return store or ResidualStore()  # Its callback is gone, and so is any use for it.
