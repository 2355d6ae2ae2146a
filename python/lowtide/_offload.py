"""The `offload` setting, and how much host memory there is for it."""

from __future__ import annotations

import numbers
import os

from lowtide._free_memory import free_host_bytes
from lowtide._native import C

OffloadSource = bool | int | float | str


def offload_limit(given: OffloadSource) -> int | None:
    """Bytes of host memory, or None for "auto"."""
    text = " ".join(str(given).split()).encode(errors="replace").decode()  # No-break spaces too.
    if given is True or text.lower() == "auto":
        return None
    if isinstance(given, (str, numbers.Real)):
        if given in (0, "0"):  # False too.
            return 0
        if (size := C.parse_size(text)) is not None:
            return size
    raise ValueError(
        f"offload={given!r} is not an amount of host memory. Give a number of bytes (16e9), a size "
        '("16GiB"), "auto" or False.'
    )


def host_share() -> int:
    """This process's part of the free host memory. A launcher says how many ranks share it."""
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "").strip()
    return max(free_host_bytes(), 0) // (max(int(ranks), 1) if ranks.isdecimal() else 1)
