"""Evaluates operations on host arrays while a driver runs, with no XLA in between.

A call gets a plan of its own. Any other operation is made of calls and a little rearranging, for
which NumPy stands in.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from jaxcb import _core
from jaxcb._base import errors
from jaxcb._base.cache import Cache
from jaxcb._lowering import cupy_calls, via_host
from jaxcb._model.native_function import NativeFunction
from jaxcb._model.operation import (
    LOOPED_METHODS,
    Call,
    Driver,
    DriverRequest,
    HostArray,
    NanOn,
    Operation,
    Port,
)
from jaxcb._primitive import primitive
from jaxcb._routes.choice import route_for, shared_operands
from jaxcb._routes.route import CallOwner, CallSite, make_plan

_ANY_EXCEPTION = NanOn((Exception,))


def _broadcast(x: HostArray, *, shape: Any, broadcast_dimensions: Any, **_: Any) -> HostArray:
    new_axes = [axis for axis in range(len(shape)) if axis not in broadcast_dimensions]
    return np.broadcast_to(np.expand_dims(x, new_axes), shape)


#: By the name of JAX's primitive. Each result is then given its type and shape.
_REARRANGEMENTS: dict[str, Callable[..., Any]] = {
    "add": lambda x, y, **_: x + y,
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda *parts, dimension: np.concatenate(parts, dimension),
    "conj": lambda x, **_: np.conj(x),
    "real": np.real,
    "slice": lambda x, *, start_indices, limit_indices, **_: x[
        tuple(map(slice, start_indices, limit_indices))
    ],
    "transpose": lambda x, *, permutation: x.transpose(permutation),
    **dict.fromkeys(["convert_element_type", "copy", "reshape", "squeeze"], lambda x, **_: x),
}


def _traced(operation: Operation, types: Sequence[Any], batch_rank: int, platform: str) -> Any:
    """The jaxpr that an operation stands for, or None for a call that runs as it is."""
    is_call = isinstance(operation, Call)
    expand = cupy_calls.replacement(operation, platform) if is_call else operation.expand  # type: ignore[arg-type]
    if expand is None:
        return None
    no_mesh = jax.sharding.AbstractMesh((), ())
    with jax.enable_x64(True), jax.sharding.use_abstract_mesh(no_mesh), jax.disable_jit():
        types = [jax.ShapeDtypeStruct(own.shape, own.dtype) for own in types]
        return jax.make_jaxpr(lambda *values: expand(values, batch_rank))(*types)


def calls_within(operation: Operation, operands: Sequence[Port], platform: str) -> Iterator[Call]:
    """The calls that an operation will make.

    Tracing them here reports a mistake in a rule before the program runs.
    """
    if isinstance(operation, Driver):
        for driven, ports in operation.driven(operands):
            yield from calls_within(driven, ports, platform)
    elif closed := _traced(operation, operands, 0, platform):
        for equation in closed.jaxpr.eqns:
            if equation.primitive in primitive.PRIMITIVES:
                rank, avals = equation.params["batch_rank"], [x.aval for x in equation.invars]
                ports = [Port("", aval.shape[rank:], aval.dtype) for aval in avals]
                yield from calls_within(equation.params["operation"], ports, platform)
            elif equation.primitive.name not in _REARRANGEMENTS:
                raise NotImplementedError(
                    f"{operation.callee.name}: cannot take a difference of its rule, which needs "
                    f"JAX's {equation.primitive}. Give the second derivative with def_jax_jvp."
                )
    else:
        assert isinstance(operation, Call)
        yield operation


class _DriverOwner(CallOwner):
    """Keeps a failure for the driver to raise. It serves one run of its plan at a time."""

    failure: errors.Failure | None = None

    def record(self, failure: errors.Failure) -> str:
        error, index, details = failure.args
        if self.request and self.request.members is not None and index:
            index = self.request.members[index[0]].tolist()
        self.failure = errors.Failure(error, index, details)
        return "failed"

    def warn_of_nan(self, details: str) -> None:
        if not (self.request and self.request.is_tolerant):
            super().warn_of_nan(details)


class NestedCalls:
    """Keeps the plans of one driver. Several threads may use it at once."""

    def __init__(self, outer: CallSite, platform: str) -> None:
        self._outer, self._platform = outer, platform
        self._jaxprs, self._idle_plans = Cache(), Cache()
        self._currency: dict[Hashable, Callable[[], bool]] = {}

    def is_current(self) -> bool:
        return all(is_current() for is_current in [*self._currency.values()])

    def evaluate(
        self, operation: Operation, operands: Sequence[HostArray], request: DriverRequest
    ) -> list[HostArray]:
        try:
            return self._evaluate(operation, operands, request)
        except errors.Failure as failure:
            if not (request.is_tolerant and _is_tolerable(failure.args[0], operation)):
                raise
        # A batch does not say which of its other places have been computed, or would fail.
        batch = primitive.batch_shape(operands, request.batch_rank)
        if not batch or batch[0] == 1:
            return [
                np.full(batch + port.shape, np.nan if port.is_inexact else 0, port.dtype)
                for port in operation.results
            ]
        halves = [
            self.evaluate(
                operation, [x if len(x) == 1 else x[own] for x in operands], request.part(own)
            )
            for own in (slice(batch[0] // 2), slice(batch[0] // 2, None))
        ]
        return [np.concatenate(pair) for pair in zip(*halves, strict=True)]

    def _evaluate(
        self, operation: Operation, operands: Sequence[HostArray], request: DriverRequest
    ) -> list[HostArray]:
        rank = request.batch_rank
        if isinstance(operation, Driver):
            batch = primitive.batch_shape(operands, rank)
            results = zip(
                operation.drive(operands, request, self.evaluate), operation.results, strict=True
            )
            return [
                np.broadcast_to(x.astype(port.dtype), batch + port.shape) for x, port in results
            ]
        if isinstance(operation, Call) and not cupy_calls.replacement(operation, self._platform):
            return self._run(operation, operands, request)

        key = operation, rank, *((x.shape, x.dtype) for x in operands)
        trace = functools.partial(_traced, operation, operands, rank, self._platform)
        closed = self._jaxprs.get(key, trace, is_plain=False)
        jaxpr = closed.jaxpr
        known = dict(
            zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *operands], strict=True)
        )

        def read(atom: Any) -> HostArray:
            return np.asarray(atom.val if isinstance(atom, Literal) else known[atom])

        for equation in jaxpr.eqns:
            values, params = [*map(read, equation.invars)], equation.params
            if equation.primitive in primitive.PRIMITIVES:
                own = dataclasses.replace(request, batch_rank=params["batch_rank"])
                found = self._evaluate(params["operation"], values, own)
            else:
                value, aval = (
                    _REARRANGEMENTS[equation.primitive.name](*values, **params),
                    equation.outvars[0].aval,
                )
                found = [np.asarray(value, aval.dtype).reshape(aval.shape)]
            known.update(zip(equation.outvars, found, strict=True))
        return [*map(read, jaxpr.outvars)]

    def _run(
        self, call: Call, operands: Sequence[HostArray], request: DriverRequest
    ) -> list[HostArray]:
        if _core.is_interrupted():
            raise errors.misuse("interrupted", str(call))
        rank, loop_rank = request.batch_rank, call.loop_rank(request.batch_rank)
        shapes = primitive.operand_batches(call, operands, rank)
        spread = [
            np.broadcast_to(x, own + x.shape[rank:])
            for x, own in zip(operands, shapes, strict=True)
        ]
        buffers = via_host.host_buffers(call.at_compute_precision(), spread, rank)

        # A plan's loop serves batches of any size.
        shapes = [(*(min(size, 2) for size in own[:loop_rank]), *own[loop_rank:]) for own in shapes]
        idle = self._idle_plans.get((call, request.is_tolerant, *shapes), list, is_plain=False)
        try:
            plan, owner = idle.pop()
        except IndexError:
            plan, owner = self._plan(call, shapes, request)
        owner.request = request
        on_device = self._outer.platform != "cpu" and not via_host.is_needed(call, self._platform)
        refusal = plan.run_nested([(x.ctypes.data, x.shape) for x in buffers], on_device)
        failure, owner.failure = owner.failure, None
        idle.append((plan, owner))
        if refusal:
            raise failure or errors.CallbackError(refusal)
        return buffers[len(operands) :]

    def _plan(
        self, call: Call, batches: Sequence[tuple[int, ...]], request: DriverRequest
    ) -> tuple[_core.Plan, _DriverOwner]:
        rank, is_on_host = request.batch_rank, via_host.is_needed(call, self._platform)
        loop_rank = call.handler_loop_rank(rank)

        def site_with(nan_on: NanOn | None) -> CallSite:
            callee = dataclasses.replace(call.callee, nan_on=nan_on)
            own = dataclasses.replace(call.without_origin(), callee=callee)
            return dataclasses.replace(
                self._outer,
                call=own,
                owner=owner,
                platform="cpu" if is_on_host else self._outer.platform,
                batch_rank=rank,
                loop_rank=loop_rank,
                batches=[batch[loop_rank:] for batch in batches],
                has_peers=False,
                shared=shared_operands(call, rank, tuple(batches)),
            )

        owner = _DriverOwner(call)
        site = site_with(None if request.is_tolerant else call.callee.nan_on)
        route = route_for(site, self._platform)
        is_looped = call.callee.vmap_method in LOOPED_METHODS
        if request.is_tolerant and is_looped and isinstance(route.for_handler, _core.PythonRoute):
            # So that one failure does not cost the other places a second call.
            site = site_with(_ANY_EXCEPTION)
            route = route_for(site, self._platform)
        self._currency[call] = route.is_current
        return make_plan(site, route), owner


def _is_tolerable(error: BaseException, operation: Operation) -> bool:
    """Whether an error may only mean that a step was too long.

    A `CallbackError` is misuse, and so does not, unless it stands for a C function's status.
    """
    is_misuse = isinstance(error, errors.CallbackError)
    is_misuse &= not isinstance(operation.callee.function, NativeFunction)
    return isinstance(error, Exception) and not is_misuse and not _core.is_interrupted()
