"""The same call on complex arrays, whose results' imaginary parts are the changes."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence

import numpy as np

from jaxcb._autodiff import flat
from jaxcb._base import dtypes
from jaxcb._model.native_function import NativeFunction
from jaxcb._model.operation import Call, Callee, Port

_OTHERWISE = 'use method="central"'


def check_callee(name: str, callee: Callee) -> None:
    functions = [callee.function, *(code.function for _, code in callee.platform_functions)]
    if any(isinstance(function, NativeFunction) for function in functions):
        raise TypeError(
            f'{name}: method="complex" passes complex arrays, and a C function has fixed types. '
            f"Wrap its complex version in a Python function, or {_OTHERWISE}."
        )


def check_real(name: str, ports: Sequence[Port]) -> None:
    for port in ports:
        if dtypes.is_complex(port.dtype):
            raise TypeError(
                f'{name}: method="complex" is for real arguments and results, and {port.name} is '
                f"{port.dtype}. Keep the real and imaginary parts apart, or {_OTHERWISE}."
            )


def on_complex(call: Call, operands: Collection[int], live: Collection[int]) -> Call:
    """Every floating result is complex, and those that are `live` have to be returned so."""

    def widened(port: Port) -> Port:
        dtype = np.result_type(flat.dtype_for([port]), np.complex64)
        return dataclasses.replace(port, dtype=dtype) if port.is_inexact else port

    changed = {*operands, *(port.donor for port in call.results)}
    return dataclasses.replace(
        call.without_origin(),
        operands=tuple(widened(p) if i in changed else p for i, p in enumerate(call.operands)),
        results=tuple(
            dataclasses.replace(widened(port), refuses_real=index in live)
            for index, port in enumerate(call.results)
        ),
    )
