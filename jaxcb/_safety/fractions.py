"""Keeps fractions out of a result that is an integer only because the arguments are.

NumPy truncates what is assigned to an integer array, and the fraction is then gone. So such a
result is an array of a subclass, which looks at each value before it is stored.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from jaxcb import _core
from jaxcb._base import errors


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


def _plain(value: Any) -> Any:
    return value.view(np.ndarray) if isinstance(value, IntegerResult) else value


def _is_floating(value: Any) -> bool:
    return bool(np.asarray(value).dtype.kind == "f")
