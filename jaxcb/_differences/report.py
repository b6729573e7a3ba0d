"""Words what finite differences have found wrong."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from jaxcb._autodiff import flat
from jaxcb._base.errors import CallbackError
from jaxcb._base.warn_once import WarnOnce
from jaxcb._differences.numerics.findings import Findings, Place
from jaxcb._differences.numerics.steps import Method
from jaxcb._model.operation import Port


def report(
    name: str,
    findings: Findings,
    method: Method,
    inputs: Sequence[Port],
    results: Sequence[Port],
    once: WarnOnce,
) -> None:
    """Raises for a declaration that the function contradicts, and warns of the rest."""

    def moved(place: Place) -> str:
        names = ", ".join(entry_name(inputs, index) for index in place.inputs[:3])
        return names + (f" and {more:,} more" if (more := len(place.inputs) - 3) > 0 else "")

    if findings.contradiction:
        place, real, predicted, is_sparse = findings.contradiction
        found = (
            f"{name}.def_finite_difference: a real step in {moved(place)} changes "
            f"{entry_name(results, place.result)} by {real:.4g}, where the slopes give "
            f"{predicted:.4g}. "
        )
        causes = ["sparsity lacks an entry in that row. Add it; jaxcb.check names it"]
        if method == "complex":
            causes = [
                'the function is not analytic, as method="complex" needs. Replace abs, conj, .real '
                'and np.linalg.norm, or use method="central"',
                *causes * is_sparse,
            ]
        raise CallbackError(f"{found}So {'. Or '.join(causes)}.")
    if findings.unsteady:
        place, steps, slopes = findings.unsteady
        shown = np.unique(np.linspace(0, len(steps) - 1, 5).round().astype(int))
        seen = ", ".join(f"{slopes[at]:.4g} at {steps[at]:.2g}" for at in shown)
        once.warn(
            f"unsteady in {_port_at(inputs, place.inputs[0])[0].name}",
            f"{name}: the derivative of {entry_name(results, place.result)} in {moved(place)} is "
            f"NaN, since no step gives a steady slope. The slopes, by step, were {seen}. The "
            "function may jump there, end there, or be too noisy. To take a difference all the "
            "same, give def_finite_difference a step= and a scale=, or the domain's bounds=.",
        )
    if findings.stairs:
        once.warn(
            "stairs",
            f"{name}: short steps in {moved(findings.stairs)} changed nothing and long ones did, "
            "so jaxcb takes that for rounding, and gives the slope of the long ones. If the "
            "function is meant to be a staircase, as floor is, put the argument in "
            "nondiff_argnames.",
        )


def entry_name(ports: Sequence[Port], index: int) -> str:
    """For a place in the flattened ports."""
    port, offset = _port_at(ports, index)
    entry, part = divmod(offset, flat.parts(port))
    subscript = str([int(at) for at in np.unravel_index(entry, port.shape)]) if port.shape else ""
    return port.name + subscript + ((".real", ".imag")[part] if flat.parts(port) == 2 else "")


def _port_at(ports: Sequence[Port], index: int) -> tuple[Port, int]:
    pairs = zip(ports, flat.spans(map(flat.width, ports)), strict=True)
    return next((port, int(index) - span.start) for port, span in pairs if int(index) in span)
