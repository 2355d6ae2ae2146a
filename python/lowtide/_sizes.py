"""Amounts of memory, as users write them."""

from __future__ import annotations

import numbers

from lowtide._native import C


def spelling_of(given: object) -> str:
    """Text for the C++ readers, with plain spaces. Empty unless `given` is a string or a number."""
    if isinstance(given, bool) or not isinstance(given, (str, numbers.Real)):
        return ""
    return " ".join(str(given).split()).encode(errors="replace").decode()


def read_size(given: object) -> int | None:
    """The bytes in a positive number, or in a size such as "2GiB". None for anything else."""
    return C.parse_size(spelling_of(given))
