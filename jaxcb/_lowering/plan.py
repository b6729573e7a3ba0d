"""Builds the handler's plan for a call: all that can be decided before run time."""

from __future__ import annotations

import hashlib
import re
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from jaxcb import _core
from jaxcb._base import dtypes
from jaxcb._core import Role
from jaxcb._lowering.python_target import ensemble_target, needs_invoke_hook, python_target
from jaxcb._model import nodes
from jaxcb._model.native_function import NativeFunction
from jaxcb._model.operation import LOOPED_METHODS, Call, Port, TakesResidual
from jaxcb._runtime import ufunc_loops
from jaxcb._runtime.ensemble import EnsembleHooks
from jaxcb._runtime.hooks import Hooks
from jaxcb._runtime.invocation import Invocation
from jaxcb._runtime.native_words import NativeWords, check_call
from jaxcb._runtime.numba_words import numba_words
from jaxcb.host.library import Library

# Executables own their plans. Sharing equal ones gives a call the same key in every program.
_plans: weakref.WeakValueDictionary[Hashable, _core.Plan] = weakref.WeakValueDictionary()


def plan_for(
    call: Call,
    batch_rank: int,
    operand_batches: tuple[tuple[int, ...], ...],
    platform: str,
    via_host: bool,
    has_peers: bool,
) -> _core.Plan:
    """`has_peers` says that other devices take part in the program."""
    call = call.without_origin()
    identity = (call, batch_rank, operand_batches, platform, via_host, has_peers)
    if (plan := _plans.get(identity)) is not None:
        return plan

    callee, seen = call.callee, call.at_compute_precision()
    runs_on = "cpu" if via_host else platform
    is_looped = callee.vmap_method in LOOPED_METHODS and callee.executor is None
    loop_rank = batch_rank if is_looped else 0
    seen_batches = [batch[loop_rank:] for batch in operand_batches]
    is_partitioned = has_peers and batch_rank > loop_rank
    hooks = (
        Hooks(seen, runs_on, has_peers)
        if callee.executor is None
        else EnsembleHooks(call, has_peers, worker_plan)
    )
    if callee.executor is not None:
        routes = _Routes(python=ensemble_target(seen, hooks, runs_on))
    elif isinstance(callee.function, NativeFunction):
        check_call(callee.function, seen, platform)
        hooks.words = NativeWords(callee.function, seen, seen_batches)
        routes = _Routes(native=hooks.words.target(is_partitioned=is_partitioned))
    else:
        routes = _Routes(python=python_target(call, hooks, seen_batches))
        assert hooks.invocation is not None
        if _may_bypass_python(seen, hooks):
            routes.shortcut = ufunc_loops.loop_for(seen, callee.function.get())
            hooks.words = numba_words(seen, hooks.invocation, seen_batches)
            if hooks.words is not None:
                routes.native = hooks.words.target(is_partitioned=is_partitioned)
    key = _stable_key(identity)
    plan = _plans[identity] = _plan(seen, hooks, routes, batch_rank, loop_rank, key)
    return plan


def worker_plan(call: Call, hooks: Hooks, seen_batches: Sequence[tuple[int, ...]]) -> _core.Plan:
    """For an executor's worker, which loops over one more axis in front."""
    routes = _Routes(python=python_target(call, hooks, seen_batches))
    batch_rank = 1 + max(map(len, seen_batches), default=0)
    return _plan(call.at_compute_precision(), hooks, routes, batch_rank, 1, key=0)


@dataclass
class _Routes:
    """The ways in which the handler can reach the function."""

    python: _core.PythonTarget | None = None
    native: _core.NativeTarget | None = None
    shortcut: _core.UfuncLoop | None = None


def _may_bypass_python(call: Call, hooks: Hooks) -> bool:
    assert hooks.invocation is not None
    needs_hooks = needs_invoke_hook(call, hooks.invocation) or call.residual is not None
    return type(hooks.library) is Library and not needs_hooks


def _plan(
    call: Call, hooks: Hooks, routes: _Routes, batch_rank: int, loop_rank: int, key: int
) -> _core.Plan:
    return _core.Plan(
        preferred_key=key,
        ports=_ports(call, hooks.invocation),
        num_operands=len(call.operands),
        batch_rank=batch_rank,
        loop_rank=loop_rank,
        parallel=call.callee.vmap_method == "parallel",
        pure=not call.callee.has_side_effect,
        mask=call.mask,
        locks=call.callee.locks,
        hooks=hooks,
        python=routes.python,
        native=routes.native,
        shortcut=routes.shortcut,
    )


def _stable_key(identity: object) -> int:
    """The key is in the HLO, so the persistent cache hits only if every process picks the same.

    The handler moves a plan to the next free key if a live one, of a namesake, has this one.
    """
    text = re.sub(r"0x[0-9a-f]+", "", repr(identity))
    return int.from_bytes(hashlib.sha256(text.encode(errors="replace")).digest()[:7])


def _ports(call: Call, invocation: Invocation | None) -> list[_core.PlannedPort]:
    donors = {port.donor for port in call.results}
    is_delegated = call.callee.executor is not None
    # The handler need not check a result that is written for the function.
    is_returned = is_delegated or bool(invocation and invocation.returns.expected)
    unused: set[int] = set()
    if invocation and not isinstance(call.residual, TakesResidual):
        unused = {*range(len(call.operands))}
        unused -= {*map(call.port_of, nodes.leaves(call.argument_nodes))}

    def role(index: int, port: Port) -> Role:
        if index < len(call.operands):
            return Role.DONOR if index in donors else Role.INPUT
        if port.donor is not None:
            return Role.UPDATED
        if is_returned:
            return Role.SCRATCH
        if call.callee.zero_out:
            return Role.ZEROED
        return Role.FRESH if port.wanted else Role.SCRATCH

    return [
        _core.PlannedPort(
            role=role(index, port),
            donor=port.donor or 0,
            passed=index not in unused,
            fortran=port.fortran,
            dtype=port.dtype,
            dlpack_code=dtypes.dlpack_code(port.dtype),
            component_size=port.dtype.itemsize // (2 if dtypes.is_complex(port.dtype) else 1),
            invalid_bits=dtypes.invalid_bits(port.dtype),
        )
        for index, port in enumerate((*call.operands, *call.results))
    ]
