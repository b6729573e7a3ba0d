"""Checks that compare a function with itself: purity, linearity, and `vmap` against a loop."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxcb._autodiff.linear import TransposeRule
from jaxcb._autodiff.rule import declared
from jaxcb._base import dtypes
from jaxcb._base.errors import original_errors
from jaxcb._model.operation import LOOPED_METHODS
from jaxcb.checking.subject import (
    FlatFunction,
    Subject,
    Wide,
    distance,
    size_of,
    unless_it_raises,
    verdict,
    widen,
)

# Scaling keeps most arguments valid: positive, sorted, symmetric, or below 1.
_BATCH_FACTORS = (0.875, 1, 0.75)
_MOST_OPERANDS_MAPPED_ALONE = 8


def check_function(subject: Subject) -> Iterator[str]:
    if not agree(subject, subject(*subject.values), subject.results):
        raise AssertionError(
            f"{subject.name} gave different results for the same arguments, so it is not pure. "
            "Pass its state or seed as an argument, or declare has_side_effect=True."
        )
    yield verdict("a second call gives the same result", *subject.results)

    for rule in declared(subject.origin, TransposeRule):
        yield from _check_linearity(subject, rule)

    everything = range(len(subject.values))
    if everything:
        groups: dict[str, Sequence[int]] = {"every argument": everything}
        if len(everything) > 1:
            groups |= {
                subject.leaves[i].name: [i] for i in everything[:_MOST_OPERANDS_MAPPED_ALONE]
            }
        looped = [
            check_vmap(subject, subject.name, subject, subject.values, mapped, label)
            for label, mapped in groups.items()
        ]
        claim = f"vmap agrees with a loop (vmap_method={subject.callee.vmap_method!r})"
        if any(results is None for results in looped):
            yield f"skipped: whether {claim}, since the function raises at smaller arguments"
        else:
            yield verdict(claim, *(result for results in looped for result in results or ()))


def check_vmap(
    subject: Subject,
    name: str,
    function: FlatFunction,
    values: Sequence[jax.Array],
    mapped: Sequence[int],
    label: str,
) -> list[jax.Array] | None:
    """Returns what the loop gave, or None if it has raised."""

    def scaled(index: int, factor: float) -> jax.Array:
        value = values[index]
        if index not in mapped or not dtypes.is_inexact(value.dtype):
            return value
        if index < len(subject.values):
            return subject.within_bounds(index, widen(value) * factor)
        return subject.cast(widen(value) * factor, value)

    elements = [[scaled(i, factor) for i in range(len(values))] for factor in _BATCH_FACTORS]
    each = unless_it_raises(lambda: [function(*element) for element in elements])
    if each is None:
        return None
    looped = [jnp.stack(parts) for parts in zip(*each, strict=True)]
    axes = [0 if index in mapped else None for index in range(len(values))]
    stacked = [
        x if axis is None else jnp.stack([element[i] for element in elements])
        for i, (x, axis) in enumerate(zip(values, axes, strict=True))
    ]

    method = subject.callee.vmap_method
    if method in LOOPED_METHODS:
        cause = (
            "Its calls seem to share state; make it pure, and do not use 'parallel' until it is."
        )
    else:
        cause = (
            f"vmap_method={method!r} promises that it handles leading batch axes. Use "
            "vmap_method='sequential'; or count axes from the end, and give a signature to align "
            "the arguments' ranks."
        )
    try:
        with original_errors():
            batched = jax.block_until_ready(jax.vmap(function, axes)(*stacked))
    except Exception as error:
        raise AssertionError(
            f"{name} fails under vmap over {label} ({error}), but not in a loop. {cause}"
        ) from error
    if not agree(subject, batched, looped):
        raise AssertionError(f"{name} under vmap over {label} differs from a loop. {cause}")
    return looped


def agree(subject: Subject, found: Sequence[jax.Array], expected: Sequence[jax.Array]) -> bool:
    """What is not finite has to be the same."""

    def is_close(a: Wide, b: Wide, tolerance: float) -> bool:
        is_special = ~np.isfinite(b)
        is_same = np.array_equal(a[is_special], b[is_special], equal_nan=True)
        return is_same and distance(a, b) <= tolerance * size_of(b)

    pairs = zip(found, expected, strict=True)
    return all(is_close(widen(a), widen(b), subject.tolerance(b)) for a, b in pairs)


def _check_linearity(subject: Subject, rule: TransposeRule) -> Iterator[str]:
    """With real coefficients, since JAX counts a conjugate or a real part as linear."""
    covered = rule.covered(subject.origin)
    given = [index for argument in covered if argument.is_traced for index in argument.operands]
    indices = subject.inexact(given)
    # Integers and defaults stay as they are, and may be terms. Weights that sum to 1 allow that.
    has_constants = len(indices) < len(given) or not all(a.is_traced for a in covered)
    weight = 2 if has_constants else 3
    if not indices:
        return
    names = ", ".join(argument.name for argument in covered)
    function = subject.varying(indices)
    u = [subject.values[index] for index in indices]
    # At least of order 1, where few functions still look linear.
    scales = [max(1, size_of(widen(x)) / max(1, x.size) ** 0.5) for x in u]
    v, w = (list(map(subject.normal, u, scales)) for _ in range(2))
    mixed = [
        subject.cast(widen(a) + 2 * widen(b) - weight * widen(c), a)
        for a, b, c in zip(u, v, w, strict=True)
    ]

    results = [function(*values) for values in (u, v, w, mixed)]
    for index in subject.inexact_results:
        of_u, of_v, of_w, of_mixed = (widen(result[index]) for result in results)
        tolerance = subject.tolerance(subject.results[index], *u)
        with np.errstate(invalid="ignore"):
            error = distance(of_mixed - 2 * of_v + weight * of_w, of_u)
        if error > tolerance * sum(map(size_of, (of_u, of_v, of_w))):
            raise AssertionError(
                f"{subject.name}.def_transpose declares it linear in {names}, but it is not: in "
                f"{subject.result_names[index]}, f(u + 2v - {weight}w) is not f(u) + 2f(v) - "
                f"{weight}f(w). A constant term counts too. Use def_jvp and def_vjp, or correct "
                "wrt=."
            )
    # What is infinite gives NaN in the sum.
    yield verdict(f"linear in {names}", *(0 * result for result in results[0]))
