"""Compares ORTModule's three memory levels with eager PyTorch and per-layer checkpointing."""

import copy
import sys
from dataclasses import dataclass
from functools import partial

import measure
import reporting
import workloads
from lowtide import ORTModule
from measure import MIB

LEVELS = {f"level {level}": level for level in range(3)}
MAX_LEVEL_0_TIME = 1.03
MAX_PREDICTION_ERROR = 0.05


@dataclass
class Memory:
    measured: int
    predicted: int | None


def contenders(workload: workloads.Workload) -> dict[str, measure.Contender]:
    return {
        "eager": lambda model: model,
        "checkpointing": workload.checkpoint_layers,
        **{name: partial(ORTModule, memory_opt_level=level) for name, level in LEVELS.items()},
    }


def measure_memory(name: str, device: str, full: bool) -> dict[str, Memory]:
    workload = workloads.build(name, device, full)
    memory = {}
    for row, contender in contenders(workload).items():
        peak, module = measure.step_memory(workload, contender)
        memory[row] = Memory(peak, None)
        if isinstance(module, ORTModule):
            memory[row].predicted = module.memory_report().predicted_peak_bytes
    return memory


def compare(name: str, device: str, full: bool, rounds: int, verdicts: reporting.Verdicts) -> None:
    memory = measure.in_memory_process(measure_memory, name, device, full)
    workload = workloads.build(name, device, full)
    modules = {row: measure.prepare(workload, make) for row, make in contenders(workload).items()}
    check = measure.GradientCheck(workload)
    differences = {row: check.difference(module) for row, module in modules.items()}
    seconds = measure.step_times(workload, modules, rounds)
    ratios = {row: measure.time_ratio(seconds[row], seconds["eager"]) for row in modules}

    table = [[name, "measured MiB", "predicted MiB", "ms", "time / eager", "gradient difference"]]
    for row in modules:
        predicted = memory[row].predicted
        table.append(
            [
                row,
                f"{memory[row].measured / MIB:,.1f}",
                "" if predicted is None else f"{predicted / MIB:,.1f}",
                f"{measure.median_ms(seconds[row]):,.1f}",
                f"{ratios[row]:.3f}",
                f"{differences[row]:.1e}",
            ]
        )
    reporting.print_table(table)

    wrappers = [module for module in modules.values() if isinstance(module, ORTModule)]
    reports = [wrapper.memory_report() for wrapper in wrappers]
    exact_differences = []
    for level in LEVELS.values():
        exact = ORTModule(copy.deepcopy(workload.model), memory_opt_level=level, exact=True)
        exact_differences.append(check.difference(exact))
        reports.append(exact.memory_report())
    verdicts.add_ran_natively(reports)
    verdicts.add(
        max(exact_differences) <= check.tolerance,
        f"with exact=True, gradients are eager's, within {check.tolerance:.1e}",
    )
    # On a GPU, a float64 model would draw other dropout masks, and at full size would not fit.
    if device == "cpu":
        if beyond := [modules[row] for row in LEVELS if differences[row] > check.tolerance]:
            share = check.share_of_bound(beyond)
            verdicts.add(
                share <= 1,
                f"fused gradients keep their error bound against float64: {share:.2f} of it",
            )
        else:
            verdicts.add(True, "so are the fused ones")
    verdicts.add(
        memory["level 1"].measured <= memory["checkpointing"].measured,
        "level 1 takes no more memory than checkpointing",
    )
    verdicts.add(
        ratios["level 0"] <= MAX_LEVEL_0_TIME,
        f"level 0 takes at most {MAX_LEVEL_0_TIME} of eager's time",
    )
    allowance = measure.CPU_ALLOWANCE if device == "cpu" else 0
    verdicts.add(
        all(is_well_predicted(memory[row], allowance) for row in LEVELS),
        f"predicted peaks are within {MAX_PREDICTION_ERROR:.0%}"
        + (f" or {allowance // MIB} MiB" if allowance else ""),
    )


def is_well_predicted(memory: Memory, allowance: int) -> bool:
    limit = max(MAX_PREDICTION_ERROR * memory.measured, allowance)
    return memory.predicted is not None and abs(memory.predicted - memory.measured) <= limit


def main() -> int:
    options = reporting.start(reporting.make_parser(__doc__), workloads.NAMES)
    verdicts = reporting.Verdicts()
    for name in options.names:
        compare(name, options.device, options.full, options.rounds, verdicts)
    return verdicts.finish()


if __name__ == "__main__":
    sys.exit(main())
