"""Finds the modules that get a graph of their own where the whole model cannot have one."""

from __future__ import annotations

import sys
from collections.abc import Iterator

from torch import nn

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def is_sharded(module: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FSDPModule)


def find_layers(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The outermost members of containers that have parts, and every sharded module.

    A module with no parts, such as one Linear, would have to keep its input in any case.
    """
    for name, child in module.named_children():
        path = prefix + name
        parts = [part for part in child.modules() if part is not child]
        is_member = isinstance(module, _CONTAINERS) and not isinstance(child, _CONTAINERS[:2])
        has_weights = next(child.parameters(), None) is not None
        has_own_code = not type(child).__module__.startswith("torch.nn.")
        is_layer = is_sharded(child) or (is_member and has_weights and bool(parts or has_own_code))
        if is_layer and not any(map(is_sharded, parts)):
            yield path, child
        else:
            yield from find_layers(child, path + ".")
