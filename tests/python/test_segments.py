"""Models that cannot be one graph keep the budget as segments: graphs and recorded stretches."""

import copy
import gc
import json
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tiny_models
from heads import language_model, logits_bytes, tokens
from lowtide import BudgetError, HierarchicalORTModule, LowtideError, ORTModule, profile_memory
from twins import Net, Twins, assert_same, mlp, product_bytes

WIDTH = 32


def between_layers(m, x):
    for layer in m.layers:
        x = layer(x)
        torch._dynamo.graph_break()
    return x.square().mean()


def inside_a_layer(m, x):
    h = m.norm(m.inner(x))
    torch._dynamo.graph_break()
    h = F.selu(F.dropout(h, 0.2) * 2, inplace=True) + m.average
    m.average.mul_(0.5).add_(h.detach().mean(0))
    return x + m.out(h.sin())


def out_of_sight(m, x):
    _ = (
        locals()
    )  # So the function cannot be split, and all its ops are recorded as Python runs them.
    h = m.norm(m.inner(x))
    torch._dynamo.graph_break()
    h = F.selu(F.dropout(h, 0.2) * 2, inplace=True) + m.average
    m.average.mul_(0.5).add_(h.detach().mean(0))
    return x + m.out(h.sin())


def flat(m, x):
    for layer in m.layers:
        x = F.gelu(layer(x)).tanh()
        torch._dynamo.graph_break()
    return x.square().mean()


def build(kind, device):
    if kind == "graphs":
        return Net(between_layers, layers=mlp(8, WIDTH)).to(device)
    if kind == "flat":
        return Net(flat, layers=nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(24))).to(
            device
        )
    layers = [
        Net(inside_a_layer if kind == "split" else out_of_sight, inner=mlp(1, WIDTH),
            norm=nn.BatchNorm1d(WIDTH),
            out=nn.Linear(WIDTH, WIDTH), average=torch.zeros(WIDTH))
        for _ in range(8)
    ]  # fmt: skip
    return Net(lambda m, x: m.layers(x).square().mean(), layers=nn.Sequential(*layers)).to(device)


def peak_of_step(model, x):
    model.zero_grad()
    with profile_memory() as profile:
        model(x).backward()
    return profile.peak_bytes


KINDS = ["graphs", "split", "recorded", "flat"]


@pytest.mark.parametrize("budget", ["auto", "60%", "min"])
@pytest.mark.parametrize("kind", KINDS)
def test_segments_give_eagers_training(kind, budget, device):
    twins = Twins(build(kind, device), memory_budget=budget)
    for rows in (256, 256, 200):
        x = torch.randn(rows, WIDTH, device=device)
        twins.both(lambda model, x=x: model(x).backward())
    report = twins.report
    assert report.native_calls == 3
    assert (report.recomputed_ops > 0) == (budget != "auto")
    (reason,) = report.fallbacks
    assert "test_segments.py:" in reason and "more memory" in reason and "would avoid" in reason


@pytest.mark.parametrize("kind", KINDS)
def test_segments_keep_the_budget_and_use_it(kind, device):
    model, x = build(kind, device), torch.randn(1024, WIDTH, device=device)
    eager = peak_of_step(model, x)
    model.zero_grad()
    state, generator = [buffer.clone() for buffer in model.buffers()], torch.get_rng_state()
    with pytest.raises(BudgetError) as refusal:
        ORTModule(model, memory_budget=1000)(x)
    assert_same([*model.buffers(), torch.get_rng_state()], [*state, generator])
    assert all(weight.grad is None for weight in model.parameters())

    minimum, fixed = refusal.value.minimum_bytes, product_bytes(device)
    assert minimum / 1.02 - fixed < 0.55 * (eager - fixed)  # The minimum has a margin of 2%.
    for budget in (minimum, (minimum + eager) // 2):
        wrapped = ORTModule(model, memory_budget=budget)
        peaks = [peak_of_step(wrapped, x) for _ in range(3)]
        assert 0.8 * (budget - fixed) + 0.97 * fixed < max(peaks) <= budget
        assert wrapped.memory_report().predicted_peak_bytes == pytest.approx(peaks[-1], rel=0.03)


def test_layers_by_name_share_one_capture(device):
    captures = []
    for depth in (3, 12):
        model = Net(lambda m, x: m.layers(x).square().mean(), layers=mlp(depth)).to(device)
        twins = Twins(model)
        twins.wrapped = HierarchicalORTModule(twins.wrapped, memory_opt_level=1, exact=True)
        twins.step(torch.randn(8, 16, device=device))
        paths = {path for path, _, _ in twins.report.recomputed}
        assert {f"layers.{i}.1" for i in range(depth)} <= paths
        captures.append(twins.report.captures)
        assert twins.report.capture_seconds > 0
    assert captures[0] == captures[1]


def test_layers_that_differ_do_not_share_a_graph():
    model = build("split", "cpu")
    twins = Twins(model, whole=False, memory_budget="min")
    changes = [
        lambda m: None,
        lambda m: m.layers[3].norm.eval(),
        lambda m: setattr(m.layers[4].inner[0][3], "p", 0.5),
        lambda m: m.layers[5].out.requires_grad_(False),
        lambda m: m.layers[6].out.register_forward_hook(lambda *hooked: hooked[2] * 2),
    ]
    for change in changes:
        change(twins.plain), change(twins.wrapped)
        twins.step(torch.randn(64, WIDTH))


def broken_llama(device):
    model = tiny_models.build("llama", device)
    for layer in model.model.layers:
        layer.mlp.register_forward_pre_hook(lambda *_: torch._dynamo.graph_break())
    return model


@pytest.mark.cuda_slice
@pytest.mark.parametrize("exact", [True, False])
def test_a_checkpointed_layer_gives_eagers_training_and_cache(exact, device):
    twins = Twins(broken_llama(device), whole=False, exact=exact, memory_budget="min")
    for _ in range(3):
        twins.step(**tiny_models.batch("llama", device))

    def twice(model):
        model.zero_grad()
        output = model(**tiny_models.batch("llama", device))
        output.loss.backward(retain_graph=True)
        (first,) = torch.autograd.grad(output.loss, model.model.embed_tokens.weight)
        return first

    twins.both(twice)


def test_a_second_derivative_reaches_through_checkpointed_layers():
    def penalty(model):
        x = torch.randn(64, WIDTH, requires_grad=True)
        (slope,) = torch.autograd.grad(model(x), x, create_graph=True)
        slope.square().sum().backward()

    Twins(build("flat", "cpu"), whole=False, exact=False, memory_budget="min").both(penalty)


def test_a_break_inside_each_layer_costs_little_memory(device):
    def layer(m, x):
        h = m.up(x).relu()
        if m.breaks:
            torch._dynamo.graph_break()
        return x + m.down(h)

    def smallest(breaks):
        parts = [
            Net(layer, up=nn.Linear(16, 64), down=nn.Linear(64, 16), breaks=breaks)
            for _ in range(12)
        ]
        model = Net(lambda m, x: m.layers(x).sum(), layers=nn.Sequential(*parts)).to(device)
        wrapped = HierarchicalORTModule(model, memory_budget="min", exact=True)
        return max(peak_of_step(wrapped, torch.randn(8192, 16, device=device)) for _ in range(3))

    assert smallest(breaks=True) <= 1.25 * smallest(breaks=False)


def test_a_write_that_counts_no_version_is_not_lost_by_checkpointing():
    def layer(m, x):
        h = m.up(x)
        h.detach().numpy()[:, 0] = 1
        g = h.sin()
        torch._dynamo.graph_break()
        return m.down(g.cos())

    parts = [Net(layer, up=nn.Linear(16, 16), down=nn.Linear(16, 16)) for _ in range(3)]
    twins = Twins(nn.Sequential(*parts), whole=False, memory_budget="min")
    for _ in range(2):
        twins.step(torch.randn(8192, 16))


def broken_language_model():
    model = language_model()
    model.trunk[1].register_forward_hook(lambda *_: torch._dynamo.graph_break())
    return model


def test_the_head_after_a_break_is_chunked_from_the_first_step():
    twins = Twins(broken_language_model(), whole=False, exact=False, memory_budget="min")
    ids, labels = tokens(rows=8)
    with profile_memory() as profile:
        twins.wrapped(ids, labels)[0].backward()
    assert twins.report.chunked_regions == 1
    assert profile.peak_bytes < logits_bytes(ids) / 4
    twins.step(ids, labels, loss=lambda output: output[0] + output[1].logsumexp(-1).mean())


@pytest.mark.parametrize("kind", ["split", "recorded"])
def test_each_point_of_the_curve_is_a_budget_that_works(kind):
    model, x = build(kind, "cpu"), torch.randn(1024, WIDTH)
    wrapped = ORTModule(model, memory_budget="min")
    peak_of_step(wrapped, x)
    curve = wrapped.memory_curve(3)
    assert len(curve) == 3 and curve[0].seconds > curve[-1].seconds
    for point in curve:
        wrapped = ORTModule(model, memory_budget=point.peak_bytes)
        assert max(peak_of_step(wrapped, x) for _ in range(3)) <= point.peak_bytes


@pytest.mark.parametrize("kind", ["split", "recorded"])
def test_a_saved_plan_gives_the_same_step_without_a_budget(kind, tmp_path, caplog):
    model, x = build(kind, "cpu"), torch.randn(1024, WIDTH)
    wrapped = ORTModule(model, memory_budget=int(0.6 * peak_of_step(model, x)))
    peak = [peak_of_step(wrapped, x) for _ in range(3)][-1]
    wrapped.save_plan(tmp_path / "plan.json")
    assert json.loads((tmp_path / "plan.json").read_text())["version"] == 2
    again = ORTModule(model, plan=tmp_path / "plan.json", memory_budget=None)
    assert [peak_of_step(again, x) for _ in range(2)][-1] == pytest.approx(peak, rel=0.02)
    assert again.memory_report().recomputed == wrapped.memory_report().recomputed
    with pytest.raises(LowtideError, match="no one graph"):
        again.export(tmp_path / "model.onnx")


def test_ragged_lengths_keep_the_budget():
    model = build("split", "cpu")
    budget = peak_of_step(model, torch.randn(1024, WIDTH)) // 2
    wrapped = ORTModule(model, memory_budget=budget)
    for rows in (600, 1024, 300, 900, 1000, 1024, 700, 64):
        assert peak_of_step(wrapped, torch.randn(rows, WIDTH)) <= budget
    unlimited = ORTModule(model, memory_budget="1GiB")
    for _ in range(2):
        peak_of_step(unlimited, torch.randn(64, WIDTH))
    assert wrapped.memory_report().recomputed == unlimited.memory_report().recomputed


def scan(model, x):
    x = model.inner(x)
    state, states = torch.zeros_like(x[:8]), []
    for turn in range(x.size(0) // 8):
        state = torch.tanh(state + x[8 * turn : 8 * turn + 8])
        states.append(state)
    return torch.cat(states)


@pytest.mark.parametrize("in_layers", [False, True])
def test_a_loop_over_a_changing_size_is_not_captured_for_each_length(in_layers):
    scans = [Net(scan, inner=mlp(1, WIDTH)) for _ in range(3)]
    model = nn.Sequential(*scans) if in_layers else scans[0]
    wrapped, counts = ORTModule(copy.deepcopy(model), memory_budget="min"), []
    for turns in range(3, 12):
        x = torch.randn(8 * turns, WIDTH)
        for module in (model, wrapped):
            torch.manual_seed(turns)
            module(x).square().sum().backward()
        counts.append(wrapped.memory_report().captures)
    assert counts[3] == counts[-1]
    assert "the length of a loop" in wrapped.memory_report().fallbacks[0]
    for ours, theirs in zip(wrapped.parameters(), model.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-4, atol=1e-4)


def test_a_budget_that_only_backward_exceeds_is_refused_before_the_optimizer_steps():
    model, x = build("split", "cpu"), torch.randn(1024, WIDTH)
    with pytest.raises(BudgetError) as first:
        ORTModule(model, memory_budget=1000)(x)
    state = [*map(torch.clone, model.buffers()), torch.get_rng_state()]
    with pytest.raises(BudgetError, match="iB") as second:
        ORTModule(model, memory_budget=int(0.95 * first.value.minimum_bytes))(x).backward()
    assert second.value.minimum_bytes == pytest.approx(first.value.minimum_bytes, rel=0.02)
    assert_same([*model.buffers(), torch.get_rng_state()], state)


@pytest.mark.parametrize("kind", KINDS)
def test_a_call_without_a_backward_leaves_nothing_behind(kind):
    model = build(kind, "cpu")
    wrapped, x = ORTModule(model, memory_budget="min"), torch.randn(4096, WIDTH)
    wrapped(x)
    alive = [weakref.ref(item) for item in (model, next(model.parameters()), x)]
    del model, wrapped, x
    gc.collect()
    assert not any(reference() is not None for reference in alive)


def test_random_branches_step_down_instead_of_capturing_for_ever():
    def body(m, x):
        for layer in m.layers:
            x = x + layer(x) if torch.rand(()) < 0.5 else x * m.layers[0][0].weight
        return x

    twins = Twins(Net(body, layers=mlp(7)), whole=False)
    for _ in range(14):
        twins.step(torch.randn(4, 16))
    assert "a new graph for nearly every call" in twins.report.fallbacks[0]


def test_an_unseen_write_keeps_the_stretchs_activations():
    def layer(m, x):
        _ = locals()
        h = m.inner(x).neg()
        with torch._C._DisableTorchDispatch():
            h.detach().numpy()[:, 0] = 1
        return h.sin().cos()

    twins = Twins(nn.Sequential(*[Net(layer, inner=mlp(1)) for _ in range(2)]), memory_budget="min")
    twins.both(lambda model: model(torch.ones(64, 16)).sum().backward())
    assert any("gave other values" in reason for reason in twins.report.fallbacks)


@pytest.mark.parametrize("kind", ["split", "recorded"])
def test_a_change_before_backward_is_an_error_in_a_segment_too(kind):
    model = ORTModule(build(kind, "cpu"), memory_budget="min")
    loss = model(torch.randn(64, WIDTH))
    for weight in model.parameters():
        weight.data.add_(1)
    with pytest.raises(LowtideError, match="modified by an inplace operation"):
        loss.backward()


def test_what_the_caller_allocates_and_frees_is_not_the_models():
    model = ORTModule(build("graphs", "cpu"), memory_budget="1MiB")
    for _ in range(3):
        loss = model(torch.randn(64, WIDTH))
        torch.zeros(4 << 20)
        loss.backward()
    assert model.memory_report().predicted_peak_bytes < 1 << 20


@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.cuda_slice
def test_out_of_memory_makes_later_calls_keep_less(phase, device, caplog):
    model, x = build("graphs", device), torch.randn(1024, WIDTH, device=device)
    wrapped = HierarchicalORTModule(model)
    unlimited = [peak_of_step(wrapped, x) for _ in range(3)][-1]

    def exhaust(*_):
        torch.empty(1 << 50, dtype=torch.uint8, device=device)

    if phase == "forward":
        hook = model.layers[-1].register_forward_hook(exhaust)
    else:
        hook = model.layers[0][1].weight.register_post_accumulate_grad_hook(exhaust)
    model.zero_grad()
    with hook, pytest.raises(RuntimeError, match="allocate"):
        wrapped(x).backward()
    fixed = product_bytes(device)
    estimated, measured = (peak_of_step(wrapped, x) - fixed for _ in range(2))
    assert estimated <= 0.81 * (unlimited - fixed) and measured <= 0.8 * (unlimited - fixed)
    assert "memory ran out" in caplog.text


def test_layers_fuse_and_say_that_they_count_occurrences_apart(caplog):
    rule = {"action": "recompute", "module": "layers.1", "op": "gelu", "occurrence": 0}
    model = HierarchicalORTModule(build("graphs", "cpu"), plan={"version": 1, "rules": [rule]})
    model(torch.randn(64, WIDTH)).backward()
    assert model.memory_report().fused_kernels >= 8
    (message,) = (record.message for record in caplog.records if record.name == "lowtide")
    assert "counted anew in each segment" in message


def test_stepping_in_backward_lets_layers_fit_below_their_gradients():
    model = Net(lambda m, x: m.layers(x).square().mean(), layers=mlp(8, 128))
    budget = sum(weight.nbytes for weight in model.parameters()) // 2
    wrapped = HierarchicalORTModule(model, memory_budget=budget)
    optimizer = torch.optim.SGD(model.parameters())
    wrapped.step_in_backward(optimizer)
    for _ in range(2):
        assert peak_of_step(wrapped, torch.randn(8, 128)) <= budget
        optimizer.step()


def test_a_scan_over_many_tokens_is_left_to_python():
    def scan(m, x):
        state = m.inner(x)
        for place in range(len(x)):
            state = state * 0.99 + x[place]
        return state[range(len(x)), 0].sum()

    twins = Twins(Net(scan, inner=mlp(1)), whole=False, memory_budget="min")
    twins.step(torch.randn(300, 16))
    (reason,) = twins.report.fallbacks
    assert "more than 256 turns" in reason
