"""Offload. Where the planner must choose it for a small model, the simulated link is made fast."""

import copy
import gc
import json
import logging
from pathlib import Path

import pytest
import torch
from torch import nn

import random_models
from lowtide import BudgetError, HierarchicalORTModule, ORTModule, _offload, profile_memory
from twins import Net, Twins, mlp, total_loss

TESTS = Path(__file__).parents[1]
EVERYTHING = {"version": 1, "rules": [{"action": "offload", "module": "*"}]}
KEEP_ALL = {"version": 1, "rules": [{"action": "keep", "module": "*"}]}
FAST = 1e13  # Bytes per second.
DEVICE = "cuda"
ROWS = 1 << 15  # The activations are then large enough for the planner to offload.
MIB = 1 << 20


def offloader(wrapper):
    return wrapper._lowtide_engine._sessions.offloader


@pytest.fixture
def fast_link(simulate):
    simulate(link_bytes_per_second=FAST)


def linked(model, **options):
    return Twins(model.to(DEVICE), **options)


def batch(rows=ROWS):
    return torch.randn(rows, 16, device=DEVICE)


def measured_step(wrapper, x):
    wrapper.zero_grad()
    with profile_memory(x.device) as profile:
        wrapper(x).backward()
    return profile.peak_bytes


def with_loss(layers=4):
    return Net(lambda self, x: self.layers(x).square().mean(), layers=mlp(layers))


def warnings(caplog):
    return [record.message for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.cuda
@pytest.mark.cuda_slice
def test_views_of_one_storage_survive_the_round_trip():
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
    model.to(DEVICE, memory_format=torch.channels_last)
    twins = linked(model, plan=EVERYTHING)
    for _ in range(3):
        image = torch.randn(2, 4, 9, 9, device=DEVICE).to(memory_format=torch.channels_last)
        twins.step(torch.randn(16, 16, device=DEVICE), image)
        # The square, and the convolutions' results and the sine between them.
        assert twins.report.offloaded_bytes >= 4 * (16 * 16 + 2 * 4 * (49 + 49 + 25))


@pytest.mark.cuda
def test_an_opaque_function_gets_back_what_it_saved():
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
    twins = linked(nn.Sequential(inner), plan=EVERYTHING)
    for _ in range(2):
        twins.step(batch(8))
        assert twins.report.offloaded_bytes >= 8 * 16 * 4


@pytest.mark.cuda
@pytest.mark.cuda_slice
def test_copies_do_not_race_with_kernels():
    twins = linked(mlp(), plan=EVERYTHING)
    for _ in range(8):
        twins.step(batch(256))
        assert twins.report.offloaded_bytes > 0


@pytest.mark.cuda
def test_several_live_calls_and_retain_graph():
    twins = linked(mlp(), plan=EVERYTHING)
    inputs = [batch(rows) for rows in (32, 32, 48)]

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


@pytest.mark.cuda
def test_random_models_match_eager(monkeypatch, seeds=range(4)):
    made = []

    def twins_with_link(model, **options):
        rules = [{"action": "offload", "op": ["mul", "add", "addmm"]}] if len(made) % 2 else []
        made.append(linked(model, plan={"version": 1, "rules": rules}, **options))
        return made[-1]

    monkeypatch.setattr(random_models, "Twins", twins_with_link)
    for seed in seeds:
        random_models.check_bits(seed, DEVICE)
    assert any(twins.report.offloaded_bytes for twins in made)


@pytest.mark.cuda
def test_a_failed_step_gives_its_block_back():
    twins = linked(mlp(), plan=EVERYTHING)
    twins.step(batch())
    pinnings = offloader(twins.wrapped).statistics().pinnings
    handle = twins.wrapped[1][1].weight.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        total_loss(twins.wrapped(batch())).backward()
    handle.remove()
    gc.collect()
    twins.step(batch())
    assert offloader(twins.wrapped).statistics().pinnings == pinnings


@pytest.mark.cuda
@pytest.mark.simulated
@pytest.mark.usefixtures("fast_link")
def test_a_repeated_step_pins_one_exact_block():
    twins = linked(with_loss(), memory_budget="min", plan=KEEP_ALL)
    losses, pinnings = [], []
    for _ in range(6):
        losses.append(twins.step(batch(), loss=lambda loss: loss))  # Each holds its call.
        pinnings.append(offloader(twins.wrapped).statistics().pinnings)
    assert pinnings[2] == pinnings[-1]
    report = twins.report
    assert 0 < report.offloaded_bytes == report.pinned_requested_bytes
    assert report.pinned_requested_bytes <= report.pinned_allocated_bytes
    assert report.pinned_allocated_bytes == report.pinned_reserved_bytes
    assert report.pinned_reserved_bytes <= 1.05 * report.offloaded_bytes
    assert "reserved" in str(report)


@pytest.mark.cuda
@pytest.mark.simulated
@pytest.mark.usefixtures("fast_link")
def test_every_point_of_the_curve_keeps_its_budget():
    x = batch()
    probe = linked(with_loss())
    probe.step(x)
    assert probe.report.offloaded_bytes == probe.report.pinned_reserved_bytes == 0
    offloaded = []
    for budget, _ in probe.wrapped.memory_curve(4):
        twins = linked(with_loss(), memory_budget=budget)
        assert measured_step(twins.wrapped, x) <= budget
        twins.step(x)
        assert measured_step(twins.wrapped, x) <= twins.report.predicted_peak_bytes <= budget
        offloaded.append(twins.report.offloaded_bytes)
    assert max(offloaded) > 0
    assert offloaded[-1] == 0


@pytest.mark.cuda
@pytest.mark.cuda_slice
@pytest.mark.simulated
@pytest.mark.usefixtures("fast_link")
def test_offload_takes_the_place_of_recomputation():
    reports = {}
    for offload in (False, "4MiB", "auto"):
        twins = linked(with_loss(), memory_budget="50%", offload=offload)
        twins.step(batch())
        reports[offload] = twins.report
    assert reports[False].offloaded_bytes == reports[False].pinned_reserved_bytes == 0
    assert 0 < reports["4MiB"].pinned_reserved_bytes <= 4 * MIB < reports["auto"].offloaded_bytes
    assert reports["auto"].recomputed_ops < reports[False].recomputed_ops


@pytest.mark.cuda
@pytest.mark.simulated
@pytest.mark.usefixtures("fast_link")
def test_varying_sizes_keep_the_budget_and_the_host_limit():
    probe = linked(with_loss(), memory_budget="55%")
    probe.step(batch())
    budget = probe.report.budget_bytes
    twins = linked(with_loss(), memory_budget=budget, offload="25MiB")
    for rows in (200, 230, 180, 256, 240, 256):
        twins.step(batch(rows * 128))
        twins.wrapped.zero_grad()
        torch.cuda.empty_cache()  # Without an arena, the blocks that eager has left add remainders.
        assert measured_step(twins.wrapped, batch(rows * 128)) <= budget
        assert 0 < twins.report.offloaded_bytes <= twins.report.pinned_reserved_bytes <= 25 * MIB


@pytest.mark.cuda
@pytest.mark.simulated
@pytest.mark.usefixtures("fast_link")
def test_a_saved_plan_offloads_the_same(tmp_path):
    jsonschema = pytest.importorskip("jsonschema")
    twins = linked(with_loss(), memory_budget="min", plan=KEEP_ALL)
    twins.step(batch())
    twins.wrapped.save_plan(tmp_path / "plan.json")
    schema = json.loads((TESTS.parent / "configs" / "plan.schema.json").read_text())
    jsonschema.validate(json.loads((tmp_path / "plan.json").read_text()), schema)
    again = linked(with_loss(), plan=tmp_path / "plan.json")
    again.step(batch())
    assert again.report.offloaded_bytes == twins.report.offloaded_bytes > 0
    assert again.report.recomputed == twins.report.recomputed

    sample = json.loads((TESTS / "samples" / "plan_v1_offload.json").read_text())
    jsonschema.validate(sample, schema)
    older = linked(mlp(), plan=sample)
    older.step(batch())
    assert older.report.offloaded_bytes > 0


@pytest.mark.cuda
def test_rules_and_saved_plans_hold_with_fusion(tmp_path):
    def body(self, x):
        values, _ = self.linear(x).topk(8)  # Its indices are never recomputed.
        return values.sum()

    inner = Net(body, linear=nn.Linear(16, 16))
    for exact in (True, False):
        twins = linked(nn.Sequential(mlp(1), inner), plan=EVERYTHING, exact=exact)
        twins.step(batch())
        twins.wrapped.save_plan(tmp_path / "plan.json")
        rules = json.loads((tmp_path / "plan.json").read_text())["rules"]
        assert "aten.topk" in str([rule["op"] for rule in rules if rule["action"] == "offload"])


@pytest.mark.cuda
def test_rules_offload_layer_by_layer_too():
    wrapper = HierarchicalORTModule(mlp().to(DEVICE), plan=EVERYTHING, exact=True)
    twins = Twins(wrapper._lowtide_model, whole=False)
    twins.wrapped = wrapper
    for _ in range(3):
        twins.step(batch())
    assert twins.report.offloaded_bytes > 0


def test_the_cpu_keeps_what_a_plan_offloads(caplog):
    twins = Twins(mlp(), plan=EVERYTHING)
    twins.step(torch.randn(256, 16))
    assert twins.report.offloaded_bytes == 0
    assert warnings(caplog) == ["what the plan offloads is kept instead: the device is the CPU"]


@pytest.mark.parametrize(
    ("pinnable", "free", "offload", "cause"),
    [
        (1000, 1 << 30, "auto", "pinning"),
        (1 << 30, 100, "auto", "host memory is short"),
        (1 << 30, 1000, "1GiB", "host memory is short"),
    ],
)
@pytest.mark.cuda
@pytest.mark.simulated
@pytest.mark.usefixtures("fast_link")
def test_without_host_memory_it_plans_without_offload(
    pinnable, free, offload, cause, caplog, monkeypatch, simulate
):
    monkeypatch.setattr(_offload, "free_host_bytes", lambda: free)
    simulate(pinnable=pinnable)
    twins = linked(with_loss(), memory_budget="50%", offload=offload)
    for _ in range(2):
        twins.step(batch())
        assert twins.report.offloaded_bytes == 0 < twins.report.recomputed_ops
        assert measured_step(twins.wrapped, batch()) <= twins.report.budget_bytes
    (warning,) = warnings(caplog)
    assert "without offload" in warning
    assert cause in warning


@pytest.mark.cuda
@pytest.mark.simulated
@pytest.mark.usefixtures("fast_link")
def test_a_budget_that_needed_offload_fails_before_anything_changes(caplog, simulate):
    probe = linked(with_loss(10), memory_budget="min", plan=KEEP_ALL)
    probe.step(batch())
    budget = probe.report.budget_bytes
    simulate(pinnable=1000)
    twins = linked(with_loss(10), memory_budget=budget, plan=KEEP_ALL)
    x, state = batch(), torch.get_rng_state()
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
