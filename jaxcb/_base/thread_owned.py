"""Values that are released on the thread that made them.

SuperLU, for one, keeps a table of its allocations for each thread, and leaks what another frees.
"""

from __future__ import annotations

import collections
import threading
import weakref
from typing import Any

from jaxcb._core import ReleaseFlag


class _Inbox:
    """Values that wait for one thread."""

    def __init__(self) -> None:
        self.thread, self.flag = threading.get_ident(), ReleaseFlag.of_this_thread()
        self.values: collections.deque[Any] = collections.deque()
        _this_thread.inboxes.add(self)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.inboxes: weakref.WeakSet[_Inbox] = weakref.WeakSet()


_this_thread = _Thread()


class Inboxes(threading.local):
    """Where values wait for their threads: one inbox on each thread.

    A store or a cache has one of these, so its values go when either it or their thread does.
    """

    def __init__(self) -> None:
        self.inbox = _Inbox()


class ThreadOwned:
    """Holds a value. If another thread drops this, the value goes to its maker's inbox."""

    def __init__(self, value: Any, inboxes: Inboxes) -> None:
        self.value, self._inbox = value, weakref.ref(inboxes.inbox)

    # The default keeps the function at hand while the interpreter clears the module.
    def __del__(self, get_ident: Any = threading.get_ident) -> None:
        inbox = self._inbox()
        if inbox is not None and inbox.thread != get_ident():
            inbox.values.append(vars(self).copy())
            vars(self).clear()
            inbox.flag.set()


def release_waiting() -> None:
    """Drops the values that wait for this thread. Call it when `ReleaseFlag.take()` is true."""
    for inbox in list(_this_thread.inboxes):
        inbox.values.clear()
