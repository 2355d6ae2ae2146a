"""Loads the C++ extension, once it is known to have been built for the installed PyTorch."""

import shlex
import sys
from pathlib import Path

import torch  # Also loads the libraries that the extension links.


def _check_build(package: Path, installed: str) -> None:
    """Under another PyTorch, loading the library would end in an undefined symbol or a crash."""
    try:
        built_for = (package / "_C.torch-version").read_text().strip()
    except FileNotFoundError:
        problem = "Lowtide's extension has not been built."
    else:
        if built_for == installed:
            return
        problem = f"Lowtide was built for PyTorch {built_for}, but {installed} is installed."
    checkout = package.parents[1]
    command = [sys.executable, "-m", "pip", "install", "--no-build-isolation", "--no-deps"]
    if (checkout / "CMakeLists.txt").exists():
        where, command = "", [*command, "--editable", str(checkout)]
    else:
        where, command = " in Lowtide's source folder", [*command, "--force-reinstall", "."]
    raise ImportError(f"{problem} To rebuild it, run{where}:\n  {shlex.join(command)}")


_check_build(Path(__file__).resolve().parent, str(torch.__version__))

import lowtide._C as C  # noqa: E402

__all__ = ["C"]
