"""`buffer_callback`, and the object that it returns."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import types
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, Unpack, overload

from jaxcb import _core
from jaxcb._base import _compat
from jaxcb._base.errors import CallbackError
from jaxcb._base.portable import NotPickled
from jaxcb._model import functions
from jaxcb._model.functions import PythonFunction
from jaxcb._tracing.declaration import Declaration, Options, declare, require_callable
from jaxcb._tracing.eager import EagerCalls
from jaxcb._tracing.origin import Rules
from jaxcb._tracing.trace import trace_call
from jaxcb.transforms import Transformable

F = TypeVar("F", bound=Callable[..., Any])
if TYPE_CHECKING:
    import typing_extensions

    Wrapped = typing_extensions.TypeVar("Wrapped", covariant=True, default=Any)
else:
    Wrapped = TypeVar("Wrapped", covariant=True)


class BufferCallback(Transformable, Generic[Wrapped]):
    """A function that JAX can call on XLA's buffers. Call it like the function, without `out`.

    Made by `buffer_callback` and `native_callback`. The function itself is `__wrapped__`. Each
    `def_*` method works bare or with options, as a decorator or a call, and returns the rule.

    ```python
    sine = jaxcb.buffer_callback(np.sin)
    sine.def_finite_difference()
    assert sine(0.0) == sine.__wrapped__(0.0) == 0
    ```
    """

    __slots__ = ("_as_method", "_declaration", "_eager", "_rules")

    __wrapped__: Wrapped

    def __init__(self, declaration: Declaration, wrapped: Wrapped) -> None:
        functools.update_wrapper(self, wrapped, updated=())  # type: ignore[arg-type]
        self.__name__ = declaration.name
        self.__signature__ = declaration.parameters.public
        self._rules = Rules()
        self._declare(declaration)

    def _declare(self, declaration: Declaration) -> None:
        super()._declare(declaration)
        self._eager = EagerCalls(declaration)
        self._as_method: Self | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Calls the function, and returns its result as JAX arrays."""
        if _core.running_call():
            check_nested(
                self.__name__, f"{self.__name__}.__wrapped__", self._declaration.callee.locks
            )
        if not _compat.is_eager():
            return trace_call(self._declaration, self._rules, args, kwargs)
        return self._eager.run(self, args, kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Self:
        if instance is None or not inspect.isfunction(self.__wrapped__):
            return self
        method = self
        first = self._declaration.parameters.labels(0)[0]
        if first not in self._declaration.static:
            if self._as_method is None:
                method = object.__new__(type(self))
                method._adopt(self)
                static = (first, *self._declaration.static)
                method._declare(
                    dataclasses.replace(self._declaration, static=static, receiver=str(first))
                )
                self._as_method = method
            method = self._as_method
        # A bound method forwards every attribute, so it serves as the callback.
        return types.MethodType(method, instance)  # type: ignore[return-value]

    def __repr__(self) -> str:
        return f"<BufferCallback {self.__name__}{self.__signature__}>"


def check_nested(name: str, plain: str, locks: Sequence[_core.Lock]) -> None:
    """For a callback that is called while another runs on this thread."""
    running = _core.running_call()
    if not running.calls_jax:
        raise CallbackError(
            f"{name} was called inside another callback, which must not call JAX. Call {plain} "
            "there instead, or declare the outer one with calls_jax=True."
        )
    if not set(locks).isdisjoint(running.locks):
        raise CallbackError(
            f"{name} was called inside itself or one of its rules, and would wait for its own "
            f"lock. Call {plain} there instead, or declare it with thread_safe=True."
        )


@overload
def buffer_callback(
    fn: F, result_shape_dtypes: Any = None, **options: Unpack[Options]
) -> BufferCallback[F]: ...
@overload
def buffer_callback(
    fn: None = None, result_shape_dtypes: Any = None, **options: Unpack[Options]
) -> Callable[[F], BufferCallback[F]]: ...
def buffer_callback(
    fn: Callable[..., Any] | None = None,
    result_shape_dtypes: Any = None,
    **options: Unpack[Options],
) -> Any:
    """Makes a NumPy, CuPy or PyTorch function callable from JAX, on XLA's own buffers.

    The function gets read-only arrays, which are valid only during the call, and writes its result
    into `out`. One without `out` returns its result. It must be pure.
    Where an option takes a parameter's name, it takes a position too, or a tuple of either.

    ```python
    square = jaxcb.buffer_callback(lambda x, out: np.square(x, out=out))
    assert jax.jit(square)(3.0) == 9
    ```

    Args:
        fn: The function, ufunc or CuPy kernel. Without it, the call returns a decorator.
        result_shape_dtypes: A pytree of things with `shape` and `dtype`; the name of an argument
            to imitate; or a function of the call's arguments that returns such a pytree. By
            default, the traced arguments' broadcast shape and promoted dtype.

    Keyword Args:
        signature (str): A gufunc signature over the traced arguments. Leading axes are batch axes.
        static_argnames (str | tuple): Arguments that are passed through untouched and kept alive.
        static_argnums (int | tuple): The same, by position.
        nondiff_argnames (str | tuple): Traced arguments that are constant for differentiation.
        inplace (str | tuple): Arguments that arrive writable. The call returns their new values,
            or `(result, updated)` if a result is declared too.
        input_output_aliases (dict): From an input leaf to the result leaf that starts with its
            values, in the same memory.
        order (str | dict): "C", "F", or a dict of them by parameter name, "out" included.
        zero_out (bool): `out` starts as zeros.
        compute_dtype (dtype): The precision in which the function sees floating and complex values.
        vmap_method (str): "sequential" (the default), "expand_dims" (the default for ufuncs),
            "broadcast_all" or "parallel". "sequential_unrolled" means "sequential".
        arrays (str): "auto" (CuPy on CUDA, else NumPy), "numpy", "torch" or "dlpack".
        has_side_effect (bool): Calls are never dropped or merged.
        ordered (bool): Calls also keep program order.
        thread_safe (bool): Calls of the function and its rules may overlap.
        copy_inputs (bool | str | tuple): Arguments that are private, writable copies, for code that
            keeps or overwrites its input. True means all.
        calls_jax (bool): The function may run JAX code, on the CPU. Its inputs are copies.
        sharding (jax.sharding.Sharding): The one device that makes the call in a sharded program.
        executor (concurrent.futures.Executor): Makes the calls of the function and its rules, so
            that the elements of a batch overlap. The function gets NumPy arrays. It may also be a
            function that makes an executor, which is called again whenever that has broken.
        nan_on (type | tuple): A call that raises one of these exceptions gives NaN in its floating
            results and zero in the others, and the batch goes on. So does one for which the
            executor raises it, such as `concurrent.futures.BrokenExecutor` for a crash.
        progress (bool): Shows a tqdm bar over the elements of each batch.
    """
    if fn is None:
        return functools.partial(
            buffer_callback, result_shape_dtypes=result_shape_dtypes, **options
        )
    if isinstance(fn, BufferCallback):
        raise TypeError(
            f"buffer_callback: {fn.__name__} is a callback already. Wrap {fn.__name__}.__wrapped__."
        )
    function = PythonFunction(require_callable("buffer_callback", fn))
    declaration = declare(functions.name_of(fn), function, result_shape_dtypes, options)
    callback = BufferCallback(declaration, fn)
    noted: dict[str, Any] = dict(options)
    if options.get("executor") is not None:
        noted |= {"executor": NotPickled(options["executor"]), "arrays": "numpy"}
    return callback._made_by(buffer_callback, fn, declaration.result_shape_dtypes, **noted)
