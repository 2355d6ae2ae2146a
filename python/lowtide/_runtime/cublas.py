"""cuBLAS's workspaces, which PyTorch allocates alike for every model and schedule.

PyTorch 2.11 keeps one for each thread and stream from their first product on. Later releases
allocate one for each product instead.
"""

from __future__ import annotations

import collections
import threading
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from lowtide._profiler import measure_memory
from lowtide._torch.dispatch import disable_current_modes


class Workspaces(NamedTuple):
    lasting: int = 0  # The bytes that were just allocated for good.
    passing: int = 0  # Those that one product takes while it runs.


class _Prepared(threading.local):
    def __init__(self) -> None:
        self.passing: dict[torch.cuda.Stream, int] = {}


_prepared = _Prepared()
_lasting: collections.Counter[torch.device] = collections.Counter()


def lasting_bytes(device: torch.device) -> int:
    """All that prepare_workspaces() has allocated there."""
    return _lasting[device]


def passing_bytes(device: torch.device) -> int:
    """What one product takes there, as far as prepare_workspaces() has found out."""
    known = (size for stream, size in _prepared.passing.items() if stream.device == device)
    return max(known, default=0)


def prepare_workspaces(tensors: Iterable[Any]) -> Workspaces:
    """Allocates the lasting workspaces of a step now, on the first GPU that holds one of these.

    They would otherwise appear in the middle of the first step, and beyond its budget.
    """
    device = next((t.device for t in tensors if isinstance(t, torch.Tensor) and t.is_cuda), None)
    if (
        device is None
        or not torch.cuda.is_initialized()
        or torch.cuda.is_current_stream_capturing()
    ):
        return Workspaces()
    stream = torch.cuda.current_stream(device)
    if stream in _prepared.passing:
        return Workspaces(0, _prepared.passing[stream])
    before = torch.cuda.memory_allocated(device)
    with torch.inference_mode(False), torch.enable_grad(), disable_current_modes():
        _multiply(device)
        trigger = torch.zeros((), device=device, requires_grad=True)
        trigger.register_hook(lambda _: _multiply(device))  # On autograd's thread.
        trigger.backward()
        del trigger
        with measure_memory(device) as profile:
            _multiply(device)
    _prepared.passing[stream] = profile.peak_bytes >> 20 << 20  # Without the matrices.
    lasting = torch.cuda.memory_allocated(device) - before
    _lasting[device] += lasting
    return Workspaces(lasting, _prepared.passing[stream])


def _multiply(device: torch.device) -> None:
    square = torch.ones(8, 8, device=device)
    square.mm(square)
    torch.addmm(square[0], square, square)  # With a bias, it goes through cuBLASLt.
