"""Divides a batch into tasks for an executor, and gathers what they give."""

from __future__ import annotations

import collections
import contextlib
import functools
import math
import os
import queue
import time
import traceback
from collections.abc import Hashable
from concurrent.futures import BrokenExecutor, Future
from typing import Any

import numpy as np

from jaxcb import _core
from jaxcb._base import errors
from jaxcb._base.interrupts import deferred_interrupt
from jaxcb._residuals.remote import BatchExchange
from jaxcb._routes import wrappers
from jaxcb._routes.executors.heartbeat import LateWorker, LostWorker
from jaxcb._routes.executors.pools import ExecutorSource, Pool
from jaxcb._routes.executors.recovery import Recovery
from jaxcb._routes.executors.tasks import Buffers, ElementPorts, Outcome, Task
from jaxcb._routes.progress import Progress
from jaxcb._routes.route import CallSite

#: Long beside the cost of sending a task, and short enough for a bar and for Ctrl-C.
_TASK_SECONDS = 0.05
_TASK_BYTES = 4 * 2**20
_BYTES_IN_FLIGHT = 256 * 2**20
# Not every executor says how many workers it has. So the tasks in flight grow as the square of the
# time that the batch has taken: a cluster fills up, and quick elements are soon sent in chunks.
_CORES = os.cpu_count() or 1
_FIRST_TASKS, _TASKS_AFTER_A_SECOND, _MOST_TASKS = max(16, 2 * _CORES), 6, 4096
#: Later tasks leave the job out, and a worker that lacks it says so.
_FIRST_CARRIERS = 2


class Batch:
    """The tasks of one batch, from their submission to the copying back of their results."""

    def __init__(
        self, site: CallSite, source: ExecutorSource, buffers: Buffers, progress: Progress | None
    ) -> None:
        self._call, self._owner, job = site.as_seen, site.owner, buffers.job
        self._source, self._buffers, self._progress = source, buffers, progress
        self._residuals = BatchExchange(site.call, functools.partial(ElementPorts, buffers))
        self._recovery = Recovery(site.call, source)
        self._unsent = range(math.prod(job.loop_shape))
        self._returned: collections.deque[range] = collections.deque()
        self._in_flight: dict[Future[Any], Task] = {}
        #: That of every task in flight.
        self._pool: Pool | None = None
        self._trial: Task | None = None
        #: Includes one whose submission has failed, since it may have been queued all the same.
        self._unrevoked: set[Task] = set()
        self._done: queue.SimpleQueue[Future[Any]] = queue.SimpleQueue()
        self._element_bytes = max(
            sum(e.nbytes for port, e in enumerate(job.extents) if job.is_divided(port)), 1
        )
        self._bytes_in_flight = 0
        self._chunk, self._least_chunk, self._finished = 1, 1, 0
        self._began = time.perf_counter()
        #: The workers that the job is still to be sent for, and the tasks that are taking it.
        self._uninformed: list[Hashable] = list(range(_FIRST_CARRIERS))
        self._carriers: dict[Task, Hashable] = {}

    def run(self) -> None:
        with deferred_interrupt():
            try:
                self._advance(0)
                while (
                    self._unsent
                    or self._returned
                    or self._in_flight
                    or self._recovery.trial is not None
                ):
                    if _core.is_interrupted():
                        raise errors.misuse("interrupted", str(self._call))
                    if not self._submit_next():
                        self._collect()
            finally:
                self._cancel()

    def _submit_next(self) -> bool:
        """Returns False if there is nothing to do but wait."""
        trial = self._recovery.trial
        elements = self._next_elements() if trial is None else trial
        if elements is None or (self._in_flight and trial is not None):
            return False
        if self._pool is None or not self._in_flight:
            self._pool = self._source.pool(self._call)
        pool, is_carrier = self._pool, bool(self._uninformed) or not elements
        if pool.failure and self._in_flight:
            return False

        task = Task(self._buffers, elements, self._residuals.for_task(elements), is_carrier)
        self._unrevoked.add(task)
        try:
            future = pool.submit(task, self, alone=trial is not None)
        except Exception as error:
            self._recovery.refused(pool, error)
            future = None
        if future is None:
            self._revoke(task)
            return pool.failure is not None

        if trial is not None:
            self._trial = task
        elif self._returned:
            self._returned.popleft()
        else:
            self._unsent = self._unsent[len(elements) :]
        if self._uninformed:
            self._carriers[task] = self._uninformed.pop()
        self._in_flight[future] = task
        self._bytes_in_flight += len(elements) * self._element_bytes
        # Unlike concurrent.futures.wait, this notices a future that a shutdown has cancelled.
        future.add_done_callback(self._done.put)
        return True

    def _next_elements(self) -> range | None:
        count, seconds = len(self._in_flight), time.perf_counter() - self._began
        first = _FIRST_TASKS
        if self._pool and self._pool.workers:  # Other pools have the next tasks waiting.
            first = self._pool.workers * (1 if self._pool.names_losses else 2)
        most = min(first + _TASKS_AFTER_A_SECOND * seconds**2, _MOST_TASKS)
        is_large = self._bytes_in_flight >= _BYTES_IN_FLIGHT and count > _CORES
        if count >= (1 if self._call.callee.ordered else most) or is_large:
            return None
        if self._returned:
            return self._returned[0]
        if self._call.callee.has_side_effect and self._pool and self._pool.names_losses:
            return self._unsent[:1] or None  # What a lost task has done cannot be done again.
        # The last tasks are smaller, so that the workers finish together.
        share = max(len(self._unsent) // (2 * _CORES), self._least_chunk)
        size = min(self._chunk, _TASK_BYTES // self._element_bytes, share)
        return self._unsent[: size or 1] or None

    def _collect(self) -> None:
        assert self._pool is not None
        pool = self._pool
        try:
            future = self._done.get(timeout=0.1)
        except queue.Empty:
            # The standard pool can forget a task that is submitted just as it breaks.
            if isinstance(pool.failure, BrokenExecutor) and (lost := self._without_result()):
                self._lose(pool, pool.failure, lost)
            return
        if future not in self._in_flight:
            return
        try:
            outcome: Outcome = future.result()
        except Exception as error:
            if pool.names_losses and isinstance(error, LostWorker | LateWorker):
                self._lose_member(pool, error, self._land(future))
            else:
                is_total = isinstance(error, BrokenExecutor)
                self._lose(pool, error, self._without_result() if is_total else [future])
        else:
            self._accept(self._land(future), outcome)
        if self._recovery.trial is None:
            pool.release(self)

    def _without_result(self) -> list[Future[Any]]:
        return [f for f in self._in_flight if not f.done() or f.cancelled() or f.exception()]

    def _land(self, future: Future[Any]) -> Task:
        task = self._in_flight.pop(future)
        self._revoke(task)
        self._carriers.pop(task, None)
        self._bytes_in_flight -= len(task.elements) * self._element_bytes
        return task

    def _revoke(self, task: Task) -> None:
        task.revoke()
        self._unrevoked.remove(task)

    def _accept(self, task: Task, outcome: Outcome) -> None:
        if outcome.failure is not None:
            raise errors.Failure(*outcome.failure.args)
        if outcome.uninformed is not None:
            self._returned += [task.elements] * (task is not self._trial)
            if outcome.uninformed not in (*self._uninformed, *self._carriers.values()):
                self._uninformed.append(outcome.uninformed)
            return
        if task is self._trial:
            self._returned += self._recovery.acquit()

        for port, block in enumerate(outcome.results, len(self._call.operands)):
            if block.size:
                self._buffers.memory(port, task.elements)[:] = block
        self._residuals.accept(task.residuals, outcome.residuals)
        if outcome.tolerated:
            self._owner.warn_of_nan(outcome.tolerated)
        count = len(task.elements)
        self._advance(count, outcome.failures)
        self._finished += count
        # A few quick elements may be followed by slow ones, so chunks grow by steps.
        fitting = int(_TASK_SECONDS * count / max(outcome.seconds, 1e-9))
        self._chunk = max(min(fitting, 16 * self._finished), 1)
        self._least_chunk = fitting // 16

    def _lose(self, pool: Pool, error: Exception, futures: list[Future[Any]]) -> None:
        """Cancelling them could stop a pool half way through ending its workers."""
        tasks = list(map(self._land, futures))
        self._uninformed = list(range(_FIRST_CARRIERS))
        if self._trial not in tasks:
            self._recovery.suspect(pool, error, [task.elements for task in tasks])
            return
        guilty, others = self._recovery.convict(pool, error)
        self._returned += others
        if guilty is not None:
            self._give_nan(guilty, error)

    def _lose_member(self, pool: Pool, error: LostWorker | LateWorker, task: Task) -> None:
        guilty, elements, nan_on = error.element, task.elements, self._call.callee.nan_on
        if guilty is None:
            raise self._recovery.failure_to_load(pool, error) from error
        if not (nan_on and isinstance(error, nan_on.exceptions)):
            kind = "TimeoutError" if isinstance(error, LateWorker) else "BrokenExecutor"
            error.args = (f"{error} To get NaN for such an element, pass nan_on={kind}.",)
            index = self._buffers.job.position(guilty).index
            raise errors.Failure(error, index, "".join(traceback.format_exception_only(error)))
        self._returned += filter(
            None, (range(elements.start, guilty), range(guilty + 1, elements.stop))
        )
        self._uninformed.append(task)  # For the worker that takes the lost one's place.
        self._give_nan(guilty, error)

    def _give_nan(self, element: int, error: Exception) -> None:
        wrappers.fill_results(self._call, np.nan, ElementPorts(self._buffers, element))
        self._residuals.accept_loss(element)
        where = errors.on_element(self._buffers.job.position(element).index)
        details = "".join(traceback.format_exception_only(error))
        self._owner.warn_of_nan(f"{where}, and took its worker with it:\n{details}")
        self._advance(1, 1)

    def _advance(self, calls: int, failures: int = 0) -> None:
        if self._progress:
            job = self._buffers.job
            size = math.prod(job.batch_shape[job.loop_rank :])
            self._progress.advance(calls * size, failures * size)

    def _cancel(self) -> None:
        """Returns only when no thread can touch the buffers, also after another Ctrl-C."""
        if self._pool is not None:
            self._pool.release(self)
        ends_workers = not self._call.callee.has_side_effect or _core.is_interrupted()
        while self._in_flight or self._unrevoked:
            with contextlib.suppress(KeyboardInterrupt):
                while self._in_flight:
                    assert self._pool is not None
                    self._pool.abandon(self._in_flight.popitem()[0], ends_worker=ends_workers)
                for task in list(self._unrevoked):
                    self._revoke(task)
