"""The `lowtide` command.

Each command is a module whose `add_to(commands)` adds its parser and sets `run`, a function from
the options to the exit status. Every parser gets `--json` from here, as `options.json`.
"""

from __future__ import annotations

import argparse
import importlib.metadata
import json
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any

import torch

from lowtide._cli import annotate, demo, diff, estimate, plan, profile
from lowtide._cli.common import FAILURE
from lowtide._errors import LowtideError

_COMMANDS = [
    annotate,
    demo,
    profile,
    diff,
    estimate,
    plan,
]
_TRACEBACK_VARIABLE = "LOWTIDE_TRACEBACK"


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        status: int = options.run(options)
        sys.stdout.flush()
    except KeyboardInterrupt:
        _complain("interrupted", options)
        return 128 + signal.SIGINT
    except BrokenPipeError:
        _discard_output()
        return 128 + signal.SIGPIPE
    except Exception as error:
        if os.environ.get(_TRACEBACK_VARIABLE, "") not in ("", "0"):
            raise
        _complain(_cause(error), options)
        return FAILURE
    return status


class _Parser(argparse.ArgumentParser):
    """Takes `--json` at every level. Only the top one has a default, so no level undoes it."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**{"allow_abbrev": False, **settings})
        self.add_argument(
            "--json", action="store_true", default=argparse.SUPPRESS, help="print one JSON object"
        )


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="lowtide", description="A training memory optimizer for PyTorch.")
    parser.set_defaults(json=False)
    version = f"lowtide {importlib.metadata.version('lowtide')} (PyTorch {torch.__version__})"
    parser.add_argument("--version", action="version", version=version)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in _COMMANDS:
        command.add_to(commands)
    return parser


def _cause(error: Exception) -> str:
    message = " ".join(str(error).split())
    if isinstance(error, LowtideError):
        return message
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return f"{type(error).__name__}: {message} ({_TRACEBACK_VARIABLE}=1 shows where)"


def _complain(cause: str, options: argparse.Namespace) -> None:
    print(f"lowtide: {cause}", file=sys.stderr)
    try:
        if options.json:
            print(json.dumps({"error": cause}))
        sys.stdout.flush()
    except OSError:
        _discard_output()


def _discard_output() -> None:
    """Python flushes again at exit, which would fail again and say so."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
