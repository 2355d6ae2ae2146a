"""`lowtide diff`: which modules a change in the peak comes from."""

from __future__ import annotations

import argparse
from typing import Any

from lowtide._cli.common import SUCCESS, Commands, count, show
from lowtide._profiler.diff import Change, Diff, diff
from lowtide._profiler.json_format import read_trace
from lowtide._profiler.text import printable

_MIB = 2**20


def add_to(commands: Commands) -> None:
    parser = commands.add_parser(
        "diff",
        help="compare the peaks of two profiles, by module",
        description="Compares what is live at the peaks of two profiles that were saved as .json.",
    )
    parser.add_argument("before", metavar="A")
    parser.add_argument("after", metavar="B")
    parser.add_argument(
        "--depth", metavar="N", type=count, help="count deeper modules with their parents"
    )
    parser.add_argument(
        "--each-layer", action="store_true", help="do not merge layers.0, layers.1 and so on"
    )
    parser.add_argument(
        "--top", metavar="N", type=count, default=15, help="modules to list (default: %(default)s)"
    )
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    before, after = read_trace(options.before), read_trace(options.after)
    result = diff(before, after, options.depth, options.each_layer)
    data = {
        "total": _as_json(result.total),
        "categories": [*map(_as_json, result.categories)],
        "modules": [*map(_as_json, result.modules)],
    }
    text = _table(result, options.top)
    if before.device != after.device:
        text += f"\n\nA is of {printable(before.device)}, and B of {printable(after.device)}."
    show(options, data, text)
    return SUCCESS


def _as_json(change: Change) -> dict[str, Any]:
    return {**change._asdict(), "change_bytes": change.change_bytes}


def _table(result: Diff, top: int) -> str:
    listed = [change for change in result.modules[:top] if change.change_bytes]
    if rest := result.modules[len(listed) :]:
        sums = sum(c.before_bytes for c in rest), sum(c.after_bytes for c in rest)
        listed.append(Change(f"({len(rest)} {'more' if listed else 'unchanged'})", *sums))
    sections = {"At the peak, MiB": [*result.categories, result.total], "By module": listed}
    width = max(18, *(len(printable(c.name)) + 2 for rows in sections.values() for c in rows))

    def line(change: Change) -> str:
        sizes = f"{change.before_bytes / _MIB:>12,.2f}{change.after_bytes / _MIB:>12,.2f}"
        return (
            f"  {printable(change.name):<{width - 2}}{sizes}{change.change_bytes / _MIB:>+12,.2f}"
        )

    return "\n\n".join(
        "\n".join([f"{heading:<{width}}{'A':>12}{'B':>12}{'change':>12}", *map(line, rows)])
        for heading, rows in sections.items()
    )
