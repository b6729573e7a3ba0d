"""`nan_on`, residuals and `progress`, as plain Python around a function that the handler calls."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from jaxcb import _core
from jaxcb._base import dtypes, errors
from jaxcb._base.advice import Adviser
from jaxcb._base.errors import CallbackError
from jaxcb._core import Template, TemplateKind
from jaxcb._model.functions import PythonFunction
from jaxcb._model.nodes import Group, Operand, Slot
from jaxcb._model.operation import Call, Port
from jaxcb._residuals.calls import Absent, Residual, TakesResidual
from jaxcb._residuals.exchange import Claim, Exchange, Ports
from jaxcb._residuals.merging import Turns
from jaxcb._residuals.tickets import Rows
from jaxcb._routes.arguments import Arguments, template
from jaxcb._routes.progress import Progress
from jaxcb._routes.route import Setting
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
    """A function, and what the handler is to do around each call of it."""

    function: PythonFunction
    before_call: Callable[[], None] | None = None
    calls_again: Callable[[], bool] | None = None


def needs_wrappers(call: Call) -> bool:
    return bool(call.residual or call.callee.nan_on or call.callee.progress)


def wrap(
    setting: Setting, function: PythonFunction, library: Library, progress: Progress | None
) -> Wrapped:
    call, role = setting.seen, setting.call.residual
    if not needs_wrappers(call):
        return Wrapped(function, setting.client.before_call)
    wrapped, before_call, calls_again = _tolerant(setting, function), None, None
    if role is not None:
        exchange = setting.client.exchange(on_gpu=setting.platform != "cpu")
        if not isinstance(role, TakesResidual):
            wrapped, before_call = _making(call, wrapped, exchange), exchange.make_room
        else:
            turns = Turns(call, exchange) if setting.batch_rank > setting.loop_rank else None
            withdraw, calls_again = (
                (turns or exchange).withdraw,
                turns.calls_again if turns else None,
            )
            recompute = _recomputation(setting, role, library)
            wrapped = _taking(call, wrapped, withdraw, exchange, recompute)
    wrapped = progress.counting(wrapped, SETTLED) if progress else wrapped
    first, second = setting.client.before_call, before_call
    before_call = (lambda: (first(), second())[1]) if first and second else first or second
    return Wrapped(PythonFunction(wrapped), before_call, calls_again)


def fill_results(call: Call, value: float, ports: Ports = _core) -> object:
    """Writes NaN or zero into the floating results, and zero into the others."""
    for port, result in enumerate(call.results, len(call.operands)):
        number = complex(value, value) if dtypes.is_complex(result.dtype) else value
        ports.fill_port(port, np.array(number if result.is_inexact else 0, result.dtype).tobytes())
    return SETTLED


def _tolerant(setting: Setting, function: PythonFunction) -> Function:
    call, client, nan_on = setting.seen, setting.client, setting.call.callee.nan_on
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
        client.warn_of_nan(f"{errors.on_element(client.position().index)}:\n{details}")
        return fill_results(call, np.nan)

    return tolerant


def _making(call: Call, function: Function, exchange: Exchange) -> Function:
    def forward(*args: Any, **kwargs: Any) -> Any:
        value, box = _split(call, function(*args, **kwargs))
        exchange.deposit(exchange.hold(box))
        return value

    return forward


def _split(call: Call, value: Any) -> tuple[Any, list[Any]]:
    """Divides what `def_fwd` returned into a result, and a box for `Held` with the residual."""
    if value is SETTLED:
        return SETTLED, [Absent.FAILED]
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
    withdraw: Callable[[], Claim | Absent],
    exchange: Exchange,
    recompute: Callable[[Rows | None], Any],
) -> Function:
    assert isinstance(call.residual, TakesResidual)
    name, adviser = str(call.residual.forward), Adviser()

    def renewed(claim: Claim) -> Any:
        stale, before = claim.held, claim.held and claim.held.state()
        held = exchange.hold(recompute(claim.rows))
        residual = held.value
        # Anything may have changed it, but only a change by def_fwd itself recurs in each gradient.
        if stale and (stale.has_lent_opaque_part() or stale.state() != before):
            adviser.warn("reused", _REUSED.format(name=name))
        exchange.replace(claim, held)
        return residual

    def rule(*args: Any, **kwargs: Any) -> Any:
        claim = withdraw()
        if isinstance(claim, Absent):
            residual = claim
        elif claim.held and not claim.held.has_changed():
            residual = claim.held.value
        else:
            residual = renewed(claim)
        if isinstance(residual, Absent):
            return fill_results(call, np.nan if residual is Absent.FAILED else 0)
        if kwargs.get("residual") is Residual:
            kwargs["residual"] = residual
        return function(*[residual if value is Residual else value for value in args], **kwargs)

    return rule


def _recomputation(
    setting: Setting, role: TakesResidual, library: Library
) -> Callable[[Rows | None], Any]:
    """Runs `def_fwd` on a rule's primals. Its results go nowhere."""
    call = role.forward.at_compute_precision()
    arguments = Arguments(call, library)
    function = _tolerant(setting, arguments.function)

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
