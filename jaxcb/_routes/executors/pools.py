"""The executor that a callback was given or makes, and what is under way on it."""

from __future__ import annotations

import concurrent.futures
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Future
from typing import Any

from jaxcb._base.errors import CallbackError
from jaxcb._model.operation import Call
from jaxcb._routes.executors.process_pool import ProcessPool

_pools: weakref.WeakValueDictionary[int, Pool] = weakref.WeakValueDictionary()
_pools_guard = threading.Lock()


def is_executor(value: object) -> bool:
    """Pebble's pools are no `Executor`s, and their `submit` has other parameters."""
    is_pebbles = any(kind.__module__.startswith("pebble.pool.") for kind in type(value).__mro__)
    return isinstance(value, concurrent.futures.Executor) or is_pebbles


class Pool:
    """An executor, with what all callbacks have under way on it."""

    @classmethod
    def of(cls, executor: Any) -> Pool:
        with _pools_guard:
            return _pools.setdefault(id(executor), cls(executor))

    def __init__(self, executor: Any) -> None:
        self.executor = executor
        self._is_standard = isinstance(executor, concurrent.futures.Executor)
        #: Whether a worker's death costs only its own task, and names the element that it ran.
        self.names_losses = isinstance(executor, ProcessPool)
        #: None if it does not say.
        self.workers: int | None = getattr(executor, "_max_workers", None)
        self.has_accepted = False
        #: Why it takes no more tasks.
        self.failure: Exception | None = None
        self._guard = threading.Lock()
        self._under_way: set[object] = set()
        self._reserved_by: object = None

    def submit(self, task: Callable[[], Any], batch: object, *, alone: bool) -> Future[Any] | None:
        """None if it has to wait. Asking to be `alone` reserves the pool until `release`."""
        token, under_way = object(), self._under_way
        with self._guard:
            if alone and self._reserved_by is None:
                self._reserved_by = batch
            if self._reserved_by not in (None, batch) or (alone and under_way):
                return None
            under_way.add(token)
        try:
            submit = self.executor.submit if self._is_standard else self.executor.schedule
            future: Future[Any] = submit(task)
        except BaseException:
            under_way.discard(token)
            raise
        self.has_accepted = True
        future.add_done_callback(lambda _: under_way.discard(token))
        return future

    def abandon(self, future: Future[Any], *, ends_worker: bool) -> None:
        if not future.cancel() and ends_worker and self.names_losses:
            self.executor._abandon(future)

    def shut_down(self) -> None:
        if self._is_standard:
            self.executor.shutdown(wait=False)
        else:
            self.executor.stop()
            self.executor.join()

    def release(self, batch: object) -> None:
        with self._guard:
            if self._reserved_by is batch:
                self._reserved_by = None


class ExecutorSource:
    """What `executor=` was given. A callback shares it with its rules."""

    def __init__(self, given: Any) -> None:
        self.factory = None if is_executor(given) else given
        self._pool = None if self.factory else Pool.of(given)
        self._guard = threading.Lock()

    def pool(self, call: Call) -> Pool:
        with self._guard:
            if self.factory and (self._pool is None or self._pool.failure):
                executor = self.factory()
                if not is_executor(executor):
                    raise CallbackError(
                        f"{call}: the function given as executor returned {executor!r}. Return a "
                        "concurrent.futures.Executor."
                    )
                self._pool = Pool.of(executor)
                if self._pool.failure:
                    raise CallbackError(
                        f"{call}: the function given as executor returned one that has failed "
                        f"({self._pool.failure!r}). Make a new executor in each call of it."
                    )
            assert self._pool is not None
            if self.factory is None:  # It gets another chance, since it may have mended itself.
                self._pool.failure = None
            return self._pool

    def discard(self, pool: Pool, error: Exception) -> None:
        pool.failure = pool.failure or error
        if self.factory and isinstance(error, BrokenExecutor):
            pool.shut_down()
