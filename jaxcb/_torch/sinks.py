"""Adds each part of a gradient to XLA's buffer as soon as it is known, and hides it from autograd.

Otherwise all the gradients would exist twice at the end, and a tied weight's four times.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge

from jaxcb._torch.tensors import nodes_of


class GradientSinks:
    """XLA's buffers for the large gradients of one backward pass, on this thread."""

    def __init__(self, buffers: Mapping[int, Any]) -> None:
        """They are by the position of an input."""
        self._buffers, self._thread = buffers, threading.get_ident()
        self._written: dict[int, Any] = {}
        self._pass: int | None = None

    @contextlib.contextmanager
    def attached(self, outputs: Sequence[Any], inputs: Sequence[Any]) -> Iterator[dict[int, Any]]:
        """Yields a dict that gets the buffers which are written."""
        targets = {
            get_gradient_edge(inputs[index]).node: index
            for index in self._buffers
            if inputs[index].requires_grad and not inputs[index]._backward_hooks
        }
        handles = [output.register_hook(self._note_pass) for output in outputs]
        for node, edges in nodes_of(outputs):
            places = {
                i: targets[target] for i, (target, _) in enumerate(edges) if target in targets
            }
            if not places:
                continue
            handles.append(node.register_hook(functools.partial(self._divert, places)))
            if node.name() == "EmbeddingBackward0" and not node._saved_scale_grad_by_freq:
                # Within the pass, a checkpoint would give the indices only once.
                saved = node._saved_indices.reshape(-1), node._saved_padding_idx
                add_rows = functools.partial(self._add_rows, places[0], *saved)
                handles.append(node.register_prehook(add_rows))
        try:
            yield self._written
        finally:
            for handle in handles:
                handle.remove()

    def _note_pass(self, cotangent: Any) -> None:
        if self._pass is None and threading.get_ident() == self._thread:
            self._pass = torch._C._current_graph_task_id()

    def _is_own_pass(self) -> bool:
        """Another may run the same nodes: one within a `backward`, or another thread's."""
        return bool(self._pass == torch._C._current_graph_task_id())

    def _total(self, index: int) -> Any:
        if index not in self._written:
            self._written[index] = self._buffers[index].zero_()
        return self._written[index]

    def _divert(self, places: Mapping[int, int], parts: Sequence[Any], cotangents: Any) -> Any:
        if not self._is_own_pass():
            return None
        for place, index in places.items():
            if (part := parts[place]) is None:
                continue
            if index in self._written or part.is_sparse:
                self._total(index).add_(part)
            else:
                self._written[index] = self._buffers[index].copy_(part)
        return tuple(None if place in places else part for place, part in enumerate(parts))

    def _add_rows(self, index: int, ids: Any, padding: int, cotangents: Sequence[Any]) -> Any:
        """An embedding's table is often the largest weight, and its gradient nearly all zeros."""
        if not self._is_own_pass() or cotangents[0] is None:
            return None
        total = self._total(index)
        rows = cotangents[0].reshape(len(ids), total.shape[1])
        if 0 <= padding < len(total):
            rows = rows.masked_fill((ids == padding)[:, None], 0)
        total.index_add_(0, ids, rows)
        return (None,)
