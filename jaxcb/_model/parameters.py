"""The parameters of a user's function, and how options and calls refer to them."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter
from typing import Any, TypeAlias, TypeVar

from jaxcb._model import cupy_functions

T = TypeVar("T")

#: How an option names an argument. A position is kept only for an item of `*args`.
Label: TypeAlias = str | int
Selection: TypeAlias = str | int | Sequence[str | int]

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)

ANY_ARGUMENTS = inspect.Signature(
    [Parameter("args", Parameter.VAR_POSITIONAL), Parameter("kwargs", Parameter.VAR_KEYWORD)]
)


def is_ufunc(function: object) -> bool:
    """NumPy's, or one like it: CuPy's, or Numba's."""
    if own := cupy_functions.describe(function):
        return own.is_elementwise
    return all(isinstance(getattr(function, name, None), int) for name in ("nin", "nout"))


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    if own := cupy_functions.describe(function):
        return own.signature()
    if is_ufunc(function):
        names = cupy_functions.numbered("x", function.nin)  # type: ignore[attr-defined]
        inputs = [Parameter(name, Parameter.POSITIONAL_ONLY) for name in names]
        return inspect.Signature([*inputs, Parameter("out", Parameter.KEYWORD_ONLY, default=None)])
    try:
        return inspect.signature(function)
    except ValueError:  # Many compiled functions publish none.
        return ANY_ARGUMENTS


class Parameters:
    def __init__(self, signature: inspect.Signature) -> None:
        self.signature = signature
        self.named = {p.name: p for p in signature.parameters.values() if p.kind not in _VARIADIC}
        self.takes_out = "out" in self.named
        self.requires_out = self.takes_out and self.named["out"].default is Parameter.empty

        visible = [p for p in signature.parameters.values() if p is not self.named.get("out")]
        #: What callers see: no `out`.
        self.public = inspect.Signature(visible)
        self.positional = [p.name for p in visible if p.kind in _POSITIONAL]
        variadic = {p.kind: p.name for p in visible if p.kind in _VARIADIC}
        self.rest = variadic.get(Parameter.VAR_POSITIONAL)
        self.rest_keywords = variadic.get(Parameter.VAR_KEYWORD)

    def labels(self, where: int | str) -> tuple[Label, ...]:
        """Every label that selects the argument given at a position or by a keyword."""
        if isinstance(where, str):
            is_extra = self.rest_keywords is not None and where not in self.named
            return (where, self.rest_keywords) if is_extra and self.rest_keywords else (where,)
        if where < len(self.positional):
            return (self.positional[where],)
        return (where, self.rest) if self.rest else (where,)

    def resolve(self, owner: str, option: str, selection: Selection | None) -> tuple[Label, ...]:
        """Checks an option that selects arguments."""
        if selection is None:
            return ()
        items = selection if isinstance(selection, tuple | list) else [selection]
        labels = tuple(self._resolve_one(owner, option, item) for item in items)
        if len(set(labels)) < len(labels):
            raise ValueError(f"{owner}: {option}={selection!r} repeats an argument. Name it once.")
        return labels

    def _resolve_one(self, owner: str, option: str, item: object) -> Label:
        if isinstance(item, str):
            if item in self.public.parameters or (self.rest_keywords and item != "out"):
                return item
        elif isinstance(item, int) and not isinstance(item, bool):
            if (0 if self.rest else -len(self.positional)) <= item < len(self.positional):
                return self.positional[item]
            if self.rest and item >= 0:
                return item
        else:
            raise TypeError(
                f"{owner}: {option} got {item!r}. Give a parameter's name or position, or a "
                "tuple of them."
            )
        raise ValueError(
            f"{owner}: {option} names {item!r}, which is not one of its parameters. Choose from "
            f"({', '.join(self.public.parameters)})."
        )


def arrange(
    signature: inspect.Signature, positional: Sequence[T], keywords: Mapping[str, T]
) -> tuple[list[T], dict[str, T]]:
    """Fits values to a signature, with the positional ones flowing around the named ones.

    Raises TypeError if they do not fit.
    """
    remaining, named = list(positional), dict(keywords)
    arranged = []
    for parameter in signature.parameters.values():
        if parameter.kind not in _POSITIONAL:
            break
        if parameter.name in named and (remaining or parameter.kind is Parameter.POSITIONAL_ONLY):
            arranged.append(named.pop(parameter.name))
        elif remaining:
            arranged.append(remaining.pop(0))
        else:
            break
    arranged += remaining
    signature.bind(*arranged, **named)
    return arranged, named
