"""`lowtide plan check`."""

from __future__ import annotations

import argparse
import json
import re
from collections import Counter
from typing import Any

from lowtide._cli.common import FAILURE, SUCCESS, Commands, show
from lowtide._cli.model_options import MODEL_HELP, add_model_options, load_model
from lowtide._native import C
from lowtide._progress import progress
from lowtide._report import format_bytes


def add_to(commands: Commands) -> None:
    group = commands.add_parser("plan", help="check a JSON plan, and see what it selects")
    parser = group.add_subparsers(title="commands", metavar="COMMAND", required=True).add_parser(
        "check",
        help="validate a plan and, given a model, show what it selects",
        description="Validates a plan. Given a model, it also shows what the plan recomputes "
        "and what that saves, with no GPU and no weights.",
    )
    parser.add_argument("file", metavar="FILE", help="a plan, in Lowtide's or ONNX Runtime's form")
    parser.add_argument("model", metavar="MODEL", nargs="?", help=MODEL_HELP)
    parser.add_argument(
        "--model", dest="named_model", metavar="MODEL", help="the same, as an option"
    )
    parser.add_argument("--strict", action="store_true", help="fail if there is a warning")
    add_model_options(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    plan = C.read_plan_file(options.file)
    data: dict[str, Any] = {"file": options.file, "plan": json.loads(plan.to_json())}
    data["warnings"] = plan.warnings
    lines = [f"{options.file} is a valid plan: {_contents(data['plan'])}."]
    options.model = options.model or options.named_model
    if options.model:
        subject, size = load_model(options)
        graph = subject.graph(size, options.device)
        with progress("planning"):
            planned = C.forecast_plan(graph, plan, options.exact)
            unplanned = C.forecast_plan(graph, C.Plan(), options.exact)
        data |= {
            **size._asdict(),
            "warnings": planned.warnings,
            "step_bytes": planned.step.peak,
            "unplanned_step_bytes": unplanned.step.peak,
            "recomputed": [{"module": path, "op": op} for path, op in planned.recomputed],
        }
        lines += [
            f"In {options.model} it recomputes {len(planned.recomputed)} ops. At batch "
            f"{size.batch} and length {size.length}, step memory goes from "
            f"{format_bytes(unplanned.step.peak)} to {format_bytes(planned.step.peak)}.",
            "",
            *_selection(planned.recomputed),
            C.format_plan_table(planned.table).rstrip(),
        ]
    lines += [f"warning: {warning}" for warning in data["warnings"]]
    show(options, data, "\n".join(lines))
    return FAILURE if options.strict and data["warnings"] else SUCCESS


def _contents(plan: Any) -> str:
    def counted(items: list[Any], noun: str) -> str:
        return f"{len(items)} {noun}{'' if len(items) == 1 else 's'}"

    if isinstance(plan, list):
        return f"{counted(plan, 'id')} in ONNX Runtime's form"
    parts = [counted(plan.get("rules", []), "rule")]
    parts += ["layerwise recomputation"] * bool(plan.get("layerwise"))
    parts += ["a saved schedule"] * ("schedule" in plan)
    return ", ".join(parts)


def _selection(recomputed: list[tuple[str, str]]) -> list[str]:
    """One line for each module, with the layers of a stack taken together."""
    groups: dict[str, Counter[str]] = {}
    for path, op in recomputed:
        pattern = re.sub(r"(?<![^.])\d+(?![^.])", "*", path) or "(the model)"
        groups.setdefault(pattern, Counter())[op.split(".")[1]] += 1
    width = max(map(len, groups), default=0)
    lines = [
        f"{pattern:<{width}}  " + ", ".join(f"{times} {op}" for op, times in ops.items())
        for pattern, ops in groups.items()
    ]
    return [*lines, ""] if lines else []
