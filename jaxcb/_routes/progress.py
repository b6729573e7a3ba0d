"""`progress=True`: a tqdm bar over the elements of each batch."""

from __future__ import annotations

import collections
import contextlib
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any

from jaxcb import _core


class Progress:
    """Use it on the handler's threads. Those that share a batch share its bar."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._guard = threading.Lock()
        self._bars: dict[int, Any] = {}
        self._threads: collections.Counter[int] = collections.Counter()
        self._failures: collections.Counter[int] = collections.Counter()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        frame = _core.current_frame()
        with self._guard:
            self._threads[frame] += 1
        try:
            yield
        finally:
            with self._guard:
                self._threads[frame] -= 1
                if not self._threads[frame]:
                    del self._threads[frame], self._failures[frame]
                    if frame in self._bars:
                        self._bars.pop(frame).close()

    def counting(self, function: Callable[..., Any], failed: object) -> Callable[..., Any]:
        """The function returns `failed` for a call that has given NaN."""

        def counted(*args: Any, **kwargs: Any) -> Any:
            self.advance(0)
            value = function(*args, **kwargs)
            index, batch_shape = _core.current_position()
            size = math.prod(batch_shape[len(index) :])
            self.advance(size, size * (value is failed))
            return value

        return counted

    def advance(self, elements: int, failures: int = 0) -> None:
        """The bar appears on first use, so that a thread which comes too late shows none."""
        from tqdm.auto import tqdm

        frame, batch_shape = _core.current_frame(), _core.current_position()[1]
        if batch_shape:
            with self._guard:
                if frame not in self._bars:
                    self._bars[frame] = tqdm(desc=self._name, total=math.prod(batch_shape))
                if failures:
                    self._failures[frame] += failures
                    self._bars[frame].set_postfix(failed=self._failures[frame], refresh=False)
                self._bars[frame].update(elements)
