"""Counts a step's launches, and the host's waits for the device, beside eager PyTorch's.

Only the simulated GPU has these counters. It counts an ATen op as one launch, however many kernels
that op has, and a generated kernel, a copy or a replayed CUDA graph as one too.
"""

import gc
import sys
from functools import partial

import torch

import measure
import reporting
import simulator
import workloads
from lowtide import ORTModule
from measure import MIB

BUDGETS = ("auto", "30%", "min")
EXTRA_WAITS = 2
WARM_UP = 4  # CUDA graphs are recorded in the third step.


def run(name: str, full: bool, budgets: list[str], verdicts: reporting.Verdicts) -> None:
    workload = workloads.build(name, "cuda", full)
    table = [[name, "launches", "waits", "step MiB", reporting.MS]]
    counts = {}
    for budget in ("eager", *budgets):
        gc.collect()
        resting = measure.resting_bytes(workload.device)
        is_eager = budget == "eager"
        module = workload.model if is_eager else ORTModule(workload.model, memory_budget=budget)
        for _ in range(1 if is_eager else WARM_UP):
            peak = measure.peak_above(resting, workload, module)
        module.zero_grad()
        torch.cuda.synchronize()
        counts[budget] = simulator.counted(partial(workload.step, module))
        times = measure.step_times(workload, {"": module}, 1)[""]
        figures = (counts[budget].launches, counts[budget].waits, peak / MIB)
        table.append([budget, *(f"{n:,.0f}" for n in figures), f"{measure.median_ms(times):,.1f}"])
        module.zero_grad()
        if isinstance(module, ORTModule):
            verdicts.add_ran_natively([module.memory_report()])
        del module
    reporting.print_table(table)
    eager = counts.pop("eager")
    if "auto" in counts:
        verdicts.add(
            counts["auto"].launches <= eager.launches, f"{name}: auto launches no more than eager"
        )
    verdicts.add(
        max(found.waits for found in counts.values()) <= eager.waits + EXTRA_WAITS,
        f"{name}: each budget waits at most {EXTRA_WAITS} more times than eager",
    )


def main() -> int:
    parser = reporting.make_parser(__doc__)
    parser.add_argument(
        "--budget", action="append", help=f"default: {', '.join(BUDGETS)}".replace("%", "%%")
    )
    options = reporting.start(parser, (*workloads.NAMES, workloads.LORA))
    if not reporting.is_modelled(options):
        print("Nothing is counted: this needs the simulated GPU.")
        return 0
    verdicts = reporting.Verdicts()
    for name in options.names:
        with verdicts.surviving(name):
            run(name, options.full, options.budget or list(BUDGETS), verdicts)
    return verdicts.finish()


if __name__ == "__main__":
    sys.exit(main())
