"""Finds tensors, their memory, and the graph that they were computed by."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils import _pytree


def tensors_in(tree: Any) -> list[Any]:
    return [leaf for leaf in _pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def has_address(tensor: Any) -> bool:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    return bool(is_plain and tensor.data_ptr())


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
