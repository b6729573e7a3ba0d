"""The processes of a `ProcessPool`: each is the one worker of an executor of loky's.

They are forked from a server that has imported JAX, which is most of the time of a start.
"""

from __future__ import annotations

import contextlib
import ctypes
import io
import multiprocessing
import os
import re
import signal
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Future, wait
from multiprocessing import context, forkserver, popen_forkserver, reduction, spawn, util
from typing import Any

import loky

from jaxcb._routes.executors.heartbeat import Heartbeat, LateWorker, LostWorker

_POLL_SECONDS = 0.05
_LIBC = ctypes.CDLL(None)
#: Waits for the end of its standard input, and then ends its process group.
_REAPER = "exec 3<&0; (read line <&3; kill -9 0) &"


class Server(context.ForkServerContext):
    """The standard one belongs to the whole process, and runs the main script again in a child."""

    def __init__(self) -> None:
        self._server: Any = forkserver.ForkServer()
        self._server.set_forkserver_preload(["jax", "jaxcb", __name__])

    def Process(self, *, env: object = None, **kwargs: Any) -> Any:  # type: ignore[override]
        return _Process(self._server, **kwargs)

    def stop(self) -> None:
        """It waits for the workers."""
        self._server._stop()


class _Process(context.ForkServerProcess):
    def __init__(self, server: Any, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.servers = [server]

    @staticmethod
    def _Popen(process: Any) -> Any:
        return _Popen(process)


class _Popen(popen_forkserver.Popen):
    _fds: list[int]

    def _launch(self, process: Any) -> None:
        server, message = process.servers.pop(), io.BytesIO()
        settings = spawn.get_preparation_data(process.name)
        settings = {key: value for key, value in settings.items() if "main" not in key}
        context.set_spawning_popen(self)
        try:
            for part in (settings, process):
                reduction.dump(part, message)
        finally:
            context.set_spawning_popen(None)
        self.sentinel, pipe = server.connect_to_new_process(self._fds)
        # The child learns that this process has let go of it, or has ended, when `pipe` closes.
        self.finalizer = util.Finalize(self, _close, (pipe, self.sentinel))
        with open(pipe, "wb", closefd=False) as file:
            file.write(message.getbuffer())
        self.pid = forkserver.read_signed(self.sentinel)


def _close(*descriptors: int) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


def _start(beat: Heartbeat) -> None:
    """A thread could not end the worker while C code holds the GIL, so a process does."""
    os.setsid()
    parent: Any = multiprocessing.parent_process()
    subprocess.run(["/bin/sh", "-c", _REAPER], stdin=parent.sentinel, check=True)
    beat.adopt(os.getpid())


def _run(work: Callable[[], Any], has_members: bool) -> Any:
    beat = Heartbeat.own
    assert beat is not None
    beat.receive() if has_members else beat.begin(0)
    try:
        return work()
    finally:
        beat.end()
        # A worker never exits in the way that would write these out.
        _LIBC.fflush(None)
        sys.stdout.flush()


class Worker:
    """For one thread at a time. It gets a new process after each that it has lost."""

    def __init__(self, server: Server, timeout: float | None) -> None:
        self._server, self._timeout, self._beat = server, timeout, Heartbeat()
        self._executor: Any = None

    def run(self, work: Callable[[], Any], has_members: bool, is_wanted: Callable[[], bool]) -> Any:
        """Work that `has_members` tells the heartbeat of each."""
        is_new = self._executor is None
        if is_new:
            self._beat = Heartbeat()
            self._executor = loky.ProcessPoolExecutor(
                1, context=self._server, initializer=_start, initargs=(self._beat,)
            )
        self._beat.reset()
        try:
            future = self._executor.submit(_run, work, has_members)
            self._wait(future, is_wanted)
        except BrokenExecutor as error:
            cause: BaseException | None = error
        else:
            # The work itself may raise it.
            cause = future.exception()
            if not (isinstance(cause, BrokenExecutor) and self._executor._flags.broken):
                return future.result()
        self.close(kills=True)
        if not (is_new or self._beat.has_received):  # It may have died while it was idle.
            return self.run(work, has_members, is_wanted)
        raise self._loss(cause)

    def _wait(self, future: Future[Any], is_wanted: Callable[[], bool]) -> None:
        while wait([future], _POLL_SECONDS).not_done:
            element, seconds = self._beat.running()
            is_late = self._timeout is not None and seconds > self._timeout
            if is_late or (self._beat.pid and not is_wanted()):
                self.close(kills=True)
                error = LateWorker(
                    f"It ran for more than timeout={self._timeout} seconds, and was ended."
                )
                error.element = element
                raise error

    def _loss(self, cause: Any) -> LostWorker:
        codes = re.search(r"exit codes of the workers are \{(.*?)\}", str(cause))
        how = codes[1] if codes else str(cause.__cause__ or cause).strip(" \n'\"").split("\n")[-1]
        error = LostWorker(f"The worker has ended: {how}.")
        error.element = self._beat.running()[0]
        return error

    def close(self, *, kills: bool = False) -> None:
        """Ends the process, and the programs that it has started."""
        if self._executor is None:
            return
        executor, self._executor = self._executor, None
        if not kills:
            executor.shutdown()
        if self._beat.pid:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._beat.pid, signal.SIGKILL)
        executor.shutdown()
