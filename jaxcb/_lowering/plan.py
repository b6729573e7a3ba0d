"""Keeps the plan that the handler follows for each call."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable

from jaxcb import _core
from jaxcb._base import _compat
from jaxcb._base.fingerprints import fingerprint
from jaxcb._lowering.drivers import driver_route
from jaxcb._model.operation import Call
from jaxcb._routes.choice import route_for, shared_operands
from jaxcb._routes.route import CallOwner, CallSite, make_plan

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

    loop_rank = call.handler_loop_rank(batch_rank)
    site = CallSite(
        call=call,
        owner=CallOwner(call),
        platform="cpu" if via_host else platform,
        batch_rank=batch_rank,
        loop_rank=loop_rank,
        batches=[batch[loop_rank:] for batch in operand_batches],
        has_peers=num_devices > 1,
        fills_pool=platform == "cpu" and num_devices > 1 and num_devices >= _compat.cpu_pool_size(),
        shared=shared_operands(call, batch_rank, operand_batches),
    )
    route = driver_route(site, platform) if call.driver else route_for(site, platform)
    # The key is in the HLO, so the persistent cache hits only if every process picks the same. The
    # handler moves a plan to the next free key if a live one, of a namesake, has this one.
    plan = make_plan(site, route, key=fingerprint(identity))
    _is_current[plan], _plans[identity] = route.is_current, plan
    return plan
