"""An argument's `sparsity`, cut up to suit the arrays of one call."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from jaxcb._autodiff import flat
from jaxcb._differences.numerics.sparsity import Pattern
from jaxcb._model import nodes
from jaxcb._tracing.arguments import Argument
from jaxcb._tracing.origin import TracedCall


def by_result(call: TracedCall, whole: Pattern, operand: int) -> tuple[Pattern, ...]:
    """The pattern of each of the call's results in one operand."""
    argument = call.origin.owners([operand])[0][0]
    order = [leaf.index for leaf in nodes.leaves(call.origin.returned)]
    spans = flat.spans(math.prod(call.results[index].shape) for index in order)
    rows, columns = dict(zip(order, spans, strict=True)), _columns(call, argument)
    shape = sum(map(len, rows.values())), sum(map(len, columns.values()))
    if whole.shape != shape:
        raise ValueError(
            f"{call}.def_finite_difference: sparsity has shape {whole.shape}, and the Jacobian in "
            f"{argument.name} has {shape}: the size of the result, and that of the argument. Give "
            "each argument its own pattern, in a dict by name."
        )
    parts = flat.parts(call.operands[operand])
    return tuple(
        whole.block(rows[index], columns[operand], flat.parts(port), parts)
        for index, port in enumerate(call.results)
    )


def by_cotangent(
    call: TracedCall,
    pattern_of: Callable[[Argument], Pattern | None],
    cotangents: Sequence[int],
    operand: int,
) -> tuple[Pattern, ...] | None:
    """The same for some operands' cotangents: one depends on an input that shares a result."""
    owners = {i: a for a, own in call.origin.owners([*cotangents, operand]) for i in own}
    patterns, right = [], pattern_of(owners[operand])
    columns, parts = _columns(call, owners[operand])[operand], flat.parts(call.operands[operand])
    for index in cotangents:
        left = pattern_of(owners[index])
        shared = left.sharing_a_row(right) if left and right else None
        if shared is None:
            return None
        rows = _columns(call, owners[index])[index]
        patterns.append(shared.block(rows, columns, flat.parts(call.operands[index]), parts))
    return tuple(patterns)


def _columns(call: TracedCall, argument: Argument) -> dict[int, range]:
    sizes = (math.prod(call.operands[index].shape) for index in argument.operands)
    return dict(zip(argument.operands, flat.spans(sizes), strict=True))
