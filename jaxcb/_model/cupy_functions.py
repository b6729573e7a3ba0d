"""CuPy's ufuncs, `ElementwiseKernel`s and `ReductionKernel`s, as read without importing CuPy."""

from __future__ import annotations

import inspect
import keyword
import re
from collections.abc import Sequence
from dataclasses import dataclass
from inspect import Parameter
from typing import Any

from jaxcb._model.gufunc import Shape

#: The names by which a kernel's code learns where in the arrays it is.
_POSITION = re.compile(r"\b(i|_[ijJ]|_\w*ind|_raw_\w+|(thread|block)Idx|(block|grid)Dim)\b")
_MACRO = re.compile(r"#\s*define(?:.*\\\n)*.*")


@dataclass(frozen=True)
class CuPyFunction:
    target: Any
    #: CuPy's descriptions of the inputs and then the outputs. A ufunc has none.
    parameters: tuple[Any, ...]
    reduces: bool
    #: Whether it indexes its arrays itself, so that one launch for a batch would mix the elements.
    uses_positions: bool

    @property
    def is_elementwise(self) -> bool:
        return not (self.reduces or self.uses_positions)

    @property
    def names(self) -> list[str]:
        """Of the inputs and then the outputs."""
        if not self.parameters:
            return [*numbered("x", self.target.nin), *numbered("y", self.target.nout)]
        names = (parameter.name for parameter in self.parameters)
        return [name + "_" * (name == "out" or keyword.iskeyword(name)) for name in names]

    @property
    def options(self) -> dict[str, Any]:
        """The keywords of a launch that a caller may give, with their defaults."""
        known: dict[str, Any] = {"size": -1} if self.uses_positions else {}
        if self.reduces:
            known = {"axis": None, "keepdims": False}
        return {name: default for name, default in known.items() if name not in self.names}

    def signature(self, *, takes_outputs: bool = False) -> inspect.Signature:
        names = self.names if takes_outputs else self.names[: self.target.nin]
        keywords = self.options | {"out": None}
        return inspect.Signature(
            [Parameter(name, Parameter.POSITIONAL_ONLY) for name in names]
            + [Parameter(k, Parameter.KEYWORD_ONLY, default=v) for k, v in keywords.items()]
        )

    def looped(self, shapes: Sequence[Shape]) -> list[Shape]:
        """Those of the inputs' shapes that CuPy broadcasts."""
        pairs = zip(shapes, self.parameters[: self.target.nin], strict=False)
        return [shape for shape, parameter in pairs if not parameter.raw]


def numbered(name: str, count: int) -> list[str]:
    return [name] if count == 1 else [f"{name}{i + 1}" for i in range(count)]


def describe(function: Any) -> CuPyFunction | None:
    kinds = {kind.__name__ for kind in type(function).__mro__ if kind.__module__[:5] == "cupy."}
    if "ufunc" in kinds:
        return CuPyFunction(function, (), reduces=False, uses_positions=False)
    if "ElementwiseKernel" in kinds:
        code = [function.operation, *map(str, function.kwargs.values())]
    elif "ReductionKernel" in kinds:
        code = [function.map_expr, function.reduce_expr, function.post_map_expr]
    else:
        return None
    parameters = (*function.in_params, *function.out_params)
    code += _MACRO.findall(function.preamble)
    uses_positions = any(p.raw for p in parameters) or any(map(_POSITION.search, code))
    return CuPyFunction(function, parameters, "ReductionKernel" in kinds, uses_positions)
