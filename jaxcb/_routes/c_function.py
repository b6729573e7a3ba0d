"""The route to a C function, which the handler calls with no Python and no GIL."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxcb import _core
from jaxcb._base import errors
from jaxcb._base.dtypes import DType
from jaxcb._core import ArgumentKind, NativeArgument, Status
from jaxcb._model import nodes, pointers
from jaxcb._model.native_function import NativeFunction, wrong_dtype
from jaxcb._model.operation import Call
from jaxcb._model.parameters import arrange
from jaxcb._routes import convention
from jaxcb._routes.route import Route, Setting

_MOST_ARGUMENTS = 32


def c_route(setting: Setting, function: NativeFunction, lowered_for: str) -> Route:
    call = setting.seen
    _check_call(function, call, lowered_for)
    arguments = _Arguments(function, call, setting.batches)
    follows_batch = setting.is_partitioned and function.arguments is not None
    return Route(
        _core.NativeRoute(
            address=function.prototype.address,
            arguments=arguments.for_batch(np.broadcast_shapes(*setting.batches)),
            for_batch=arguments.for_batch if follows_batch else None,
            status=Status.ZERO_IS_SUCCESS if function.returns_status else Status.NOTHING,
            failure=arguments.failure,
            fallback=None,
        )
    )


def _check_call(function: NativeFunction, call: Call, lowered_for: str) -> None:
    """The checks that also apply where it serves as a rule, or as one platform's function."""
    if lowered_for != function.platform:
        raise ValueError(
            f"{call}: the C function is for platform={function.platform!r}, but the program is "
            f"compiled for {lowered_for}. Run it on that platform, or add a function with "
            f"def_platform({lowered_for!r})."
        )
    if isinstance(function.dtypes, Mapping):
        allowed = list(function.dtypes.values())
    else:
        allowed = list(function.dtypes) if isinstance(function.dtypes, tuple) else [function.dtypes]
    for slot in nodes.leaves(call.argument_nodes):
        port = call.operands[call.operand_of(slot)]
        if port.dtype not in allowed:
            raise wrong_dtype(str(call), port.name, port.dtype, " or ".join(map(str, allowed)))


class Placeholder:
    """Stands for a buffer in `arguments`. It is passed as the pointer to its data."""

    def __init__(self, port: int, shape: tuple[int, ...], dtype: DType) -> None:
        self._port = port
        self.shape, self.dtype = shape, dtype
        self.ndim, self.size = len(shape), math.prod(shape)
        self.itemsize, self.nbytes = dtype.itemsize, self.size * dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"<buffer {self.dtype}{list(self.shape)}>"


class _Stream:
    """Stands for XLA's stream in `arguments`."""


class _Arguments:
    """Works out a C function's arguments, and keeps alive the objects that they point to."""

    def __init__(
        self, function: NativeFunction, call: Call, operand_batches: Sequence[tuple[int, ...]]
    ) -> None:
        """`operand_batches` are the batch axes that the function sees."""
        self._function, self._call = function, call
        self._operand_batches = operand_batches
        self._pointees: list[object] = []

    def failure(self, status: int, details: int) -> BaseException:
        """The route holds this method, and through it the objects that the arguments point to."""
        return errors.misuse("status", str(self._call), detail=status)

    def for_batch(self, batch_shape: Sequence[int]) -> list[NativeArgument]:
        call, function = self._call, self._function
        if function.arguments is None:
            out_kind = ArgumentKind.PORT if len(call.results) == 1 else ArgumentKind.PORT_LIST
            passed = [
                NativeArgument(out_kind, len(call.operands)),
                NativeArgument(ArgumentKind.PORT_LIST, 0),
            ]
            wants_stream = function.platform == "cuda" and function.prototype.arity != 2
            passed += [NativeArgument(ArgumentKind.STREAM)] * wants_stream
        else:
            values = self._evaluate(function.arguments, tuple(batch_shape))
            self._pointees.append(values)
            passed = [self._passed(position, value) for position, value in enumerate(values)]

        arity = function.prototype.arity
        if len(passed) > _MOST_ARGUMENTS:
            raise TypeError(
                f"{call}: arguments gives {len(passed)} values, and at most "
                f"{_MOST_ARGUMENTS} can be passed. Gather some in a struct, or wrap "
                "the function in C."
            )
        if arity not in (None, len(passed)):
            raise TypeError(
                f"{call}: the C function takes {arity} arguments, but would get {len(passed)}. "
                "List exactly its parameters in arguments=."
            )
        return passed

    def _evaluate(
        self, arguments: Callable[..., Sequence[Any]], batch: tuple[int, ...]
    ) -> tuple[Any, ...]:
        call = self._call
        operands = []
        for index, (port, own) in enumerate(zip(call.operands, self._operand_batches, strict=True)):
            leading = tuple(1 if size == 1 else n for size, n in zip(own, batch, strict=True))
            operands.append(Placeholder(index, leading + port.shape, port.dtype))
        outputs = [
            Placeholder(len(operands) + index, batch + port.shape, port.dtype)
            for index, port in enumerate(call.results)
        ]
        positional, keywords = call.arrange(self._function.parameters)
        signature = inspect.signature(arguments)
        if "stream" in signature.parameters:
            keywords["stream"] = nodes.Static(_Stream())
        positional, keywords = arrange(signature, positional, keywords)
        values = arguments(
            *(nodes.realize(node, operands, outputs) for node in positional),
            **{name: nodes.realize(node, operands, outputs) for name, node in keywords.items()},
        )
        if not isinstance(values, tuple | list):
            raise TypeError(
                f"{call}: arguments returned {values!r}. Return a tuple of the C function's "
                "arguments."
            )
        return tuple(values)

    def _passed(self, position: int, value: Any) -> NativeArgument:
        if isinstance(value, Placeholder):
            return NativeArgument(ArgumentKind.PORT, value._port)
        if isinstance(value, _Stream):
            return NativeArgument(ArgumentKind.STREAM)
        found = f"{self._call}: value {position} of arguments is {value!r:.60}"
        number = pointers.as_integer(value)
        # The widths of a C function's integers are not known.
        is_packed = convention.IS_APPLE_ARM and position >= convention.ARM_INTEGER_REGISTERS
        if number is not None and is_packed:
            raise TypeError(
                f"{found}, but on Apple's Arm only the first 8 can be integers. Pass it by "
                "pointer, or wrap the function in C."
            )
        number = pointers.as_pointer(value) if number is None else number
        if number is None or not -(2**63) <= number < 2**64:
            raise TypeError(
                f"{found}, which is neither a pointer nor a 64-bit integer. A float or a struct "
                "cannot go by value: pass a pointer, with ctypes.byref, or wrap the function in C. "
                "A NumPy array must be contiguous."
            )
        return NativeArgument(ArgumentKind.CONSTANT, number - 2**64 if number >= 2**63 else number)
