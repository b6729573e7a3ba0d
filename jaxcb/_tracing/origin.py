"""How a call was made, which is what its derivative rules are written against."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from jaxcb._model.nodes import Group, Node
from jaxcb._model.operation import Call
from jaxcb._model.parameters import Label
from jaxcb._tracing.arguments import Argument


class Rules:
    """A callback's rules, which tracing only carries to `_autodiff`.

    The calls already traced share this object, and so see rules that are added later.
    """

    def __init__(self) -> None:
        self.newest_first: tuple[Any, ...] = ()

    def add(self, rule: object) -> None:
        self.newest_first = (rule, *self.newest_first)


@dataclass(frozen=True)
class Origin:
    """The arguments of a call as the user wrote them, and the callback's rules."""

    rules: Rules | None
    arguments: tuple[Argument, ...]
    #: The structure of what the call returns.
    returned: Node
    nondiff: tuple[Label, ...]
    #: The operands that were read from a Ref.
    refs: tuple[int, ...]
    has_signature: bool = False

    @property
    def primals(self) -> list[Argument]:
        return [argument for argument in self.arguments if not argument.is_static]

    def owners(self, operands: Sequence[int]) -> list[tuple[Argument, list[int]]]:
        """Sorts operands by the argument that they belong to."""
        chosen = set(operands)
        pairs = ((a, [i for i in a.operands if i in chosen]) for a in self.primals)
        return [(argument, own) for argument, own in pairs if own]

    def names(self, operands: Sequence[int]) -> list[str]:
        return [argument.name for argument, _ in self.owners(operands)]

    def over_primals(self, children: Sequence[Node]) -> Node:
        return Group(tuple(children), tuple(argument.name for argument in self.primals))


@dataclass(frozen=True)
class TracedCall(Call):
    """A call that the user made. The calls of rules are plain ones, with no derivative."""

    origin: Origin = field(repr=False)

    # JAX's caches hash and compare it several times at each call site.
    def __eq__(self, other: Any) -> bool:
        return self is other or (super().__eq__(other) is True and self.origin == other.origin)

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash((super().__hash__(), self.origin))
