"""Calls of a callback outside every transformation."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeAlias

import jax

from jaxcb._base.cache import Cache
from jaxcb._core import finished_frames
from jaxcb._model import nodes
from jaxcb._model.functions import PythonFunction
from jaxcb._model.nodes import Static
from jaxcb._primitive.programs import Program, compile_program, keep_while_queued
from jaxcb._tracing import arguments
from jaxcb._tracing.declaration import Declaration, has_type
from jaxcb._tracing.trace import trace_call

#: Values by the position or the keyword that they were given at.
Statics: TypeAlias = Sequence[tuple[int | str, Static]]


class EagerCalls:
    """Runs a declaration on concrete arguments. It does not keep the function alive."""

    def __init__(self, declaration: Declaration) -> None:
        self._declaration = declaration.weakened()
        self._adapt, self._programs = declaration.adapt, Cache()
        self._program = None if declaration.static else _program(self._declaration, ())
        #: The others may also check the range of a Python integer, in a call of its own.
        self._has_one_call = isinstance(declaration.callee.function, PythonFunction) and not (
            declaration.ufunc or declaration.cupy
        )
        self._static_places: dict[Hashable, list[int | str]] = {}

    def run(self, owner: object, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """`owner` keeps the function alive."""
        if self._adapt is not None:
            args, kwargs = self._adapt(self._declaration, args, kwargs)
        try:
            if self._program is not None:
                before = finished_frames()
                outputs = self._program(*args, **kwargs)
                # A call that has run on this thread is not queued, which is dearer to ask of JAX.
                if self._has_one_call and finished_frames() > before and type(outputs) is not tuple:
                    return outputs
            else:
                outputs = self._run_with_statics(args, kwargs)
        except (TypeError, OverflowError):
            # If jit refused an argument, this says which, in the function's terms.
            try:
                arguments.flatten(self._declaration, args, kwargs)
            except TypeError as explained:
                raise explained from None
            raise
        return keep_while_queued((owner, args, kwargs) if self._program is None else owner, outputs)

    def _run_with_statics(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        form = (len(args), *kwargs)
        places = self._static_places.get(form)
        if places is None:
            static, labels = set(self._declaration.static), self._declaration.parameters.labels
            given: list[int | str] = [*range(len(args)), *kwargs]
            places = [place for place in given if not static.isdisjoint(labels(place))]
            self._static_places[form] = places
        if self._declaration.receiver:
            is_static, labels = self._declaration.is_static, self._declaration.parameters.labels
            places = [p for p in places if is_static(labels(p), _at(args, kwargs, p))]
        values = [_at(args, kwargs, place) for place in places]
        statics = tuple(zip(places, map(nodes.weak_static, values), strict=True))
        program = self._programs.get(
            statics,
            lambda: _program(self._declaration, statics),
            is_plain=all(map(nodes.is_plain, values)),
        )
        args, kwargs = _replace(args, kwargs, [(place, None) for place in places])
        return program(*args, **kwargs)


class _Reshaping:
    """A program for a declaration whose result is a function's answer, and so can change."""

    def __init__(self, declaration: Declaration, statics: Statics) -> None:
        self._declaration, self._statics = declaration, statics
        self._by_types = Cache()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        leaves, treedef = jax.tree.flatten((args, kwargs))
        # Each entry is a question that the function was asked, and a program for each answer.
        questions, by_answer = self._by_types.get(
            (treedef, *map(jax.typeof, leaves)), lambda: ([], Cache())
        )
        if not questions:
            questions.append(self._question(args, kwargs))
        answer = questions[0]()
        found, structure = jax.tree.flatten(answer, is_leaf=has_type)
        key = (structure, *((tuple(t.shape), t.dtype) if has_type(t) else repr(t) for t in found))
        program = by_answer.get(
            key, lambda: _fixed_program(self._declaration, self._statics), is_plain=False
        )
        return program(*args, **kwargs)

    def _question(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Callable[[], Any]:
        function, statics, asked = self._declaration.result_shape_dtypes, self._statics, []

        @functools.wraps(function)
        def recording(*args: Any, **kwargs: Any) -> Any:
            # The question must not keep a static object alive either.
            known = {id(static.value): static for _, static in statics}
            positional = [known.get(id(value)) or Static(value) for value in args]
            named = {name: known.get(id(v)) or Static(v) for name, v in kwargs.items()}
            asked.append(
                lambda: function(
                    *(static.value for static in positional),
                    **{name: static.value for name, static in named.items()},
                )
            )
            return asked[0]()

        declaration = dataclasses.replace(self._declaration, result_shape_dtypes=recording)
        _fixed_program(declaration, self._statics).trace(*args, **kwargs)  # type: ignore[attr-defined]
        return asked[0]


def _program(declaration: Declaration, statics: Statics) -> Program:
    can_change = callable(declaration.result_shape_dtypes)
    return (_Reshaping if can_change else _fixed_program)(declaration, statics)


def _fixed_program(declaration: Declaration, statics: Statics) -> Program:
    return compile_program(
        declaration.name,
        lambda *args, **kwargs: trace_call(declaration, None, *_replace(args, kwargs, statics)),
    )


def _at(args: Sequence[Any], kwargs: Mapping[str, Any], place: int | str) -> Any:
    return args[place] if isinstance(place, int) else kwargs[place]


def _replace(
    args: Sequence[Any], kwargs: Mapping[str, Any], changes: Sequence[tuple[int | str, Any]]
) -> tuple[list[Any], dict[str, Any]]:
    args, kwargs = list(args), dict(kwargs)
    for place, value in changes:
        if isinstance(place, int):
            args[place] = value
        else:
            kwargs[place] = value
    return args, kwargs
