"""Step memory, time and gradients, measured independently of Lowtide's profiler."""

import copy
import ctypes
import dataclasses
import gc
import itertools
import multiprocessing
import os
import re
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, ParamSpec, TypeVar
from unittest import mock

import torch
from torch import Tensor, nn

from workloads import Workload

# Turns a private copy of the model into what is measured.
Contender = Callable[[nn.Module], nn.Module]
Gradients = list[Tensor | None]

MIB = 2**20
# What the interpreter's own allocations may add to a figure measured on the CPU.
CPU_ALLOWANCE = 12 * MIB

# A wrapper captures in its first step, and learns from it which outputs get gradients.
_WARM_UP_STEPS = 2
# With these, the memory of a freed tensor returns to the system at once. They slow the step.
_MALLOC_SETTINGS = {"MALLOC_MMAP_THRESHOLD_": "16384", "MKL_DISABLE_FAST_MM": "1"}

_P = ParamSpec("_P")
_R = TypeVar("_R")
_M = TypeVar("_M", bound=nn.Module)


def in_memory_process(function: Callable[_P, _R], *args: _P.args, **kwargs: _P.kwargs) -> _R:
    """Calls a module-level function in a new process that is set up for `step_memory`."""
    context = multiprocessing.get_context("spawn")
    with mock.patch.dict(os.environ, _MALLOC_SETTINGS), ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *args, **kwargs).result()


def prepare(workload: Workload, contender: Callable[[nn.Module], _M]) -> _M:
    """The contender on its own copy of the model, warmed up and with no gradients."""
    module = contender(copy.deepcopy(workload.model))
    for _ in range(_WARM_UP_STEPS):
        workload.step(module)
        module.zero_grad()
    return module


def step_memory(workload: Workload, contender: Contender) -> tuple[int, nn.Module]:
    """The peak bytes that one step adds, new gradients included, and the module that ran it.

    On a GPU, what the contender holds between steps counts too. For the CPU, call this through
    `in_memory_process`.
    """
    measure = _gpu_step_memory if workload.device.type == "cuda" else _cpu_step_memory
    peak, module = measure(workload, contender)
    module.zero_grad()
    return peak, module


def _gpu_step_memory(workload: Workload, contender: Contender) -> tuple[int, nn.Module]:
    workload.step(workload.model)  # cuBLAS keeps a workspace from its first use on.
    workload.model.zero_grad()
    before = 0

    def after_baseline(model: nn.Module) -> nn.Module:
        nonlocal before
        gc.collect()
        before = torch.cuda.memory_allocated()
        return contender(model)

    module = prepare(workload, after_baseline)
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    workload.step(module)
    return torch.cuda.max_memory_allocated() - before, module


def _cpu_step_memory(workload: Workload, contender: Contender) -> tuple[int, nn.Module]:
    if not _MALLOC_SETTINGS.items() <= os.environ.items():
        raise RuntimeError("CPU step memory must be measured through in_memory_process().")
    module = prepare(workload, contender)
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets VmHWM.
    before = _process_bytes("VmRSS")
    workload.step(module)
    return _process_bytes("VmHWM") - before, module


def peak_of(work: Callable[[], object], device: torch.device) -> int:
    """By PyTorch's own count, which capture's host memory does not blur."""
    if device.type == "cuda":
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        work()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        work()
    results: Any = profile.kineto_results
    changes = [event for event in results.events() if event.name() == "[memory]"]
    changes.sort(key=lambda event: event.start_ns())
    return int(max(itertools.accumulate((event.nbytes() for event in changes), initial=0)))


def allocated_peak(workload: Workload, module: nn.Module) -> int:
    """That of one step from no gradients."""
    module.zero_grad()
    peak = peak_of(partial(workload.step, module), workload.device)
    module.zero_grad()
    return peak


def resting_bytes(device: torch.device) -> int:
    """The baseline for `peak_above`. Read it before the contender is made."""
    if device.type != "cuda":
        return 0
    # cuBLAS keeps a workspace for each thread, and backward has a thread of its own.
    square = torch.ones(64, 64, device=device, requires_grad=True)
    torch.addmm(square[0], square, square).sum().backward()
    del square
    return torch.cuda.memory_allocated()


def peak_above(baseline: int, workload: Workload, module: nn.Module) -> int:
    """As `allocated_peak`, and on a GPU with what `module` holds between steps."""
    module.zero_grad()
    gc.collect()
    if workload.device.type != "cuda":
        return allocated_peak(workload, module)
    held = torch.cuda.memory_allocated() - baseline
    # A CUDA graph works in a private pool, whose blocks count as free while it is replayed.
    # PyTorch counts the ids of its pools up from one, and the arena's are far above them.
    pools = [s for s in torch.cuda.memory_snapshot() if 0 < max(s["segment_pool_id"]) < 1 << 32]
    held += sum(segment["total_size"] - segment["allocated_size"] for segment in pools)
    return held + allocated_peak(workload, module)


def _process_bytes(field: str) -> int:
    (kib,) = re.findall(rf"^{field}:\s+(\d+) kB", Path("/proc/self/status").read_text(), re.M)
    return int(kib) * 1024


def step_times(
    workload: Workload, modules: Mapping[str, nn.Module], rounds: int
) -> dict[str, list[float]]:
    """Seconds per step, by round. The modules take turns, so that noise hits them all alike."""
    names = list(modules)
    seconds: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            seconds[name].append(timed(workload.device, partial(workload.step, modules[name])))
            modules[name].zero_grad()
    return seconds


def median_ms(seconds: list[float]) -> float:
    return statistics.median(seconds) * 1e3


def time_ratio(seconds: list[float], baseline: list[float]) -> float:
    """The median of the ratios within each round."""
    return statistics.median(a / b for a, b in zip(seconds, baseline, strict=True))


def timed(device: torch.device, work: Callable[[], object]) -> float:
    """Seconds from an idle device to the end of the work. Only a GPU's own clock is simulated."""
    if device.type != "cuda":
        start = time.perf_counter()
        work()
        return time.perf_counter() - start
    started, ended = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize(device)
    started.record()
    work()
    ended.record()
    ended.synchronize()
    return float(started.elapsed_time(ended)) / 1e3


def share_of_bound(ours: Tensor, eager: Tensor, true: Tensor) -> float:
    """Its error against float64, as a share of what fusion may make of eager's."""
    rounding = torch.finfo(eager.dtype).eps / 2 * true.norm()
    share = (ours - true).norm() / (1.5 * (eager - true).norm() + 4 * rounding)
    return float(share.nan_to_num(nan=torch.inf))


class GradientCheck:
    """Compares gradients with those of an eager step from the same seed."""

    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        self._expected = self._gradients(workload.model)
        largest = max(float(grad.abs().max()) for grad in self._expected if grad is not None)
        # Some GPU kernels add in no fixed order, so that eager differs from itself.
        self.tolerance = 1e-5 * largest + 4 * self.difference(workload.model)

    def difference(self, module: nn.Module) -> float:
        """The largest absolute difference; infinite for a NaN, or a None on one side only."""
        largest = 0.0
        for actual, expected in zip(self._gradients(module), self._expected, strict=True):
            if actual is not None and expected is not None:
                gap = (actual.float() - expected.float()).abs().max()
                largest = max(largest, float(gap.nan_to_num(nan=torch.inf, posinf=torch.inf)))
            elif actual is not expected:
                return torch.inf
        return largest

    def share_of_bound(self, modules: Iterable[nn.Module]) -> float:
        """The worst tensor's, for a model that amplifies rounding as an untrained ResNet does."""
        batch = {
            name: value.double() if value.is_floating_point() else value
            for name, value in self._workload.batch.items()
        }
        model = copy.deepcopy(self._workload.model).double()
        truth = self._gradients(model, dataclasses.replace(self._workload, batch=batch))
        return max(self._share_of_bound(module, truth) for module in modules)

    def _share_of_bound(self, module: nn.Module, truth: Gradients) -> float:
        worst = 0.0
        for ours, eager, true in zip(self._gradients(module), self._expected, truth, strict=True):
            if ours is None or eager is None or true is None:
                worst = worst if ours is eager else torch.inf
                continue
            worst = max(worst, share_of_bound(ours, eager, true))
        return worst

    def _gradients(self, module: nn.Module, workload: Workload | None = None) -> Gradients:
        torch.manual_seed(1)
        (workload or self._workload).step(module)
        gradients = [parameter.grad for parameter in module.parameters()]
        module.zero_grad()
        return gradients
