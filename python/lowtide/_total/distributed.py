"""DistributedDataParallel around a model whose frozen weights are streamed."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import distributed

from lowtide._total.weights import Weight


def share_from_first_rank(
    weights: Iterable[Weight], group: distributed.ProcessGroup, home: torch.device
) -> None:
    """What DDP does for the weights that it is shown. They pass the GPU one at a time."""
    for weight in weights:
        for part in (*weight.parts, *weight.attached()):
            own = part.detach().to(home).contiguous()
            first = own.clone()
            distributed.broadcast(first.view(-1).view(torch.uint8), group_src=0, group=group)
            if not torch.equal(first.view(-1).view(torch.uint8), own.view(-1).view(torch.uint8)):
                part.detach().copy_(first)
