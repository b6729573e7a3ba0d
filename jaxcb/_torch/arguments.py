"""The arguments of a running call, between their Python form and a flat list."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
import torch

from jaxcb._model import nodes
from jaxcb._tracing import arguments
from jaxcb._tracing.declaration import Declaration


class ParameterForms(dict[tuple[Any, ...], list[tuple[str, Any, bool, bool]]]):
    """By the number of positional arguments and the keywords: for each parameter, its name, where
    its value is given if at all, whether it is static, and whether it has no derivative."""

    declaration: Declaration

    def __missing__(self, key: tuple[Any, ...]) -> list[tuple[str, Any, bool, bool]]:
        declaration = self.declaration
        slots = arguments.slots(declaration, range(key[0]), {name: name for name in key[1:]})
        self[key] = [
            (
                name,
                None if passing == "default" else place,
                declaration.is_static(labels, None),
                any(label in declaration.nondiff for label in labels),
            )
            for name, labels, passing, place in slots
        ]
        return self[key]


class Arguments:
    """The values of one call, as a flat list of the leaves of those that are not static.

    Most are tensors, or their types; the others are strings and Python's integers.
    """

    def __init__(
        self, forms: ParameterForms, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        self.leaves: list[Any] = []
        #: For each of a rule's primals, where its leaves are, its structure and its name.
        self._primals: list[tuple[range, Any, str]] = []
        #: The leaves that have no derivative.
        self.constant: set[int] = set()
        #: Whether `params` are aliases of XLA's buffers, which nothing may keep.
        self.are_params_borrowed = False
        self._slots: list[tuple[str | None, Any, range | None]] = []
        for name, place, is_static, is_constant in forms[len(args), *kwargs]:
            value = () if place is None else (args if isinstance(place, int) else kwargs)[place]
            span = None
            if not is_static:
                leaves, value = jax.tree_util.default_registry.flatten(value)
                span = range(len(self.leaves), len(self.leaves) + len(leaves))
                self.leaves += leaves
                self._primals.append((span, value, name))
                if is_constant:
                    self.constant.update(span)
            if place is not None:
                self._slots.append((None if isinstance(place, int) else place, value, span))

    @property
    def structure(self) -> Hashable:
        """All but the leaves."""
        return tuple(
            (keyword, nodes.weak_static(value) if span is None else value)
            for keyword, value, span in self._slots
        )

    def name_of(self, leaf: int) -> str:
        span, structure, name = next(primal for primal in self._primals if leaf in primal[0])
        paths = jax.tree.flatten_with_path(structure.unflatten(span))[0]
        return name + jax.tree_util.keystr(paths[leaf - span.start][0])

    @property
    def first(self) -> range:
        """The leaves of the first argument, which for a module is `params`."""
        return (self._slots and self._slots[0][2]) or range(0)

    def rebuilt(self, leaves: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        args, kwargs = [], {}
        for keyword, value, span in self._slots:
            if span is not None:
                value = value.unflatten(leaves[span.start : span.stop])
            if keyword is None:
                args.append(value)
            else:
                kwargs[keyword] = value
        return args, kwargs

    def by_leaf(self, over_primals: Sequence[Any]) -> dict[int, Any]:
        """The tensors among a rule's tangents or outputs."""
        found: dict[int, Any] = {}
        for (span, structure, _), value in zip(self._primals, over_primals, strict=True):
            if value is not None and span:
                found.update(zip(span, structure.flatten_up_to(value), strict=True))
        return {index: leaf for index, leaf in found.items() if isinstance(leaf, torch.Tensor)}
