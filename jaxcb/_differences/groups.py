"""Which operands are differenced together, and the pattern of their Jacobian."""

from __future__ import annotations

import collections
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

from jaxcb._autodiff import flat
from jaxcb._differences.numerics.sparsity import Colouring, Pattern
from jaxcb._differences.options import SteppedOperand
from jaxcb._model.operation import Port

_MOST_COLUMNS = 100_000
#: A dense operand with no more slopes than this joins sparse ones, and so shares their check.
_MOST_JOINED = 1 << 20


class Group(NamedTuple):
    stepped: Sequence[SteppedOperand]
    #: Over the flattened operands and results; None if it is full.
    pattern: Pattern | None

    @classmethod
    def of(cls, stepped: Sequence[SteppedOperand], live: Mapping[int, Port]) -> Group:
        rows = flat.spans(map(flat.width, live.values()))
        columns = flat.spans(flat.width(own.port) for own in stepped)
        blocks = tuple(
            (
                row.start,
                column.start,
                own.patterns[index] if own.patterns else (len(row), len(column)),
            )
            for own, column in zip(stepped, columns, strict=True)
            for index, row in zip(live, rows, strict=True)
        )
        keeper = next((block for *_, block in blocks if isinstance(block, Pattern)), None)
        if keeper is None or len(blocks) == 1:
            return cls(stepped, keeper)
        return cls(stepped, keeper.with_blocks((rows[-1].stop, columns[-1].stop), blocks))

    @property
    def ports(self) -> list[Port]:
        return [own.port for own in self.stepped]

    @property
    def width(self) -> int:
        return sum(map(flat.width, self.ports))

    @property
    def colouring(self) -> Colouring | None:
        return self.pattern.colouring() if self.pattern else None

    @property
    def columns(self) -> int:
        return self.colouring.count if self.colouring else self.width


def grouped(
    stepped: Sequence[SteppedOperand],
    live: Mapping[int, Port],
    key: Callable[[SteppedOperand], Hashable] = lambda own: None,
) -> list[Group]:
    """Operands with different keys are kept apart. Empty ones are left out."""
    height, members = sum(map(flat.width, live.values())), collections.defaultdict(list)
    dense = sum(flat.width(own.port) for own in stepped if not own.patterns)
    for own in stepped:
        if flat.width(own.port) and height:
            members[key(own), dense * height > _MOST_JOINED and not own.patterns].append(own)
    return [Group.of(own, live) for own in members.values()]


def check_columns(name: str, stepped: Sequence[SteppedOperand], live: Mapping[int, Port]) -> None:
    if sum(flat.width(own.port) for own in stepped) <= _MOST_COLUMNS:
        return
    if (columns := sum(group.columns for group in grouped(stepped, live))) > _MOST_COLUMNS:
        largest = max(stepped, key=lambda own: flat.width(own.port)).port
        raise ValueError(
            f"{name}.def_finite_difference: reverse mode in {largest.name}, of shape "
            f"{largest.shape}, needs {columns:,} columns of the Jacobian, each at least one call, "
            f"and the limit is {_MOST_COLUMNS:,}. Give its sparsity, or an exact rule: def_vjp, "
            "def_transpose or def_value_and_jacobian. If it is a constant, put it in "
            "nondiff_argnames."
        )
