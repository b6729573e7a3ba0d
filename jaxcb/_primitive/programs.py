"""The small compiled programs through which calls run outside `jit`.

JAX's own cache for eager primitives keeps thousands of functions alive. The programs here refer
to their function weakly and are dropped with it. Work that is still queued keeps it alive instead.
"""

from __future__ import annotations

import _thread
import collections
import contextlib
import functools
import gc
import sys
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

from jaxcb._base import _compat, dtypes
from jaxcb._base.cache import Cache
from jaxcb._model import functions, nodes
from jaxcb._model.nodes import Static
from jaxcb._model.operation import Call, Driver, Operation
from jaxcb._primitive import primitive

#: Returns a pair of its results and an empty array that is ready when they are, or one small array.
Program: TypeAlias = Callable[..., Any]

_SMALL_SIZE = 4096

_queued: collections.deque[tuple[Any, object]] = collections.deque()
_queued_guard = threading.Lock()


_programs_by_function: dict[Hashable, tuple[object, Cache]] = {}
_programs_of_unreferenceable = Cache()


def programs_of(function: Any) -> Cache:
    """The cache that lasts as long as a function does."""
    key = functions.identity(function)
    entry = _programs_by_function.get(key)
    if entry is None:
        forget = functools.partial(_programs_by_function.pop, key)
        if reference := functions.weak_reference(function, forget):
            entry = _programs_by_function.setdefault(key, (reference, Cache()))
        else:
            entry = _programs_of_unreferenceable.get(
                key, lambda: (function, Cache()), is_plain=False
            )
    return entry[1]


def compile_program(name: str, function: Callable[..., Any]) -> Program:
    def program(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        # A second output is a third of the cost of a small call, which is usually done on return.
        is_small = isinstance(result, jax.Array) and result.size <= _SMALL_SIZE
        if is_small and not dtypes.is_key(result) and jax.default_backend() == "cpu":
            return result
        return result, np.zeros(0, bool)

    program.__name__ = program.__qualname__ = name
    return _compat.jit_as_primitive(program)


def keep_while_queued(owner: object, outputs: Any) -> Any:
    """Returns the results among a program's outputs."""
    if type(outputs) is not tuple and outputs.is_ready() and not _queued:
        return outputs
    result, done = outputs if type(outputs) is tuple else (outputs, outputs)
    is_queued = not done.is_ready()
    if is_queued and done is result:
        done = jax.device_put(result, may_alias=False)  # The caller may donate the result.
    if is_queued:
        _queued.append((done, owner))
    _drop_finished()
    return result


def _drop_finished() -> None:
    finished = []  # Released outside the lock, since a finaliser may call a callback.
    if _queued_guard.acquire(blocking=False):
        try:
            while _queued and _queued[0][0].is_ready():
                finished.append(_queued.popleft())
        finally:
            _queued_guard.release()


def _before_collection(phase: str, details: dict[str, int]) -> None:
    """Lets go of the last call's objects, though no other call follows.

    A collection can interrupt JAX, or this module, at any point, so another thread asks JAX. It is
    a bare one, since the interrupted code may hold a lock of `threading`.
    """
    if _queued and phase == "start" and details["generation"] == 2 and not sys.is_finalizing():
        running = threading.Lock()
        running.acquire()
        with contextlib.suppress(RuntimeError):  # No thread can start at exit.
            _thread.start_new_thread(_drop_finished_and_release, (running,))
            running.acquire(timeout=0.1)


def _drop_finished_and_release(running: threading.Lock) -> None:
    _drop_finished()
    running.release()


def _program(operation: Operation, batch_rank: int) -> Program:
    return compile_program(
        str(operation), lambda *values: primitive.bind(operation, values, batch_rank)
    )


def _evaluate(*operands: jax.Array, operation: Operation, batch_rank: int) -> Sequence[jax.Array]:
    """Reached from `vmap` or `grad` outside `jit`."""
    weak = operation.for_eager_program()
    if weak is None and not isinstance(operation, Driver):
        return operation.expand(operands, batch_rank)
    if weak is None:
        with _compat.compiling():
            return list(keep_while_queued(operation, _program(operation, batch_rank)(*operands)))

    is_plain = isinstance(weak, Call) and all(
        nodes.is_plain(terminal.value)
        for terminal in nodes.terminals(weak.argument_nodes)
        if isinstance(terminal, Static)
    )
    program = programs_of(operation.callee.function.get()).get(
        (weak, batch_rank), lambda: _program(weak, batch_rank), is_plain=is_plain
    )
    with _compat.compiling():
        return list(keep_while_queued(operation, program(*operands)))


for _primitive in primitive.PRIMITIVES:
    _primitive.def_impl(_evaluate)
gc.callbacks.append(_before_collection)
