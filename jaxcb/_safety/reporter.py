"""Words the failure of a call, and makes its exception safe to keep."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from jaxcb import _core
from jaxcb._base import errors
from jaxcb._model import nodes
from jaxcb._model.native_function import NativeFunction
from jaxcb._model.operation import Call
from jaxcb._safety import lifetime

_logger = logging.getLogger("jaxcb")


@dataclass(frozen=True)
class Reporter:
    call: Call
    #: How a user of its array library spells a copy.
    copy_method: str
    #: Keeps a failure, and gives the text for XLA's error.
    record: Callable[[errors.Failure], str]
    has_peers: bool

    def for_handler(self) -> _core.Reporter:
        return _core.Reporter(self._misuse, self._report, _rescue)

    def _misuse(self, kind: str, port: int, detail: int) -> BaseException:
        call, callee = self.call, self.call.callee
        ports = (*call.operands, *call.results)
        name = ports[port].name if ports else ""
        if kind != "kept":
            option = "inplace" if isinstance(callee.function, NativeFunction) else "copy_inputs"
            return errors.misuse(kind, callee.name, name, detail, option)
        is_out = port in map(call.port_of, nodes.leaves(call.out or nodes.NONE))
        return errors.kept(callee.name, name, self.copy_method, is_out)

    def _report(
        self,
        error: BaseException,
        index: Sequence[int],
        ranges: Sequence[tuple[int, int]],
        anchors: Sequence[object],
    ) -> str:
        memory = lifetime.BorrowedMemory(ranges, anchors)
        kept = memory.find_everywhere() if errors.is_about_kept_array(error) else []
        try:
            gives_cotangents = self.call.callee.rule in ("vjp", "transpose")
            hinted = errors.explained(str(self.call), error, self.copy_method, gives_cotangents)
            text = self.record(errors.describe(hinted, index))
        finally:
            memory.release_from(error, keep_traceback=errors.is_awaited())
            memory.release(kept)
        if self.has_peers:
            # The other devices may wait in a collective, and then the error is never delivered.
            _logger.error("%s", text)
        return text


def _rescue(ranges: Sequence[tuple[int, int]], anchors: Sequence[object]) -> None:
    memory = lifetime.BorrowedMemory(ranges, anchors)
    memory.release(memory.find_everywhere())
