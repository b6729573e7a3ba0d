"""`memoize`: a bounded cache for functions of arrays."""

from __future__ import annotations

import collections
import functools
import threading
import types
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any, Generic, NamedTuple, Self, TypeVar, overload

import jax
import numpy as np

from jaxcb import _core
from jaxcb._base.portable import Portable
from jaxcb._base.thread_owned import Inboxes, ThreadOwned, release_waiting
from jaxcb._model import functions
from jaxcb._model.nodes import Static
from jaxcb._residuals.changes import share_on_purpose
from jaxcb.device.cupy_arrays import is_cupy_array

R = TypeVar("R")


class CacheInfo(NamedTuple):
    hits: int
    misses: int
    maxsize: int | None
    currsize: int


class Memoized(Portable, Generic[R]):
    """A function with a cache, as `memoize` returns it."""

    __slots__ = ("_by_device", "_function", "_guard", "_hits", "_inboxes", "_maxsize", "_misses")

    def __init__(self, function: Callable[..., R], maxsize: int | None) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._maxsize = function, maxsize
        self._guard = threading.Lock()
        self._by_device: dict[Hashable, collections.OrderedDict[Hashable, Future[ThreadOwned]]] = {}
        self._inboxes = Inboxes()
        self._hits = self._misses = 0

    def __get__(self, instance: object, owner: type | None = None) -> Self:
        if instance is None:
            return self
        return types.MethodType(self, instance)  # type: ignore[return-value]

    def __call__(self, /, *args: Any, **kwargs: Any) -> R:
        if _core.ReleaseFlag.take():
            release_waiting()
        leaves, treedef = jax.tree.flatten((args, kwargs))
        leaves = [self._comparable(leaf) for leaf in leaves]
        key = (treedef, *map(_key, leaves))
        device = _device()
        with self._guard:
            entries = self._by_device.setdefault(device, collections.OrderedDict())
            entry = entries.get(key)
            is_miss = entry is None
            if entry is None:
                self._misses += 1
                entry = entries[key] = Future()
            else:
                self._hits += 1
                entries.move_to_end(key)
            # Evicting first keeps the bound while the new value is computed.
            excess = 0 if self._maxsize is None else len(entries) - self._maxsize
            evicted = [entries.popitem(last=False) for _ in range(excess)]
        del evicted  # Outside the lock, since a finaliser may come back here.

        if is_miss:
            try:
                args, kwargs = jax.tree.unflatten(treedef, map(_private_copy, leaves))
                held = ThreadOwned(self._function(*args, **kwargs), self._inboxes)
                share_on_purpose(held)
                entry.set_result(held)
            except BaseException:
                with self._guard:
                    if entries.get(key) is entry:
                        del entries[key]
                entry.set_exception(_Failed())
                raise
        # Threads that want the same value wait for the one that computes it, or try themselves.
        value: R = self(*args, **kwargs) if entry.exception() else entry.result().value
        return value

    def cache_info(self) -> CacheInfo:
        """Hits, misses, `maxsize`, and the number of values held over all devices."""
        with self._guard:
            size = sum(map(len, self._by_device.values()))
            return CacheInfo(self._hits, self._misses, self._maxsize, size)

    def cache_clear(self) -> None:
        """Drops every value, and resets the counts."""
        with self._guard:
            dropped, self._by_device = self._by_device, {}
            self._hits = self._misses = 0
        dropped.clear()

    def _comparable(self, leaf: Any) -> Any:
        is_host_buffer = isinstance(leaf, _core.Buffer) and leaf.__dlpack_device__()[0] == 1
        if is_host_buffer or isinstance(leaf, jax.Array):
            return np.asarray(leaf)
        if isinstance(leaf, np.ndarray):
            if not leaf.dtype.hasobject and not isinstance(leaf, np.ma.MaskedArray):
                return leaf
        elif is_cupy_array(leaf) or (
            isinstance(leaf, Hashable) and not hasattr(leaf, "__dlpack__")
        ):
            return leaf
        library = type(leaf).__module__.partition(".")[0]
        raise TypeError(
            f"{functions.name_of(self._function)}: memoize got an object of type "
            f"{type(leaf).__name__} from {library}, whose contents it cannot compare. Pass plain "
            "NumPy or CuPy arrays, or hashable values, and build other objects inside the function."
        )


class _Failed(Exception):
    """Tells waiting threads that the value will not come."""


def _key(leaf: Any) -> Hashable:
    if isinstance(leaf, np.ndarray):
        return leaf.dtype, leaf.shape, leaf.tobytes()
    if is_cupy_array(leaf):
        return leaf.device.id, _key(leaf.get())
    return Static(leaf)


def _private_copy(leaf: Any) -> Any:
    return leaf.copy(order="K") if isinstance(leaf, np.ndarray) or is_cupy_array(leaf) else leaf


def _device() -> Hashable:
    running = _core.running_call()
    return (running.platform, _core.current_run()[1]) if running else ("cpu", 0)


@overload
def memoize(fn: Callable[..., R], *, maxsize: int | None = 4) -> Memoized[R]: ...
@overload
def memoize(
    fn: int | None = None, *, maxsize: int | None = 4
) -> Callable[[Callable[..., R]], Memoized[R]]: ...
def memoize(fn: Callable[..., Any] | int | None = None, *, maxsize: int | None = 4) -> Any:
    """`functools.lru_cache` for functions of NumPy or CuPy arrays.

    It is how a callback and its rules share a factorisation or a plan. Arrays are keyed by their
    bits, shape and dtype, and the function gets private copies that it may keep. The result is
    thread-safe, and has `cache_info()` and `cache_clear()`. A CuPy array is copied to the host to
    be compared, which waits for the current stream.

    ```python
    inverse = jaxcb.memoize(np.linalg.inv)
    assert inverse(np.eye(3)) is inverse(np.eye(3))
    ```

    Args:
        fn: The function. Without it, the call returns a decorator.
        maxsize: How many values to hold for each device; `None` for no bound.
    """
    if isinstance(fn, int):
        fn, maxsize = None, fn
    if maxsize is not None and (not isinstance(maxsize, int) or maxsize < 0):
        raise ValueError(f"memoize: got maxsize={maxsize!r}. Give an integer from 0, or None.")
    if fn is None:
        return functools.partial(memoize, maxsize=maxsize)
    return Memoized(fn, maxsize)._made_by(memoize, fn, maxsize=maxsize)
