"""What the forward pass leaves for differences that are taken later.

JAX can hand a pullback zeros, or another branch's values, in place of the primals: under `vmap` of
a `cond`, or in an optimiser's first state. The function must not run around those. So the primals
are saved with a *record*, which has a tag for the call and a rough summary of each primal.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import types
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxcb._autodiff import flat
from jaxcb._autodiff.rule import Derivative, ForwardPass
from jaxcb._autodiff.values import inexact
from jaxcb._base import dtypes
from jaxcb._differences import vectors
from jaxcb._differences.numerics.steps import Array
from jaxcb._model.functions import PythonFunction, name_of
from jaxcb._model.operation import Callee, Driver, DriverRequest, Evaluate, Port
from jaxcb._primitive import primitive
from jaxcb._tracing.origin import TracedCall

#: A primal is summed up by the mean of so many values.
_SAMPLE = 64


@dataclass(frozen=True)
class Layout:
    """The fields of a record.

    It travels as 32-bit words, since the program may have no type as wide as `compute_dtype`.
    """

    tag: int
    operands: int
    #: How many of the last batch axes the arrays of `scale` and `bounds` reach over.
    depth: int
    #: The call's floating results at its own precision, by index, if the record has them.
    values: tuple[tuple[int, Port], ...] = ()

    @property
    def fields(self) -> np.dtype[Any]:
        ports = [port for _, port in self.values]
        return np.dtype(
            [
                ("tag", "u4"),
                ("batch_rank", "u4"),
                ("place", "u4", (self.depth,)),
                ("summaries", "f4", (self.operands,)),
                ("values", flat.dtype_for(ports), (sum(map(flat.width, ports)),)),
            ]
        )

    @property
    def port(self) -> Port:
        return Port("the record", (self.fields.itemsize // 4,), np.dtype(np.uint32))

    def read(self, words: Array) -> Array:
        return np.ascontiguousarray(words).view(self.fields)[..., 0]

    @np.errstate(invalid="ignore")
    def is_for_primals(self, record: Array, operands: Sequence[Array]) -> Array:
        """For each element, whether the record was made for these primals.

        Where two branches call one function, the record may be one's and the primals the other's.
        """
        found, slack = _summaries(operands[: self.operands], record.ndim)
        is_like: Array = ~(np.abs(found - record["summaries"]) > slack).any(-1)
        return is_like


@dataclass(frozen=True)
class Record(Derivative):
    """The operation that makes a record, as its last result."""

    call: TracedCall
    layout: Layout

    @classmethod
    def of(cls, call: TracedCall, depth: int) -> Self:
        """The record for a call.

        Its tag depends on no object's identity, since Optimistix gives one trace another's saved
        values.
        """
        function = call.callee.function
        source = _source(function.get(), 2) if isinstance(function, PythonFunction) else None
        ports = [(port.name, port.shape) for port in (*call.operands, *call.results)]
        tag = zlib.crc32(repr((str(call), source, ports)).encode()) | 1
        precise = call.at_compute_precision().results
        values = tuple((i, precise[i]) for i in inexact(precise) if issubclass(cls, ValueRecord))
        return cls(call, Layout(tag, len(call.operands), depth, values))

    def __str__(self) -> str:
        return f"record({self.call})"

    @property
    def results(self) -> tuple[Port, ...]:
        return (self.layout.port,)

    def for_eager_program(self) -> Record:
        return dataclasses.replace(self, call=self.call.for_eager_program())  # type: ignore[arg-type]

    def expand(self, operands: Sequence[jax.Array], batch_rank: int) -> Sequence[jax.Array]:
        # As an operand, an element's place is still known after the batch has been sharded.
        depth, batch = self.layout.depth, primitive.batch_shape(operands, batch_rank)
        shape = ((1,) * depth + batch)[batch_rank:]
        places = np.moveaxis(np.indices(shape, np.uint32), 0, -1)
        places = places.reshape(*((1,) * batch_rank + shape)[depth:], depth)
        recording = _Recording(self.callee, self.layout)
        return primitive.bind(
            recording, [*operands, *[jnp.asarray(places)] * bool(depth)], batch_rank
        )


@dataclass(frozen=True)
class ValueRecord(Record, ForwardPass):
    """Runs in the call's place, so that the differences share its value."""

    #: It belongs to none, since every rule of differences can share it.
    rule: ClassVar[Any] = None

    @property
    def results(self) -> tuple[Port, ...]:
        return (*self.call.results, self.layout.port)

    def needs_x64(self) -> bool:
        return self.callee.compute_dtype == "float64"

    def expand(self, operands: Sequence[jax.Array], batch_rank: int) -> Sequence[jax.Array]:
        precision = self.callee.compute_dtype
        precise = [x.astype(dtypes.at_precision(x.dtype, precision)) for x in operands]
        results = primitive.bind(self.call.at_compute_precision(), precise, batch_rank)
        values = [results[index] for index, _ in self.layout.values]
        declared = (x.astype(port.dtype) for x, port in zip(results, self.results, strict=False))
        return [*declared, *super().expand([*operands, *values], batch_rank)]


@dataclass(frozen=True)
class _Recording(Driver):
    """Its operands are the call's, then any values, and then any places."""

    callee: Callee = field()
    layout: Layout

    @property
    def results(self) -> tuple[Port, ...]:
        return (self.layout.port,)

    def drive(
        self, operands: Sequence[Array], request: DriverRequest, evaluate: Evaluate
    ) -> list[Array]:
        layout, rank = self.layout, request.batch_rank
        record = np.empty((*primitive.batch_shape(operands, rank), 1), layout.fields)
        fields = record[..., 0]
        fields["tag"], fields["batch_rank"] = layout.tag, rank
        fields["summaries"] = _summaries(operands[: layout.operands], rank)[0]
        if layout.values:
            fields["values"] = vectors.flatten(
                operands[layout.operands :][: len(layout.values)], rank
            )
        if layout.depth:
            fields["place"] = operands[-1]
        return [record.view(np.uint32)]


def _source(function: Any, depth: int) -> object:
    """Something of a function's code that tells it from most others, also among wrappers."""
    if not isinstance(function, types.FunctionType):
        return name_of(function)
    code, wrapped = function.__code__, []
    for cell in function.__closure__ or () if depth else ():
        with contextlib.suppress(ValueError):  # The cell is empty.
            if callable(cell.cell_contents):
                wrapped.append(_source(cell.cell_contents, depth - 1))
    return code.co_firstlineno, code.co_code, code.co_names, wrapped


def _summaries(operands: Sequence[Array], rank: int) -> tuple[Array, Array]:
    """The summary of each operand, and how far it may be off.

    XLA may compute a primal twice, and round it differently each time.
    """
    means, slacks = np.empty((2, *primitive.batch_shape(operands, rank), len(operands)), "f4")
    with np.errstate(all="ignore"):
        for index, x in enumerate(operands):
            sample = x.reshape(*x.shape[:rank], math.prod(x.shape[rank:]))[..., :_SAMPLE]
            sample = vectors.flatten([sample], rank)
            epsilon = float(jnp.finfo(x.dtype).eps) if dtypes.is_inexact(x.dtype) else 0
            count = max(sample.shape[-1], 1)
            means[..., index] = sample.sum(-1) / count
            slacks[..., index] = max(epsilon ** (1 / 3), 1e-4) * (1 + abs(sample).sum(-1) / count)
    return means, slacks
