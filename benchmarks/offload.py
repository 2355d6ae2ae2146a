"""Measures a plan that offloads what the link can hide: its time, and reserved and pinned memory.

The budget is the lowest that the planner reaches when it may not recompute. It needs a GPU.
"""

import gc
import sys
from functools import partial

import torch
from torch import nn

import measure
import reporting
import simulator
import workloads
from lowtide import ORTModule
from measure import MIB

MAX_SLOWDOWN = 0.02
MAX_EXCESS = 0.05
KEEP_ALL = {"version": 1, "rules": [{"action": "keep", "module": "*"}]}
SETTLING_STEPS = 3  # The host block shrinks once the plan has stopped changing.


def wrap(model: nn.Module, budget: str) -> ORTModule:
    # Exact, so that the plans differ by offload alone.
    return ORTModule(model, memory_budget=budget, plan=KEEP_ALL, exact=True)


def reserved_peak(workload: workloads.Workload, module: nn.Module) -> int:
    """What steps add to the memory that PyTorch's allocator has taken from the device."""
    gc.collect()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    torch.cuda.reset_peak_memory_stats()
    for _ in range(SETTLING_STEPS):
        workload.step(module)
        module.zero_grad()
    return torch.cuda.max_memory_reserved() - before


def run(name: str, device: str, full: bool, rounds: int, verdicts: reporting.Verdicts) -> None:
    workload = workloads.build(name, device, full)
    keeping = measure.prepare(workload, partial(wrap, budget="100%"))
    top = keeping.memory_report().predicted_peak_bytes
    offloading = measure.prepare(workload, partial(wrap, budget="min"))
    reserved = reserved_peak(workload, offloading)
    allocated = measure.allocated_peak(workload, offloading)
    times = measure.step_times(workload, {"keep": keeping, "offload": offloading}, rounds)
    ratio = measure.time_ratio(times["offload"], times["keep"])
    report = offloading.memory_report()
    budget = report.predicted_peak_bytes
    sizes = {
        "MiB kept": top,
        "budget": budget,
        "allocated": allocated,
        "reserved": reserved,
        "offloaded": report.offloaded_bytes,
        "pinned": report.pinned_reserved_bytes,
    }
    cells = [f"{size / MIB:,.1f}" for size in sizes.values()]
    reporting.print_table([["workload", *sizes, "time"], [name, *cells, f"{ratio:.3f}"]])

    verdicts.add_ran_natively([report])
    if not simulator.is_dry():
        check = measure.GradientCheck(workload)
        verdicts.add(check.difference(offloading) <= check.tolerance, "the gradients are eager's")
    verdicts.add(report.offloaded_bytes > 0 and allocated <= budget, "it offloads, within budget")
    verdicts.add(
        report.pinned_reserved_bytes <= report.offloaded_bytes * (1 + MAX_EXCESS),
        f"pinned memory is within {MAX_EXCESS:.0%} of the bytes offloaded",
    )
    verdicts.add(ratio < 1 + MAX_SLOWDOWN, f"it costs under {MAX_SLOWDOWN:.0%} of the time")
    verdicts.add(
        reserved <= budget * (1 + MAX_EXCESS),
        f"reserved memory is within {MAX_EXCESS:.0%} of the budget",
    )


def main() -> int:
    parser = reporting.make_parser(__doc__)
    options = reporting.start(parser, ["llama", "bert", "vit"])
    if options.device != "cuda":
        parser.error("only a GPU offloads")
    verdicts = reporting.Verdicts()
    for name in options.names:
        run(name, options.device, options.full, options.rounds, verdicts)
    return verdicts.finish()


if __name__ == "__main__":
    sys.exit(main())
