"""Builds the sdist and the wheel of the latest commit, and installs them as a user would.

The wheel, the sdist and a git URL each go into a fresh environment outside the checkout, which
borrows this interpreter's PyTorch. Each must leave that PyTorch alone, and run `lowtide demo`.
pip fetches the build tools. Each of the three compiles Lowtide, which ccache makes cheap after one.
"""

import argparse
import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SOURCES = ("wheel", "sdist", "git")
WHERE = "import lowtide, torch; print(lowtide.__file__); print(torch.__version__)"


def run(*command: str | Path, cwd: Path) -> str:
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    if done.returncode != 0:
        sys.exit(f"FAILED  {' '.join(map(str, command))}\n{done.stdout}{done.stderr}")
    return done.stdout


def require(holds: bool, claim: str) -> None:
    print(f"{'ok    ' if holds else 'FAILED'}  {claim}", flush=True)
    if not holds:
        sys.exit(1)


def tracked_files(checkout: Path) -> list[str]:
    return run("git", "ls-files", "-z", cwd=checkout).rstrip("\0").split("\0")


def build_sdist(checkout: Path, folder: Path) -> Path:
    build = "import sys, setuptools.build_meta as backend; backend.build_sdist(sys.argv[1])"
    run(sys.executable, "-c", build, folder, cwd=checkout)
    return next(folder.glob("lowtide-*.tar.gz"))


def missing_from_sdist(sdist: str | Path, files: list[str]) -> list[str]:
    with tarfile.open(sdist) as archive:
        held = {name.partition("/")[2] for name in archive.getnames()}
    return sorted(name for name in set(files) - held if not name.startswith("."))


def missing_from_wheel(wheel: str | Path, files: list[str]) -> list[str]:
    wanted = {name.removeprefix("python/") for name in files if name.startswith("python/lowtide/")}
    with zipfile.ZipFile(wheel) as archive:
        return sorted(wanted - set(archive.namelist()))


def fresh_environment(folder: Path) -> Path:
    """It sees this interpreter's packages, but not its Lowtide or its build tools."""
    venv.create(folder, with_pip=True)
    borrowed = folder / "borrowed"
    borrowed.mkdir()
    torch_site = Path(str(importlib.metadata.distribution("torch").locate_file("")))
    for entry in torch_site.iterdir():
        if not any(name in entry.name for name in ("lowtide", "cmake", "ninja", "pip-")):
            (borrowed / entry.name).symlink_to(entry)
    site = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    (site / "borrowed.pth").write_text(f"{borrowed}\n")
    return folder / "bin/python"


def check_installing(source: str, target: str | Path, work: Path) -> None:
    home = work / source
    python, empty = fresh_environment(home), Path(tempfile.mkdtemp(dir=work))
    run(python, "-m", "pip", "install", "--no-cache-dir", target, cwd=empty)
    package, torch_version = run(python, "-c", WHERE, cwd=empty).splitlines()
    site = Path(package).parents[1]
    require(home in site.parents, f"{source}: lowtide comes from the new environment")
    is_same = (
        torch_version.partition("+")[0] == importlib.metadata.version("torch").partition("+")[0]
    )
    require(is_same and not (site / "torch").exists(), f"{source}: PyTorch was left alone")
    for program in sorted(home.glob("bin/lowtide*")):
        require(bool(run(program, "--help", cwd=empty)), f"{source}: {program.name} --help answers")
    demo = json.loads(run(home / "bin/lowtide", "demo", "--steps", "1", "--json", cwd=empty))
    saves = demo["lowtide"]["peak_bytes"] < demo["plain"]["peak_bytes"] / 2
    agrees = demo["largest_gradient_difference"] < 1e-4
    require(saves and agrees, f"{source}: lowtide demo halves the peak, with the same gradients")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=SOURCES, action="append", help="default: all three")
    parser.add_argument("--keep", metavar="FOLDER", type=Path, help="copy the packages there")
    options = parser.parse_args()
    sources = options.only or SOURCES
    with tempfile.TemporaryDirectory(prefix="lowtide-packages-") as name:
        work = Path(name).resolve()
        for variable in ("PYTHONPATH", "VIRTUAL_ENV", "CONDA_PREFIX", "LOWTIDE_BUILD_DIR"):
            os.environ.pop(variable, None)
        os.environ.update(TMPDIR=str(work), CCACHE_BASEDIR=str(work), CCACHE_NOHASHDIR="1")
        clone = work / "clone"
        run("git", "clone", "--quiet", ROOT, clone, cwd=work)
        files = tracked_files(clone)
        targets: dict[str, str | Path] = {
            "git": f"git+file://{clone}",
            "sdist": build_sdist(clone, work),
        }
        missing = missing_from_sdist(targets["sdist"], files)
        require(not missing, " ".join(["the sdist has every source file", *missing]))
        if "wheel" in sources:
            builder = fresh_environment(work / "builder")
            pip_wheel = ("-m", "pip", "wheel", "--no-deps", "--no-cache-dir")
            run(builder, *pip_wheel, targets["sdist"], cwd=work)
            targets["wheel"] = next(work.glob("lowtide-*.whl"))
            missing = missing_from_wheel(targets["wheel"], files)
            require(not missing, " ".join(["the wheel has every file of the package", *missing]))
        for source in sources:
            check_installing(source, targets[source], work)
        if options.keep:
            options.keep.mkdir(parents=True, exist_ok=True)
            for package in work.glob("lowtide-[0-9]*"):
                shutil.copy(package, options.keep)


if __name__ == "__main__":
    main()
