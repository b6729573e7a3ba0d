"""What the primitive is applied to: a description of one call, on one batch element."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import jax
import numpy as np

from jaxcb import _core
from jaxcb._base import _compat, dtypes
from jaxcb._base.dtypes import DType
from jaxcb._base.warn_once import WarnOnce
from jaxcb._model import nodes
from jaxcb._model.functions import PythonFunction
from jaxcb._model.native_function import NativeFunction
from jaxcb._model.nodes import Node
from jaxcb._model.parameters import Label, Parameters, arrange

Function: TypeAlias = PythonFunction | NativeFunction
HostArray: TypeAlias = np.ndarray[Any, Any]

#: The methods under which the handler loops over the batch.
LOOPED_METHODS = ("sequential", "parallel")
#: The arrays of `torch_callback`: tensors that record gradients, with int32 widened to int64.
AUTOGRAD = "autograd"


@dataclass(frozen=True)
class Port:
    """One operand or result, without its batch axes."""

    name: str
    shape: tuple[int, ...]
    dtype: DType
    fortran: bool = False
    #: The operand whose memory and values a result takes over.
    donor: int | None = None
    #: False for a result that a rule may leave unwritten.
    wanted: bool = True
    #: Whether `copy_inputs` names its argument.
    copied: bool = False
    #: Whether a real value that is returned for this complex result is an error.
    refuses_real: bool = False
    #: Whether it is a result of integers or Booleans only because the arguments are such.
    refuses_fractions: bool = False
    #: Whether it is jaxcb's own, so that its dtype is not the function's to choose.
    is_internal: bool = False

    @property
    def is_inexact(self) -> bool:
        return dtypes.is_inexact(self.dtype)


@dataclass(frozen=True)
class Code:
    """A function that runs for another callback, as a rule or on one platform.

    If it is a callback itself, it keeps the options that it was given, and inherits the others.
    """

    function: Function
    #: Fields of `Callee`.
    options: tuple[tuple[str, Any], ...] = ()
    #: Whether an argument, or "out", is in Fortran order; None is the default.
    fortran: tuple[tuple[Label | None, bool], ...] = ()
    locks: tuple[_core.Lock, ...] = field(default=(), repr=False)
    #: The most axes that its signature allows in a result, if it cannot take more.
    result_rank: int | None = None

    @property
    def parameters(self) -> Parameters:
        return self.function.parameters

    def weakened(self) -> Code:
        return dataclasses.replace(self, function=self.function.weakened())


@dataclass(frozen=True)
class NanOn:
    exceptions: tuple[type[BaseException], ...]
    #: Shared by a callback's programs and rules, so that only the first failure warns.
    once: WarnOnce = field(default_factory=WarnOnce, repr=False)


@dataclass(frozen=True)
class Callee:
    """The function to run, with the options that its rules inherit."""

    name: str
    function: Function
    #: The option of that name, or `AUTOGRAD`.
    arrays: str
    vmap_method: str | None
    compute_dtype: DType | None
    zero_out: bool
    locks: tuple[_core.Lock, ...] = field(repr=False)
    platform_functions: tuple[tuple[str, Code], ...] = ()
    has_side_effect: bool = False
    ordered: bool = False
    sharding: Any = None
    #: Whether every argument is a private copy.
    copies_inputs: bool = False
    calls_jax: bool = False
    #: An `ExecutorSource`.
    executor: nodes.Static | None = None
    nan_on: NanOn | None = None
    progress: bool = False
    #: If the code is a rule: the name of the method that declared it, after `def_`.
    rule: str | None = None

    def for_rule(self, kind: str, **changes: Any) -> Callee:
        return dataclasses.replace(self, name=f"{self.name}.def_{kind}", rule=kind, **changes)

    def weakened(self) -> Callee:
        return dataclasses.replace(
            self,
            function=self.function.weakened(),
            platform_functions=tuple((p, f.weakened()) for p, f in self.platform_functions),
        )


class ResidualRole:
    """Marks a call that makes or takes a residual. `_residuals` has the two kinds."""

    def weakened(self) -> Self:
        raise NotImplementedError

    def for_worker(self) -> Self:
        raise NotImplementedError


class Operation:
    """The primitive's parameter: a `Call`, or a derivative that is made of calls.

    Every operand and result has the same number of leading batch axes. An operand has size 1
    along those that it is not mapped over.
    """

    if TYPE_CHECKING:

        @property
        def callee(self) -> Callee: ...
        @property
        def results(self) -> tuple[Port, ...]: ...

    def __init_subclass__(cls) -> None:
        _compat.hold_weakly(cls)

    def __str__(self) -> str:
        return self.callee.name

    def expand(self, operands: Sequence[jax.Array], batch_rank: int) -> Sequence[jax.Array]:
        """Computes the results by simpler operations."""
        raise NotImplementedError

    def needs_x64(self) -> bool:
        """Whether `expand` uses 64-bit types."""
        return False

    def for_eager_program(self) -> Operation | None:
        """A copy that keeps no function alive, to be a key in a cache. None if there is none."""
        return None

    def at_compute_precision(self) -> Self:
        """With the types in which the function sees its values."""
        raise NotImplementedError

    def with_batch_axis(self, is_mapped: Sequence[bool]) -> Operation:
        """For one more `vmap`, which maps these of its operands."""
        return self

    def pruned(self, used: Sequence[bool]) -> tuple[Operation, Sequence[bool]]:
        """A cheaper operation that has at least the used results, and which results it has."""
        return self, [True] * len(used)

    def without_unread_operands(self) -> tuple[Operation, Collection[int]]:
        """The operation less the operands that `pruned` has made needless, and their positions."""
        return self, ()


@dataclass(frozen=True)
class DriverRequest:
    """How a driver wants an operation to be evaluated on host arrays."""

    batch_rank: int
    #: For each place along the first axis, the `index` of the batch element that it is for.
    members: HostArray | None = None
    member_shape: tuple[int, ...] = ()
    #: Whether a place at which the function raises gets NaN, in silence.
    is_tolerant: bool = False

    def part(self, places: slice) -> DriverRequest:
        members = None if self.members is None else self.members[places]
        return dataclasses.replace(self, members=members)


Evaluate: TypeAlias = Callable[[Operation, Sequence[HostArray], DriverRequest], list[HostArray]]


class Driver(Operation):
    """An operation that is Python code on a whole batch, and evaluates other operations.

    Finite differences are one, since the points that they need depend on the values that they find.
    """

    def driven(self, operands: Sequence[Port]) -> list[tuple[Operation, Sequence[Port]]]:
        """The operations that it will evaluate, each with its operands, given the driver's own."""
        return []

    def drive(
        self, operands: Sequence[HostArray], request: DriverRequest, evaluate: Evaluate
    ) -> Sequence[HostArray]:
        """Results may lack the batch's size along any axis, and have any precision."""
        raise NotImplementedError


@dataclass(frozen=True)
class Call(Operation):
    """`function(*positional, **keywords, out=out)`, run by the handler."""

    callee: Callee = field()
    operands: tuple[Port, ...]
    results: tuple[Port, ...] = field()
    positional: tuple[Node, ...]
    keywords: tuple[tuple[str, Node], ...]
    #: Passed to a function that takes `out`, and returned by any other.
    out: Node | None
    #: Decides how returned values are canonicalised.
    x64: bool
    residual: ResidualRole | None = field(default=None, kw_only=True)
    #: What runs in the place of a function, if this is how that is lowered.
    driver: Driver | None = field(default=None, kw_only=True)
    #: How many leading batch axes the handler loops over, though the function is vectorised.
    looped_axes: int = field(default=0, kw_only=True)

    @property
    def returns_result(self) -> bool:
        """Whether the function returns its result, having no `out` to write it to."""
        return self.out is not None and not self.callee.function.parameters.takes_out

    def loop_rank(self, batch_rank: int) -> int:
        """How many of the batch axes the function does not see."""
        return batch_rank if self.callee.vmap_method in LOOPED_METHODS else self.looped_axes

    def handler_loop_rank(self, batch_rank: int) -> int:
        """How many of those the handler loops over. An executor gets the whole batch."""
        return self.loop_rank(batch_rank) if self.callee.executor is None else 0

    @property
    def argument_nodes(self) -> Node:
        return nodes.Group((*self.positional, *(node for _, node in self.keywords)))

    def port_of(self, slot: nodes.Slot) -> int:
        """The handler numbers ports with the operands first."""
        return slot.index + (0 if isinstance(slot, nodes.Operand) else len(self.operands))

    def operand_of(self, slot: nodes.Slot) -> int:
        """The operand for a leaf of the arguments. One that is updated in place is a result."""
        index = slot.index if isinstance(slot, nodes.Operand) else self.results[slot.index].donor
        assert index is not None
        return index

    def arrange(self, parameters: Parameters) -> tuple[list[Node], dict[str, Node]]:
        """The arguments, `out` included, as a function with these parameters takes them."""
        keywords = dict(self.keywords)
        if self.out is not None and parameters.takes_out:
            keywords["out"] = self.out
        try:
            return arrange(parameters.signature, self.positional, keywords)
        except TypeError as error:
            raise TypeError(
                f"{self}: the parameters {parameters.signature} do not fit the call ({error}). "
                f"It must accept {len(self.positional)} values by position, and "
                f"{sorted(keywords)} by name."
            ) from None

    def run_by(self, code: Code) -> Call:
        """The same call of another function."""
        changes: dict[str, Any] = {"platform_functions": (), "function": code.function}
        changes.update(code.options)
        callee = dataclasses.replace(self.callee, locks=self.callee.locks + code.locks, **changes)
        for port in self.results:
            if code.result_rank is not None and len(port.shape) > code.result_rank:
                raise TypeError(
                    f"{self}: {port.name} has shape {port.shape}, which is more axes than the "
                    "signature of the callback that would compute it. Give both callbacks that "
                    "signature."
                )
        call = dataclasses.replace(self.without_origin(), callee=callee)
        return call._in_order(dict(code.fortran)) if code.fortran else call

    def _in_order(self, fortran: dict[Label | None, bool]) -> Call:
        parameters = self.callee.function.parameters
        positional, keywords = arrange(parameters.public, self.positional, dict(self.keywords))
        labelled = [(parameters.labels(place), node) for place, node in enumerate(positional)]
        labelled += [(parameters.labels(name), node) for name, node in keywords.items()]
        operands, results = list(self.operands), list(self.results)
        for labels, node in [*labelled, (("out",), self.out or nodes.NONE)]:
            order = next((fortran[key] for key in (*labels, None) if key in fortran), False)
            for slot in nodes.leaves(node):
                ports = operands if isinstance(slot, nodes.Operand) else results
                ports[slot.index] = dataclasses.replace(ports[slot.index], fortran=order)
        for port in results:
            if port.donor is not None:
                operands[port.donor] = dataclasses.replace(
                    operands[port.donor], fortran=port.fortran
                )
        return dataclasses.replace(self, operands=tuple(operands), results=tuple(results))

    def for_eager_program(self) -> Call:
        return dataclasses.replace(
            self.without_origin(),
            callee=self.callee.weakened(),
            residual=self.residual and self.residual.weakened(),
            positional=tuple(map(nodes.weakened, self.positional)),
            keywords=tuple((name, nodes.weakened(node)) for name, node in self.keywords),
        )

    def for_worker(self) -> Call:
        """The part that an executor's worker does, less what could not be sent to it."""
        callee = dataclasses.replace(
            self.callee,
            locks=(),
            platform_functions=(),
            sharding=None,
            executor=None,
            progress=False,
        )
        role = self.residual and self.residual.for_worker()
        return dataclasses.replace(self, callee=callee, residual=role)

    def without_origin(self) -> Call:
        """A plain `Call`, without what tracing has attached for the derivative rules."""
        return Call(**{item.name: getattr(self, item.name) for item in dataclasses.fields(Call)})

    def at_compute_precision(self) -> Self:
        def convert(ports: tuple[Port, ...]) -> tuple[Port, ...]:
            precision = self.callee.compute_dtype
            return tuple(
                dataclasses.replace(port, dtype=dtypes.at_precision(port.dtype, precision))
                for port in ports
            )

        if self.callee.compute_dtype is None and self.callee.arrays != AUTOGRAD:
            return self
        operands = convert(self.operands)
        if self.callee.arrays == AUTOGRAD:
            operands = tuple(map(_with_wide_indices, operands))
        return dataclasses.replace(self, operands=operands, results=convert(self.results))


def _with_wide_indices(port: Port) -> Port:
    if port.is_internal:
        return port
    return dataclasses.replace(port, dtype=dtypes.with_wide_indices(port.dtype))
