"""The route to a C function, which the handler calls with no Python and no GIL."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxcb import _core
from jaxcb._base import errors
from jaxcb._core import ArgumentKind, NativeArgument, Status
from jaxcb._model import nodes, pointers
from jaxcb._model.native_function import NativeFunction, wrong_dtype
from jaxcb._model.operation import Call
from jaxcb._model.parameters import arrange
from jaxcb._routes import c_arguments
from jaxcb._routes.c_arguments import Placeholder, Stream, Word
from jaxcb._routes.route import CallSite, Route


def c_route(site: CallSite, function: NativeFunction, lowered_for: str) -> Route:
    call = site.as_seen
    _check_call(function, call, lowered_for)
    arguments = _Arguments(function, call, site.batches)
    follows_batch = site.is_partitioned and function.arguments is not None
    for_handler = _core.NativeRoute(
        address=function.prototype.address,
        arguments=arguments.for_batch(np.broadcast_shapes(*site.batches)),
        for_batch=arguments.for_batch if follows_batch else None,
        status=Status.ZERO_IS_SUCCESS if function.returns_status else Status.NOTHING,
        failure=arguments.failure,
        fallback=None,
    )
    return Route(
        for_handler,
        safe=frozenset(range(len(call.operands))) - arguments.exposed,
        writes_results=function.returns_result,
        is_serial=arguments.shares_work,
    )


def _check_call(function: NativeFunction, call: Call, lowered_for: str) -> None:
    """The checks that also apply where it serves as a rule, or as one platform's function."""
    if lowered_for != function.platform:
        raise ValueError(
            f"{call}: the C function is for platform={function.platform!r}, but the program is "
            f"compiled for {lowered_for}. Run it on that platform, or add a function with "
            f"def_platform({lowered_for!r})."
        )
    if function.dtypes is None:
        return
    if isinstance(function.dtypes, Mapping):
        allowed = list(function.dtypes.values())
    else:
        allowed = list(function.dtypes) if isinstance(function.dtypes, tuple) else [function.dtypes]
    for slot in nodes.leaves(call.argument_nodes):
        port = call.operands[call.operand_of(slot)]
        if port.dtype not in allowed:
            raise wrong_dtype(str(call), port.name, port.dtype, " or ".join(map(str, allowed)))


class _Arguments:
    """Works out a C function's arguments, and keeps alive the objects that they point to."""

    def __init__(
        self, function: NativeFunction, call: Call, operand_batches: Sequence[tuple[int, ...]]
    ) -> None:
        """`operand_batches` are the batch axes that the function sees."""
        self._function, self._call = function, call
        self._operand_batches = operand_batches
        self._pointees: list[object] = []
        #: The ports whose addresses C gets.
        self.exposed: set[int] = set()
        #: Whether `arguments` makes memory of which no copy can be made for each thread.
        self.shares_work = False

    def failure(self, status: int, details: int) -> BaseException:
        """The route holds this method, and through it the objects that the arguments point to."""
        return errors.misuse("status", str(self._call), detail=status)

    def for_batch(self, batch_shape: Sequence[int]) -> list[NativeArgument]:
        call, function, batch = self._call, self._function, tuple(batch_shape)
        if function.arguments is None:
            out_kind = ArgumentKind.PORT if len(call.results) == 1 else ArgumentKind.PORT_LIST
            passed = [
                NativeArgument(out_kind, len(call.operands)),
                NativeArgument(ArgumentKind.PORT_LIST, 0),
            ]
            is_pair = len(function.prototype.parameters or ()) == 2
            passed += [NativeArgument(ArgumentKind.STREAM)] * (
                function.platform == "cuda" and not is_pair
            )
            self._parameters(len(passed))
            self.exposed = set(range(len(call.operands)))
            return passed

        values = self._evaluate(function.arguments, batch)
        if len(values) + function.prototype.hidden == len(function.prototype.parameters or values):
            values += (0,) * function.prototype.hidden
        self._pointees.append(values)
        words = [
            c_arguments.word_for(f"{call}: value {position} of arguments", value, parameter)
            for position, (value, parameter) in enumerate(
                zip(values, self._parameters(len(values)), strict=True)
            )
        ]
        self._note_ports(words)
        if any(word.is_address for word in words):
            self._find_work(words, values, self._evaluate(function.arguments, batch))
        return c_arguments.laid_out(str(call), words) + self._result(batch)

    def _parameters(self, count: int) -> Sequence[pointers.CType | None]:
        prototype = self._function.prototype
        known, most = prototype.parameters, _core.MAX_C_ARGUMENTS
        if count > most:
            raise TypeError(
                f"{self._call}: arguments gives {count} values, and at most {most} can be passed. "
                "Gather some in a struct, or wrap the function in C."
            )
        if known is not None and len(known) != count:
            raise TypeError(
                f"{self._call}: the C function takes {len(known) - prototype.hidden} arguments, "
                f"but would get {count}. List exactly its parameters in arguments=."
            )
        return [None] * count if known is None else known

    def _note_ports(self, words: Sequence[Word]) -> None:
        call, function = self._call, self._function
        exposed = {word.value for word in words if word.kind is ArgumentKind.PORT}
        self.exposed |= exposed
        if function.dtypes is None and exposed:
            raise TypeError(
                f"{call}: {(*call.operands, *call.results)[min(exposed)].name} goes by pointer, so "
                "the dtype that the C code reads is unknown. Give it as dtypes=."
            )
        if function.platform == "cuda" and any(word.kind is ArgumentKind.VALUE for word in words):
            raise TypeError(
                f"{call}: a traced number is in the GPU's memory, and cannot go by value. Make it "
                "static, or have the C function take a pointer."
            )

    def _find_work(self, words: list[Word], values: Sequence[Any], again: Sequence[Any]) -> None:
        """What `arguments` makes, and does not merely name, has another address the second time."""
        for position, (word, value, other) in enumerate(zip(words, values, again, strict=False)):
            if word.is_address and pointers.as_pointer(other) != pointers.as_pointer(value):
                if block := pointers.memory_of(value):
                    words[position] = word._replace(kind=ArgumentKind.WORK, block=block)
                else:
                    self.shares_work = True

    def _result(self, batch: tuple[int, ...]) -> list[NativeArgument]:
        call, returns = self._call, self._function.prototype.returns
        if not self._function.returns_result:
            return []
        assert returns is not None
        assert returns.dtype is not None
        found = [(batch + port.shape, port.dtype) for port in call.results]
        if len(found) != 1 or found[0][0] or not c_arguments.converts(returns.dtype, found[0][1]):
            types = ", ".join(f"{dtype}{list(shape)}" for shape, dtype in found)
            raise TypeError(
                f"{call}: the C function returns one {returns.name}, but the result is {types}. "
                "Leave result_shape_dtypes out, and use vmap_method='sequential' or 'parallel'."
            )
        in_port, in_c = found[0][1].str[1:], returns.dtype.str[1:]
        return [NativeArgument(ArgumentKind.RESULT, len(call.operands), in_port, in_c)]

    def _evaluate(
        self, arguments: Callable[..., Sequence[Any]], batch: tuple[int, ...]
    ) -> tuple[Any, ...]:
        call = self._call
        operands = []
        for index, (port, own) in enumerate(zip(call.operands, self._operand_batches, strict=True)):
            leading = tuple(1 if size == 1 else n for size, n in zip(own, batch, strict=True))
            operands.append(Placeholder(index, port, leading))
        outputs = [
            Placeholder(len(operands) + index, port, batch, is_result=True)
            for index, port in enumerate(call.results)
        ]
        positional, keywords = call.arrange(self._function.parameters)
        signature = inspect.signature(arguments)
        if "stream" in signature.parameters:
            keywords["stream"] = nodes.Static(Stream())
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
