"""A vectorised rule whose batch comes from several forward passes.

Branches of `lax.switch` share the places of their saved values, so a rule gets the tickets of every
branch that calls the same function, beside primals that may be anything. Solving again at those
would be a call that nobody asked for. So the rule runs once for each residual, and each element
keeps the result of the run with its own.
"""

from __future__ import annotations

import threading
from typing import Any

import numpy as np

from jaxcb import _core
from jaxcb._model.operation import Call
from jaxcb._residuals.calls import Absent
from jaxcb._residuals.exchange import Claim, Exchange


class Turns(threading.local):
    def __init__(self, call: Call, exchange: Exchange) -> None:
        self._exchange = exchange
        self._results = range(len(call.operands), len(call.operands) + len(call.results))
        self._left: list[Claim] = []
        self._merged: dict[int, np.ndarray[Any, Any]] = {}
        self._frame = 0

    def withdraw(self) -> Claim | Absent:
        if self._left and self._frame == _core.current_frame():
            return self._left[-1]
        claim = self._exchange.withdraw()
        self._left = [] if isinstance(claim, Absent) else list(claim.parts)
        if not self._left:
            return claim
        self._merged, self._frame = {}, _core.current_frame()
        return self._left[-1]

    def calls_again(self) -> bool:
        """For the handler, after each call of the rule."""
        if not self._left:
            return False
        rows = self._left.pop().rows
        assert rows is not None
        for port in self._results:
            if data := _core.read_port(port):
                found = np.frombuffer(data, np.uint8).reshape(rows.size, -1)
                self._merged.setdefault(port, np.zeros_like(found))[rows] = found[rows]
                _core.fill_port(port, b"\0" if self._left else self._merged.pop(port).tobytes())
        return bool(self._left)
