"""The extension is refused, with the way out, under a PyTorch that it was not built for."""

import shlex
import sys

import pytest

from lowtide._native import _check_build


@pytest.fixture
def package(tmp_path):
    folder = tmp_path / "my checkout" / "python" / "lowtide"
    folder.mkdir(parents=True)
    (folder / "_C.torch-version").write_text("2.11.0+cu130\n")
    return folder


@pytest.mark.parametrize("installed", ["2.12.0+cu130", "2.11.0+cpu"])
def test_checkout_built_for_another_pytorch(package, installed):
    checkout = package.parents[1]
    (checkout / "CMakeLists.txt").touch()
    with pytest.raises(ImportError) as error:
        _check_build(package, installed)
    problem, command = str(error.value).splitlines()
    assert f"built for PyTorch 2.11.0+cu130, but {installed} is installed" in problem
    assert shlex.split(command)[:4] == [sys.executable, "-m", "pip", "install"]
    assert shlex.split(command)[-2:] == ["--editable", str(checkout)]


def test_installed_copy_built_for_another_pytorch(package):
    with pytest.raises(ImportError, match=r"source folder:\n.*--no-build-isolation.* \.$"):
        _check_build(package, "2.12.0")


def test_never_built(package):
    (package / "_C.torch-version").unlink()
    with pytest.raises(ImportError, match="has not been built"):
        _check_build(package, "2.11.0+cu130")
