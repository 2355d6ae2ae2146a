"""Trains each workload under "auto" and under one tight budget, and compares it with eager PyTorch.

Fused kernels round differently. So gradients may differ from eager's by twice as much as eager's
own do when each weight is off by one rounding. A dry run of the simulator has no gradients.
"""

import copy
import gc
import sys

import torch
from torch import Tensor, nn

import measure
import reporting
import simulator
import workloads
from lowtide import ORTModule
from measure import MIB
from workloads import Workload

BUDGETS = ("auto", "50%")
FULL_BUDGETS = ("auto", "30%")
ALLOWED_ROUNDINGS = 2


def gradients(workload: Workload, module: nn.Module) -> list[Tensor]:
    torch.manual_seed(1)
    workload.step(module)
    found = [weight.grad.cpu() for weight in module.parameters() if weight.grad is not None]
    module.zero_grad()
    return found


def relative_error(actual: list[Tensor], expected: list[Tensor]) -> float:
    pairs = zip(actual, expected, strict=True)
    norms = torch.tensor([((a.float() - b.float()).norm(), b.float().norm()) for a, b in pairs])
    return float(norms[:, 0].norm() / norms[:, 1].norm())


def with_rounded_weights(workload: Workload) -> nn.Module:
    model = copy.deepcopy(workload.model)
    with torch.no_grad():
        for weight in model.parameters():
            unit = torch.finfo(torch.bfloat16 if workload.autocast else weight.dtype).eps
            weight.mul_(1 + unit * torch.randn_like(weight).sign())
    return model


def run(name: str, device: str, full: bool, rounds: int, verdicts: reporting.Verdicts) -> None:
    workload = workloads.build(name, device, full)
    has_values = not simulator.is_dry()
    expected = gradients(workload, workload.model) if has_values else []
    if has_values:
        noise = relative_error(gradients(workload, with_rounded_weights(workload)), expected)
    table = [[name, "first step MiB", "later", "predicted", reporting.MS, "gradients' error"]]
    for budget in (None, *(FULL_BUDGETS if full else BUDGETS)):
        gc.collect()
        resting = measure.resting_bytes(workload.device)
        module = ORTModule(workload.model, memory_budget=budget) if budget else workload.model
        peaks = [measure.peak_above(resting, workload, module) for _ in range(2)]
        times = measure.step_times(workload, {"": module}, rounds)[""]
        error = relative_error(gradients(workload, module), expected) if has_values else None
        report = module.memory_report() if isinstance(module, ORTModule) else None
        table.append(
            [
                budget or "eager",
                *(f"{peak / MIB:,.0f}" for peak in peaks),
                f"{report.predicted_peak_bytes / MIB:,.0f}" if report else "",
                f"{measure.median_ms(times):,.1f}",
                "" if error is None else f"{error:.1e}",
            ]
        )
        if report:
            verdicts.add_ran_natively([report])
            verdicts.add(max(peaks) <= (report.budget_bytes or 0), f"{name}: {budget} is kept")
        if report and error is not None:
            verdicts.add(
                error <= ALLOWED_ROUNDINGS * noise,
                f"{name}, {budget}: gradients are eager's; a rounding moves those by {noise:.1e}",
            )
        del module
    reporting.print_table(table)


def main() -> int:
    options = reporting.start(reporting.make_parser(__doc__), workloads.NAMES)
    verdicts = reporting.Verdicts()
    for name in options.names:
        with verdicts.surviving(name):
            run(name, options.device, options.full, options.rounds, verdicts)
    return verdicts.finish()


if __name__ == "__main__":
    sys.exit(main())
