"""Offload. On the CPU a thread with random delays stands in for the copy stream."""

import copy
import gc
import json
import logging
from pathlib import Path

import jsonschema
import pytest
import torch
from torch import nn

import random_models
from lowtide import BudgetError, HierarchicalORTModule, ORTModule, _offload, profile_memory
from twins import Net, Twins, mlp, total_loss

TESTS = Path(__file__).parents[1]
EVERYTHING = {"version": 1, "rules": [{"action": "offload", "module": "*"}]}
KEEP_ALL = {"version": 1, "rules": [{"action": "keep", "module": "*"}]}
FAST = 1e12  # Bytes per second.


def offloader(wrapper):
    return wrapper._lowtide_engine._sessions.offloader


def linked(model, rate=FAST, link=None, **options):
    """Twins whose wrapper has a link even on the CPU."""
    twins = Twins(model, **options)
    offloader(twins.wrapped).simulate(rate, **{"max_delay": 2e-4, **(link or {})})
    return twins


def batch(device, rows=None):
    """On a GPU, its activations are large enough for the planner to offload."""
    return torch.randn(rows or (256 if device == "cpu" else 65536), 16, device=device)


def measured_step(wrapper, x):
    wrapper.zero_grad()
    with profile_memory(x.device) as profile:
        wrapper(x).backward()
    return profile.peak_bytes


def with_loss(layers=4):
    return Net(lambda self, x: self.layers(x).square().mean(), layers=mlp(layers))


def warnings(caplog):
    return [record.message for record in caplog.records if record.levelno >= logging.WARNING]


def test_views_of_one_storage_survive_the_round_trip(device):
    def body(self, x, image):
        square = self.linear(x).tanh()
        views = square.t(), square[3:11, 2:10], square[:1].expand(16, 16), square.diagonal()
        shifted = square[1:].as_strided((4, 4), (2, 3), 21)
        features = self.conv(self.conv(image).sin()).sin()
        return sum(view.sin().sum() for view in (*views, shifted)) + (
            square @ square
        ).sum(), features

    model = Net(body, linear=nn.Linear(16, 16), conv=nn.Conv2d(4, 4, 3))
    model = Net(lambda self, *args: self.inner(*args), inner=model)
    model.to(device, memory_format=torch.channels_last)
    twins = linked(model, plan=EVERYTHING)
    for _ in range(3):
        image = torch.randn(2, 4, 9, 9, device=device).to(memory_format=torch.channels_last)
        twins.step(torch.randn(16, 16, device=device), image)
        # The square, and the convolutions' results and the sine between them.
        assert twins.report.offloaded_bytes >= 4 * (16 * 16 + 2 * 4 * (49 + 49 + 25))


def test_an_opaque_function_gets_back_what_it_saved(device):
    seen = []

    class Padded(torch.autograd.Function):
        """Its result lies in the middle of a larger storage."""

        @staticmethod
        def forward(ctx, x):
            seen.append(x.data_ptr())  # Which cannot be traced.
            result = x.new_zeros(3, *x.shape)[1].copy_(x.exp())
            ctx.save_for_backward(result)
            return result

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.saved_tensors[0]

    inner = Net(lambda self, x: Padded.apply(self.linear(x)).sin(), linear=nn.Linear(16, 16))
    twins = linked(nn.Sequential(inner).to(device), plan=EVERYTHING)
    for _ in range(2):
        twins.step(batch(device, 8))
        assert twins.report.offloaded_bytes >= 8 * 16 * 4


@pytest.mark.parametrize("seed", range(4))
def test_copies_do_not_race_with_kernels(device, seed):
    link = {"seed": seed, "max_delay": 2e-3}
    twins = linked(mlp().to(device), FAST if seed % 2 else None, link, plan=EVERYTHING)
    for _ in range(3):
        twins.step(batch(device))
        assert twins.report.offloaded_bytes > 0


def test_several_live_calls_and_retain_graph(device):
    twins = linked(mlp().to(device), plan=EVERYTHING)
    inputs = [batch(device, rows) for rows in (32, 32, 48)]

    def action(model):
        model.zero_grad()
        losses = [total_loss(model(x)) for x in inputs]
        model(inputs[0] + 1)  # Its backward never comes.
        last = torch.autograd.grad(losses[1], model[-1][-1].weight, retain_graph=True)
        losses[1].backward(retain_graph=True)
        total_loss(model(inputs[2] * 2)).backward()
        losses[0].backward()
        (losses[1] + losses[2]).backward()
        with pytest.raises(RuntimeError, match="a second time"):
            losses[0].backward()
        return last

    for _ in range(2):
        twins.both(action)
    twins.assert_native(10)
    assert twins.report.offloaded_bytes > 0


def test_random_models_match_eager(monkeypatch, seeds=range(4)):
    made = []

    def twins_with_link(model, **options):
        rules = [{"action": "offload", "op": ["mul", "add", "addmm"]}] if len(made) % 2 else []
        made.append(linked(model, plan={"version": 1, "rules": rules}, **options))
        return made[-1]

    monkeypatch.setattr(random_models, "Twins", twins_with_link)
    for seed in seeds:
        random_models.check(seed)
    assert any(twins.report.offloaded_bytes for twins in made)


def test_a_failed_step_gives_its_block_back(device):
    twins = linked(mlp().to(device), plan=EVERYTHING)
    twins.step(batch(device))
    pinnings = offloader(twins.wrapped).statistics().pinnings
    handle = twins.wrapped[1][1].weight.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        total_loss(twins.wrapped(batch(device))).backward()
    handle.remove()
    gc.collect()
    twins.step(batch(device))
    assert offloader(twins.wrapped).statistics().pinnings == pinnings


def test_a_repeated_step_pins_one_exact_block(device):
    twins = linked(with_loss().to(device), memory_budget="min", plan=KEEP_ALL)
    losses, pinnings = [], []
    for _ in range(6):
        losses.append(twins.step(batch(device), loss=lambda loss: loss))  # Each holds its call.
        pinnings.append(offloader(twins.wrapped).statistics().pinnings)
    assert pinnings[2] == pinnings[-1]
    report = twins.report
    assert 0 < report.offloaded_bytes == report.pinned_requested_bytes
    assert report.pinned_requested_bytes <= report.pinned_allocated_bytes
    assert report.pinned_allocated_bytes == report.pinned_reserved_bytes
    assert report.pinned_reserved_bytes <= 1.05 * report.offloaded_bytes
    assert "reserved" in str(report)


def test_every_point_of_the_curve_keeps_its_budget(device):
    x = batch(device)
    probe = linked(with_loss().to(device))
    probe.step(x)
    assert probe.report.offloaded_bytes == probe.report.pinned_reserved_bytes == 0
    offloaded = []
    # The first point depends on the link's rate, which each wrapper on a GPU measures anew.
    for budget, _ in probe.wrapped.memory_curve(4)[device == "cuda" :]:
        twins = linked(with_loss().to(device), memory_budget=budget)
        assert measured_step(twins.wrapped, x) <= budget
        twins.step(x)
        assert measured_step(twins.wrapped, x) <= twins.report.predicted_peak_bytes <= budget
        offloaded.append(twins.report.offloaded_bytes)
    assert max(offloaded) > 0 or device == "cuda"  # There, recomputing may be faster.
    assert offloaded[-1] == 0


def test_offload_takes_the_place_of_recomputation():
    reports = {}
    for offload in (False, "32KiB", "auto"):
        twins = linked(with_loss(), memory_budget="50%", offload=offload)
        twins.step(batch("cpu"))
        reports[offload] = twins.report
    assert reports[False].offloaded_bytes == reports[False].pinned_reserved_bytes == 0
    assert 0 < reports["32KiB"].pinned_reserved_bytes <= 32 << 10 < reports["auto"].offloaded_bytes
    assert reports["auto"].recomputed_ops < reports[False].recomputed_ops


def test_varying_sizes_keep_the_budget_and_the_host_limit():
    twins = linked(with_loss(), memory_budget="300KiB", offload="200KiB")
    for rows in (200, 230, 180, 256, 240, 256):
        twins.step(batch("cpu", rows))
        assert measured_step(twins.wrapped, batch("cpu", rows)) <= 300 << 10
        assert 0 < twins.report.offloaded_bytes <= twins.report.pinned_reserved_bytes <= 200 << 10


def test_a_saved_plan_offloads_the_same(device, tmp_path):
    twins = linked(with_loss().to(device), memory_budget="min", plan=KEEP_ALL)
    twins.step(batch(device))
    twins.wrapped.save_plan(tmp_path / "plan.json")
    schema = json.loads((TESTS.parent / "configs" / "plan.schema.json").read_text())
    jsonschema.validate(json.loads((tmp_path / "plan.json").read_text()), schema)
    again = linked(with_loss().to(device), plan=tmp_path / "plan.json")
    again.step(batch(device))
    assert again.report.offloaded_bytes == twins.report.offloaded_bytes > 0
    assert again.report.recomputed == twins.report.recomputed

    sample = json.loads((TESTS / "samples" / "plan_v1_offload.json").read_text())
    jsonschema.validate(sample, schema)
    older = linked(mlp().to(device), plan=sample)
    older.step(batch(device))
    assert older.report.offloaded_bytes > 0


def test_rules_and_saved_plans_hold_with_fusion(tmp_path):
    def body(self, x):
        values, _ = self.linear(x).topk(8)  # Its indices are never recomputed.
        return values.sum()

    inner = Net(body, linear=nn.Linear(16, 16))
    for exact in (True, False):
        twins = linked(nn.Sequential(mlp(1), inner), plan=EVERYTHING, exact=exact)
        twins.step(batch("cpu"))
        twins.wrapped.save_plan(tmp_path / "plan.json")
        rules = json.loads((tmp_path / "plan.json").read_text())["rules"]
        assert "aten.topk" in str([rule["op"] for rule in rules if rule["action"] == "offload"])


def test_rules_offload_layer_by_layer_too():
    wrapper = HierarchicalORTModule(mlp(), plan=EVERYTHING, exact=True)
    twins = Twins(wrapper._lowtide_model, whole=False)
    twins.wrapped = wrapper
    offloader(wrapper).simulate(FAST, max_delay=2e-4)
    for _ in range(3):
        twins.step(batch("cpu"))
    assert twins.report.offloaded_bytes > 0


def test_the_cpu_keeps_what_a_plan_offloads(caplog):
    twins = Twins(mlp(), plan=EVERYTHING)
    twins.step(batch("cpu"))
    assert twins.report.offloaded_bytes == 0
    assert warnings(caplog) == ["what the plan offloads is kept instead: the device is the CPU"]


@pytest.mark.parametrize(
    ("rate", "pinnable", "free", "offload", "cause"),
    [
        (FAST, 1000, 1 << 30, "auto", "pinning"),
        (None, 1000, 1 << 30, "auto", "pinning"),
        (FAST, 1 << 30, 100, "auto", "host memory is short"),
        (FAST, 1 << 30, 1000, "1GiB", "host memory is short"),
    ],
)
def test_without_host_memory_it_plans_without_offload(
    rate, pinnable, free, offload, cause, caplog, monkeypatch
):
    monkeypatch.setattr(_offload, "free_host_bytes", lambda: free)
    twins = linked(with_loss(), rate, {"pinnable": pinnable}, memory_budget="50%", offload=offload)
    for _ in range(2):
        twins.step(batch("cpu"))
        assert twins.report.offloaded_bytes == 0 < twins.report.recomputed_ops
        assert measured_step(twins.wrapped, batch("cpu")) <= twins.report.budget_bytes
    (warning,) = warnings(caplog)
    assert "without offload" in warning
    assert cause in warning


def test_a_budget_that_needed_offload_fails_before_anything_changes(caplog):
    probe = linked(with_loss(10), memory_budget="min")
    probe.step(batch("cpu"))
    budget = probe.report.budget_bytes
    twins = linked(with_loss(10), link={"pinnable": 1000}, memory_budget=budget)
    x, state = batch("cpu"), torch.get_rng_state()
    with pytest.raises(BudgetError):
        twins.wrapped(x)
    assert torch.equal(torch.get_rng_state(), state)
    assert "pinning" in warnings(caplog)[0]


def test_ranks_share_the_hosts_memory(monkeypatch):
    monkeypatch.setattr(_offload, "free_host_bytes", lambda: 800)
    for ranks, share in (("8", 100), ("", 800), ("0", 800)):
        monkeypatch.setenv("LOCAL_WORLD_SIZE", ranks)
        assert _offload.host_share() == share


def test_spellings_of_offload():
    def limit(given):
        return copy.deepcopy(ORTModule(mlp(1), offload=given))._lowtide_engine.options.offload

    assert [limit(given) for given in (False, 0, True, " Auto ")] == [0, 0, None, None]
    assert [limit(given) for given in (4096, 2e9, "1.5 GiB")] == [4096, 2 * 10**9, 3 << 29]
    for given in ("40%", "min", "lots", -1, float("nan"), None, [1]):
        with pytest.raises(ValueError, match="not an amount of host memory"):
            limit(given)
