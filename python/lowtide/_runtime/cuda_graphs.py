"""CUDA's side of orttraining/cuda_graphs, which decides what is recorded and replayed."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch

from lowtide._log import Log
from lowtide._native import C
from lowtide._options import LogLevel
from lowtide._report import MemoryReport
from lowtide._torch.cuda import leave_pool
from lowtide._torch.dispatch import has_modes

# Other threads, such as a DataLoader's that pins memory, may go on calling CUDA.
_CAPTURE_MODE = "thread_local"


@contextlib.contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, pool: Any) -> Iterator[None]:
    graph.capture_begin(pool, capture_error_mode=_CAPTURE_MODE)
    try:
        yield
    finally:
        try:
            graph.capture_end()
        except RuntimeError:
            _abandon_capture(pool)
            raise


def _abandon_capture(pool: tuple[int, int]) -> None:
    """After a failed capture, PyTorch 2.11 frees no cached memory and draws no random numbers."""
    device = torch.cuda.current_device()
    with contextlib.suppress(RuntimeError):  # Later releases have left the pool themselves.
        leave_pool(device, pool)
    # Only the end of a capture resets the generator. An empty one would cause a warning.
    graph, cell = torch.cuda.CUDAGraph(), torch.empty(1, device="cuda")
    graph.capture_begin(capture_error_mode=_CAPTURE_MODE)
    cell.fill_(1)
    graph.capture_end()


class CudaDevice:
    type = "cuda"
    # Estimates. An op's measured time includes its launch.
    launch_seconds = 30e-6
    fixed_bytes = 128 << 20  # cuBLAS's workspaces for one more stream, on two threads.
    bytes_per_graph = 24 << 20  # A private pool's first small and first large segment.

    def __init__(self) -> None:
        self._stream: Any = None

    @staticmethod
    def is_present() -> bool:
        return torch.cuda.is_available() and not torch.version.hip

    def conditions(self) -> str | None:
        """What a recording depends on besides its graph. None where there should be none."""
        if (
            not torch.cuda.is_initialized()
            or torch.cuda.is_current_stream_capturing()
            or torch.cuda.get_allocator_backend() != "native"
            or torch.are_deterministic_algorithms_enabled()  # Some kernels then wait for the host.
            or (torch.distributed.is_available() and torch.distributed.is_initialized())
            or has_modes()  # It would miss the replayed ops.
        ):
            return None
        backends: Any = torch.backends
        matmul, cudnn = backends.cuda.matmul, backends.cudnn
        settings = (
            torch.cuda.current_stream(),
            matmul.fp32_precision,
            matmul.allow_bf16_reduced_precision_reduction,
            matmul.allow_fp16_reduced_precision_reduction,
            matmul.allow_fp16_accumulation,
            cudnn.conv.fp32_precision,
            cudnn.deterministic,
        )
        return repr(settings)

    def record(
        self, device: str, work: Callable[[], None], earlier: torch.cuda.CUDAGraph | None
    ) -> tuple[Any, int]:
        """Gives the graph, and the bytes that it adds to the pool of `earlier` or to a new one."""
        if torch.device(device).index != torch.cuda.current_device():
            raise RuntimeError(f"{device} is not the current device")
        self._stream = self._stream or torch.cuda.Stream()
        graph = torch.cuda.CUDAGraph()
        pool = torch.cuda.graph_pool_handle() if earlier is None else earlier.pool()
        torch.cuda.synchronize()
        try:
            with torch.cuda.stream(self._stream):
                work()
                torch.cuda.synchronize()
                torch.cuda.empty_cache()
                before = torch.cuda.memory_reserved()
                with _capturing(graph, pool):
                    work()
        finally:
            torch.cuda.synchronize()
        return graph, max(torch.cuda.memory_reserved() - before, 0)


class Graphs:
    """One wrapper's recorded steps."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._device = CudaDevice()
        self._cache: C.GraphCache | None = None

    def serve(self, session: C.Session) -> None:
        if os.environ.get("LOWTIDE_CUDA_GRAPHS", "").strip() != "0" and self._device.is_present():
            self._cache = self._cache or C.GraphCache(self._device)
            self._cache.serve(session)

    def before_call(self) -> None:
        if self._cache is not None:
            self._cache.set_conditions(self._device.conditions())
            self._status(self._cache)

    def release(self) -> None:
        if self._cache is not None:
            self._cache.set_conditions(None)

    def added_to(self, report: MemoryReport) -> MemoryReport:
        if self._cache is None:
            return report
        status = self._status(self._cache)
        return dataclasses.replace(
            report,
            predicted_peak_bytes=report.predicted_peak_bytes + status.bytes,
            cuda_graphs=status.graphs,
            cuda_graph_replays=status.replays,
        )

    def _status(self, cache: C.GraphCache) -> C.GraphStatus:
        status = cache.status()
        if status.failure:
            self._log.say(LogLevel.WARNING, f"CUDA graphs are off for this model: {status.failure}")
        return status
