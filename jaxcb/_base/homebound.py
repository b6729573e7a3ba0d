"""Values that are released on the thread that made them.

SuperLU, for one, keeps a table of its allocations for each thread, and leaks what another frees.
"""

from __future__ import annotations

import collections
import threading
import weakref
from typing import Any

from jaxcb._core import Doorbell


class _Inbox:
    """Values that wait for one thread."""

    def __init__(self) -> None:
        self.thread, self.doorbell = threading.get_ident(), Doorbell.of_this_thread()
        self.values: collections.deque[Any] = collections.deque()
        _this_thread.inboxes.add(self)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.inboxes: weakref.WeakSet[_Inbox] = weakref.WeakSet()


_this_thread = _Thread()


class Homes(threading.local):
    """One owner's inbox on each thread. An inbox goes when either its owner or its thread does."""

    def __init__(self) -> None:
        self.inbox = _Inbox()


class Homebound:
    """Holds a value. If another thread drops the holder, the value waits for its own."""

    def __init__(self, value: Any, homes: Homes) -> None:
        self.value, self._inbox = value, weakref.ref(homes.inbox)

    # The default keeps the function at hand while the interpreter clears the module.
    def __del__(self, get_ident: Any = threading.get_ident) -> None:
        inbox = self._inbox()
        if inbox is not None and inbox.thread != get_ident():
            inbox.values.append(vars(self).copy())
            vars(self).clear()
            inbox.doorbell.ring()


def release_waiting() -> None:
    """Call it when this thread's doorbell has rung."""
    for inbox in list(_this_thread.inboxes):
        inbox.values.clear()
