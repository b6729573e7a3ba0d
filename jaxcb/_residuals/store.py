"""How long the residuals of one `def_fwd` are kept. docs/architecture.md states the policy.

Nothing says when the last rule has run, so the store guesses. A wrong guess costs only time, since
a missing residual is computed again.
"""

from __future__ import annotations

import collections
import threading
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jaxcb._base.homebound import Homebound, Homes
from jaxcb._residuals.sharing import SharingWatch
from jaxcb._residuals.tickets import Ticket

KEPT_RUNS = 40


class Entry(NamedTuple):
    held: Homebound
    #: The batch that the function saw, and the GPU that it ran on.
    batch_shape: tuple[int, ...]
    gpu: int | None


@dataclass
class _Unread:
    """Of one run on one device. A round of forward passes ends when a rule reads."""

    latest_round: dict[int, Entry] = field(default_factory=dict)
    earlier_round: dict[int, Entry] = field(default_factory=dict)
    #: The thread and the run of the rule that has ended the latest round.
    reader: tuple[int, int] | None = None


class ResidualStore:
    """Each method lets go of what it drops only after the lock, since a finaliser may come back."""

    def __init__(self, *, may_share: bool = False) -> None:
        """If it `may_share`, one object can be the residual of many calls with no warning."""
        self.homes = Homes()
        self.watch = None if may_share else SharingWatch()
        # Reentrant, since the collector may run such a finaliser at any time.
        self._guard = threading.RLock()
        #: By run, the least recently used first, and then by device.
        self._unread: collections.OrderedDict[int, dict[int, _Unread]] = collections.OrderedDict()
        self._partly_read: set[int] = set()
        #: By device, and then by round and serial number.
        self._read: dict[int, dict[tuple[int, int], Entry]] = collections.defaultdict(dict)
        #: With the round of their last use, the least recent first.
        self._recomputed: collections.OrderedDict[Hashable, tuple[int, Homebound]]
        self._recomputed = collections.OrderedDict()
        self._serial = self._round = 0
        self._recomputing_run: int | None = None
        #: The rounds of forward passes since the last gradient; and how many rounds back the rules
        #: of this gradient, and of that one, have reached.
        self._first_round = self._last_round = self._reach = self._earlier_reach = 0

    def make_room(self, run: int, device: int) -> None:
        """Call before a forward pass, so that the old residuals and the new do not add up."""
        with self._guard:
            read, dropped = self._read.pop(device, {}), list[Any]()
            if self._reach:
                self._first_round = self._round + 1
                self._earlier_reach, self._reach = self._reach, 0
            if run not in self._unread:
                dropped += self._left_over(run)
                self._unread[run] = {}
                dropped += self._begin_round()
            elif (own := self._unread[run].get(device)) and own.reader:
                if own.latest_round:
                    dropped.append(own.earlier_round)
                    own.earlier_round, own.latest_round = own.latest_round, {}
                own.reader = None
                dropped += self._begin_round()
        read.clear()  # With no GIL, the dict itself lives until the rule's thread next runs.

    def deposit(self, run: int, device: int, entry: Entry) -> tuple[int, int]:
        """Returns its round and its serial number."""
        with self._guard:
            self._serial, self._last_round = (self._serial + 1) % 2**32, self._round
            devices = self._unread.setdefault(run, {})
            self._unread.move_to_end(run)
            if device not in devices:
                devices[device] = _Unread()
            devices[device].latest_round[self._serial] = entry
            return self._round, self._serial

    def withdraw(self, ticket: Ticket, run: int, device: int) -> Entry | None:
        round, serial = ticket.round, ticket.serial
        with self._guard:
            if round >= self._first_round:
                self._reach = max(self._reach, self._last_round - round + 1)
            if entry := self._take_unread(ticket.run, serial, run):
                self._read[device][round, serial] = entry
                return entry
            pools = (read for read in self._read.values() if (round, serial) in read)
            return next((read[round, serial] for read in pools), None)

    def find_recomputed(self, key: Hashable) -> Homebound | None:
        with self._guard:
            if found := self._recomputed.pop(key, None):
                self._recomputed[key] = self._round, found[1]
            return found and found[1]

    def keep_recomputed(self, run: int, key: Hashable, held: Homebound) -> None:
        with self._guard:
            dropped = [] if run == self._recomputing_run else self._begin_round()
            dropped.append(self._recomputed.pop(key, None))
            self._recomputing_run, self._recomputed[key] = run, (self._round, held)

    def _take_unread(self, run: int, serial: int, reading_run: int) -> Entry | None:
        devices = self._unread.get(run, {})
        for device, own in devices.items():
            if entry := own.latest_round.pop(serial, None) or own.earlier_round.pop(serial, None):
                own.reader = threading.get_ident(), reading_run
                self._unread.move_to_end(run)
                if not own.latest_round and not own.earlier_round:
                    del devices[device]
                self._partly_read.add(run)
                if not devices:
                    del self._unread[run]
                return entry
        return None

    def _left_over(self, new_run: int) -> list[Any]:
        """What this thread's earlier gradients did not read, as in a branch that was not taken."""
        thread, dropped = threading.get_ident(), []
        for run in list(self._partly_read):
            readers = [own.reader for own in self._unread.get(run, {}).values()]
            if not any(readers):
                self._partly_read.remove(run)
            elif all(readers) and any(r and r[0] == thread and r[1] != new_run for r in readers):
                dropped.append(self._unread.pop(run))
        return dropped

    def _begin_round(self) -> list[Any]:
        """Returns what has grown too old."""
        self._round += 1
        room, dropped = max(KEPT_RUNS, self._reach, self._earlier_reach), list[Any]()
        while len(self._unread) > room + 1:
            dropped.append(self._unread.popitem(last=False))
        while self._recomputed and next(iter(self._recomputed.values()))[0] < self._round - room:
            dropped.append(self._recomputed.popitem(last=False))
        return dropped
