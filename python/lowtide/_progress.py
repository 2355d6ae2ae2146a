"""One line on a terminal that says what long work is under way, and for how long it has been."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
import threading
import time
from collections.abc import Iterator

from lowtide._log import own_rank

_QUIET_SECONDS = 2.0  # Work that ends sooner shows nothing.
_REDRAW_SECONDS = 0.25
_ERASE_LINE = "\r\x1b[K"

_tasks: list[str] = []  # The outermost first. That one owns the line.


@contextlib.contextmanager
def progress(task: str) -> Iterator[None]:
    """Shows `task` on standard error while the block runs. Tasks nest."""
    if not _is_wanted():
        yield
        return
    done = threading.Event()
    painter = None if _tasks else threading.Thread(target=_paint, args=[done], daemon=True)
    _tasks.append(task)
    try:
        if painter:
            painter.start()
        yield
    finally:
        _tasks.pop()
        done.set()
        if painter and painter.is_alive():
            painter.join()


def _is_wanted() -> bool:
    return (
        threading.current_thread() is threading.main_thread()
        and os.environ.get("LOWTIDE_PROGRESS") != "0"
        and os.environ.get("TERM") != "dumb"
        and own_rank() == 0
        and getattr(sys.stderr, "isatty", bool)()
    )


def _paint(done: threading.Event) -> None:
    start = time.monotonic()
    if done.wait(_QUIET_SECONDS):
        return
    with contextlib.suppress(OSError, ValueError):  # The terminal may have gone.
        while not done.is_set():
            line = f"lowtide [{time.monotonic() - start:.0f} s] {': '.join(_tasks)}"
            # The cursor goes back to the margin, so that other output overwrites the line.
            _write(f"{_ERASE_LINE}{line[: shutil.get_terminal_size().columns - 1]}\r")
            done.wait(_REDRAW_SECONDS)
        _write(_ERASE_LINE)


def _write(text: str) -> None:
    sys.stderr.write(text)
    sys.stderr.flush()


class Stopwatch:
    """Adds up the time spent in its blocks."""

    def __init__(self) -> None:
        self.seconds = 0.0

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.seconds += time.perf_counter() - start
