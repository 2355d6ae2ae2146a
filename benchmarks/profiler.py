"""How exact and how costly profile_memory() is, on the five workloads, plain and wrapped."""

import argparse
import statistics
import sys
import time
from dataclasses import dataclass

import torch
from torch import nn

import measure
import reporting
import workloads
from lowtide import ORTModule, profile_memory
from measure import MIB
from workloads import Workload

_PEAK_TOLERANCE = {"cpu": 0.05, "cuda": 0.01}
_MAX_UNATTRIBUTED = 0.05
_MAX_SLOWDOWN = 1.10


@dataclass
class Accuracy:
    independent: int
    reported: int
    adds_up: bool
    unattributed: float  # The share of the peak that has no category or no module.


def _contender(wrapped: bool) -> measure.Contender:
    return lambda model: ORTModule(model, memory_budget="60%") if wrapped else model


def _accuracy(name: str, device: str, full: bool, wrapped: bool) -> Accuracy:
    workload = workloads.build(name, device, full)
    independent, module = measure.step_memory(workload, _contender(wrapped))
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    with profile_memory() as profile:
        workload.step(module)
    live = profile.live()
    reported = profile.peak_bytes
    if device == "cuda":
        independent, reported = torch.cuda.max_memory_allocated(), profile.total_peak_bytes
    # The other copy of the model, which this step never calls, is not this step's to explain.
    spare = sum(p.nbytes for p in workload.model.parameters()) if device == "cuda" else 0
    unknown = sum(block.bytes for block in live if block.category == "other" or not block.module)
    older = sum(block.bytes for block in profile.live(0))
    return Accuracy(
        independent,
        reported,
        adds_up=sum(profile.category_bytes.values()) == older + profile.peak_bytes,
        unattributed=(unknown - spare) / (profile.total_peak_bytes - spare),
    )


def _slowdown(workload: Workload, module: nn.Module, rounds: int) -> float:
    """Opening and closing the profile count. On a CPU the clock is the process's own time."""

    def clock() -> float:
        if workload.device.type == "cpu":
            return time.process_time()
        torch.cuda.synchronize()
        return time.perf_counter()

    def seconds(profiled: bool) -> float:
        module.zero_grad()
        start = clock()
        if profiled:
            with profile_memory():
                workload.step(module)
        else:
            workload.step(module)
        return clock() - start

    ratios = []
    for turn in range(rounds):
        times = {profiled: seconds(profiled) for profiled in (turn % 2 == 0, turn % 2 == 1)}
        ratios.append(times[True] / times[False])
    return statistics.median(ratios)


def _run(name: str, options: argparse.Namespace) -> tuple[Accuracy, float]:
    arguments = name, options.device, options.full, options.wrapped
    accuracy = measure.in_memory_process(_accuracy, *arguments)
    workload = workloads.build(name, options.device, options.full)
    module = measure.prepare(workload, _contender(options.wrapped))
    return accuracy, _slowdown(workload, module, options.rounds)


def main() -> int:
    parser = reporting.make_parser(__doc__)
    parser.add_argument("--wrapped", action="store_true", help='wrap with memory_budget="60%%"')
    options = reporting.start(parser, workloads.NAMES)
    results = {name: _run(name, options) for name in options.names}
    rows = [["", "independent MiB", "reported MiB", "error", "unattributed", "time"]]
    errors = []
    for name, (accuracy, slowdown) in results.items():
        errors.append(accuracy.reported / accuracy.independent - 1)
        sizes = [f"{size / MIB:,.1f}" for size in (accuracy.independent, accuracy.reported)]
        shares = [f"{errors[-1]:+.1%}", f"{accuracy.unattributed:.2%}", f"{slowdown - 1:+.1%}"]
        rows.append([name, *sizes, *shares])
    reporting.print_table(rows)

    verdicts = reporting.Verdicts()
    tolerance = _PEAK_TOLERANCE[options.device]
    verdicts.add(max(map(abs, errors)) <= tolerance, f"the peak is within {tolerance:.0%}")
    verdicts.add(all(a.adds_up for a, _ in results.values()), "the categories add up to it")
    verdicts.add(
        all(a.unattributed < _MAX_UNATTRIBUTED for a, _ in results.values()),
        f"under {_MAX_UNATTRIBUTED:.0%} of it lacks a category or a module",
    )
    verdicts.add(
        all(slowdown <= _MAX_SLOWDOWN for _, slowdown in results.values()),
        f"profiling adds at most {_MAX_SLOWDOWN - 1:.0%} to a step",
    )
    return verdicts.finish()


if __name__ == "__main__":
    sys.exit(main())
