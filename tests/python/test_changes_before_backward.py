"""A tensor that changes between forward and backward gives eager's result, or is named."""

import pytest
import torch
from torch import nn

from heads import assert_close_gradients, language_model, tokens
from lowtide import HierarchicalORTModule, LowtideError, ORTModule
from twins import Net, Twins, mlp

EDITS = {
    "in place": lambda tensor: tensor.div_(0.7),
    "data": lambda tensor: tensor.data[..., 7].fill_(30),
    "a view": lambda tensor: tensor[1:].transpose(0, -1).detach().zero_(),
    "numpy": lambda tensor: tensor.detach().numpy()[-1].fill(3),
    "dlpack": lambda tensor: torch.from_dlpack(tensor.detach()).mul_(2),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("budget", ["auto", "min", None])
def test_returned_logits_may_be_edited(edit, budget):
    twins, (ids, labels) = Twins(language_model(), exact=False, memory_budget=budget), tokens()

    def step(model):
        model.zero_grad()
        loss, logits = model(ids, labels)
        EDITS[edit](logits)
        loss.backward()
        return logits.detach() + 0

    for calls in (1, 2):
        twins.both(step)
        assert_close_gradients(twins)
        twins.assert_native(calls)


@pytest.mark.parametrize("edit", EDITS)
def test_an_output_that_only_recomputation_reads_may_be_edited(edit):
    def body(m, x):
        hidden = m.first(x)
        return m.rest(hidden * 2).square().mean(), hidden

    def step(model):
        loss, hidden = model(x)
        EDITS[edit](hidden)
        loss.backward()

    x = torch.randn(8192, 16)
    twins = Twins(Net(body, first=nn.Linear(16, 16), rest=mlp()), exact=False, memory_budget="min")
    twins.both(step)
    assert twins.report.recomputed_ops > 0


def test_an_edit_to_what_eager_saves_has_eagers_effect():
    def step(model):
        output = model(x)
        output.data[5].mul_(0.5)
        model[0].weight.data[3].add_(1)
        output.sum().backward()

    x = torch.randn(64, 16, requires_grad=True)
    twins = Twins(nn.Sequential(nn.Linear(16, 16), nn.Sigmoid()), exact=False)
    twins.both(step)
    twins.assert_native(1)


@pytest.mark.cuda_slice
@pytest.mark.parametrize("kind", [ORTModule, HierarchicalORTModule])
def test_a_change_to_any_element_that_recomputation_reads_is_named(kind, device):
    model = kind(mlp().to(device), memory_budget="min")
    x, weight = torch.randn(4096, 16, device=device), model[1][1].weight
    for place in (0, 201, weight.numel() - 1):
        model.zero_grad()
        loss = model(x).sum()
        weight.data.view(-1)[place] += 1e-6
        with pytest.raises(LowtideError, match=r"1\.1\.weight"):
            loss.backward()
    model(x).sum().backward()


def test_an_eager_block_names_the_weight_too():
    def body(m, x):
        torch._dynamo.graph_break()
        return m.inner(x)

    model = ORTModule(nn.Sequential(Net(body, inner=mlp(2, 256)), mlp(1, 256)), memory_budget="min")
    loss = model(torch.randn(512, 256)).sum()
    model[0].inner[1][1].weight.data[17, 9] += 1e-6
    with pytest.raises(LowtideError, match=r"0\.inner\.1\.1\.weight"):
        loss.backward()


@pytest.mark.cuda
@pytest.mark.parametrize("kind", [ORTModule, HierarchicalORTModule])
def test_the_check_waits_for_the_device_at_most_once(kind):
    model, x = kind(mlp(4).cuda(), memory_budget="min"), torch.randn(4096, 16, device="cuda")
    for _ in range(3):
        model(x).sum().backward()
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns() as waits:
            model(x).sum().backward()
            x.cpu()  # So that there is a warning in any case.
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len([wait for wait in waits if "called a synchronizing" in str(wait.message)]) <= 2


def test_with_ample_memory_logits_outlast_a_hand_written_update():
    twins, batch = Twins(language_model(), exact=False), tokens(4, 512, ignored=0.95)

    def step(model):
        loss, logits = model(*batch)
        loss.backward()
        with torch.no_grad():
            for weight in model.parameters():
                weight -= weight.grad
        return logits.detach() + 0

    twins.both(step)
    twins.assert_native(1)
