"""Hands the extension's build to CMake. The package's metadata is in pyproject.toml."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent


class CMakeBuild(build_ext):
    """Builds in $LOWTIDE_BUILD_DIR if that is set, so that the next build is incremental."""

    def run(self) -> None:
        folder = Path(os.environ.get("LOWTIDE_BUILD_DIR", self.build_temp)).resolve()
        prefix = Path(self.get_ext_fullpath("lowtide._C")).resolve().parents[1]
        # The environment's own cmake and ninja count, though it may not be activated.
        os.environ["PATH"] = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]
        options = [f"-DPython_EXECUTABLE={sys.executable}"]
        if not (folder / "CMakeCache.txt").exists():
            # A newer compiler's warnings should not stop an installation.
            options += ["-DLOWTIDE_WERROR=OFF", *(["-GNinja"] if shutil.which("ninja") else [])]
        for arguments in (
            ["-S", ROOT, "-B", folder, *options],
            ["--build", folder, "--target", "lowtide_python"],
            ["--install", folder, "--component", "python", "--prefix", prefix],
        ):
            subprocess.run(["cmake", *arguments], check=True)


setup(ext_modules=[Extension("lowtide._C", sources=[])], cmdclass={"build_ext": CMakeBuild})
