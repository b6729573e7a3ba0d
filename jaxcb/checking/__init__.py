"""`check`: tests a callback against itself, at one point.

`subject` makes the callback a flat function of arrays. `consistency` tests that function,
`forward_passes` the code that runs in its place, and `gradients` its rules, against the reference
`slopes`. For finite differences, `patterns` tests the sparsity and `steps` suggests a step.
"""

from __future__ import annotations

import types
from dataclasses import dataclass
from typing import Any

from jaxcb._base import warn_once
from jaxcb._base.errors import CallbackError, original_errors
from jaxcb._runtime.context import debug
from jaxcb.callback import BufferCallback
from jaxcb.checking import consistency, forward_passes, gradients
from jaxcb.checking.subject import Subject


@dataclass(frozen=True, repr=False)
class Report:
    """What was tested, and what could not be."""

    name: str
    lines: tuple[str, ...]

    def __repr__(self) -> str:
        return "\n  ".join([f"jaxcb.check({self.name}):", *self.lines])


def check(f: BufferCallback, /, *args: Any, **kwargs: Any) -> Report:
    """Tests a callback and its rules at the given arguments, and returns a printable report.

    It runs under `debug()`, and compares `vmap` with a loop, declared linearity with the
    function, `def_fwd` with the function, and each rule with finite differences and the
    dot-product identity. A large array gets a few random directions, so the number of calls does
    not grow with its size. For `def_finite_difference`, it suggests a `step` and a `scale`.

    ```python
    f = jaxcb.buffer_callback(np.sin)
    f.def_jvp(lambda primals, tangents: np.cos(primals.x) * tangents.x)
    assert "ok: def_jvp in x" in str(jaxcb.check(f, jnp.ones(3)))
    ```

    Args:
        f: A callback, or a method that is one.
        *args: Typical arguments, at which the function is smooth.
        **kwargs: The same, by keyword.

    Raises:
        AssertionError: Names the faulty function or rule, and the likely cause.
    """
    callback: Any = f
    if isinstance(callback, types.MethodType):
        args = (callback.__self__, *args)
        callback = callback.__func__
    if not isinstance(callback, BufferCallback):
        raise TypeError(
            f"check: got f={f!r}. Pass the result of buffer_callback or native_callback."
        )
    try:
        with debug(), original_errors(), warn_once.collecting() as warnings:
            subject = Subject(callback._declaration, callback._rules, args, kwargs)
            lines = ["ok: every output is written, and no input is changed"]
            if subject.callee.has_side_effect:
                lines.append("skipped: all else, which would repeat the side effect")
            else:
                lines += consistency.check_function(subject)
                lines += forward_passes.check_forward_passes(subject)
                lines += gradients.check_rules(subject)
    except CallbackError as error:
        raise AssertionError(str(error)) from error
    # A derivative that is NaN has a line already.
    lines += [f"warning: {text}" for text, topic in warnings.items() if "unsteady" not in topic]
    return Report(callback.__name__, tuple(lines))
