"""What the search for a step has learnt of a function with `def_finite_difference`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import jax.numpy as jnp
import numpy as np

from jaxcb._base import dtypes
from jaxcb._differences.rule import FiniteDifferenceRule
from jaxcb._tracing.arguments import Argument
from jaxcb.checking.slopes import Reference
from jaxcb.checking.subject import Subject, Wide

_MOST_MISPREDICTION = 0.05
_MOST_PRINTED = 8


def advise_on_steps(
    subject: Subject,
    argument: Argument,
    rule: FiniteDifferenceRule,
    references: Sequence[Reference],
) -> Iterator[str]:
    """`references` are for the argument's floating operands."""
    error = max(reference.relative_error for reference in references)
    if error == math.inf or not all(np.isfinite(y).all() for y in subject.results):
        return
    if doubt := next(
        filter(None, (doubt_tolerance(argument.name, own) for own in references)), None
    ):
        yield doubt
        return
    values = [subject.values[index] for index in subject.inexact(argument.operands)]
    options = [f"wrt={argument.name!r}"] * (len(subject.origin.primals) > 1)
    precise = (
        dtypes.at_precision(x.dtype, subject.callee.compute_dtype)
        for x in (*values, *subject.results)
    )
    epsilon = max(float(jnp.finfo(own).eps) for own in precise if dtypes.is_inexact(own))
    step = epsilon ** {"central": 1 / 3, "forward": 1 / 2, "complex": 1}[rule.method]
    scales = np.concatenate([own.sizes for own in references])
    if rule.method != "complex" and any(own.steps is not None for own in references):
        # The search has judged central differences.
        options += ['method="central"'] * (rule.method == "forward")
        usual = epsilon ** (1 / 3)
        steps = np.concatenate(
            [usual * own.sizes if own.steps is None else own.steps for own in references]
        )
        steps = np.where(steps > 0, steps, usual * scales)
        step = float(f"{min(_typical(steps / scales), 0.1):.1g}")
        scales = steps / step
    is_listed = len(values) == 1 and 1 < scales.size == values[0].size <= _MOST_PRINTED
    rounded = np.array(
        [float(f"{own:.2g}") for own in (scales if is_listed else [_typical(scales)])]
    )
    scale = rounded.reshape(values[0].shape).tolist() if is_listed else float(rounded[0])
    yield (
        f"ok: differences in {argument.name} have a relative error of about {error:.1g}. Near this "
        f"point, these save the check and any search: {', '.join(options)}{', ' * bool(options)}"
        f"step={step:.1g}, scale={scale}"
    )


def doubt_tolerance(name: str, reference: Reference) -> str | None:
    if reference.misprediction <= _MOST_MISPREDICTION:
        return None
    return (
        f"warning: the slope in {name} over short steps misses the change over a step of 1% by "
        f"{reference.misprediction:.0%}. If the function is an adaptive solver, that is the "
        "slope of its own steps and not of the equation: tighten its tolerance. Otherwise a kink "
        "or a jump is near"
    )


def _typical(sizes: Wide) -> float:
    return float(np.exp(np.log(sizes).mean())) if sizes.size else 1.0
