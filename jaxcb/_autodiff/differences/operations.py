"""The operations that stand for the finite differences of another operation."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Self, TypeAlias

import jax
import jax.numpy as jnp

from jaxcb._autodiff.differences import complex_step, flat
from jaxcb._autodiff.differences.columns import (
    Chunk,
    Columns,
    add_sparse_product,
    column_groups,
    dense_product,
)
from jaxcb._autodiff.differences.evaluation import Estimate, Evaluator, rounded
from jaxcb._autodiff.differences.neighbourhood import Neighbourhood
from jaxcb._autodiff.differences.options import SteppedOperand, check_shapes
from jaxcb._autodiff.differences.record import Record, at_compute_precision
from jaxcb._autodiff.differences.steps import Scheme
from jaxcb._autodiff.rule import Derivative, LinearAtPoint
from jaxcb._autodiff.values import Values, add_up, conform
from jaxcb._base import dtypes
from jaxcb._base.dtypes import DType
from jaxcb._model.operation import Call, Operation, Port
from jaxcb._primitive.masking import any_within, bind_where
from jaxcb._tracing.origin import TracedCall

#: The position of an operand of the function, and the index of one of its results.
Block: TypeAlias = tuple[int, int]


@dataclass(frozen=True)
class OfDifferences(Derivative):
    """Its first operands are the function's, and then comes a record."""

    function: Operation
    function_size: int
    record: Record
    scheme: Scheme
    stepped: tuple[SteppedOperand, ...]
    #: The function's results that have a (co)tangent.
    live: tuple[int, ...]
    #: Whether the function is evaluated at many points in one batch.
    is_batched: bool
    #: The operands that complex steps make complex.
    complex_operands: tuple[int, ...]

    @property
    def call(self) -> TracedCall:  # type: ignore[override]
        return self.record.call

    def needs_x64(self) -> bool:
        return self.callee.compute_dtype == "float64"

    def has_loops(self) -> bool:
        return True

    def for_eager_program(self) -> Self | None:
        function = self.function.for_eager_program()
        if function is None:
            return None
        return dataclasses.replace(self, function=function, record=self.record.for_eager_program())

    def at_compute_precision(self) -> Self:
        def precise(own: SteppedOperand) -> SteppedOperand:
            dtype = dtypes.at_precision(own.port.dtype, self.callee.compute_dtype)
            return dataclasses.replace(own, port=dataclasses.replace(own.port, dtype=dtype))

        function, stepped = self.function.at_compute_precision(), map(precise, self.stepped)
        return dataclasses.replace(self, function=function, stepped=tuple(stepped))

    @property
    def live_ports(self) -> list[Port]:
        ports = self.function.results
        return [ports[index] for index in self.live]

    def check_shapes(self, operands: Sequence[jax.Array]) -> None:
        for own in self.stepped:
            shape = operands[own.position].shape
            check_shapes(str(self.call), own.port.name, shape, own.scale, own.bounds)

    def groups(self) -> list[tuple[list[SteppedOperand], Columns]]:
        return column_groups(self.stepped, self.live, self.live_ports)

    def around(
        self,
        stepped: Sequence[SteppedOperand],
        point: Sequence[jax.Array],
        is_wanted: jax.Array,
        values: Values | None,
    ) -> Neighbourhood:
        """`values` are the function's results, if they are known."""
        rank, ports = is_wanted.ndim, self.live_ports
        evaluator = Evaluator(self._evaluate, point, rank, self.is_batched)
        value = values and rounded([values[i] for i in self.live], rank, flat.dtype_for(ports))
        narrowest = self._narrowest_result()
        return Neighbourhood(
            evaluator, stepped, ports, narrowest, self.scheme, is_wanted, value or None
        )

    def _narrowest_result(self) -> DType:
        """Of the types that the function's results pass through."""
        types = [port.dtype for port in self.live_ports]
        if isinstance(self.function, Differences):
            types.append(self.function._narrowest_result())
            types += [own.port.dtype for own in self.function.stepped]
        return flat.narrowest(types)

    def _evaluate(self, operands: Sequence[jax.Array], mask: jax.Array, rank: int) -> Estimate:
        function, dtype = self.function, flat.dtype_for(self.live_ports)
        if isinstance(function, Differences):
            size = function.function_size
            found = function.estimate(operands[:size], operands[size:], mask, None)
            return Estimate(*(flat.join([found[i][part] for i in self.live]) for part in (0, 1)))
        if self.scheme.method == "complex":
            assert isinstance(function, Call)
            complex_step.check_callee(f"{self.call}.def_finite_difference", self.callee)
            call = complex_step.on_complex(function, self.complex_operands, self.live)
            results = complex_step.imaginary_parts(call, operands, mask, rank)
        else:
            results = bind_where(function, operands, mask, rank)
        return rounded([results[index] for index in self.live], rank, dtype)

    def _read(
        self, operands: Sequence[jax.Array]
    ) -> tuple[list[jax.Array], jax.Array, Values | None]:
        """The point at the function's precision, where it is genuine, and the results there."""
        point, record = operands[: self.function_size], operands[self.function_size]
        values = self.record.values(record) if isinstance(self.function, Call) else None
        is_genuine = self.record.is_for_call(record)
        if isinstance(self, Differences):
            is_genuine &= any_within(self.record.is_for_primals(record, point), is_genuine.shape)
        return at_compute_precision(self.call, point), is_genuine, values


@dataclass(frozen=True)
class SavedSlopes(OfDifferences):
    """The blocks of the Jacobian, for the forward pass to save. A dense one is transposed."""

    def __str__(self) -> str:
        return f"slopes({self.function})"

    @property
    def blocks(self) -> list[Block]:
        return [(own.position, index) for own in self.stepped for index in self.live]

    @property
    def results(self) -> tuple[Port, ...]:
        def port(own: SteppedOperand, index: int) -> Port:
            of = self.function.results[index]
            shape = (own.patterns[index].size,) if own.patterns else map(flat.width, (own.port, of))
            name = f"the slopes of {of.name} in {own.port.name}"
            return Port(name, tuple(shape), flat.dtype_for([own.port, of]))

        return tuple(port(own, index) for own in self.stepped for index in self.live)

    def pruned(self, used: Sequence[bool]) -> tuple[SavedSlopes, Sequence[bool]]:
        needed = {position for position, _ in itertools.compress(self.blocks, used)}
        stepped = tuple(own for own in self.stepped if own.position in needed)
        kept = [position in needed for position, _ in self.blocks]
        return dataclasses.replace(self, stepped=stepped), kept

    @flat.with_standard_promotion()
    def expand(self, operands: Sequence[jax.Array], batch_rank: int) -> Sequence[jax.Array]:
        precise, given = self.at_compute_precision(), self._read(operands)

        def store(table: jax.Array, chunk: Chunk, slopes: Estimate) -> jax.Array:
            return chunk.store(table, slopes.value)

        found: dict[Block, jax.Array] = {}
        for stepped, columns in precise.groups():
            near = precise.around(stepped, *given)
            empty = near.zeros(columns.table_shape()).value
            table = near.over_columns(columns, self.callee, store, empty)
            blocks = itertools.product([own.position for own in stepped], self.live)
            found |= zip(blocks, columns.blocks(table), strict=True)
        pairs = zip(self.blocks, self.results, strict=True)
        return [found[block].astype(port.dtype) for block, port in pairs]


@dataclass(frozen=True)
class Differences(OfDifferences, LinearAtPoint):
    """The derivative of a function, applied to the last operands.

    Between the record and those come the blocks `saved`, if the differences have been taken.
    """

    saved: tuple[Block, ...] = ()
    transposed: bool = False
    #: Whether a second difference is taken of it, which has to know its rounding.
    is_differenced: bool = False

    def __str__(self) -> str:
        return f"differences({self.function})"

    @property
    def point_size(self) -> int:
        return self.function_size + 1 + len(self.saved)

    @property
    def results(self) -> tuple[Port, ...]:
        return tuple([own.port for own in self.stepped] if self.transposed else self.live_ports)

    def restricted(self, inputs: Collection[int], outputs: Collection[int]) -> Self:
        stepped, live = (outputs, inputs) if self.transposed else (inputs, outputs)
        return dataclasses.replace(
            self,
            stepped=tuple(self.stepped[position] for position in stepped),
            live=tuple(self.live[position] for position in live),
        )

    def pruned(self, used: Sequence[bool]) -> tuple[Self, Sequence[bool]]:
        inputs = range(len(self.live if self.transposed else self.stepped))
        return self.restricted(inputs, [*itertools.compress(range(len(used)), used)]), used

    def without_unread_operands(self) -> tuple[Self, Collection[int]]:
        positions = {own.position for own in self.stepped}
        blocks = dict(enumerate(self.saved, self.function_size + 1))
        unread = {at for at, (position, _) in blocks.items() if position not in positions}
        saved = tuple(block for at, block in blocks.items() if at not in unread)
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

    @flat.with_standard_promotion()
    def expand(self, operands: Sequence[jax.Array], batch_rank: int) -> Sequence[jax.Array]:
        linear = operands[self.point_size :]
        if self.saved:
            blocks = dict(zip(self.saved, operands[self.function_size + 1 :], strict=False))
            found = self._from_saved(blocks, linear, batch_rank)
        else:
            # Everything stays at the function's precision until the differences have been taken.
            point, is_genuine, values = self._read(operands)
            estimates = self.at_compute_precision().estimate(point, linear, is_genuine, values)
            # JAX discards these elements. If it should ever not, NaN will show that.
            is_foreign = self.record.is_for_call(operands[self.function_size]) & ~is_genuine
            found = [jnp.where(is_foreign[..., None], jnp.nan, own.value) for own in estimates]
        pairs = zip(found, self.results, strict=True)
        results = {i: flat.unflatten(vector, [port])[0] for i, (vector, port) in enumerate(pairs)}
        return list(conform(results, operands, batch_rank).values())

    def estimate(
        self,
        point: Sequence[jax.Array],
        linear: Sequence[jax.Array],
        is_wanted: jax.Array,
        values: Values | None,
    ) -> list[Estimate]:
        """Each result as a flat vector."""
        rank = is_wanted.ndim
        dtype = flat.dtype_for([*(own.port for own in self.stepped), *self.live_ports])
        vectors = [flat.flatten([self._conjugated(x)], rank, dtype) for x in linear]
        by_position = dict(zip((own.position for own in self.stepped), vectors, strict=False))

        parts: list[tuple[Sequence[int], Estimate]] = []
        if not self.transposed and self._is_cheaper_along(flat.join(vectors), is_wanted):
            near = self.around(self.stepped, point, is_wanted, values)
            parts.append((range(len(self.live)), near.along(flat.join(vectors))))
        else:
            for stepped, columns in self.groups():
                near = self.around(stepped, point, is_wanted, values)
                if self.transposed:
                    outputs, own = [*map(self.stepped.index, stepped)], vectors
                else:
                    outputs = [*range(len(self.live))]
                    own = [by_position[operand.position] for operand in stepped]
                size = sum(flat.width(self.results[output]) for output in outputs)
                parts.append((outputs, self._product(near, columns, flat.join(own), size)))

        def by_output(outputs: Sequence[int], vector: jax.Array) -> Values:
            widths = (flat.width(self.results[output]) for output in outputs)
            return dict(zip(outputs, flat.split(vector, widths), strict=True))

        found, errors = (add_up(by_output(o, part[i]) for o, part in parts) for i in (0, 1))
        return [
            Estimate(self._flat_conjugated(found[i], port), errors[i])
            for i, port in enumerate(self.results)
        ]

    def _is_cheaper_along(self, tangent: jax.Array, is_wanted: jax.Array) -> bool:
        """Whether a point has no more directions than the Jacobian has lines."""
        pairs = zip(tangent.shape, is_wanted.shape, strict=False)
        directions = math.prod(size for size, own in pairs if own == 1)
        if tangent.shape[-1] <= 1:
            return False
        return directions <= 1 or directions <= sum(columns.count for _, columns in self.groups())

    def _product(
        self, near: Neighbourhood, columns: Columns, vector: jax.Array, size: int
    ) -> Estimate:
        vector = vector.astype(near.dtype)

        def add(total: Estimate, chunk: Chunk, slopes: Estimate) -> Estimate:
            value = chunk.add_product(total.value, slopes.value, vector, transposed=self.transposed)
            if not self.is_differenced:
                return total._replace(value=value)
            factors = total.error, slopes.error, jnp.abs(vector)
            return Estimate(value, chunk.add_product(*factors, transposed=self.transposed))

        is_needed = None if self.transposed else vector != 0
        return near.over_columns(columns, self.callee, add, near.zeros((size,), vector), is_needed)

    def _from_saved(
        self, blocks: dict[Block, jax.Array], linear: Sequence[jax.Array], rank: int
    ) -> list[jax.Array]:
        def product(input_: int, output: int) -> Values:
            at, of = (output, input_) if self.transposed else (input_, output)
            own, index = self.stepped[at], self.live[of]
            slopes = blocks[own.position, index]
            vector = flat.flatten([self._conjugated(linear[input_])], rank, slopes.dtype)
            if own.patterns is None:
                return {output: dense_product(slopes, vector, transposed=self.transposed)}
            zero = jnp.zeros((1,) * rank + (flat.width(self.results[output]),), slopes.dtype)
            factors = flat.placed(zero, [slopes, vector], rank), slopes, own.patterns[index], vector
            return {output: add_sparse_product(*factors, transposed=self.transposed)}

        pairs = itertools.product(range(len(linear)), range(len(self.results)))
        total = add_up(itertools.starmap(product, pairs))
        return [self._flat_conjugated(total[i], port) for i, port in enumerate(self.results)]

    def _conjugated(self, value: jax.Array) -> jax.Array:
        """JAX's cotangent of a + ib is d/da - i d/db."""
        return jnp.conj(value) if self.transposed else value

    def _flat_conjugated(self, vector: jax.Array, port: Port) -> jax.Array:
        if not (self.transposed and dtypes.is_complex(port.dtype)):
            return vector
        return jnp.where(jnp.arange(vector.shape[-1]) % 2 == 1, -vector, vector)
