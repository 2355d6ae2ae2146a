"""Runs a check on a range of seeds, given on the command line as FIRST_SEED COUNT."""

import collections
import logging
import sys


def sweep_seeds(check, passing):
    """Exits with 1 if any fails. `check` returns remarks, which are counted."""
    logging.getLogger("lowtide").addHandler(logging.NullHandler())
    first, count = map(int, sys.argv[1:])
    failures, remarks = 0, collections.Counter()
    for seed in range(first, first + count):
        try:
            remarks.update(check(seed))
        except Exception as error:
            failures += 1
            message = " ".join(str(error).split())[:400]
            print(f"seed {seed}: {type(error).__name__}: {message}", flush=True)
    print(
        f"{count - failures} of {count} {passing}",
        *(f"{n} {r}" for r, n in remarks.items()),
        sep="; ",
    )
    sys.exit(failures > 0)
