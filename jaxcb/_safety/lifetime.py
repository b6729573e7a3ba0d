"""Keeps Python objects from pointing at XLA's memory after a call has failed."""

from __future__ import annotations

import contextlib
import gc
import inspect
import os
import sys
import threading
import time
import traceback
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxcb import _core
from jaxcb._safety.fractions import IntegerResult

_CONTAINERS = (tuple, list, dict, set, frozenset, types.CellType)
#: Types that cannot hide a pointer to an array's data.
_HARMLESS = (
    *(int, float, complex, str, bytes, range, slice, type, np.generic, np.dtype, np.ufunc),
    *(types.NoneType, types.ModuleType, types.FunctionType, types.CodeType, types.FrameType),
    _core.Buffer,
)
_MOST_OBJECTS_PER_FRAME = 10_000
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
#: In free-threaded Python every collection is a full one. A second is for when the first was
#: another thread's, and had begun too early.
_GENERATIONS = (2, 2) if "t" in sys.abiflags else (0, 1, 2)


def _make_heap_guard() -> None:
    """A search of the heap holds other threads' views, which would then seem to be kept."""
    global _heap_guard
    _heap_guard = threading.RLock()


_heap_guard: threading.RLock
_make_heap_guard()
os.register_at_fork(after_in_child=_make_heap_guard)


def free_views(is_any_held: Callable[[], bool]) -> bool:
    """Frees what only garbage or a tool holds. Returns whether a full collection has done it."""
    with _heap_guard:
        if not is_any_held():
            return False
        for generation in _GENERATIONS:
            _collect(generation)
            if not is_any_held():
                return generation == 2
        clear_debugged_frames()
        # A profiler's thread, such as Dask's, holds frames for a moment. JAX holds an array until
        # its queued work is done, and lets go in the next collection.
        for attempt in range(8):
            if not is_any_held():
                break
            time.sleep(0.001 * 2**attempt)
            gc.collect(0)
    return False


def _collect(generation: int) -> None:
    """Collects garbage. Python skips a collection while another thread is in one."""
    if generation < 2:
        gc.collect(generation)
        return
    for _ in range(1000):
        before = gc.get_stats()[2]["collections"]
        gc.collect()
        if gc.get_stats()[2]["collections"] > before:
            return
        time.sleep(0.001)


def clear_debugged_frames() -> None:
    """A debugger remembers the frames that it stopped in, and with them their arguments."""
    bdb = sys.modules.get("bdb")
    debuggers = (
        [item for item in gc.get_objects() if issubclass(type(item), bdb.Bdb)] if bdb else []
    )
    for debugger in debuggers:
        for value in list(vars(debugger).values()):
            frame = value if isinstance(value, types.FrameType) else None
            while frame is not None:
                caller = frame.f_back
                # Clearing the frame of a suspended generator would close it.
                if not frame.f_code.co_flags & _RESUMABLE:
                    _clear(frame)
                frame = caller
        if "curframe_locals" in vars(debugger) and vars(debugger).get("curframe") is None:
            vars(debugger)["curframe_locals"] = {}
    if debuggers:
        _collect(2)


def clear_traceback(error: BaseException) -> None:
    """Lets go of the frames of an exception that has been dealt with, and so of their arrays."""
    for link in _chain(error):
        for frame, _ in traceback.walk_tb(link.__traceback__):
            _clear(frame)
        link.__traceback__ = None


class BorrowedMemory:
    """The buffers of one call: their address ranges, and the bases of their NumPy views."""

    def __init__(self, ranges: Sequence[tuple[int, int]], anchors: Sequence[object]) -> None:
        self._ranges = ranges
        self._anchors = {id(anchor) for anchor in anchors}

    def release_from(self, error: BaseException, *, keep_traceback: bool) -> None:
        """Makes an exception, with its causes and their frames, safe to look at later."""
        found: list[Any] = []
        for link in _chain(error):
            found += _contents([link.args, *vars(link).values()])
            for frame, _ in traceback.walk_tb(link.__traceback__):
                contents = _contents(gc.get_referents(frame)) if keep_traceback else [object()]
                if all(issubclass(type(item), np.ndarray) for item in contents):
                    found += contents
                else:
                    _clear(frame)
            if not keep_traceback:
                # It would keep the frames of the callers alive, with all their arrays.
                link.__traceback__ = None
        self.release(found)

    def find_everywhere(self) -> list[Any]:
        with _heap_guard:
            return self._search_heap()

    def _search_heap(self) -> list[Any]:
        """The collector tracks no array, but it tracks their owners."""
        found, level = [], gc.get_objects()
        while level:
            untracked = [item for item in gc.get_referents(*level) if not gc.is_tracked(item)]
            found += [item for item in untracked if issubclass(type(item), np.ndarray)]
            found += [item for item in level if type(item) in (memoryview, IntegerResult)]
            level = [item for item in untracked if type(item) in (tuple, dict)]
        return list({id(item): item for item in found if self._is_borrowed(item)}.values())

    def release(self, items: Iterable[Any]) -> None:
        # Decided for all first, because releasing one breaks the chain of bases of another.
        for item in [item for item in items if self._is_borrowed(item)]:
            if isinstance(item, memoryview):
                with contextlib.suppress(BufferError):
                    item.release()
            else:
                _core.detach_array(item)

    def _is_borrowed(self, item: Any) -> bool:
        """By descent and not by address alone: the caller's own arrays may share the memory."""
        if not issubclass(type(item), np.ndarray | memoryview) or id(item) in self._anchors:
            return False
        last_array = None
        while item is not None and id(item) not in self._anchors:
            if isinstance(item, np.ndarray):
                last_array, item = item, item.base
            elif isinstance(item, memoryview):
                try:
                    item = item.obj
                except ValueError:  # Released already.
                    return False
            elif _hides_its_owner(item):
                address = 0 if last_array is None else last_array.__array_interface__["data"][0]
                return any(start <= address < end for start, end in self._ranges)
            else:  # np.lib.stride_tricks puts an object with a `base` in between.
                item = getattr(item, "__dict__", {}).get("base")
        return item is not None


def _hides_its_owner(base: Any) -> bool:
    """DLPack's capsule, or the base that Numba gives to a slice."""
    name = type(base).__name__
    return name == "_MemInfo" or (name == "PyCapsule" and "dltensor" in repr(base))


def _chain(error: BaseException) -> Iterator[BaseException]:
    # The exception that the caller is handling is no part of this failure.
    seen = {id(None), id(sys.exception())} - {id(error)}
    pending: list[Any] = [error]
    while pending:
        link = pending.pop()
        if id(link) not in seen:
            seen.add(id(link))
            pending += [link.__cause__, link.__context__]
            pending += link.exceptions if isinstance(link, BaseExceptionGroup) else ()
            yield link


def _contents(roots: Iterable[Any]) -> list[Any]:
    """What is within nested containers, less what is harmless."""
    contents, pending, seen = [], list(roots), set()
    while pending:
        item = pending.pop()
        if issubclass(type(item), _HARMLESS) or id(item) in seen:
            continue
        seen.add(id(item))
        if issubclass(type(item), _CONTAINERS) and len(seen) < _MOST_OBJECTS_PER_FRAME:
            pending += gc.get_referents(item)
        else:
            contents.append(item)
    return contents


def _clear(frame: types.FrameType) -> None:
    with contextlib.suppress(RuntimeError):  # It is still running, so it is not the function's.
        frame.clear()
        # Before Python 3.13 this is a snapshot, which keeps the values.
        if (
            frame.f_code.co_flags & inspect.CO_OPTIMIZED
            and type(snapshot := frame.f_locals) is dict
        ):
            snapshot.clear()
