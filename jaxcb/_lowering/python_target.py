"""The part of a plan that says how to call a Python function."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxcb import _core
from jaxcb._core import Recipe, RecipeKind
from jaxcb._model import nodes
from jaxcb._model.functions import PythonFunction
from jaxcb._model.nodes import Group, Node, Operand, Output, Static, WeakStatic
from jaxcb._model.operation import Call, TakesResidual
from jaxcb._runtime.hooks import Hooks
from jaxcb._runtime.invocation import Invocation
from jaxcb._runtime.libraries import library_for
from jaxcb._runtime.ticketing import Ticketing
from jaxcb.host.library import Library


def needs_invoke_hook(call: Call, invocation: Invocation) -> bool:
    # The handler can copy an operand, but it cannot copy a result back.
    copies_back = max(invocation.copied, default=-1) >= len(call.operands)
    return bool(copies_back or call.callee.nan_on or call.callee.progress)


def ensemble_target(call: Call, hooks: Hooks, platform: str) -> _core.PythonTarget:
    callee = call.callee
    is_numpy = platform == "cpu" and callee.arrays in ("auto", "numpy")
    if not (is_numpy and isinstance(callee.function, PythonFunction)):
        raise TypeError(
            f"{call}: it inherits an executor, which runs only Python functions of NumPy arrays. "
            "Declare this one with executor=None."
        )
    hooks.library = Library()
    hooks.ticketing = Ticketing(call, hooks.library, on_gpu=False)
    return _core.PythonTarget(
        function=callee.function.target,
        weak=callee.function.is_weak,
        arguments=[],
        keywords=(),
        library=Library.for_handler,
        returns_result=False,
        returned=None,
        enter_scope=hooks.enter_scope if callee.progress else None,
        through_hook=True,
        # An executor may run a task at once, which enters the handler again on this thread.
        calls_jax=True,
    )


def python_target(
    call: Call, hooks: Hooks, seen_batches: Sequence[tuple[int, ...]]
) -> _core.PythonTarget:
    callee, on_device = call.callee, hooks.platform != "cpu"
    assert isinstance(callee.function, PythonFunction)
    library = library_for(call.at_compute_precision(), callee.function, hooks.platform)
    invocation = Invocation(call, library, seen_batches, on_device=on_device)
    hooks.library, hooks.invocation, returns = library, invocation, invocation.returns
    hooks.ticketing = hooks.ticketing or Ticketing(call, library, on_gpu=on_device)
    needs_library = bool(call.residual or callee.nan_on or invocation.copied)
    if needs_library and not library.can_copy:
        raise TypeError(
            f"{call}: with arrays='dlpack' on CUDA, jaxcb has no library to read or copy arrays "
            "with, as copy_inputs, nan_on and residuals need. Use arrays='auto'."
        )

    def recipe(node: Node) -> Recipe:
        if isinstance(node, WeakStatic):
            return Recipe(RecipeKind.WEAK_CONSTANT, node.reference)
        if isinstance(node, Static):
            return Recipe(RecipeKind.CONSTANT, node.value)
        if isinstance(node, Operand | Output):
            port = call.port_of(node)
            if port in invocation.copied:
                return Recipe(RecipeKind.COPY, library.copy, port)
            return Recipe(RecipeKind.PORT, port=port)
        children = [recipe(child) for child in node.children]
        if isinstance(node, Group):
            return Recipe(RecipeKind.TUPLE, node.tuple_type, children=children)
        list_leaves = jax.tree_util.tree_leaves if returns.is_watched(node) else None
        return Recipe(RecipeKind.TREE, node.treedef.unflatten, 0, children, list_leaves)

    # A part of the returned value may be a view of a result that takes over an operand's memory.
    is_apart = all(port.donor is None for port in call.results)
    can_store = returns.expected and (
        is_apart or (isinstance(call.out, Output) and library.xp is np)
    )
    enter_scope = library.enter_scope if library.needs_scope else None
    function = invocation.function.target
    arguments = [recipe(node) for node in (*invocation.positional, *invocation.keywords.values())]
    if isinstance(call.residual, TakesResidual):
        function = functools.partial(invocation.as_rule, hooks.ticketing)
        operands = [Recipe(RecipeKind.PORT, port=index) for index in range(len(call.operands))]
        arguments.insert(0, Recipe(RecipeKind.TUPLE, tuple, children=operands))
    elif call.residual is not None:
        function = functools.partial(invocation.as_forward, hooks.ticketing)
        arguments.insert(0, recipe(Output(len(call.results) - 1)))
    return _core.PythonTarget(
        function=function,
        weak=invocation.function.is_weak and call.residual is None,
        arguments=arguments,
        keywords=tuple(map(sys.intern, invocation.keywords)),
        library=library.for_handler,
        returns_result=returns.expected,
        returned=_destination(call, call.out) if can_store and call.out else None,
        enter_scope=hooks.enter_scope if callee.calls_jax or callee.progress else enter_scope,
        through_hook=needs_invoke_hook(call, invocation),
        calls_jax=call.callee.calls_jax,
    )


def _destination(call: Call, node: Node) -> Recipe:
    """Where the handler copies the parts of a returned value."""
    if isinstance(node, Output) and call.results[node.index].wanted:
        return Recipe(RecipeKind.PORT, port=call.port_of(node))
    if not isinstance(node, Group | nodes.Tree):
        return Recipe(RecipeKind.CONSTANT)
    children = [_destination(call, child) for child in node.children]
    if isinstance(node, Group):
        return Recipe(RecipeKind.TUPLE, children=children)
    return Recipe(RecipeKind.TREE, functools.partial(_leaves_if, node.treedef), 0, children)


def _leaves_if(treedef: Any, value: Any) -> list[Any] | None:
    leaves, found = jax.tree_util.default_registry.flatten(value)
    return leaves if found == treedef else None
