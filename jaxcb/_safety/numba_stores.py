"""Finds, in Numba's typed code, a store of a floating value into one of some integer arrays.

Compiled code truncates such a value in silence, so the check has to go by types. Numba itself
refuses one from a ufunc, or from an operator such as `/=`.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

#: The expressions whose value can share memory with a variable in them.
_SHARING = ("getitem", "static_getitem", "getattr", "build_tuple", "phi", "cast", "inplace_binop")
_ITERATING = ("getiter", "iternext", "pair_first", "exhaust_iter")
_VIEWING = ("ravel", "reshape", "transpose", "asarray", "atleast_1d", "atleast_2d", "zip")


def floating_store(kernel: Any, argument_types: tuple[Any, ...], places: Collection[int]) -> Any:
    """The Numba type that is stored into an argument at `places`, or None if there is none."""
    return _Stores(kernel, argument_types, places, ()).floating()


class _Stores:
    def __init__(
        self, kernel: Any, argument_types: Any, places: Collection[int], callers: tuple[Any, ...]
    ) -> None:
        from numba.core import ir

        self._ir, self._callers = ir, (*callers, kernel)
        typed = _typed_code(kernel, argument_types)
        self._types, self._calls = typed.typemap, typed.calltypes
        self._statements = [line for block in typed.blocks.values() for line in block.body]
        assignments = [line for line in self._statements if isinstance(line, ir.Assign)]
        self._values = {line.target.name: line.value for line in assignments}
        #: The variables that may hold such an argument, or a view of it.
        self._views: set[str] = set()
        while (
            more := {a.target.name for a in assignments if self._is_view(a, places)} - self._views
        ):
            self._views |= more

    def floating(self) -> Any:
        return next(filter(None, map(self._floating_in, self._statements)), None)

    def _is_view(self, assignment: Any, places: Collection[int]) -> bool:
        from numba import types

        value = assignment.value
        if isinstance(self._types[assignment.target.name], types.Number | types.Boolean):
            return False
        if isinstance(value, self._ir.Arg):
            return value.index in places
        if isinstance(value, self._ir.Var):
            return value.name in self._views
        if not isinstance(value, self._ir.Expr):
            return False
        is_viewing = value.op == "call" and self._name_of(value) in (*_VIEWING, "enumerate")
        shares = is_viewing or value.op in (*_SHARING, *_ITERATING)
        return shares and any(variable.name in self._views for variable in value.list_vars())

    def _floating_in(self, statement: Any) -> Any:
        if isinstance(statement, self._ir.SetItem | self._ir.StaticSetItem):
            return self._stored(statement.target, statement.value)
        value: Any = statement.value if isinstance(statement, self._ir.Assign) else None
        is_call = isinstance(value, self._ir.Expr) and value.op == "call"
        return self._floating_in_call(value) if is_call else None

    def _floating_in_call(self, call: Any) -> Any:
        if self._name_of(call) == "fill":
            return self._stored(call.func, call.args[0])
        function = self._types[call.func.name]
        places = [place for place, given in enumerate(call.args) if given.name in self._views]
        callee = getattr(function, "dispatcher", None)
        if not hasattr(callee, "py_func") or callee in self._callers:
            return None
        names = list(self._calls[call].pysig.parameters)
        places += [names.index(name) for name, given in call.kws if given.name in self._views]
        signature = self._calls[call].args
        return _Stores(callee, signature, places, self._callers).floating() if places else None

    def _stored(self, target: Any, value: Any) -> Any:
        from numba import types

        element = self._element(value)
        is_floating = isinstance(element, types.Float | types.Complex)
        return element if is_floating and target.name in self._views else None

    def _element(self, variable: Any) -> Any:
        from numba import types

        kind = self._types[variable.name]
        return types.unliteral(getattr(kind, "dtype", kind))

    def _name_of(self, call: Any) -> str | None:
        function = self._values.get(call.func.name)
        is_attribute = isinstance(function, self._ir.Expr) and function.op == "getattr"
        return function.attr if is_attribute else getattr(function, "name", None)  # type: ignore[union-attr]


def _typed_code(kernel: Any, argument_types: tuple[Any, ...]) -> Any:
    """Code from Numba's cache has lost its types, and a parallel loop hides its statements."""
    from numba import njit

    typed = getattr(kernel.overloads.get(tuple(argument_types)), "type_annotation", None)
    if not hasattr(typed, "typemap") or kernel.targetoptions.get("parallel"):
        twin = njit(locals=kernel.locals)(kernel.py_func)
        twin.compile(tuple(argument_types))
        typed = twin.overloads[tuple(argument_types)].type_annotation
    return typed
