"""cache_dir. Every wrapper starts as a new process would: it takes nothing from an earlier one."""

import subprocess
import sys

import pytest
import torch

from lowtide import ORTModule
from twins import Net, Twins, mlp

STEP = """
import sys, torch, lowtide
torch.manual_seed(0)

@torch.library.custom_op("sample::scaled", mutates_args=())
def scaled(x: torch.Tensor) -> torch.Tensor:
    return x.clone()

scaled.register_fake(torch.empty_like)
scaled.register_autograd(lambda ctx, gradient: gradient * float(sys.argv[2]))

class Model(torch.nn.Sequential):
    def forward(self, x):
        return scaled(super().forward(x)).sum()

layers = (layer for _ in range(4) for layer in (torch.nn.Linear(8, 8), torch.nn.Tanh()))
model = lowtide.ORTModule(Model(*layers), memory_budget="min", cache_dir=sys.argv[1])
model(torch.ones(512, 8)).backward()
report = model.memory_report()
print(model[0].bias.grad[0].item(), report.native_calls, report.cache_hits, report.cache_misses)
"""


def trained(folder, model=None, rows=128, device="cpu", **options):
    """The report after a step that gave eager's gradients."""
    torch.manual_seed(0)
    options = {"memory_budget": "min", **options}
    twins = Twins((model or mlp()).to(device), cache_dir=folder, **options)
    twins.step(torch.randn(rows, 16, device=device))
    return twins.report


def plans(folder):
    return len(list(folder.glob("plan-*")))


@pytest.mark.slow
def test_a_second_process_plans_nothing_and_sees_a_new_backward_formula(tmp_path):
    def process(factor):
        command = [sys.executable, "-c", STEP, tmp_path, str(factor)]
        return map(float, subprocess.check_output(command, text=True).split())

    first, native_calls, _, misses = process(1.5)
    assert native_calls == 1 and misses > 0 and plans(tmp_path) > 0
    again, _, hits, misses = process(1.5)
    assert again == first and hits > 0 and misses == 0
    changed, *_ = process(3.0)
    assert changed == 2 * first != 0


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.cuda_slice
def test_a_warm_cache_has_everything(tmp_path, device, exact):
    cold, warm = (trained(tmp_path, device=device, exact=exact) for _ in range(2))
    assert cold.cache_misses > 0 and warm.cache_misses == 0 < warm.cache_hits
    assert warm.recomputed == cold.recomputed != []
    assert warm.predicted_peak_bytes == cold.predicted_peak_bytes


def test_any_change_gets_a_plan_of_its_own(tmp_path, monkeypatch):
    def net(activation):
        return Net(lambda self, x: activation(self.layers(x)), layers=mlp())

    changes = [
        {"model": net(torch.sin)},
        {"model": net(torch.tanh)},
        {"model": net(torch.tanh), "rows": 256},
        {"model": net(torch.tanh), "memory_budget": "80%"},
    ]
    for change in changes:
        before = plans(tmp_path)
        trained(tmp_path, **change)
        assert plans(tmp_path) > before, change
    assert trained(tmp_path, net(torch.tanh)).cache_misses == 0
    monkeypatch.setattr(torch.version, "git_version", "another")
    assert trained(tmp_path, net(torch.tanh)).cache_hits == 0


def test_damaged_entries_are_rebuilt(tmp_path):
    cold = trained(tmp_path)
    for number, path in enumerate(tmp_path.iterdir()):
        path.write_bytes(path.read_bytes()[:-2] + b"?\n" * (number % 2))
    assert trained(tmp_path).cache_hits == cold.cache_hits
    assert trained(tmp_path).cache_misses == 0


def test_the_variables_choose_the_folder_and_its_size(tmp_path, monkeypatch):
    monkeypatch.setenv("ORTMODULE_CACHE_DIR", str(tmp_path / "new"))
    monkeypatch.setenv("LOWTIDE_CACHE_SIZE", "40KiB")
    trained(None)
    assert 0 < sum(path.stat().st_size for path in (tmp_path / "new").iterdir()) <= 40 << 10
    assert trained("").cache_misses == 0
    monkeypatch.setenv("LOWTIDE_CACHE_SIZE", "large")
    with pytest.raises(ValueError, match="LOWTIDE_CACHE_SIZE"):
        ORTModule(mlp())


def test_a_bad_folder_is_named(tmp_path, caplog):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="file: it is a file"):
        ORTModule(mlp(), cache_dir=tmp_path / "file")
    with pytest.raises(TypeError, match="cache_dir must be a path"):
        ORTModule(mlp(), cache_dir=True)
    twins = Twins(mlp(), cache_dir=tmp_path / "lost")
    (tmp_path / "lost").rmdir()
    (tmp_path / "lost").touch()
    twins.step(torch.ones(4, 16))
    assert "cannot write to the cache" in caplog.text
