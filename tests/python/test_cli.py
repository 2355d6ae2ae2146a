import importlib.metadata
import re
from pathlib import Path

import pytest
import torch

from lowtide._cli import main

CONFIGS = Path(__file__).parents[2] / "configs"


def exit_status(*arguments):
    with pytest.raises(SystemExit) as stop:
        main(arguments)
    return stop.value.code


def test_the_installed_command_is_main():
    (command,) = importlib.metadata.entry_points(group="console_scripts", name="lowtide")
    assert command.load() is main


def test_version_names_lowtide_and_pytorch(capsys):
    assert exit_status("--version") == 0
    version = importlib.metadata.version("lowtide")
    assert capsys.readouterr().out == f"lowtide {version} (PyTorch {torch.__version__})\n"


def test_help_lists_the_demo(capsys):
    assert exit_status("--help") == 0
    assert "demo" in capsys.readouterr().out


@pytest.mark.parametrize("arguments", [[], ["train"], ["demo", "--steps", "0"]])
def test_bad_usage(arguments, capsys):
    assert exit_status(*arguments) == 2
    assert "usage: lowtide" in capsys.readouterr().err


@pytest.mark.parametrize("content", [None, '["Gelu+:1:'])
def test_bad_plan_is_named_before_anything_runs(content, tmp_path, capsys):
    plan = tmp_path / "plan.json"
    if content:
        plan.write_text(content)
    assert main(["demo", "--plan", str(plan)]) == 1
    printed = capsys.readouterr()
    assert not printed.out
    assert str(plan) in printed.err


@pytest.mark.parametrize("plan", [[], ["--plan", str(CONFIGS / "layerwise.json")]])
def test_demo_saves_memory_with_the_same_gradients(device, plan, capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: device == "cuda")
    monkeypatch.chdir(tmp_path)
    assert main(["demo", "--steps", "1", *plan]) == 0
    printed = capsys.readouterr().out
    peaks = re.findall(r"^(?:plain|Lowtide) +([\d,.]+) MiB +[\d,.]+ ms", printed, re.M)
    plain, wrapped = (float(peak.replace(",", "")) for peak in peaks)
    assert f"on {device}" in printed
    assert re.search(r"\bON\b", printed)
    assert wrapped < plain / 2
    assert float(printed.rpartition("Largest gradient difference:")[2]) < 1e-5
