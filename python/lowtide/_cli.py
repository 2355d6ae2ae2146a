"""The `lowtide` command."""

import argparse
import importlib.metadata
import sys
from collections.abc import Sequence

import torch

from lowtide import LowtideError
from lowtide._demo import run_demo


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        run_demo(options.plan, options.steps)
    except LowtideError as error:
        print(f"lowtide: {error}", file=sys.stderr)
        return 1
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lowtide", description="A training memory optimizer for PyTorch."
    )
    version = f"lowtide {importlib.metadata.version('lowtide')} (PyTorch {torch.__version__})"
    parser.add_argument("--version", action="version", version=version)
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser(
        "demo",
        help="train a small transformer plain and with Lowtide, and compare the two",
        description="Trains a small transformer plain and with Lowtide, on the GPU if there is "
        "one. Prints the plan, both peaks, both times and the largest gradient difference.",
    )
    demo.add_argument(
        "--plan", metavar="FILE", help="a JSON recompute plan (default: recompute each layer)"
    )
    demo.add_argument(
        "--steps", metavar="N", type=_count, default=8, help="timed steps (default: %(default)s)"
    )
    return parser


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"'{text}' is not a positive whole number")
    return int(text)
