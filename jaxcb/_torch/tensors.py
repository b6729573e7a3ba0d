"""Finds tensors, their memory, and the graph that they were computed by."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch._C import _functorch
from torch.utils import _pytree


def tensors_in(tree: Any) -> list[Any]:
    return [leaf for leaf in _pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def is_inexact(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())


def unwrapped(tensor: Any) -> Any:
    """What `torch.vmap` and its kin have wrapped."""
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


def storage_of(tensor: Any) -> Any:
    """An object that a tensor shares with its views, and that lives as long as any of them."""
    tensor = unwrapped(tensor)
    return tensor.untyped_storage() if tensor.layout is torch.strided else tensor


def address_of(tensor: Any) -> int:
    """0 for one that is not a plain array in memory."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    return tensor.data_ptr() if is_plain and not tensor.is_quantized else 0


def over(storage: Any, tensor: Any) -> Any:
    """A tensor that shows `storage` as `tensor` shows its own."""
    return tensor.data.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def is_same(first: Any, second: Any) -> bool:
    """Whether their values are equal, with NaN equal to itself."""
    if first is second:
        return True
    first, second = (unwrapped(x).detach().to_dense() for x in (first, second))
    return first.shape == second.shape and (
        torch.equal(first, second) or bool((first == second).eq(first == first).all())
    )


def nodes_of(outputs: Sequence[Any]) -> Iterator[tuple[Any, Sequence[Any]]]:
    """Each node of a graph, with its edges."""
    pending: list[Any] = [getattr(output, "grad_fn", None) for output in outputs]
    seen = {None}
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            edges = node.next_functions
            pending += [earlier for earlier, _ in edges]
            yield node, edges
