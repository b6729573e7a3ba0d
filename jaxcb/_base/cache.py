"""A bounded cache for what tracing makes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any


class Cache:
    """Keeps the 4,096 latest values whose keys are plain data, and 64 of the others.

    A key that is not plain keeps a user's objects alive, and those may be large.
    """

    def __init__(self) -> None:
        self._slots: dict[bool, Callable[[Hashable], list[Any]]] = {}

    def get(self, key: Hashable, make: Callable[[], Any], *, is_plain: bool = True) -> Any:
        if is_plain not in self._slots:
            self._slots[is_plain] = functools.lru_cache(4096 if is_plain else 64)(lambda key: [])
        slot = self._slots[is_plain](key)
        if not slot:
            slot.append(make())
        return slot[0]
