"""Residuals on their way to and from an executor's workers. The tickets stay with the caller."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from jaxcb import _core
from jaxcb._base.thread_owned import Inboxes
from jaxcb._model.operation import Call
from jaxcb._residuals.calls import NoResidual
from jaxcb._residuals.changes import HeldResidual, Unchanging
from jaxcb._residuals.exchange import Claim, Ports, StoreExchange, ticket_port

_INBOXES = Inboxes()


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
class TaskResiduals:
    """The residuals of one task, by position in the batch."""

    claims: dict[int, Claim | NoResidual] = field(default_factory=dict)
    #: Takes a residual as soon as it is made, before a later element can change it.
    hold: Callable[[list[Any]], HeldResidual] | None = None
    made: dict[int, Any] = field(default_factory=dict)

    def keep(self, position: int, held: HeldResidual) -> None:
        """In another process there is no store to hold the residual, so it is pickled at once."""
        self.made[position] = held if self.hold else _Pickled.of(held.value)

    def packed(self) -> dict[int, Any]:
        def sent(claim: Claim) -> Any:
            return _Pickled.of(claim.held.value) if claim.held else _Pickled(b""), claim.rows

        return {at: c if isinstance(c, NoResidual) else sent(c) for at, c in self.claims.items()}

    @classmethod
    def unpacked(cls, packed: dict[int, Any]) -> TaskResiduals:
        def claim(sent: Any) -> Claim | NoResidual:
            return (
                sent
                if isinstance(sent, NoResidual)
                else Claim(HeldResidual([sent[0]], _INBOXES), sent[1])
            )

        return cls({at: claim(sent) for at, sent in packed.items()})


class WorkerExchange:
    """The exchange inside a task, which uses the task's residuals in place of the store."""

    def __init__(self, call: Call, current: Callable[[], tuple[TaskResiduals, int]]) -> None:
        """`current` gives this thread's residuals, and the position of its element."""
        self._port, self._current = ticket_port(call), current

    def make_room(self) -> None:
        pass

    def hold(self, box: list[Any]) -> HeldResidual:
        hold = self._current()[0].hold
        return hold(box) if hold else HeldResidual(box, _INBOXES)

    def deposit(self, held: HeldResidual) -> None:
        residuals, position = self._current()
        residuals.keep(position, held)
        _core.fill_port(self._port, b"\0")

    def withdraw(self) -> Claim | NoResidual:
        residuals, position = self._current()
        claim = residuals.claims[position]
        if isinstance(claim, Claim) and claim.held and isinstance(claim.held.value, _Pickled):
            try:
                return claim._replace(
                    held=HeldResidual([pickle.loads(claim.held.value.data)], _INBOXES)
                )
            except Exception:
                return claim._replace(held=None)
        return claim

    def replace(self, claim: Claim, held: HeldResidual) -> None:
        residuals, position = self._current()
        residuals.keep(position, held)


class BatchExchange:
    """Moves residuals between the store and the tasks. Without a residual, it does nothing."""

    def __init__(self, call: Call, ports_at: Callable[[int], Ports]) -> None:
        self._exchange = StoreExchange(call, on_gpu=False) if call.residual else None
        self._ports_at = ports_at

    def for_task(self, elements: range) -> TaskResiduals:
        if (exchange := self._exchange) is None:
            return TaskResiduals()
        if exchange.is_rule:
            claims = {at: exchange.withdraw(self._ports_at(at)) for at in elements}
            return TaskResiduals(claims, exchange.hold)
        exchange.make_room()
        return TaskResiduals({}, exchange.hold)

    def accept(self, sent: TaskResiduals, made: dict[int, Any]) -> None:
        if (exchange := self._exchange) is None:
            return
        for at, residual in made.items():
            held = residual if isinstance(residual, HeldResidual) else exchange.hold([residual])
            if not exchange.is_rule:
                exchange.deposit(held, self._ports_at(at))
            elif isinstance(claim := sent.claims[at], Claim):
                exchange.replace(claim, held)

    def accept_loss(self, position: int) -> None:
        """For an element that has taken its worker with it."""
        if self._exchange and not self._exchange.is_rule:
            self.accept(TaskResiduals(), {position: NoResidual.FAILED})
