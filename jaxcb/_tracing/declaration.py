"""A callback's options, checked once when it is declared."""

from __future__ import annotations

import concurrent.futures
import dataclasses
import functools
import importlib.util
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxcb._base import dtypes
from jaxcb._base.dtypes import DType
from jaxcb._model import gufunc, nodes
from jaxcb._model.cupy_functions import CuPyFunction
from jaxcb._model.functions import PythonFunction
from jaxcb._model.nodes import Static
from jaxcb._model.operation import Callee, Function, NanOn
from jaxcb._model.parameters import Label, Parameters, Selection, is_ufunc
from jaxcb._routes.executors.pools import ExecutorSource, is_executor

Order = Literal["C", "F"]
VmapMethod = Literal[
    "sequential", "sequential_unrolled", "expand_dims", "broadcast_all", "parallel"
]


class Options(TypedDict, total=False):
    """The keyword options of `buffer_callback` and `native_callback`."""

    signature: str | None
    static_argnames: Selection | None
    static_argnums: Selection | None
    nondiff_argnames: Selection | None
    inplace: Selection | None
    input_output_aliases: Mapping[int, int] | None
    order: Order | Mapping[Any, Order]
    zero_out: bool
    compute_dtype: DTypeLike | None
    vmap_method: VmapMethod | None
    arrays: Literal["auto", "numpy", "torch", "dlpack"]
    has_side_effect: bool
    ordered: bool
    thread_safe: bool
    copy_inputs: bool | Selection | None
    calls_jax: bool
    sharding: jax.sharding.Sharding | None
    executor: concurrent.futures.Executor | Callable[[], concurrent.futures.Executor] | None
    nan_on: type[BaseException] | tuple[type[BaseException], ...] | None
    progress: bool


@dataclass(frozen=True)
class FixedResult:
    """A pytree of types, in which None means no result, and not the default one."""

    types: Any


@dataclass(frozen=True, eq=False)
class Declaration:
    """Everything that `buffer_callback` was given, checked and with its defaults filled in."""

    callee: Callee
    parameters: Parameters
    #: None, a function, a `FixedResult`, or a pytree of types and labels of arguments to imitate.
    result_shape_dtypes: Any
    signature: gufunc.Signature | None = None
    #: Set if the signature and the result's dtype come from a ufunc.
    ufunc: Any = None
    #: Set if the function is one of CuPy's own, which decides the result's type.
    cupy: CuPyFunction | None = None
    static: tuple[Label, ...] = ()
    #: A first parameter that is static only because it is called `self` or `cls`.
    receiver: str | None = None
    nondiff: tuple[Label, ...] = ()
    copied: tuple[Label, ...] = ()
    inplace: tuple[Label, ...] = ()
    inplace_is_tuple: bool = False
    #: From an operand's index to a result's.
    aliases: Mapping[int, int] = dataclasses.field(default_factory=dict)
    #: Whether an argument, or "out", is in Fortran order; None is the default.
    fortran: Mapping[Label | None, bool] = dataclasses.field(default_factory=dict)
    #: As they were given.
    options: Options = dataclasses.field(default_factory=Options)
    #: From the declaration and a call's `args` and `kwargs` to ones that JAX can trace. It may be
    #: applied to its own answer.
    adapt: Callable[..., tuple[Any, Any]] | None = None
    #: From a call's types to a list in which its description is kept, for the next call site.
    described: Callable[..., list[Any]] = dataclasses.field(
        default_factory=lambda: functools.lru_cache(64)(lambda *types: []), init=False
    )

    @property
    def name(self) -> str:
        return self.callee.name

    def is_fortran(self, labels: Sequence[Label]) -> bool:
        return next((self.fortran[key] for key in (*labels, None) if key in self.fortran), False)

    def is_static(self, labels: Sequence[Label], value: object) -> bool:
        if self.receiver in labels and isinstance(value, jax.Array):
            return False  # No object or class, but data that is called `cls`, such as a label.
        return any(label in self.static for label in labels)

    def with_callee(self, **changes: Any) -> Declaration:
        return dataclasses.replace(self, callee=dataclasses.replace(self.callee, **changes))

    def weakened(self) -> Declaration:
        return dataclasses.replace(self, callee=self.callee.weakened())


def declare(
    name: str, function: Function, result_shape_dtypes: Any, options: Options
) -> Declaration:
    if unknown := options.keys() - Options.__annotations__.keys():
        raise TypeError(
            f"{name}: unknown option {min(unknown)!r}. Choose from "
            f"{', '.join(Options.__annotations__)}."
        )
    cupy = function.cupy if isinstance(function, PythonFunction) else None
    parameters = _cupy_parameters(name, cupy, options) if cupy else function.parameters

    def labels(option: str) -> tuple[Label, ...]:
        selection: Any = options.get(option)
        return parameters.resolve(name, option, selection)

    ufunc = function.get() if is_ufunc(function.get()) else None
    static = (*labels("static_argnames"), *labels("static_argnums"))
    static += tuple(cupy.options if cupy else ())
    receivers = [first for first in parameters.positional[:1] if first in ("self", "cls")]
    declaration = Declaration(
        callee=_callee(name, function, options, is_vectorised=ufunc is not None),
        parameters=parameters,
        result_shape_dtypes=result_declaration(name, parameters, result_shape_dtypes),
        signature=_signature(name, options.get("signature"), ufunc, parameters),
        ufunc=ufunc if options.get("signature") is None else None,
        cupy=cupy,
        static=(*receivers, *static),
        receiver=next((first for first in receivers if first not in static), None),
        copied=() if isinstance(options.get("copy_inputs"), bool) else labels("copy_inputs"),
        nondiff=labels("nondiff_argnames"),
        inplace=labels("inplace"),
        inplace_is_tuple=isinstance(options.get("inplace"), tuple | list),
        aliases=_aliases(name, options.get("input_output_aliases")),
        fortran=_fortran(name, parameters, options.get("order", "C")),
        options=options,
    )
    _check_inplace(declaration, is_ufunc=ufunc is not None and not cupy)
    if both := set(declaration.copied) & set(static):
        raise ValueError(
            f"{name}: copy_inputs names {both.pop()!r}, which is static and so is passed as it is. "
            "Remove it from one of them."
        )
    return declaration


def is_set(option: object) -> bool:
    """For an option that may name an argument by position, so that 0 counts."""
    return option is not None and option is not False


def has_type(value: object) -> bool:
    """Whether a value stands for one array. A sparse matrix is a pytree of them."""
    if not _is_shaped(value):
        return False
    leaves = jax.tree.leaves(value)
    return not leaves or leaves[0] is value or not all(map(_is_shaped, leaves))


def _is_shaped(value: object) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype") and not isinstance(value, type)


def result_declaration(name: str, parameters: Parameters, declared: Any) -> Any:
    """Drops the data of any array in a declared result, and checks the names in it."""
    if callable(declared) and not _is_shaped(declared) and not isinstance(declared, type):
        return declared

    def simplify(leaf: Any) -> Any:
        if has_type(leaf):
            return jax.ShapeDtypeStruct(tuple(leaf.shape), dtypes.declared(leaf.dtype))
        if isinstance(leaf, str | int):
            return parameters.resolve(name, "result_shape_dtypes", leaf)[0]
        raise TypeError(
            f"{name}: result_shape_dtypes contains {leaf!r}, which has no shape and dtype. Use "
            "jax.ShapeDtypeStruct(shape, dtype), or the name of an argument to imitate."
        )

    return jax.tree.map(simplify, nodes.with_named_tuples(declared), is_leaf=has_type)


def one_of(name: str, option: str, value: Any, choices: Sequence[str | None]) -> Any:
    if not isinstance(value, str | None) or value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"{name}: got {option}={value!r}. Choose from {listed}.")
    return value


def _callee(name: str, function: Function, options: Options, *, is_vectorised: bool) -> Callee:
    method = options.get("vmap_method") or ("expand_dims" if is_vectorised else "sequential")
    one_of(name, "vmap_method", method, typing.get_args(VmapMethod))
    ordered = bool(options.get("ordered"))
    if ordered and method == "parallel":
        raise ValueError(
            f"{name}: ordered=True cannot hold under vmap_method='parallel'. Use 'sequential', "
            "or has_side_effect=True."
        )
    calls_jax, sharding = bool(options.get("calls_jax")), options.get("sharding")
    arrays = options.get("arrays", "auto")
    executor = _executor(name, options.get("executor"), arrays)
    if (calls_jax or executor) and arrays == "auto":
        arrays = "numpy"
    if options.get("progress") and not importlib.util.find_spec("tqdm"):
        raise ImportError(f"{name}: progress=True needs tqdm. Install jaxcb's extra progress.")
    may_overlap = options.get("thread_safe") or method == "parallel" or executor
    if not isinstance(sharding, jax.sharding.Sharding | None):
        raise TypeError(
            f"{name}: got sharding={sharding!r}. Give a jax.sharding.Sharding over one device."
        )
    return Callee(
        name=name,
        function=function,
        arrays=one_of(name, "arrays", arrays, ("auto", "numpy", "torch", "dlpack")),
        vmap_method="sequential" if method == "sequential_unrolled" else method,
        compute_dtype=_precision(name, options.get("compute_dtype")),
        zero_out=bool(options.get("zero_out")),
        locks=() if may_overlap else (function.lock(),),
        has_side_effect=ordered or bool(options.get("has_side_effect")),
        ordered=ordered,
        sharding=sharding,
        # JAX may go on using an array that it was given after the function has returned.
        copies_inputs=calls_jax or options.get("copy_inputs") is True,
        calls_jax=calls_jax,
        executor=executor,
        nan_on=_nan_on(name, options.get("nan_on")),
        progress=bool(options.get("progress")),
    )


def _executor(name: str, executor: Any, arrays: str) -> Static | None:
    if executor is None:
        return None
    if not (is_executor(executor) or callable(executor)):
        raise TypeError(
            f"{name}: got executor={executor!r}. Give a concurrent.futures.Executor, or a function "
            "of no arguments that makes one. For Dask, give client.get_executor()."
        )
    if arrays in ("torch", "dlpack"):
        raise ValueError(
            f"{name}: an executor's workers get NumPy arrays, but arrays={arrays!r}. Remove that, "
            "and convert the arrays inside the function."
        )
    return Static(ExecutorSource(executor))


def _nan_on(name: str, given: Any) -> NanOn | None:
    kinds = () if given is None else tuple(given) if isinstance(given, tuple | list) else (given,)
    if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
        raise TypeError(
            f"{name}: got nan_on={given!r}. Give an exception type, or a tuple of them."
        )
    return NanOn(kinds) if kinds else None


def _precision(name: str, compute_dtype: Any) -> DType | None:
    if compute_dtype is None:
        return None
    try:
        dtype = np.dtype(compute_dtype)
    except TypeError:
        dtype = np.dtype(object)
    if dtype.name in ("float16", "bfloat16", "float32", "float64", "complex64", "complex128"):
        return np.dtype(jnp.finfo(dtype).dtype) if dtypes.is_complex(dtype) else dtype
    raise TypeError(
        f"{name}: got compute_dtype={compute_dtype!r}. Give a floating type of 16 to 64 bits, "
        "such as np.float64."
    )


def _cupy_parameters(name: str, cupy: CuPyFunction, options: Options) -> Parameters:
    """Its outputs are parameters too if they are what `inplace` names."""
    if options.get("arrays") == "numpy" or options.get("executor") or options.get("calls_jax"):
        raise TypeError(
            f"{name}: CuPy's {type(cupy.target).__name__} cannot run on the host, as "
            "arrays='numpy', executor and calls_jax ask. Declare a NumPy function with those, and "
            "give it this one with def_platform('cuda')."
        )
    whole, count = Parameters(cupy.signature(takes_outputs=True)), cupy.target.nin
    inplace = whole.resolve(name, "inplace", options.get("inplace"))
    if inplace and set(inplace) == set(cupy.names[count:]):
        return whole
    if inplace and (len(inplace) != cupy.target.nout or not {*inplace} <= {*cupy.names[:count]}):
        raise TypeError(
            f"{name}: got inplace={options.get('inplace')!r}. Name all of its outputs "
            f"({', '.join(cupy.names[count:])}), which are then arguments, or one input for each "
            "to overwrite."
        )
    return Parameters(cupy.signature())


def _signature(
    name: str, text: str | None, ufunc: Any, parameters: Parameters
) -> gufunc.Signature | None:
    if text is not None:
        return gufunc.parse(name, text, allow_optional=False)
    if ufunc is None:
        return None
    counts = len(parameters.positional), ufunc.nout
    elementwise = "->".join(",".join(["()"] * count) for count in counts)
    return gufunc.parse(name, getattr(ufunc, "signature", None) or elementwise, allow_optional=True)


def _aliases(name: str, aliases: Mapping[int, int] | None) -> dict[int, int]:
    if aliases is None:
        return {}
    if not isinstance(aliases, Mapping) or not all(
        isinstance(index, int) for pair in aliases.items() for index in pair
    ):
        raise TypeError(
            f"{name}: got input_output_aliases={aliases!r}. Give a dict from the index of an "
            "input leaf to that of a result leaf, or name the argument in inplace=."
        )
    if len(set(aliases.values())) < len(aliases):
        raise ValueError(
            f"{name}: input_output_aliases={aliases!r} gives one result two inputs. Keep one."
        )
    return dict(aliases)


def _fortran(name: str, parameters: Parameters, order: Any) -> dict[Label | None, bool]:
    def is_fortran(value: Any) -> bool:
        return bool(one_of(name, "order", value, ("C", "F")) == "F")

    if not isinstance(order, Mapping):
        return {None: is_fortran(order)}
    return {
        label: is_fortran(value)
        for key, value in order.items()
        for label in (["out"] if key == "out" else parameters.resolve(name, "order", key))
    }


def _check_inplace(declaration: Declaration, *, is_ufunc: bool) -> None:
    name, inplace = declaration.name, declaration.inplace
    if not inplace:
        return
    if both := set(inplace) & set(declaration.static):
        raise ValueError(
            f"{name}: {both.pop()!r} is both inplace and static. Only a traced argument can be "
            "updated; remove it from one of them."
        )
    if is_ufunc:
        raise TypeError(
            f"{name}: a ufunc does not write to its arguments, so inplace={inplace[0]!r} would "
            "do nothing. Use input_output_aliases={0: 0}."
        )
    has_outputs = declaration.signature is not None and declaration.signature.outputs
    if declaration.parameters.requires_out and not (
        has_outputs or declaration.result_shape_dtypes is not None
    ):
        raise TypeError(
            f"{name}: with inplace={inplace[0]!r} there is no `out` unless a result is declared. "
            "Remove the parameter `out`, or give result_shape_dtypes."
        )


def require_callable(owner: str, function: object) -> Callable[..., Any]:
    if not callable(function):
        raise TypeError(f"{owner}: got {function!r} for the function. Pass a callable first.")
    return function
