"""Starts the C++ programs. It stands outside the package, whose import loads PyTorch."""

import importlib
import importlib.util
import os
import runpy
import signal
import sys
from pathlib import Path


def optimize() -> None:
    _start("lowtide-opt")


def run() -> None:
    built_for = _folder("lowtide") / "_C.torch-version"
    installed = runpy.run_path(str(_folder("torch") / "version.py"))["__version__"]
    if not built_for.exists() or built_for.read_text().strip() != installed:
        try:
            importlib.import_module("lowtide")  # It says how to rebuild.
        except ImportError as error:
            sys.exit(f"lowtide-run: {error}")
    _start("lowtide-run")


def _folder(package: str) -> Path:
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        sys.exit(f"The package {package} is not installed.")
    return Path(spec.origin).parent


def _start(name: str) -> None:
    program = _folder("lowtide") / "bin" / name
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and that is inherited.
    try:
        os.execv(program, [name, *sys.argv[1:]])
    except OSError as error:
        sys.exit(f"cannot start {program}: {error.strerror}")
