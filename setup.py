"""Hands the extension's build to CMake. The package's metadata is in pyproject.toml."""

import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import PlatformError

ROOT = Path(__file__).resolve().parent
OLDEST_TORCH = (2, 11)

GET_A_COMPILER = (
    "Install g++ 12 or later (Debian or Ubuntu: apt install g++; Fedora: dnf install gcc-c++; "
    "conda: conda install -c conda-forge cxx-compiler), or name one in CXX."
)
COMPILER_PROBE = """
#include <ranges>
#if defined(_GLIBCXX_RELEASE) && _GLIBCXX_RELEASE < 12
#error too old
#endif
"""
TORCH_PROBE = """
import importlib.metadata, sys
print(sys.implementation.cache_tag, importlib.metadata.version("torch"))
"""


def succeeds(command, **settings):
    return subprocess.run(command, capture_output=True, text=True, **settings).returncode == 0


def check_compiler():
    compiler = shlex.split(os.environ.get("CXX", "")) or [
        next(filter(shutil.which, ["c++", "g++", "clang++"]), "c++")
    ]
    if not shutil.which(compiler[0]):
        raise PlatformError(
            f"Lowtide needs a C++ compiler, and found no {compiler[0]}. {GET_A_COMPILER}"
        )
    if not succeeds([*compiler, "-std=c++20", "-E", "-xc++", "-"], input=COMPILER_PROBE):
        raise PlatformError(f"{compiler[0]} is too old for Lowtide's C++20. {GET_A_COMPILER}")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise PlatformError(
            "Lowtide needs Python.h. Install Python's headers (Debian or Ubuntu: apt install "
            f"python{sysconfig.get_python_version()}-dev; Fedora: dnf install python3-devel)."
        )


def find_torch():
    """An interpreter that has the user's PyTorch, and the variables under which it sees it.

    An installer builds in isolation: pip hides the environment through two variables, and others
    make a new one. A PyTorch fetched for the build could give an extension that does not load.
    """
    given = dict(os.environ)
    plain = {k: v for k, v in given.items() if k not in ("PYTHONPATH", "PYTHONNOUSERSITE")}
    active = [
        f"{given[name]}/bin/python" for name in ("VIRTUAL_ENV", "CONDA_PREFIX") if name in given
    ]
    candidates = [(sys.executable, given), *((path, plain) for path in [sys.executable, *active])]
    for python, variables in candidates:
        if not shutil.which(python):
            continue
        found = subprocess.run(
            [python, "-c", TORCH_PROBE], env=variables, capture_output=True, text=True
        )
        if found.returncode == 0 and found.stdout.split()[-2] == sys.implementation.cache_tag:
            version = found.stdout.split()[-1]
            if tuple(map(int, version.split(".")[:2])) < OLDEST_TORCH:
                raise PlatformError(
                    f"Lowtide needs PyTorch 2.11 or later, and found {version}. It will not "
                    "replace yours. To do that: pip install --upgrade torch"
                )
            return python, variables
    raise PlatformError(
        "Lowtide is built against the PyTorch that you have, and found none. Install it first "
        "(pip install torch). If it is there, activate its environment, or pass "
        "--no-build-isolation."
    )


def find_tool(name, folder_attribute):
    """The program itself: a package's launcher would not start outside the isolation."""
    packaged = importlib.import_module(name) if importlib.util.find_spec(name) else None
    folders = [getattr(packaged, folder_attribute, None), *os.get_exec_path()]
    return shutil.which(name, path=os.pathsep.join(filter(None, folders)))


class CMakeBuild(build_ext):
    """Builds in $LOWTIDE_BUILD_DIR if that is set, so that the next build is incremental."""

    def run(self):
        check_compiler()
        python, variables = find_torch()
        cmake, ninja = find_tool("cmake", "CMAKE_BIN_DIR"), find_tool("ninja", "BIN_DIR")
        if not cmake:
            raise PlatformError("Lowtide needs CMake 3.25 or later: pip install cmake ninja")
        folder = Path(os.environ.get("LOWTIDE_BUILD_DIR", self.build_temp)).resolve()
        prefix = Path(self.get_ext_fullpath("lowtide._C")).resolve().parents[1]
        options = [f"-DPython_EXECUTABLE={python}"]
        cache = folder / "CMakeCache.txt"
        if not cache.exists():  # A newer compiler's warnings should not stop an installation.
            options += ["-DLOWTIDE_WERROR=OFF"]
        if ninja and not (cache.exists() and "Unix Makefiles" in cache.read_text()):
            options += ["-GNinja", f"-DCMAKE_MAKE_PROGRAM={ninja}"]  # Each isolation has its own.
        options += shlex.split(os.environ.get("CMAKE_ARGS", ""))
        steps = {
            "CMake could not configure Lowtide; its reason is above. If a download failed, install "
            "those headers instead (Debian or Ubuntu: apt install nlohmann-json3-dev "
            "libprotozero-dev libcli11-dev).": ["-S", ROOT, "-B", folder, *options],
            "Lowtide did not compile; the reason is above. If the compiler was killed, memory ran "
            "out: set CMAKE_BUILD_PARALLEL_LEVEL=2.": ["--build", folder, "-t", "lowtide_python"],
            f"Lowtide could not be copied to {prefix}.": [
                *("--install", folder, "--component", "python", "--prefix", prefix)
            ],
        }
        for failure, arguments in steps.items():
            if subprocess.run([cmake, *arguments], env=variables).returncode != 0:
                raise PlatformError(failure)


setup(ext_modules=[Extension("lowtide._C", sources=[])], cmdclass={"build_ext": CMakeBuild})
