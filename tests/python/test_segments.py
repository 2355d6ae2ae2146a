"""Models that cannot be one graph keep the budget layer by layer, and in eager blocks."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tiny_models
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
        Net(inside_a_layer, inner=mlp(1, WIDTH), norm=nn.BatchNorm1d(WIDTH),
            out=nn.Linear(WIDTH, WIDTH), average=torch.zeros(WIDTH))
        for _ in range(8)
    ]  # fmt: skip
    return Net(lambda m, x: m.layers(x).square().mean(), layers=nn.Sequential(*layers)).to(device)


def peak_of_step(model, x):
    model.zero_grad()
    with profile_memory() as profile:
        model(x).backward()
    return profile.peak_bytes


KINDS = ["graphs", "blocks", "flat"]


@pytest.mark.parametrize("budget", ["auto", "60%", "min"])
@pytest.mark.parametrize("kind", KINDS)
def test_each_rung_gives_eagers_training(kind, budget, device):
    twins = Twins(build(kind, device), memory_budget=budget)
    for rows in (256, 256, 200):
        x = torch.randn(rows, WIDTH, device=device)
        twins.both(lambda model, x=x: model(x).backward())
    report = twins.report
    assert report.native_calls == (3 if kind == "graphs" else 0)
    assert (report.recomputed_ops > 0) == (budget != "auto")
    assert all("test_segments.py:" in reason for reason in report.fallbacks)
    assert len(report.fallbacks) == (2 if kind == "blocks" else 1)


@pytest.mark.parametrize("kind", KINDS)
def test_each_rung_keeps_the_budget_and_uses_it(kind, device):
    model, x = build(kind, device), torch.randn(1024, WIDTH, device=device)
    eager = peak_of_step(model, x)
    model.zero_grad()
    state, generator = [buffer.clone() for buffer in model.buffers()], torch.get_rng_state()
    with pytest.raises(BudgetError) as refusal:
        ORTModule(model, memory_budget=1000)(x)
    assert_same([*model.buffers(), torch.get_rng_state()], [*state, generator])
    assert all(weight.grad is None for weight in model.parameters())

    minimum, fixed = refusal.value.minimum_bytes, product_bytes(device)
    assert minimum - fixed < 0.55 * (eager - fixed)
    for budget in (minimum, (minimum + eager) // 2):
        wrapped = ORTModule(model, memory_budget=budget)
        peaks = [peak_of_step(wrapped, x) for _ in range(3)]
        assert 0.8 * (budget - fixed) + 0.97 * fixed < max(peaks) <= budget
        assert wrapped.memory_report().predicted_peak_bytes == pytest.approx(peaks[-1], rel=0.03)


def test_the_second_rung_by_name(device):
    twins = Twins(tiny_models.build("llama", device))
    twins.wrapped = HierarchicalORTModule(twins.wrapped, memory_opt_level=1, exact=True)
    twins.step(**tiny_models.batch("llama", device))
    paths = {path for path, _, _ in twins.report.recomputed}
    assert {"model.layers.0.mlp", "model.layers.1.mlp"} <= paths
    assert twins.report.captures == 2
    with pytest.raises(LowtideError, match="layer by layer"):
        twins.wrapped.save_plan("unused.json")


def test_random_branches_step_down_instead_of_capturing_for_ever():
    def body(m, x):
        for layer in m.layers:
            x = x + layer(x) if torch.rand(()) < 0.5 else x * m.layers[0][0].weight
        return x

    twins = Twins(Net(body, layers=mlp(7)), whole=False)
    for _ in range(14):
        twins.step(torch.randn(4, 16))
    assert "a new graph for nearly every call" in twins.report.fallbacks[0]


def test_an_unseen_write_keeps_the_blocks_activations():
    def layer(m, x):
        h = m.inner(x)
        with torch._C._DisableTorchDispatch():
            h.detach().numpy()[:, 0] = 1
        return h.sin().cos()

    twins = Twins(nn.Sequential(*[Net(layer, inner=mlp(1)) for _ in range(2)]), memory_budget="min")
    twins.both(lambda model: model(torch.ones(64, 16)).sum().backward())
    assert any("gave other values" in reason for reason in twins.report.fallbacks)


def test_a_change_before_backward_is_an_error_in_a_block_too():
    model = ORTModule(build("blocks", "cpu"), memory_budget="min")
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
    roomy = [peak_of_step(wrapped, x) for _ in range(3)][-1]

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
    assert estimated <= 0.81 * (roomy - fixed) and measured <= 0.8 * (roomy - fixed)
    assert "memory ran out" in caplog.text


def test_layers_fuse_and_say_that_they_count_occurrences_apart(caplog):
    rule = {"action": "recompute", "module": "layers.1", "op": "gelu", "occurrence": 0}
    model = HierarchicalORTModule(build("graphs", "cpu"), plan={"version": 1, "rules": [rule]})
    model(torch.randn(64, WIDTH)).backward()
    assert model.memory_report().fused_kernels >= 8
    (message,) = (record.message for record in caplog.records if record.name == "lowtide")
    assert "counted anew in each layer" in message


def test_stepping_in_backward_lets_layers_fit_below_their_gradients():
    model = Net(lambda m, x: m.layers(x).square().mean(), layers=mlp(8, 128))
    budget = sum(weight.nbytes for weight in model.parameters()) // 2
    wrapped = HierarchicalORTModule(model, memory_budget=budget)
    optimizer = torch.optim.SGD(model.parameters())
    wrapped.step_in_backward(optimizer)
    for _ in range(2):
        assert peak_of_step(wrapped, torch.randn(8, 128)) <= budget
        optimizer.step()
