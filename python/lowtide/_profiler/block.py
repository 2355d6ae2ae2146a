"""Opens and closes a profile."""

from __future__ import annotations

import numbers
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import torch

from lowtide._errors import is_out_of_memory
from lowtide._profiler.meter import measure_memory
from lowtide._profiler.profile import MemoryProfile
from lowtide._profiler.recording import Recording, open_recordings
from lowtide._profiler.text import limit_message, out_of_memory_message
from lowtide._sizes import read_size

MAX_ALLOCATIONS = 2_000_000
_MIN_ALLOCATIONS = 64


@contextmanager
def profile_memory(
    device: torch.device | str | None = None,
    *,
    limit: int | str | None = None,
    max_allocations: int = MAX_ALLOCATIONS,
) -> Iterator[MemoryProfile]:
    """Records the tensor memory that the block allocates, on any thread.

    With no `device`, the profile describes the GPU that the block used most, else the CPU. If its
    `peak_bytes` passes `limit`, the block ends in an AssertionError. Past `max_allocations`, detail
    is kept only around the peak and at the end. Blocks may nest, and leave `torch.cuda`'s
    statistics and `torch.profiler` undisturbed.
    """
    limit_bytes = None if limit is None else read_limit(limit)
    if not isinstance(max_allocations, int) or not _MIN_ALLOCATIONS <= max_allocations < 2**31:
        raise ValueError(
            f"max_allocations={max_allocations!r} is not a whole number from {_MIN_ALLOCATIONS} "
            "to 2**31"
        )
    with ExitStack() as stack:
        recording = Recording(stack.enter_context(measure_memory(device)), max_allocations)
        open_recordings.append(recording)
        stack.callback(open_recordings.remove, recording)
        stack.callback(recording.stop)
        profile = MemoryProfile(recording)
        try:
            yield profile
        except Exception as error:
            if is_out_of_memory(error, profile.device):
                recording.ran_out = True
                with suppress(Exception):  # The caller may be waiting for this very error.
                    recording.stop()
                    _explain(error, recording)
            raise
    if limit_bytes is not None and profile.peak_bytes > limit_bytes:
        raise AssertionError(limit_message(recording.trace(), limit_bytes))


def read_limit(limit: int | str) -> int:
    if isinstance(limit, numbers.Integral) and not isinstance(limit, bool) and int(limit) >= 0:
        return int(limit)
    size = read_size(limit)
    if size is None:
        raise ValueError(f'limit={limit!r} is not a number of bytes or a size such as "2GiB"')
    return size


def advice_in(error: BaseException | None) -> str:
    """What a profile has added to an out-of-memory error; empty for any other."""
    return getattr(error, "_lowtide_advice", "")


def _explain(error: Exception, recording: Recording) -> None:
    """Of nested profiles, the innermost speaks."""
    if advice_in(error):
        return
    curve = recording.curve(2)
    advice = out_of_memory_message(recording.trace(), curve[0][0] if curve else None)
    error.args = (f"{error}\n\n{advice}".lstrip(),)
    error._lowtide_advice = advice  # type: ignore[attr-defined]
