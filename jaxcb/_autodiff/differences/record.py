"""What the forward pass leaves for differences that are taken later.

JAX can hand a pullback zeros, or another branch's values, in place of the primals: under `vmap` of
a `cond`, or in an optimiser's first state. The function must not run around those. So the primals
are saved with a *record*, which has a tag for the call and a rough summary of each primal.
"""

from __future__ import annotations

import contextlib
import dataclasses
import types
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxcb._autodiff.differences import flat
from jaxcb._autodiff.rule import Derivative, ForwardPass, Point
from jaxcb._autodiff.values import inexact
from jaxcb._base import dtypes
from jaxcb._model.functions import PythonFunction, name_of
from jaxcb._model.operation import Call, Port
from jaxcb._primitive import primitive
from jaxcb._tracing.origin import TracedCall

#: A primal is summed up by the mean of so many values.
_SAMPLE = 64


@dataclass(frozen=True)
class Record(Derivative):
    """Its last result is the record."""

    call: TracedCall
    tag: int
    #: The number of its operands.
    size: int

    @classmethod
    def of(cls, call: TracedCall) -> Self:
        """The tag depends on no object, since Optimistix gives one trace another's saved values."""
        function = call.callee.function
        source = _source(function.get(), 2) if isinstance(function, PythonFunction) else None
        ports = [(port.name, port.shape) for port in (*call.operands, *call.results)]
        tag = zlib.crc32(repr((str(call), source, ports)).encode()) | 1
        return cls(call, tag, len(call.operands))

    def __str__(self) -> str:
        return f"record({self.call})"

    @property
    def results(self) -> tuple[Port, ...]:
        return (Port("the record", (1 + self.size,), np.dtype(np.uint32)),)

    def for_eager_program(self) -> Record:
        return dataclasses.replace(self, call=self.call.for_eager_program())  # type: ignore[arg-type]

    def expand(self, operands: Sequence[jax.Array], batch_rank: int) -> Sequence[jax.Array]:
        tag = jnp.full((1,) * (batch_rank + 1), self.tag, np.uint32)
        summaries = jax.lax.bitcast_convert_type(_summaries(operands, batch_rank)[0], np.uint32)
        return [flat.join([flat.placed(tag, operands, batch_rank), summaries])]

    def at(self, point: Point) -> jax.Array:
        return point.outputs(self)[-1]

    def is_for_call(self, record: jax.Array) -> jax.Array:
        """For each batch element."""
        return record[..., 0] == np.uint32(self.tag)

    def is_for_primals(self, record: jax.Array, operands: Sequence[jax.Array]) -> jax.Array:
        """Where two branches call one function, the record may be one's and the primals not."""
        saved = jax.lax.bitcast_convert_type(record[..., 1 : 1 + self.size], np.float32)
        found, slack = _summaries(operands[: self.size], record.ndim - 1)
        return ~(jnp.abs(found - saved) > slack).any(-1)

    def values(self, record: jax.Array) -> dict[int, jax.Array] | None:
        """The call's floating results at its own precision, if the record has them."""
        return None


@dataclass(frozen=True)
class ValueRecord(Record, ForwardPass):
    """Runs in the call's place, so that one-sided differences can share its call.

    The record has the results' bits, since the program may have no type as wide as `compute_dtype`.
    """

    #: It belongs to none, since every rule of differences can share it.
    rule: ClassVar[Any] = None

    def _precise(self) -> dict[int, Port]:
        ports = self.call.at_compute_precision().results
        return {index: ports[index] for index in inexact(ports)}

    @property
    def results(self) -> tuple[Port, ...]:
        ports = self._precise().values()
        words = sum(map(flat.width, ports)) * flat.dtype_for(ports).itemsize // 4
        return (
            *self.call.results,
            dataclasses.replace(super().results[0], shape=(1 + self.size + words,)),
        )

    def needs_x64(self) -> bool:
        return self.callee.compute_dtype == "float64"

    def expand(self, operands: Sequence[jax.Array], batch_rank: int) -> Sequence[jax.Array]:
        precise = self._precise()
        call = self.call.at_compute_precision()
        results = primitive.bind(call, at_compute_precision(self.call, operands), batch_rank)
        dtype = flat.dtype_for(precise.values())
        numbers = flat.flatten([results[index] for index in precise], batch_rank, dtype)
        words = jax.lax.bitcast_convert_type(numbers, np.uint32)
        words = words.reshape(*numbers.shape[:-1], numbers.shape[-1] * dtype.itemsize // 4)
        declared = (x.astype(port.dtype) for x, port in zip(results, self.results, strict=False))
        return [*declared, flat.join([*super().expand(operands, batch_rank), words])]

    def values(self, record: jax.Array) -> dict[int, jax.Array]:
        precise, words = self._precise(), record[..., 1 + self.size :]
        dtype = flat.dtype_for(precise.values())
        if dtype.itemsize == 8:
            words = words.reshape(*words.shape[:-1], words.shape[-1] // 2, 2)
        numbers = jax.lax.bitcast_convert_type(words, dtype)
        return dict(zip(precise, flat.unflatten(numbers, [*precise.values()]), strict=True))


def _source(function: Any, depth: int) -> object:
    """Tells apart most functions, also two wrappers of others."""
    if not isinstance(function, types.FunctionType):
        return name_of(function)
    code, wrapped = function.__code__, []
    for cell in function.__closure__ or () if depth else ():
        with contextlib.suppress(ValueError):  # The cell is empty.
            if callable(cell.cell_contents):
                wrapped.append(_source(cell.cell_contents, depth - 1))
    return code.co_firstlineno, code.co_code, code.co_names, wrapped


def _summaries(operands: Sequence[jax.Array], batch_rank: int) -> tuple[jax.Array, jax.Array]:
    """With how far each may be off, since XLA may compute a primal twice and round it otherwise."""
    means, slacks = [], []
    for x in operands:
        sample = flat.flatten([x], batch_rank, np.dtype("f4"))[..., :_SAMPLE]
        epsilon = float(jnp.finfo(x.dtype).eps) if dtypes.is_inexact(x.dtype) else 0
        count = max(sample.shape[-1], 1)
        means.append(sample.sum(-1, keepdims=True) / count)
        size = 1 + jnp.abs(sample).sum(-1, keepdims=True) / count
        slacks.append(max(epsilon ** (1 / 3), 1e-4) * size)
    return flat.join(means), flat.join(slacks)


def at_compute_precision(call: Call, values: Sequence[jax.Array]) -> list[jax.Array]:
    return [x.astype(dtypes.at_precision(x.dtype, call.callee.compute_dtype)) for x in values]
