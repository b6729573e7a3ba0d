"""The errors of a running callback: their wording, and their way back to the program."""

from __future__ import annotations

import collections
import copy
import itertools
import os
import pickle
import re
import threading
import traceback
from collections.abc import Sequence
from contextlib import ContextDecorator
from types import TracebackType
from typing import Any

import jax

from jaxcb._base import _compat


class CallbackError(RuntimeError):
    """Misuse that jaxcb detected during a call, such as an `out` that was never written.

    ```python
    idle = jaxcb.buffer_callback(lambda x, out: None)
    with pytest.raises(jaxcb.CallbackError, match="never wrote"), jaxcb.original_errors():
        idle(1.0).block_until_ready()
    ```
    """

    __module__ = "jaxcb"


_MISUSES = {
    "unwritten": (
        "never wrote to {port}. Write into it, with `{port}[...] = value` or `out=`; `{port} = "
        "value` only rebinds the name. If the function accumulates, pass zero_out=True."
    ),
    "partly written": (
        "wrote only part of {port}: element {detail}, in memory order, is unwritten. Write every "
        "element, or pass zero_out=True."
    ),
    "changed": ("changed its read-only input {port}. Name it in {option}=."),
    "spoilt": (
        "changed its read-only input {port}, which jaxcb had not copied for this call. That array "
        "is now spoilt, so make it again. Name the argument in {option}=."
    ),
    "too large to pass": (
        "got an integer in {port} that the C parameter's type cannot hold. Pass one in its range."
    ),
    "too large to return": (
        "returned an integer that the result's dtype cannot hold. Turn jax_enable_x64 on, or "
        "declare a wider result."
    ),
    "interrupted": "was cancelled by Ctrl-C.",
    "status": "returned status {detail}, where 0 means success. Look the code up in its library.",
    "collected": "was garbage-collected, or a static argument was, before "
    "its call ran. Keep a reference to it.",
}
_READ_ONLY = re.compile(r"read-?only|not writ(e?)able|WRITEABLE flag", re.IGNORECASE)
_READ_ONLY_HINT = (
    "jaxcb: the inputs of {name} are read-only. To change one, declare it in inplace=; for code "
    "that only demands a writable buffer, name it in copy_inputs= or pass it a {copy}."
)
#: f2py says so of any array that it cannot write to.
_F2PY_INOUT = re.compile(r"intent\(in(out|place)\) array -- input not (fortran )?contiguous")
_F2PY_HINT = (
    "jaxcb: f2py says so of a read-only array too, and the inputs of {name} are read-only. Declare "
    "that argument in inplace=, or in copy_inputs= if its new value is not needed. With several "
    'axes it also needs order="F".'
)
_BROADCAST = re.compile(r"could not broadcast|non-broadcastable output|element with a sequence")
_BROADCAST_HINT = (
    "jaxcb: each cotangent of {name} has the shape of its own argument. If the function broadcasts "
    "its arguments, sum over those axes in the rule. For an elementwise function, jaxcb sums if "
    "you declare vmap_method='expand_dims' and a signature, such as signature='(),()->()'."
)

_INTEGER_RESULT = (
    "The result is {dtype} only because the arguments are. Pass floats, or declare the result with "
    "result_shape_dtypes. To get whole numbers, convert the value yourself."
)
_REFUSED_CAST = re.compile(r"Cannot cast .* to dtype\('(u?int\d+|bool)'\)")

_TRACER_HINT = (
    "jaxcb: {name} closes over a traced value, which no longer exists when the function runs. Pass "
    "that value as an argument of the callback."
)
_TRACER_ERRORS = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.UnexpectedTracerError,
)

_TAG = re.compile(r"\[jaxcb error (\d+-\d+)\]")
_serials = itertools.count(1)
# The newest ones only, so that errors which nobody collects do not pile up.
_originals: collections.deque[tuple[str, BaseException]] = collections.deque(maxlen=32)
_open_blocks = 0
_guard = threading.Lock()


def misuse(
    kind: str, name: str, port: str = "", detail: int = 0, option: str = ""
) -> CallbackError:
    """Words a fault that the handler has found. `option` is the remedy for a changed input."""
    text = _MISUSES[kind].format(port=port, detail=detail, option=option)
    return CallbackError(f"{name} {text}")


def fraction(name: str, found: str, port: str, dtype: object) -> CallbackError:
    return CallbackError(f"{name} {found} in {port}. " + _INTEGER_RESULT.format(dtype=dtype))


def kept(name: str, port: str, copy_method: str, is_out: bool) -> CallbackError:
    if is_out:
        remedy = "Remove the parameter `out`, and return the result"
    else:
        remedy = "Declare the callback with copy_inputs=True, or with that argument's name"
    error = CallbackError(
        f"{name} kept a reference to {port}, or to a slice or an export of it, after the call, "
        "as a solver object, a closure or a log record can. That memory is XLA's, and is reused. "
        f"{remedy}. Or keep a {copy_method}, or share work through jaxcb.memoize."
    )
    error.__dict__["_is_kept"] = True
    return error


def is_about_kept_array(error: BaseException) -> bool:
    return isinstance(error, CallbackError) and "_is_kept" in error.__dict__


def is_awaited() -> bool:
    """Whether an `original_errors` block is open, in any thread."""
    return _open_blocks > 0


class Failure(Exception):
    """A failed call. Its `args` are the exception, its batch index, and its traceback as text."""

    def __reduce__(self) -> tuple[Any, ...]:
        error, index, details = self.args
        # An exception that cannot be unpickled would break a whole pool.
        try:
            pickle.dumps(error.__reduce__()[1:])
            error = copy.copy(error)
            is_portable = "<locals>" not in type(error).__qualname__
        except Exception:
            is_portable = False
        if not is_portable:
            error = RuntimeError(f"{type(error).__name__}: {error}")
        return _failure_from_afar, (error, index, details)


def _failure_from_afar(error: BaseException, index: Sequence[int], details: str) -> Failure:
    error.add_note(f"In the worker:\n{details}")
    return Failure(error, index, details)


def describe(error: BaseException, index: Sequence[int]) -> Failure:
    if isinstance(error, Failure):
        return error
    return Failure(error, index, "".join(traceback.format_exception(error)))


def on_element(index: Sequence[int]) -> str:
    return f" on batch element {index[0] if len(index) == 1 else tuple(index)}" if index else ""


def record(name: str, failure: Failure) -> str:
    """Keeps an exception for `original_errors`, and returns the text that stands for it."""
    error, index, details = failure.args
    tag = f"{os.getpid()}-{next(_serials)}"
    _originals.append((tag, error))
    text = f"jaxcb callback {name} failed{on_element(index)} [jaxcb error {tag}]:\n{details}"
    return text.replace("\0", r"\0").encode(errors="backslashreplace").decode().rstrip()


def explained(
    name: str, error: BaseException, copy_method: str, gives_cotangents: bool
) -> BaseException:
    """Adds the remedy to another library's error, where its cause is likely to be the callback."""
    if _compat.is_forbidden_jax_error(error):
        refusal = CallbackError(
            f"{name} called JAX, which can hang if it waits for this program. Use NumPy there (jnp "
            "functions and operators on jax.Array count as JAX), or declare calls_jax=True."
        )
        refusal.__cause__ = error
        return refusal
    if isinstance(error, _TRACER_ERRORS):
        _add_hint(error, re.compile(""), _TRACER_HINT.format(name=name))
    elif isinstance(error, ValueError | TypeError | BufferError):
        _add_hint(error, _READ_ONLY, _READ_ONLY_HINT.format(name=name, copy=copy_method))
        _add_hint(error, _F2PY_INOUT, _F2PY_HINT.format(name=name))
        if cast := _REFUSED_CAST.search(str(error)):
            hint = f"jaxcb: if that is the `out` of {name}, declare it with result_shape_dtypes."
            error.add_note(hint + f" By default it is {cast[1]} if the arguments are.")
        if gives_cotangents:
            _add_hint(error, _BROADCAST, _BROADCAST_HINT.format(name=name))
    return error


def _add_hint(error: BaseException, symptom: re.Pattern[str], hint: str) -> None:
    applies = any(isinstance(text, str) and symptom.search(text) for text in error.args)
    if applies and hint not in getattr(error, "__notes__", ()):
        error.add_note(hint)


class original_errors(ContextDecorator):
    """A context manager that raises a callback's own exception, in place of JAX's error about it.

    JAX may report a failure only when the result is used, so wait for it inside the block.

    ```python
    inverse = jaxcb.buffer_callback(lambda a: np.linalg.inv(a))
    with pytest.raises(np.linalg.LinAlgError), jaxcb.original_errors():
        inverse(jnp.zeros((2, 2))).block_until_ready()
    ```
    """

    __module__ = "jaxcb"

    def __enter__(self) -> None:
        global _open_blocks
        with _guard:
            _open_blocks += 1

    def __exit__(
        self, kind: object, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        global _open_blocks
        with _guard:
            _open_blocks -= 1
        tag = _TAG.search(str(error)) if isinstance(error, RuntimeError | ValueError) else None
        original = dict(_originals.copy()).get(tag[1]) if tag else None
        if original is None:
            return
        context = original.__context__
        try:
            raise original
        finally:
            # Raising has made JAX's error the context, which is of use only if there was none.
            original.__context__ = context or error
