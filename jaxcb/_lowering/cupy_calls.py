"""Turns a call of one of CuPy's own functions into a launch that writes into XLA's buffers."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from jaxcb._model import nodes
from jaxcb._model.cupy_functions import CuPyFunction
from jaxcb._model.functions import PythonFunction
from jaxcb._model.gufunc import Shape
from jaxcb._model.nodes import Node, Operand, Output
from jaxcb._model.operation import Call
from jaxcb._model.parameters import Parameters
from jaxcb._primitive import primitive

Expansion: TypeAlias = Callable[[Sequence[jax.Array], int], Sequence[jax.Array]]


def replacement(call: Call, platform: str) -> Expansion | None:
    """What a call stands for on a platform, if it does not run as it is."""
    function = call.callee.function
    if code := dict(call.callee.platform_functions).get(platform):
        return functools.partial(primitive.bind, call.run_by(code))
    if isinstance(function, PythonFunction) and function.cupy:
        return functools.partial(_launch, call, function.cupy, platform)
    return None


def _launch(
    call: Call, kernel: CuPyFunction, platform: str, operands: Sequence[jax.Array], batch_rank: int
) -> Sequence[jax.Array]:
    if platform != "cuda":
        raise TypeError(
            f"{call}: CuPy's {type(kernel.target).__name__} runs only on CUDA, but the program is "
            f"compiled for {platform}. Give the callback a function for that with "
            f"def_platform({platform!r})."
        )
    positional, options = _arguments(call, kernel)
    inputs = positional[: kernel.target.nin]
    if kernel.reduces:
        options = _with_axes(call, kernel, inputs, options)
    if not kernel.uses_positions:
        call, operands = _aligned(call, inputs, operands, batch_rank)
    target = kernel.target
    if kernel.parameters and any(map(_is_output, inputs)):
        target = _reading_first(call, kernel, inputs)

    def run(*arrays: Any) -> None:
        target(*arrays, **options)

    callee = dataclasses.replace(
        call.callee,
        function=PythonFunction.spreading(run, is_elementwise_ufunc=not kernel.parameters),
        vmap_method=_vmap_method(call, kernel),
        # A platform's function inherits these from the callback's own, which may be NumPy code.
        arrays="auto",
        executor=None,
        calls_jax=False,
        copies_inputs=False,
    )
    call = dataclasses.replace(call.without_origin(), callee=callee)
    launched = dataclasses.replace(call, positional=tuple(positional), keywords=())
    return primitive.bind(launched, operands, batch_rank)


def _arguments(call: Call, kernel: CuPyFunction) -> tuple[list[Node], dict[str, Any]]:
    """The inputs, followed by the outputs unless those are `out`, and the launch's keywords."""
    count, expected = kernel.target.nin, kernel.target.nout
    given = len(call.positional) + sum(name not in kernel.options for name, _ in call.keywords)
    positional, keywords = call.arrange(Parameters(kernel.signature(takes_outputs=given > count)))
    out = nodes.leaves(keywords.pop("out", nodes.NONE))
    if call.out is None and len(positional) == count:
        updated = (Output(index) for index in range(len(call.results)))
        positional += [slot for slot in updated if slot in positional]
    outputs = [*positional[count:], *out]
    if len(outputs) != expected or not all(map(_is_output, outputs)):
        raise TypeError(
            f"{call}: {kernel.target.name} reads ({', '.join(kernel.names[:count])}) and writes "
            f"({', '.join(kernel.names[count:])}), which does not fit the call's {given} arguments "
            f"and {len(call.results)} results. Give it its inputs, and then a result or an "
            "in-place argument for each output; or launch it from a function."
        )
    if traced := [name for name, node in keywords.items() if nodes.leaves(node)]:
        raise TypeError(
            f"{call}: {traced[0]} is traced, but {kernel.target.name} needs its value for the "
            f"launch. Declare the callback with static_argnames={traced[0]!r}."
        )
    # A ufunc copies an input that shares memory with an output, unless they are the same object.
    taken_over = {port.donor: Output(index) for index, port in enumerate(call.results)}
    positional = [taken_over.get(n.index, n) if isinstance(n, Operand) else n for n in positional]
    return positional, {name: nodes.realize(node) for name, node in keywords.items()}


def _is_output(node: Node) -> bool:
    return isinstance(node, Output)


def _reading_first(call: Call, kernel: CuPyFunction, inputs: Sequence[Node]) -> Any:
    """A twin that may overwrite inputs. In a kernel they are references, which a write changes."""
    target = kernel.target
    shared = [p for p, node in zip(target.in_params, inputs, strict=True) if _is_output(node)]
    if kernel.reduces or any(p.raw for p in (*shared, *target.out_params)):
        raise TypeError(
            f"{call}: {target.name} would overwrite its input {shared[0].name} while other threads "
            "still read it. Give the result memory of its own, without inplace or "
            "input_output_aliases."
        )

    def declared(parameters: Sequence[Any]) -> str:
        return ",".join(
            f"{'raw' * p.raw} {p.ctype if p.dtype is None else np.dtype(p.dtype)} {p.name}"
            for p in parameters
        )

    saved = "".join(f"const auto _old_{p.name} = {p.name};" for p in shared)
    shadows = "".join(f"const auto {p.name} = _old_{p.name};" for p in shared)
    return type(target)(
        declared(target.in_params),
        declared(target.out_params),
        f"{saved} {{ {shadows}\n{target.operation}\n; }}",
        target.name,
        target.reduce_dims,
        target.preamble,
        **target.kwargs,
    )


def _vmap_method(call: Call, kernel: CuPyFunction) -> str | None:
    if kernel.uses_positions:
        return "sequential"
    return "expand_dims" if kernel.is_elementwise else call.callee.vmap_method


def _shape(call: Call, node: Node) -> Shape:
    if isinstance(node, Operand | Output):
        return (call.operands if isinstance(node, Operand) else call.results)[node.index].shape
    return tuple(getattr(getattr(node, "value", None), "shape", ()))


def _aligned(
    call: Call, inputs: Sequence[Node], operands: Sequence[jax.Array], batch_rank: int
) -> tuple[Call, list[jax.Array]]:
    """Gives all inputs one rank, so that broadcasting lines batch axes up with batch axes."""
    rank = max(
        len(_shape(call, node)) for node in (*inputs, *map(Output, range(len(call.results))))
    )
    ports, values = list(call.operands), list(operands)
    for index in {node.index for node in inputs if isinstance(node, Operand)}:
        shape = (1,) * (rank - len(ports[index].shape)) + ports[index].shape
        ports[index] = dataclasses.replace(ports[index], shape=shape)
        values[index] = jnp.reshape(values[index], values[index].shape[:batch_rank] + shape)
    return dataclasses.replace(call, operands=tuple(ports)), values


def _with_axes(
    call: Call, kernel: CuPyFunction, inputs: Sequence[Node], options: dict[str, Any]
) -> dict[str, Any]:
    """A reduction's axes, counted from the end so that they leave the batch axes alone."""
    shape = np.broadcast_shapes(*kernel.looped([_shape(call, node) for node in inputs]))
    result, every = call.results[0].shape, range(-len(shape), 0)
    keepdims = options.get("keepdims", len(result) == len(shape))
    if options.get("axis") is not None:
        axes = normalize_axis_tuple(options["axis"], len(shape))
        return {"axis": tuple(every[axis] for axis in axes), "keepdims": keepdims}

    def reduced(axes: tuple[int, ...]) -> Shape:
        return tuple(1 if a in axes else shape[a] for a in every if keepdims or a not in axes)

    subsets = (s for n in range(len(shape), -1, -1) for s in itertools.combinations(every, n))
    fitting = [axes for axes in subsets if reduced(axes) == result]
    # It makes no difference which axes of size 1 are reduced.
    if len({tuple(axis for axis in axes if shape[axis] != 1) for axes in fitting}) != 1:
        raise ValueError(
            f"{call}: {'more than one' if fitting else 'no'} choice of axes reduces shape {shape} "
            f"to {result}, the shape of {call.results[0].name}. Call it with axis=, or launch "
            f"{kernel.target.name} from a function that gives it."
        )
    return {"axis": fitting[0], "keepdims": keepdims}
