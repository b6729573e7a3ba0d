"""The route to a Python function. `nan_on`, residuals and `progress` are wrappers around it."""

from __future__ import annotations

import contextlib
import functools
import math
import sys
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxcb import _core
from jaxcb._base import _compat, thread_owned
from jaxcb._base._compat import SideClient
from jaxcb._core import Template, TemplateKind
from jaxcb._model import nodes
from jaxcb._model.functions import PythonFunction
from jaxcb._model.nodes import Group, Node, Output, Slot
from jaxcb._model.operation import AUTOGRAD, Call
from jaxcb._residuals.calls import TakesResidual
from jaxcb._routes import numba_kernel, wrappers
from jaxcb._routes.arguments import Arguments, template
from jaxcb._routes.progress import Progress
from jaxcb._routes.route import CallSite, Route
from jaxcb._safety import lifetime
from jaxcb._safety.returned_values import ReturnedValues
from jaxcb.device.libraries import library_for
from jaxcb.host.library import Library


def python_route(site: CallSite) -> Route:
    call, callee = site.call, site.call.callee
    assert isinstance(callee.function, PythonFunction)
    library = library_for(site.as_seen, callee.function, site.platform)
    arguments = Arguments(call, library)
    if (call.residual or callee.nan_on or arguments.copied) and not library.can_copy:
        raise TypeError(
            f"{call}: with arrays='dlpack' on CUDA, jaxcb has no library to read or copy arrays "
            "with, as copy_inputs, nan_on and residuals need. Use arrays='auto'."
        )
    numba_kernel.refuse_fractions(site)
    progress = Progress(str(call)) if callee.progress else None
    wrapped = wrappers.wrap(site, arguments.function, library, progress)
    return route_to(site, wrapped, arguments, library, progress)


def route_to(
    site: CallSite,
    wrapped: wrappers.Wrapped,
    arguments: Arguments | None,
    library: Library,
    progress: Progress | None,
) -> Route:
    """With no arguments, the function finds the buffers itself, and returns `wrappers.SETTLED`."""
    call, callee = site.call, site.call.callee
    given, copied = (arguments.nodes, arguments.copied) if arguments else ([], frozenset())
    returns = ReturnedValues(call, given, library, on_device=site.platform != "cpu")
    ports = range(len(call.operands) + len(call.results))
    # A part of the returned value may be a view of a result that takes over an operand's memory.
    is_apart = all(port.donor is None for port in call.results)
    can_store = is_apart or (isinstance(call.out, Output) and library.xp is np)
    enter_scope = functools.partial(_enter_scope, site, library, progress)
    own_scope: Any = library.enter_scope if library.needs_scope else None
    if site.fills_pool and arguments:
        own_scope = enter_scope if own_scope else lambda device, stream: SideClient().__enter__()

    def array(slot: Slot) -> Template:
        return Template(TemplateKind.PORT, port=call.port_of(slot))

    for_handler = _core.PythonRoute(
        before_call=wrapped.before_call,
        function=wrapped.function.target,
        weak=wrapped.function.is_weak,
        arguments=[template(node, array, returns.is_watched) for node in given],
        keywords=tuple(map(sys.intern, arguments.keywords if arguments else ())),
        library=library.for_handler,
        copied=[port in copied or _may_be_misaligned(site, library, port) for port in ports],
        copy=library.copy,
        protect=library.protect,
        copy_back=returns.copy_back,
        returns_result=call.returns_result,
        returned=_destination(call, call.out) if can_store and call.out else None,
        settled=wrappers.SETTLED,
        finish=returns.accept,
        refuse_moved=returns.refuse_moved,
        enter_scope=enter_scope if callee.calls_jax or progress else own_scope,
        enter_debug_scope=functools.partial(enter_scope, is_debugging=True),
        free_views=lambda: lifetime.free_views(_core.has_held_views) and library.can_copy,
        release_waiting=thread_owned.release_waiting,
    )
    if arguments is None:
        # An executor may run a task at once, on this thread.
        return Route(for_handler, library, frozenset(ports), writes_results=True, may_nest=True)
    assert isinstance(callee.function, PythonFunction)
    is_ufunc = callee.function.is_elementwise_ufunc
    return Route(
        for_handler,
        library,
        unused=_unused_operands(call, given),
        safe=frozenset(ports) if is_ufunc else copied | _watched_by_torch(call),
        writes_results=call.returns_result or is_ufunc or callee.arrays == AUTOGRAD,
        checks_stores=type(library) is Library and not call.returns_result,
        may_nest=callee.calls_jax,
    )


def _unused_operands(call: Call, given: Sequence[Node]) -> frozenset[int]:
    used = {call.port_of(slot) for slot in nodes.leaves(Group(tuple(given)))}
    used.update(call.residual.primals if isinstance(call.residual, TakesResidual) else ())
    return frozenset(range(len(call.operands))) - used


def _may_be_misaligned(site: CallSite, library: Library, index: int) -> bool:
    """cuFFT wants real data aligned as complex, and CuPy's FFTs of several axes pass it as it is.

    Every second element of a batch is not, if its size is odd.
    """
    call = site.as_seen
    port = (*call.operands, *call.results)[index]
    is_kernel = getattr(call.callee.function, "spreads_out", False)
    if is_kernel or not (library.needs_aligned_reals and site.loop_rank):
        return False
    has_values = index < len(call.operands) or port.donor is not None
    is_odd = len(port.shape) > 1 and math.prod(port.shape) % 2 == 1
    return has_values and is_odd and port.dtype.kind == "f"


def _watched_by_torch(call: Call) -> frozenset[int]:
    """`torch_callback` guards its primals itself. An audit would hold the weights once more."""
    if not (call.callee.arrays == AUTOGRAD and call.residual):
        return frozenset()
    if isinstance(call.residual, TakesResidual):
        return frozenset(call.residual.primals)
    return frozenset(range(len(call.operands)))


def _enter_scope(
    site: CallSite,
    library: Library,
    progress: Progress | None,
    device_id: int,
    stream: int,
    is_debugging: bool = False,
) -> contextlib.ExitStack:
    call = site.call
    with contextlib.ExitStack() as stack:
        if scope := library.enter_scope(device_id, stream):
            stack.push(scope)
        if progress:
            stack.enter_context(progress.watching())
        if call.callee.calls_jax:
            stack.enter_context(jax.set_mesh(None))
            stack.enter_context(jax.enable_x64(call.x64))
        elif is_debugging and not call.driver:
            stack.enter_context(_compat.forbidding_jax())
        if call.callee.calls_jax or (site.fills_pool and not is_debugging):
            stack.enter_context(SideClient(moves_arrays=site.fills_pool))
        return stack.pop_all()


def _destination(call: Call, node: Node) -> Template:
    """Where the handler copies the parts of a returned value."""
    if isinstance(node, Output) and call.results[node.index].wanted:
        return Template(TemplateKind.PORT, port=call.port_of(node))
    if not isinstance(node, Group | nodes.Tree):
        return Template(TemplateKind.CONSTANT)
    children = [_destination(call, child) for child in node.children]
    if isinstance(node, Group):
        return Template(TemplateKind.TUPLE, children=children)
    return Template(TemplateKind.TREE, functools.partial(_leaves_if, node.treedef), 0, children)


def _leaves_if(treedef: Any, value: Any) -> list[Any] | None:
    leaves, found = jax.tree_util.default_registry.flatten(value)
    return leaves if found == treedef else None
