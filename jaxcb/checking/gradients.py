"""Checks derivative rules against finite differences, and against one another."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxcb._autodiff.jacobian_operator import OperatorRule
from jaxcb._autodiff.jax_jvp import JaxJvpRule
from jaxcb._autodiff.linear import TransposeRule
from jaxcb._autodiff.rule import CodeRule, DirectRule, Rule, choose, declared
from jaxcb._autodiff.value_and_jacobian import ValueAndJacobianRule
from jaxcb._base import dtypes
from jaxcb._differences.options import for_argument
from jaxcb._differences.rule import FiniteDifferenceRule
from jaxcb._model.operation import AUTOGRAD
from jaxcb.checking.consistency import check_vmap
from jaxcb.checking.patterns import check_pattern
from jaxcb.checking.slopes import Reference, Slope
from jaxcb.checking.steps import advise_on_steps, doubt_tolerance
from jaxcb.checking.subject import Subject, Wide, distance, norm, size_of, unless_it_raises, widen

#: How far the slope of an adaptive solver, at SciPy's default tolerance, may be from the exact one.
_SOLVER_TOLERANCE = 0.05
_DIFFERENCES = "finite differences"


def check_rules(subject: Subject) -> Iterator[str]:
    origin = subject.origin
    rules = declared(origin, Rule)
    chosen = [choose(origin, rules, "forward"), choose(origin, rules, "reverse")]
    for argument in origin.primals:
        if not argument.is_traced or argument.is_in(origin.nondiff) or not subject.inexact_results:
            continue
        used = [by_name.get(argument.name) for by_name in chosen]
        forward, reverse = (rule if isinstance(rule, CodeRule) else None for rule in used)
        differences = subject.differences(argument)
        # Reverse mode takes its columns from an exact JVP, so then no step is taken.
        takes_steps = isinstance(used[0], FiniteDifferenceRule)
        pattern = differences and for_argument(differences.patterns, argument)
        references = []
        for operand in subject.inexact(argument.operands):
            name = subject.leaves[operand].name
            if not (forward or reverse or differences):
                yield f"skipped: {name} has no rule to test"
                continue
            here = _Derivative(subject, operand, forward, reverse)
            if forward or reverse:
                yield from _check_operand(here, subject, operand, forward, reverse)
            if pattern and used[0]:
                directions = here.reference.random_directions
                yield check_pattern(subject, argument, operand, pattern, directions)
            if differences and takes_steps:
                yield from here.check_differences(differences)
                references.append(here.reference)
            elif not (differences or (forward and reverse)):
                yield f"skipped: {name} has no def_{'vjp' if forward else 'jvp'}"
        if differences and references:
            yield from advise_on_steps(subject, argument, differences, references)


def _check_operand(
    here: _Derivative, subject: Subject, operand: int, forward: Rule | None, reverse: Rule | None
) -> list[str]:
    lines = list(here.check())
    if here.near_misses:
        # A solver's error differs from point to point, and a wrong constant does not.
        elsewhere = _Derivative(subject.scaled(operand, 0.8125), operand, forward, reverse)
        with contextlib.suppress(AssertionError):  # It may be larger there.
            list(elsewhere.check())
        for where, (factor, failure) in here.near_misses.items():
            other = elsewhere.near_misses.get(where)
            if other and abs(other[0] - factor) < abs(1 - factor) / 100:
                raise failure
    return lines


class _Derivative:
    """The derivative in one operand."""

    def __init__(
        self,
        subject: Subject,
        operand: int,
        forward: Rule | None = None,
        reverse: Rule | None = None,
    ) -> None:
        self._subject, self._operand = subject, operand
        self._forward = forward
        # JAX transposes its own code, which leaves nothing to test.
        self._reverse = None if isinstance(reverse, JaxJvpRule | ValueAndJacobianRule) else reverse
        self._x, self._name = subject.values[operand], subject.leaves[operand].name
        self.reference = Reference(subject, operand)
        self.directions, self._slopes = self.reference.directions, self.reference.slopes
        #: For each rule and result that differ only a little: by what factor, and the error.
        self.near_misses: dict[tuple[Rule, int], tuple[float, AssertionError]] = {}

    def check(self) -> Iterator[str]:
        for result, slope in self._slopes.items():
            reference, source = slope, _DIFFERENCES
            if self._forward is not None:
                tangents = self._jvps(result, self.directions)
                # The forward derivative of a linear function is the function itself.
                is_linear = isinstance(self._forward, TransposeRule)
                if not is_linear:
                    yield self._check_jvp(self._forward, result, tangents, slope)
                reference = Slope(tangents, 0)
                source = "the function" if is_linear else f"def_{self._forward.kind}"
                source += " (the dot-product identity)"
            if self._reverse is not None:
                yield self._check_vjp(self._reverse, result, reference, source)
        self._check_under_vmap()

    def check_differences(self, rule: FiniteDifferenceRule) -> Iterator[str]:
        """In forward mode alone: reverse mode takes the same steps, but one value at a time."""
        source, function = (
            "differences whose step was searched for",
            self._subject.varying([self._operand]),
        )
        is_complex = rule.method == "complex"
        remedy = (
            f"Give scale=, the size of a change that matters in {self._name}; or leave out step=, "
            "and jaxcb searches for one."
        )
        cause = (
            "The function is not analytic, as complex steps need. Replace abs, conj, .real and "
            'np.linalg.norm, or use method="central".'
            if is_complex
            else f"Its step is unfit. {remedy}"
        )
        push = jax.vmap(lambda direction: jax.jvp(function, [self._x], [direction])[1])
        find = functools.partial(push, jnp.stack(self.directions))
        found = find() if is_complex else unless_it_raises(find)
        for result, slope in self._slopes.items():
            tangents = widen(found[result]) if found else None
            is_defined = np.isfinite(widen(self._subject.results[result]))
            allowed = slope.error + 2 * self._tolerance(result) * size_of(slope.value)
            # Where the slope is zero, the error of a real difference is in proportion to the bend.
            allowed += 0 if is_complex else 1e-3 * size_of(slope.value) + slope.bend
            if tangents is None or (is_defined & ~np.isfinite(tangents)).any():
                yield self._at_edge(rule, result)
            elif kink := self._at_kink(rule, result):
                yield kink
            elif distance(tangents, slope.value) > allowed and (slope.is_conclusive or is_complex):
                raise self._failure(rule, result, source, tangents, slope.value, cause)
            else:
                line = self._passed(rule, result, slope, source)
                yield line if slope.is_conclusive or is_complex else f"{line}. {remedy}"

    def _at_edge(self, rule: Rule, result: int) -> str:
        return (
            f"warning: def_{rule.kind} {self._where(result)} gives no derivative here, as at a "
            "jump or the end of the function's domain. There, give bounds=, to keep steps inside"
        )

    def _at_kink(self, rule: Rule, result: int) -> str | None:
        if not self._slopes[result].is_kink:
            return None
        return (
            f"warning: def_{rule.kind} {self._where(result)} is at a kink, where the slopes on the "
            "two sides differ. Try other arguments; or, if one side is never wanted, give "
            "def_finite_difference bounds="
        )

    def _jvps(self, result: int, directions: Sequence[jax.Array]) -> Wide:
        function = self._subject.varying([self._operand])
        return np.stack([widen(jax.jvp(function, [self._x], [v])[1][result]) for v in directions])

    def _check_jvp(self, rule: Rule, result: int, tangents: Wide, slope: Slope) -> str:
        allowed = slope.error + self._tolerance(result) * size_of(slope.value)

        def fits(candidate: Wide) -> bool:
            return distance(candidate, slope.value) <= allowed

        if fits(tangents):
            return self._passed(rule, result, slope, _DIFFERENCES)
        flipped = self._jvps(result, [jnp.conj(v) for v in self.directions])
        if any(map(fits, [tangents.conj(), flipped, flipped.conj()])):
            cause = "A conjugate is missing, or is one too many; a JVP usually has none."
        else:
            cause = _cause(tangents, slope.value, fits)
        return self._missed(rule, result, _DIFFERENCES, tangents, slope.value, cause)

    def _check_vjp(self, rule: Rule, result: int, reference: Slope, source: str) -> str:
        subject = self._subject
        function = subject.varying([self._operand])
        _, pullback = jax.vjp(lambda x: function(x)[result], self._x)
        weights = [subject.normal(subject.results[result]) for _ in self.directions]
        directions = np.stack([widen(direction) for direction in self.directions])

        def pulled_back(conjugate: Callable[[jax.Array], jax.Array]) -> Wide:
            cotangents = [widen(conjugate(pullback(conjugate(w))[0])) for w in weights]
            return np.asarray(np.stack(cotangents) * directions)

        def totals(terms: Wide) -> Wide:
            return np.asarray(terms.real.reshape(len(weights), -1).sum(axis=1))

        where = f"def_{rule.kind} in {self._name}"
        expected_terms = np.stack([widen(w) for w in weights]) * reference.value
        if not np.isfinite(expected_terms).all():
            return f"skipped: {where}, since the derivative is not finite here"
        terms = pulled_back(lambda value: value)
        found, expected = totals(terms), totals(expected_terms)
        # The terms have random signs, so their errors add up in squares.
        allowed = reference.error + self._tolerance(result) * norm(expected_terms)
        allowed += 4 * subject.epsilon(self._x) * size_of(terms)

        def fits(candidate: Wide) -> bool:
            return distance(candidate, expected) <= allowed

        if fits(found):
            return self._passed(rule, result, reference, source)
        is_complex = dtypes.is_complex(self._x.dtype) or np.iscomplexobj(reference.value)
        if isinstance(rule, OperatorRule):
            cause = (
                "The operator's .T is not its transpose. A LinearOperator's rmatvec has to be the "
                "Hermitian adjoint of its matvec."
            )
        elif is_complex and fits(totals(pulled_back(jnp.conj))):
            cause = (
                "It has a conjugate too many: the rule is the plain transpose. Remove adjoint=True."
                if isinstance(rule, CodeRule) and rule.adjoint
                else "A conjugate is missing: the rule is the Hermitian adjoint, and JAX wants the "
                "plain transpose. Declare it with adjoint=True."
            )
        else:
            cause = _cause(found, expected, fits)
            cause += " Check its conjugates too." * is_complex
        # A sum that happens to cancel must not make a small error look large.
        size = max(norm(expected_terms), size_of(terms))
        return self._missed(rule, result, source, found, expected, cause, size)

    def _check_under_vmap(self) -> None:
        subject, count = self._subject, len(self._subject.values)
        results = subject.inexact_results

        def at(values: Sequence[jax.Array]) -> Callable[[jax.Array], list[jax.Array]]:
            function = subject.varying([self._operand], values[:count])
            return lambda x: [y for i, y in enumerate(function(x)) if i in results]

        def jvp(*values: jax.Array) -> list[jax.Array]:
            return list(jax.jvp(at(values), [values[self._operand]], [values[count]])[1])

        def vjp(*values: jax.Array) -> list[jax.Array]:
            return list(jax.vjp(at(values), values[self._operand])[1](list(values[count:])))

        cotangents = [subject.normal(subject.results[index]) for index in results]
        forward = None if isinstance(self._forward, DirectRule) else self._forward
        for rule, function, linear in [
            (forward, jvp, self.directions[:1]),
            (self._reverse, vjp, cotangents),
        ]:
            if rule is not None:
                values = [*subject.values, *linear]
                name = f"{subject.name}.def_{rule.kind}"
                for start, label in [(0, "every argument"), (count, "the direction alone")]:
                    check_vmap(subject, name, function, values, range(start, len(values)), label)

    def _tolerance(self, result: int) -> float:
        return self._subject.tolerance(self._x, self._subject.results[result])

    def _where(self, result: int) -> str:
        of = f"for {self._subject.result_names[result]} " * (len(self._subject.results) > 1)
        return f"{of}in {self._name}"

    def _passed(self, rule: Rule, result: int, reference: Slope, source: str) -> str:
        if not np.isfinite(reference.value).all():
            return (
                f"inconclusive: def_{rule.kind} {self._where(result)}, since {source} are not "
                "finite here; try other arguments, or at the edge of a domain give "
                "def_finite_difference bounds="
            )
        if reference.is_conclusive:
            return f"ok: def_{rule.kind} {self._where(result)} agrees with {source}"
        return (
            f"inconclusive: def_{rule.kind} {self._where(result)}, since {source} are too noisy "
            "here; try other arguments, or float64"
        )

    def _missed(
        self,
        rule: Rule,
        result: int,
        source: str,
        found: Wide,
        expected: Wide,
        cause: str,
        size: float = 0,
    ) -> str:
        if source == _DIFFERENCES and (kink := self._at_kink(rule, result)):
            return kink
        failure = self._failure(rule, result, source, found, expected, cause)
        difference = distance(found, expected) / (max(size_of(expected), size) or np.nan)
        if not difference <= _SOLVER_TOLERANCE:
            if source == _DIFFERENCES and (doubt := doubt_tolerance(self._name, self.reference)):
                return doubt
            raise failure
        self.near_misses[rule, result] = _factor(found, expected), failure
        return (
            f"inconclusive: def_{rule.kind} {self._where(result)} differs from {source} by "
            f"{difference:.2%}, which a solver's tolerance can explain; tighten that and try again"
        )

    def _failure(
        self, rule: Rule, result: int, source: str, found: Wide, expected: Wide, cause: str
    ) -> AssertionError:
        scale = max(size_of(expected), size_of(found)) or 1
        owner = f"{self._subject.name}.def_{rule.kind}"
        if self._subject.callee.arrays == AUTOGRAD:
            owner = f"{self._subject.name}: PyTorch's derivative"
            cause = "Look for a detach(), a no_grad section, or a wrong `backward` in its code."
        return AssertionError(
            f"{owner} {self._where(result)} disagrees with {source}, "
            f"by a relative error of {distance(found, expected) / scale:.2g}. {cause}"
        )


def _factor(found: Wide, expected: Wide) -> float:
    is_defined = np.isfinite(expected)
    return float(
        np.vdot(expected[is_defined], found[is_defined]).real / (size_of(expected) ** 2 or 1)
    )


def _cause(found: Wide, expected: Wide, fits: Callable[[Wide], bool]) -> str:
    is_defined = np.isfinite(expected)
    if not np.isfinite(found[is_defined]).all():
        return "It gives NaN or infinity. Look for a division by zero."
    if not found.any():
        return "It gives zero. Add the term for this argument."
    if fits(-found):
        return "It has the wrong sign."
    factor = _factor(found, expected)
    if factor and fits(found / factor):
        return f"It gives {factor:.3g} times the right value. Look for a normalisation."
    return "Look for a wrong or missing term."
