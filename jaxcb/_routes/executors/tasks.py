"""What an executor is given: some elements of a batch, to run through a plan of their own.

A task knows XLA's buffers only by address. A thread runs it as it is. Any other worker can get it
only by pickling, which makes the copies, so jaxcb need not know what kind of executor it has.
"""

from __future__ import annotations

import collections
import ctypes
import dataclasses
import functools
import math
import os
import threading
import time
import uuid
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from jaxcb import _core
from jaxcb._base import errors
from jaxcb._model.operation import Call, DriverRequest
from jaxcb._residuals.exchange import Exchange
from jaxcb._residuals.remote import TaskResiduals, WorkerExchange
from jaxcb._routes.executors.heartbeat import Heartbeat
from jaxcb._routes.python import python_route
from jaxcb._routes.route import CallOwner, CallSite, make_plan, member_at
from jaxcb._runtime.context import Position

Bytes: TypeAlias = np.ndarray[Any, np.dtype[np.uint8]]

_MOST_KEPT_JOBS = 3


@dataclass(frozen=True)
class Extent:
    """How one port's buffer is divided among the calls."""

    #: Its sizes along the axes that are looped over; 1 where it is not mapped.
    batch: tuple[int, ...]
    #: Of what one call sees.
    shape: tuple[int, ...]
    nbytes: int

    def offset(self, index: Sequence[int]) -> int:
        return self.part(index) * self.nbytes

    def part(self, index: Sequence[int]) -> int:
        position = 0
        for size, at in zip(self.batch, index, strict=True):
            position = position * size + (at if size != 1 else 0)
        return position


@dataclass(frozen=True)
class Job:
    """What all the tasks of one batch share."""

    call: Call
    extents: tuple[Extent, ...]
    loop_rank: int
    batch_shape: tuple[int, ...]
    device_id: int
    is_debugging: bool
    #: The caller's `np.errstate`.
    errstate: dict[str, Any]
    request: DriverRequest | None

    @functools.cached_property
    def loop_shape(self) -> tuple[int, ...]:
        """`(1,)` if one call sees the whole batch."""
        return self.batch_shape[: self.loop_rank] or (1,)

    def position(self, element: int) -> Position:
        if member := member_at(self.request, self.index_of(element)[: self.loop_rank]):
            return Position(self.device_id, *member)
        hidden = self.call.looped_axes
        index = self.index_of(element)[hidden : self.loop_rank]
        return Position(self.device_id, index, self.batch_shape[hidden:])

    def index_of(self, position: int) -> tuple[int, ...]:
        return tuple(map(int, np.unravel_index(position, self.loop_shape)))

    def is_divided(self, port: int) -> bool:
        """Whether each element has a part of the port that no other needs."""
        return self.extents[port].batch == self.loop_shape


@dataclass
class Outcome:
    """What a task sends back."""

    seconds: float = 0
    #: By position in the batch.
    residuals: dict[int, Any] = field(default_factory=dict)
    failure: errors.Failure | None = None
    #: The first traceback that `nan_on` has caught.
    tolerated: str | None = None
    #: How many calls it has caught.
    failures: int = 0
    #: The results, if the task worked on copies.
    results: Sequence[Bytes] = ()
    #: Set if nothing ran, since the worker of this name has not been sent the job.
    uninformed: Hashable = None


class _Running(threading.local):
    """The task that a thread is in."""

    job: Job
    outcome: Outcome
    residuals: TaskResiduals
    #: The position of the element at which the plan's loop starts.
    start: int

    def element(self) -> int:
        return self.start + _core.current_position()[0][0]


class _TaskOwner(CallOwner):
    def __init__(self, call: Call, running: _Running, beat: Heartbeat | None) -> None:
        super().__init__(call)
        self._running = running
        if beat is not None:
            self.before_call = lambda: beat.begin(running.start + _core.current_position()[0][0])

    def position(self) -> Position:
        return self._running.job.position(self._running.element())

    def exchange(self, *, on_gpu: bool) -> Exchange:
        running = self._running
        return WorkerExchange(self._call, lambda: (running.residuals, running.element()))

    def record(self, failure: errors.Failure) -> str:
        error, _, details = failure.args
        self._running.outcome.failure = errors.Failure(error, self.position().index, details)
        return ""

    def warn_of_nan(self, details: str) -> None:
        self._running.outcome.tolerated = self._running.outcome.tolerated or details
        self._running.outcome.failures += 1


class Runner:
    """Runs elements of one call, from any number of threads. Its plan loops over one axis."""

    def __init__(
        self,
        call: Call,
        batches: Sequence[tuple[int, ...]],
        shared: frozenset[int],
        *,
        fills_pool: bool = False,
        beat: Heartbeat | None = None,
    ) -> None:
        """The arguments are as in a `CallSite`."""
        self._running = _Running()
        batch_rank = 1 + max(map(len, batches), default=0)
        owner = _TaskOwner(call, self._running, beat)
        site = CallSite(
            call, owner, "cpu", batch_rank, 1, batches, fills_pool=fills_pool, shared=shared
        )
        self._plan = make_plan(site, python_route(site))

    def run(
        self, job: Job, addresses: Sequence[int], elements: range, residuals: TaskResiduals
    ) -> Outcome:
        run, outcome, began = self._running, Outcome(residuals=residuals.made), time.perf_counter()
        run.job, run.outcome, run.residuals, run.start = job, outcome, residuals, elements.start
        try:
            while run.start < elements.stop and outcome.failure is None:
                index = job.index_of(run.start)
                count = min(elements.stop - run.start, job.loop_shape[-1] - index[-1])
                buffers = [
                    (address + part.offset(index), (min(count, part.batch[-1]), *part.shape))
                    for address, part in zip(addresses, job.extents, strict=True)
                ]
                with np.errstate(**job.errstate):
                    refusal = self._plan(buffers)
                if refusal:
                    outcome.failure = errors.Failure(RuntimeError(refusal), (), refusal)
                run.start += count
        finally:
            vars(run).clear()
        outcome.seconds = time.perf_counter() - began
        return outcome


@dataclass
class Buffers:
    """XLA's buffers for one batch, with the job and the runner that work on them."""

    job: Job
    runner: Runner
    addresses: Sequence[int]
    #: Names the call site and the device. A worker keeps only the latest job of each.
    slot: Hashable
    name: uuid.UUID = field(default_factory=uuid.uuid4)

    def memory(self, port: int, parts: range) -> Bytes:
        extent = self.job.extents[port]
        size, start = len(parts) * extent.nbytes, parts.start * extent.nbytes
        memory: Any = (
            (ctypes.c_char * size).from_address(self.addresses[port] + start) if size else b""
        )
        return np.frombuffer(memory, np.uint8)


@dataclass(frozen=True)
class ElementPorts:
    """One element's part of the buffers."""

    buffers: Buffers
    position: int

    def port_shape(self, port: int, /) -> tuple[int, ...]:
        return self.buffers.job.extents[port].shape

    def read_port(self, port: int, /) -> bytes:
        return self._memory(port).tobytes()

    def fill_port(self, port: int, pattern: bytes) -> None:
        if (memory := self._memory(port)).size:
            memory.reshape(-1, len(pattern))[:] = np.frombuffer(pattern, np.uint8)

    def _memory(self, port: int) -> Bytes:
        job = self.buffers.job
        part = job.extents[port].part(job.index_of(self.position))
        return self.buffers.memory(port, range(part, part + 1))


class Task:
    """A range of elements, as a function that an executor can call or pickle."""

    def __init__(
        self, buffers: Buffers, elements: range, residuals: TaskResiduals, carries_job: bool
    ) -> None:
        self.elements, self.residuals, self._carries_job = elements, residuals, carries_job
        self._buffers: Buffers | None = buffers
        self._process = os.getpid()
        self._using_buffers = threading.Lock()
        # Dask would otherwise pickle the task several times, to name it.
        self.__dask_tokenize__ = functools.partial(str, uuid.uuid4())

    def __call__(self) -> Outcome | None:
        if os.getpid() != self._process:  # Forked with the task in hand.
            make, arguments = self.__reduce__()
            return make(*arguments)()  # type: ignore[no-any-return]
        with self._using_buffers:
            if (buffers := self._buffers) is None:
                return None
            return buffers.runner.run(buffers.job, buffers.addresses, self.elements, self.residuals)

    def __reduce__(self) -> tuple[Any, tuple[Any, ...]]:
        with self._using_buffers:
            if (buffers := self._buffers) is None:
                return functools.partial, (int,)
            job, own, shared = buffers.job, {}, {}
            for port in range(len(job.call.operands)):
                if job.is_divided(port):
                    own[port] = buffers.memory(port, self.elements).copy()
                elif self._carries_job:
                    whole = range(math.prod(job.extents[port].batch))
                    shared[port] = buffers.memory(port, whole).copy()
            claims = self.residuals.packed()
        carried = (job, shared) if self._carries_job else None
        arguments = (buffers.slot, buffers.name, carried, own, self.elements, claims)
        return functools.partial, (run_copy, *arguments)

    def revoke(self) -> None:
        """Waits if a thread is using the buffers, and keeps any from starting to."""
        self._buffers = None
        with self._using_buffers:
            pass


_kept: collections.OrderedDict[Hashable, tuple[uuid.UUID, Job, Runner, dict[int, Bytes]]]
_kept = collections.OrderedDict()
_kept_guard = threading.Lock()
_machine = uuid.uuid4()


def run_copy(
    slot: Hashable,
    name: uuid.UUID,
    carried: tuple[Job, dict[int, Bytes]] | None,
    own: dict[int, Bytes],
    elements: range,
    claims: dict[int, Any],
) -> Outcome:
    """A task, in a worker that has unpickled it."""
    with _kept_guard:
        if slot not in _kept or _kept[slot][0] != name:
            if carried is None:
                return Outcome(uninformed=(_machine, os.getpid()))
            _kept.pop(slot, None)
            job, shared = carried
            ports = zip(job.extents, job.call.operands, strict=False)
            batches = [part.shape[: len(part.shape) - len(port.shape)] for part, port in ports]
            runner = Runner(job.call, batches, frozenset(shared), beat=Heartbeat.own)
            _kept[slot] = name, job, runner, _aligned(shared)
            if len(_kept) > _MOST_KEPT_JOBS:
                _kept.popitem(last=False)
        _, job, runner, shared = _kept[slot]

    results = {
        port: np.empty(len(elements) * job.extents[port].nbytes, np.uint8)
        for port in range(len(job.call.operands), len(job.extents))
    }
    blocks = shared | _aligned(own) | results
    addresses = [
        blocks[port].ctypes.data - (port not in shared) * elements.start * extent.nbytes
        for port, extent in enumerate(job.extents)
    ]
    _core.add_debug_depth(job.is_debugging)
    try:
        outcome = runner.run(job, addresses, elements, TaskResiduals.unpacked(claims))
    finally:
        _core.add_debug_depth(-job.is_debugging)
    return dataclasses.replace(outcome, results=list(results.values()))


def _aligned(blocks: dict[int, Bytes]) -> dict[int, Bytes]:
    """Unpickled bytes may lie anywhere in a message."""
    return {port: b.copy() if b.ctypes.data % 16 else b for port, b in blocks.items()}
