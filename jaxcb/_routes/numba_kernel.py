"""The route to a Numba kernel's own compiled code, which the handler calls with no Python.

Numba's convention is `status = f(result*, exception**, arguments...)`, with each argument flattened
into its fields. Calling that code costs no compilation, and gives what a call from Python gives.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import inspect
import math
import re
import sys
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxcb import _core
from jaxcb._base import errors
from jaxcb._core import ArgumentKind, NativeArgument
from jaxcb._model import nodes
from jaxcb._routes import convention
from jaxcb._routes.arguments import Arguments
from jaxcb._routes.route import CallSite, Route
from jaxcb._safety.numba_stores import floating_store
from jaxcb.host.library import Library

_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


class _NeedsPython(Exception):
    """The call has to go through Python."""


def numba_route(site: CallSite, through_python: Route) -> Route | None:
    """None unless the function is a kernel that the handler can call by itself."""
    if (kernel := _kernel_of(site)) is None:
        return None
    try:
        overload = _Overload(site, kernel)
    except Exception:  # If the kernel is at fault, its call from Python will say so.
        return None
    route = _core.NativeRoute(
        address=overload.address,
        arguments=overload.whole_batch,
        for_batch=overload.for_batch if site.is_partitioned else None,
        status=_core.Status.NUMBA,
        failure=overload.failure,
        fallback=through_python.for_handler,
    )
    routes = _Routes.of(kernel)
    routes.add(route)
    return dataclasses.replace(
        through_python,
        for_handler=route,
        safe=frozenset(range(len(site.call.operands))),  # Numba's types keep them read-only.
        is_current=lambda: route in routes,
    )


def refuse_fractions(site: CallSite) -> None:
    """Raises if a kernel stores floats in a result that is an integer only by default."""
    call, kernel = site.as_seen, _kernel_of(site)
    port = next((port for port in call.results if port.refuses_fractions), None)
    if kernel is None or port is None or call.returns_result:
        return
    try:
        typed = _Typed(site, kernel)
    except Exception:  # If the kernel is at fault, its call will say so.
        return
    places = [place for place, node in enumerate(typed.nodes) if node is call.out]
    if stored := floating_store(kernel, typed.compiled.signature.args, places):
        raise TypeError(*errors.fraction(str(call), f"stores {stored}", "out", port.dtype).args)


def _kernel_of(site: CallSite) -> Any:
    registry = sys.modules.get("numba.core.registry")
    kernel = site.call.callee.function.get()
    return kernel if registry and type(kernel) is registry.CPUDispatcher else None


class _Routes(weakref.WeakSet[_core.NativeRoute]):
    """The routes to a kernel's present machine code, which must not outlive that code.

    `recompile` has no hook, but it calls `overloads.clear()`. So this object replaces that method.
    """

    @classmethod
    def of(cls, kernel: Any) -> _Routes:
        routes: _Routes = vars(kernel.overloads).setdefault("clear", cls(kernel.overloads))
        return routes

    def __init__(self, overloads: Any) -> None:
        super().__init__()
        self._overloads = weakref.ref(overloads)

    def __call__(self) -> None:
        collections.OrderedDict.clear(self._overloads())  # type: ignore[arg-type]
        while self:
            self.pop().outdate()


class _Typed:
    """A kernel's arguments for one call, and the code that Numba compiles for their types."""

    def __init__(self, site: CallSite, kernel: Any) -> None:
        from numba import typeof, types

        call, arguments = site.as_seen, Arguments(site.call, Library())
        self._call, self._operand_batches, self._copied = call, site.batches, arguments.copied
        self._ports = (*call.operands, *call.results)
        self._batch = np.broadcast_shapes(*site.batches)
        signature = arguments.function.parameters.signature
        if any(parameter.kind in _VARIADIC for parameter in signature.parameters.values()):
            raise _NeedsPython
        given = signature.bind(*arguments.positional, **arguments.keywords).arguments
        self.nodes = [given.get(name) for name in signature.parameters]

        samples = [self._sample(port) for port in range(len(self._ports))]
        operands, results = samples[: len(call.operands)], samples[len(call.operands) :]
        argument_types = tuple(
            types.Omitted(parameter.default)
            if node is None
            else typeof(nodes.realize(node, operands, results))
            for node, parameter in zip(self.nodes, signature.parameters.values(), strict=True)
        )
        #: Holds the machine code.
        self.compiled = _compiled(kernel, argument_types)

    def _shape(self, port: int, batch: tuple[int, ...]) -> tuple[int, ...]:
        if port < len(self._operand_batches):
            pairs = zip(self._operand_batches[port], batch, strict=True)
            batch = tuple(1 if own == 1 else size for own, size in pairs)
        return batch + self._ports[port].shape

    def _strides(self, port: int, shape: tuple[int, ...]) -> list[int]:
        described = self._ports[port]
        core = range(len(self._batch), len(shape))
        strides, stride = [0] * len(shape), described.dtype.itemsize
        for axis in (*(core if described.fortran else core[::-1]), *range(core.start)[::-1]):
            strides[axis], stride = stride, stride * max(shape[axis], 1)
        return strides

    def _sample(self, port: int) -> Any:
        """A small array of the Numba type that the function would get."""
        shape = tuple(min(size, 2) for size in self._shape(port, self._batch))
        dtype = self._ports[port].dtype
        memory = np.empty(math.prod(shape) + 1, dtype)
        sample = np.ndarray(shape, dtype, memory, strides=self._strides(port, shape))
        sample.flags.writeable = port >= len(self._call.operands) or port in self._copied
        return sample


class _Overload(_Typed):
    """The address of the compiled kernel, and its arguments as the handler passes them."""

    def __init__(self, site: CallSite, kernel: Any) -> None:
        super().__init__(site, kernel)
        call = self._call
        # The handler can copy an operand, but it cannot copy a result back.
        if max(self._copied, default=-1) >= len(call.operands):
            raise _NeedsPython
        self._result = self._result_place(call.returns_result)
        self.whole_batch = self.for_batch(self._batch)
        self._check_convention()
        library, name = self.compiled.library, self.compiled.fndesc.llvm_func_name
        if _lets_arrays_out(library, name):
            raise _NeedsPython
        self.address: int = library.get_pointer_to_function(name)

    def failure(self, status: int, details: int) -> BaseException:
        """What the kernel has raised. Only compiled code can read that, so some raises it again."""
        try:
            _raiser()(status, details)
        except BaseException as error:
            return error.with_traceback(None)
        return RuntimeError(f"The Numba kernel failed with status {status}.")

    def for_batch(self, batch_shape: Sequence[int]) -> list[NativeArgument]:
        passed = [self._result, NativeArgument(ArgumentKind.EXCEPTION)]
        batch = tuple(batch_shape[len(batch_shape) - len(self._batch) :])
        for node, kind in zip(self.nodes, self.compiled.signature.args, strict=True):
            passed += () if node is None else self._flattened(node, kind, batch)
        return passed

    def _result_place(self, is_expected: bool) -> NativeArgument:
        from numba import from_dtype, types

        call, returned = self._call, self.compiled.signature.return_type
        if not is_expected and returned == types.none:
            return NativeArgument(ArgumentKind.SCRATCH)
        if is_expected and isinstance(call.out, nodes.Output):
            port = call.results[call.out.index]
            is_number = port.dtype.kind in "iufc" and not (port.shape or self._batch)
            # The result is written after the kernel's last read, so it may take an operand's place.
            if is_number and returned == from_dtype(port.dtype):
                return NativeArgument(ArgumentKind.PORT, call.port_of(call.out))
        raise _NeedsPython

    def _flattened(
        self, node: nodes.Node, kind: Any, batch: tuple[int, ...]
    ) -> Iterator[NativeArgument]:
        from numba import types

        if isinstance(node, nodes.Static):
            yield from _constants(node.value, kind)
        elif isinstance(node, nodes.Operand | nodes.Output) and type(kind) is types.Array:
            port = self._call.port_of(node)
            shape, itemsize = self._shape(port, batch), self._ports[port].dtype.itemsize
            # No owner and no Python object, so Numba counts no references.
            yield from (
                NativeArgument(ArgumentKind.CONSTANT, n) for n in (0, 0, math.prod(shape), itemsize)
            )
            yield NativeArgument(
                ArgumentKind.COPY if port in self._copied else ArgumentKind.PORT, port
            )
            yield from (
                NativeArgument(ArgumentKind.CONSTANT, n)
                for n in (*shape, *self._strides(port, shape))
            )
        elif isinstance(node, nodes.Group | nodes.Tree) and isinstance(kind, types.BaseTuple):
            for child, part in zip(_items(node), kind.types, strict=True):
                yield from self._flattened(child, part, batch)
        else:
            raise _NeedsPython

    def _check_convention(self) -> None:
        """Compares them with the compiled signature, which another Numba may lay out anew."""
        compiled, passed = self.compiled, self.whole_batch
        fields = compiled.target_context.call_conv.get_function_type(
            compiled.signature.return_type, compiled.signature.args
        ).args
        expected = [str(field) in ("float", "double") for field in fields]
        floats = [one.kind is ArgumentKind.FLOAT for one in passed]
        fits = sum(floats) <= _core.MAX_FLOAT_ARGUMENTS and len(passed) <= _core.MAX_ARGUMENTS
        if floats != expected or not fits or compiled.objectmode:
            raise _NeedsPython
        integers = [field for field, is_float in zip(fields, floats, strict=True) if not is_float]
        bits = [getattr(field, "width", convention.WORD_BITS) for field in integers]
        if convention.shares_a_word(bits, is_apple_arm=convention.IS_APPLE_ARM):
            raise _NeedsPython


def _compiled(kernel: Any, argument_types: tuple[Any, ...]) -> Any:
    """The overload that a call from Python would pick."""
    if kernel._can_compile:
        kernel.compile(argument_types)
        return kernel.overloads[argument_types]
    chosen = kernel.typingctx.resolve_overload(
        kernel.py_func, kernel.nopython_signatures, argument_types, {}, allow_ambiguous=False
    )
    return kernel.overloads[tuple(chosen.args)]


def _lets_arrays_out(library: Any, name: str) -> bool:
    """Whether a function, or one that it calls, makes a Python object of an array.

    It does so for an exception, `objmode` or `print`. The handler's arrays have no owner, so such
    an object would dangle.
    """
    module = library._get_module_for_linking()
    symbols = {symbol.name: symbol for symbol in (*module.functions, *module.global_variables)}
    reached, pending = {name}, [name]
    while pending:
        named = re.findall(r'@(?:"([^"]+)"|([-\w$.]+))', str(symbols[pending.pop()]))
        pending += (new := {"".join(parts) for parts in named} & symbols.keys() - reached)
        reached |= new
    return any("ndarray_to_python" in symbol for symbol in reached)


def _items(node: nodes.Group | nodes.Tree) -> Sequence[nodes.Node]:
    if isinstance(node, nodes.Group):
        return node.children
    remaining = iter(node.children)
    return [
        nodes.NONE
        if child.num_nodes == 1 and child.num_leaves == 0 and child.unflatten([]) is None
        else nodes.tree(child, [next(remaining) for _ in range(child.num_leaves)])
        for child in node.treedef.children()
    ]


def _constants(value: Any, kind: Any) -> Iterator[NativeArgument]:
    from numba import types

    if kind == types.none:
        yield NativeArgument(ArgumentKind.CONSTANT)
    elif isinstance(kind, types.BaseTuple):
        for item, part in zip(value, kind.types, strict=True):
            yield from _constants(item, part)
    elif isinstance(kind, types.Number | types.Boolean) and nodes.is_plain(value):
        number = np.array(value, str(kind))
        if number.dtype.kind in "fc":
            for part in (number.real, number.imag)[: 1 + (number.dtype.kind == "c")]:
                yield NativeArgument(
                    ArgumentKind.FLOAT, int.from_bytes(part.tobytes(), "little", signed=True)
                )
        elif number == value:
            yield NativeArgument(ArgumentKind.CONSTANT, int(number.astype(np.int64)))
        else:
            raise _NeedsPython
    else:
        raise _NeedsPython


@functools.cache
def _raiser() -> Any:
    from numba import extending, njit, types
    from numba.core import callconv

    def generate(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        details = builder.inttoptr(values[1], callconv.excinfo_ptr_t)
        status = context.call_conv._get_return_status(builder, values[0], details)
        with builder.if_then(status.is_error):
            context.call_conv.return_status_propagate(builder, status)
        return context.get_dummy_value()

    signature = types.none(types.int32, types.uintp)
    propagate = extending.intrinsic(lambda context, status, details: (signature, generate))
    return njit(signature)(lambda status, details: propagate(status, details))
