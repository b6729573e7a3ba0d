"""What a route is, what it is built from, and the plan that the handler gets with it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from jaxcb import _core
from jaxcb._base import dtypes, errors
from jaxcb._core import Guard, Role
from jaxcb._model.operation import Call, DriverRequest, Port
from jaxcb._residuals.exchange import Exchange, StoreExchange
from jaxcb._runtime.context import Position, RunningCall
from jaxcb._safety.fractions import IntegerResult
from jaxcb._safety.reporter import Reporter
from jaxcb.host.library import Library


def member_at(
    request: DriverRequest | None, index: Sequence[int]
) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """The index and batch shape of the element that a driver's point belongs to."""
    if request is None or request.members is None or not index:
        return None
    return tuple(request.members[index[0]].tolist()), request.member_shape


class CallOwner:
    """Whoever has asked for a call, and is told of its failures.

    That is XLA's program by default. A driver and an executor's task have subclasses.
    """

    def __init__(self, call: Call) -> None:
        self._call = call

    #: Set while the batch is of points that a driver has chosen.
    request: DriverRequest | None = None
    #: Is called before each call of a Python function.
    before_call: Callable[[], None] | None = None

    def position(self) -> Position:
        index, batch_shape = _core.current_position()
        if member := member_at(self.request, index):
            return Position(_core.current_run()[1], *member)
        hidden = self._call.looped_axes
        return Position(_core.current_run()[1], index[hidden:], batch_shape[hidden:])

    def exchange(self, *, on_gpu: bool) -> Exchange:
        return StoreExchange(self._call, on_gpu=on_gpu)

    def record(self, failure: errors.Failure) -> str:
        return errors.record(str(self._call), failure)

    def warn_of_nan(self, details: str) -> None:
        if nan_on := self._call.callee.nan_on:
            nan_on.once.warn(
                "nan",
                f"{self._call} gave NaN, as nan_on asks, and will not warn again. It failed"
                + details,
            )


@dataclass(frozen=True)
class CallSite:
    """One call in a program: its platform, its batch, and the devices beside it."""

    #: With the types that were declared.
    call: Call
    owner: CallOwner
    platform: str
    batch_rank: int
    loop_rank: int
    #: For each operand, the batch axes that the function sees.
    batches: Sequence[tuple[int, ...]]
    #: Whether other devices take part in the program.
    has_peers: bool = False
    #: Whether those hold every thread on which XLA could run JAX code that the function calls.
    fills_pool: bool = False
    #: The operands that several calls read at the same time.
    shared: frozenset[int] = frozenset()

    @functools.cached_property
    def as_seen(self) -> Call:
        """The call with the dtypes that the function sees, after `compute_dtype`."""
        return self.call.at_compute_precision()

    @property
    def is_partitioned(self) -> bool:
        """Whether the function may see a smaller batch than `batches`."""
        return self.has_peers and self.batch_rank > self.loop_rank


@dataclass(frozen=True)
class Route:
    """The handler's way to one function, and what that function can do to its buffers."""

    for_handler: _core.Route
    #: None if the function gets no arrays.
    library: Library | None = None
    #: The ports for which no array need be made.
    unused: frozenset[int] = frozenset()
    #: The inputs whose memory the function cannot write to, so that the audit leaves them alone.
    safe: frozenset[int] = frozenset()
    #: Whether the results are sure to be written, so that the audit leaves them alone too.
    writes_results: bool = False
    #: Whether it gets NumPy arrays that can refuse a fraction.
    checks_stores: bool = False
    #: Whether it may enter the handler again on the same thread.
    may_nest: bool = False
    #: Whether its calls must not overlap, whatever was declared.
    is_serial: bool = False
    #: False once the function has other code.
    is_current: Callable[[], bool] = lambda: True


def make_plan(site: CallSite, route: Route, key: int = 0) -> _core.Plan:
    call, callee, owner = site.as_seen, site.call.callee, site.owner
    library = route.library
    return _core.Plan(
        preferred_key=key,
        ports=_ports(site, route),
        num_operands=len(call.operands),
        batch_rank=site.batch_rank,
        loop_rank=site.loop_rank,
        parallel=callee.vmap_method == "parallel" and not route.is_serial,
        pure=not callee.has_side_effect,
        has_peers=site.has_peers,
        may_nest=route.may_nest,
        locks=[*callee.locks, *[_core.Lock()] * route.is_serial],
        route=route.for_handler,
        reporter=Reporter(
            call, library.copy_method if library else "", owner.record, site.has_peers
        ).for_handler(),
        running_call=RunningCall(
            name=callee.name,
            platform=site.platform,
            xp=library and library.xp,
            calls_jax=callee.calls_jax,
            locks=callee.locks,
            position=owner.position,
        ),
    )


def _ports(site: CallSite, route: Route) -> list[_core.PlannedPort]:
    call = site.as_seen
    donors = {port.donor for port in call.results}

    def role(index: int, port: Port) -> Role:
        if index < len(call.operands):
            return Role.DONOR if index in donors else Role.INPUT
        if port.donor is not None:
            return Role.UPDATED
        if route.writes_results:
            return Role.SCRATCH
        if call.callee.zero_out:
            return Role.ZEROED
        return Role.FRESH if port.wanted else Role.SCRATCH

    def guard(index: int, port: Port) -> Guard:
        if role(index, port) is not Role.INPUT or index in route.unused or index in route.safe:
            return Guard.NONE
        return Guard.SHARED if index in site.shared else Guard.ALONE

    return [
        _core.PlannedPort(
            role=role(index, port),
            donor=port.donor or 0,
            passed=index not in route.unused,
            guard=guard(index, port),
            fortran=port.fortran,
            array_type=IntegerResult
            if route.checks_stores and port.refuses_fractions
            else np.ndarray,
            dtype=port.dtype,
            dlpack_code=dtypes.dlpack_code(port.dtype),
            component_size=port.dtype.itemsize // (2 if dtypes.is_complex(port.dtype) else 1),
            invalid_bits=dtypes.invalid_bits(port.dtype),
        )
        for index, port in enumerate((*call.operands, *call.results))
    ]
