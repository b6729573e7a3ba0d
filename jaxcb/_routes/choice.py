"""Chooses the route of a call."""

from __future__ import annotations

import numpy as np

from jaxcb._model.native_function import NativeFunction
from jaxcb._model.operation import Call
from jaxcb._routes.c_function import c_route
from jaxcb._routes.executors.route import executor_route
from jaxcb._routes.numba_kernel import numba_route
from jaxcb._routes.python import python_route
from jaxcb._routes.route import CallSite, Route
from jaxcb._routes.ufunc import ufunc_route
from jaxcb._routes.wrappers import needs_wrappers
from jaxcb.host.library import Library


def shared_operands(
    call: Call, batch_rank: int, operand_batches: tuple[tuple[int, ...], ...]
) -> frozenset[int]:
    """Those that are the same for several elements of a batch, if its calls overlap."""
    if call.callee.executor is None and call.callee.vmap_method != "parallel":
        return frozenset()
    looped = [batch[: call.loop_rank(batch_rank)] for batch in operand_batches]
    whole = np.broadcast_shapes(*looped)
    return frozenset(index for index, batch in enumerate(looped) if batch != whole)


def route_for(site: CallSite, lowered_for: str) -> Route:
    callee = site.call.callee
    if callee.executor is not None:
        return executor_route(site, callee.executor.value)
    if isinstance(callee.function, NativeFunction):
        return c_route(site, callee.function, lowered_for)
    python = python_route(site)
    if type(python.library) is not Library or needs_wrappers(site.call):
        return python
    return ufunc_route(site, python) or numba_route(site, python) or python
