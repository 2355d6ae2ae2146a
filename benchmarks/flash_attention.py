"""What recomputing flash attention saves, and how flash compares with unfused attention.

The model is a 16-layer Llama with attention dropout.
"""

import itertools
import statistics
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

import measure
import reporting
from flash_llama import make_llama, text_batches
from lowtide import ORTModule
from measure import MIB
from workloads import Batch, Workload

FUNCTIONS = {"dense": "FlashAttnFunc", "padded": "FlashAttnVarlenFunc"}
MIN_SAVING = 0.29
MAX_LOSS_GAP = 0.05
CHECKED_BATCHES = 3


@dataclass(frozen=True)
class Setup:
    device: str
    full: bool

    def batches(self, attention: str) -> Iterator[Batch]:
        rows, length = (8, 2048) if self.full else (8, 256)
        return text_batches(rows, length, self.device, padded=attention == "padded")

    def workload(self, attention: str) -> Workload:
        model = make_llama(attention, width=1024, heads=16) if self.full else make_llama(attention)
        batch = next(self.batches(attention))
        return Workload(model.to(self.device), batch, "LlamaDecoderLayer", autocast=self.full)


def plans(setup: Setup, form: str) -> dict[str, Callable[[nn.Module], ORTModule]]:
    """Two layerwise plans that differ only in the attention Function."""

    def layerwise(action: str) -> Callable[[nn.Module], ORTModule]:
        rule = {"action": action, "python_op": FUNCTIONS[form]}
        plan = {"version": 1, "layerwise": 1, "rules": [rule]}
        # In bfloat16, fusion's rounding would hide a fault from the check of the gradients.
        return partial(ORTModule, plan=plan, exact=setup.full)

    return {"kept": layerwise("keep"), "recomputed": layerwise("recompute")}


def measure_memory(setup: Setup, form: str) -> dict[str, int]:
    workload = setup.workload(form)
    return {row: measure.step_memory(workload, plan)[0] for row, plan in plans(setup, form).items()}


def compare_plans(setup: Setup, form: str, rounds: int, verdicts: reporting.Verdicts) -> None:
    memory = measure.in_memory_process(measure_memory, setup, form)
    workload = setup.workload(form)
    modules = {row: measure.prepare(workload, plan) for row, plan in plans(setup, form).items()}
    seconds = measure.step_times(workload, modules, rounds)
    differences = dict.fromkeys(modules, 0.0)
    same_gradients = True
    for batch in itertools.islice(setup.batches(form), CHECKED_BATCHES):
        workload.batch = batch
        check = measure.GradientCheck(workload)
        for row, module in modules.items():
            difference = check.difference(module)
            differences[row] = max(differences[row], difference)
            same_gradients &= difference <= check.tolerance

    reports = {row: module.memory_report() for row, module in modules.items()}
    table = [[FUNCTIONS[form], "step MiB", "ms", "recomputed PythonOps", "gradient difference"]]
    for row in modules:
        table.append(
            [
                row,
                f"{memory[row] / MIB:,.1f}",
                f"{statistics.median(seconds[row]) * 1e3:,.1f}",
                str(reports[row].recomputed_python_ops),
                f"{differences[row]:.1e}",
            ]
        )
    reporting.print_table(table)

    saving = 1 - memory["recomputed"] / memory["kept"]
    verdicts.add_ran_natively(reports.values())
    verdicts.add(
        same_gradients and all(report.captures == 1 for report in reports.values()),
        f"one graph gives eager's gradients on {CHECKED_BATCHES} different batches",
    )
    verdicts.add(
        saving >= MIN_SAVING,
        f"recomputing saves at least {MIN_SAVING:.0%} of the step memory: {saving:.1%}",
    )


def train(setup: Setup, attention: str, steps: int) -> tuple[list[float], ORTModule]:
    workload = setup.workload(attention)
    module = ORTModule(workload.model, memory_opt_level=1)
    optimizer = torch.optim.AdamW(module.parameters(), lr=3e-4)
    losses = []
    for batch in itertools.islice(setup.batches(attention), steps):
        workload.batch = batch
        losses.append(workload.step(module).item())
        optimizer.step()
        optimizer.zero_grad()
    return losses, module


def compare_attention(setup: Setup, steps: int, rounds: int, verdicts: reporting.Verdicts) -> None:
    """The three draw their dropout differently, so their losses agree only on average."""
    kinds = {"unfused": "unfused", FUNCTIONS["dense"]: "dense", "PyTorch's SDPA": "sdpa"}
    losses, modules = {}, {}
    for row, attention in kinds.items():
        losses[row], modules[row] = train(setup, attention, steps)
    curve = [
        [str(step), *(f"{loss:.4f}" for loss in at_step)]
        for step, at_step in enumerate(zip(*losses.values(), strict=True), start=1)
    ]
    reporting.print_table([["loss at step", *kinds], *curve])

    seconds = measure.step_times(setup.workload("unfused"), modules, rounds)
    table = [["attention at level 1", "ms", "time / unfused"]]
    for row, times in seconds.items():
        ratio = measure.time_ratio(times, seconds["unfused"])
        table.append([row, f"{statistics.median(times) * 1e3:,.1f}", f"{ratio:.3f}"])
    reporting.print_table(table)

    final = {row: statistics.mean(values[-10:]) for row, values in losses.items()}
    verdicts.add_ran_natively([module.memory_report() for module in modules.values()])
    verdicts.add(
        all(abs(loss / final["unfused"] - 1) <= MAX_LOSS_GAP for loss in final.values()),
        f"the last ten losses average within {MAX_LOSS_GAP:.0%} of unfused attention's",
    )


def main() -> int:
    parser = reporting.make_parser(__doc__)
    parser.add_argument("--steps", type=reporting.positive, default=50, help="of each loss curve")
    parser.add_argument("--only", choices=[*FUNCTIONS, "training"], help="run one of three parts")
    options = reporting.start(parser)
    setup = Setup(options.device, options.full)
    verdicts = reporting.Verdicts()
    for form in FUNCTIONS:
        if options.only in (None, form):
            compare_plans(setup, form, options.rounds, verdicts)
    if options.only in (None, "training"):
        compare_attention(setup, options.steps, options.rounds, verdicts)
    return verdicts.finish()


if __name__ == "__main__":
    sys.exit(main())
