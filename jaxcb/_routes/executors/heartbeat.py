"""What a worker of a `ProcessPool` is doing, in memory that outlasts it."""

from __future__ import annotations

import math
import multiprocessing.sharedctypes
import time
from concurrent.futures import BrokenExecutor
from typing import Any, ClassVar


class LostWorker(BrokenExecutor):
    """The pool itself goes on."""

    #: The position in its batch of the element that was running; None if there was none.
    element: int | None = None


class LateWorker(TimeoutError):
    element: int | None = None


_PID, _ELEMENT, _BEGAN = range(3)
_NOT_RECEIVED, _LOADING = -2, -1


class Heartbeat:
    #: Set in a worker.
    own: ClassVar[Heartbeat | None] = None

    def __init__(self) -> None:
        self._slots: Any = multiprocessing.sharedctypes.RawArray("d", 3)
        self.reset()

    def adopt(self, pid: int) -> None:
        self._slots = memoryview(self._slots).cast("B").cast("d")  # It is quicker to write.
        self._slots[_PID], Heartbeat.own = pid, self

    def reset(self) -> None:
        self._slots[_ELEMENT], self._slots[_BEGAN] = _NOT_RECEIVED, math.inf

    def receive(self) -> None:
        self._slots[_ELEMENT] = _LOADING

    def begin(self, element: int) -> None:
        slots = self._slots
        slots[_BEGAN] = time.monotonic()
        slots[_ELEMENT] = element

    def end(self) -> None:
        self._slots[_BEGAN] = math.inf

    @property
    def pid(self) -> int:
        """0 until the worker has started."""
        return int(self._slots[_PID])

    @property
    def has_received(self) -> bool:
        return bool(self._slots[_ELEMENT] != _NOT_RECEIVED)

    def running(self) -> tuple[int | None, float]:
        """The element, and for how many seconds it has run."""
        element = int(self._slots[_ELEMENT])
        return (element if element >= 0 else None), time.monotonic() - self._slots[_BEGAN]
