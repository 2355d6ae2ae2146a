"""The language workloads with a graph break in every layer, and under FSDP2, beside one graph."""

import copy
import os
import sys
import tempfile
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.multiprocessing.spawn import spawn

import measure
import reporting
import workloads
from lowtide import ORTModule
from measure import MIB

LANGUAGE = ("llama", "gpt2", "bert")
BUDGETS = 5
RANKS = 2
# The first step has nothing to go by, and the second corrects what the first has measured.
STEPS = 3
MAX_PREDICTION_ERROR = 0.05
MAX_MINIMUM_RATIO = 1.25
MAX_TIME_RATIO = 1.05


@dataclass
class Point:
    budget: int
    peaks: list[int]  # By step.
    predicted: int  # Before the last step ran.


@dataclass
class Sweep:
    minimum: int  # The highest peak of the steps under "min".
    points: list[Point]


def with_breaks(workload: workloads.Workload, model: nn.Module) -> nn.Module:
    """Each layer stops between its attention and its MLP."""

    def stop(*_: Any) -> None:
        torch._dynamo.graph_break()

    for layer in workload.layers(model):
        first = (
            getattr(layer, name, None)
            for name in ("post_attention_layernorm", "ln_2", "intermediate")
        )
        next(filter(None, first)).register_forward_pre_hook(stop)
    return model


def sharded(workload: workloads.Workload, model: nn.Module) -> nn.Module:
    mesh = init_device_mesh(workload.device.type, (dist.get_world_size(),))
    for part in (*workload.layers(model), model):
        fully_shard(part, mesh=mesh)
    return model


def run_steps(workload: workloads.Workload, wrapper: ORTModule) -> list[int]:
    peaks = [measure.allocated_peak(workload, wrapper) for _ in range(STEPS)]
    if wrapper.memory_report().native_calls != STEPS:
        raise RuntimeError("the runtime did not run every step")
    return peaks


def sweep(workload: workloads.Workload, prepare: Any) -> Sweep:
    def wrap(budget: Any) -> ORTModule:
        return ORTModule(prepare(workload, copy.deepcopy(workload.model)), memory_budget=budget)

    smallest = wrap("min")
    result = Sweep(max(run_steps(workload, smallest)), [])
    curve = smallest.memory_curve()
    ends = torch.tensor([curve[0].peak_bytes, curve[-1].peak_bytes])
    if dist.is_initialized():
        dist.all_reduce(ends, dist.ReduceOp.MAX)
    low, high = ends.tolist()
    for index in range(BUDGETS):
        budget = low + (high - low) * index // (BUDGETS - 1)
        wrapper = wrap(budget)
        peaks = run_steps(workload, wrapper)
        result.points.append(Point(budget, peaks, wrapper.memory_report().predicted_peak_bytes))
    return result


def sharded_rank(rank: int, name: str, full: bool, folder: str) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    result = sweep(workloads.build(name, "cpu", full), sharded)
    torch.save(
        vars(result) | {"points": [vars(p) for p in result.points]}, os.path.join(folder, str(rank))
    )
    dist.destroy_process_group()


def judge(title: str, result: Sweep, whole: int, aside: int, verdicts: reporting.Verdicts) -> None:
    table = [[f"{title}: budget MiB", *(f"step {n + 1}" for n in range(STEPS)), "predicted"]]
    for p in result.points:
        table.append([f"{size / MIB:,.1f}" for size in (p.budget, *p.peaks, p.predicted)])
    reporting.print_table(table)
    verdicts.add(all(max(p.peaks) <= p.budget for p in result.points), "no step exceeds its budget")
    error = max(abs(p.predicted / p.peaks[-1] - 1) for p in result.points)
    verdicts.add(
        error <= MAX_PREDICTION_ERROR,
        f"predictions are within {MAX_PREDICTION_ERROR:.0%}: {error:.1%}",
    )
    ratio = (result.minimum - aside) / whole
    less = f" less {aside / MIB:,.1f} MiB of gathered weights" * bool(aside)
    verdicts.add(
        ratio <= MAX_MINIMUM_RATIO,
        f'"min" is within {MAX_MINIMUM_RATIO} of one graph\'s {whole / MIB:,.1f} MiB: '
        f"{result.minimum / MIB:,.1f} MiB{less} is {ratio:.2f}",
    )


def compare_times(
    workload: workloads.Workload, budgets: list[int], rounds: int, verdicts: reporting.Verdicts
) -> None:
    modules = {}
    for budget in budgets:
        modules[f"whole {budget}"] = measure.prepare(
            workload, partial(ORTModule, memory_budget=budget)
        )
        broken = ORTModule(
            with_breaks(workload, copy.deepcopy(workload.model)), memory_budget=budget
        )
        for _ in range(STEPS):
            workload.step(broken)
            broken.zero_grad()
        modules[f"breaks {budget}"] = broken
    seconds = measure.step_times(workload, modules, rounds)
    table, ratios = [["budget MiB", "one graph's ms", "with breaks", "ratio"]], []
    for budget in budgets:
        whole, breaks = seconds[f"whole {budget}"], seconds[f"breaks {budget}"]
        ratios.append(measure.time_ratio(breaks, whole))
        times = (f"{measure.median_ms(own):,.1f}" for own in (whole, breaks))
        table.append([f"{budget / MIB:,.1f}", *times, f"{ratios[-1]:.3f}"])
    reporting.print_table(table)
    verdicts.add(max(ratios) <= MAX_TIME_RATIO, f"breaks take at most {MAX_TIME_RATIO} of the time")


def gathered_bytes(workload: workloads.Workload) -> int:
    """FSDP2 holds the root's weights throughout, and those of two layers while it prefetches."""
    layers = [
        sum(w.nbytes for w in layer.parameters()) for layer in workload.layers(workload.model)
    ]
    return sum(w.nbytes for w in workload.model.parameters()) - sum(layers) + 2 * max(layers)


def main() -> int:
    parser = reporting.make_parser(__doc__)
    parser.add_argument("--only", choices=("breaks", "time", "fsdp"), help="run one part")
    options = reporting.start(parser, LANGUAGE)
    verdicts = reporting.Verdicts()
    for name in options.names:
        workload = workloads.build(name, options.device, options.full)
        whole = max(
            run_steps(workload, ORTModule(copy.deepcopy(workload.model), memory_budget="min"))
        )
        if options.only != "fsdp":
            result = sweep(workload, with_breaks)
            judge(f"{name} with breaks", result, whole, 0, verdicts)
        if options.only in (None, "time"):
            compare_times(workload, [p.budget for p in result.points], options.rounds, verdicts)
        if options.only in (None, "fsdp") and options.device == "cpu":
            with tempfile.TemporaryDirectory() as folder:
                spawn(sharded_rank, (name, options.full, folder), RANKS)
                for rank in range(RANKS):
                    saved = torch.load(os.path.join(folder, str(rank)))
                    result = Sweep(saved["minimum"], [Point(**p) for p in saved["points"]])
                    judge(
                        f"{name}, FSDP2 rank {rank}",
                        result,
                        whole,
                        gathered_bytes(workload),
                        verdicts,
                    )
    return verdicts.finish()


if __name__ == "__main__":
    sys.exit(main())
