"""Starts the `lowtide` command. Importing the package takes seconds, and can fail."""

import sys


def main() -> int:
    try:
        from lowtide._cli import main as run
    except KeyboardInterrupt:
        print("lowtide: interrupted", file=sys.stderr)
        return 130
    except (ImportError, OSError) as error:
        print(f"lowtide: {error}", file=sys.stderr)
        return 1
    return run()
