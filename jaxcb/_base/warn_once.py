"""Warnings about a running function, each given once."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator

# Not per thread, since XLA picks the thread.
_listeners: dict[object, dict[str, str]] = {}


class WarnOnce:
    """Gives only the first warning on each topic."""

    def __init__(self) -> None:
        self._given: dict[str, object] = {}

    def warn(self, topic: str, message: str) -> None:
        if listeners := list(_listeners.values()):
            for heard in listeners:
                heard[message] = topic
        elif self._given.setdefault(topic, first := object()) is first:  # Atomic, among threads.
            warnings.warn(message, stacklevel=2)


@contextlib.contextmanager
def collecting() -> Iterator[dict[str, str]]:
    """Gathers all warnings in a dict from message to topic, even those already given once."""
    key = object()
    try:
        yield _listeners.setdefault(key, {})
    finally:
        del _listeners[key]
