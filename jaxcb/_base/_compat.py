"""Every private, experimental or version-dependent use of JAX.

A private name is looked up when its feature is first used, so that a JAX which has moved it stops
only that feature. What merely saves work, or improves a message, is left out on such a JAX.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Effect, Primitive, find_top_trace
from jax.extend.core.primitives import create_token_p
from jax.interpreters import mlir, partial_eval

TOKEN_TYPE: Any = create_token_p.abstract_eval()[0]

with jax.core.eval_context():
    _EAGER_TRACE = type(find_top_trace(()))


class UnsupportedJax(NotImplementedError):
    pass


def _find(feature: str, path: str) -> Any:
    module, _, name = path.rpartition(".")
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise UnsupportedJax(
            f"jaxcb: {feature} needs {path}, which JAX {jax.__version__} lacks. Upgrade jaxcb, or "
            "install an earlier JAX."
        ) from error


def _optional(path: str) -> Any:
    with contextlib.suppress(UnsupportedJax):
        return _find("", path)
    return None


_TRACES, _DISABLE_JIT = map(_optional, ("jax._src.core.trace_ctx", "jax._src.config.disable_jit"))


def is_offloaded_to_host() -> bool:
    """Whether the equation that is being lowered is inside `compute_on("device_host")`."""
    setting = _optional("jax._src.config.compute_on_context_manager")
    return setting is not None and bool(setting.value == "device_host")


def is_eager() -> bool:
    """Whether no transformation is active, and `jit` would compile and run a function."""
    if _TRACES is not None and _DISABLE_JIT is not None:  # The public way is three times slower.
        return type(_TRACES.trace) is _EAGER_TRACE and not _DISABLE_JIT.value
    return type(find_top_trace(())) is _EAGER_TRACE and not jax.config.jax_disable_jit  # type: ignore[attr-defined]


def type_settings() -> tuple[Any, ...]:
    """The settings that the types of a call depend on, besides its arguments."""
    config: Any = jax.config
    mesh = jax.sharding.get_abstract_mesh()
    return config.jax_enable_x64, id(config.jax_explicit_x64_dtypes), mesh


def enclosing_repetitions() -> tuple[int, bool]:
    """The size of the `vmap`s around the code that is being traced, and whether it is a loop's.

    JAX does not always show what lies beyond a `jit` or a loop, so this is a lower bound.
    """
    size, is_in_loop, trace = 1, False, find_top_trace(())
    while trace is not None:
        size *= getattr(getattr(trace, "axis_data", None), "size", 1)
        purpose = getattr(getattr(trace, "frame", None), "debug_info", None)
        is_in_loop |= getattr(purpose, "traced_for", None) in ("scan", "fori_loop")
        trace = getattr(trace, "parent_trace", None)
    return size, is_in_loop


def is_ref(value: object) -> bool:
    return isinstance(value, jax.Ref)


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Makes `jit` compile whatever the settings, as it must to evaluate a primitive."""
    with jax.disable_jit(False), _constant_folding()(False):
        yield


@functools.cache
def _constant_folding() -> Any:
    setting = _optional("jax._src.config.eager_constant_folding")
    return contextlib.nullcontext if setting is None else setting


def jit_as_primitive(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes `debug_nans` blame the function. Looking inside it for the cause would never end."""
    function._apply_primitive = True  # type: ignore[attr-defined]
    return jax.jit(function)


def hold_weakly(parameter_type: type) -> None:
    """Keeps JAX's cache of abstract evaluations from holding on to primitive parameters."""
    if (kinds := _optional("jax._src.util.weakref_cache_key_types")) is not None:
        kinds.add(parameter_type)


def lower_with_devices(primitive: Primitive) -> None:
    """Lets the primitive's lowering rule see the devices."""
    _find("sharding=", "jax._src.dispatch.prim_requires_devices_during_lowering").add(primitive)


def def_jet(primitive: Primitive, rule: Callable[..., Any]) -> None:
    if (rules := _optional("jax.experimental.jet.jet_rules")) is not None:
        rules[primitive] = rule


def before_reverse_mode(primitive: Primitive, prepare: Callable[..., dict[str, Any]]) -> None:
    """Under `grad` or `vjp`, the JVP rule gets `prepare(is_perturbed, **params)` as parameters."""
    rules = _optional("jax._src.interpreters.ad.primitive_linearizations")
    from_jvp = _optional("jax._src.interpreters.ad.fallback_linearize_rule")

    def linearize(is_vjp: bool, is_perturbed: Sequence[bool], *primals: Any, **params: Any) -> Any:
        if is_vjp:
            params = prepare(is_perturbed, **params)
        return from_jvp(primitive, is_vjp, is_perturbed, *primals, **params)

    if rules is not None and from_jvp is not None:
        rules[primitive] = linearize


def when_results_are_unused(primitive: Primitive, prune: Callable[..., tuple[Any, ...]]) -> None:
    """`prune(used, **params)` gives new parameters, and which results and operands remain."""

    # JAX 0.12 puts one more argument before the equation.
    def rule(used: list[bool], *rest: Any) -> tuple[list[bool], Any]:
        equation = rest[-1]
        if not any(used) and not equation.effects:
            return [False] * len(equation.invars), None
        if all(used):
            return [True] * len(equation.invars), equation
        params, kept, unread = prune(used, **equation.params)
        read = [position not in unread for position in range(len(equation.invars))]
        return read, equation.replace(
            params=params,
            invars=list(itertools.compress(equation.invars, read)),
            outvars=list(itertools.compress(equation.outvars, kept)),
        )

    partial_eval.dce_rules[primitive] = rule


@functools.cache
def effect(*, ordered: bool) -> Effect:
    """An effect that JAX takes for `io_callback`'s, but keeps under `grad` and `checkpoint`.

    Being equal gives one order across both kinds of callback, and makes `vmap` refuse a `cond`
    or `while_loop` whose effects it would run for elements that do not reach them.
    """
    feature = "a callback with side effects"
    original = _find(feature, f"jax._src.callback._{'Ordered' * ordered}IOEffect")
    members = {
        "__eq__": lambda self, other: other is self or other is original,
        "__hash__": lambda self: hash(original),
    }
    effect_type = type("CallbackEffect", (type(original),), members)
    for kept in ("custom_derivatives_allowed", "partial_eval_kept", "remat_allowed"):
        _find(feature, f"jax._src.effects.{kept}_effects").add_type(effect_type)
    made: Effect = effect_type()
    return made


_PARTITIONING = "a batch that is split over devices"


def hlo_sharding() -> Any:
    return _find(_PARTITIONING, "jaxlib.xla_client.HloSharding")


def tiled_sharding(devices: Any) -> Any:
    """The last axis of `devices` is that of the replicas."""
    replicated = _find(_PARTITIONING, "jaxlib.xla_client.OpSharding").Type.REPLICATED
    return hlo_sharding().subgroup_with_device_ordering(devices, [replicated])


def sharding_rule(
    operands: Sequence[Sequence[str]],
    results: Sequence[Sequence[str]],
    unsplittable: Sequence[str],
    operation: Any,
) -> Any:
    """Shardy's attribute for an operation with the given factor on each axis."""
    mapping, rule, to_mlir = (
        _find(_PARTITIONING, path)
        for path in (
            "jax.experimental.custom_partitioning.ArrayMapping",
            "jax.experimental.custom_partitioning.SdyShardingRule",
            "jax._src.custom_partitioning_sharding_rule.sdy_sharding_rule_to_mlir",
        )
    )
    return to_mlir(
        rule(
            tuple(mapping(*factors) for factors in operands),
            tuple(mapping(*factors) for factors in results),
            need_replication_factors=tuple(unsplittable),
        ),
        [value.type for value in operation.operands],
        [value.type for value in operation.results],
    )


@functools.cache
def register_partitioner(
    target: str, partition: Callable[..., Any], infer_sharding: Callable[..., Any]
) -> None:
    """Registers with jaxlib's own compiler, and with each plug-in's once it is loaded."""
    register = functools.partial(
        _find(_PARTITIONING, "jaxlib.xla_client.register_custom_call_partitioner"),
        name=target,
        prop_user_sharding=lambda sharding, shape, description: sharding,
        partition=partition,
        infer_sharding_from_operands=infer_sharding,
    )
    _find(_PARTITIONING, "jax._src.xla_bridge.register_plugin_callbacks")(register)
    register()


def emit_host_callback(
    ctx: Any,
    function: Callable[..., Any],
    operands: Sequence[Any],
    token: Any,
    *,
    has_side_effect: bool,
    sharding: Any,
) -> tuple[Sequence[Any], Any]:
    """Emits what `jax.pure_callback` and `io_callback` do; returns the results and the token."""
    place = _find("the route through the host", "jax._src.callback._callback_op_sharding")
    results, token, _ = mlir.emit_python_callback(
        ctx,
        function,
        token,
        list(operands),
        ctx.avals_in,
        ctx.avals_out,
        has_side_effect=has_side_effect,
        returns_token=token is not None,
        sharding=place(ctx.module_context.axis_context, sharding, ctx.avals_out),
    )
    return results, token


def cpu_pool_size() -> int:
    """How many threads the CPU backend has for running programs. Each shard holds one."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    chosen = os.environ.get("PJRT_NPROC", os.environ.get("NPROC", ""))
    return max(int(chosen) if chosen.isdigit() else cores or 1, jax.local_device_count("cpu"))


_SIDE_CLIENT = "JAX code inside a callback"


class SideClient:
    """Runs this thread's JAX code on a CPU client of its own, which needs no other thread.

    A `jax.Array` from outside would still draw the work, or its own copying, to the main client's
    threads. With `moves_arrays`, each operation gets a NumPy view in its place. That bypasses the
    fast path of `jit`, so it is for when those threads may all be waiting in callbacks.
    """

    __slots__ = ("_outer_device", "_outer_trace", "_trace")

    def __init__(self, *, moves_arrays: bool = True) -> None:
        self._trace = _moving_trace() if moves_arrays else None

    def __enter__(self) -> SideClient:
        setting, traces, device = _side_client()
        self._outer_device, self._outer_trace = setting.swap_local(device), traces.trace
        traces.set_trace(self._trace or self._outer_trace)
        return self

    def __exit__(self, *error: object) -> None:
        setting, traces, _ = _side_client()
        traces.set_trace(self._outer_trace)
        setting.set_local(self._outer_device)


@functools.cache
def _side_client() -> tuple[Any, Any, Any]:
    make_client = _find(_SIDE_CLIENT, "jaxlib.xla_client.make_cpu_client")
    return (
        _find(_SIDE_CLIENT, "jax._src.config.default_device"),
        _find(_SIDE_CLIENT, "jax._src.core.trace_ctx"),
        make_client(asynchronous=False, num_devices=1).devices()[0],
    )


@functools.cache
def _moving_trace() -> Any:
    client, array_type = _side_client()[2].client, _find(_SIDE_CLIENT, "jax._src.array.ArrayImpl")

    def moved(value: Any) -> Any:
        if jax.numpy.issubdtype(getattr(value, "dtype", bool), jax.dtypes.prng_key):
            data = moved(jax.random.key_data(value))
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(value))
        if type(value) is not array_type or next(iter(value.devices())).client is client:
            return value
        return np.asarray(value).item() if value.weak_type and not value.ndim else np.asarray(value)

    def process_primitive(self: Any, primitive: Primitive, args: Any, params: Any) -> Any:
        with jax.core.eval_context():
            return primitive.bind(*map(moved, args), **params)

    return type("MovingTrace", (_EAGER_TRACE,), {"process_primitive": process_primitive})()


@contextlib.contextmanager
def forbidding_jax() -> Iterator[None]:
    """Makes any JAX computation or transfer on this thread raise."""
    with jax.no_execution(True), jax.transfer_guard_host_to_device("disallow_explicit"):
        yield


def is_forbidden_jax_error(error: BaseException) -> bool:
    """Whether `forbidding_jax` caused an error."""
    return isinstance(error, RuntimeError | ValueError) and any(
        isinstance(text, str)
        and ("no_execution config option" in text or "Disallowed host-to-device" in text)
        for text in error.args
    )
