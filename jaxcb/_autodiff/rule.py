"""What all kinds of derivative rule share, and which rule covers an argument."""

from __future__ import annotations

import collections
import copy
import dataclasses
import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self, TypeAlias, TypeVar

import jax
from jax.ad_checkpoint import checkpoint_name

from jaxcb._autodiff.values import Values
from jaxcb._model.operation import Callee, Code, Operation
from jaxcb._model.parameters import Label, Selection, arrange
from jaxcb._primitive import primitive
from jaxcb._tracing import callback_as_code
from jaxcb._tracing.arguments import Argument
from jaxcb._tracing.declaration import Declaration
from jaxcb._tracing.origin import Origin, TracedCall

Mode: TypeAlias = Literal["forward", "reverse"]


class Point:
    """A call with the operands at which it is differentiated.

    Results are computed on demand, so that a missing rule is reported before the function runs.
    """

    def __init__(
        self,
        call: TracedCall,
        operands: Sequence[Any],
        batch_rank: int,
        forward_pass: Operation | None = None,
    ) -> None:
        """`forward_pass` runs in the call's place, and gives more results after the call's."""
        self.call, self.operands, self.batch_rank = call, operands, batch_rank
        self.forward_pass = forward_pass or call
        #: What `jax.checkpoint`'s policies know its outputs by.
        self.name: str | None = None
        self.computed: dict[Operation, Sequence[Any]] = {}
        #: The forward pass that each deferred rule belongs to, if it has one.
        self.passes: dict[Rule, ForwardPass] = {}
        #: The batch axes that came after the forward pass, such as those of `jacrev`.
        self.direction_axes: Sequence[int] = ()

    def outputs(self, operation: Operation) -> Sequence[jax.Array]:
        if operation not in self.computed:
            self.computed[operation] = [
                checkpoint_name(x, self.name) if self.name and isinstance(x, jax.core.Tracer) else x
                for x in primitive.bind(operation, self.operands, self.batch_rank)
            ]
        return self.computed[operation]

    def moved_to(self, operands: Sequence[jax.Array]) -> Point:
        """The same point and results, with other tracers for the operands."""
        point = copy.copy(self)
        point.operands = operands
        return point

    @functools.cached_property
    def results(self) -> Sequence[jax.Array]:
        return self.outputs(self.forward_pass)[: len(self.call.results)]


class Derivative(Operation):
    """An operation that differentiating a call gives, and that JAX can differentiate again.

    Values are keyed by position among its own operands and results.
    """

    call: TracedCall

    @property
    def callee(self) -> Callee:
        return self.call.callee

    def at_compute_precision(self) -> Self:
        call = self.call.at_compute_precision()
        return dataclasses.replace(self, call=call)  # type: ignore[type-var]

    def jvp(self, operands: Sequence[jax.Array], tangents: Values, batch_rank: int) -> Values:
        raise NotImplementedError

    def transpose(
        self, known: Values, unknown: list[int], cotangents: Values, batch_rank: int
    ) -> Values:
        """The cotangents of the operands `unknown`, in which it must be linear."""
        raise NotImplementedError


class LinearAtPoint(Derivative):
    """A derivative that is applied to tangents or cotangents, and is linear in those.

    Its first `point_size` operands say where the derivative is taken.
    """

    if TYPE_CHECKING:

        @property
        def point_size(self) -> int: ...

        @property
        def transposed(self) -> bool: ...

    def restricted(self, inputs: Collection[int], outputs: Collection[int]) -> Self:
        """Keeps the linear operands, and the results, at the given positions."""
        raise NotImplementedError

    def flipped(self) -> Self:
        return dataclasses.replace(self, transposed=not self.transposed)  # type: ignore[type-var]

    def transpose(
        self, known: Values, unknown: list[int], cotangents: Values, batch_rank: int
    ) -> Values:
        size = self.point_size
        if min(unknown) < size:
            raise self._not_linear(unknown)
        flipped = self.restricted([position - size for position in unknown], cotangents).flipped()
        point = [known[position] for position in range(size)]
        values = primitive.bind(flipped, [*point, *cotangents.values()], batch_rank)
        return dict(zip(unknown, values, strict=True))

    def _linear_tangents(
        self, operands: Sequence[jax.Array], tangents: Values, batch_rank: int
    ) -> Values:
        """The part of its JVP that leaves the point where it is."""
        size = self.point_size
        linear = {p - size: tangent for p, tangent in tangents.items() if p >= size}
        if not linear:
            return {}
        narrowed = self.restricted(linear, range(len(self.results)))
        values = primitive.bind(narrowed, [*operands[:size], *linear.values()], batch_rank)
        return dict(enumerate(values))

    def _not_linear(self, positions: Collection[int]) -> TypeError:
        """The error for a transposition in some of the point's own operands."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False, kw_only=True)
class Rule:
    """What one `def_*` method declares. Each kind is a `DirectRule` or a `DeferredRule`."""

    #: The method's name, after `def_`.
    kind: ClassVar[str]
    #: Of the rules that cover an argument, the lowest rank wins, and then the newest.
    rank: ClassVar[int]
    modes: ClassVar[tuple[Mode, ...]] = ("forward", "reverse")

    #: None for the kind's default.
    wrt: tuple[Label, ...] | None
    #: Whether `wrt` was a tuple.
    is_joint: bool

    @classmethod
    def selection(cls, owner: Declaration, wrt: Selection | None) -> dict[str, Any]:
        """Checks `wrt` as the user gave it, and returns the fields that stand for it."""
        name = f"{owner.name}.def_{cls.kind}"
        if owner.callee.has_side_effect:
            raise TypeError(
                f"{name}: a callback with side effects cannot be differentiated. Split it into "
                "a pure callback, which has the rule, and one for the effect."
            )
        labels = None if wrt is None else owner.parameters.resolve(name, "wrt", wrt)
        if labels == ():
            raise ValueError(f"{name}: wrt={wrt!r} covers nothing. Name at least one argument.")
        for label in labels or ():
            if label in owner.static or label in owner.nondiff:
                raise ValueError(
                    f"{name}: wrt names {label!r}, which is static or in nondiff_argnames. "
                    "Remove it from one or the other."
                )
        is_joint = isinstance(wrt, tuple | list) or wrt == (owner.parameters.rest or ())
        return {"wrt": labels, "is_joint": is_joint}

    def covered(self, origin: Origin) -> list[Argument]:
        candidates = [argument for argument in origin.primals if not argument.is_in(origin.nondiff)]
        return [a for a in candidates if self.wrt is None or a.is_in(self.wrt)]

    def covered_operands(self, call: TracedCall) -> tuple[int, ...]:
        """The indices of the floating operands among the arguments that the rule covers."""
        indices = (index for argument in self.covered(call.origin) for index in argument.operands)
        return tuple(index for index in indices if call.operands[index].is_inexact)

    def _named_or_first(self, origin: Origin) -> list[Argument]:
        """In the order of `wrt`; by default, the first traced argument."""
        if self.wrt is None:
            return [argument for argument in origin.primals if argument.is_traced][:1]
        return [a for label in self.wrt for a in origin.primals if label in a.labels]

    def names(self, parameter: str) -> bool:
        """Whether the rule's code asks for a value by name."""
        return False


class ForwardPass(Derivative):
    """An operation that runs in the place of a call that is being differentiated.

    It takes the call's operands. It gives the call's results, and then what a rule needs: a ticket,
    a Jacobian or a record.
    """

    if TYPE_CHECKING:

        @property
        def rule(self) -> Rule: ...

    def extra_tangents(self, point: Point, tangents: Values) -> Values:
        return {}

    def on_demand(self) -> Self:
        """A copy that runs the plain call, unless `require` is called before it is lowered."""
        return self

    def require(self) -> None:
        pass

    def pruned(self, used: Sequence[bool]) -> tuple[Operation, Sequence[bool]]:
        count = len(self.call.results)
        if any(used[count:]):
            return super().pruned(used)
        return self.call, [index < count for index in range(len(used))]


class DirectRule(Rule):
    """Gives the tangent as JAX code that JAX can transpose, and differentiate again."""

    #: Whether that code is the user's own.
    is_jax_code: ClassVar[bool] = False

    def forward_pass(self, call: TracedCall) -> ForwardPass | None:
        return None

    def tangents(self, point: Point, tangents: Values) -> Values:
        raise NotImplementedError


class DeferredRule(Rule):
    """Gives first derivatives. It waits inside a `Jacobian` until the mode is known."""

    #: The primals that it reads; None for all.
    needs: tuple[Label, ...] | None = None

    def reads(self, argument: Argument) -> bool:
        return self.needs is None or argument.is_in(self.needs)

    def forward_pass(self, call: TracedCall) -> ForwardPass | None:
        """The forward pass whose last result this rule needs, if there is one."""
        return None

    def push_forward(self, point: Point, tangents: Values, live: Sequence[int]) -> Values:
        """The tangents of at least the results `live`."""
        raise NotImplementedError

    def pull_back(self, point: Point, cotangents: Values, wanted: Sequence[int]) -> Values:
        """The cotangents of at least the operands `wanted`."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False, kw_only=True)
class CodeRule(Rule):
    """A rule that is a function of the user's."""

    code: Code
    #: Set if that function is a callback itself.
    callback: Declaration | None = None
    symbolic_zeros: bool = False
    adjoint: bool = False

    def fitted_to(self, owner: Declaration) -> Self:
        """Checks the code against the callback that it is declared on."""
        return self

    def names(self, parameter: str) -> bool:
        return parameter in self.code.parameters.named

    def _require_plain_function(self, owner: Declaration) -> None:
        if self.code.options:
            raise TypeError(
                f"{owner.name}.def_{self.kind}: got a callback, which can return only its own "
                "result. Give a plain Python function."
            )

    def _check_parameters(self, owner: Declaration, expected: str, *optional: str) -> None:
        """For code that takes the primals and a direction by position."""
        if self.callback is not None:
            callback_as_code.check_can_serve(f"{owner.name}.def_{self.kind}", self.callback, None)
        parameters = self.code.parameters
        named = parameters.named.keys() & {"out", "result", *optional, *map(str, owner.static)}
        try:
            if not (owner.parameters.rest_keywords and owner.static):
                arrange(parameters.signature, [None, None], dict.fromkeys(named))
        except TypeError as error:
            raise TypeError(
                f"{owner.name}.def_{self.kind}: the rule's parameters {parameters.signature} do "
                f"not fit ({error}). Take {expected}, and by name "
                f"{', '.join(f'`{name}`' for name in ('result', *optional))} or a static argument."
            ) from None


R = TypeVar("R", bound=Rule)


def declared(origin: Origin, kind: type[R]) -> list[R]:
    """The rules of a class, in order of precedence."""
    rules = origin.rules.newest_first if origin.rules else ()
    return sorted((rule for rule in rules if isinstance(rule, kind)), key=lambda rule: rule.rank)


def choose(origin: Origin, rules: Sequence[R], mode: Mode | None = None) -> dict[str, R]:
    """For the name of each argument, the first of `rules` that covers it in a mode."""
    return {
        argument.name: rule
        for rule in reversed(rules)
        if mode is None or mode in rule.modes
        for argument in rule.covered(origin)
    }


def by_direct_rule(call: TracedCall, operands: Sequence[int]) -> dict[DirectRule | None, list[int]]:
    """Groups operands by the rule that differentiates them, with None for the deferred rules."""
    origin = call.origin
    chosen = choose(origin, declared(origin, Rule))
    groups: dict[DirectRule | None, list[int]] = collections.defaultdict(list)
    for argument, own in origin.owners(operands):
        rule = chosen.get(argument.name)
        if rule is None or not set(own).isdisjoint(origin.refs):
            raise _not_differentiable(call, argument)
        groups[rule if isinstance(rule, DirectRule) else None] += own
    return groups


def _not_differentiable(call: TracedCall, argument: Argument) -> TypeError:
    origin, name = call.origin, argument.name
    constant = f"put it in nondiff_argnames={name!r}"
    if not set(argument.operands).isdisjoint(origin.refs):
        reason = f"it is a Ref. Pass its value, {name}[...], and store the result; or {constant}"
    elif call.callee.has_side_effect:
        reason = f"the callback has side effects. Give it no floating result, or {constant}"
    elif origin.rules is None:
        reason = (
            "pure_callback takes no rules. Use buffer_callback with def_jvp and def_vjp, or "
            "jax.lax.stop_gradient"
        )
    else:
        reason = (
            f"no rule covers it. Add {call}.def_jvp and def_vjp (or def_transpose, def_jax_jvp "
            f"or def_finite_difference); or, if it is a constant, {constant}"
        )
    return TypeError(f"{call}: cannot differentiate with respect to {name}: {reason}.")


def missing_order(call: TracedCall, first: Sequence[int], second: Sequence[int]) -> TypeError:
    inner = ", ".join(call.origin.names(first))
    outer = ", ".join(call.origin.names(second)) or "its result"
    return TypeError(
        f"{call}: cannot take a second derivative, in {inner} and then in {outer}: its rule "
        f"gives first derivatives only. Add {call}.def_jax_jvp, or def_transpose for an argument "
        "that it is linear in, or def_finite_difference for an approximation."
    )
