"""The route to the inner loop of a NumPy ufunc, which the handler calls with no Python."""

from __future__ import annotations

import dataclasses
import sys

import numpy as np

from jaxcb import _core
from jaxcb._model.nodes import Operand
from jaxcb._routes.route import CallSite, Route


def ufunc_route(site: CallSite, through_python: Route) -> Route | None:
    """None unless a call from Python would run one loop, with no conversion."""
    call, ufunc = site.as_seen, site.call.callee.function.get()
    if type(ufunc) is not np.ufunc or ufunc.signature is not None:
        return None
    ports = (*call.operands, *call.results)
    is_plain = call.positional == tuple(map(Operand, range(ufunc.nin))) and not call.keywords
    # A loop that fails is run again from Python, which an overwritten input would not allow.
    is_unfit = any(port.shape or port.donor is not None for port in ports)
    if not is_plain or is_unfit or len(ports) != ufunc.nargs or call.callee.has_side_effect:
        return None
    given = tuple(port.dtype for port in ports)
    try:
        if ufunc.resolve_dtypes((*given[: ufunc.nin], *[None] * ufunc.nout)) != given:
            return None
    except TypeError:
        return None
    for index, codes in enumerate(ufunc.types):
        if tuple(map(np.dtype, codes.replace("->", ""))) == given:
            loop = _core.ufunc_route(ufunc, index, _may_use_threads, through_python.for_handler)
            return dataclasses.replace(through_python, for_handler=loop) if loop else None
    return None


def _may_use_threads() -> bool:
    """SciPy's loops read their error settings from the thread that runs them."""
    special = sys.modules.get("scipy.special")
    if special is None:
        return True
    return all(action == "ignore" for kind, action in special.geterr().items() if kind != "memory")
