"""The CUDA caching allocator."""

from __future__ import annotations

import torch


def leave_pool(device: int, pool: tuple[int, int]) -> None:
    """Ends the routing of allocations into a CUDA graph's pool, and lets go of that pool."""
    torch._C._cuda_endAllocateToPool(device, pool)
    torch._C._cuda_releasePool(device, pool)
