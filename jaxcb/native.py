"""`native_callback`: a C function, called by the handler with no Python and no GIL."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Unpack

import jax
import numpy as np

from jaxcb._base.dtypes import allows_wide, canonical
from jaxcb._model import pointers
from jaxcb._model.native_function import NativeFunction
from jaxcb._model.parameters import Parameters
from jaxcb._tracing.declaration import Options, declare, is_set, one_of
from jaxcb.callback import BufferCallback

_DEFAULT_SIGNATURE = inspect.Signature(
    [
        inspect.Parameter("inputs", inspect.Parameter.VAR_POSITIONAL),
        inspect.Parameter("out", inspect.Parameter.KEYWORD_ONLY, default=None),
    ]
)


def native_callback(
    target: Any,
    result_shape_dtypes: Any = None,
    *,
    dtypes: Any = None,
    arguments: Callable[..., Sequence[Any]] | None = None,
    returns_status: bool = False,
    platform: Literal["cpu", "cuda"] = "cpu",
    **options: Unpack[Options],
) -> BufferCallback:
    """Makes a C function callable from JAX, on XLA's own buffers.

    ```python
    hypot = ctypes.CDLL(ctypes.util.find_library("m")).hypot
    hypot.argtypes, hypot.restype = [ctypes.c_double] * 2, ctypes.c_double
    assert jaxcb.native_callback(hypot)(3.0, 4.0) == 5
    ```

    Args:
        target: A `ctypes` function, a PyCapsule (Cython, pybind11) or a Numba `cfunc`. By default
            it is `void f(void* out, void** inputs)`; with several results, `out` is a `void**`.
            One that takes and returns only numbers broadcasts as a ufunc does.
        result_shape_dtypes: As for `buffer_callback`.
        dtypes: The dtype that the C code reads, or one for each traced argument, in a tuple or
            a dict by name. A call with any other is a `TypeError`. It is not needed if all the
            arguments go by value.
        arguments: Describes any other function of pointers and numbers, as in
            `lambda x, out: (plan, x, out, x.size)`. Its parameters are the callback's, and may
            include `stream`. It runs at compile time, on placeholders. `None` is `NULL`. An
            array that it makes is a work array. With no `out`, the target's number is the result.
        returns_status: The function returns an `int`, and one that is not 0 fails the call.
        platform: "cpu", or "cuda" for host code that launches work on XLA's stream.
        **options: As for `buffer_callback`.
    """
    prototype = _checked_prototype(target, returns_status)
    name = prototype.name
    if arguments is not None and not callable(arguments):
        raise TypeError(
            f"{name}: got arguments={arguments!r}. Give a function, such as "
            "`lambda x, out: (x, out, x.size)`."
        )
    returned = prototype.returns.dtype if prototype.returns and prototype.parameters else None
    own = (prototype.parameters or ())[: len(prototype.parameters or ()) - prototype.hidden]
    is_of_numbers = all(parameter.dtype is not None for parameter in own)
    if arguments is None and returned is not None and is_of_numbers and not returns_status:
        arguments, options = _as_ufunc(name, len(own), options)
    parameters = Parameters(_DEFAULT_SIGNATURE if arguments is None else _signature(arguments))
    is_sink = result_shape_dtypes == () if isinstance(result_shape_dtypes, tuple) else False
    updates = options.get("inplace") is not None
    returns_result = returned is not None and not (
        parameters.takes_out or is_sink or updates or returns_status
    )
    _check_numbers(prototype, has_arguments=arguments is not None, is_result=returns_result)
    if returns_result and platform == "cuda":
        raise TypeError(
            f"{name}: with platform='cuda' a returned number cannot be the result, which is in the "
            "GPU's memory. Have the function write to `out`."
        )
    if returns_result and result_shape_dtypes is None:
        result_shape_dtypes = functools.partial(_one_number, returned)
    only_updates = updates and result_shape_dtypes is None
    if not (parameters.takes_out or is_sink or only_updates or returns_result):
        raise TypeError(
            f"{name}: arguments has no parameter `out`, so the C function would have nowhere to "
            "write its result. Add `out`; use inplace= with no declared result; or, if it "
            "returns the result, set its argtypes and restype."
        )
    if arguments is None and any(
        options.get(f"static_{kind}") is not None for kind in ("argnames", "argnums")
    ):
        raise TypeError(
            f"{name}: a static argument cannot reach `void f(void* out, void** inputs)`. Pass it "
            "with arguments=."
        )
    for option in ("copy_inputs", "calls_jax"):
        if is_set(options.get(option)):
            raise TypeError(
                f"{name}: {option} is for Python functions. For C code that overwrites an input, "
                "name that in inplace=; otherwise call it from a function under buffer_callback."
            )
    for option in ("executor", "nan_on", "progress"):
        if options.get(option):
            raise TypeError(
                f"{name}: {option} is for Python functions. Use vmap_method='parallel' for "
                "threads, or call the C code from a function under buffer_callback."
            )
    function = NativeFunction(
        target=target,
        prototype=prototype,
        parameters=parameters,
        arguments=arguments,
        dtypes=None if dtypes is None and arguments else _dtypes(name, parameters, dtypes),
        returns_status=returns_status,
        returns_result=returns_result,
        platform=one_of(name, "platform", platform, ("cpu", "cuda")),
    )
    return BufferCallback(declare(name, function, result_shape_dtypes, options), target)


def _checked_prototype(target: Any, returns_status: bool) -> pointers.Prototype:
    prototype = pointers.prototype_of(target)
    if prototype is None:
        raise TypeError(
            f"native_callback: got target={target!r}. Pass a ctypes function, a PyCapsule or a "
            "Numba cfunc; for Python code, use buffer_callback."
        )
    name = prototype.name
    if prototype.address == 0:
        raise ValueError(f"{name}: target is a null pointer. Check that the symbol was found.")
    types = {f"parameter {i} of target": kind for i, kind in enumerate(prototype.parameters or ())}
    for place, kind in (types | {"the result of target": prototype.returns}).items():
        if kind and kind.obstacle:
            raise TypeError(
                f"{name}: {place}, {kind.name}, is {kind.obstacle}, which cannot go by value. Wrap "
                "the function in C so that it takes a pointer; or, for a plain number, cast it to "
                "a ctypes function with argtypes."
            )
    if returns_status and prototype.returns is pointers.VOID:
        raise TypeError(f"{name}: got returns_status=True, but target returns void. Remove it.")
    return prototype


def _check_numbers(prototype: pointers.Prototype, *, has_arguments: bool, is_result: bool) -> None:
    def is_float(kind: pointers.CType | None) -> bool:
        return kind is not None and kind.dtype is not None and kind.dtype.kind == "f"

    floats = [i for i, kind in enumerate(prototype.parameters or ()) if is_float(kind)]
    if floats and not has_arguments:
        raise TypeError(
            f"{prototype.name}: parameter {floats[0]} of target is a float, so it is not "
            "`void f(void* out, void** inputs)`. Describe its parameters with arguments=."
        )
    if is_float(prototype.returns) and not is_result:
        raise TypeError(
            f"{prototype.name}: target returns a float, which would be lost. To make it the "
            "result, set the target's argtypes, and give arguments= with no `out` and no inplace=."
        )


def _one_number(dtype: Any, /, *args: Any, **kwargs: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((), canonical(dtype, allows_wide()))


def _as_ufunc(name: str, count: int, options: Options) -> tuple[Callable[..., Any], Options]:
    def arguments(*numbers: Any) -> tuple[Any, ...]:
        return numbers

    own = inspect.Signature(
        [inspect.Parameter(f"x{i + 1}", inspect.Parameter.POSITIONAL_ONLY) for i in range(count)]
    )
    arguments.__signature__ = own  # type: ignore[attr-defined]
    static = {
        label
        for option in ("static_argnames", "static_argnums")
        for label in Parameters(own).resolve(name, option, dict(options).get(option))  # type: ignore[arg-type]
    }
    defaults: Options = {"signature": ",".join(["()"] * (count - len(static))) + "->()"}
    return arguments, defaults | options


def _signature(arguments: Callable[..., Any]) -> inspect.Signature:
    parameters = inspect.signature(arguments).parameters.values()
    return inspect.Signature([parameter for parameter in parameters if parameter.name != "stream"])


def _dtypes(name: str, parameters: Parameters, dtypes: Any) -> Any:
    def convert(dtype: Any) -> np.dtype[Any]:
        try:
            if dtype is not None:
                return np.dtype(dtype)  # type: ignore[no-any-return]
        except TypeError:
            pass
        raise TypeError(f"{name}: dtypes has {dtype!r}. Give a dtype, such as np.float32.")

    if isinstance(dtypes, Mapping):
        return {
            parameters.resolve(name, "dtypes", key)[0]: convert(dtype)
            for key, dtype in dtypes.items()
        }
    return tuple(map(convert, dtypes)) if isinstance(dtypes, tuple | list) else convert(dtypes)
