"""How long the residuals of one `def_fwd` are kept.

Nothing says when the last rule has run, so the store guesses. A wrong guess costs only time, since
a missing residual is computed again. docs/architecture.md lists each case, and the program that it
serves.
"""

from __future__ import annotations

import collections
import itertools
import threading
import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

from jaxcb._base.thread_owned import Inboxes
from jaxcb._residuals.changes import HeldResidual
from jaxcb._residuals.tickets import CallStamp, Ticket

KEPT_RUNS = 40


class Entry(NamedTuple):
    held: HeldResidual
    #: The call that made it, the batch that the function saw, and the GPU that it ran on.
    source: tuple[CallStamp, tuple[int, ...], int | None]


@dataclass(eq=False)
class _Round:
    """The forward passes of one run, up to the moment that a rule reads a residual of theirs."""

    run: int
    #: By serial number.
    unread: dict[int, Entry]
    #: The thread that has last read one.
    reader: int | None = None


class _OnDevice:
    """The residuals of one device."""

    def __init__(self) -> None:
        #: The rounds that no rule has reached, by run, and those that one has. The oldest is first.
        self.waiting: collections.OrderedDict[int, _Round] = collections.OrderedDict()
        self.reached: list[_Round] = []
        #: By serial number. They stay for more directions, until the next forward pass.
        self.read: dict[int, Entry] = {}
        #: With the count of rounds at their last use, the least recent first.
        self.recomputed: collections.OrderedDict[Hashable, tuple[int, HeldResidual]]
        self.recomputed = collections.OrderedDict()
        self.rounds = 0
        #: The runs whose residuals the latest gradient has asked for. So many more may wait.
        self.asked_for: set[int] = set()
        self.room = KEPT_RUNS

    def begin_round(self, run: int) -> list[Any]:
        """Returns what has grown too old."""
        self.rounds += 1
        if self.asked_for:
            self.room, self.asked_for = KEPT_RUNS + len(self.asked_for), set()
        # What a gradient has left, as in a branch that was not taken, outlasts one more.
        thread = threading.get_ident()
        own = [round for round in self.reached if round.run == run or round.reader == thread]
        dropped: list[Any] = own[:-1] + self.reached[: -self.room]
        self.reached = [round for round in self.reached if round not in dropped]
        self.waiting[run] = _Round(run, {})
        while len(self.waiting) > self.room + 1:
            dropped.append(self.waiting.popitem(last=False))
        while self.recomputed and next(iter(self.recomputed.values()))[0] < self.rounds - self.room:
            dropped.append(self.recomputed.popitem(last=False))
        return dropped

    def take_unread(self, ticket: Ticket) -> Entry | None:
        if ticket.run in self.waiting and ticket.serial in self.waiting[ticket.run].unread:
            self.reached.append(self.waiting.pop(ticket.run))
        for round in reversed(self.reached):
            if entry := round.unread.pop(ticket.serial, None):
                round.reader = threading.get_ident()
                if not round.unread:
                    self.reached.remove(round)
                return entry
        return None


class ResidualStore:
    """The residuals of one `def_fwd`, by device.

    Each method releases what it drops only after the lock, since a finaliser may call the store.
    """

    def __init__(self) -> None:
        self.inboxes = Inboxes()
        #: By a call that keeps no object alive.
        self.stamps: weakref.WeakValueDictionary[Hashable, CallStamp] = (
            weakref.WeakValueDictionary()
        )
        # Reentrant, since the collector may run such a finaliser at any time.
        self.guard = threading.RLock()
        self._shelves: dict[int, _OnDevice] = collections.defaultdict(_OnDevice)
        self._serials = itertools.count()

    def make_room(self, run: int, device: int) -> None:
        """Call before a forward pass, so that the old residuals and the new do not add up."""
        with self.guard:
            shelf = self._shelves[device]
            read, shelf.read = shelf.read, {}
            dropped = [] if run in shelf.waiting else shelf.begin_round(run)
        read.clear()  # With no GIL, the dict itself lives until the rule's thread next runs.
        dropped.clear()

    def deposit(self, run: int, device: int, entry: Entry | None) -> int:
        """Returns a serial number that the store gives only once."""
        with self.guard:
            serial, waiting = next(self._serials), self._shelves[device].waiting
            if entry is not None:
                if run not in waiting:
                    waiting[run] = _Round(run, {})
                waiting[run].unread[serial] = entry
                waiting.move_to_end(run)
            return serial

    def withdraw(self, ticket: Ticket, device: int) -> Entry | None:
        with self.guard:
            own = self._shelves[device]
            own.asked_for.add(ticket.run)
            for shelf in (own, *self._shelves.values()):
                if entry := shelf.read.get(ticket.serial) or shelf.take_unread(ticket):
                    own.read[ticket.serial] = entry
                    return entry
            return None

    def find_recomputed(self, device: int, key: Hashable) -> HeldResidual | None:
        with self.guard:
            shelf = self._shelves[device]
            if found := shelf.recomputed.pop(key, None):
                shelf.recomputed[key] = shelf.rounds, found[1]
            return found and found[1]

    def keep_recomputed(self, device: int, key: Hashable, held: HeldResidual) -> None:
        with self.guard:
            shelf = self._shelves[device]
            replaced = shelf.recomputed.pop(key, None)
            shelf.recomputed[key] = shelf.rounds, held
        del replaced
