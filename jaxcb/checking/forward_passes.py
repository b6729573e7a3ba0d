"""Checks the code that runs in the function's place: `def_fwd` and `def_value_and_jacobian`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import jax

from jaxcb._autodiff.def_fwd import ForwardRule, declared_beside
from jaxcb._autodiff.jacobian_operator import OperatorRule
from jaxcb._autodiff.jvp_vjp import JvpRule, VjpRule
from jaxcb._autodiff.rule import CodeRule, declared
from jaxcb._autodiff.value_and_jacobian import JacobianCodeRule
from jaxcb.checking.consistency import agree
from jaxcb.checking.subject import Subject, verdict, widen

Linearization = tuple[list[jax.Array], Callable[[], Sequence[jax.Array]]]


def check_forward_passes(subject: Subject) -> Iterator[str]:
    origin = subject.origin
    rules = [r for r in declared(origin, CodeRule) if isinstance(r, JvpRule | VjpRule)]
    readers: dict[CodeRule, ForwardRule] = {
        rule: forward
        for rule in rules
        if rule.names("residual") and (forward := declared_beside(rule, origin))
    }
    if declared(origin, ForwardRule) and not readers:
        yield "warning: def_fwd never runs, since no rule has a parameter `residual`"
    for rule in (*declared(origin, JacobianCodeRule), *readers):
        covered = [index for a in rule.covered(origin) if a.is_traced for index in a.operands]
        operands = subject.inexact(covered)
        if not operands or not subject.inexact_results:
            continue
        alone = subject.with_only(rule, *([readers[rule]] if rule in readers else []))
        kind = "fwd" if rule in readers else rule.kind
        results, apply = _linearize(alone, rule, operands, subject.values)
        if not agree(subject, results, subject.results):
            raise AssertionError(
                f"{subject.name}.def_{kind} gives another result than the function. Make them "
                "compute the same, with the same settings."
            )
        yield verdict(f"def_{kind} gives the function's result", *results)
        if rule in readers or isinstance(rule, OperatorRule):
            yield _check_residual(alone, rule, operands, apply)


def _check_residual(
    subject: Subject, rule: CodeRule, operands: list[int], apply: Callable[[], Sequence[jax.Array]]
) -> str:
    name = f"{subject.name}.def_{rule.kind}"
    first = apply()
    remedy = "Leave the residual as it is, or work on a copy."
    try:
        second = apply()
    except Exception as error:
        raise AssertionError(
            f"{name} uses up its residual: it fails the second time ({error}). {remedy}"
        ) from error
    if not agree(subject, second, first):
        raise AssertionError(
            f"{name} uses up its residual: it gives another answer the second time. {remedy}"
        )

    _, apply = _linearize(subject, rule, operands, subject.values)
    elsewhere = [
        subject.within_bounds(index, 0.875 * widen(x)) if index in operands else x
        for index, x in enumerate(subject.values)
    ]
    _linearize(subject, rule, operands, elsewhere)
    if not agree(subject, apply(), first):
        is_operator = isinstance(rule, OperatorRule)
        maker = (
            f"def_{rule.kind} returns an operator" if is_operator else "def_fwd returns a residual"
        )
        raise AssertionError(
            f"{subject.name}.{maker} that a later call changes. Make a new object in each call, "
            "or return a copy of the state."
        )
    return verdict(f"the residual serves def_{rule.kind} twice, and after a later call", *first)


def _linearize(
    subject: Subject, rule: CodeRule, operands: list[int], values: Sequence[jax.Array]
) -> Linearization:
    """The results, and a function that applies the rule to the same direction each time."""
    inexact, point = subject.inexact_results, [values[index] for index in operands]

    def function(*moved: jax.Array) -> tuple[list[jax.Array], list[jax.Array]]:
        results = subject.varying(operands, values)(*moved)
        return [results[index] for index in inexact], results

    if isinstance(rule, JvpRule):
        _, linear, results = jax.linearize(function, *point, has_aux=True)
        direction = subject.repeatable_normals(point)
    else:
        outputs, linear, results = jax.vjp(function, *point, has_aux=True)
        direction = [subject.repeatable_normals(outputs)]  # type: ignore[list-item]
    jax.block_until_ready(results)
    return results, lambda: jax.block_until_ready(linear(*direction))
