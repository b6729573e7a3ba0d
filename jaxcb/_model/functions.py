"""A user's Python function: its identity, its lock, and weak references to it."""

from __future__ import annotations

import functools
import inspect
import threading
import types
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from jaxcb import _core
from jaxcb._base import portable
from jaxcb._model import cupy_functions
from jaxcb._model.parameters import Parameters, is_ufunc, signature_of

_locks: weakref.WeakValueDictionary[Hashable, _core.Lock] = weakref.WeakValueDictionary()
_locks_guard = threading.Lock()
_SPREADING = inspect.signature(lambda *args, out=None: None)


def name_of(function: object) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__name__", type(function).__name__)


def identity(function: object) -> Hashable:
    """Equal for the same function, though each access makes a new bound method."""
    if isinstance(function, types.MethodType):
        return id(function.__func__), id(function.__self__)
    if isinstance(function, types.BuiltinMethodType) and function.__self__ is not None:
        return function.__name__, id(function.__self__)
    return id(function)


def weak_reference(
    function: Callable[..., Any], on_death: Callable[[Any], object] | None = None
) -> Callable[[], Any] | None:
    """None if the function cannot be referred to weakly."""
    if isinstance(function, types.BuiltinMethodType):
        return None
    try:
        if isinstance(function, types.MethodType):
            return weakref.WeakMethod(function, on_death)
        return weakref.ref(function, on_death)
    except TypeError:
        return None


def lock_for(key: Hashable) -> _core.Lock:
    """One lock for a function, however often it is wrapped."""
    with _locks_guard:
        return _locks.setdefault(key, _core.Lock())


class PythonFunction:
    """A user's function and what is known of it. It equals another for the same live function."""

    def __init__(
        self,
        function: Callable[..., Any],
        signature: inspect.Signature | None = None,
        *,
        returns_loosely: bool = False,
    ) -> None:
        #: Whether, as JAX allows, it may return any container for another, and integers that wrap.
        self.returns_loosely = returns_loosely
        #: The function, or a weak reference to it.
        self.target = function
        self.is_weak = False
        self.parameters = Parameters(signature or signature_of(function))
        self.cupy = cupy_functions.describe(function)
        #: CuPy's ufuncs take several outputs only by position.
        self.spreads_out = is_ufunc(function) and function.nout > 1  # type: ignore[attr-defined]
        #: Whether it cannot tell an argument by keyword from one by position, as a wrapper can.
        self.is_plain = (
            isinstance(function, types.FunctionType) and signature is None and not vars(function)
        )
        #: NumPy's or CuPy's own, which writes every element and no input.
        self.is_elementwise_ufunc = (
            not self.cupy.parameters
            if self.cupy
            else isinstance(function, np.ufunc) and function.signature is None
        )
        self._identity = identity(function)

    @staticmethod
    def spreading(function: Callable[..., Any], *, is_elementwise_ufunc: bool) -> PythonFunction:
        """A function that takes the leaves of `out` by position, after its other arguments."""
        made = PythonFunction(function, _SPREADING)
        made.spreads_out, made.is_elementwise_ufunc = True, is_elementwise_ufunc
        return made

    def get(self) -> Any:
        return self.target() if self.is_weak else self.target

    def lock(self) -> _core.Lock:
        return lock_for(identity(getattr(self.target, "__func__", self.target)))

    def weakened(self) -> PythonFunction:
        reference = None if self.is_weak else weak_reference(self.target)
        if reference is None:
            return self
        weak = object.__new__(PythonFunction)
        vars(weak).update(vars(self), target=reference, is_weak=True)
        return weak

    def __reduce__(self) -> tuple[Any, ...]:
        """For an executor's worker. Only `pure_callback`, which has none, gives a signature."""
        return PythonFunction, (portable.findable(self.get()),)

    def __hash__(self) -> int:
        return hash(self._identity)

    def __eq__(self, other: object) -> bool:
        return other is self or (
            isinstance(other, PythonFunction)
            and (self._identity, self.is_weak) == (other._identity, other.is_weak)
            and self.parameters.takes_out == other.parameters.takes_out
            and self.returns_loosely == other.returns_loosely
            # A dead function's address may have gone to another.
            and self.get() is not None
            and other.get() is not None
        )

    def __repr__(self) -> str:
        return "weak function" if self.is_weak else "function"
