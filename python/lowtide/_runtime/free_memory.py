"""How much memory a training step may take under memory_budget="auto"."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from lowtide._native import C

_OPTIMIZER_COPIES = 2  # Adam's two moments.
# For cgroup v2 and v1: the mount, the limit, the use, and the part of it that is a file cache.
_CGROUPS = {
    "": ("sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    "memory": (
        "sys/fs/cgroup/memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        "total_inactive_file",
    ),
}


def free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return free_host_bytes()
    free, total = torch.cuda.mem_get_info(device)
    statistics = torch.cuda.memory_stats_as_nested_dict(device)
    allocated, reserved, fragments = (
        statistics[f"{name}_bytes"]["all"]["current"]
        for name in ("allocated", "reserved", "inactive_split")
    )
    fragments -= C.arena_fragment_bytes(device.index)  # A layout does use these.
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
    return int(min(free + reserved - fragments, allowed) - allocated)


def free_host_bytes(root: Path = Path("/")) -> int:
    """The least of what the machine and each enclosing control group have left."""
    available = _fields(root / "proc/meminfo").get("MemAvailable:")
    if available is None:
        available = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 1024
    return min([available * 1024, *_cgroup_headroom(root)])


def _cgroup_headroom(root: Path) -> Iterator[int]:
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        for controller in _CGROUPS.keys() & controllers.split(","):
            mount, limit_file, use_file, cache = _CGROUPS[controller]
            own = Path(group.lstrip("/"))
            for folder in (root / mount / part for part in (own, *own.parents)):
                limit = _text(folder / limit_file).strip()
                if limit.isdecimal() and int(limit) < 1 << 60:  # Else there is none.
                    used = int(_text(folder / use_file) or 0)
                    yield int(limit) - used + _fields(folder / "memory.stat").get(cache, 0)


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _fields(path: Path) -> dict[str, int]:
    rows = [line.split() for line in _text(path).splitlines()]
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdecimal()}


class FreeMemory:
    """What is free on a model's device, less room for optimizer state that has yet to appear."""

    def __init__(self) -> None:
        self._stepped: set[int] = set()  # The ids of weights that an optimizer has state for.
        watcher = weakref.ref(self)

        def after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
            if (alive := watcher()) is not None:
                alive._stepped.update(id(p) for g in optimizer.param_groups for p in g["params"])

        weakref.finalize(self, register_optimizer_step_post_hook(after_step).remove)

    def for_step(self, inputs: list[Any]) -> int:
        tensors = [item for item in inputs if isinstance(item, torch.Tensor)]
        device = next((t.device for t in tensors if not t.is_cpu), torch.device("cpu"))
        awaiting = sum(
            getattr(
                tensor, "_local_tensor", tensor
            ).nbytes  # A DTensor's own is that of all shards.
            for tensor in tensors
            if isinstance(tensor, torch.nn.Parameter)
            and tensor.requires_grad
            and id(tensor) not in self._stepped
            and tensor.device == device
        )
        return free_bytes(device) - _OPTIMIZER_COPIES * awaiting
