"""Messages to the "lowtide" logger, at each wrapper's own level."""

from __future__ import annotations

import logging
import os
import sys

import torch.distributed

from lowtide._options import LogLevel

_logger = logging.getLogger("lowtide")
_logger.setLevel(logging.DEBUG if _logger.level == logging.NOTSET else _logger.level)
_PYTHON_LEVELS = {LogLevel.DEVINFO: logging.DEBUG, LogLevel.INFO: logging.INFO}


def own_rank() -> int:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank()
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdecimal() else 0


class Log:
    """Says each thing once. Only rank 0 gives information; every rank gives its warnings."""

    def __init__(self, level: LogLevel) -> None:
        self._level = level
        self._said: set[str] = set()

    def shows(self, level: LogLevel) -> bool:
        return level >= self._level and (
            level > LogLevel.INFO or self._level < LogLevel.INFO or own_rank() == 0
        )

    def say(self, level: LogLevel, message: str) -> None:
        if self.shows(level) and message not in self._said:
            self._said.add(message)
            if _logger.hasHandlers():
                _logger.log(_PYTHON_LEVELS.get(level, logging.WARNING), "%s", message)
            else:  # Python's last resort would drop everything below a warning.
                print(f"lowtide: {message}", file=sys.stderr)
