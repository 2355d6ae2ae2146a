"""Records the backward pass, by running PyTorch's own autograd on the fake tensors."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable

import torch

from lowtide._capture.joint.ir import Node
from lowtide._capture.joint.recorder import Recorder
from lowtide._torch.dispatch import without_autocast


def record_backward(
    recorder: Recorder,
    outputs: dict[int, torch.Tensor],
    leaves: dict[int, torch.Tensor],
    engine: Callable[..., object] = torch.autograd.grad,
) -> None:
    """`outputs` and `leaves` are keyed by their index among the graph's outputs and inputs."""
    outputs = {index: output for index, output in outputs.items() if output.requires_grad}
    if not outputs or not leaves:
        return
    recorder.nodes = recorder.graph.backward
    boundaries = [_Boundary(recorder, index, output) for index, output in outputs.items()]
    seeds = [boundary.seed for boundary in boundaries]
    # A hook that stayed would keep the recorder alive, in a cycle that passes through C++.
    with contextlib.ExitStack() as hooks:
        for boundary, output in zip(boundaries, outputs.values(), strict=True):
            # PyTorch 2.11 crashes if `register_hook` has to refresh the history of a view.
            _ = output.grad_fn
            hooks.enter_context(output.register_hook(boundary.finish))
        for index, leaf in leaves.items():
            hooks.enter_context(leaf.register_hook(functools.partial(_gradient, recorder, index)))
        # Backward runs outside autocast, as PyTorch recommends.
        with without_autocast(), torch.autograd.set_multithreading_enabled(False):
            engine(list(outputs.values()), list(leaves.values()), seeds, allow_unused=True)
    # The caller's gradients exist before any backward op runs.
    recorder.nodes.sort(
        key=lambda node: node.op != "lowtide.tangent" or node.arguments[1] is not None
    )


class _Boundary:
    """Cuts the graph at an output, where autograd adds the graph's gradients to the caller's."""

    def __init__(self, recorder: Recorder, index: int, output: torch.Tensor) -> None:
        self._recorder, self._index = recorder, index
        self._latest: Node | None = None
        with recorder.paused():
            self.seed = self._sum = torch.empty_like(output)
        recorder.placeholders[id(self.seed)] = self._add_share

    def _add_share(self, gradient: torch.Tensor) -> None:
        earlier = [] if self._latest is None else [self._sum]
        with self._recorder.paused():  # A sum has the layout of its first term.
            self._sum = torch.empty_like(self._sum if earlier else gradient)
        result = self._recorder.new_root(self._sum)
        self._latest = self._recorder.emit(
            "lowtide.share", [self._index, gradient, *earlier], [result]
        )

    def finish(self, _: torch.Tensor) -> torch.Tensor:
        if self._latest is None:
            with self._recorder.paused():
                self._sum = torch.empty_like(self.seed)
            self._recorder.emit(
                "lowtide.tangent", [self._index, None], [self._recorder.new_root(self._sum)]
            )
        else:  # The output's hooks run here, and not when its last share was ready.
            self._latest.op = "lowtide.tangent"
            self._recorder.nodes.remove(self._latest)
            self._recorder.nodes.append(self._latest)
        return self._sum


def _gradient(recorder: Recorder, index: int, gradient: torch.Tensor | None) -> None:
    if gradient is not None:
        recorder.emit("lowtide.gradient", [index, gradient])
