"""Runs autograd's nodes in its engine's order. That engine needs a real GPU for CUDA tensors."""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge


class BackwardPass:
    def __init__(self) -> None:
        self.running: Any = None  # The node whose ops are being run.
        self._buffers: dict[Any, dict[int, torch.Tensor]] = {}  # By node and input.

    def grad(
        self,
        outputs: Sequence[torch.Tensor],
        leaves: Sequence[torch.Tensor],
        seeds: Sequence[torch.Tensor],
        allow_unused: bool,
    ) -> None:
        """As torch.autograd.grad, but results reach only the hooks of `outputs` and `leaves`."""
        hooked = {_edge(tensor): tensor for tensor in (*outputs, *leaves)}
        for output, seed in zip(outputs, seeds, strict=True):
            self._add(*_edge(output), seed)
        roots = list(self._buffers)
        waiting = _count_senders(roots)
        order = {node: place for place, node in enumerate(dict.fromkeys([*roots, *waiting]))}
        ready = [(-n._sequence_nr(), order[n], n) for n in roots if not waiting[n]]
        heapq.heapify(ready)
        with torch.no_grad():
            while ready:
                node = self.running = heapq.heappop(ready)[-1]
                arrived = self._buffers.pop(node, {})
                for slot, gradient in arrived.items():
                    if (node, slot) in hooked:
                        arrived[slot] = _after_hooks(hooked[node, slot], gradient)
                for (target, slot), result in zip(_edges(node), _run(node, arrived), strict=True):
                    if result is not None:
                        self._add(target, slot, _conformed(result, target._input_metadata[slot]))
                    waiting[target] -= 1
                    if not waiting[target]:
                        heapq.heappush(ready, (-target._sequence_nr(), order[target], target))

    def _add(self, node: Any, slot: int, gradient: torch.Tensor) -> None:
        buffer = self._buffers.setdefault(node, {})
        buffer[slot] = buffer[slot] + gradient if slot in buffer else gradient


def _edge(tensor: torch.Tensor) -> tuple[Any, int]:
    edge = get_gradient_edge(tensor)
    return edge.node, edge.output_nr


def _edges(node: Any) -> list[tuple[Any, int]]:
    return [edge for edge in node.next_functions if edge[0] is not None]


def _count_senders(roots: list[Any]) -> Counter[Any]:
    senders: Counter[Any] = Counter()
    seen, pending = set(roots), list(roots)
    while pending:
        for target, _ in _edges(pending.pop()):
            senders[target] += 1
            if target not in seen:
                seen.add(target)
                pending.append(target)
    return senders


def _after_hooks(tensor: Any, gradient: torch.Tensor) -> torch.Tensor:
    for hook in (tensor._backward_hooks or {}).values():
        if (replacement := hook(gradient)) is not None:
            gradient = replacement
    return gradient


def _run(node: Any, arrived: dict[int, torch.Tensor]) -> list[torch.Tensor | None]:
    """One gradient, or None, for each of the node's edges."""
    if not arrived or not _edges(node):
        return [None] * len(_edges(node))
    expected = node._input_metadata
    inputs = [arrived.get(slot) for slot in range(len(expected))]
    if isinstance(node, torch.autograd.function.BackwardCFunction):
        device = next(iter(arrived.values())).device
        filled = [
            torch.zeros(like.shape, dtype=like.dtype, device=device) if given is None else given
            for given, like in zip(inputs, expected, strict=True)
        ]
        results = node.apply(*filled)
        is_wanted = list(node.needs_input_grad)
    else:
        results = node(*inputs)
        is_wanted = [target is not None for target, _ in node.next_functions]
    results = results if isinstance(results, (tuple, list)) else [results]
    return [result for result, wanted in zip(results, is_wanted, strict=False) if wanted]


def _conformed(gradient: torch.Tensor, wanted: Any) -> torch.Tensor:
    """Undoes broadcasting and type promotion."""
    if list(gradient.shape) != list(wanted.shape):
        gradient = gradient.sum_to_size(wanted.shape)
    return gradient if gradient.dtype == wanted.dtype else gradient.to(wanted.dtype)
