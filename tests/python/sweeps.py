"""Runs a check on a range of seeds, given on the command line as FIRST_SEED COUNT."""

import logging
import sys


def sweep_seeds(check, passing, counted):
    """Exits with 1 if any fails. It also counts those for which `check` returns something true."""
    logging.getLogger("lowtide").disabled = True
    logging.getLogger("lowtide").addHandler(logging.NullHandler())
    first, count = map(int, sys.argv[1:])
    failures = total = 0
    for seed in range(first, first + count):
        try:
            total += bool(check(seed))
        except Exception as error:
            failures += 1
            message = " ".join(str(error).split())[:400]
            print(f"seed {seed}: {type(error).__name__}: {message}", flush=True)
    print(f"{count - failures} of {count} {passing}; {total} {counted}")
    sys.exit(failures > 0)
