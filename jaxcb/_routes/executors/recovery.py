"""Finds the element that has broken an executor.

A broken pool takes every task with it, and a task may hold many elements. So the elements that can
have been running are tried again in pieces, one piece at a time and with nothing else of jaxcb's on
the executor. A piece that is lost is divided in turn, until an element is lost alone.
"""

from __future__ import annotations

import collections
import math
import os
from collections.abc import Iterable
from concurrent.futures import BrokenExecutor

from jaxcb._base.errors import CallbackError
from jaxcb._model.operation import Call
from jaxcb._routes.executors.pools import ExecutorSource, Pool

_DEATHS = ("KilledWorker", "ProcessExpired")
#: More pieces take longer to try, and fewer need more restarts of the pool.
_MOST_PIECES = 64


class Recovery:
    """Decides, for one batch, what a lost task means and what runs next."""

    def __init__(self, call: Call, source: ExecutorSource) -> None:
        self._call, self._source = call, source
        self._suspects: collections.deque[range] = collections.deque()
        #: Lost elements that wait for the trials to end.
        self._bystanders: list[range] = []
        self._piece = 1
        self._has_run_empty_task = False

    @property
    def trial(self) -> range | None:
        """The elements to run alone next. The first trial has none: it only loads the function."""
        if not self._suspects:
            return None
        return self._suspects[0][: self._piece * self._has_run_empty_task]

    def suspect(self, pool: Pool, error: Exception, lost: Iterable[range]) -> None:
        self._check_recoverable(pool, error)
        # Executors start tasks in order, so the guilty one is among the first. If the workers are
        # more than this supposes, the pool breaks again, with the next tasks in front.
        running = 2 * (pool.workers or os.cpu_count() or 1)
        ordered = sorted((*self._suspects, *lost), key=lambda elements: elements.start)
        self._bystanders += ordered[running:]
        self._divide(ordered[:running])

    def _divide(self, suspects: list[range]) -> None:
        self._suspects = collections.deque(suspects)
        self._piece = math.ceil(sum(map(len, suspects)) / _MOST_PIECES)

    def acquit(self) -> list[range]:
        """Returns the elements that can overlap again."""
        if self._has_run_empty_task and (rest := self._suspects.popleft()[self._piece :]):
            self._suspects.appendleft(rest)
        self._has_run_empty_task = True
        return [] if self._suspects else self._release()

    def convict(self, pool: Pool, error: Exception) -> tuple[int | None, list[range]]:
        """For a trial that is lost: the guilty element if that is known, and those released."""
        self._check_recoverable(pool, error)
        if not (lost := self.trial):
            raise self.failure_to_load(pool, error) from error
        self._bystanders += filter(None, [self._suspects.popleft()[len(lost) :], *self._suspects])
        self._divide([lost] * (len(lost) > 1))
        return (None, []) if self._suspects else (lost.start, self._release())

    def _release(self) -> list[range]:
        released, self._bystanders = self._bystanders, []
        return sorted(released, key=lambda elements: elements.start)

    def failure_to_load(self, pool: Pool, error: Exception) -> CallbackError:
        return self._refusal(
            pool,
            error,
            "It fails before any element has run. Check that a worker can start, and can import "
            "the function's module.",
        )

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
                "that makes the executor, or use executor=jaxcb.ProcessPool()."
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
                "or use jaxcb.ProcessPool or Dask, which also take closures; or use threads."
            )
        elif isinstance(error, ImportError):
            remedy = "Make the function's module importable in the workers."
        else:
            remedy = "If it has been shut down, declare the callback with one that is running."
        return CallbackError(
            f"{self._call}: its executor, a {type(pool.executor).__name__}, failed with {kind} "
            f"({error}). {remedy}"
        )
