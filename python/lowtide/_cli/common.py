"""What the commands share."""

from __future__ import annotations

import argparse
import json
from collections.abc import Mapping
from typing import Any, TypeAlias

Commands: TypeAlias = "argparse._SubParsersAction[Any]"

# A command that cannot do its work raises a LowtideError. Bad usage is argparse's status 2.
SUCCESS = 0
FAILURE = 1


def show(options: argparse.Namespace, data: Mapping[str, Any], text: str) -> None:
    """Prints a command's result: `data` under `--json`, and else `text`."""
    print(json.dumps(data, indent=2, allow_nan=False) if options.json else text)


def count(text: str) -> int:
    if not (text.isascii() and text.isdecimal()) or len(text) > 12 or int(text) == 0:
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number from 1 to 10^12")
    return int(text)
