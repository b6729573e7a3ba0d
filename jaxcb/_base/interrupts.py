"""Ctrl-C while jaxcb waits for an executor."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator

from jaxcb import _core


@contextlib.contextmanager
def deferred_interrupt() -> Iterator[None]:
    """Has the main thread raise KeyboardInterrupt only when the block ends.

    Raised inside `submit` or a future's method, it can leave a lock held or a worker unregistered,
    and the executor then hangs.
    """
    is_main = threading.current_thread() is threading.main_thread()
    holds = is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    try:
        if holds:
            _core.hold_interrupt()
        yield
    finally:
        if holds:
            _core.release_interrupt()
