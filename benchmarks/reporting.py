"""What the benchmarks share of their command line and output."""

import argparse
import platform
from collections.abc import Collection, Sequence

import torch
import transformers

from lowtide._report import MemoryReport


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
        parser.error("--full needs a GPU")
    print(f"{machine(options)}; {'full' if options.full else 'small'} size")
    return options


def machine(options: argparse.Namespace) -> str:
    cpu = f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    return (
        f"{torch.cuda.get_device_name() if options.device == 'cuda' else cpu}; "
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


class Verdicts:
    """Prints whether each target was met, and remembers the misses for the exit status."""

    def __init__(self) -> None:
        self._met: list[bool] = []

    def add(self, met: bool, target: str) -> None:
        self._met.append(met)
        print(f"{'met   ' if met else 'MISSED'}  {target}", flush=True)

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
