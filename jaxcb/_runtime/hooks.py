"""The Python that the handler calls off its fast path."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Sequence
from typing import Any

import jax

from jaxcb import _core
from jaxcb._base import _compat, errors
from jaxcb._base.advice import Adviser
from jaxcb._model import nodes
from jaxcb._model.nodes import Output
from jaxcb._model.operation import Call, MakesResidual
from jaxcb._runtime import lifetime, numba_words
from jaxcb._runtime.invocation import Invocation, Tolerated
from jaxcb._runtime.native_words import NativeWords
from jaxcb._runtime.progress import Progress
from jaxcb._runtime.residuals import Absent
from jaxcb._runtime.returned_values import ResultArrays
from jaxcb._runtime.ticketing import Exchange
from jaxcb.host.library import Library

_logger = logging.getLogger("jaxcb")


class Hooks:
    """One per plan. The handler calls these methods by name."""

    def __init__(self, call: Call, platform: str, has_peers: bool) -> None:
        self.platform = platform
        self.library: Library | None = None
        self.ticketing: Exchange | None = None
        self.progress = Progress(str(call)) if call.callee.progress else None
        self.invocation: Invocation | None = None
        self.words: NativeWords | numba_words.NumbaWords | None = None
        self.calls_jax = call.callee.calls_jax
        self.locks = call.callee.locks
        self._adviser = Adviser()
        self._call = call
        self._has_peers = has_peers

    def enter_scope(self, device_id: int, stream: int, debug: bool = False) -> contextlib.ExitStack:
        assert self.library is not None
        with contextlib.ExitStack() as stack:
            if scope := self.library.enter_scope(device_id, stream):
                stack.push(scope)
            if self.progress:
                stack.enter_context(self.progress.watching())
            if self.calls_jax:
                stack.enter_context(_compat.on_side_client())
                stack.enter_context(jax.enable_x64(self._call.x64))
            elif debug:
                stack.enter_context(_compat.forbidding_jax())
            return stack.pop_all()

    def invoke(self, operands: list[Any], *results: list[Any]) -> None:
        """Makes the whole call. `results` are the fields of `ResultArrays`."""
        assert self.invocation is not None
        assert self.ticketing is not None
        self._show_progress(0)
        arrays, residual = ResultArrays(*results), self.ticketing.before(operands)
        has_failed = residual is Absent.FAILED
        try:
            computed = Absent.MISSING if has_failed else self.invocation(operands, arrays, residual)
        except Tolerated as failure:
            self._warn_of_nan(f"{errors.on_element(self.position()[1])}:\n{failure}")
            is_forward = isinstance(self._call.residual, MakesResidual)
            has_failed, computed = True, Absent.FAILED if is_forward else Absent.MISSING
        if has_failed:
            self.invocation.fill_with_nan(arrays.arrays)
        self.ticketing.after(operands, arrays.arrays, computed)
        self._show_progress(1)

    def position(self) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
        """The device, the index and the batch shape that `context` gives."""
        return _core.current_visit()[2], *_core.current_position()

    def _show_progress(self, calls: int) -> None:
        if self.progress:
            self.progress.advance(calls, is_looped=bool(self.position()[1]))

    def _warn_of_nan(self, details: str) -> None:
        assert self._call.callee.nan_on is not None
        self._call.callee.nan_on.adviser.warn(
            "nan",
            f"{self._call} gave NaN, as nan_on asks, and will not warn again. It failed{details}",
        )

    def finish(self, value: Any, containers: list[Any], *results: list[Any]) -> None:
        """Deals with what the function returned, and with containers that it has changed."""
        assert self.invocation is not None
        self.invocation.returns.accept(value, ResultArrays(*results), containers)

    def refuse_moved(self, index: int, array: Any) -> None:
        assert self.invocation is not None
        raise self.invocation.returns.moved(index, array)

    def native_words(self, batch_shape: Sequence[int]) -> list[_core.Word]:
        assert self.words is not None
        return self.words.for_batch(batch_shape)

    def collect(self, generation: int) -> None:
        lifetime.collect(generation)

    def copy_from_now_on(self, ports: list[int]) -> bool:
        """Garbage held these ports, and only a full collection freed them. Copies cost less."""
        assert self.library is not None
        assert self.invocation is not None
        if self.library.can_copy:
            self.invocation.detach(ports)
        return self.library.can_copy

    def clear_debugged_frames(self) -> None:
        lifetime.clear_debugged_frames()

    def wait_for_samplers(self, attempt: int) -> bool:
        return lifetime.wait_for_samplers(attempt)

    def misuse(self, kind: str, port: int, detail: int) -> BaseException:
        if kind == "numba":
            return numba_words.exception_of(status=detail, details=port)
        if kind == "kept":
            return self._kept(port)
        ports = (*self._call.operands, *self._call.results)
        return errors.misuse(kind, str(self._call), ports[port].name if ports else "", detail)

    def _kept(self, port: int) -> errors.CallbackError:
        call, index = self._call, port - len(self._call.operands)
        name = (*call.operands, *call.results)[port].name
        is_out = index >= 0 and Output(index) in nodes.leaves(call.out or nodes.NONE)
        assert self.library is not None
        return errors.kept(
            str(call), name, self.library.copy_method, is_out, call.callee.copies_inputs_below > 0
        )

    def note_jax(self) -> None:
        # Under debug(), the attempt to run that code is an error.
        if not self.calls_jax and not _compat.is_jax_forbidden():
            self._adviser.warn(
                "jax",
                f"{self._call} runs JAX code inside a callback, which can hang. Declare it with "
                "buffer_callback(..., calls_jax=True), or use NumPy there.",
            )

    def report(
        self,
        error: BaseException,
        index: Sequence[int],
        ranges: Sequence[tuple[int, int]],
        anchors: Sequence[object],
    ) -> str:
        """Returns the text for XLA's error, and makes the exception safe to keep."""
        memory = lifetime.Borrowed(ranges, anchors)
        kept = memory.find_everywhere() if errors.is_about_kept_array(error) else []
        try:
            if holder := lifetime.describe_holder(kept):
                error.args = (f"{error} It is held by {holder}.",)
            text = self._record(error, index)
        finally:
            memory.release_from(error, keep_traceback=errors.is_awaited())
            memory.release(kept)
        if self._has_peers:
            # The other devices may wait in a collective, and then the error is never delivered.
            _logger.error("%s", text)
        return text

    def _record(self, error: BaseException, index: Sequence[int]) -> str:
        return errors.record(str(self._call), self._describe(error, index))

    def _describe(self, error: BaseException, index: Sequence[int]) -> errors.Failure:
        copy_method = self.library.copy_method if self.library else ""
        return errors.describe(str(self._call), error, index, copy_method)

    def rescue(self, ranges: Sequence[tuple[int, int]], anchors: Sequence[object]) -> None:
        memory = lifetime.Borrowed(ranges, anchors)
        memory.release(memory.find_everywhere())


def _note_jax() -> None:
    if call := _core.current_call():
        call[0].note_jax()


_compat.when_tracing_or_compiling(_note_jax)
