"""How often finite differences are right, and in how many calls, beside three libraries."""

import contextlib
import functools
import pathlib
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

sys.path.append(str(pathlib.Path(__file__).parents[1] / "tests"))

import cantera
import jax
import numdifftools
import numpy as np
import scipy.differentiate
from scipy.optimize._numdiff import approx_derivative

import jaxcb

from hard_functions import ROUGH, SMOOTH
from timing import print_table

POINTS = 10
#: A black box, a point, and the error of a Jacobian there.
Trial = tuple[Callable[[Any], Any], Any, Callable[[Any], float]]


def by_jaxcb(function: Any, x: Any, size: int, method: Any = "central") -> Any:
    f = jaxcb.buffer_callback(lambda x: function(x), jax.ShapeDtypeStruct((size,), float))
    f.def_finite_difference(method=method)
    return jax.jacrev(f)(x)


def by_scipy_differentiate(function: Any, x: Any, size: int) -> Any:
    return scipy.differentiate.jacobian(lambda xs: np.apply_along_axis(function, 0, xs), x).df


CONTENDERS: dict[str, Callable[[Any, Any, int], Any]] = {
    "jaxcb": by_jaxcb,
    'jaxcb, "forward"': functools.partial(by_jaxcb, method="forward"),
    "approx_derivative": lambda function, x, size: approx_derivative(function, x),
    "scipy.differentiate": by_scipy_differentiate,
    "numdifftools": lambda function, x, size: numdifftools.Jacobian(function)(x),
}


def trials_of(families: dict[str, Any]) -> list[Trial]:
    return [
        (family.black_box, x, functools.partial(family.error, x))
        for family in families.values()
        for x in family.points(POINTS, seed=2)
    ]


GAS = cantera.Solution("h2o2.yaml")


def ignition_delay(state: Any, is_converged: bool = False) -> Any:
    """Until hydrogen in air has warmed by 400 K, from its temperature, pressure and richness."""
    temperature, pressure, richness = state
    GAS.TP = temperature, pressure
    GAS.set_equivalence_ratio(richness, "H2", {"O2": 1, "N2": 3.76})
    reactor = cantera.IdealGasReactor(GAS, clone=False)
    network, history = cantera.ReactorNet([reactor]), [(temperature, 0.0)]
    if is_converged:
        network.rtol, network.atol = 1e-13, 1e-22
    while temperature + 400 > reactor.T:
        if network.time > 100:
            raise ValueError("It does not ignite.")
        time = network.step()
        history.append((reactor.T, time))
    temperatures, times = np.transpose(history[-4 if is_converged else -2 :])
    return np.polyfit(temperatures - temperature - 400, times, len(times) - 1)[-1:]


def ignition_trials() -> Iterator[Trial]:
    """The reference is a central difference of 0.01%, with the solver at its tightest."""
    converged = functools.partial(ignition_delay, is_converged=True)
    for x in np.random.default_rng(2).uniform([1000, 1e5, 0.5], [1300, 3e5, 2], (POINTS, 3)):
        exact, other = (x * approx_derivative(converged, x, rel_step=h) for h in (1e-4, 2e-4))
        assert abs(other - exact).max() < 1e-3 * abs(exact).max()
        yield (
            ignition_delay,
            x,
            lambda J, x=x, exact=exact: abs(np.ravel(J) * x - exact).max() / abs(exact).max(),
        )


def row(contender: Callable[[Any, Any, int], Any], trials: Sequence[Trial]) -> list[str]:
    errors, calls = np.full(len(trials), np.nan), np.zeros(len(trials))
    for index, (function, x, error_of) in enumerate(trials):

        def counted(x: Any, function: Any = function, index: int = index) -> Any:
            calls[index] += 1 / x.size
            return function(x)

        with contextlib.suppress(ValueError, RuntimeError):
            errors[index] = error_of(np.asarray(contender(counted, x, function(x).size)))
    errors[np.isinf(errors)] = np.nan
    shares = (errors <= 0.01, errors > 0.05, np.isnan(errors))
    return [
        *(f"{own.mean():.0%}" for own in shares),
        f"{np.nanmedian(errors):.0e}",
        f"{calls.mean():.1f}",
    ]


def report() -> None:
    kinds = {
        "Smooth": trials_of(SMOOTH),
        "Rough": trials_of(ROUGH),
        "Cantera's ignition delay": [*ignition_trials()],
    }
    with jax.enable_x64(True), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        table = [
            [f"{kind}, {len(trials)} points" * (name == "jaxcb"), name, *row(contender, trials)]
            for kind, trials in kinds.items()
            for name, contender in CONTENDERS.items()
        ]
    header = ["Within 1%", "Over 5% off", "NaN or an error", "Median error", "Calls per input"]
    print_table(["Functions", "By", *header], table)
