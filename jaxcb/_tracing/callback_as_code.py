"""One callback as the code of another: which of its options hold, and which cannot."""

from __future__ import annotations

from jaxcb._model.operation import Code, Function
from jaxcb._tracing.declaration import Declaration

_CALLEE_OPTIONS = (
    "arrays",
    "compute_dtype",
    "vmap_method",
    "zero_out",
    "executor",
    "nan_on",
    "progress",
)


def code_of(callback: Declaration, function: Function) -> Code:
    """`function` is the callback's own, perhaps bound to an object."""
    callee, given = callback.callee, callback.options
    options = {name: getattr(callee, name) for name in _CALLEE_OPTIONS if name in given}
    if callee.copies_inputs or callback.copied:
        options["copies_inputs"] = True
    if callee.calls_jax:
        options |= {"calls_jax": True, "arrays": callee.arrays}
    if callee.executor is not None:
        options["arrays"] = callee.arrays
    if given.get("thread_safe") is False:
        options.setdefault("vmap_method", "sequential")
    signature = callback.signature if callback.ufunc is None else None
    result_rank = None
    if signature and signature.outputs and callee.vmap_method != "expand_dims":
        result_rank = max(map(len, signature.outputs))
    return Code(
        function=function,
        options=(*options.items(), ("platform_functions", callee.platform_functions)),
        fortran=tuple(callback.fortran.items()) if "order" in given else (),
        locks=callee.locks,
        result_rank=result_rank,
    )


def check_can_serve(name: str, callback: Declaration, owner: Declaration | None) -> None:
    """Refuses the options that change a call's form, unless it stands for an `owner` with them."""

    def form(declaration: Declaration) -> dict[str, object]:
        positional = declaration.parameters.positional
        places = {label: position for position, label in enumerate(positional)}
        return {
            "inplace": {places.get(str(label), label) for label in declaration.inplace},
            "input_output_aliases": dict(declaration.aliases),
            "has_side_effect": declaration.callee.has_side_effect,
            "ordered": declaration.callee.ordered,
            "sharding": declaration.callee.sharding,
        }

    shared = form(owner) if owner else {}
    for option, value in form(callback).items():
        if value and value != shared.get(option):
            remedy = f"Give {owner.name} the same" if owner else "Use a function without it"
            raise TypeError(
                f"{name}: the callback {callback.name} has the option {option}, which cannot hold "
                f"here. {remedy}."
            )
