"""Runs the offset planner on buffer-packing instances, and checks its layouts.

Each CSV file has the columns `lower`, `upper` and `size`: a buffer is live over [lower, upper).
"""

import argparse
import csv
import io
import itertools
import sys
import time
from pathlib import Path

from _lowtide_testing import plan_offsets

import reporting
from lowtide import LowtideError

Buffer = tuple[int, int, int]

CLOSE = 0.01
MAX_SECONDS = 10


def load(path: Path) -> list[Buffer]:
    data = path.read_bytes()
    text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    rows = csv.DictReader(io.StringIO(text, newline=""), skipinitialspace=True)
    return [(int(row["lower"]), int(row["upper"]), int(row["size"])) for row in rows]


def meet(a: Buffer, b: Buffer) -> bool:
    return a[0] < b[1] and b[0] < a[1]


def largest_first(buffers: list[Buffer]) -> int:
    """The size of the block that the usual greedy method needs."""
    placed: list[tuple[int, Buffer]] = []
    for buffer in sorted(buffers, key=lambda buffer: -buffer[2]):
        offset = 0
        for bottom, other in sorted(item for item in placed if meet(buffer, item[1])):
            if bottom >= offset + buffer[2]:
                break
            offset = max(offset, bottom + other[2])
        placed.append((offset, buffer))
    return max((offset + buffer[2] for offset, buffer in placed), default=0)


def is_valid(buffers: list[Buffer], offsets: list[int], size: int) -> bool:
    placed = list(zip(offsets, buffers, strict=True))
    return all(0 <= at <= size - buffer[2] for at, buffer in placed) and not any(
        meet(a, b) and max(at, bt) < min(at + a[2], bt + b[2])
        for (at, a), (bt, b) in itertools.combinations(placed, 2)
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+", metavar="CSV")
    table = [["instance", "buffers", "bound", "largest first", "planned", "CPU seconds"]]
    valid, good, quick = True, True, True
    for path in parser.parse_args().files:
        try:
            buffers = load(path)
            start = time.process_time()
            offsets, size, bound = plan_offsets(buffers)
            seconds = time.process_time() - start
        except KeyError as error:
            sys.exit(f"{path} lacks the column {error}")
        except (LowtideError, OSError, TypeError, ValueError, csv.Error) as error:
            sys.exit(f"{path}: {str(error).splitlines()[0]}")
        greedy = largest_first(buffers)
        excess = [f"+{(total - bound) / max(bound, 1):.2%}" for total in (greedy, size)]
        table.append([path.stem, f"{len(buffers):,}", f"{bound:,}", *excess, f"{seconds:.2f}"])
        valid &= is_valid(buffers, offsets, size)
        good &= size <= bound * (1 + CLOSE) or (bound * (1 + CLOSE) < greedy and size < greedy)
        quick &= seconds < MAX_SECONDS
    reporting.print_table(table)
    verdicts = reporting.Verdicts()
    verdicts.add(valid, "no two live buffers overlap")
    verdicts.add(good, f"within {CLOSE:.0%} of the bound where largest first is, and else below it")
    verdicts.add(quick, f"each takes under {MAX_SECONDS} s")
    return verdicts.finish()


if __name__ == "__main__":
    sys.exit(main())
