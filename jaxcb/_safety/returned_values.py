"""Checks what a function returns, and stores it in the results' buffers.

That may be its result, its own buffers, or a mistake such as a new array beside `out`. An item that
it has replaced in a container of results, as by `out["u"] = u`, counts as returned too.
"""

from __future__ import annotations

import bisect
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
import numpy as np

from jaxcb._base import dtypes
from jaxcb._base.errors import CallbackError
from jaxcb._base.warn_once import WarnOnce
from jaxcb._model import nodes
from jaxcb._model.functions import PythonFunction
from jaxcb._model.operation import Call
from jaxcb.host.library import Library

#: The index of a result, and a value for it.
Part: TypeAlias = tuple[int, Any]
#: Besides converting a value that does not fit, by the kind of rule. None is the function itself.
_OTHER_REMEDIES = {
    None: ", or change result_shape_dtypes",
    "value_and_jacobian": ", or for a sparse matrix or a LinearOperator give operator=True",
}


@dataclass(frozen=True)
class ResultArrays:
    """The results of one call, as the function saw them."""

    arrays: Sequence[Any]
    addresses: Sequence[int]
    #: The bytes that a 0-d result starts with until it is written.
    marks: Sequence[bytes]

    @functools.cached_property
    def _spans(self) -> list[tuple[int, int, int]]:
        pairs = enumerate(zip(self.addresses, self.arrays, strict=True))
        return sorted((start, start + a.nbytes, index) for index, (start, a) in pairs if a.nbytes)

    def containing(self, address: int | None) -> int | None:
        if address is None:
            return None
        after = bisect.bisect(self._spans, (address, math.inf))
        return self._spans[after - 1][2] if after and address < self._spans[after - 1][1] else None


class ReturnedValues:
    def __init__(
        self, call: Call, arguments: Sequence[nodes.Node], library: Library, *, on_device: bool
    ) -> None:
        self._is_expected = call.returns_result
        self._watched: dict[int, nodes.Tree] = {}
        function = call.callee.function
        self._is_loose = isinstance(function, PythonFunction) and function.returns_loosely
        self._name, self._or_declare = str(call), _OTHER_REMEDIES.get(call.callee.rule, "")
        self._out, self._has_out = call.out or nodes.NONE, call.out is not None
        self._declared = call.results
        self._seen = call.at_compute_precision().results
        self._x64 = call.x64
        self._library = library
        self._on_device = on_device
        self._is_optional = set(nodes.leaves(self._out)) <= set(nodes.leaves(call.argument_nodes))
        self._once = WarnOnce()
        self._watch(arguments)

    def _watch(self, arguments: Sequence[nodes.Node]) -> None:
        """Notes the trees in which the function could rebind a result, for `accept` to get."""
        for node in arguments:
            if isinstance(node, nodes.Group):
                self._watch(node.children)
            elif isinstance(node, nodes.Tree):
                has_results = any(isinstance(child, nodes.Output) for child in node.children)
                if has_results and _is_mutable(node.treedef):
                    self._watched[id(node)] = node

    def is_watched(self, node: nodes.Node) -> bool:
        return id(node) in self._watched

    def accept(
        self,
        value: Any,
        containers: Sequence[Any],
        arrays: Sequence[Any],
        addresses: Sequence[int],
        marks: Sequence[bytes],
    ) -> None:
        """Takes each value that the handler could not store by itself.

        `addresses` has 0 for a result that is a private copy.
        """
        pairs = zip(arrays, addresses, strict=True)
        addresses = [known or self._library.address_of(array) or 0 for array, known in pairs]
        results = ResultArrays(arrays, addresses, marks)
        value = nodes.with_named_tuples(value)
        parts = [
            part
            for template, container in zip(self._watched.values(), containers, strict=True)
            for part in self._rebound(template, container, results)
        ]
        if self._is_expected and not (value is None and self._is_optional):
            parts += self._matched(value)
        elif value is not None:
            self._check_stray(value, results, {id(part) for _, part in parts})
        self._store(parts, results)

    def _matched(self, value: Any) -> list[Part]:
        try:
            if self._is_loose:
                value = self._by_leaves(value)
            return [(i, part) for i, part in nodes.match(self._out, value) if self._seen[i].wanted]
        except ValueError as error:
            names = ", ".join(self._seen[leaf.index].name for leaf in nodes.leaves(self._out))
            raise CallbackError(
                f"{self._name} returned a {type(value).__name__} that does not match its result "
                f"({error}). Return [{names}] in the declared structure{self._or_declare}."
            ) from None

    def _by_leaves(self, value: Any) -> Any:
        """JAX takes any container for any other. Only names that contradict are still refused."""
        leaves = jax.tree.leaves(value)
        if isinstance(self._out, nodes.Output):
            shape = self._seen[0].shape
            # A list of one number may also be meant as an array.
            is_wrapped = len(leaves) == 1 and np.ndim(leaves[0]) >= len(shape)
            return leaves[0] if is_wrapped else value
        if isinstance(self._out, nodes.Tree) and len(leaves) == len(self._out.children):
            return nodes.refill(self._out.treedef, value)
        return value

    def _rebound(
        self, template: nodes.Tree, container: Any, results: ResultArrays
    ) -> Iterator[Part]:
        """The items that the function has replaced, as in `state["t"] = state["t"] + 1`."""
        found, structure = jax.tree.flatten(container, lambda item: item is None)
        if structure == template.treedef and all(
            item is results.arrays[slot.index]
            for slot, item in zip(template.children, found, strict=True)
            if isinstance(slot, nodes.Output)
        ):
            return
        places = jax.tree.leaves_with_path(
            template.treedef.unflatten(range(len(template.children)))
        )
        slots = {path: template.children[position] for path, position in places}
        # A list in the place of an array is one value.
        items = jax.tree.leaves_with_path(
            container, lambda path, _: path in slots, is_leaf_takes_path=True
        )
        for path, item in items:
            slot = slots.get(path)
            if slot is None:
                self._once.warn(
                    "added",
                    f"{self._name} added the item {jax.tree_util.keystr(path)} to a container of "
                    "results, which is ignored: their structure is fixed. Declare the item, or "
                    "keep it in a local variable.",
                )
            elif isinstance(slot, nodes.Output) and item is not None:
                array = results.arrays[slot.index]
                is_own_view = self._owner(item, results) == slot.index
                # Another shape of the same memory is a way to write into it, and no new value.
                if item is not array and not (is_own_view and item.shape != array.shape):
                    yield slot.index, item

    def _store(self, parts: Sequence[Part], results: ResultArrays) -> None:
        sources = []
        for index, part in parts:
            array = results.arrays[index]
            if part is not array:
                source = self._converted(index, part, tuple(array.shape))
                # One result may be the source of another.
                is_shared = self._owner(source, results) is not None
                sources.append((array, self._library.copy(source) if is_shared else source))
        for array, source in sources:
            self._library.assign(array, source)

    def _converted(self, index: int, part: Any, shape: tuple[int, ...]) -> Any:
        port = self._seen[index]
        if part is None:
            raise CallbackError(
                f"{self._name} returned None for {port.name}. Return the value, or take a "
                "parameter `out` and write into it. If there is no result, declare "
                "result_shape_dtypes=()."
            )
        if isinstance(part, np.ma.MaskedArray) and np.any(part.mask):
            raise CallbackError(
                f"{self._name} returned an array with masked elements for {port.name}, and JAX has "
                "no masks. Say what they stand for, with .filled(np.nan) for example."
            )
        source = self._library.as_array(part)
        dtype = self._library.dtype_of(source)
        if port.refuses_real and not dtypes.is_complex(dtype):
            raise CallbackError(
                f"{self._name} returned {dtype} for {port.name}, and so dropped the imaginary part "
                "that def_finite_difference(method='complex') needs. Keep every value complex (no "
                "abs, .real, float() or real buffers), or use method='central'."
            )
        if type(part) in (bool, int, float, complex):
            fits = dtypes.holds_kind(port.dtype, dtype)
        else:
            # NumPy's eig and roots return real arrays whenever no value happens to be complex.
            if dtype.kind == "f" and port.dtype.kind == "c":
                dtype = np.result_type(dtype, np.complex64)
            canonical = dtypes.canonical(dtype, self._x64)
            fits = dtype == port.dtype or canonical == self._declared[index].dtype
        if not fits or tuple(source.shape) != shape:
            raise CallbackError(
                f"{self._name} returned {self._library.dtype_of(source)}{list(source.shape)} for "
                f"{port.name}, which is declared as {port.dtype}{list(shape)}. Convert it"
                f"{self._or_declare}."
            )
        if (type(part) is int or dtype != port.dtype) and not self._is_loose:
            self._check_range(index, part if type(part) is int else source)
        return source

    def _check_range(self, index: int, integers: Any) -> None:
        port = self._seen[index]
        # Looking at an array on a device would mean waiting for it.
        is_on_host = not self._on_device or isinstance(integers, int | np.ndarray)
        if port.dtype.kind in "iu" and is_on_host:
            outlier = dtypes.outlier(np.asarray(integers), port.dtype)
            if outlier is not None:
                raise CallbackError(
                    f"{self._name} returned {outlier} for {port.name}, which its dtype "
                    f"{port.dtype} cannot hold. Declare a wider one (for 64 bits, turn on "
                    "jax_enable_x64), or wrap the value around yourself with .astype()."
                )

    def _check_stray(self, value: Any, results: ResultArrays, stored: set[int]) -> None:
        """A function with `out` may return its buffers, but nothing that would be lost."""
        parts = jax.tree.leaves(value)
        outputs = [leaf.index for leaf in nodes.leaves(self._out)]
        own = {id(array): index for index, array in enumerate(results.arrays)}
        whole = []
        for position, part in enumerate(parts):
            if id(part) in stored:
                continue
            index = own[id(part)] if id(part) in own else self._owner(part, results)
            if index is not None:
                array = results.arrays[index]
                if math.prod(part.shape) == math.prod(array.shape):
                    whole.append(index)
                    self._check_strides(index, part, array)
            elif self._library.address_of(part) is None or 0 not in part.shape:
                index = outputs[position] if len(outputs) == len(parts) else None
                if index is None or not self._accept_scalar(index, part, results):
                    raise self._lost(part)
        if whole != sorted(whole):
            found, expected = (
                ", ".join(self._seen[index].name for index in order)
                for order in (whole, sorted(whole))
            )
            raise CallbackError(
                f"{self._name} returned its buffers as ({found}), but the call gives "
                f"({expected}) whatever their order. Swap them after the call, and return None."
            )

    def _check_strides(self, index: int, view: Any, array: Any) -> None:
        """Refuses `out.T` and its like, which the user could take for the result.

        A view of another shape passes, since it is plainly only a way to write.
        """
        if view is array or tuple(view.shape) != tuple(array.shape):
            return
        axes = zip(array.shape, *map(self._library.strides_of, (view, array)), strict=True)
        if any(size > 1 and first != second for size, first, second in axes):
            name = self._seen[index].name
            raise CallbackError(
                f"{self._name} returned a view that rearranges {name}, but the call gives {name} "
                f"itself. If the view is the result, assign a copy of it to {name}[...]. Then "
                "return None."
            )

    def _accept_scalar(self, index: int, part: Any, results: ResultArrays) -> bool:
        """NumPy returns a scalar for a 0-d `out`. A status code must not pass for one."""
        out, mark = results.arrays[index], results.marks[index]
        is_scalar = isinstance(part, int | float | complex) or getattr(part, "shape", None) == ()
        if out.shape != () or not is_scalar or self._library.xp is None:
            return False
        if mark and self._library.bytes_of(out).startswith(mark):
            self._library.assign(out, self._converted(index, part, ()))
            return True
        return self._library.holds(out, part)

    def _lost(self, part: Any) -> CallbackError:
        shape = getattr(part, "shape", None)
        found = f"another array, of shape {tuple(shape)}" if shape else f"{part!r:.60}"
        if not self._has_out:
            return CallbackError(
                f"{self._name} returned {found}, which would be lost, since its only results are "
                "the arguments in inplace=. Update those (`u += step`) and return None; or declare "
                "the further result with result_shape_dtypes."
            )
        return CallbackError(
            f"{self._name} returned {found}, which would be lost. Write into the buffer "
            "(`out[...] = value`, `out=out` or `u += step`) and return None, or remove the "
            "parameter `out` and return the result."
        )

    def _owner(self, value: Any, results: ResultArrays) -> int | None:
        """The result that a value is a view of."""
        return results.containing(self._library.address_of(value))

    def copy_back(self, index: int, view: Any, copy: Any) -> None:
        if copy.shape != view.shape:
            self.refuse_moved(index, copy)
        self._library.assign(view, copy)

    def refuse_moved(self, index: int, array: Any) -> None:
        port = self._seen[index]
        raise CallbackError(
            f"{self._name} resized or replaced {port.name}: its shape is now {tuple(array.shape)}, "
            f"where one element's is {port.shape}. Give `out=` a value of that shape, or change "
            "result_shape_dtypes."
        )


def _is_mutable(treedef: Any) -> bool:
    data = treedef.node_data()
    if data is None or data[0] is type(None):
        return False
    return not issubclass(data[0], tuple) or any(map(_is_mutable, treedef.children()))
