"""`pure_callback`, a replacement for JAX's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax

from jaxcb import _core
from jaxcb._base import _compat
from jaxcb._model import functions
from jaxcb._model.functions import PythonFunction
from jaxcb._model.operation import Callee
from jaxcb._model.parameters import ANY_ARGUMENTS, Parameters
from jaxcb._primitive import programs
from jaxcb._tracing import eager
from jaxcb._tracing.declaration import Declaration, FixedResult, has_type, one_of, require_callable
from jaxcb._tracing.trace import trace_call
from jaxcb.callback import check_nested

_VMAP_METHODS = (
    "sequential",
    "sequential_unrolled",
    "expand_dims",
    "broadcast_all",
    "legacy_vectorized",
    "parallel",
    None,
)


def pure_callback(
    callback: Callable[..., Any],
    result_shape_dtypes: Any,
    *args: Any,
    sharding: jax.sharding.Sharding | None = None,
    vmap_method: str | None = None,
    **kwargs: Any,
) -> Any:
    """Calls a pure Python function from JAX, with the signature of `jax.pure_callback`.

    Calls may overlap. To differentiate the function, declare it with `buffer_callback`.

    ```python
    x = jnp.array([2.0, 1.0])
    assert jaxcb.pure_callback(np.sort, x, x).tolist() == [1, 2]
    ```

    Args:
        callback: Gets NumPy copies of the arguments, and returns its result. If it has a required
            parameter `out` that the arguments leave free, it gets the buffers, and no copies, as
            with `buffer_callback`.
        result_shape_dtypes: A pytree of things with `shape` and `dtype`.
        *args: Pytrees of arrays for the callback.
        sharding: The one device that runs the callback in a sharded program.
        vmap_method: As in `jax.pure_callback`, or "parallel".
        **kwargs: Pytrees of arrays for the callback.
    """
    require_callable("pure_callback", callback)
    if _core.running_call():
        check_nested("pure_callback", functions.name_of(callback), locks=())
    leaves, treedef = jax.tree.flatten(result_shape_dtypes, is_leaf=has_type)
    if not all(map(has_type, leaves)):
        raise TypeError(
            f"{functions.name_of(callback)}: got result_shape_dtypes={result_shape_dtypes!r}. "
            "Give a pytree of jax.ShapeDtypeStruct(shape, dtype)."
        )
    types = tuple((tuple(leaf.shape), leaf.dtype) for leaf in leaves)

    def declare() -> Declaration:
        structs = jax.tree.unflatten(treedef, [jax.ShapeDtypeStruct(*type_) for type_ in types])
        return _declare(callback, structs, sharding, vmap_method, len(args), [*kwargs])

    if not _compat.is_eager():
        return trace_call(declare(), None, args, kwargs)
    calls = programs.programs_of(callback).get(
        (treedef, types, sharding, vmap_method, len(args), *kwargs),
        lambda: eager.EagerCalls(declare()),
    )
    return calls.run(callback, args, kwargs)


def _declare(
    callback: Callable[..., Any],
    structs: Any,
    sharding: Any,
    vmap_method: str | None,
    count: int,
    keywords: list[str],
) -> Declaration:
    name = functions.name_of(callback)
    one_of(name, "vmap_method", vmap_method, _VMAP_METHODS)
    function = PythonFunction(callback, returns_loosely=True)
    if _wants_buffers(function.parameters, count, keywords):
        function = PythonFunction(callback)
    elif function.parameters.takes_out:
        function = PythonFunction(callback, ANY_ARGUMENTS, returns_loosely=True)
    callee = Callee(
        name=name,
        function=function,
        arrays="auto" if function.parameters.takes_out else "numpy",
        vmap_method="sequential" if vmap_method == "sequential_unrolled" else vmap_method,
        compute_dtype=None,
        zero_out=False,
        locks=(),
        sharding=sharding,
        # Code that was written for JAX's callback may keep its inputs, or overwrite them.
        copies_inputs=not function.parameters.takes_out,
    )
    return Declaration(callee, function.parameters, FixedResult(structs))


def _wants_buffers(parameters: Parameters, count: int, keywords: list[str]) -> bool:
    """Whether `out` is where to write, and not the name of an input."""
    if not parameters.requires_out or "out" in keywords:
        return False
    try:
        parameters.public.bind_partial(*range(count), **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True
