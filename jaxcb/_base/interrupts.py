"""Ctrl-C while jaxcb waits for an executor."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

from jaxcb import _core


@contextlib.contextmanager
def deferred_interrupt() -> Iterator[Callable[[], bool]]:
    """Tells of Ctrl-C on any thread, and has the main thread raise it only when the block ends.

    Raised inside `submit` or a future's method, it can leave a lock held or a worker unregistered,
    and the executor then hangs.
    """
    holds = threading.current_thread() is threading.main_thread() and _does_interrupt_raise()
    before = _core.interrupt_count()
    _core.add_interrupt_watchers(1)
    try:
        if holds:
            _core.hold_interrupt()
        yield lambda: _core.interrupt_count() > before and _does_interrupt_raise()
    finally:
        _core.add_interrupt_watchers(-1)
        if holds:
            _core.release_interrupt()


def _does_interrupt_raise() -> bool:
    """A program with a handler of its own may want the batch to finish."""
    return signal.getsignal(signal.SIGINT) is signal.default_int_handler
