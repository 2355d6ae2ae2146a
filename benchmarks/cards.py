"""Trains on cards that are only just large enough, where fragmentation would end a run.

"capped" gives PyTorch's allocator the weights and 1.05 of a budget, for five budgets from "min" up.
"auto" trains with AdamW on five sizes of card from the floor up, and gives the language models a
random length in each step. A card is made with `set_per_process_memory_fraction`.
"""

import contextlib
import dataclasses
import gc
import random
import sys
from collections.abc import Iterator

import torch

import measure
import reporting
import workloads
from lowtide import ORTModule
from measure import MIB
from workloads import Workload

POINTS = 5
CAP = 1.05
FLOOR_MARGIN = 1.02  # The smallest schedule of a shorter batch can be a little larger.
CAPPED_STEPS, AUTO_STEPS = 20, 50
SETTLING_STEPS = 3
SHORTEST = 1 / 8  # Of the workload's length.


@contextlib.contextmanager
def card(workload: Workload, room: int) -> Iterator[int]:
    """Leaves the allocator that much beyond the weights and the batch, whose bytes it gives."""
    workload.model.zero_grad()
    gc.collect()
    torch.cuda.empty_cache()
    resting = measure.resting_bytes(workload.device)
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.set_per_process_memory_fraction(
        min((resting + room) / torch.cuda.mem_get_info()[1], 1.0)
    )
    try:
        yield resting
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def count(statistic: str) -> int:
    return int(torch.cuda.memory_stats()[statistic])


def span(workload: Workload) -> list[int]:
    """Budgets in equal ratios, from that of "min" to where nothing is recomputed to fit."""
    probe = ORTModule(workload.model, memory_budget="min")
    workload.step(probe)
    floor, top = probe.memory_report().budget_bytes or 0, probe.memory_curve(2)[-1].peak_bytes
    return [round(floor * (top / floor) ** (k / (POINTS - 1))) for k in range(POINTS)]


def run_capped(workload: Workload, budget: int, is_min: bool) -> tuple[list[str], bool]:
    with card(workload, int(CAP * budget)) as resting:
        wrapper = ORTModule(workload.model, memory_budget="min" if is_min else budget)
        for _ in range(SETTLING_STEPS):
            workload.step(wrapper)
            wrapper.zero_grad()
        before = count("num_alloc_retries") + count("num_ooms")
        times = measure.step_times(workload, {"": wrapper}, CAPPED_STEPS - SETTLING_STEPS)[""]
        retries = count("num_alloc_retries") + count("num_ooms") - before
    allocated = torch.cuda.max_memory_allocated() - resting
    sizes = budget, allocated, torch.cuda.max_memory_reserved() - resting
    cells = [*(f"{size / MIB:,.0f}" for size in sizes), f"{measure.median_ms(times):.1f}"]
    is_native = wrapper.memory_report().native_calls == CAPPED_STEPS
    return [*cells, str(retries)], is_native and retries == 0 and allocated <= budget


def shortened(workload: Workload, dice: random.Random) -> Workload:
    if "input_ids" not in workload.batch:
        return workload
    longest = workload.batch["input_ids"].size(1)
    length = dice.randint(int(SHORTEST * longest), longest)
    batch = {name: rows[:, :length].contiguous() for name, rows in workload.batch.items()}
    return dataclasses.replace(workload, batch=batch)


def optimizer_bytes(workload: Workload) -> tuple[int, int]:
    """What the allocator reserves beyond the weights for AdamW's state, and then for its step."""
    with card(workload, 1 << 50) as resting:
        optimizer = torch.optim.AdamW(workload.model.parameters())
        for weight in workload.model.parameters():
            optimizer.state[weight] = {
                "step": torch.tensor(0.0),
                **{name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")},
            }
        state = torch.cuda.memory_reserved()
        for weight in workload.model.parameters():
            weight.grad = torch.zeros_like(weight)
        optimizer.step()
        return state - resting, torch.cuda.max_memory_reserved() - state


def run_auto(workload: Workload, budget: int, _: bool) -> tuple[list[str], bool]:
    state, passing = optimizer_bytes(workload)
    room = state + int(FLOOR_MARGIN * max(budget, passing))
    dice = random.Random(0)
    with card(workload, room) as resting:
        failures = count("num_ooms")
        wrapper = ORTModule(workload.model)
        optimizer = torch.optim.AdamW(wrapper.parameters())
        for _step in range(AUTO_STEPS):
            shortened(workload, dice).step(wrapper)
            optimizer.step()
            optimizer.zero_grad()
        reserved = torch.cuda.max_memory_reserved() - resting
        workload.step(wrapper)  # The figures are those of the full length.
        allocated = measure.allocated_peak(workload, wrapper)
        times = measure.step_times(workload, {"": wrapper}, 1)[""]
    cells = [f"{size / MIB:,.0f}" for size in (room, allocated, reserved)]
    cells += [f"{measure.median_ms(times):.1f}", str(count("num_ooms") - failures)]
    return cells, wrapper.memory_report().native_calls > AUTO_STEPS


TRIALS = {
    "capped": (
        run_capped,
        ["budget MiB", "allocated", "reserved", reporting.MS, "later retries"],
        f"{CAPPED_STEPS} steps keep each budget, with no retry after step {SETTLING_STEPS}",
    ),
    "auto": (
        run_auto,
        ["card less weights MiB", "step", "reserved", reporting.MS, "failed allocations"],
        f'"auto" lasts {AUTO_STEPS} steps on each card',
    ),
}


def main() -> int:
    parser = reporting.make_parser(__doc__)
    parser.add_argument("--only", choices=TRIALS, help="default: both")
    options = reporting.start(parser, workloads.NAMES)
    if not options.full:
        parser.error("only the full sizes fragment a card: add --full")
    verdicts = reporting.Verdicts()
    for name in options.names:
        workload = workloads.build(name, options.device, options.full)
        budgets = span(workload)
        for kind in [options.only] if options.only else TRIALS:
            run, headings, target = TRIALS[kind]
            table, is_met = [[f"{name}, {kind}", *headings]], True
            for point, budget in enumerate(budgets):
                try:
                    cells, has_passed = run(workload, budget, point == 0)
                except torch.OutOfMemoryError as error:
                    print(f"{name}, {kind}, {budget} bytes: {error}", flush=True)
                    cells, has_passed = ["out of memory", *[""] * (len(headings) - 1)], False
                table.append([f"{point + 1}", *cells])
                is_met &= has_passed
            reporting.print_table(table)
            verdicts.add(is_met, f"{name}: {target}")
        del workload
        gc.collect()
        torch.cuda.empty_cache()
    return verdicts.finish()


if __name__ == "__main__":
    sys.exit(main())
