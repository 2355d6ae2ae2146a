"""Prints a comparison, and judges it. A target is judged if its contenders were entered."""

import math
import statistics

import measure
import reporting
import workloads
from compare_results import Context, Row, Run
from measure import MIB

LOWTIDE = "lowtide"
AT_A_THIRD = "lowtide-at-third-of-compile"
MAX_RUN_SECONDS = 8 * 60
MAX_LOSS_DIFFERENCE = 0.02  # Dropout's draws differ between contenders.
MIN_CPU_SPEED = 1.30
MIN_CPU_SPEED_OF_EACH = 1.05


def at_memory_of(peer: str) -> str:
    return f"{LOWTIDE}-at-{peer}"


def print_run(run: Run) -> None:
    table = [[run.title, "step MiB", "ms", "time / eager", "first step s"]]
    eager = run.finished().get("eager")
    for row in run.finished().values():
        table.append(
            [
                row.label,
                f"{row.step_bytes / MIB:,.1f}",
                f"{measure.median_ms(row.seconds):,.1f}",
                f"{_ratio(row, eager):.3f}" if eager else "",
                f"{row.first_step_seconds:.1f}",
            ]
        )
    reporting.print_table(table)
    for row in run.rows.values():
        if row.error:
            print(f"no result for {row.label}: {row.error}")


def print_contexts(contexts: list[Context]) -> None:
    table = [["longest context, 8B LoRA", "GB", "tokens", "", "step s"]]
    for c in contexts:
        how = "predicted" if c.predicted else "run"
        seconds = "" if c.seconds is None else f"{c.seconds:.1f}"
        table.append([c.contender, f"{c.memory_bytes / 1e9:g}", f"{c.tokens:,}", how, seconds])
    reporting.print_table(table)


def judge_run(run: Run, verdicts: reporting.Verdicts) -> None:
    rows, done = run.rows, run.finished()

    def add(met: bool, target: str) -> None:
        verdicts.add(met, f"{run.workload}{', modelled' * run.modelled}: {target}")

    def add_time(ours: str, peer: str, limit: float, where: str) -> None:
        if ours in rows and peer in done:
            ratio = _ratio(rows[ours], rows[peer])
            add(ratio <= limit, f"{where}, at most {limit:.2f} of {peer}'s time: {ratio:.3f}")

    ours = [row for name, row in done.items() if name.startswith(LOWTIDE)]
    if ours or LOWTIDE in rows:
        reasons = sorted({reason for row in ours for reason in row.fallbacks})
        add(bool(ours) and not reasons, "; ".join(["the runtime ran all of the model", *reasons]))
        add(all(r.step_bytes <= (r.budget_bytes or math.inf) for r in ours), "budgets are kept")
    if peers := {name: row for name, row in rows.items() if not name.startswith(LOWTIDE)}:
        hurt = [
            f"not {n}: {r.error or r.fallbacks[0]}"
            for n, r in peers.items()
            if r.error or r.fallbacks
        ]
        add(not hurt, "; ".join(["every peer ran, with no graph break", *hurt]))
    if "eager" in done and not (run.modelled and run.full):  # That run is dry, and has no losses.
        add(
            all(
                math.isclose(row.loss, done["eager"].loss, rel_tol=MAX_LOSS_DIFFERENCE)
                for row in done.values()
            ),
            f"every contender's loss is eager's, within {MAX_LOSS_DIFFERENCE:.0%}",
        )
    if LOWTIDE in rows and "compile" in done:
        share = rows[LOWTIDE].first_step_seconds / rows["compile"].first_step_seconds
        add(
            LOWTIDE in done and share <= 0.5,
            f"the cold first step takes at most half of compile's: {share:.2f} (--jobs {run.jobs})",
        )
    for peer in done:
        add_time(at_memory_of(peer), peer, 1, "at its memory")
    if run.workload in workloads.NAMES and run.device == "cuda" and not run.full:
        add_time(LOWTIDE, "eager", 0.5, "launch-bound")
    if run.full and not run.modelled:
        add(run.wall_seconds < MAX_RUN_SECONDS, f"under 8 minutes: {run.wall_seconds:.0f} s")
    if run.full and run.workload in workloads.NAMES:
        add_time(LOWTIDE, "compile", 1 if run.workload == "llama" else 1.05, "with no budget")
        if LOWTIDE in done and "compile" in done:
            share = rows[LOWTIDE].step_bytes / rows["compile"].step_bytes
            add(share <= 1, f"with no budget, no more memory than compile: {share:.3f}")
    if run.full and run.workload == "llama":
        liger = "liger-checkpointed"
        add_time(at_memory_of(liger), liger, 1 / 1.15, "at its memory")
        add_time(AT_A_THIRD, "compile", 1.10, "at a third of its memory")
    if run.full and run.workload == "bert":
        add_time(at_memory_of("compile"), "compile", 1 / 1.10, "at its memory")


def judge_cpu_speed(runs: list[Run], verdicts: reporting.Verdicts) -> None:
    runs = [r for r in runs if r.device == "cpu" and r.workload in workloads.NAMES]

    def speeds(name: str) -> dict[str, float]:
        entered = [run for run in runs if name in run.rows and "eager" in run.finished()]
        return {run.workload: 1 / _ratio(run.rows[name], run.rows["eager"]) for run in entered}

    def mean(values: dict[str, float]) -> float:
        return statistics.geometric_mean(values.values()) if all(values.values()) else 0

    if not (ours := speeds(LOWTIDE)):
        return
    over = f"over {', '.join(ours)}"
    print(f"\nSpeed on the CPU, as a multiple of eager's, {over}")
    if inductor := speeds("compile"):
        print(f"        Inductor, over {', '.join(inductor)}: {mean(inductor):.3f}")
    verdicts.add(
        mean(ours) >= MIN_CPU_SPEED,
        f"the geometric mean is at least {MIN_CPU_SPEED:.2f}: {mean(ours):.3f}",
    )
    least = min(ours.values())
    verdicts.add(
        least >= MIN_CPU_SPEED_OF_EACH, f"none is under {MIN_CPU_SPEED_OF_EACH:.2f}: {least:.3f}"
    )
    for name in (name for name in inductor if name in ours):
        verdicts.add(
            ours[name] > inductor[name],
            f"{name} is ahead of Inductor: {ours[name]:.3f} against {inductor[name]:.3f}",
        )


def _ratio(row: Row, baseline: Row) -> float:
    return math.inf if row.error else measure.time_ratio(row.seconds, baseline.seconds)
