"""Measures time against step memory, for Lowtide's curve and every peer.

Each workload is one run. "lora" is LoRA on an 8B Llama shape, "ragged-lora" gives it a padded
batch, and "context" finds its longest context. The runs merge into one JSON file, with a plot.
"""

import argparse
import contextlib
import os
import sys
import time
from pathlib import Path

import compare_results
import compare_targets
import reporting
import workloads
from compare_contenders import PEERS, Contender, Lowtide, usual_peers
from compare_context import RIVALS, LongestContext
from compare_results import Context, Results, Run
from compare_targets import AT_A_THIRD, LOWTIDE, at_memory_of
from compare_workers import Field, Setting
from lowtide._report import format_bytes

CONTEXT = "context"
CONTEXT_MEMORY = 80 * 10**9
CURVE, MATCHED = "curve", "matched"
OURS = (LOWTIDE, CURVE, MATCHED)


def measure_run(name: str, options: argparse.Namespace) -> Run:
    start = time.perf_counter()
    workload = workloads.build(name, options.device, options.full)
    chosen = options.contenders
    first: dict[str, Contender] = {
        key: peer for key, peer in PEERS.items() if key in chosen and peer.suits(workload)
    }
    if LOWTIDE in chosen or CURVE in chosen:
        first[LOWTIDE] = Lowtide("Lowtide")
    modelled = reporting.is_modelled(options)  # The simulator shares no memory between processes.
    shares = options.device == "cuda" and not options.private_weights and not modelled
    setting = Setting(name, options.device, options.full, workload if shares else None)
    del workload
    print(f"\nPreparing {name}", flush=True)
    with contextlib.closing(Field(setting, options.jobs, options.patience, modelled)) as field:
        field.prepare(first)
        second = curve_of(field, options.points) if CURVE in chosen else {}
        second |= matches_of(field, name) if MATCHED in chosen else {}
        if options.device == "cuda":  # Each process keeps a CUDA context, so these make room.
            field.time(options.rounds)
        field.prepare(second)
        field.time(options.rounds)
    machine, seconds = reporting.machine(options), time.perf_counter() - start
    return Run(
        name, options.device, options.full, machine, options.jobs, seconds, field.rows, modelled
    )


def curve_of(field: Field, points: int) -> dict[str, Lowtide]:
    curve = {f"{LOWTIDE}-min": Lowtide('Lowtide, "min"', "min")}
    for budget in field.budgets(LOWTIDE, points)[1:-1]:
        curve[f"{LOWTIDE}-{budget}"] = Lowtide(f"Lowtide, {format_bytes(budget)}", budget)
    return curve


def matches_of(field: Field, workload: str) -> dict[str, Lowtide]:
    peers = {name: row for name, row in field.rows.items() if name in PEERS and not row.error}
    matches = {
        at_memory_of(name): Lowtide(f"Lowtide, at the memory of {name}", row.step_bytes)
        for name, row in peers.items()
    }
    if workload == "llama" and "compile" in peers:
        third = peers["compile"].step_bytes // 3
        matches[AT_A_THIRD] = Lowtide("Lowtide, at a third of the memory of compile", third)
    return matches


def measure_contexts(options: argparse.Namespace) -> list[Context]:
    print("\nFinding the longest context", flush=True)
    longest = LongestContext(CONTEXT_MEMORY, full=True, device="cuda")
    chosen = options.contenders
    contexts = [longest.predicted(name) for name in ("eager", LOWTIDE) if name in chosen]
    if options.full and not reporting.is_modelled(options):
        machine = reporting.machine(options)
        contexts += [longest.really_run(n, machine) for n in (*RIVALS, LOWTIDE) if n in chosen]
    return contexts


def report(results: Results, verdicts: reporting.Verdicts) -> None:
    for run in results.runs:
        compare_targets.print_run(run)
        compare_targets.judge_run(run, verdicts)
    if results.contexts:
        compare_targets.print_contexts(results.contexts)


def draw(results: Results, path: Path) -> None:
    try:
        import compare_plot
    except ModuleNotFoundError as error:
        print(f"\nNo plot without {error.name}. Install it, and run this again with --report.")
        return
    if results.runs:
        compare_plot.draw(results.runs, path)
        print(f"\nThe plot is in {path}")


def contender_names(text: str) -> list[str]:
    if unknown := set(text.split(",")) - {*PEERS, *OURS}:
        raise argparse.ArgumentTypeError(f"no contender is named {min(unknown)!r}")
    return text.split(",")


def make_parser() -> argparse.ArgumentParser:
    parser = reporting.make_parser(__doc__)
    add = parser.add_argument
    add(
        "--contenders",
        metavar="A,B",
        type=contender_names,
        help=f"of {', '.join(PEERS)}; {LOWTIDE} (no budget), {CURVE} (budgets from the smallest "
        f"up) and {MATCHED} (each peer's memory as the budget). Default: the device's usual ones",
    )
    add("--points", type=reporting.positive, default=5, help="on the curve (default: %(default)s)")
    add(
        "--jobs",
        type=reporting.positive,
        default=max(1, len(os.sched_getaffinity(0)) // 2),
        help="how many compile at once; 1 gives the truest first steps (default: %(default)s)",
    )
    add("--patience", metavar="SECONDS", type=reporting.positive, default=900, help="per contender")
    add("--private-weights", action="store_true", help="where processes cannot share GPU memory")
    add("--output", type=Path, default=Path("build/compare.json"), help="default: %(default)s")
    add(
        "--report",
        metavar="FILE",
        type=Path,
        nargs="*",
        help="measure nothing: merge these files into the output, then print and plot it",
    )
    return parser


def main() -> int:
    parser = make_parser()
    options = reporting.start(
        parser, (*workloads.NAMES, workloads.LORA, workloads.RAGGED_LORA, CONTEXT)
    )
    options.contenders = options.contenders or [*usual_peers(options.device), *OURS]
    options.points = max(2, options.points)
    output, verdicts = options.output, reporting.Verdicts()
    if output.suffix != ".json":
        parser.error("--output must end in .json")
    merged, measured = Results(), Results()
    try:
        for path in [output] * output.exists() + (options.report or []):
            merged.merge(compare_results.load(path))
        output.parent.mkdir(parents=True, exist_ok=True)
        merged.save(output)  # A file that cannot be written must not cost a run.
    except (ValueError, OSError) as error:
        parser.error(str(error))

    if options.report is not None:
        measured = merged
        report(merged, verdicts)
    for name in options.names if options.report is None else []:
        is_context = name == CONTEXT
        new = (
            Results(contexts=measure_contexts(options))
            if is_context
            else Results([measure_run(name, options)])
        )
        merged = compare_results.load(output)  # Another run may have added to it.
        for results in (merged, measured):
            results.merge(new)
        merged.save(output)
        report(new, verdicts)
    compare_targets.judge_cpu_speed(measured.runs, verdicts)
    draw(merged, output.with_suffix(".svg"))
    return verdicts.finish()


if __name__ == "__main__":
    sys.exit(main())
