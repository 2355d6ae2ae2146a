"""Trains each family of transformers and diffusers, shrunk, in eager and at "min"."""

import collections
import copy
import logging
import multiprocessing
import os
import resource
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

import architectures
import family_zoo
import measure
import reporting
from lowtide import ORTModule

SHARE_OF_EAGER, SHARE_OF_FAMILIES = 0.5, 0.95
# A gradient is finished beside the one that it is computed from, or beside its tied twin.
ABOVE_GRADIENTS = 1.5
TOLERANCE = 2e-3
_CPU_SECONDS, _DATA_BYTES = 60, 3 << 30


@dataclass
class Outcome:
    verdict: str  # "skipped", "raises", "wrong", "large" or "small".
    detail: str = ""
    share: float = 0  # Of eager's step memory.


def _train(module: nn.Module, batch: dict[str, Any]) -> tuple[int, list[Any]]:
    """The highest peak of two steps, and what they leave behind."""

    def step() -> None:
        architectures.loss_of(module(**batch)).backward()

    peaks = []
    for seed in range(2):
        torch.manual_seed(seed)
        module.zero_grad()
        peaks.append(measure.peak_of(step, torch.device("cpu")))
    return max(peaks), [*(w.grad for w in module.parameters()), *module.buffers(), torch.rand(1)]


def _is_within_bound(name: str, found: list[Any], expected: list[Any]) -> bool:
    """For a model that amplifies rounding: the error against float64 is near eager's."""
    most = resource.getrlimit(resource.RLIMIT_DATA)[1]
    resource.setrlimit(resource.RLIMIT_DATA, (most, most))
    torch.manual_seed(0)
    model, batch = family_zoo.FAMILIES[name]()
    batch = {
        key: item.double() if item.is_floating_point() else item for key, item in batch.items()
    }
    truth = _train(model.double().train(), batch)[1]
    return all(
        architectures.largest_difference([ours], [eager]) <= TOLERANCE
        or (
            ours is not None
            and eager is not None
            and measure.share_of_bound(ours, eager, true) <= 1
        )
        for ours, eager, true in zip(found, expected, truth, strict=True)
    )


def try_family(name: str, on_eager_done: Callable[[], object] = lambda: None) -> Outcome:
    torch.manual_seed(0)
    try:
        model, batch = family_zoo.FAMILIES[name]()
        eager, expected = _train(copy.deepcopy(model.train()), batch)
        if not all(t.isfinite().all() for t in expected if t is not None):
            raise ValueError("its gradients or buffers are not finite")
    except Exception as error:
        return Outcome("skipped", repr(error)[:100])
    on_eager_done()
    wrapper = ORTModule(model, memory_budget="min")
    try:
        ours, found = _train(wrapper, batch)
    except Exception as error:
        return Outcome("raises", repr(error)[:300])
    difference = architectures.largest_difference(found, expected)
    if difference > TOLERANCE and not _is_within_bound(name, found, expected):
        return Outcome("wrong", f"a difference of {difference:.0e}")
    floor = sum(w.grad.nbytes for w in model.parameters() if w.grad is not None)
    report = wrapper.memory_report()
    is_small = ours <= max(SHARE_OF_EAGER * eager, ABOVE_GRADIENTS * floor) and report.native_calls
    cause = [*report.unchunked, *report.fallbacks, ""][0][:300]
    return Outcome("small" if is_small else "large", cause, ours / eager)


def _limit_process() -> None:
    resource.setrlimit(resource.RLIMIT_CPU, (_CPU_SECONDS, _CPU_SECONDS))
    resource.setrlimit(resource.RLIMIT_DATA, (_DATA_BYTES, 2 * _DATA_BYTES))
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(logging.CRITICAL)
    logging.getLogger("lowtide").setLevel(logging.ERROR)


def _outcomes(names: Sequence[str]) -> Iterator[Outcome]:
    """Each family has a process of its own, since some take all the memory or time there is."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["families", "torch._dynamo"])

    def alone(name: str) -> Outcome:
        with (
            ProcessPoolExecutor(1, context, _limit_process) as process,
            tempfile.TemporaryDirectory() as folder,
        ):
            trained = Path(folder, "trained")
            try:
                return process.submit(try_family, name, trained.touch).result()
            except BrokenProcessPool:
                verdict = "raises" if trained.exists() else "skipped"
                return Outcome(verdict, f"it crashed, or took over {_CPU_SECONDS} s")

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        yield from pool.map(alone, names)


def main() -> int:
    options = reporting.start(reporting.make_parser(__doc__), list(family_zoo.FAMILIES))
    counts: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for name, outcome in zip(options.names, _outcomes(options.names), strict=True):
        print(name, outcome.verdict, f"{outcome.share:.2f}", outcome.detail, file=sys.stderr)
        counts[name.partition("/")[0]][outcome.verdict] += 1
    total = sum(counts.values(), collections.Counter[str]())
    columns = ["small", "large", "wrong", "raises", "skipped"]
    rows = [[kind, *(str(own[column]) for column in columns)] for kind, own in counts.items()]
    reporting.print_table([["families", *columns], *rows])
    verdicts, trained = reporting.Verdicts(), total.total() - total["skipped"]
    verdicts.add(total["wrong"] + total["raises"] == 0, "none is wrong or raises")
    verdicts.add(
        total["small"] >= SHARE_OF_FAMILIES * trained,
        f"{total['small']} of {trained} take half of eager's memory, or are at their floor",
    )
    return verdicts.finish()


if __name__ == "__main__":
    sys.exit(main())
