"""Calls the function from Python, for the calls that need more than the handler does by itself."""

from __future__ import annotations

import math
import traceback
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jaxcb._base import dtypes, errors
from jaxcb._base.errors import CallbackError
from jaxcb._model import nodes
from jaxcb._model.functions import PythonFunction
from jaxcb._model.nodes import Node, Operand, Output
from jaxcb._model.operation import Call, MakesResidual, Residual, TakesResidual
from jaxcb._runtime import lifetime
from jaxcb._runtime.residuals import Absent
from jaxcb._runtime.returned_values import ResultArrays, ReturnedValues
from jaxcb._runtime.ticketing import Exchange
from jaxcb.host.library import Library


class Tolerated(Exception):
    """The function has raised an exception of `nan_on`. This holds only its traceback's text."""


class Invocation:
    """How a Python function's arguments are made from the arrays of a call's ports."""

    def __init__(
        self, call: Call, library: Library, batches: Sequence[tuple[int, ...]], *, on_device: bool
    ) -> None:
        """`batches` are the batch axes that the function sees of each operand."""
        function = call.callee.function
        assert isinstance(function, PythonFunction)
        self.returns = ReturnedValues(call, function, library, on_device=on_device)
        positional, keywords = call.arrange(function.parameters)
        if function.spreads_out and "out" in keywords:
            positional += nodes.leaves(keywords.pop("out"))
            function = PythonFunction(library.own_version(function.get()))
        if function.is_plain:
            # Python matches keywords to parameters anew on each call.
            bound = function.parameters.signature.bind(*positional, **keywords)
            positional, keywords = list(bound.args), bound.kwargs
        self.returns.watch([*positional, *keywords.values()])

        self.function, self.positional, self.keywords = function, positional, keywords
        self._call, self._library, self._count = call, library, len(call.operands)
        #: The ports whose arrays are private and writable.
        self.copied = self._copied_ports(batches)
        #: Copied for jaxcb's own sake, so that an input among them stays read-only.
        self._detached: frozenset[int] = frozenset()
        if isinstance(role := call.residual, TakesResidual):
            own = [batches[index] for index in role.primals]
            self._forward = Invocation(role.forward, library, own, on_device=on_device)

    def detach(self, ports: Iterable[int]) -> None:
        self._detached |= frozenset(ports) - self.copied

    def __call__(
        self, operands: Sequence[Any], results: ResultArrays, residual: Any = Absent.MISSING
    ) -> Any:
        """Returns the residual, if it has computed one."""
        role, computed = self._call.residual, Absent.MISSING
        if isinstance(role, TakesResidual) and residual is Absent.MISSING:
            residual = computed = self._residual_for(operands)

        library, count = self._library, self._count
        arrays, addresses = [*operands, *results.arrays], list(results.addresses)
        private = self.copied | self._detached
        for port in private:
            arrays[port] = library.copy(arrays[port])
            if port >= count:
                addresses[port - count] = library.address_of(arrays[port]) or 0
            elif port not in self.copied:
                library.protect(arrays[port])

        containers: list[Any] = []
        value = self._run(arrays, residual, containers)
        if isinstance(role, MakesResidual):
            value, computed = self._split(value)
        self.returns.accept(
            value, ResultArrays(arrays[count:], addresses, results.marks), containers
        )
        for port in private:
            if port >= count:
                if arrays[port].shape != results.arrays[port - count].shape:
                    raise self.returns.moved(port - count, arrays[port])
                library.assign(results.arrays[port - count], arrays[port])
        return computed

    def as_forward(self, exchange: Exchange, ticket: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Stands for `def_fwd` where the handler builds the arguments and stores the result."""
        exchange.before(())
        value, residual = self._split(self._live_function()(*args, **kwargs))
        exchange.after((), [ticket], residual)
        return value

    def as_rule(self, exchange: Exchange, operands: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The same for a rule that takes a residual."""
        residual = exchange.before(operands)
        if residual is Absent.MISSING:
            residual = self._residual_for(operands)
            exchange.after(operands, (), residual)
        if kwargs.get("residual") is Residual:
            kwargs["residual"] = residual
        return self._live_function()(*[residual if a is Residual else a for a in args], **kwargs)

    def _residual_for(self, operands: Sequence[Any]) -> Any:
        assert isinstance(self._call.residual, TakesResidual)
        return self._forward.recompute([operands[i] for i in self._call.residual.primals])

    def _live_function(self) -> Any:
        function = self.function.get()
        if function is None:
            raise errors.misuse("collected", str(self._call))
        return function

    def recompute(self, primals: Sequence[Any]) -> Any:
        """The residual of a call of `def_fwd`, whose results go nowhere."""
        call, library = self._call.at_compute_precision(), self._library
        batch = np.broadcast_shapes(
            *(
                x.shape[: len(x.shape) - len(p.shape)]
                for x, p in zip(primals, call.operands, strict=True)
            )
        )
        arrays = [
            library.zeros(batch, port.shape, port.dtype, port.fortran) for port in call.results
        ]
        for port, array in zip(call.results, arrays, strict=True):
            if port.donor is not None:
                library.assign(array, primals[port.donor])
        addresses = [library.address_of(array) or 0 for array in arrays]
        return self(primals, ResultArrays(arrays, addresses, [b""] * len(arrays)))

    def fill_with_nan(self, results: Sequence[Any]) -> None:
        for port, array in zip(self._call.results, results, strict=True):
            value: Any = complex(np.nan, np.nan) if dtypes.is_complex(port.dtype) else np.nan
            self._library.assign(array, self._library.as_array(value if port.is_inexact else 0))

    def _copied_ports(self, batches: Sequence[tuple[int, ...]]) -> frozenset[int]:
        call, callee = self._call, self._call.callee

        def is_copied(slot: nodes.Slot) -> bool:
            index = call.results[slot.index].donor if isinstance(slot, Output) else slot.index
            assert index is not None
            port = call.operands[index]
            size = math.prod(batches[index] + port.shape) * port.dtype.itemsize
            return port.copied or callee.copies_inputs or size < callee.copies_inputs_below

        return frozenset(map(call.port_of, filter(is_copied, nodes.leaves(call.argument_nodes))))

    def _split(self, value: Any) -> tuple[Any, Any]:
        """Divides what `def_fwd` returned into a result and a residual."""
        if not self.returns.expected:
            return None, value
        if not isinstance(value, tuple | list) or len(value) != 2:
            raise CallbackError(
                f"{self._call} returned a {type(value).__name__} that is no pair. Return "
                "(result, residual); or take `out`, write into it, and return only the residual."
            )
        return value[0], value[1]

    def _run(self, arrays: list[Any], residual: Any, containers: list[Any]) -> Any:
        function = self._live_function()
        args = [self._build(node, arrays, residual, containers) for node in self.positional]
        kwargs = {k: self._build(n, arrays, residual, containers) for k, n in self.keywords.items()}
        nan_on = self._call.callee.nan_on
        tolerated = nan_on.exceptions if nan_on else ()
        try:
            return function(*args, **kwargs)
        except (CallbackError, KeyboardInterrupt):
            raise
        except tolerated as error:
            details = "".join(traceback.format_exception(error))
            lifetime.clear_traceback(error)
        raise Tolerated(details)

    def _build(self, node: Node, arrays: list[Any], residual: Any, containers: list[Any]) -> Any:
        if isinstance(node, Operand | Output):
            return arrays[self._call.port_of(node)]
        if isinstance(node, nodes.Static):
            value = node.value
            if value is None and isinstance(node, nodes.WeakStatic):
                raise errors.misuse("collected", str(self._call))
            return residual if value is Residual else value
        children = [self._build(child, arrays, residual, containers) for child in node.children]
        if isinstance(node, nodes.Group):
            return tuple.__new__(node.tuple_type, children)
        tree = node.treedef.unflatten(children)
        if self.returns.is_watched(node):
            containers.append(tree)
        return tree
