"""`torch_callback`: a PyTorch function or module as a differentiable JAX function."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Unpack

from jaxcb._model import functions
from jaxcb._tracing.declaration import Options, is_set, require_callable
from jaxcb.callback import BufferCallback

_REFUSED = (
    *("inplace", "input_output_aliases", "zero_out", "executor", "calls_jax"),
    *("has_side_effect", "ordered"),
)


def torch_callback(
    fn: Callable[..., Any],
    result_shape_dtypes: Any = None,
    *,
    return_buffers: bool = False,
    **options: Unpack[Options],
) -> BufferCallback:
    """Wraps a PyTorch function or module, with its derivatives from PyTorch's autograd.

    A module's callback takes a dict of parameters and buffers first. Those that it lacks are the
    module's own, and constant. Each call runs on a private copy of the module.

    The function gets copies of its inputs, with int32 widened to int64. Strings arrive as they are,
    and so do the integers and flags that it declares as such. Code that draws random numbers needs
    a JAX key in the call, as `rng_key=`.

    ```python
    layer = jaxcb.torch_callback(torch.nn.Linear(2, 1))
    gradient = jax.grad(lambda w: layer({"weight": w}, jnp.ones(2))[0])(jnp.zeros((1, 2)))
    assert gradient.tolist() == [[1, 1]]
    ```

    Args:
        fn: A function of tensors that returns tensors, or a `torch.nn.Module`.
        result_shape_dtypes: As for `buffer_callback`, and may hold tensors. By default, the
            result's types are inferred, without computing where PyTorch can.
        return_buffers: Whether a module's callback returns `(result, buffers)`, with its persistent
            buffers by name as the call has left them. Otherwise changing one is an error.
        **options: Those of `buffer_callback`, except for side effects, updates in place, `arrays`,
            `zero_out`, `executor` and `calls_jax`.
    """
    name = functions.name_of(require_callable("torch_callback", fn))
    given: dict[str, Any] = dict(options)
    refused = [option for option in _REFUSED if is_set(given.get(option))]
    if refused or given.get("arrays", "torch") != "torch":
        raise TypeError(
            f"{name}: torch_callback cannot have the option {[*refused, 'arrays'][0]}. Use "
            "buffer_callback, with rules of your own."
        )
    try:
        from jaxcb._torch.assembly import assemble
    except ImportError as error:
        raise ImportError(
            f"{name}: torch_callback needs PyTorch, but importing it failed ({error}). Install "
            "jaxcb's extra torch."
        ) from error
    callback = assemble(name, fn, result_shape_dtypes, options, returns_buffers=return_buffers)
    return callback._made_by(
        torch_callback, fn, result_shape_dtypes, return_buffers=return_buffers, **options
    )
