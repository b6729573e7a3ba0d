"""`ProcessPool`: an executor for code that may stop, crash or hang."""

from __future__ import annotations

import concurrent.futures
import functools
import numbers
import queue
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from jaxcb._routes.executors.tasks import Task

if TYPE_CHECKING:
    from jaxcb._routes.executors.workers import Server, Worker

P = ParamSpec("P")
T = TypeVar("T")


class ProcessPool(concurrent.futures.Executor):
    """Worker processes for code that holds the GIL, or that may stop, crash or hang.

    A member that ends its worker raises `concurrent.futures.BrokenExecutor`, and one that runs too
    long raises `TimeoutError`. Either way the others go on. The workers start at first use, take
    functions from a script or a notebook, and end with the program. It needs the extra `processes`.

    ```python
    pool, failures = jaxcb.ProcessPool(timeout=600), (BrokenExecutor, TimeoutError)
    f = jaxcb.buffer_callback(lambda x: os._exit(1) if x < 0 else x, executor=pool, nan_on=failures)
    assert jnp.isnan(jax.vmap(f)(jnp.array([1.0, -1.0]))).tolist() == [False, True]
    ```

    Args:
        workers: How many processes. By default, one for each core that this one may use.
        timeout: The seconds that one member may take. By default there is no limit.
    """

    def __init__(self, workers: int | None = None, timeout: float | None = None) -> None:
        try:
            import loky

            from jaxcb._routes.executors.workers import Server, Worker
        except ImportError as error:
            raise ImportError(
                f"ProcessPool needs loky, but importing it failed ({error}). Install jaxcb's extra "
                "processes."
            ) from error
        _check("workers", workers, numbers.Integral, "a whole number of at least 1")
        _check("timeout", timeout, numbers.Real, "a number of seconds above 0")
        self._max_workers, self._timeout = int(workers or loky.cpu_count()), timeout
        server = Server()
        every = [Worker(server, timeout) for _ in range(self._max_workers)]
        # The last to be used comes first, so that a few calls need few processes.
        self._idle: queue.LifoQueue[Worker] = queue.LifoQueue()
        for worker in every:
            self._idle.put(worker)
        self._threads = concurrent.futures.ThreadPoolExecutor(
            self._max_workers, "jaxcb.ProcessPool"
        )
        self._abandoned: weakref.WeakKeyDictionary[Any, threading.Event]
        self._abandoned = weakref.WeakKeyDictionary()
        self._close = functools.partial(_close, self._threads, every, server)
        # A collection may come on any thread, and on one of these it could not wait for them.
        weakref.finalize(self, _in_background, self._close).atexit = False

    def submit(
        self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> concurrent.futures.Future[T]:
        is_abandoned = threading.Event()
        work = functools.partial(fn, *args, **kwargs)
        future = self._threads.submit(_run, self._idle, work, isinstance(fn, Task), is_abandoned)
        self._abandoned[future] = is_abandoned
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._threads.shutdown(wait=False, cancel_futures=cancel_futures)
        self._close() if wait else _in_background(self._close)

    def _abandon(self, future: concurrent.futures.Future[Any]) -> None:
        """Ends the worker that runs it, unless it finishes at once."""
        self._abandoned[future].set()

    def __repr__(self) -> str:
        return f"ProcessPool(workers={self._max_workers}, timeout={self._timeout})"


def _check(name: str, value: Any, kind: type, wanted: str) -> None:
    is_kind = isinstance(value, kind) and not isinstance(value, bool)
    if value is not None and not (is_kind and value > 0):
        error = ValueError if is_kind else TypeError
        raise error(f"ProcessPool: got {name}={value!r}. Give {wanted}, or None.")


def _run(
    idle: queue.LifoQueue[Worker],
    work: Callable[[], Any],
    has_members: bool,
    is_abandoned: threading.Event,
) -> Any:
    worker = idle.get()
    try:
        return worker.run(work, has_members, lambda: not is_abandoned.is_set())
    finally:
        idle.put(worker)


def _close(threads: concurrent.futures.Executor, workers: list[Worker], server: Server) -> None:
    threads.shutdown()
    for worker in workers:
        worker.close()
    server.stop()


def _in_background(close: Callable[[], None]) -> None:
    threading.Thread(target=close, daemon=True).start()
