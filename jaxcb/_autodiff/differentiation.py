"""The primitive's JVP and transpose, which pass the work on to a call's rules."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jaxcb._autodiff.approximation import by_approximation
from jaxcb._autodiff.failed_members import BatchMembers, Guard
from jaxcb._autodiff.jacobian import Jacobian
from jaxcb._autodiff.linear import transpose_call
from jaxcb._autodiff.rule import Derivative, ForwardPass, Point, by_direct_rule
from jaxcb._autodiff.values import Values, add_up, conform, inexact
from jaxcb._base import _compat
from jaxcb._primitive import primitive
from jaxcb._tracing.origin import TracedCall


def _jvp(
    primals: Sequence[Any],
    tangents: Sequence[Any],
    *,
    operation: TracedCall | Derivative,
    batch_rank: int,
    is_reverse: bool = False,
) -> tuple[Sequence[jax.Array], list[Any]]:
    operands = [jnp.asarray(primal) for primal in primals]
    perturbations = _nonzero(tangents) if inexact(operation.results) else {}
    changes: Values
    if not perturbations:
        results, changes = primitive.bind(operation, operands, batch_rank), {}
    elif isinstance(operation, TracedCall | ForwardPass):
        results, changes = _call_jvp(operation, operands, perturbations, batch_rank, is_reverse)
    else:
        derivative = functools.partial(operation.jvp, operands, batch_rank=batch_rank)
        if operation.callee.nan_on and not isinstance(operation, Guard):
            members = BatchMembers.of(operation.call, operands, batch_rank)
            changes = members.settled(derivative, perturbations)
        else:
            changes = derivative(perturbations)
        results = primitive.bind(operation, operands, batch_rank)
    changes = conform(changes, operands, batch_rank)
    return results, [
        changes[index] if index in changes else ad.Zero(jax.typeof(result).to_tangent_aval())
        for index, result in enumerate(results)
    ]


def _call_jvp(
    operation: TracedCall | ForwardPass,
    operands: Sequence[jax.Array],
    tangents: Values,
    batch_rank: int,
    is_reverse: bool,
) -> tuple[list[jax.Array], Values]:
    call = operation.call if isinstance(operation, ForwardPass) else operation
    groups = by_direct_rule(call, list(tangents))
    deferred = groups.pop(None, [])
    for approximation, own in by_approximation(
        call.origin, deferred * is_reverse, "reverse"
    ).items():
        if at_once := approximation.in_forward_pass(Point(call, operands, batch_rank), own):
            groups[at_once], deferred = own, [index for index in deferred if index not in own]
    running = operation if isinstance(operation, ForwardPass) else None
    jacobian = (
        Jacobian.of(call, deferred, is_reverse=is_reverse, running=running) if deferred else None
    )
    direct = [(rule, own) for rule, own in groups.items() if rule is not None]

    forward_passes = [
        running,
        jacobian and jacobian.forward_pass,
        *(rule.forward_pass(call) for rule, _ in direct),
        jacobian.record if jacobian and isinstance(jacobian.record, ForwardPass) else None,
    ]
    point = Point(call, operands, batch_rank, next(filter(None, forward_passes), None))
    point.name = call.callee.name
    members = BatchMembers.at(point) if call.callee.nan_on else None

    def derivative(tangents: Values) -> Values:
        parts = [running.extra_tangents(point, tangents)] if running else []
        for rule, own in direct:
            at = point.moved_to(members.held_still()) if members and rule.is_jax_code else point
            parts.append(rule.tangents(at, {index: tangents[index] for index in own}))
        if jacobian is not None:
            parts.append(jacobian.apply(point, [tangents[index] for index in deferred]))
        return add_up(parts)

    changes = members.settled(derivative, tangents) if members else derivative(tangents)
    return list(point.results if operation is call else point.outputs(operation)), changes


def _transpose(
    cotangents: Sequence[Any], *operands: Any, operation: TracedCall | Derivative, batch_rank: int
) -> list[Any]:
    unknown = [i for i, operand in enumerate(operands) if ad.is_undefined_primal(operand)]
    known = {i: jnp.asarray(x) for i, x in enumerate(operands) if not ad.is_undefined_primal(x)}
    given = _nonzero(cotangents)
    if not given:
        return [None] * len(operands)
    if isinstance(operation, ForwardPass):
        values = transpose_call(operation.call, known, unknown, given, batch_rank)
    elif isinstance(operation, Derivative):
        values = operation.transpose(known, unknown, given, batch_rank)
    else:
        values = transpose_call(operation, known, unknown, given, batch_rank)
    return [
        _sum_to(values[i], operand.aval) if i in values and i not in known else None
        for i, operand in enumerate(operands)
    ]


def _prepare_reverse_mode(
    is_perturbed: Sequence[bool], *, operation: TracedCall | Derivative, batch_rank: int
) -> dict[str, Any]:
    """Reports a missing rule before the function runs."""
    if isinstance(operation, TracedCall) and inexact(operation.results):
        perturbed = [index for index in inexact(operation.operands) if is_perturbed[index]]
        if deferred := by_direct_rule(operation, perturbed).get(None):
            Jacobian.of(operation, deferred).flipped().operands_by_rule()
    return {"operation": operation, "batch_rank": batch_rank, "is_reverse": True}


def _nonzero(values: Sequence[Any]) -> Values:
    return {
        index: jnp.asarray(value)
        for index, value in enumerate(values)
        if type(value) is not ad.Zero and jax.typeof(value).dtype != jax.dtypes.float0
    }


def _sum_to(cotangent: jax.Array, aval: Any) -> jax.Array:
    """Rules write one cotangent per batch element, also for an operand that was broadcast."""
    axes = [axis for axis, size in enumerate(aval.shape) if cotangent.shape[axis] != size]
    return jnp.sum(cotangent, axes, keepdims=True) if axes else cotangent


def _refuse_taylor_mode(*args: Any, operation: TracedCall | Derivative, batch_rank: int) -> None:
    raise NotImplementedError(
        f"{operation}: jax.experimental.jet cannot expand a callback. Nest jax.jvp instead, which "
        "gives every order with def_jax_jvp or def_transpose."
    )


for _primitive in primitive.PRIMITIVES:
    ad.primitive_jvps[_primitive] = _jvp
    ad.primitive_transposes[_primitive] = _transpose
    _compat.before_reverse_mode(_primitive, _prepare_reverse_mode)
    _compat.def_jet(_primitive, _refuse_taylor_mode)
