"""Reverse mode from `def_jvp`, whose columns are exact and cost no more than differences."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from jaxcb._autodiff.jacobian import Jacobian
from jaxcb._autodiff.rule import DeferredRule, Derivative, ForwardPass, Point
from jaxcb._autodiff.values import Values
from jaxcb._base import dtypes
from jaxcb._differences import vectors
from jaxcb._differences.groups import Group, check_columns, grouped
from jaxcb._differences.numerics import products
from jaxcb._differences.numerics.lines import BATCH_BYTES
from jaxcb._differences.numerics.steps import Array
from jaxcb._differences.options import SteppedOperand
from jaxcb._model.operation import Driver, DriverRequest, Evaluate, Operation, Port
from jaxcb._primitive import primitive
from jaxcb._tracing.arguments import Argument
from jaxcb._tracing.origin import Origin, TracedCall

if TYPE_CHECKING:
    from jaxcb._differences.rule import FiniteDifferenceRule


@dataclass(frozen=True, kw_only=True)
class ExactColumnsRule(DeferredRule):
    kind = "jvp"
    modes = ("reverse",)

    jvp: DeferredRule
    differences: FiniteDifferenceRule

    def covered(self, origin: Origin) -> list[Argument]:
        names = {argument.name for argument in self.differences.covered(origin)}
        return [argument for argument in self.jvp.covered(origin) if argument.name in names]

    def names(self, parameter: str) -> bool:
        return self.jvp.names(parameter)

    def forward_pass(self, call: TracedCall) -> ForwardPass | None:
        return self.jvp.forward_pass(call)

    def pull_back(self, point: Point, cotangents: Values, wanted: Sequence[int]) -> Values:
        call, live = point.call, tuple(cotangents)
        stepped = self.differences.stepped(call, wanted)
        check_columns(str(call), stepped, {index: call.results[index] for index in live})
        forward = Jacobian(
            call,
            rules=(self.jvp,),
            saved=tuple(range(len(call.operands))),
            needs_results=self.names("result"),
            forward_pass=point.forward_pass if self.forward_pass(call) else None,  # type: ignore[arg-type]
            perturbed=tuple(wanted),
            live=live,
            passes=tuple(point.passes.items()),
        )
        is_direction = tuple(axis in point.direction_axes for axis in range(point.batch_rank))
        columns = _Columns(
            call, forward, stepped, self.differences.can_batch(call, wanted), is_direction
        )
        operands = [*forward.point_operands(point), *cotangents.values()]
        return dict(zip(wanted, primitive.bind(columns, operands, point.batch_rank), strict=True))


@dataclass(frozen=True)
class _Columns(Derivative, Driver):
    """Its operands are those of the point of `forward`, and then the cotangents."""

    call: TracedCall
    forward: Jacobian
    stepped: tuple[SteppedOperand, ...]
    is_batched: bool
    #: For each batch axis, whether the forward pass lacks it.
    is_direction: tuple[bool, ...]

    def __str__(self) -> str:
        return f"columns({self.forward})"

    @property
    def results(self) -> tuple[Port, ...]:
        return tuple(own.port for own in self.stepped)

    def driven(self, operands: Sequence[Port]) -> list[tuple[Operation, Sequence[Port]]]:
        return [(self.forward, [*operands[: self.forward.point_size], *self.results])]

    def drive(
        self, operands: Sequence[Array], request: DriverRequest, evaluate: Evaluate
    ) -> list[Array]:
        point, cotangents = operands[: self.forward.point_size], operands[self.forward.point_size :]
        # JAX's cotangent of a + ib is d/da - i d/db.
        cotangents = [x.conj() if dtypes.is_complex(x.dtype) else x for x in cotangents]
        batch = vectors.Batch(point, cotangents, request.batch_rank)
        factors = batch.vectors(cotangents, has_directions=True)
        found = {own: np.zeros((1,) * batch.rank + own.port.shape) for own in self.stepped}
        live = {index: self.call.results[index] for index in self.forward.live}
        for group in grouped(self.stepped, live) if factors.size else ():
            push = functools.partial(self._push, group, point, batch, request, evaluate)
            pulled = np.zeros((batch.size, batch.directions, group.width))
            size = BATCH_BYTES // (8 * batch.size * (group.width + factors.shape[2]))
            size = max(size, 1) if self.is_batched else 1
            for start in range(0, group.columns, size):
                colours = slice(start, min(start + size, group.columns))
                slopes = push(colours)
                with np.errstate(all="ignore"):
                    inputs, part = products.times_cotangents(
                        factors, slopes, colours, group.colouring
                    )
                pulled[..., inputs] = part
            found |= zip(group.stepped, batch.arrays(pulled, group.ports), strict=True)
        return [x.conj() for x in found.values()]

    def _push(
        self,
        group: Group,
        point: Sequence[Array],
        batch: vectors.Batch,
        request: DriverRequest,
        evaluate: Evaluate,
        colours: slice,
    ) -> Array:
        """The JVPs of some colours, in the shape (elements, colours, results)."""
        colour = group.colouring.colour if group.colouring else np.arange(group.width)
        ones = (colour == np.arange(colours.start, colours.stop)[:, None]).astype(float)
        # The colours' axis comes first, unless it would misalign the arguments.
        new = (len(ones),) * self.is_batched
        tangents = vectors.unflatten(ones.reshape(*new, *(1,) * batch.rank, -1), group.ports)
        operands = [x[None] if new else x for x in point]
        operands += [x.astype(port.dtype) for x, port in zip(tangents, group.ports, strict=True)]
        inputs = [self.stepped.index(own) for own in group.stepped]
        forward = self.forward.restricted(inputs, range(len(self.forward.live)))
        forward = dataclasses.replace(forward, is_direction=(True,) * len(new) + self.is_direction)
        pushed = evaluate(
            forward, operands, DriverRequest(len(new) + batch.rank, None, (), request.is_tolerant)
        )
        slopes = vectors.flatten(pushed, len(new) + batch.rank)
        return slopes.reshape(len(ones), batch.size, -1).swapaxes(0, 1)
