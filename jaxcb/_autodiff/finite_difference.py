"""`def_finite_difference`: JAX code around the call, so that it serves every kind of function."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import jax
import numpy as np

from jaxcb._autodiff.differences import Differences, Move
from jaxcb._autodiff.rule import DeferredRule, Derivative, Point, choose, declared, missing_order
from jaxcb._autodiff.values import Values
from jaxcb._model.nodes import NONE, Static
from jaxcb._model.operation import LOOPED_METHODS
from jaxcb._model.parameters import Label, Selection
from jaxcb._primitive import primitive
from jaxcb._tracing.arguments import Argument
from jaxcb._tracing.declaration import Declaration
from jaxcb._tracing.origin import TracedCall


@dataclass(frozen=True, eq=False, kw_only=True)
class FiniteDifferenceRule(DeferredRule):
    kind = "finite_difference"
    rank = 4

    step: float | None
    #: Arrays by the label of an argument; None is the default.
    scales: Mapping[Label | None, Static]

    @classmethod
    def declare(
        cls, owner: Declaration, wrt: Selection | None, step: float | None, scale: Any
    ) -> Self:
        name = f"{owner.name}.def_finite_difference"
        if step is not None and not 0 < step < 1:
            raise ValueError(
                f"{name}: got step={step!r}. The step is relative; give a number between 0 and 1."
            )
        scales: dict[Label | None, Static] = {}
        if isinstance(scale, Mapping):
            for key, value in scale.items():
                scales[owner.parameters.resolve(name, "scale", key)[0]] = _positive(name, value)
        elif scale is not None:
            scales[None] = _positive(name, scale)
        return cls(step=step, scales=scales, **cls.selection(owner, wrt))

    def push_forward(self, point: Point, tangents: Values, live: Sequence[int]) -> Values:
        return dict(zip(live, self._apply(point, tangents, [*tangents], live, False), strict=True))

    def pull_back(self, point: Point, cotangents: Values, wanted: Sequence[int]) -> Values:
        values = self._apply(point, cotangents, wanted, [*cotangents], True)
        return dict(zip(wanted, values, strict=True))

    def scale_of(self, argument: Argument) -> Static:
        return next((self.scales[k] for k in (*argument.labels, None) if k in self.scales), NONE)

    def _apply(
        self,
        point: Point,
        linear: Values,
        perturbed: Sequence[int],
        live: Sequence[int],
        transposed: bool,
    ) -> list[jax.Array]:
        call = point.call
        owners = {i: argument for argument, own in call.origin.owners(perturbed) for i in own}
        differences = Differences(
            function=call,
            moves=tuple(self.move(call, owners[index], index, index) for index in perturbed),
            live=tuple(live),
            point_size=len(call.operands),
            is_batched=_can_batch(call),
            transposed=transposed,
        )
        return primitive.bind(differences, [*point.operands, *linear.values()], point.batch_rank)

    def move(self, call: TracedCall, argument: Argument, operand: int, position: int) -> Move:
        return Move(position, call.operands[operand], self.step, self.scale_of(argument))


def second_derivative(
    derivative: Derivative,
    operands: Sequence[jax.Array],
    tangents: Values,
    batch_rank: int,
    *,
    first: Sequence[int],
    second: Sequence[int],
    live: Sequence[int] | None = None,
    is_noisy: bool = False,
) -> Values:
    """The tangents of a first derivative in the call's operands `first`, by differences.

    `tangents` are by position among its own operands, and belong to the call's operands `second`.
    It `is_noisy` if it is made of differences itself.
    """
    call = derivative.call
    chosen = choose(call.origin, declared(call.origin, FiniteDifferenceRule))
    owners = {index: argument for argument, own in call.origin.owners(second) for index in own}
    uncovered = [index for index in second if owners[index].name not in chosen]
    if uncovered or not second:
        raise missing_order(call, first, uncovered)
    moves = (
        chosen[owners[index].name].move(call, owners[index], index, position)
        for index, position in zip(second, tangents, strict=True)
    )
    differences = Differences(
        function=derivative,
        moves=tuple(dataclasses.replace(move, is_noisy=is_noisy) for move in moves),
        live=tuple(range(len(derivative.results)) if live is None else live),
        point_size=len(operands),
        is_batched=_can_batch(call),
    )
    values = primitive.bind(differences, [*operands, *tangents.values()], batch_rank)
    return dict(zip(differences.live, values, strict=True))


def _can_batch(call: TracedCall) -> bool:
    """Whether there is a gain in giving the function many points at once, and no risk."""
    method = call.callee.vmap_method
    if method in LOOPED_METHODS:
        return method == "parallel" or call.callee.executor is not None
    # Without a signature, a new leading axis makes NumPy misalign arguments of different ranks.
    ranks = {len(port.shape) for port in call.operands if port.shape or method != "expand_dims"}
    return call.origin.has_signature or len(ranks) <= 1


def _positive(name: str, scale: Any) -> Static:
    try:
        array = np.array(scale, float)
        if np.all((array > 0) & np.isfinite(array)):
            return Static(array)
    except (TypeError, ValueError):
        pass
    raise ValueError(
        f"{name}: scale has {scale!r:.60}. Give a positive number, an array of them, or a dict of "
        "either by the name of an argument."
    )
