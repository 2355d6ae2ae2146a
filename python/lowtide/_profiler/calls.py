"""Watches a wrapper's calls, for open profiles and for ORTMODULE_PRINT_MEMORY_STATS."""

from __future__ import annotations

import functools
import itertools
import os
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch

from lowtide._log import own_rank
from lowtide._profiler.recording import Planned, open_recordings
from lowtide._torch import pytree
from lowtide._torch.autograd import around_backward

_Train = Callable[[Any, torch.nn.Module, tuple[Any, ...], dict[str, Any]], Any]

_VARIABLE = "ORTMODULE_PRINT_MEMORY_STATS"
_EVERY_STEP_UNTIL = 10
_CUDA_FIELDS = {
    "allocated": "allocated_bytes.all.current",
    "max allocated": "allocated_bytes.all.peak",
    "cached": "reserved_bytes.all.current",
    "max cached": "reserved_bytes.all.peak",
    "inactive": "inactive_split_bytes.all.current",
    "max inactive": "inactive_split_bytes.all.peak",
}

_steps: weakref.WeakKeyDictionary[Planned, int] = weakref.WeakKeyDictionary()


def observed(train: _Train) -> _Train:
    """For the method that runs a call with gradients enabled."""

    @functools.wraps(train)
    def run(
        engine: Planned, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        for recording in open_recordings:
            recording.note_call(engine)
        step = _step_to_print(engine)
        if step is None:
            return train(engine, module, args, kwargs)
        _print_stats(module, step, "pre_forward")
        result = train(engine, module, args, kwargs)
        _print_stats(module, step, "post_forward")
        _print_around_backward(module, step, result)
        return result

    return run


def _step_to_print(engine: Planned) -> int | None:
    """As in ONNX Runtime: on rank 0, the first ten steps, then the powers of two."""
    setting = os.environ.get(_VARIABLE, "").strip()
    if setting in ("", "0"):
        return None
    if setting != "1":
        raise ValueError(f"{_VARIABLE} is {setting!r}; choose from 0, 1")
    step = _steps[engine] = _steps.get(engine, -1) + 1
    return step if own_rank() == 0 and (step < _EVERY_STEP_UNTIL or step.bit_count() == 1) else None


def _print_around_backward(module: torch.nn.Module, step: int, result: Any) -> None:
    waiting = {"pre_backward", "post_backward"}
    model = weakref.ref(module)

    def once(phase: str) -> None:
        if phase in waiting and (alive := model()) is not None:
            waiting.remove(phase)
            _print_stats(alive, step, phase)

    # A subclass may be a lazy output, which a look at its history would compute.
    outputs = [leaf for leaf in pytree.tree_leaves(result) if type(leaf) is torch.Tensor]
    around_backward(outputs, lambda: once("pre_backward"), lambda: once("post_backward"))


def _print_stats(module: torch.nn.Module, step: int, phase: str) -> None:
    tensors = itertools.chain(module.parameters(), module.buffers())
    gpu = next((tensor.device for tensor in tensors if tensor.is_cuda), None)
    sizes = {}
    if gpu is not None:
        if (step, phase) == (0, "pre_forward"):
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(gpu)
        stats = torch.cuda.memory_stats(gpu)
        sizes = {name: stats.get(key, 0) for name, key in _CUDA_FIELDS.items()}
    sizes["param"] = _bytes_of(module.parameters())
    sizes["grad"] = _bytes_of(p.grad for p in module.parameters() if p.grad is not None)
    sizes["buffer"] = _bytes_of(module.buffers())
    fields = " | ".join(f"{name}: {size / 2**20:.0f}" for name, size in sizes.items())
    print(f"rank-0 step {step} memory (MiB) | phase: {phase} | {fields}", flush=True)


def _bytes_of(tensors: Iterable[torch.Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)
