"""The operations that stand for the finite differences of another operation."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Literal, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxcb._autodiff import flat
from jaxcb._autodiff.rule import Derivative, LinearAtPoint
from jaxcb._autodiff.values import Values
from jaxcb._base import dtypes
from jaxcb._base.dtypes import DType
from jaxcb._base.warn_once import WarnOnce
from jaxcb._differences import complex_step
from jaxcb._differences.groups import Group, check_columns, grouped
from jaxcb._differences.numerics import products
from jaxcb._differences.numerics.lines import Lines
from jaxcb._differences.numerics.steps import Array, Method, Scheme
from jaxcb._differences.options import SteppedOperand, check_shapes
from jaxcb._differences.record import Layout
from jaxcb._differences.sampling import Sampling
from jaxcb._differences.vectors import Batch
from jaxcb._model.operation import (
    LOOPED_METHODS,
    Call,
    Driver,
    DriverRequest,
    Evaluate,
    Operation,
    Port,
)
from jaxcb._tracing.origin import TracedCall


@dataclass(frozen=True)
class OfDifferences(Derivative, Driver):
    """A base for the drivers of differences. Their operands are the function's, then a record."""

    call: TracedCall
    #: The call itself, or one of its derivatives.
    function: Operation
    function_size: int
    layout: Layout
    method: Method
    step: float | None
    stepped: tuple[SteppedOperand, ...]
    #: The function's results that have a (co)tangent.
    live: tuple[int, ...]
    #: Whether the function can take many points at once.
    is_batched: bool
    once: WarnOnce = field(repr=False)
    role: Literal["alone", "inner", "outer"] = "alone"
    #: The operands that complex steps make complex.
    complex_operands: tuple[int, ...] = ()

    def for_eager_program(self) -> Self | None:
        function = self.function.for_eager_program()
        if function is None:
            return None
        return dataclasses.replace(self, function=function, call=self.call.for_eager_program())  # type: ignore[arg-type]

    def at_compute_precision(self) -> Self:
        stepped = (dataclasses.replace(own, port=self.precise(own.port)) for own in self.stepped)
        return dataclasses.replace(self, function=self.precise_function, stepped=tuple(stepped))

    def precise(self, port: Port) -> Port:
        return dataclasses.replace(port, dtype=self.function_types([port.dtype])[0])

    def function_types(self, types: Sequence[DType]) -> list[DType]:
        return [dtypes.at_precision(dtype, self.callee.compute_dtype) for dtype in types]

    @functools.cached_property
    def precise_function(self) -> Operation:
        return self.function.at_compute_precision()

    @functools.cached_property
    def on_complex(self) -> Call:
        assert isinstance(self.precise_function, Call)
        return complex_step.on_complex(self.precise_function, self.complex_operands, self.live)

    @property
    def is_of_a_derivative(self) -> bool:
        return not isinstance(self.function, Call)

    @functools.cached_property
    def live_ports(self) -> dict[int, Port]:
        return {index: self.function.results[index] for index in self.live}

    def driven(self, operands: Sequence[Port]) -> list[tuple[Operation, Sequence[Port]]]:
        return [(self.precise_function, [*map(self.precise, operands[: self.function_size])])]

    def rank_for(self, batch_rank: int) -> int:
        """How many batch axes the function gets. A vectorised one gets no fewer than usual."""
        if self.callee.vmap_method in LOOPED_METHODS:
            return 1
        return max(batch_rank, self.is_batched)

    def scheme_for(self, own: SteppedOperand) -> Scheme:
        limits = jnp.finfo(flat.narrowest(self.function_types(self._types([own]))))
        return Scheme(self.method, float(limits.eps), float(limits.tiny), self.step, self.role)

    def _types(self, stepped: Sequence[SteppedOperand]) -> list[DType]:
        """The dtypes that the function's values pass through. The narrowest sets the step."""
        types = [port.dtype for port in (*self.live_ports.values(), *(own.port for own in stepped))]
        if isinstance(self.function, OfDifferences):
            types += self.function._types(self.function.stepped)
        return types

    @functools.cached_property
    def groups(self) -> list[Group]:
        return grouped(self.stepped, self.live_ports, self.scheme_for)

    def check_shapes(self, operands: Sequence[jax.Array]) -> None:
        for own in self.stepped:
            shape = operands[own.position].shape
            check_shapes(str(self.call), own.port.name, shape, own.scale, own.bounds)


@dataclass(frozen=True)
class SavedSlopes(OfDifferences):
    """Gives the Jacobian in each operand, for the forward pass to save.

    Each is flat: the rows of a dense matrix, or the entries of a sparse one.
    """

    def __str__(self) -> str:
        return f"slopes({self.function})"

    @functools.cached_property
    def results(self) -> tuple[Port, ...]:
        def port(own: SteppedOperand) -> Port:
            results = self.live_ports.values()
            size = sum(map(flat.width, results)) * flat.width(own.port)
            size = sum(own.patterns[index].size for index in self.live) if own.patterns else size
            dtype = flat.dtype_for([own.port, *results])
            return Port(f"the slopes in {own.port.name}", (size,), dtype)

        return tuple(map(port, self.stepped))

    def pruned(self, used: Sequence[bool]) -> tuple[SavedSlopes, Sequence[bool]]:
        stepped = tuple(itertools.compress(self.stepped, used))
        return dataclasses.replace(self, stepped=stepped), used

    def drive(
        self, operands: Sequence[Array], request: DriverRequest, evaluate: Evaluate
    ) -> list[Array]:
        batch = Batch(operands, (), request.batch_rank)
        sampling = Sampling(self, operands, batch, request, evaluate)
        saved = {
            own: np.zeros((batch.size, *port.shape), port.dtype)
            for own, port in zip(self.stepped, self.results, strict=True)
        }
        for group in self.groups if sampling.elements.size else ():
            pattern = group.pattern
            with sampling.around(group) as (around, findings):
                lines = Lines(around, around.reach, group.colouring)
                slopes = products.jacobian(lines, findings)
                for own, span in zip(
                    group.stepped, flat.spans(map(flat.width, group.ports)), strict=True
                ):
                    if pattern and len(group.stepped) == 1:
                        part = slopes
                    elif pattern:
                        part = slopes[
                            :, (span.start <= pattern.columns) & (pattern.columns < span.stop)
                        ]
                    else:
                        part = slopes[:, span.start : span.stop].swapaxes(1, 2)
                    saved[own][sampling.elements] = part.reshape(len(part), -1)
        return [own.reshape(*batch.shape, own.shape[1]) for own in saved.values()]


@dataclass(frozen=True)
class Differences(OfDifferences, LinearAtPoint):
    """The derivative of a function, applied to tangents or cotangents.

    Its operands are the function's, the record, any saved slopes, and then the (co)tangents.
    """

    #: The positions of the operands whose slopes are saved, and the results that those are of.
    saved: tuple[int, ...] = ()
    saved_results: tuple[int, ...] = ()
    transposed: bool = False

    def __str__(self) -> str:
        return f"differences({self.function})"

    @property
    def point_size(self) -> int:
        return self.function_size + 1 + len(self.saved)

    @property
    def results(self) -> tuple[Port, ...]:
        return tuple(
            [own.port for own in self.stepped] if self.transposed else self.live_ports.values()
        )

    def restricted(self, inputs: Collection[int], outputs: Collection[int]) -> Self:
        stepped, live = (outputs, inputs) if self.transposed else (inputs, outputs)
        return dataclasses.replace(
            self,
            stepped=tuple(self.stepped[position] for position in stepped),
            live=tuple(self.live[position] for position in live),
        )

    def flipped(self) -> Self:
        if not (self.transposed or self.saved):
            check_columns(str(self.call), self.stepped, self.live_ports)
        return super().flipped()

    def pruned(self, used: Sequence[bool]) -> tuple[Self, Sequence[bool]]:
        inputs = range(len(self.live if self.transposed else self.stepped))
        return self.restricted(inputs, [*itertools.compress(range(len(used)), used)]), used

    def without_unread_operands(self) -> tuple[Self, Collection[int]]:
        positions = {own.position for own in self.stepped}
        blocks = dict(enumerate(self.saved, self.function_size + 1))
        unread = {at for at, position in blocks.items() if position not in positions}
        saved = tuple(position for position in self.saved if position in positions)
        return dataclasses.replace(self, saved=saved), unread

    def jvp(self, operands: Sequence[jax.Array], tangents: Values, batch_rank: int) -> Values:
        if min(tangents) < self.point_size:
            raise self._not_linear(tangents)
        return self._linear_tangents(operands, tangents, batch_rank)

    def _not_linear(self, positions: Collection[int]) -> TypeError:
        name = self.callee.name
        return TypeError(
            f"{name}: cannot take a third derivative, since the second is a finite difference. Add "
            f"{name}.def_jax_jvp, or def_transpose for an argument that it is linear in."
        )

    def driven(self, operands: Sequence[Port]) -> list[tuple[Operation, Sequence[Port]]]:
        return [] if self.saved else super().driven(operands)

    def drive(
        self, operands: Sequence[Array], request: DriverRequest, evaluate: Evaluate
    ) -> list[Array]:
        point, linear = operands[: self.point_size], operands[self.point_size :]
        # JAX's cotangent of a + ib is d/da - i d/db.
        linear = [x.conj() if self.transposed and dtypes.is_complex(x.dtype) else x for x in linear]
        if self.saved:
            found = self._from_saved(point[self.function_size + 1 :], linear, request.batch_rank)
        else:
            batch = Batch(point, linear, request.batch_rank)
            found = self._sampled(Sampling(self, point, batch, request, evaluate), batch, linear)
        return [x.conj() for x in found] if self.transposed else found

    def _sampled(self, sampling: Sampling, batch: Batch, linear: Sequence[Array]) -> list[Array]:
        found = np.zeros((batch.size, batch.directions, sum(map(flat.width, self.results))))
        spans = dict(
            zip(self.stepped, flat.spans(flat.width(own.port) for own in self.stepped), strict=True)
        )
        vectors, elements = batch.vectors(linear, has_directions=True), sampling.elements
        for group in self.groups if elements.size and found.size else ():
            own = np.concatenate([np.arange(spans[o].start, spans[o].stop) for o in group.stepped])
            with sampling.around(group) as (around, findings):
                if self.transposed:
                    lines = Lines(around, around.reach, group.colouring)
                    pulled = products.pull_back(lines, vectors[elements], findings)
                    found[elements[:, None], :, own] = pulled.swapaxes(1, 2)
                else:
                    tangents = vectors[elements].take(own, 2)
                    found[elements] += products.push_forward(
                        around, group.pattern, tangents, findings
                    )
        # JAX discards these elements. If it should ever not, NaN will show that.
        found[sampling.foreign] = np.nan
        return batch.arrays(found, self.results)

    @np.errstate(all="ignore")
    def _from_saved(
        self, blocks: Sequence[Array], linear: Sequence[Array], rank: int
    ) -> list[Array]:
        batch, saved = Batch(blocks, linear, rank), dict(zip(self.saved, blocks, strict=True))
        ports = {index: self.function.results[index] for index in self.saved_results}
        height = sum(map(flat.width, ports.values()))

        def product(own: SteppedOperand, vectors: Array) -> Array:
            slopes, width = batch.vectors([saved[own.position]]), flat.width(own.port)
            if pattern := Group.of([own], ports).pattern:
                ends = (
                    (pattern.rows, pattern.columns, width)
                    if self.transposed
                    else (pattern.columns, pattern.rows, height)
                )
                return products.sparse_product(vectors, slopes, *ends)
            matrices = slopes.reshape(batch.size, height, width)
            return products.dense_product(
                vectors, matrices if self.transposed else matrices.swapaxes(1, 2)
            )

        if self.transposed:
            given = dict(zip(self.live, linear, strict=True))
            every = [
                given.get(i, np.zeros((1,) * rank + port.shape, port.dtype))
                for i, port in ports.items()
            ]
            cotangents = batch.vectors(every, has_directions=True)
            return [batch.arrays(product(own, cotangents), [own.port])[0] for own in self.stepped]
        tangents = (batch.vectors([x], has_directions=True) for x in linear)
        total = functools.reduce(np.add, map(product, self.stepped, tangents))
        results = dict(zip(ports, batch.arrays(total, [*ports.values()]), strict=True))
        return [results[index] for index in self.live]
