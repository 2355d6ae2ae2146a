"""Records the backward pass, by running PyTorch's own autograd on the fake tensors."""

from __future__ import annotations

import functools

import torch

from lowtide._capture.recorder import Recorder


def record_backward(
    recorder: Recorder, outputs: dict[int, torch.Tensor], leaves: dict[int, torch.Tensor]
) -> None:
    """`outputs` and `leaves` are keyed by their index among the graph's outputs and inputs."""
    outputs = {index: output for index, output in outputs.items() if output.requires_grad}
    if not outputs or not leaves:
        return
    recorder.nodes = recorder.graph.backward
    with recorder.paused():
        seeds = [torch.empty_like(output) for output in outputs.values()]
    recorder.placeholders.update(map(id, seeds))
    for index, output in outputs.items():
        output.register_hook(functools.partial(_tangent, recorder, index))  # type: ignore[no-untyped-call]
    for index, leaf in leaves.items():
        leaf.register_hook(functools.partial(_gradient, recorder, index))  # type: ignore[no-untyped-call]
    # Backward runs outside autocast, as PyTorch recommends.
    with torch._C._DisableAutocast(), torch.autograd.set_multithreading_enabled(False):
        torch.autograd.grad(list(outputs.values()), list(leaves.values()), seeds, allow_unused=True)
    # The caller's gradients exist before any backward op runs.
    recorder.nodes.sort(
        key=lambda node: node.op != "lowtide.tangent" or node.arguments[1] is not None
    )


def _tangent(recorder: Recorder, index: int, gradient: torch.Tensor) -> torch.Tensor:
    """Cuts the graph at an output, where autograd adds the caller's gradient to the graph's."""
    inside = None if id(gradient) in recorder.placeholders else gradient
    with recorder.paused():
        whole = torch.empty_like(gradient)
    recorder.emit("lowtide.tangent", [index, inside], [recorder.new_root(whole)])
    return whole


def _gradient(recorder: Recorder, index: int, gradient: torch.Tensor | None) -> None:
    if gradient is not None:
        recorder.emit("lowtide.gradient", [index, gradient])
