"""Lowers a driver to a call of its own, inside which the operations that it drives are nested."""

from __future__ import annotations

import ctypes
import dataclasses
import math
import traceback
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxcb import _core
from jaxcb._lowering import via_host
from jaxcb._lowering.nested import NestedCalls, calls_within
from jaxcb._model.functions import PythonFunction
from jaxcb._model.operation import Call, Callee, Driver, DriverRequest, HostArray, Port
from jaxcb._routes import python, wrappers
from jaxcb._routes.route import CallSite, Route
from jaxcb.host.library import Library

#: Stands where a callee has its function. The route has the real one.
_DRIVE = PythonFunction(Driver.drive)


def call_of(driver: Driver, avals: Sequence[Any], batch_rank: int, platform: str) -> Call:
    """The call that runs a driver.

    On an accelerator it goes through the host, unless one of the calls within it needs the stream.
    """
    operands = tuple(Port("an operand", aval.shape[batch_rank:], aval.dtype) for aval in avals)
    calls = [*calls_within(driver, operands, platform)]
    is_on_host = bool(calls) and all(via_host.is_needed(call, platform) for call in calls)
    callee = Callee(
        name=driver.callee.name,
        function=_DRIVE,
        arrays="numpy" if is_on_host else "dlpack",
        vmap_method="expand_dims",
        compute_dtype=None,
        zero_out=False,
        locks=(),
        sharding=driver.callee.sharding,
    )
    results = tuple(Port(port.name, port.shape, port.dtype) for port in driver.results)
    return Call(callee, operands, results, (), (), None, x64=True, driver=driver)


def driver_route(site: CallSite, platform: str) -> Route:
    call, nested = site.call, NestedCalls(site, platform)
    driver, is_on_host = call.driver, site.platform == "cpu"
    assert driver is not None

    def drive() -> None:
        read = _view if is_on_host else _copy
        operands = [read(index, port) for index, port in enumerate(call.operands)]
        results = driver.drive(operands, DriverRequest(site.batch_rank), nested.evaluate)
        for index, (port, result) in enumerate(
            zip(call.results, results, strict=True), len(operands)
        ):
            shape = _core.port_shape(index)
            target = _view(index, port) if is_on_host else np.empty(shape, port.dtype)
            with np.errstate(all="ignore"):
                target[...] = result
            if not is_on_host:
                _core.fill_port(index, target.tobytes())

    def run_batch() -> object:
        try:
            drive()
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # They have views of XLA's memory.
            raise
        return wrappers.SETTLED

    wrapped = wrappers.Wrapped(PythonFunction(run_batch))
    route = python.route_to(site, wrapped, None, Library(), None)
    return dataclasses.replace(route, is_current=nested.is_current)


def _view(index: int, port: Port) -> HostArray:
    shape = _core.port_shape(index)
    if not (size := math.prod(shape) * port.dtype.itemsize):
        return np.empty(shape, port.dtype)
    memory: Any = (ctypes.c_char * size).from_address(_core.port_address(index))
    return np.frombuffer(memory, port.dtype).reshape(shape)


def _copy(index: int, port: Port) -> HostArray:
    return np.frombuffer(_core.read_port(index), port.dtype).reshape(_core.port_shape(index))
