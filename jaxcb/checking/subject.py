"""A callback under test, as a function from a flat list of arrays to another."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxcb._autodiff.rule import choose, declared
from jaxcb._base import _compat, dtypes
from jaxcb._base.errors import CallbackError, original_errors
from jaxcb._differences.options import check_shapes, for_argument
from jaxcb._differences.rule import FiniteDifferenceRule
from jaxcb._model import nodes
from jaxcb._tracing import arguments
from jaxcb._tracing.declaration import Declaration
from jaxcb._tracing.origin import Origin, Rules
from jaxcb._tracing.trace import trace_call

T = TypeVar("T")
#: Host values in double precision, so that the check adds no rounding of its own.
Wide: TypeAlias = np.ndarray[Any, Any]
FlatFunction: TypeAlias = Callable[..., list[jax.Array]]


def widen(value: Any) -> Wide:
    return np.asarray(value).astype(complex if dtypes.is_complex(value.dtype) else float)


def norm(value: Any) -> float:
    """Scaled first, so that neither huge nor tiny values are lost by squaring."""
    size = np.abs(value)
    largest = float(np.max(size, initial=0))
    if largest == 0 or not np.isfinite(largest):
        return largest
    return largest * float(np.linalg.norm(np.ravel(size / largest)))


def distance(found: Wide, expected: Wide) -> float:
    """Over the elements where a value is expected; infinite if one of those is NaN."""
    is_defined = np.isfinite(expected)
    return float(np.nan_to_num(norm(found[is_defined] - expected[is_defined]), nan=np.inf))


def size_of(value: Wide) -> float:
    return norm(value[np.isfinite(value)])


def unless_it_raises(run: Callable[[], T]) -> T | None:
    """For a point that the user has not chosen, which may be outside the function's domain."""
    try:
        with original_errors():
            found: T = jax.block_until_ready(run())
    except CallbackError:
        raise
    except Exception:
        return None
    return found


def verdict(claim: str, *compared: Any) -> str:
    """The report's line for a comparison that has found no difference."""
    if any(np.isnan(widen(value)).any() for value in compared):
        return f"inconclusive: whether {claim}, since some values are NaN; try other arguments"
    return f"ok: {claim}"


class Subject:
    def __init__(
        self, declaration: Declaration, rules: Rules, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        self.name, self.callee = declaration.name, declaration.callee
        self.random = np.random.default_rng(0)
        self._declaration, self._rules = declaration, rules
        bound, leaves = arguments.flatten(declaration, args, kwargs)
        self.origin = Origin(rules, bound, nodes.NONE, declaration.nondiff, refs=())
        #: Operands for default values come last, and are not the caller's to vary.
        self.leaves = leaves[: sum(len(a.operands) for a in bound if a.is_traced)]
        self.values = [_current_value(leaf) for leaf in self.leaves]

        found, _ = jax.tree.flatten_with_path(self._invoke(self.values))
        self.result_names = ["the result" + jax.tree_util.keystr(path) for path, _ in found]
        self.results = jax.block_until_ready([_as_numbers(leaf) for _, leaf in found])
        if self.callee.has_side_effect:
            jax.effects_barrier()

    def __call__(self, *values: jax.Array) -> list[jax.Array]:
        return [_as_numbers(leaf) for leaf in jax.tree.leaves(self._invoke(values))]

    def with_only(self, *rules: object) -> Subject:
        other = copy.copy(self)
        other._rules = Rules()
        other._rules.newest_first = rules
        return other

    def scaled(self, operand: int, factor: float) -> Subject:
        """The same callback at another point."""
        other = copy.copy(self)
        other.values = list(self.values)
        other.values[operand] = self.within_bounds(operand, factor * widen(self.values[operand]))
        other.results = other(*other.values)
        return other

    def differences(self, argument: arguments.Argument) -> FiniteDifferenceRule | None:
        return choose(self.origin, declared(self.origin, FiniteDifferenceRule)).get(argument.name)

    def _bounds(self, operand: int) -> tuple[Wide, Wide] | None:
        """Those of `def_finite_difference`, widened if the operand lies outside."""
        x, ((argument, _),) = self.values[operand], self.origin.owners([operand])
        rule = self.differences(argument)
        bounds = for_argument(rule.bounds, argument) if rule else None
        if not bounds or not jnp.issubdtype(x.dtype, jnp.floating):
            return None
        check_shapes(self.name, self.leaves[operand].name, x.shape, None, bounds)
        lower, upper = map(widen, bounds.rounded_inwards(x.dtype))
        return np.fmin(lower, widen(x)), np.fmax(upper, widen(x))

    def room(self, operand: int) -> tuple[Wide, Wide]:
        """How far each value can go down, and up."""
        x, bounds = widen(self.values[operand]), self._bounds(operand)
        if bounds is None:
            return np.full(x.shape, np.inf), np.full(x.shape, np.inf)
        x = np.nan_to_num(x)
        return np.maximum(x - bounds[0], 0), np.maximum(bounds[1] - x, 0)

    def within_bounds(self, operand: int, value: Wide) -> jax.Array:
        bounds = self._bounds(operand)
        return self.cast(np.clip(value, *bounds) if bounds else value, self.values[operand])

    def results_at(self, operand: int, points: Wide) -> list[Wide]:
        """The floating results for a batch of an operand's values; NaN outside the domain."""
        function, moved = self.varying([operand]), self.within_bounds(operand, points)
        found = None
        if len(points) > 1 and self.callee.vmap_method is not None:
            found = unless_it_raises(lambda: jax.vmap(function)(moved))
        if found:
            return [widen(found[index]) for index in self.inexact_results]
        each = [unless_it_raises(functools.partial(function, point)) for point in moved]
        return [
            np.stack([widen(own[i]) if own else np.nan * widen(self.results[i]) for own in each])
            for i in self.inexact_results
        ]

    def varying(self, indices: Sequence[int], base: Sequence[jax.Array] = ()) -> FlatFunction:
        """The function of some operands, with the others held at `base` or at their values."""

        def function(*values: jax.Array) -> list[jax.Array]:
            changed = dict(zip(indices, values, strict=True))
            return self(*(changed.get(i, x) for i, x in enumerate(base or self.values)))

        return function

    def inexact(self, indices: Sequence[int]) -> list[int]:
        return [i for i in indices if dtypes.is_inexact(self.values[i].dtype)]

    @property
    def inexact_results(self) -> list[int]:
        return [i for i, result in enumerate(self.results) if dtypes.is_inexact(result.dtype)]

    def epsilon(self, *values: jax.Array) -> float:
        """The coarsest precision that these values pass through."""
        types = [value.dtype for value in values]
        if self.callee.compute_dtype is not None:
            types.append(self.callee.compute_dtype)
        return max((float(jnp.finfo(t).eps) for t in types if dtypes.is_inexact(t)), default=0.0)

    def tolerance(self, *values: jax.Array) -> float:
        """A relative error that rounding, or a solver's own tolerance, can explain."""
        return float(self.epsilon(*values) ** (1 / 3))

    def normal(self, like: jax.Array, scale: float = 1) -> jax.Array:
        real, imaginary = self.random.standard_normal((2, *like.shape)) * scale
        return self.cast(real + 1j * imaginary if dtypes.is_complex(like.dtype) else real, like)

    def repeatable_normals(self, like: Sequence[jax.Array]) -> list[jax.Array]:
        other = copy.copy(self)
        other.random = np.random.default_rng(1)
        return [other.normal(array) for array in like]

    @staticmethod
    def cast(value: Any, like: jax.Array) -> jax.Array:
        return jnp.asarray(np.asarray(value).astype(like.dtype))

    def _invoke(self, values: Sequence[jax.Array]) -> Any:
        given = [
            (argument, nodes.realize(argument.node, values))
            for argument in self.origin.arguments
            if argument.passing != "default"
        ]
        args = [value for argument, value in given if argument.passing == "position"]
        kwargs = {argument.name: v for argument, v in given if argument.passing == "keyword"}
        return trace_call(self._declaration, self._rules, args, kwargs)


def _current_value(leaf: arguments.Leaf) -> jax.Array:
    """A Ref is read, so that the check leaves it alone."""
    if not dtypes.is_key(leaf.given):
        return leaf.value
    key: jax.Array = leaf.given[...] if _compat.is_ref(leaf.given) else leaf.given
    return key


def _as_numbers(value: jax.Array) -> jax.Array:
    return jax.random.key_data(value) if dtypes.is_key(value) else value
