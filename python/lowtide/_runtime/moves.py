"""Moves a weight to another device, and with it all that belongs to it."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lowtide._subclasses import is_wrapper
from lowtide._torch.dispatch import without_torch_function


def move(tensor: torch.Tensor, device: torch.device) -> None:
    """As Module.to does it: the tensor stays the object that ties and optimizers refer to."""
    with torch.inference_mode(False), torch.no_grad():
        data = tensor.data.to(device, copy=True)
        gradient = tensor.grad if tensor.is_leaf else None
        moved_gradient = None if gradient is None else gradient.detach().to(device)
        try:
            _become(tensor, data)
        finally:  # Ctrl-C must not part the two.
            if gradient is not None and tensor.device == data.device:
                tensor.grad = moved_gradient


def _become(tensor: Any, moved: Any) -> None:
    """The parts of a subclass stay the same objects too, since they are a graph's inputs."""
    if is_wrapper(tensor):
        names = tensor.__tensor_flatten__()[0]
        for name in names:
            _become(getattr(tensor, name), getattr(moved, name))
        vars(tensor).update({key: item for key, item in vars(moved).items() if key not in names})
    with without_torch_function():
        tensor.data = moved


class OptimizerState:
    """Has an optimizer's state follow its weight, by the next step at the latest."""

    def __init__(self) -> None:
        self.moved: set[int] = set()  # The ids of weights.
        self._optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        watcher = weakref.ref(self)

        def before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
            if (alive := watcher()) is not None:
                alive._optimizers.add(optimizer)
                alive._follow(optimizer)

        weakref.finalize(self, register_optimizer_step_pre_hook(before_step).remove)

    def follow(self) -> None:
        """Now, for the optimizers that have taken a step."""
        for optimizer in list(self._optimizers):
            self._follow(optimizer)

    def of(self, weight: torch.Tensor) -> Iterator[torch.Tensor]:
        """What those optimizers hold for it."""
        states = (optimizer.state.get(weight, {}) for optimizer in self._optimizers)
        # One that steps in backward has a stand-in with the same state.
        for state in {id(state): state for state in states}.values():
            yield from filter(torch.is_tensor, state.values())

    def _follow(self, optimizer: torch.optim.Optimizer) -> None:
        for group in optimizer.param_groups if self.moved else ():
            counts_on_device = group.get("fused") or group.get("capturable")
            for weight in group["params"]:
                state = optimizer.state.get(weight, {}) if id(weight) in self.moved else {}
                for key, value in state.items():
                    if torch.is_tensor(value) and (key != "step" or counts_on_device):
                        state[key] = value.to(weight.device)
