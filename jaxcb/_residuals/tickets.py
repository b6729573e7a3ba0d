"""The ticket: a few integers that stand for a residual in a JAX program.

XLA's buffers have no destructor, so a residual cannot belong to one. JAX saves, batches and shards
a ticket like any other array. For a branch that was not taken, it hands a rule zeros or whatever
another branch has saved with the same type, so a ticket also says which call it is for.
"""

from __future__ import annotations

import math
import os
import struct
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from jaxcb._model.operation import Port

Rows: TypeAlias = np.ndarray[Any, np.dtype[np.bool_]]

_FORMAT = struct.Struct("=iiQqQi")
PORT = Port("the residual's ticket", (_FORMAT.size // 4,), np.dtype(np.int32), is_internal=True)
#: Beyond this many tickets in one batch, its residual is computed again.
_MOST_DISTINCT = 32


@dataclass(frozen=True, eq=False)
class CallStamp:
    """Stands for a call of `def_fwd`. Equal calls share one, so stamps compare by identity.

    A ticket has room only for two hashes of the call. They keep a rule from running for another
    call's ticket, but they can collide, so the store also checks the stamp itself.
    """

    #: The same in every process. Never zero.
    signature: int
    #: Tells it from a namesake within this process.
    identity: int


class Ticket(NamedTuple):
    signature: int
    identity: int
    process: int
    run: int
    serial: int
    #: The element, within a call that has taken a whole batch.
    element: int = 0

    @property
    def is_local(self) -> bool:
        return self.process == _process


def _name_process() -> None:
    global _process
    _process = int.from_bytes(os.urandom(8))


_process: int
_name_process()
os.register_at_fork(after_in_child=_name_process)


def issue(stamp: CallStamp, run: int, serial: int, batch_shape: tuple[int, ...]) -> bytes:
    first = _FORMAT.pack(stamp.signature, stamp.identity, _process, run, serial, 0)
    if not batch_shape:
        return first
    tickets = np.tile(np.frombuffer(first, PORT.dtype), (math.prod(batch_shape), 1))
    tickets[:, -1] = np.arange(len(tickets))
    return tickets.tobytes()


def read(data: bytes, stamp: CallStamp) -> tuple[dict[Ticket, Rows | None], Rows | None]:
    """The tickets that are for a call, with the elements that have each, and that have any.

    None means all elements. Tickets that differ only in their element, and that stand in their own
    places, count as one.
    """
    if len(data) == _FORMAT.size:
        ticket = Ticket._make(_FORMAT.unpack(data))
        return {ticket: None} if _is_for(*ticket[:3], stamp) else {}, None
    words = np.frombuffer(data, PORT.dtype).reshape(-1, *PORT.shape).copy()
    words[:, -1] -= np.arange(len(words), dtype=PORT.dtype)
    rows = _is_for(words[:, 0], words[:, 1], words[:, 2:4].copy().view(np.uint64)[:, 0], stamp)
    left, own = rows.copy(), dict[Ticket, Rows | None]()
    while left.any() and len(own) <= _MOST_DISTINCT:
        first = words[left.argmax()]
        left &= ~(same := (words == first).all(1))
        own[Ticket._make(_FORMAT.unpack(first))] = None if same.all() else same
    if left.any():
        own = {Ticket(stamp.signature, stamp.identity, process=0, run=0, serial=0): rows}
    return own, None if rows.all() else rows


def _is_for(signature: Any, identity: Any, process: Any, stamp: CallStamp) -> Any:
    return (signature == stamp.signature) & ((identity == stamp.identity) | (process != _process))
