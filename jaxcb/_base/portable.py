"""Wrappers that are pickled and copied as the function that they wrap would be."""

from __future__ import annotations

import contextlib
import copy
import operator
import sys
import threading
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np

T = TypeVar("T", bound="Portable")

#: Of the recipe. Users store pickles, so each version must stay readable, as must `restore`.
_VERSION = 1
_WRAPPER_NAMES = ("__name__", "__qualname__", "__signature__", "__wrapped__")


class Portable:
    """A wrapper that is pickled by name if it can be imported, and otherwise as a recipe.

    A *recipe* lists the public calls that made the wrapper. It is followed on first use and not on
    loading, because while a cycle is being unpickled the functions in it are still incomplete.

    All state is in slots, since `functools.wraps` copies `__dict__` into each further wrapper, such
    as that of `jax.vmap`.
    """

    __slots__ = ("__dict__", "__weakref__", "_carrier", "_pending", "_recipe")

    _recipe: dict[str, Any]
    _carrier: Callable[[], None]
    _pending: Any

    def _made_by(self, maker: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Self:
        self._recipe = {"version": _VERSION, "maker": (maker, args, kwargs), "steps": []}
        return self

    def _changed_by(self, method: str, arguments: dict[str, Any], function: Any = None) -> None:
        """Notes a call of a method, and the function that the decorator which it returned got."""
        if _slot(self, "_recipe"):
            self._recipe["steps"].append((method, arguments, function))

    def _missing(self, name: str) -> Any:
        if name == "_carrier" and _slot(self, "_recipe"):
            self._carrier = self._new_carrier()
        source = _slot(self, "_pending")
        # Unpickling itself looks for special names, before the recipe is complete.
        if source is not None and (name in _WRAPPER_NAMES or not name.startswith("__")):
            recipe = source if isinstance(source, dict) else vars(source).get("recipe", {})
            if id(self) in _following.unfinished:  # One of its own rules is, or refers to, itself.
                return getattr(_following.unfinished[id(self)], name)
            if "steps" in recipe:
                made = _follow(recipe, self)
                with _adopting:
                    if self._pending is not None:  # Or another thread has been quicker.
                        self._adopt(made)
                        self._pending = None
        return object.__getattribute__(self, name)

    def _adopt(self, other: Portable) -> None:
        vars(self).update(vars(other))
        for kind in type(self).__mro__:
            for name in vars(kind).get("__slots__", ()):
                if not name.startswith("__"):
                    with contextlib.suppress(AttributeError):
                        setattr(self, name, object.__getattribute__(other, name))

    if not TYPE_CHECKING:  # A type checker would take every attribute for valid.
        __getattr__ = _missing

    def _is_global(self) -> bool:
        return _lookup(self.__module__, getattr(self, "__qualname__", "")) is self

    def __reduce__(self) -> str | tuple[Any, ...]:
        name, is_global = getattr(self, "__qualname__", ""), self._is_global()
        if is_global and not (_slot(self, "_recipe") and self.__module__ == "__main__"):
            return name
        if not _slot(self, "_recipe"):
            raise TypeError(
                f"{self!r} wraps a C function, which cannot be pickled. Wrap it again in the "
                "process that needs it."
            )
        return restore, (type(self), self._carrier if is_global else self._recipe)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Returns itself, as a function does, unless it wraps an object with state."""
        recipe = getattr(self, "_recipe", None)
        if recipe is None or not any(map(_has_state, _callables(recipe))):
            return self
        duplicate = object.__new__(type(self))
        trial = memo | {id(self): duplicate}
        try:
            duplicate._pending = _copy_callables(recipe, trial)
        except TypeError:  # What cannot be copied is shared.
            return self
        memo.update(trial)
        return duplicate

    def _new_carrier(self) -> Callable[[], None]:
        """A dummy function that holds the recipe, for a callback that is a global of `__main__`.

        `pickle` sends a function by name, and cloudpickle by value with its attributes. So each
        treats the callback as it would treat a plain function of that script.
        """
        carrier = types.FunctionType((lambda: None).__code__, {"__name__": self.__module__})
        carrier.__qualname__ = vars(self)["__qualname__"] + "._carrier"
        vars(carrier)["recipe"] = self._recipe
        return carrier


@dataclass(frozen=True)
class NotPickled:
    """An option that a copy keeps, and that is None after pickling, such as an executor."""

    value: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((None,), 0)


@dataclass(frozen=True)
class _ThroughOwner:
    owner: Portable
    place: int
    name: str

    def __reduce__(self) -> tuple[Any, ...]:
        return _function_of, (self.owner, self.place, self.name)


def findable(function: Any) -> Any:
    """What to pickle for a function that `pickle` cannot find by its name.

    After `@buffer_callback`, that name means the callback. Rules are often all called `_`.
    """
    is_plain = isinstance(function, types.FunctionType)
    if not is_plain or _lookup(function.__module__, function.__qualname__) is function:
        return function
    for owner in list(function.__globals__.values()):
        if issubclass(type(owner), Portable) and _slot(owner, "_recipe") and owner._is_global():
            for place, other in enumerate(_callables(owner._recipe)):
                if other is function:
                    return _ThroughOwner(owner, place, function.__qualname__)
    return function


def _function_of(owner: Portable, place: int, name: str) -> Any:
    found = _callables(owner._recipe)[place:]
    if not found or getattr(found[0], "__qualname__", None) != name:
        raise AttributeError(
            f"jaxcb: in this process, {owner!r} has no function {name}. Declare its rules where it "
            "is defined, outside `if __name__ == '__main__'`."
        )
    return found[0]


def restore(kind: type[T], source: Any) -> T:
    """`source` is a recipe, or a carrier of one."""
    if not isinstance(source, dict):
        owner = _lookup(source.__module__, source.__qualname__.removesuffix("._carrier"))
        if isinstance(owner, kind) and _slot(owner, "_carrier") is source:
            return owner
    restored = object.__new__(kind)
    restored._pending = source
    return restored


def _slot(owner: Portable, name: str) -> Any:
    """None if it is not set. This follows no recipe."""
    with contextlib.suppress(AttributeError):
        return object.__getattribute__(owner, name)
    return None


class _Following(threading.local):
    def __init__(self) -> None:
        #: What has been made so far, by the `id` of the object that it is for.
        self.unfinished: dict[int, Portable] = {}


_following = _Following()
_adopting = threading.RLock()


def _follow(recipe: dict[str, Any], owner: Portable) -> Any:
    if recipe["version"] > _VERSION:
        raise ValueError(
            f"jaxcb: this callback was pickled in format {recipe['version']}, and this release "
            f"reads up to {_VERSION}. Upgrade jaxcb."
        )
    maker, args, kwargs = recipe["maker"]
    made = maker(
        *args, **{k: v.value if isinstance(v, NotPickled) else v for k, v in kwargs.items()}
    )
    _following.unfinished[id(owner)] = made
    try:
        for method, arguments, function in recipe["steps"]:
            decorator = getattr(made, method)(**arguments)
            if function is not None:
                decorator(function)
    finally:
        del _following.unfinished[id(owner)]
    return made


def _lookup(module: str | None, name: str) -> Any:
    with contextlib.suppress(AttributeError, KeyError):
        return operator.attrgetter(name)(sys.modules[module or ""])
    return None


def _callables(recipe: dict[str, Any]) -> list[Any]:
    functions = [*recipe["maker"][1], *(step[2] for step in recipe["steps"])]
    return [function for function in functions if callable(function)]


def _has_state(function: Any) -> bool:
    return not isinstance(function, types.FunctionType | types.BuiltinFunctionType | np.ufunc)


def _copy_callables(recipe: dict[str, Any], memo: dict[int, Any]) -> dict[str, Any]:
    def copied(value: Any) -> Any:
        return copy.deepcopy(value, memo) if callable(value) else value

    maker, args, kwargs = recipe["maker"]
    return recipe | {
        "maker": (maker, tuple(map(copied, args)), kwargs),
        "steps": [(method, given, copied(function)) for method, given, function in recipe["steps"]],
    }
