"""Executors that break: making new ones, and finding the element that was to blame.

A broken pool takes every task with it, and a task may hold many elements. So the lost elements run
again one at a time, with nothing else of jaxcb's on the executor, until one is lost alone.
"""

from __future__ import annotations

import collections
import concurrent.futures
import threading
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import BrokenExecutor, Future
from typing import Any

from jaxcb._base.errors import CallbackError
from jaxcb._model.operation import Call

_DEATHS = ("KilledWorker", "ProcessExpired")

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
            is_standard = isinstance(self.executor, concurrent.futures.Executor)
            future: Future[Any] = (self.executor.submit if is_standard else self.executor.schedule)(
                task
            )
        except BaseException:
            under_way.discard(token)
            raise
        self.has_accepted = True
        future.add_done_callback(lambda _: under_way.discard(token))
        return future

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
            pool.executor.shutdown(wait=False)


class Recovery:
    """Decides, for one batch, what a lost task means and what runs next."""

    def __init__(self, call: Call, source: ExecutorSource) -> None:
        self._call, self._source = call, source
        self._suspects: collections.deque[range] = collections.deque()
        self._has_run_empty_task = False

    @property
    def trial(self) -> range | None:
        """The elements to run alone next. The first trial has none: it only loads the function."""
        if not self._suspects:
            return None
        return self._suspects[0][: int(self._has_run_empty_task)]

    def suspect(self, pool: Pool, error: Exception, lost: Iterable[range]) -> None:
        self._check_recoverable(pool, error)
        # Executors start tasks in order, so the guilty one is among the first.
        self._suspects = collections.deque(sorted((*self._suspects, *lost), key=lambda r: r.start))

    def acquit(self) -> None:
        if self._has_run_empty_task and (rest := self._suspects.popleft()[1:]):
            self._suspects.appendleft(rest)
        self._has_run_empty_task = True

    def convict(self, pool: Pool, error: Exception) -> tuple[int, list[range]]:
        """The guilty element, and the other suspects, which can overlap again."""
        self._check_recoverable(pool, error)
        if not self._has_run_empty_task:
            raise self._refusal(
                pool,
                error,
                "It fails before any element has run. Check that a worker can start, and can "
                "import the function's module.",
            ) from error
        guilty = self._suspects[0].start
        self.acquit()
        others, self._suspects = list(self._suspects), collections.deque()
        return guilty, others

    def refused(self, pool: Pool, error: Exception) -> None:
        """For an executor that will not take a task. It returns if the factory can replace it."""
        if isinstance(error, RuntimeError):
            self._source.discard(pool, error)
            if self._source.factory and pool.has_accepted:
                return
        raise self._refusal(pool, error, self._remedy_for_death(error)) from error

    def _check_recoverable(self, pool: Pool, error: Exception) -> None:
        callee, is_broken = self._call.callee, isinstance(error, BrokenExecutor)
        if is_broken:
            self._source.discard(pool, error)
        is_covered = callee.nan_on is not None and isinstance(error, callee.nan_on.exceptions)
        if not is_covered or callee.has_side_effect or (is_broken and not self._source.factory):
            raise self._refusal(pool, error, self._remedy_for_death(error)) from error

    def _remedy_for_death(self, error: Exception) -> str:
        callee, is_broken = self._call.callee, isinstance(error, BrokenExecutor)
        steps = []
        if is_broken and not self._source.factory:
            steps.append(
                "This executor stays broken. jaxcb would recover with a factory: pass a function "
                "that makes the executor, such as executor=loky.get_reusable_executor."
            )
        if callee.has_side_effect:
            steps.append("The lost elements do not run again, since they have side effects.")
        elif callee.nan_on is None or not isinstance(error, callee.nan_on.exceptions):
            kind = "concurrent.futures.BrokenExecutor" if is_broken else type(error).__name__
            steps.append(f"To get NaN for an element that crashes, pass nan_on={kind}.")
        return " ".join(steps)

    def _refusal(self, pool: Pool, error: Exception, after_death: str) -> CallbackError:
        kind = type(error).__name__
        text = f"{kind}: {error}".lower()
        if isinstance(error, BrokenExecutor) or kind in _DEATHS:
            remedy = (
                "A worker has died, or could not load the function. Look for a crash, too little "
                f"memory, or an import that fails there. {after_death}"
            )
        elif "pickl" in text or "serializ" in text:
            remedy = (
                "The function and its static arguments must be picklable. Define it in a module, "
                "or use loky or Dask, which also take closures; or use threads."
            )
        elif isinstance(error, ImportError):
            remedy = "Make the function's module importable in the workers."
        else:
            remedy = "If it has been shut down, declare the callback with one that is running."
        return CallbackError(
            f"{self._call}: its executor, a {type(pool.executor).__name__}, failed with {kind} "
            f"({error}). {remedy}"
        )
