"""What the pickles in this folder were made from. They name these functions, so none may go."""

import concurrent.futures
import pathlib
import pickle

import jax
import numpy as np

import jaxcb
from jaxcb import buffer_callback


def load(name, release="be61144"):
    return pickle.loads((pathlib.Path(__file__).with_name(release) / f"{name}.pickle").read_bytes())


def sine(x, out):
    np.sin(x, out=out)


def sine_jvp(primals, tangents, out):
    out[...] = np.cos(primals.x) * tangents.x


def sine_vjp(primals, cotangent):
    return np.cos(primals.x) * cotangent


def sine_and_slope(x):
    return np.sin(x), np.cos(x)


def sine_and_jacobian(x):
    return np.sin(x), np.diag(np.cos(x))


def slope_times(primals, direction, residual):
    return residual * (direction.x if isinstance(direction, tuple) else direction)


def sine_jax_jvp(primals, tangents):
    return jax.numpy.cos(primals.x) * tangents.x


def power(x, n, weight):
    return weight * x**n


def power_vjp(primals, cotangent, n):
    return primals.weight * n * primals.x ** (n - 1) * cotangent, None


def accumulate(x, out):
    out += x


def double_in_place(x):
    x *= 2


def like(x):
    return x


def negative_fails(x):
    if (x < 0).any():
        raise ArithmeticError
    return x


@buffer_callback
def decorated(x):
    return 3 * x


def _with(callback, *steps):
    for method, options, function in steps:
        decorator = getattr(callback, method)(**options)
        if function is not None:
            decorator(function)
    return callback


def sines():
    """Each is `sin`, with a derivative in both modes."""
    jvp = ("def_jvp", {"wrt": "x", "needs": "x", "symbolic_zeros": True}, sine_jvp)
    vjp = ("def_vjp", {"needs": ("x",), "adjoint": True}, sine_vjp)
    steps = {
        "jvp_and_vjp": [jvp, vjp],
        "residual": [
            ("def_fwd", {"copy_inputs": "x"}, sine_and_slope),
            ("def_jvp", {}, slope_times),
            ("def_vjp", {}, slope_times),
        ],
        "value_and_jacobian": [("def_value_and_jacobian", {"wrt": "x"}, sine_and_jacobian)],
        "jax_jvp": [("def_jax_jvp", {}, sine_jax_jvp)],
        "finite_difference": [("def_finite_difference", {}, None)],
        "scaled_difference": [
            ("def_finite_difference", {"wrt": "x", "step": 1e-2, "scale": {"x": np.ones(3)}}, None)
        ],
    }
    options = {
        "layout": {"order": {"x": "F"}, "compute_dtype": np.float64, "signature": "(n)->(n)"},
        "threads": {"vmap_method": "parallel", "thread_safe": True, "copy_inputs": "x"},
        "host": {"arrays": "numpy", "calls_jax": True, "progress": True},
        "executor": {"executor": concurrent.futures.ThreadPoolExecutor(1)},
        "type": {"result_shape_dtypes": jax.ShapeDtypeStruct((3,), np.float32)},
        "type_by_name": {"result_shape_dtypes": "x"},
        "type_by_function": {"result_shape_dtypes": like},
    }
    made = {name: _with(buffer_callback(sine), *own) for name, own in steps.items()}
    made |= {name: _with(buffer_callback(sine, **own), jvp, vjp) for name, own in options.items()}
    platform = ("def_platform", {"platform": "cpu"}, sine)
    return made | {"platform": _with(buffer_callback(like), platform, jvp, vjp)}


def others():
    negative = buffer_callback(np.negative)
    return {
        "transpose": _with(buffer_callback(np.negative), ("def_transpose", {}, negative)),
        "static": _with(
            buffer_callback(power, static_argnames="n", nondiff_argnames="weight"),
            ("def_vjp", {}, power_vjp),
        ),
        "static_by_position": buffer_callback(power, static_argnums=1),
        "zero_out": buffer_callback(accumulate, zero_out=True),
        "aliases": buffer_callback(accumulate, input_output_aliases={0: 0}),
        "inplace": buffer_callback(double_in_place, inplace="x"),
        "effect": buffer_callback(like, has_side_effect=True, ordered=True, sharding=None),
        "nan_on": buffer_callback(negative_fails, nan_on=(ArithmeticError,)),
        "decorated": decorated,
        "function_of_decorated": _FunctionOfDecorated(),
        "memoized": jaxcb.memoize(like, maxsize=2),
    }


class _FunctionOfDecorated:
    """Pickles as a worker's task does a function whose name now means its callback."""

    def __reduce__(self):
        return jaxcb._base.portable.findable(decorated.__wrapped__).__reduce__()


def public_names():
    """With the types of what they return."""
    memoized = jaxcb.memoize(like)
    return {name: getattr(jaxcb, name) for name in jaxcb.__all__} | {
        "Context": jaxcb._runtime.context.Context,
        "Memoized": type(memoized),
        "CacheInfo": type(memoized.cache_info()),
        "Report": type(jaxcb.check(decorated, 1.0)),
    }


def pytorch():
    import torch

    return {"function": jaxcb.torch_callback(torch.sin, compute_dtype=np.float64)}
