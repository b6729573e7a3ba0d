"""`executor=`: divides a batch into tasks, submits them, and gathers what they give."""

from __future__ import annotations

import collections
import concurrent.futures
import contextlib
import math
import os
import queue
import signal
import threading
import time
import uuid
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from jaxcb import _core
from jaxcb._base import errors
from jaxcb._base.errors import CallbackError
from jaxcb._model.operation import LOOPED_METHODS, Call
from jaxcb._runtime.hooks import Hooks
from jaxcb._runtime.tasks import Extent, Job, Loan, Outcome, PlanMaker, Runner, Task, memory_of

#: Long beside the cost of sending a task, and short enough for a bar and for Ctrl-C.
_TASK_SECONDS = 0.05
_TASK_BYTES = 4 * 2**20
_BYTES_IN_FLIGHT = 256 * 2**20
# An executor does not say how many workers it has. So the number of tasks in flight grows with the
# time that the batch has taken: a cluster fills up, and quick elements are soon sent in chunks.
_CORES = os.cpu_count() or 1
_FIRST_TASKS, _MORE_TASKS_PER_SECOND, _MOST_TASKS = max(32, 2 * _CORES), 32, 4096
#: Later tasks leave the job out, and a worker that lacks it says so.
_FIRST_CARRIERS = 2


class EnsembleHooks(Hooks):
    """The handler passes the whole batch. Each worker's own plan loops and checks."""

    def __init__(self, call: Call, has_peers: bool, make_plan: PlanMaker) -> None:
        super().__init__(call.at_compute_precision(), "cpu", has_peers)
        self._delegated, self._make_plan = call.for_worker(), make_plan
        self._runner: Runner | None = None
        self._name = uuid.uuid4()

    def invoke(self, operands: list[Any], *results: list[Any]) -> None:
        arrays = [*operands, *results[0]]
        job = self._job(arrays)
        runner = self._runner = self._runner or Runner(job)
        addresses = [array.ctypes.data for array in arrays]
        batch = _Batch(self._call, Loan(job, runner, addresses, (self._name, job.device_id)))
        with _deferred_interrupt() as is_interrupted:
            try:
                self._advance(0, job)
                while batch.is_unfinished:
                    if is_interrupted():
                        raise CallbackError(f"{self._call} was cancelled by Ctrl-C.")
                    if elements := batch.next_elements():
                        batch.submit(elements, self._residuals(job, operands, elements))
                    elif done := batch.wait():
                        self._accept(job, operands, results[0], *done)
            finally:
                batch.cancel()

    def _job(self, arrays: Sequence[Any]) -> Job:
        device_id, _, batch_shape = self.position()
        rank = len(batch_shape) if self._call.callee.vmap_method in LOOPED_METHODS else 0
        extents = tuple(
            Extent(a.shape[:rank] or (1,), a.shape[rank:], math.prod(a.shape[rank:]) * a.itemsize)
            for a in arrays
        )
        return Job(
            call=self._delegated,
            make_plan=self._make_plan,
            extents=extents,
            loop_shape=batch_shape[:rank] or (1,),
            is_looped=rank > 0,
            batch_shape=batch_shape,
            device_id=device_id,
            is_debugging=_core.is_debugging(),
        )

    def _residuals(self, job: Job, operands: Sequence[Any], elements: range) -> dict[int, Any]:
        if self._call.residual is None:
            return {}
        assert self.ticketing is not None
        return {at: self.ticketing.before(_last_part(job, operands, at)) for at in elements}

    def _accept(
        self, job: Job, operands: Any, results: Any, elements: range, outcome: Outcome
    ) -> None:
        assert self.ticketing is not None
        if self._call.residual is not None:
            for at, residual in outcome.residuals.items():
                self.ticketing.after(
                    _last_part(job, operands, at), _last_part(job, results, at), residual
                )
        if outcome.tolerated:
            self._warn_of_nan(outcome.tolerated)
        self._advance(len(elements), job)

    def _advance(self, calls: int, job: Job) -> None:
        if self.progress:
            self.progress.advance(calls, is_looped=job.is_looped)


@contextlib.contextmanager
def _deferred_interrupt() -> Iterator[Callable[[], bool]]:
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


def _last_part(job: Job, arrays: Sequence[Any], position: int) -> Sequence[Any]:
    """One element of the last array, which is where tickets are."""
    if not job.is_looped:
        return arrays[-1:]
    pairs = zip(job.index_of(position), arrays[-1].shape, strict=False)
    return [arrays[-1][(*(at if size != 1 else 0 for at, size in pairs), ...)]]


class _Batch:
    """The tasks of one batch, from their submission to the copying back of their results."""

    def __init__(self, call: Call, loan: Loan) -> None:
        assert call.callee.executor is not None
        self._call, self._loan, job = call, loan, loan.job
        self._executor: Any = call.callee.executor.value
        self._unsent = range(math.prod(job.loop_shape))
        self._returned: collections.deque[range] = collections.deque()
        self._in_flight: dict[concurrent.futures.Future[Any], Task] = {}
        #: Includes one whose submission has failed, since it may have been queued all the same.
        self._unrevoked: set[Task] = set()
        self._done: queue.SimpleQueue[concurrent.futures.Future[Any]] = queue.SimpleQueue()
        self._element_bytes = max(
            sum(e.nbytes for port, e in enumerate(job.extents) if job.is_divided(port)), 1
        )
        self._bytes_in_flight = 0
        self._chunk = 1
        self._began = time.perf_counter()
        #: The workers that the job is still to be sent for, and the tasks that are taking it.
        self._uninformed: list[Hashable] = list(range(_FIRST_CARRIERS))
        self._carriers: dict[Task, Hashable] = {}

    @property
    def is_unfinished(self) -> bool:
        return bool(self._unsent or self._returned or self._in_flight)

    def next_elements(self) -> range | None:
        count, seconds = len(self._in_flight), time.perf_counter() - self._began
        most = min(_FIRST_TASKS + _MORE_TASKS_PER_SECOND * seconds, _MOST_TASKS)
        is_large = self._bytes_in_flight >= _BYTES_IN_FLIGHT and count > _CORES
        if count >= (1 if self._call.callee.ordered else most) or is_large:
            return None
        if self._returned:
            return self._returned.popleft()
        # The last tasks are smaller, so that the workers finish together.
        size = min(self._chunk, _TASK_BYTES // self._element_bytes, len(self._unsent) // _CORES)
        elements, self._unsent = self._unsent[: size or 1], self._unsent[size or 1 :]
        return elements

    def submit(self, elements: range, residuals: dict[int, Any]) -> None:
        task = Task(self._loan, elements, residuals, carries_job=bool(self._uninformed))
        self._unrevoked.add(task)
        if self._uninformed:
            self._carriers[task] = self._uninformed.pop()
        try:
            future = self._executor.submit(task)
        except Exception as error:
            raise self._refusal(error) from error
        self._in_flight[future] = task
        self._bytes_in_flight += len(elements) * self._element_bytes
        # Unlike concurrent.futures.wait, this notices a future that a shutdown has cancelled.
        future.add_done_callback(self._done.put)

    def wait(self) -> tuple[range, Outcome] | None:
        """The next elements that are done, or None if there may be more to submit."""
        try:
            future = self._done.get(timeout=0.1)
        except queue.Empty:
            return None
        task = self._in_flight.pop(future)
        task.revoke()
        self._unrevoked.remove(task)
        self._carriers.pop(task, None)
        self._bytes_in_flight -= len(task.elements) * self._element_bytes
        try:
            outcome: Outcome = future.result()
        except Exception as error:
            raise self._refusal(error) from error
        if outcome.failure is not None:
            raise errors.Failure(*outcome.failure.args)
        if outcome.uninformed is not None:
            self._returned.append(task.elements)
            if outcome.uninformed not in (*self._uninformed, *self._carriers.values()):
                self._uninformed.append(outcome.uninformed)
            return None

        loan, count = self._loan, len(task.elements)
        for port, block in enumerate(outcome.results, len(self._call.operands)):
            if block.size:
                memory_of(loan.addresses[port], loan.job.extents[port], task.elements)[:] = block
        # A few quick elements may be followed by slow ones, so chunks grow by steps.
        fitting = int(_TASK_SECONDS * count / max(outcome.seconds, 1e-9))
        self._chunk = max(min(fitting, max(16 * count, self._chunk)), 1)
        return task.elements, outcome

    def cancel(self) -> None:
        """Returns only when no thread can touch the buffers, also after another Ctrl-C."""
        while self._in_flight or self._unrevoked:
            with contextlib.suppress(KeyboardInterrupt):
                while self._in_flight:
                    self._in_flight.popitem()[0].cancel()
                for task in list(self._unrevoked):
                    task.revoke()
                    self._unrevoked.remove(task)

    def _refusal(self, error: Exception) -> CallbackError:
        text = f"{type(error).__name__}: {error}".lower()
        if isinstance(error, concurrent.futures.BrokenExecutor) or "killedworker" in text:
            remedy = (
                "A worker has died, or could not load the function. Make a new executor, and look "
                "for a crash, too little memory, or an import that fails there."
            )
        elif "pickl" in text or "serializ" in text:
            remedy = (
                "The function and its static arguments must be picklable. Define it in a module, "
                "or use loky or Dask, which also take closures; or use threads."
            )
        else:
            remedy = "If it has been shut down, declare the callback with one that is running."
        return CallbackError(
            f"{self._call}: its executor, a {type(self._executor).__name__}, failed with "
            f"{type(error).__name__} ({error}). {remedy}"
        )
