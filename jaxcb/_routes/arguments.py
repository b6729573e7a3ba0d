"""The arguments of a Python function, as templates from which the handler builds them."""

from __future__ import annotations

from collections.abc import Callable

import jax

from jaxcb._core import Template, TemplateKind
from jaxcb._model import nodes
from jaxcb._model.functions import PythonFunction
from jaxcb._model.nodes import Group, Node, Operand, Output, Slot, Static, WeakStatic
from jaxcb._model.operation import Call
from jaxcb.host.library import Library


class Arguments:
    """A call's arguments, in the places where its function takes them."""

    def __init__(self, call: Call, library: Library) -> None:
        function = call.callee.function
        assert isinstance(function, PythonFunction)
        positional, keywords = call.arrange(function.parameters)
        if function.spreads_out and "out" in keywords:
            positional += nodes.leaves(keywords.pop("out"))
            function = PythonFunction(library.own_version(function.get()))
        if function.is_plain:
            # Python matches keywords to parameters anew on each call.
            bound = function.parameters.signature.bind(*positional, **keywords)
            positional, keywords = list(bound.args), bound.kwargs
        self.function, self.positional, self.keywords = function, positional, keywords
        self.nodes: list[Node] = [*positional, *keywords.values()]
        #: The ports whose arrays are private and writable.
        self.copied = _copied_ports(call)


def template(
    node: Node,
    array: Callable[[Slot], Template],
    is_watched: Callable[[Node], bool] = lambda node: False,
) -> Template:
    """The handler looks for rebound results in the trees that are watched."""
    if isinstance(node, WeakStatic):
        return Template(TemplateKind.WEAK_CONSTANT, node.reference)
    if isinstance(node, Static):
        return Template(TemplateKind.CONSTANT, node.value)
    if isinstance(node, Operand | Output):
        return array(node)
    children = [template(child, array, is_watched) for child in node.children]
    if isinstance(node, Group):
        return Template(TemplateKind.TUPLE, node.tuple_type, children=children)
    list_leaves = jax.tree_util.tree_leaves if is_watched(node) else None
    return Template(TemplateKind.TREE, node.treedef.unflatten, 0, children, list_leaves)


def _copied_ports(call: Call) -> frozenset[int]:
    return frozenset(
        call.port_of(slot)
        for slot in nodes.leaves(call.argument_nodes)
        if call.callee.copies_inputs or call.operands[call.operand_of(slot)].copied
    )
