"""Residuals on their way to and from an executor's workers. The tickets stay with the caller."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from jaxcb import _core
from jaxcb._base.homebound import Homes
from jaxcb._model.operation import Call
from jaxcb._residuals.calls import Absent
from jaxcb._residuals.changes import Held, Unchanging
from jaxcb._residuals.exchange import Claim, Ports, StoreExchange, ticket_port

_HOMES = Homes()


@dataclass(frozen=True)
class _Pickled(Unchanging):
    """A residual between processes. One that cannot travel is computed again by its rule."""

    data: bytes

    @classmethod
    def of(cls, residual: Any) -> _Pickled:
        if isinstance(residual, _Pickled):
            return residual
        try:
            return cls(pickle.dumps(residual, pickle.HIGHEST_PROTOCOL))
        except Exception:
            return cls(b"")


@dataclass
class Parcel:
    """The residuals of one task, by position in the batch."""

    claims: dict[int, Claim | Absent] = field(default_factory=dict)
    #: Takes a residual as soon as it is made, before a later element can change it.
    hold: Callable[[list[Any]], Held] | None = None
    made: dict[int, Any] = field(default_factory=dict)

    def keep(self, position: int, held: Held) -> None:
        """A parcel that has been sent to another process has no store to hold residuals for."""
        self.made[position] = held if self.hold else _Pickled.of(held.value)

    def packed(self) -> dict[int, Any]:
        def sent(claim: Claim) -> Any:
            return _Pickled.of(claim.held.value) if claim.held else _Pickled(b""), claim.rows

        return {at: c if isinstance(c, Absent) else sent(c) for at, c in self.claims.items()}

    @classmethod
    def unpacked(cls, packed: dict[int, Any]) -> Parcel:
        def claim(sent: Any) -> Claim | Absent:
            return sent if isinstance(sent, Absent) else Claim(Held([sent[0]], _HOMES), sent[1])

        return cls({at: claim(sent) for at, sent in packed.items()})


class WorkerExchange:
    def __init__(self, call: Call, current: Callable[[], tuple[Parcel, int]]) -> None:
        """`current` gives this thread's parcel, and the position of its element."""
        self._port, self._current = ticket_port(call), current

    def make_room(self) -> None:
        pass

    def hold(self, box: list[Any]) -> Held:
        hold = self._current()[0].hold
        return hold(box) if hold else Held(box, _HOMES)

    def deposit(self, held: Held) -> None:
        parcel, position = self._current()
        parcel.keep(position, held)
        _core.fill_port(self._port, b"\0")

    def withdraw(self) -> Claim | Absent:
        parcel, position = self._current()
        claim = parcel.claims[position]
        if isinstance(claim, Claim) and claim.held and isinstance(claim.held.value, _Pickled):
            try:
                return claim._replace(held=Held([pickle.loads(claim.held.value.data)], _HOMES))
            except Exception:
                return claim._replace(held=None)
        return claim

    def replace(self, claim: Claim, held: Held) -> None:
        parcel, position = self._current()
        parcel.keep(position, held)


class BatchExchange:
    """The caller's side. For a call with no residual it does nothing."""

    def __init__(self, call: Call, ports_at: Callable[[int], Ports]) -> None:
        self._exchange = StoreExchange(call, on_gpu=False) if call.residual else None
        self._ports_at = ports_at

    def parcel(self, elements: range) -> Parcel:
        if (exchange := self._exchange) is None:
            return Parcel()
        if exchange.is_rule:
            claims = {at: exchange.withdraw(self._ports_at(at)) for at in elements}
            return Parcel(claims, exchange.hold)
        exchange.make_room()
        return Parcel({}, exchange.hold)

    def accept(self, sent: Parcel, made: dict[int, Any]) -> None:
        if (exchange := self._exchange) is None:
            return
        for at, residual in made.items():
            held = residual if isinstance(residual, Held) else exchange.hold([residual])
            if not exchange.is_rule:
                exchange.deposit(held, self._ports_at(at))
            elif isinstance(claim := sent.claims[at], Claim):
                exchange.replace(claim, held)

    def accept_loss(self, position: int) -> None:
        """For an element that has taken its worker with it."""
        if self._exchange and not self._exchange.is_rule:
            self.accept(Parcel(), {position: Absent.FAILED})
