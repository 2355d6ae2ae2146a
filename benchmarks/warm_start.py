"""The first step of a new process, with a cold and a warm cache, against torch.compile's."""

import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import torch

import reporting
import workloads
from lowtide import ORTModule

LOWTIDE, PEER = "Lowtide", "torch.compile"


class Start(NamedTuple):
    seconds: float
    cpu_seconds: float  # Of this process; torch.compile's compilers run in others.
    planning_seconds: float = 0
    misses: int = 0
    is_native: bool = True


def first_step(contender: str, name: str, device: str, full: bool, folder: str) -> Start:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = folder
    workload = workloads.build(name, device, full)
    began, cpu_began = time.perf_counter(), time.process_time()
    module: Any = (
        ORTModule(workload.model, memory_budget="60%", cache_dir=folder)
        if contender == LOWTIDE
        else torch.compile(workload.model)
    )
    workload.step(module)
    if device == "cuda":
        torch.cuda.synchronize()
    times = time.perf_counter() - began, time.process_time() - cpu_began
    if contender == PEER:
        return Start(*times)
    report = module.memory_report()
    is_native = report.native_calls == 1 and not report.fallbacks
    return Start(*times, report.planning_seconds, report.cache_misses, is_native)


def in_new_process(*arguments: Any) -> Start:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(first_step, *arguments).result()


def main() -> int:
    parser = reporting.make_parser(__doc__)
    parser.set_defaults(rounds=3)
    options = reporting.start(parser, workloads.NAMES)
    rows = [["first step", "cold s", "warm s", "warm CPU s", "cold planning s", "warm planning s"]]
    targets = []
    for name in options.names:
        starts: dict[str, list[Start]] = {LOWTIDE: [], PEER: []}
        with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as theirs:
            for _ in range(1 + options.rounds):
                for contender, folder in ((LOWTIDE, ours), (PEER, theirs)):
                    arguments = contender, name, options.device, options.full, folder
                    starts[contender].append(in_new_process(*arguments))
        medians = {}
        for contender, (cold, *warm) in starts.items():
            seconds, cpu, planning = (statistics.median(s[i] for s in warm) for i in range(3))
            medians[contender] = seconds
            cells = [
                f"{x:.2f}" for x in (cold.seconds, seconds, cpu, cold.planning_seconds, planning)
            ]
            rows.append(
                [f"{name}, {contender}", *(cells if contender == LOWTIDE else [*cells[:3], "", ""])]
            )
        is_idle = all(start.misses == 0 and start.is_native for start in starts[LOWTIDE][1:])
        targets += [
            (is_idle, f"{name}: a warm start measures, plans and compiles nothing"),
            (medians[LOWTIDE] <= medians[PEER], f"{name}: it is no slower than {PEER}'s"),
        ]
    reporting.print_table(rows)
    verdicts = reporting.Verdicts()
    for met, target in targets:
        verdicts.add(met, target)
    return verdicts.finish()


if __name__ == "__main__":
    sys.exit(main())
