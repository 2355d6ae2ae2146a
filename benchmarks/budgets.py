"""Checks the budget planner against measured memory, and against its peers' time."""

import copy
import itertools
import random
import sys
import time
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch._functorch import config as functorch_config

import measure
import reporting
import workloads
from lowtide import BudgetError, ORTModule
from measure import MIB

BUDGETS = 10
MAX_PREDICTION_ERROR = 0.03
RATIOS = (0.5, 0.2)
VARYING_STEPS = 200
MAX_CAPTURES = 3
MAX_PLANNING_SHARE = 0.02


@dataclass
class Point:
    budget: int
    first_step: int
    measured: int
    predicted: int
    recomputed: int


def minimum_of(workload: workloads.Workload) -> int:
    try:
        workload.step(ORTModule(workload.model, memory_budget=1))
    except BudgetError as error:
        return error.minimum_bytes
    raise AssertionError("a budget of one byte was accepted")


def measure_sweep(name: str, device: str, full: bool) -> list[Point]:
    workload = workloads.build(name, device, full)
    minimum = minimum_of(workload)
    top = measure.step_memory(workload, lambda model: model)[0]
    points = []
    for index in range(BUDGETS):
        budget = minimum + (top - minimum) * index // (BUDGETS - 1)
        peak, module = measure.step_memory(workload, partial(ORTModule, memory_budget=budget))
        assert isinstance(module, ORTModule)
        report = module.memory_report()
        assert report.native_calls and not report.fallbacks
        points.append(Point(budget, 0, peak, report.predicted_peak_bytes, report.recomputed_ops))
    # PyTorch's profiler leaves the heap in a state that would blur the figures above.
    for point in points:
        wrapper = ORTModule(workload.model, memory_budget=point.budget)
        point.first_step = measure.allocated_peak(workload, wrapper)
    return points


def sweep(name: str, options: Any, verdicts: reporting.Verdicts) -> None:
    points = measure.in_memory_process(measure_sweep, name, options.device, options.full)
    table = [[f"{name}: budget MiB", "first step", "later steps", "predicted", "recomputed ops"]]
    for p in points:
        sizes = (p.budget, p.first_step, p.measured, p.predicted)
        table.append([*(f"{size / MIB:,.1f}" for size in sizes), str(p.recomputed)])
    reporting.print_table(table)
    allowance = measure.CPU_ALLOWANCE if options.device == "cpu" else 0
    verdicts.add(
        all(p.first_step <= p.budget and p.measured <= p.budget + allowance for p in points),
        "no step exceeds its budget",
    )
    verdicts.add(
        all(
            abs(p.predicted - p.measured) <= max(MAX_PREDICTION_ERROR * p.measured, allowance)
            for p in points
        ),
        f"predictions are within {MAX_PREDICTION_ERROR:.0%}"
        + f" or {allowance // MIB} MiB" * bool(allowance),
    )
    verdicts.add(
        # Budgets that get one schedule differ by the interpreter's noise alone.
        all(
            a.measured <= b.measured or a.predicted == b.predicted
            for a, b in itertools.pairwise(points)
        ),
        "a lower budget never gives a higher peak",
    )


def compiled(ratio: float, model: nn.Module) -> nn.Module:
    # Dynamo's cache does not know the ratio, so each one gets a backend of its own.
    def backend(graph: Any, inputs: Any) -> Any:
        with functorch_config.patch(activation_memory_budget=ratio):
            return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    module: Any = torch.compile(model, backend=backend, dynamic=False)
    assert isinstance(module, nn.Module)
    return module


def peers_of(workload: workloads.Workload) -> dict[str, measure.Contender]:
    ratios = {f"ratio {ratio}": partial(compiled, ratio) for ratio in RATIOS}
    return {"checkpointing": workload.checkpoint_layers, **ratios}


def measure_peers(name: str, device: str, full: bool) -> dict[str, int]:
    workload = workloads.build(name, device, full)
    return {row: measure.step_memory(workload, peer)[0] for row, peer in peers_of(workload).items()}


def peers(name: str, options: Any, verdicts: reporting.Verdicts) -> None:
    memory = measure.in_memory_process(measure_peers, name, options.device, options.full)
    workload = workloads.build(name, options.device, options.full)
    torch.compiler.reset()
    modules = {}
    for row, peer in peers_of(workload).items():
        modules[row] = measure.prepare(workload, peer)
        modules[f"at {row}"] = measure.prepare(
            workload, partial(ORTModule, memory_budget=memory[row])
        )
    verdicts.add_ran_natively(
        [m.memory_report() for m in modules.values() if isinstance(m, ORTModule)]
    )
    seconds = measure.step_times(workload, modules, options.rounds)
    table = [[f"{name}: peer", "MiB", "peer's ms", "Lowtide's ms", "Lowtide / peer"]]
    ratios = {row: measure.time_ratio(seconds[f"at {row}"], seconds[row]) for row in memory}
    for row, ratio in ratios.items():
        times = (f"{measure.median_ms(seconds[key]):,.1f}" for key in (row, f"at {row}"))
        table.append([row, f"{memory[row] / MIB:,.1f}", *times, f"{ratio:.3f}"])
    reporting.print_table(table)
    verdicts.add(max(ratios.values()) <= 1, "at each peer's memory, Lowtide is at least as fast")


def varying(name: str, options: Any, verdicts: reporting.Verdicts) -> None:
    longest = workloads.build(name, options.device, options.full)
    if "input_ids" not in longest.batch:
        return
    budget = measure.allocated_peak(longest, longest.model) // 2
    budget = max(budget, int(1.1 * minimum_of(longest)))
    wrapper = ORTModule(longest.model, memory_budget=budget)
    length = longest.batch["input_ids"].size(1)
    lengths = random.Random(0).choices(range(length // 16, length), k=VARYING_STEPS - 1)
    workload = copy.copy(longest)
    seconds = []
    for cut in lengths:
        workload.batch = {key: value[:, :cut].contiguous() for key, value in longest.batch.items()}
        captures, start = wrapper.memory_report().captures, time.perf_counter()
        workload.step(wrapper).item()
        elapsed = time.perf_counter() - start
        wrapper.zero_grad()
        seconds += [elapsed] * (wrapper.memory_report().captures == captures)
    peak = measure.allocated_peak(longest, wrapper)
    report = wrapper.memory_report()
    share = report.planning_seconds / sum(seconds)
    print(
        f"\n{name}: {VARYING_STEPS} steps of random length took {report.captures} captures, and "
        f"{sum(seconds):.1f} s without those steps. Planning and measuring ops took "
        f"{report.planning_seconds:.2f} s in all, or {share:.1%}. The longest batch, last, peaked "
        f"at {peak / MIB:,.1f} of {budget / MIB:,.1f} MiB."
    )
    verdicts.add_ran_natively([report])
    verdicts.add(report.captures <= MAX_CAPTURES, f"at most {MAX_CAPTURES} captures")
    verdicts.add(share < MAX_PLANNING_SHARE, f"planning takes under {MAX_PLANNING_SHARE:.0%}")
    verdicts.add(peak <= budget, "the longest batch keeps the budget")


PARTS = {"sweep": sweep, "peers": peers, "varying": varying}


def main() -> int:
    parser = reporting.make_parser(__doc__)
    parser.add_argument("--only", choices=PARTS, help="run one part")
    options = reporting.start(parser, workloads.NAMES)
    verdicts = reporting.Verdicts()
    for part in [options.only] if options.only else PARTS:
        for name in options.names:
            PARTS[part](name, options, verdicts)
    return verdicts.finish()


if __name__ == "__main__":
    sys.exit(main())
