"""Chooses the route of a call, and keeps the plan that the handler follows for it."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable

import numpy as np

from jaxcb import _core
from jaxcb._base import _compat
from jaxcb._base.fingerprints import fingerprint
from jaxcb._model.native_function import NativeFunction
from jaxcb._model.operation import Call
from jaxcb._routes.c_function import c_route
from jaxcb._routes.executor import executor_route
from jaxcb._routes.numba_kernel import numba_route
from jaxcb._routes.python import python_route
from jaxcb._routes.route import Client, Route, Setting, make_plan
from jaxcb._routes.ufunc import ufunc_route
from jaxcb._routes.wrappers import needs_wrappers
from jaxcb.host.library import Library

# Executables own their plans. Sharing equal ones gives a call the same key in every program.
_plans: weakref.WeakValueDictionary[Hashable, _core.Plan] = weakref.WeakValueDictionary()
_is_current: weakref.WeakKeyDictionary[_core.Plan, Callable[[], bool]] = weakref.WeakKeyDictionary()


def plan_for(
    call: Call,
    batch_rank: int,
    operand_batches: tuple[tuple[int, ...], ...],
    platform: str,
    via_host: bool,
    num_devices: int,
) -> _core.Plan:
    """`num_devices` is that of the whole program."""
    call = call.without_origin()
    identity = (call, batch_rank, operand_batches, platform, via_host, num_devices)
    if (plan := _plans.get(identity)) is not None and _is_current[plan]():
        return plan

    loop_rank = call.loop_rank(batch_rank) if call.callee.executor is None else 0
    setting = Setting(
        call=call,
        client=Client(call),
        platform="cpu" if via_host else platform,
        batch_rank=batch_rank,
        loop_rank=loop_rank,
        batches=[batch[loop_rank:] for batch in operand_batches],
        has_peers=num_devices > 1,
        fills_pool=platform == "cpu" and num_devices > 1 and num_devices >= _compat.cpu_pool_size(),
        shared=_shared_operands(call, batch_rank, operand_batches),
    )
    route = _route(setting, platform)
    # The key is in the HLO, so the persistent cache hits only if every process picks the same. The
    # handler moves a plan to the next free key if a live one, of a namesake, has this one.
    plan = make_plan(setting, route, key=fingerprint(identity))
    _is_current[plan], _plans[identity] = route.is_current, plan
    return plan


def _shared_operands(
    call: Call, batch_rank: int, operand_batches: tuple[tuple[int, ...], ...]
) -> frozenset[int]:
    """Those that are the same for several elements of a batch, if its calls overlap."""
    if call.callee.executor is None and call.callee.vmap_method != "parallel":
        return frozenset()
    looped = [batch[: call.loop_rank(batch_rank)] for batch in operand_batches]
    whole = np.broadcast_shapes(*looped)
    return frozenset(index for index, batch in enumerate(looped) if batch != whole)


def _route(setting: Setting, lowered_for: str) -> Route:
    callee = setting.call.callee
    if callee.executor is not None:
        return executor_route(setting, callee.executor.value)
    if isinstance(callee.function, NativeFunction):
        return c_route(setting, callee.function, lowered_for)
    python = python_route(setting)
    if type(python.library) is not Library or needs_wrappers(setting.call):
        return python
    return ufunc_route(setting, python) or numba_route(setting, python) or python
