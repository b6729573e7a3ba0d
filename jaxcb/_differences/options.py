"""The options of `def_finite_difference`, checked, and sorted by the operand that they are for."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np

from jaxcb._base.dtypes import DType
from jaxcb._differences.numerics.sparsity import Pattern
from jaxcb._model.operation import Port
from jaxcb._model.parameters import Label, Parameters
from jaxcb._tracing.arguments import Argument

T = TypeVar("T")
Array: TypeAlias = np.ndarray[Any, Any]
#: By the label of an argument; None is the default.
ByArgument: TypeAlias = Mapping[Label | None, T]


@dataclass(frozen=True, eq=False)
class Scale:
    size: Array


@dataclass(frozen=True, eq=False)
class Bounds:
    lower: Array
    upper: Array

    def rounded_inwards(self, dtype: DType) -> tuple[Array, Array]:
        """The nearest numbers of a type that lie within them."""
        with np.errstate(over="ignore"):
            low, high, inf = (np.asarray(x).astype(dtype) for x in (self.lower, self.upper, np.inf))
            low = np.where(low.astype(float) < self.lower, np.nextafter(low, inf), low)
            return low, np.where(high.astype(float) > self.upper, np.nextafter(high, -inf), high)


@dataclass(frozen=True)
class SteppedOperand:
    """An operand that differences are taken in, with its share of the options."""

    position: int
    port: Port
    scale: Scale | None
    bounds: Bounds | None
    #: One for each result of the function, over real numbers.
    patterns: tuple[Pattern, ...] | None


def by_argument(
    name: str, option: str, given: Any, parameters: Parameters, check: Callable[[str, Any], T]
) -> ByArgument[T]:
    # One of SciPy's sparse formats is a dict too.
    if isinstance(given, Mapping) and not hasattr(given, "shape"):
        labelled = {parameters.resolve(name, option, key)[0]: item for key, item in given.items()}
        return {label: check(name, item) for label, item in labelled.items() if item is not None}
    return {} if given is None else {None: check(name, given)}


def for_argument(option: ByArgument[T], argument: Argument) -> T | None:
    return next((option[key] for key in (*argument.labels, None) if key in option), None)


def checked_scale(name: str, scale: Any) -> Scale:
    array = _real_array(scale)
    if array is None or not np.all((array > 0) & np.isfinite(array)):
        raise ValueError(
            f"{name}: scale has {scale!r:.60}. Give a positive number, an array of them, or a dict "
            "of either by the name of an argument."
        )
    return Scale(array)


def checked_bounds(name: str, bounds: Any) -> Bounds:
    has = f"{name}: bounds has {bounds!r:.80}"
    remedy = (
        "Give (lower, upper), each a number, an array or None; or a dict of such pairs by the name "
        "of an argument."
    )
    if isinstance(bounds, list) and all(isinstance(item, tuple) for item in bounds):
        raise ValueError(f"{has}, which looks like a pair for each value. {remedy}")
    if not isinstance(bounds, tuple | list) or len(bounds) != 2:
        raise ValueError(f"{has}, which is not a pair. {remedy}")
    lower, upper = map(_limits, bounds, (-np.inf, np.inf))
    if lower is None or upper is None or np.isnan(lower).any() or np.isnan(upper).any():
        raise ValueError(f"{has}, which are not all real numbers. {remedy}")
    try:
        is_crossed = lower > upper
    except ValueError:
        raise ValueError(
            f"{has}, with shapes {lower.shape} and {upper.shape}. Give both the argument's shape."
        ) from None
    if is_crossed.any():
        raise ValueError(f"{has}, with a lower bound above the upper. Give (lower, upper).")
    if _could_be_pairs(bounds):
        raise ValueError(
            f"{has}, which could be (lower, upper) or a pair for each of two values. Say which, "
            "with arrays: (np.array([lower0, lower1]), np.array([upper0, upper1]))."
        )
    return Bounds(lower, upper)


def _could_be_pairs(bounds: Sequence[Any]) -> bool:
    """As `scipy.optimize.minimize` takes them."""

    def is_pair(item: Any) -> bool:
        if not isinstance(item, tuple | list) or np.shape(np.array(item, object)) != (2,):
            return False
        return isinstance(item, tuple) or None in item or item[0] < item[1]

    return all(map(is_pair, bounds))


def checked_pattern(name: str, sparsity: Any) -> Pattern:
    if hasattr(sparsity, "tocoo") and sparsity.ndim == 2:
        # A stored zero is an entry, unless it only fills up a block.
        if sparsity.format == "dia":  # Its conversions drop zeros.
            sparsity = sparsity.copy()
            sparsity.data = np.ones_like(sparsity.data)
        entries = sparsity.tocoo()
        places = sparsity.nonzero() if sparsity.format == "bsr" else (entries.row, entries.col)
        return Pattern.of(sparsity.shape, *places)
    try:
        dense = np.asarray(sparsity)
    except ValueError:  # Its rows differ in length.
        dense = np.asarray(None)
    if dense.ndim != 2 or dense.dtype.kind not in "biufc":
        raise ValueError(
            f"{name}: sparsity has {sparsity!r:.60}, which is not a matrix. Give a 2-D array or a "
            "SciPy sparse matrix, of shape (size of the result, size of the argument); or a dict "
            "of them by the name of an argument."
        )
    return Pattern.of((dense.shape[0], dense.shape[1]), *dense.nonzero())


def check_shapes(
    owner: str, name: str, shape: tuple[int, ...], scale: Scale | None, bounds: Bounds | None
) -> None:
    """`shape` has the batch axes too, over which the arrays for a ufunc have to reach."""
    given = [("scale", scale.size)] if scale else []
    given += [("bounds", bounds.lower), ("bounds", bounds.upper)] if bounds else []
    for option, array in given:
        pairs = zip(array.shape[::-1], shape[::-1], strict=False)
        if array.ndim > len(shape) or any(size not in (1, own) for size, own in pairs):
            raise ValueError(
                f"{owner}.def_finite_difference: {option} has shape {array.shape}, which does not "
                f"fit {name}, of shape {shape}. Give each argument its own, in a dict by name."
            )


def _limits(given: Any, absent: float) -> Any:
    if isinstance(given, tuple | list):
        return _real_array([absent if item is None else item for item in given])
    return _real_array(absent if given is None else given)


def _real_array(given: Any) -> Any:
    try:
        return None if np.iscomplexobj(given) else np.array(given, float)
    except (TypeError, ValueError):
        return None
