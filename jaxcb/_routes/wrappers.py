"""`nan_on`, residuals and `progress`, as plain Python around a function that the handler calls."""

from __future__ import annotations

import functools
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from jaxcb import _core
from jaxcb._base import dtypes, errors
from jaxcb._base.errors import CallbackError
from jaxcb._base.warn_once import WarnOnce
from jaxcb._core import Template, TemplateKind
from jaxcb._model.functions import PythonFunction
from jaxcb._model.nodes import Group, Operand, Slot
from jaxcb._model.operation import Call, Port
from jaxcb._residuals.calls import NoResidual, Residual, TakesResidual
from jaxcb._residuals.exchange import Claim, Exchange, Ports
from jaxcb._residuals.tickets import Rows
from jaxcb._routes.arguments import Arguments, template
from jaxcb._routes.progress import Progress
from jaxcb._routes.route import CallSite
from jaxcb._safety import lifetime
from jaxcb.host.library import Library

Function: TypeAlias = Callable[..., Any]

#: Returned to the handler in place of a value, when a wrapper has written the results.
SETTLED = object()

_REUSED = (
    "{name} returned a residual with a part that later calls reuse, such as a work array or a "
    "solver. So it runs again before each rule, which doubles its cost. Make a new object in each "
    "call, or return a copy. If that part never changes, use it in the rule directly, or get it "
    "from jaxcb.memoize."
)


@dataclass(frozen=True)
class Wrapped:
    """A function, and what the handler is to do before it builds the arguments of each call."""

    function: PythonFunction
    before_call: Callable[[], None] | None = None


def needs_wrappers(call: Call) -> bool:
    return bool(call.residual or call.callee.nan_on or call.callee.progress)


def wrap(
    site: CallSite, function: PythonFunction, library: Library, progress: Progress | None
) -> Wrapped:
    call, role = site.as_seen, site.call.residual
    if not needs_wrappers(call):
        return Wrapped(function, site.owner.before_call)
    wrapped, before_call = _tolerant(site, function), None
    if role is not None:
        exchange = site.owner.exchange(on_gpu=site.platform != "cpu")
        if isinstance(role, TakesResidual):
            wrapped = _taking(call, wrapped, exchange, _recomputation(site, role, library))
        else:
            wrapped, before_call = _making(call, wrapped, exchange), exchange.make_room
    wrapped = progress.counting(wrapped, SETTLED) if progress else wrapped
    first, second = site.owner.before_call, before_call
    before_call = (lambda: (first(), second())[1]) if first and second else first or second
    return Wrapped(PythonFunction(wrapped), before_call)


def fill_results(call: Call, value: float, ports: Ports = _core) -> object:
    """Writes NaN or zero into the floating results, and zero into the others."""
    for port, result in enumerate(call.results, len(call.operands)):
        number = complex(value, value) if dtypes.is_complex(result.dtype) else value
        ports.fill_port(port, np.array(number if result.is_inexact else 0, result.dtype).tobytes())
    return SETTLED


def _tolerant(site: CallSite, function: PythonFunction) -> Function:
    """The function, with the exceptions in `nan_on` turned into NaN."""
    call, owner, nan_on = site.as_seen, site.owner, site.call.callee.nan_on
    if nan_on is None and not function.is_weak:
        return function.target
    tolerated = nan_on.exceptions if nan_on else ()

    def tolerant(*args: Any, **kwargs: Any) -> Any:
        live = function.get()
        if live is None:
            raise errors.misuse("collected", str(call))
        try:
            return live(*args, **kwargs)
        except (CallbackError, KeyboardInterrupt):
            raise
        except tolerated as error:
            details = "".join(traceback.format_exception(error))
            lifetime.clear_traceback(error)
        owner.warn_of_nan(f"{errors.on_element(owner.position().index)}:\n{details}")
        return fill_results(call, np.nan)

    return tolerant


def _making(call: Call, function: Function, exchange: Exchange) -> Function:
    """Wraps `def_fwd`, so that its residual goes into the store."""

    def forward(*args: Any, **kwargs: Any) -> Any:
        value, box = _split(call, function(*args, **kwargs))
        exchange.deposit(exchange.hold(box))
        return value

    return forward


def _split(call: Call, value: Any) -> tuple[Any, list[Any]]:
    """Divides what `def_fwd` returned into the result, and a list with only the residual."""
    if value is SETTLED:
        return SETTLED, [NoResidual.FAILED]
    if not call.returns_result:
        return None, [value]
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise CallbackError(
            f"{call} returned a {type(value).__name__} that is no pair. Return "
            "(result, residual); or take `out`, write into it, and return only the residual."
        )
    return value[0], [value[1]]


def _taking(
    call: Call,
    function: Function,
    exchange: Exchange,
    recompute: Callable[[Rows | None], Any],
) -> Function:
    """Wraps a rule, so that it gets its residual: the stored one, or else a new one."""
    assert isinstance(call.residual, TakesResidual)
    name, once = str(call.residual.forward), WarnOnce()

    def renewed(claim: Claim) -> Any:
        stale, before = claim.held, claim.held and claim.held.state()
        held = exchange.hold(recompute(claim.rows))
        residual = held.value
        # Anything may have changed it, but only a change by def_fwd itself recurs in each gradient.
        if stale and (stale.has_lent_opaque_part() or stale.state() != before):
            once.warn("reused", _REUSED.format(name=name))
        exchange.replace(claim, held)
        return residual

    def rule(*args: Any, **kwargs: Any) -> Any:
        claim = exchange.withdraw()
        if isinstance(claim, Claim) and claim.parts:
            return _once_for_each(call, claim.parts, rule_with)
        return rule_with(claim, *args, **kwargs)

    def rule_with(claim: Claim | NoResidual, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(claim, NoResidual):
            residual = claim
        elif claim.held and not claim.held.has_changed():
            residual = claim.held.value
        else:
            residual = renewed(claim)
        if isinstance(residual, NoResidual):
            return fill_results(call, np.nan if residual is NoResidual.FAILED else 0)
        if kwargs.get("residual") is Residual:
            kwargs["residual"] = residual
        return function(*[residual if value is Residual else value for value in args], **kwargs)

    return rule


def _once_for_each(call: Call, claims: Sequence[Claim], rule: Function) -> object:
    """Runs a vectorised rule whose batch holds the tickets of several forward passes.

    Under `vmap`, the branches of `lax.switch` share the places of their saved values. So a rule
    gets the tickets of every branch that calls the same function, beside primals that may be
    anything, at which the solver must not run again. Each element keeps the result of the run with
    its own residual.
    """
    merged: dict[int, Any] = {}
    for claim in claims:
        assert claim.rows is not None
        _core.call_on_same_buffers(functools.partial(rule, claim))
        for port in range(len(call.operands), len(call.operands) + len(call.results)):
            found = np.frombuffer(_core.read_port(port), np.uint8).reshape(claim.rows.size, -1)
            merged.setdefault(port, np.zeros_like(found))[claim.rows] = found[claim.rows]
        fill_results(call, 0)
    for port, values in merged.items():
        _core.fill_port(port, values.tobytes())
    return SETTLED


def _recomputation(
    site: CallSite, role: TakesResidual, library: Library
) -> Callable[[Rows | None], Any]:
    """Runs `def_fwd` on a rule's primals. Its results go nowhere."""
    call = role.forward.at_compute_precision()
    arguments = Arguments(call, library)
    function = _tolerant(site, arguments.function)

    def recompute(rows: Rows | None) -> Any:
        primals = [_core.build(Template(TemplateKind.PORT, port=port)) for port in role.primals]
        pairs = list(zip(primals, call.operands, strict=True))
        batch = np.broadcast_shapes(*(_batch_of(*pair) for pair in pairs))
        if rows is not None:
            primals = [_only(rows.reshape(batch), *pair, library) for pair in pairs]

        def array(slot: Slot) -> Template:
            if isinstance(slot, Operand):
                value = primals[slot.index]
                value = library.copy(value) if slot.index in arguments.copied else value
            else:
                port = call.results[slot.index]
                value = library.zeros(batch, port.shape, port.dtype, port.fortran)
                if port.donor is not None:
                    library.assign(value, primals[port.donor])
            return Template(TemplateKind.CONSTANT, value)

        values: Sequence[Any] = _core.build(template(Group(tuple(arguments.nodes)), array))
        count = len(arguments.positional)
        keywords = dict(zip(arguments.keywords, values[count:], strict=True))
        return _split(call, function(*values[:count], **keywords))[1]

    return recompute


def _batch_of(array: Any, port: Port) -> tuple[int, ...]:
    return tuple(array.shape[: len(array.shape) - len(port.shape)])


def _only(rows: Rows, array: Any, port: Port, library: Library) -> Any:
    """Puts an element that the program has asked for in the place of each that it has not."""
    own = _batch_of(array, port)
    if all(size == 1 for size in own):
        return array
    sources = np.where(rows, np.arange(rows.size).reshape(rows.shape), rows.argmax())
    pairs = zip(np.unravel_index(sources, rows.shape), own, strict=True)
    chosen = library.zeros(rows.shape, port.shape, port.dtype, port.fortran)
    library.assign(chosen, library.as_array(array)[tuple(at % size for at, size in pairs)])
    return chosen
