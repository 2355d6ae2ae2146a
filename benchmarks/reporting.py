"""What the benchmarks share of their command line and output."""

import argparse
import contextlib
import dataclasses
import json
import platform
import traceback
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

import simulator
from lowtide._native import C
from lowtide._report import MemoryReport

MS = "modelled ms" if simulator.IS_ACTIVE else "ms"


@dataclasses.dataclass
class _Transcript:
    """All that a benchmark has printed. It is saved after each entry, as a run may be cut off."""

    path: Path | None = None
    machine: str = ""
    tables: list[Any] = dataclasses.field(default_factory=list)
    targets: list[Any] = dataclasses.field(default_factory=list)

    def save(self) -> None:
        if self.path is not None:
            fields = {name: value for name, value in vars(self).items() if name != "path"}
            C.write_atomically(self.path, json.dumps({"version": 1, **fields}, indent=1) + "\n")


_transcript = _Transcript()


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--full", action="store_true", help="use the sizes meant for an 80 GB GPU")
    parser.add_argument(
        "--device",
        choices=["cpu", "cuda"],
        default="cuda" if torch.cuda.is_available() else "cpu",
        help="default: %(default)s",
    )
    parser.add_argument("--rounds", type=positive, default=7, help="timed steps per contender")
    parser.add_argument("--json", metavar="FILE", type=Path, help="also write the results there")
    return parser


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def start(parser: argparse.ArgumentParser, workloads: Sequence[str] = ()) -> argparse.Namespace:
    """Reads the command line, and prints what the benchmark runs on.

    With `workloads`, the result's `names` holds those that were chosen.
    """
    choices = ", ".join(workloads)
    if workloads:
        parser.add_argument("names", nargs="*", metavar="workload", help=f"default: {choices}")
    options = parser.parse_args()
    if workloads:
        options.names = options.names or workloads
        if unknown := set(options.names) - set(workloads):
            parser.error(f"no workload is named {min(unknown)}; choose from {choices}")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")
    if options.full and options.device != "cuda":
        parser.error("--full needs a GPU, real or simulated")
    if options.full and simulator.IS_ACTIVE:
        simulator.run_dry()
    _transcript.path = options.json
    _transcript.machine = f"{machine(options)}; {'full' if options.full else 'small'} size"
    print(_transcript.machine)
    return options


def is_modelled(options: argparse.Namespace) -> bool:
    return simulator.IS_ACTIVE and options.device == "cuda"


def machine(options: argparse.Namespace) -> str:
    cpu = f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    name = torch.cuda.get_device_name() if options.device == "cuda" else cpu
    return (
        f"{name}{', so times are modelled' * is_modelled(options)}; "
        f"PyTorch {torch.__version__}; transformers {transformers.__version__}"
    )


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """Prints Markdown. The first row is the heading, and the first column names the others."""
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    print()
    for name, *cells in [rows[0], rule, *rows[1:]]:
        print("|", " | ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]), "|")
    print(flush=True)
    _transcript.tables.append(rows)
    _transcript.save()


class Verdicts:
    """Prints whether each target was met, and remembers the misses for the exit status."""

    def __init__(self) -> None:
        self._met: list[bool] = []

    def add(self, met: bool, target: str) -> None:
        self._met.append(met)
        print(f"{'met   ' if met else 'MISSED'}  {target}", flush=True)
        _transcript.targets.append({"met": bool(met), "target": target})
        _transcript.save()

    @contextlib.contextmanager
    def surviving(self, name: str) -> Iterator[None]:
        """An error counts as a miss, and the benchmark goes on with its next workload."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self.add(False, f"{name} runs: {type(error).__name__}: {str(error)[:300]}")

    def add_ran_natively(self, reports: Collection[MemoryReport]) -> None:
        """Eager PyTorch in the runtime's place would pass every check of the gradients."""
        fallbacks = sorted({reason for report in reports for reason in report.fallbacks})
        self.add(
            not fallbacks and all(report.native_calls > 0 for report in reports),
            "\n          ".join(["the runtime ran all of the model", *fallbacks]),
        )

    def finish(self) -> int:
        print(f"\n{sum(self._met)} of {len(self._met)} targets met")
        return 0 if all(self._met) else 1
