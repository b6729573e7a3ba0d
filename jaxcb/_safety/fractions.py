"""Keeps fractions out of a result that is an integer only because the arguments are.

NumPy truncates what is assigned to an integer array, and the fraction is then gone. So such a
result is an array of a subclass, which looks at each value before it is stored.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from jaxcb import _core
from jaxcb._base import errors

#: NumPy's functions that truncate in C, with the position and the name of each parameter that
#: matters. The first kind is given the values to store, and the second picks them.
_PUTTING = {np.place: ((0, "arr"), (2, "vals")), np.putmask: ((0, "a"), (2, "values"))}
_PICKING = {np.take: (3, "out"), np.choose: (2, "out"), np.compress: (3, "out")}


class IntegerResult(np.ndarray[Any, Any]):
    """The `out` of such a call. Slices of it are checked too."""

    __slots__ = ()

    def __setitem__(self, key: Any, value: Any) -> None:
        if type(value) is not int:
            self._check(value)
        np.ndarray.__setitem__(self, key, value)

    def fill(self, value: Any) -> None:
        self._check(value)
        super().fill(value)

    def put(self, indices: Any, values: Any, mode: Any = "raise") -> None:
        self._check(values)
        super().put(indices, values, mode)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("flat", "real"):
            self._check(value)
            getattr(np.ndarray, name).__set__(self, value)
        else:
            super().__setattr__(name, value)

    @property
    def flat(self) -> Any:
        return _Flat(self, super().flat)  # type: ignore[abstract]

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        def given(place: int, name: str) -> Any:
            return args[place] if place < len(args) else kwargs.get(name)

        if func in _PUTTING:
            target, values = (given(*parameter) for parameter in _PUTTING[func])
            if isinstance(target, IntegerResult):
                target._check(values)
        elif func in _PICKING and isinstance(target := given(*_PICKING[func]), IntegerResult):
            place, name = _PICKING[func]
            others = {key: value for key, value in kwargs.items() if key != name}
            target._check(func(*(None if i == place else x for i, x in enumerate(args)), **others))
        return super().__array_function__(func, types, args, kwargs)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        """A plain call refuses to cast by itself, but a reduction or `ufunc.at` does not."""
        targets, plain = options.get("out", ()), [*map(_plain, inputs)]
        if targets:
            options["out"] = tuple(map(_plain, targets))
        if "where" in options:
            options["where"] = _plain(options["where"])
        run = getattr(ufunc, method)
        if method == "at" and isinstance(inputs[0], IntegerResult):
            floats = plain[0].astype(float)
            if any(_is_floating(value) for value in plain[2:]):
                run(floats, *plain[1:])
                inputs[0]._check(floats)
        elif len(targets) == 1 and isinstance(targets[0], IntegerResult):
            may_truncate = method != "__call__" or options.get("casting") == "unsafe"
            if may_truncate and (method == "__call__" or _is_floating(plain[0])):
                targets[0]._check(
                    run(*plain, **options | {"out": (options["out"][0].astype(float),)})
                )
        value = run(*plain, **options)
        # `out += 1` must leave the name on the array that is checked.
        return targets[0] if len(targets) == 1 and targets[0] is not None else value

    def _check(self, value: Any) -> None:
        values = np.asarray(value)
        if values.dtype.kind != "f":
            return
        with np.errstate(invalid="ignore"):
            is_lost = values.astype(self.dtype) != values
        if is_lost.any() and self._is_over_result():
            found = f"stored {values[is_lost][0]}"
            raise errors.fraction(_core.running_call().name, found, "out", self.dtype)

    def _is_over_result(self) -> bool:
        """`out.copy()` and `np.empty_like(out)` have this class too, but own their memory."""
        base: Any = self
        while isinstance(base, np.ndarray):
            base = base.base
        return base is not None and _core.running_call() is not None


class _Flat(np.lib.mixins.NDArrayOperatorsMixin):
    """Stands for `out.flat`, whose own class cannot have a subclass."""

    def __init__(self, array: IntegerResult, flat: Any) -> None:
        self._array, self._flat = array, flat

    def __setitem__(self, key: Any, value: Any) -> None:
        self._array._check(value)
        self._flat[key] = value

    def __getitem__(self, key: Any) -> Any:
        return self._flat[key]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._flat, name)

    def __iter__(self) -> Any:
        return self._flat

    def __next__(self) -> Any:
        return next(self._flat)

    def __len__(self) -> int:
        return len(self._flat)


def _plain(value: Any) -> Any:
    return value.view(np.ndarray) if isinstance(value, IntegerResult) else value


def _is_floating(value: Any) -> bool:
    return bool(np.asarray(value).dtype.kind == "f")
