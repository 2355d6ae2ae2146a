"""The `offload` setting, and how much host memory there is for it."""

from __future__ import annotations

import numbers
import os

from lowtide._runtime.free_memory import free_host_bytes
from lowtide._sizes import read_size, spelling_of

OffloadSource = bool | int | float | str


def offload_limit(given: OffloadSource) -> int | None:
    """Bytes of host memory, or None for "auto"."""
    if given is True or spelling_of(given).lower() == "auto":
        return None
    if isinstance(given, (str, numbers.Real)) and given in (0, "0"):  # False too.
        return 0
    if (size := read_size(given)) is not None:
        return size
    raise ValueError(
        f"offload={given!r} is not an amount of host memory. Give a number of bytes (16e9), a size "
        '("16GiB"), "auto" or False.'
    )


def host_share() -> int:
    """This process's part of the free host memory. A launcher says how many ranks share it."""
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "").strip()
    return max(free_host_bytes(), 0) // (max(int(ranks), 1) if ranks.isdecimal() else 1)
