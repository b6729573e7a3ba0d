"""One run of a driver of differences: from its operands to a function of vectors, and back."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np

from jaxcb._autodiff import flat
from jaxcb._differences import vectors
from jaxcb._differences.groups import Group
from jaxcb._differences.numerics.findings import Findings
from jaxcb._differences.numerics.lines import BATCH_BYTES, Neighbourhood
from jaxcb._differences.numerics.steps import Array, reach_of
from jaxcb._differences.options import SteppedOperand
from jaxcb._differences.report import report
from jaxcb._model.operation import DriverRequest, Evaluate, Operation

if TYPE_CHECKING:
    from jaxcb._differences.operations import OfDifferences


class Sampling:
    """Evaluates the function around each element of a batch.

    It leaves out the elements whose record shows that the program never called the function there.
    """

    def __init__(
        self,
        operation: OfDifferences,
        point: Sequence[Array],
        batch: vectors.Batch,
        request: DriverRequest,
        evaluate: Evaluate,
    ) -> None:
        self._operation, self._batch, self._request = operation, batch, request
        self._evaluate, self._errstate = evaluate, dict[str, Any](np.geterr())
        *self._operands, words = point
        layout = operation.layout
        self._record = record = layout.read(words)
        # The points of an outer difference are no longer those of the record.
        self._is_nested = request.members is not None
        is_own = is_genuine = (record["tag"] == layout.tag) | self._is_nested
        if not self._is_nested:
            is_genuine = is_own & layout.is_for_primals(record, self._operands)
        self.elements = np.flatnonzero(np.broadcast_to(is_genuine, batch.shape))
        #: Those with the call's record and other primals.
        self.foreign = np.flatnonzero(np.broadcast_to(is_own & ~is_genuine, batch.shape))

    @contextlib.contextmanager
    def around(self, group: Group) -> Iterator[tuple[Neighbourhood, Findings]]:
        """Reports the findings when the block ends."""
        operation, findings, failures = self._operation, Findings(), dict[int, Array]()
        scheme = operation.scheme_for(group.stepped[0])
        is_searching = scheme.step is None or not all(own.scale for own in group.stepped)
        is_tolerant = is_searching or self._request.is_tolerant

        def function(elements: Array, points: Array) -> Array:
            distinct, copies = self._distinct(elements, points)
            values = self._values(elements[distinct], group, points[distinct], is_tolerant)[copies]
            for at in np.flatnonzero(np.isnan(values[:, 0])):
                failures[elements[at]] = points[at].copy()
            return values

        with np.errstate(all="ignore"):
            fields = zip(*map(self._limits, group.stepped), strict=True)
            x, resolution, *rest = (np.hstack(own) if len(own) > 1 else own[0] for own in fields)
            options = dict(zip(("modulus", "scale", "lower", "upper"), rest, strict=True))
            reach = reach_of(x, scheme, resolution=resolution, **options)
            inputs = np.arange(group.width)[None]
            yield (
                Neighbourhood(
                    function, scheme, self.elements, x, self._value(), reach, resolution, inputs
                ),
                findings,
            )
        if self._request.is_tolerant:
            return
        # If the function raises at every step, that is the call's error.
        for element in sorted(findings.failed & failures.keys()) if is_tolerant else ():
            self._values(np.array([element]), group, failures[element][None], is_tolerant=False)
        results = [*operation.live_ports.values()]
        report(str(operation.call), findings, scheme.method, group.ports, results, operation.once)

    def _distinct(self, elements: Array, points: Array) -> tuple[Array | slice, Array | slice]:
        """An outer difference brings the same point once for each (co)tangent."""
        if not self._is_nested or self._batch.size == 1:
            return slice(None), slice(None)
        varying = [x for x in self._operands if len(x) > 1]
        parts = (self._members[0][elements], points, *(x[elements] for x in varying))
        keys = np.hstack(
            [np.ascontiguousarray(x).reshape(len(points), -1).view("u1") for x in parts if x.size]
        )
        _, distinct, copies = np.unique(keys.view(f"V{keys.shape[1]}")[:, 0], True, True)
        return distinct, copies

    def _limits(self, own: SteppedOperand) -> list[Array]:
        """An operand's vectors, and its epsilon, modulus, scale and bounds in the same shape."""
        dtype, count = self._operation.precise(own.port).dtype, len(self.elements)
        given = self._batch.rows(self._operands[own.position], self.elements).astype(dtype)
        x = np.broadcast_to(vectors.flatten([given], 1), (count, flat.width(own.port)))

        def spread(values: Array | float) -> Array:
            whole = np.broadcast_to(values, (count, *own.port.shape)).reshape(count, -1)
            return np.asarray(np.repeat(whole, 2, 1) if flat.parts(own.port) == 2 else whole, float)

        def option(values: Array) -> Array:
            if (depth := values.ndim - len(own.port.shape)) > 0:
                places = self._batch.rows(self._record["place"], self.elements)[:, -depth:]
                values = values[tuple((places % values.shape[:depth]).T)]
            return spread(values)

        bounds = own.bounds.rounded_inwards(dtype) if own.bounds else np.array([-np.inf, np.inf])
        scale = own.scale.size if own.scale else np.array(np.nan)
        epsilon = np.full((1, x.shape[1]), float(jnp.finfo(dtype).eps))
        return [x, epsilon, spread(abs(given)), *map(option, (scale, *bounds))]

    def _value(self) -> Array:
        operation, values = self._operation, dict(self._operation.layout.values)
        if self._is_nested or operation.is_of_a_derivative or not values:
            found = self._values(self.elements, Group((), None), None, self._request.is_tolerant)
        else:
            saved = self._batch.rows(self._record["values"], self.elements)
            spans = dict(zip(values, flat.spans(map(flat.width, values.values())), strict=True))
            found = vectors.flatten(
                [saved[:, spans[i].start : spans[i].stop] for i in operation.live], 1
            )
        return np.broadcast_to(found, (len(self.elements), found.shape[1]))

    @functools.cached_property
    def _members(self) -> tuple[Array, tuple[int, ...]]:
        """Each element's index in the forward pass, which lacked the axes of any directions."""
        request, shape, size = self._request, self._record.shape, self._batch.size
        if request.members is not None:
            return request.members[:size], request.member_shape
        rank = int(self._batch.rows(self._record["batch_rank"], self.elements[:1])[0])
        axes = sorted(sorted(range(len(shape)), key=lambda a: (shape[a] == 1, -a))[:rank])
        index = np.indices(self._batch.shape).reshape(len(shape), size).T % np.array(shape, int)
        return index[:, axes], tuple(shape[axis] for axis in axes)

    def _values(
        self, elements: Array, group: Group, points: Array | None, is_tolerant: bool
    ) -> Array:
        """The function with a group's operands at `points`, in batches of bounded size."""
        operation, batch = self._operation, self._batch
        is_complex = points is not None and points.dtype.kind == "c"
        function = operation.on_complex if is_complex else operation.precise_function
        moved = [] if points is None else vectors.unflatten(points, group.ports)
        by_position = {own.position: x for own, x in zip(group.stepped, moved, strict=True)}
        # Operands that differ between elements are copied for each point.
        others = [x for at, x in enumerate(self._operands) if at not in by_position]
        copied = sum(x.nbytes for x in others if x.shape[: batch.rank] != (1,) * batch.rank)
        size = max(BATCH_BYTES * batch.size // max(copied, 1), 1) if operation.is_batched else 1

        def part(places: slice) -> Array:
            operands = [
                by_position[at][places] if at in by_position else batch.rows(x, elements[places])
                for at, x in enumerate(self._operands)
            ]
            members, shape = self._members
            request = DriverRequest(
                operation.rank_for(batch.rank), members[elements[places]], shape, is_tolerant
            )
            return self._results(function, operands, request, len(elements[places]), is_complex)

        parts = [part(slice(start, start + size)) for start in range(0, len(elements), size)]
        return np.concatenate(parts) if len(parts) > 1 else parts[0]

    def _results(
        self,
        function: Operation,
        operands: Sequence[Array],
        request: DriverRequest,
        count: int,
        is_complex: bool,
    ) -> Array:
        operation, rank = self._operation, request.batch_rank
        leading = [(len(x), *(1,) * (rank - 1)) if rank else () for x in operands]
        operands = [x.reshape(own + x.shape[1:]) for x, own in zip(operands, leading, strict=True)]
        if not is_complex:
            types = operation.function_types([x.dtype for x in self._operands])
            operands = [np.asarray(x, dtype) for x, dtype in zip(operands, types, strict=True)]
        # What NumPy would say of a point that the user never chose is of no use to them.
        quiet: dict[str, Any] = {
            kind: "ignore" for kind, how in self._errstate.items() if how == "warn"
        }
        with np.errstate(**self._errstate | (quiet if request.is_tolerant else {})):
            results = self._evaluate(function, operands, request)
        rows = [
            results[index].reshape(-1, *port.shape) if flat.width(port) else np.zeros((1, 0))
            for index, port in operation.live_ports.items()
        ]
        values = vectors.flatten([x if len(x) == count else x.repeat(count, 0) for x in rows], 1)
        values = np.require(values, requirements=["C", "W"])
        return values.view(complex) if is_complex else values
