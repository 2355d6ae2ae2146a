"""The size of the page for a profile of a million allocations, and the time that it takes to open.

Needs Playwright and a Chromium on the path.
"""

import argparse
import random
import shutil
import sys
import tempfile
import time
from pathlib import Path

import torch
from playwright.sync_api import sync_playwright

import reporting
from lowtide import profile_memory

_MAX_BYTES = 10**7
_MAX_SECONDS = 3


def _save_profile(path: Path, allocations: int) -> None:
    """Sizes and lifetimes are random, so this compresses far worse than a training loop."""
    choose = random.Random(0).randrange
    held: list[torch.Tensor | None] = [None] * 4096
    with profile_memory("cpu") as profile:
        for _ in range(allocations):
            held[choose(len(held))] = torch.empty(1 + choose(4096))
    profile.save(path)


def _seconds_to_open(path: Path, chromium: str) -> tuple[float, float]:
    """By the clock, and in the CPU time of the page's process, which a busy machine blurs less."""
    with sync_playwright() as driver, driver.chromium.launch(executable_path=chromium) as browser:
        page = browser.new_page()
        session = page.context.new_cdp_session(page)
        session.send("Performance.enable")
        start = time.perf_counter()
        page.goto(path.as_uri())
        page.wait_for_selector("body[data-state=ready]")
        seconds = time.perf_counter() - start
        metrics = session.send("Performance.getMetrics")["metrics"]
        return seconds, next(m["value"] for m in metrics if m["name"] == "ProcessTime")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--allocations", type=reporting.positive, default=1_000_000)
    options = parser.parse_args()
    chromium = shutil.which("chromium") or parser.error("there is no `chromium` on the path")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "memory.html")
        _save_profile(path, options.allocations)
        size, (seconds, busy) = path.stat().st_size, _seconds_to_open(path, chromium)
    verdicts = reporting.Verdicts()
    verdicts.add(size < _MAX_BYTES, f"the page is under 10 MB: {size / 1e6:.2f} MB")
    verdicts.add(
        seconds <= _MAX_SECONDS,
        f"it opens in {_MAX_SECONDS} s: {seconds:.2f} s ({busy:.2f} s of CPU)",
    )
    return verdicts.finish()


if __name__ == "__main__":
    sys.exit(main())
