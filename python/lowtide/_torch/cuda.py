"""The CUDA caching allocator, and autograd's thread for a GPU."""

from __future__ import annotations

import atexit
import contextlib
import functools

import torch


def leave_pool(device: int, pool: tuple[int, int]) -> None:
    """Ends the routing of allocations into a CUDA graph's pool, and lets go of that pool."""
    torch._C._cuda_endAllocateToPool(device, pool)
    torch._C._cuda_releasePool(device, pool)


@functools.cache
def drain_autograd_at_exit(device: torch.device) -> None:
    """A backward that ends on the host returns while the GPU's thread still frees Python objects.

    If Python exits meanwhile, it ends that thread inside a destructor, which aborts the process.
    """

    def drain() -> None:
        with contextlib.suppress(RuntimeError), torch.inference_mode(False), torch.enable_grad():
            torch.zeros((), device=device, requires_grad=True).backward()  # type: ignore[no-untyped-call]

    atexit.register(drain)
