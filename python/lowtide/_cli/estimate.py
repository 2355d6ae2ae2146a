"""`lowtide estimate`."""

from __future__ import annotations

import argparse
from typing import Any

from lowtide._cli.common import SUCCESS, Commands, show
from lowtide._cli.model_options import MODEL_HELP, add_model_options, load_model
from lowtide._estimate.estimator import Estimator
from lowtide._estimate.optimizers import OPTIMIZERS
from lowtide._estimate.subject import Size
from lowtide._native import C
from lowtide._report import format_bytes

_CURVE_POINTS = 6


def add_to(commands: Commands) -> None:
    parser = commands.add_parser(
        "estimate",
        help="predict a training run's memory, with no GPU and no weights",
        description="Predicts weights, gradients, optimizer state and step memory, in eager "
        "PyTorch and along Lowtide's curve of budgets. It needs no GPU and loads no weights.",
    )
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument(
        "--optimizer", choices=OPTIMIZERS, default="adamw-fused", help="default: %(default)s"
    )
    parser.add_argument(
        "--memory",
        metavar="SIZE",
        type=_size,
        help="a GPU's memory, such as 24GiB: also find the largest batch that fits, or the "
        "largest length if only --batch is given",
    )
    add_model_options(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    subject, size = load_model(options)
    estimator = Estimator(subject, options.optimizer, options.device, options.exact)
    eager = estimator.eager(size)

    def row(step: C.StepForecast) -> dict[str, Any]:
        return {
            "step_bytes": step.peak,
            "total_bytes": estimator.total(step.peak),
            "relative_time": round(step.seconds / eager.seconds, 3),
        }

    data = {
        "model": options.model,
        "device": options.device,
        **size._asdict(),
        "parameters": estimator.parameters,
        "trained_parameters": estimator.trained_parameters,
        "weight_bytes": estimator.weight_bytes,
        "gradient_bytes": estimator.gradient_bytes,
        "optimizer": options.optimizer,
        "optimizer_bytes": estimator.optimizer_bytes,
        "eager": row(eager),
        "curve": [row(step) for step in estimator.curve(size, _CURVE_POINTS)],
        "notes": subject.notes,
    }
    if options.memory:
        grows_length = options.batch and not options.length and not subject.has_fixed_length
        data["fit"] = _fit(estimator, options.memory, size, "length" if grows_length else "batch")
    show(options, data, _text(data))
    return SUCCESS


def _fit(estimator: Estimator, memory: int, size: Size, axis: str) -> dict[str, Any]:
    room = estimator.room(memory)
    return {
        "memory_bytes": memory,
        "step_room_bytes": room,
        "largest": axis,
        "eager": estimator.largest(estimator.eager_bytes, room, size, axis),
        "lowtide": estimator.largest(estimator.smallest_bytes, room, size, axis),
    }


def _text(data: dict[str, Any]) -> str:
    lines = [
        f"{data['model']}: {data['parameters']:,} parameters, {data['trained_parameters']:,} "
        f"trained. Batch {data['batch']}, length {data['length']}, on {data['device']}.",
        "",
        f"{'weights':<18}{format_bytes(data['weight_bytes']):>12}",
        f"{'gradients':<18}{format_bytes(data['gradient_bytes']):>12}   part of step memory",
        f"{'optimizer state':<18}{format_bytes(data['optimizer_bytes']):>12}   {data['optimizer']}",
        "",
        f"{'':<18}{'step memory':>12}{'total':>14}{'rough time':>13}",
    ]
    rows = [data["eager"], *reversed(data["curve"])]
    names = ["eager PyTorch", "Lowtide", *[""] * len(rows)]
    for name, row in zip(names, rows, strict=False):
        step, total = format_bytes(row["step_bytes"]), format_bytes(row["total_bytes"])
        lines.append(f"{name:<18}{step:>12}{total:>14}{row['relative_time']:>12.2f}x")
    if fit := data.get("fit"):
        held = "length" if fit["largest"] == "batch" else "batch"
        lines += [
            "",
            f"{format_bytes(fit['memory_bytes'])} leaves {format_bytes(fit['step_room_bytes'])} "
            f"for a step. The largest {fit['largest']} at {held} {data[held]}:",
        ]
        for name, value in (("eager PyTorch", fit["eager"]), ("Lowtide", fit["lowtide"])):
            lines.append(f"{name:<18}{f'{value:,}' if value else 'none fits':>12}")
    return "\n".join([*lines, *(f"\n{note}" for note in data["notes"])])


def _size(text: str) -> int:
    size = C.parse_size(" ".join(text.split())) if "".join(text.split()).isascii() else None
    if size is None or not 1 << 20 <= size < 1 << 60:  # A bare 24 was not meant as bytes.
        raise argparse.ArgumentTypeError(f"{text!r} is not a memory size, such as 24GiB or 80GB")
    return int(size)
