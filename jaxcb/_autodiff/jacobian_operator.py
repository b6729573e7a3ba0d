"""`def_value_and_jacobian(operator=True)`: the Jacobian is an object, held as a residual is."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from jaxcb._autodiff import flat
from jaxcb._autodiff.def_fwd import Forward, ForwardRule, residual_at
from jaxcb._autodiff.rule import DeferredRule, Point
from jaxcb._autodiff.value_and_jacobian import JacobianCodeRule, check_holomorphic, returning
from jaxcb._autodiff.values import Values, inexact, zeros
from jaxcb._base import dtypes
from jaxcb._base.errors import CallbackError
from jaxcb._model import nodes
from jaxcb._model.functions import PythonFunction
from jaxcb._model.nodes import Group, Operand, Output, Static
from jaxcb._model.operation import LOOPED_METHODS, Call, Port
from jaxcb._residuals import calls
from jaxcb._tracing.declaration import Declaration
from jaxcb._tracing.origin import TracedCall


@dataclass(frozen=True, eq=False, kw_only=True)
class _OperatorMaker(ForwardRule):
    def call_for(self, call: TracedCall) -> Call:
        own = returning(call).run_by(self.code)
        method = own.callee.vmap_method
        callee = own.callee.for_rule(
            "value_and_jacobian(operator=True)",
            copies_inputs=True,
            # An operator belongs to one batch element.
            vmap_method=method if method in LOOPED_METHODS else "sequential",
        )
        return calls.making(dataclasses.replace(own, callee=callee), self.store)


class _Task(NamedTuple):
    """What `_multiply` is to do."""

    name: str
    transposed: bool
    #: The length of the tuple of operators, or None if there is a bare one.
    length: int | None
    #: For each operator that takes part: its place in the tuple, its argument's name, its shape.
    operators: tuple[tuple[int, str, tuple[int, int]], ...]
    #: Whether an operator may overwrite its directions, as the function may its inputs.
    is_copied: bool


@dataclass(frozen=True, eq=False, kw_only=True)
class OperatorRule(JacobianCodeRule, DeferredRule):
    #: The option that chose this kind, which a pickle has to name.
    operator: bool
    maker: ForwardRule | None = None
    #: An object of the rule's own, since eager programs last as long as their function.
    multiply: PythonFunction = field(
        default_factory=lambda: PythonFunction(functools.partial(_multiply))
    )

    def fitted_to(self, owner: Declaration) -> Self:
        maker = _OperatorMaker(code=self.code, copy_inputs=True, wrt=None, is_joint=False)
        return dataclasses.replace(super().fitted_to(owner), maker=maker)

    def forward_pass(self, call: TracedCall) -> Forward:
        assert self.maker is not None
        for result in inexact(call.results):
            for operand in self.covered_operands(call):
                check_holomorphic(call, result, operand)
        return Forward(call, self.maker)

    def push_forward(self, point: Point, tangents: Values, live: Sequence[int]) -> Values:
        return self._apply(point, tangents, [*tangents], transposed=False)

    def pull_back(self, point: Point, cotangents: Values, wanted: Sequence[int]) -> Values:
        return self._apply(point, cotangents, wanted, transposed=True)

    def _apply(
        self, point: Point, linear: Values, operands: Sequence[int], *, transposed: bool
    ) -> Values:
        call, covered = point.call, self.covered(point.call.origin)
        places = [p for p, argument in enumerate(covered) if {*argument.operands} & {*operands}]
        rows = {leaf.index: call.results[leaf.index] for leaf in nodes.leaves(call.origin.returned)}
        columns = [{i: call.operands[i] for i in covered[place].operands} for place in places]
        task = _Task(
            f"{call}.def_value_and_jacobian",
            transposed,
            len(covered) if self.is_joint else None,
            tuple(
                (place, covered[place].name, (_size(rows), _size(own)))
                for place, own in zip(places, columns, strict=True)
            ),
            call.callee.copies_inputs or any(port.copied for port in call.operands),
        )
        ports = [port for side in (rows, *columns) for port in side.values() if port.is_inexact]
        dtype = jnp.result_type(
            flat.dtype_for(ports), *(p.dtype for p in ports if flat.parts(p) > 1)
        )
        sources, targets = ([rows], columns) if transposed else (columns, [rows])
        vectors = [_ravel(side, linear, point.batch_rank, dtype) for side in sources]
        products = self._products(point, task, vectors, [*map(_size, targets)])
        return {
            index: value
            for side, product in zip(targets, products, strict=True)
            for index, value in _unravel(side, product).items()
        }

    def _products(
        self, point: Point, task: _Task, vectors: Sequence[jax.Array], sizes: Sequence[int]
    ) -> list[jax.Array]:
        """Makes the batch axes that the operator lacks the columns of its product."""
        found = residual_at(point, self)
        assert found is not None
        (forward, _, ticket), rank, call = found, point.batch_rank, point.call
        batch = jnp.broadcast_shapes(*(vector.shape[:rank] for vector in vectors))
        axes = tuple(a for a in range(rank) if ticket.shape[a] == 1 and batch[a] != 1)
        last = range(-len(axes), 0)
        directions = tuple(batch[axis] for axis in axes)

        def as_columns(vector: jax.Array) -> jax.Array:
            vector = flat.placed(vector, vectors, rank)
            return jnp.expand_dims(jnp.moveaxis(vector, axes, last), axes)

        def port(name: str, size: int, *, copied: bool = False) -> Port:
            return Port(name, (size, *directions), vectors[0].dtype, copied=copied)

        count = len(call.operands)
        product = Call(
            callee=dataclasses.replace(forward.callee, function=self.multiply, copies_inputs=False),
            operands=(
                *call.operands,
                *(port("the directions", v.shape[-1], copied=task.is_copied) for v in vectors),
            ),
            results=tuple(port("the product", size) for size in sizes),
            positional=(
                Static(task),
                Group(tuple(Operand(count + i) for i in range(len(vectors)))),
            ),
            keywords=(("residual", Static(calls.Residual)),),
            out=Group(tuple(map(Output, range(len(sizes))))),
            x64=call.x64,
        )
        values = [*point.operands, *map(as_columns, vectors)]
        return [
            jnp.moveaxis(jnp.squeeze(result, axes), last, axes)
            for result in calls.bind_rule(product, values, found, tuple(range(count)), ())
        ]


def _size(ports: dict[int, Port]) -> int:
    return sum(math.prod(port.shape) for port in ports.values())


def _ravel(ports: dict[int, Port], values: Values, batch_rank: int, dtype: Any) -> jax.Array:
    def part(index: int, port: Port) -> jax.Array:
        value = values[index] if index in values else zeros(port, batch_rank)
        if 0 in port.shape:  # JAX cannot tell where a reshape of nothing leaves a sharded axis.
            value = zeros(Port(port.name, (0,), dtype), batch_rank)
        return value.astype(dtype).reshape(*value.shape[:batch_rank], math.prod(port.shape))

    return flat.join([part(index, port) for index, port in ports.items()])


def _unravel(ports: dict[int, Port], vector: jax.Array) -> Values:
    def shaped(part: jax.Array, port: Port) -> jax.Array:
        if 0 in port.shape:
            return flat.placed(zeros(port, vector.ndim - 1), [vector], vector.ndim - 1)
        part = part if dtypes.is_complex(port.dtype) else part.real
        return part.astype(port.dtype).reshape(*vector.shape[:-1], *port.shape)

    parts = flat.split(vector, (math.prod(port.shape) for port in ports.values()))
    pairs = zip(ports.items(), parts, strict=True)
    return {index: shaped(part, port) for (index, port), part in pairs if port.is_inexact}


def _multiply(task: _Task, vectors: Sequence[Any], out: Sequence[Any], residual: Any) -> None:
    if task.length is not None and not (
        isinstance(residual, tuple | list) and len(residual) == task.length
    ):
        raise CallbackError(
            f"{task.name} returned a {type(residual).__name__} for its Jacobians. Return a tuple "
            f"of {task.length}, one for each argument in wrt."
        )
    for number, (place, name, shape) in enumerate(task.operators):
        operator = residual if task.length is None else residual[place]
        vector, target = (vectors[0], out[number]) if task.transposed else (vectors[number], out[0])
        if task.transposed and task.is_copied and number < len(out) - 1:
            vector = vector.clone() if hasattr(vector, "clone") else vector.copy()
        if not (
            hasattr(operator, "__matmul__") and (not task.transposed or hasattr(operator, "T"))
        ):
            raise _refusal(task, name, shape, f"a {type(operator).__name__}")
        if tuple(getattr(operator, "shape", shape)) != shape:
            raise _refusal(task, name, shape, f"an operator of shape {tuple(operator.shape)}")
        try:
            product = _product(task, name, shape, operator, vector)
            if "complex" in str(product.dtype) and "complex" not in str(target.dtype):
                raise CallbackError(
                    f"{task.name} returned a complex operator for {name}, but that and the result "
                    "are real. Return a real one."
                )
            # An np.matrix stays 2-D whatever it is told, so it is the target that is reshaped.
            target = target.reshape(product.shape)
            target[...] = target + product if number and not task.transposed else product
        except TypeError as error:
            if (library := type(vector).__module__.partition(".")[0]) != "numpy":
                error.add_note(
                    f"{task.name} returned a {type(operator).__name__} for the Jacobian in {name}, "
                    f"which has to multiply {library}'s arrays. Return one of {library}'s own, or "
                    "pass arrays='numpy' to use NumPy's or SciPy's."
                )
            raise


def _product(task: _Task, name: str, shape: tuple[int, int], operator: Any, vector: Any) -> Any:
    columns = math.prod(vector.shape[1:])
    product = (operator.T if task.transposed else operator) @ vector.reshape(len(vector), columns)
    expected = (shape[1] if task.transposed else shape[0], columns)
    if tuple(getattr(product, "shape", ())) != expected:
        found = f"an operator whose product has shape {getattr(product, 'shape', None)}"
        raise _refusal(task, name, shape, f"{found}, and not {expected},")
    return product


def _refusal(task: _Task, name: str, shape: tuple[int, int], found: str) -> CallbackError:
    return CallbackError(
        f"{task.name} returned {found} for the Jacobian in {name}. Return an object with @ and .T "
        f"of shape {shape}: the size of the result, and that of the argument."
    )
