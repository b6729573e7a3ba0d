"""A function around a point: its steps there, and its slopes along lines through it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxcb._autodiff.differences import bands, flat, search, slopes, steps
from jaxcb._autodiff.differences.columns import Chunk, Columns, over_chunks
from jaxcb._autodiff.differences.evaluation import Estimate, Evaluator
from jaxcb._autodiff.differences.options import SteppedOperand
from jaxcb._autodiff.differences.steps import Scheme, Steps
from jaxcb._base.dtypes import DType
from jaxcb._model.operation import Callee, Port
from jaxcb._primitive.masking import any_within

T = TypeVar("T")


class Neighbourhood:
    """The stepped operands are one flat vector here, and so are the results."""

    def __init__(
        self,
        evaluator: Evaluator,
        stepped: Sequence[SteppedOperand],
        results: Sequence[Port],
        narrowest_result: DType,
        scheme: Scheme,
        is_wanted: jax.Array,
        value: Estimate | None,
    ) -> None:
        """`is_wanted` is for each batch element, and `value` is the function's, if it is known."""
        self._evaluator, self._stepped, self._scheme = evaluator, stepped, scheme
        self._results, self._value, self._rank = results, value, evaluator.batch_rank
        self._narrowest_result = narrowest_result
        self._ports = [own.port for own in stepped]
        self.dtype = flat.dtype_for([*self._ports, *results])
        self._has_bounds = any(own.bounds for own in stepped)
        self._searches = scheme.method != "complex" and not all(own.scale for own in stepped)

        each = map(self._prepare, stepped)
        x, limits, chosen, self._slack = jax.tree.map(lambda *parts: flat.join(parts), *each)
        self._x, self._limits = x, limits
        self._steps: Steps = chosen.only(is_wanted[..., None])

    def _prepare(self, own: SteppedOperand) -> tuple[Any, ...]:
        operand, scheme = self._evaluator.operands[own.position], self._scheme

        def per_number(value: Any) -> jax.Array:
            value = jnp.broadcast_to(jnp.asarray(value, self.dtype), operand.shape)
            value = flat.placed(
                flat.flatten([value], self._rank, self.dtype), [operand], self._rank
            )
            return jnp.repeat(value, 2, -1) if flat.parts(own.port) == 2 else value

        x = flat.flatten([operand], self._rank, self.dtype)
        scale = per_number(own.scale.size) if own.scale else None
        narrowest = flat.narrowest([own.port.dtype, self._narrowest_result])
        if scheme.method == "complex":
            narrowest = np.dtype("f8" if jnp.finfo(narrowest).bits == 64 else "f4")
            chosen = steps.choose_imaginary_steps(x, scale, scheme.step, narrowest)
        else:
            modulus, epsilon = per_number(jnp.abs(operand)), float(jnp.finfo(narrowest).eps)
            chosen = steps.choose_steps(x, modulus, scale, scheme, epsilon)
            chosen = steps.representable(chosen, x, own.port.dtype)

        limits: tuple[jax.Array, ...] = ()
        if self._has_bounds:
            given = own.bounds.rounded_inwards(own.port.dtype) if own.bounds else (-np.inf, np.inf)
            lower, upper = limits = tuple(map(per_number, given))
            if scheme.method != "complex":
                chosen = steps.fit_to_bounds(chosen, x, lower, upper)
            chosen = chosen.only(lower < upper)
        return x, limits, chosen, bands.slack_of(x, chosen, scheme, narrowest)

    def along(self, tangent: jax.Array) -> Estimate:
        base = self._base(self._steps.only(tangent != 0))

        def slopes_along(direction: jax.Array, own: Steps) -> Estimate:
            def sample(distances: Sequence[jax.Array], mask: jax.Array) -> list[Estimate]:
                return self._sample([d * direction[..., None, :] for d in distances], mask)

            lines = slopes.Lines(sample, base, lambda values: values)
            found = self._slopes(lines, Steps(*(field[..., None] for field in own)))
            return Estimate(found.value[..., 0, :], found.error[..., 0, :])

        zeros = self.zeros((sum(map(flat.width, self._results)),))
        return bands.over_bands(slopes_along, tangent, self._steps, self._slack, zeros)

    def over_columns(
        self,
        columns: Columns,
        callee: Callee,
        update: Callable[[T, Chunk, Estimate], T],
        state: T,
        is_needed: jax.Array | None = None,
    ) -> T:
        """Updates a state with the slopes of each chunk, for the inputs that are needed."""
        chosen = self._steps
        if is_needed is not None:
            chosen = chosen.only(any_within(is_needed, chosen.size.shape[:-1]))
        base = self._base(chosen)

        def advance(state: T, chunk: Chunk) -> T:
            def sample(distances: Sequence[jax.Array], mask: jax.Array) -> list[Estimate]:
                found = self._sample([*map(chunk.offsets, distances)], mask)
                return [Estimate(*map(chunk.entries, one)) for one in found]

            at_entries = base and Estimate(*map(chunk.entries, base))
            lines = slopes.Lines(sample, at_entries, chunk.per_entry)
            return update(state, chunk, self._slopes(lines, Steps(*map(chunk.of_inputs, chosen))))

        numbers = sum(map(flat.width, [*self._ports, *self._results]))
        points = self._evaluator.most_points(callee, [s.position for s in self._stepped], numbers)
        return over_chunks(columns, max(points // self._scheme.points, 1), advance, state)

    def zeros(self, shape: tuple[int, ...], *like: jax.Array) -> Estimate:
        """With the batch shape and placement of the function's results, and of `like`."""
        zero = jnp.zeros((1,) * self._rank + shape, self.dtype)
        like = (*self._evaluator.operands, self._steps.size, *like)
        return flat.placed(Estimate(zero, zero), like, self._rank)

    def _slopes(self, lines: slopes.Lines, own: Steps) -> Estimate:
        found = slopes.by_formula(lines, own, self._scheme, has_bounds=self._has_bounds)
        if not self._searches:
            return found
        types = [self._narrowest_result, *(port.dtype for port in self._ports)]
        epsilon = float(jnp.finfo(flat.narrowest(types)).eps)
        searched = search.by_search(lines, own, self._scheme, epsilon)
        return Estimate(found.value + searched.value, found.error + searched.error)

    def _base(self, chosen: Steps) -> Estimate | None:
        """The function's value, which is computed only for the batch elements that need it."""
        method = self._scheme.method
        if self._value is not None:
            return Estimate(*(part[..., None, :].astype(self.dtype) for part in self._value))
        if method == "complex" or not (method == "forward" or self._has_bounds or self._searches):
            return None
        is_needed = (chosen.size > 0) & ((chosen.side != 0) | (method == "forward"))
        mask = any_within(is_needed.any(-1), self._steps.size.shape[:-1])
        evaluator = self._evaluator
        found = evaluator.function(evaluator.operands, mask, self._rank)
        return Estimate(*(part[..., None, :].astype(self.dtype) for part in found))

    def _sample(self, offsets: Sequence[jax.Array], mask: jax.Array) -> list[Estimate]:
        """The results at each of several offsets of the same lines."""
        count, joined = len(offsets), jnp.concatenate(offsets, -2)
        positions = [own.position for own in self._stepped]
        x = self._x[..., None, :]
        if self._scheme.method == "complex":
            parts = (flat.unflatten(part, self._widened) for part in (x + 0 * joined, joined))
            values = list(map(jax.lax.complex, *parts))
        else:
            points = jnp.where(joined == 0, x, x + joined)
            if self._limits:  # Against rounding. A point outside the bounds may stay there.
                lower, upper = (limit[..., None, :] for limit in self._limits)
                points = jnp.clip(points, jnp.fmin(lower, x), jnp.fmax(upper, x))
            values = flat.unflatten(points, self._ports)
        mask = jnp.concatenate([mask] * count, -1)
        found = self._evaluator.at(dict(zip(positions, values, strict=True)), mask)
        each = (jnp.split(part.astype(self.dtype), count, -2) for part in found)
        return list(map(Estimate, *each))

    @functools.cached_property
    def _widened(self) -> list[Port]:
        return [Port(p.name, p.shape, flat.dtype_for([p])) for p in self._ports]
