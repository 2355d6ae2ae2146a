"""GradScaler with gradients on both the host and a GPU.

PyTorch copies the scale to each gradient's device without waiting. A kernel runs after that copy,
but the host would read the scale before it has arrived.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.amp import grad_scaler


@functools.cache
def wait_for_copies_to_host() -> None:
    """For the rest of the process. It changes nothing where no copy goes to the host."""
    replicator: Any = grad_scaler._MultiDeviceReplicator
    get = replicator.get

    def get_arrived(self: Any, device: torch.device) -> Any:
        copy = get(self, device)
        if copy.is_cpu and self.master.is_cuda:
            torch.cuda.current_stream(self.master.device).synchronize()
        return copy

    replicator.get = get_arrived


def give_scale_on_host(optimizer: torch.optim.Optimizer) -> None:
    """A fused optimizer makes such copies itself, of what the scaler leaves on it for a step."""
    given = vars(optimizer)
    if given.get("grad_scale") is not None:
        given["grad_scale"] = given["grad_scale"].cpu()
    if given.get("found_inf") is not None:
        # It is a sum over the devices, and the kernels skip the step only if it is exactly 1.
        given["found_inf"] = given["found_inf"].cpu().clamp(max=1)
