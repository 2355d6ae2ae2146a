import copy
import gc
from functools import partial

import pytest
import torch
from torch import nn, optim

from lowtide import BudgetError, HierarchicalORTModule, LowtideError, ORTModule, profile_memory
from twins import EVERYTHING, Net, Twins, mlp, product_bytes, total_loss

OPTIMIZERS = {
    "sgd": partial(optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.1),
    "adam": partial(optim.Adam, weight_decay=0.1),
    "fused adamw": partial(optim.AdamW, lr=0.1, fused=True),
    "adagrad": optim.Adagrad,
}


def train(twins, make_optimizer, x, steps=3):
    """The same loop on both, of which only the wrapper steps in backward."""
    loops = {}
    for model in (twins.plain, twins.wrapped):
        optimizer = make_optimizer(model.parameters())
        loops[model] = optimizer, optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    twins.wrapped.step_in_backward(loops[twins.wrapped][0])

    def action(model):
        optimizer, scheduler = loops[model]
        before = [weight.clone() for weight in model.parameters()]
        total_loss(model(x)).backward()
        has_moved = not all(map(torch.equal, before, model.parameters()))
        assert has_moved == (model is twins.wrapped)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        state = optimizer.state_dict()["state"]
        return [state[index] for index in sorted(state)]

    for _ in range(steps):
        twins.both(action)
    twins.assert_native(steps)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_training_equals_ordinary_steps(device, name):
    twins = Twins(mlp().to(device), memory_budget="min")
    train(twins, OPTIMIZERS[name], torch.randn(64, 16, device=device))
    assert twins.report.recomputed_ops > 0


def test_layer_by_layer():
    twins = Twins(mlp(), whole=False)
    twins.wrapped = HierarchicalORTModule(twins.wrapped.module, exact=True, memory_budget="min")
    train(twins, OPTIMIZERS["fused adamw"], torch.randn(64, 16))


@pytest.mark.parametrize("plan", [None, EVERYTHING], ids=["kept", "recomputed"])
def test_a_weight_is_not_stepped_before_its_last_read(device, plan):
    def body(self, x):
        early = self.first(x).sin() @ self.last.weight.detach()
        return self.last(self.first(early.sin()).sin())

    inner = Net(body, first=nn.Linear(16, 16), last=nn.Linear(16, 16), unused=nn.Linear(2, 2))
    twins = Twins(nn.Sequential(inner).to(device), plan=plan)
    train(twins, OPTIMIZERS["fused adamw"], torch.randn(8, 16, device=device))


@pytest.mark.parametrize("name", ["adam", "fused adamw"])
@pytest.mark.cuda_slice
def test_the_planner_knows_that_gradients_are_freed(device, name):
    layers = nn.Sequential(*(m for _ in range(12) for m in (nn.Linear(128, 128), nn.Tanh())))
    model = Net(lambda self, x: self.layers(x).sum(), layers=layers).to(device)
    x = torch.randn(32, 128, device=device)
    budget = sum(weight.nbytes for weight in model.parameters()) // 2 + product_bytes(device)
    wrapper = ORTModule(model, memory_budget=budget)
    with pytest.raises(BudgetError):
        wrapper(x)
    optimizer = OPTIMIZERS[name](wrapper.parameters())
    stepper = wrapper.step_in_backward(optimizer)
    for _ in range(2):  # The first step also makes the optimizer's state.
        with profile_memory(device) as profile:
            wrapper(x).backward()
        optimizer.step()
    predicted = wrapper.memory_report().predicted_peak_bytes
    assert 0.9 * predicted <= profile.peak_bytes <= predicted <= budget
    assert wrapper.memory_curve()[0].peak_bytes <= budget
    stepper.remove()
    with pytest.raises(BudgetError):
        wrapper(x)


def stepping():
    wrapper = ORTModule(mlp(1))
    optimizer = optim.SGD(wrapper.parameters(), lr=0.1)
    wrapper.step_in_backward(optimizer)
    return wrapper, optimizer, torch.randn(4, 16)


def test_it_refuses_what_needs_the_gradients():
    wrapper, optimizer, x = stepping()
    loss = total_loss(wrapper(x))
    loss.backward(retain_graph=True)
    weights = copy.deepcopy(wrapper.state_dict())
    with pytest.raises(LowtideError, match="clipping"):
        nn.utils.clip_grad_norm_(wrapper.parameters(), 1.0)
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(loss)
    with pytest.raises(LowtideError, match="GradScaler"):
        scaler.step(optimizer)
    with pytest.raises(LowtideError, match="cannot accumulate"):
        wrapper(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    optimizer.step()
    with torch.autocast("cpu", torch.float16), pytest.raises(LowtideError, match="float16"):
        wrapper(x)
    torch.testing.assert_close(wrapper.state_dict(), weights, rtol=0, atol=0)
    total_loss(wrapper(x)).backward()
    assert not torch.equal(wrapper[0][1].weight, weights["0.1.weight"])


def test_it_refuses_optimizers_and_jobs_that_it_cannot_serve(monkeypatch):
    class Custom(optim.SGD):
        pass

    wrapper = ORTModule(mlp(1))
    weights = list(wrapper.parameters())
    for optimizers, cause in (
        ([optim.LBFGS(weights)], "all gradients at once"),
        ([Custom(weights)], "assume_independent"),
        ([optim.SGD(weights, differentiable=True)], "differentiable"),
        ([optim.SGD(mlp(1).parameters())], "none of the model's"),
        ([optim.SGD(weights), optim.SGD(weights[:1])], "0.0.weight would be stepped twice"),
    ):
        with pytest.raises(LowtideError, match=cause):
            wrapper.step_in_backward(*optimizers)
    with pytest.raises(TypeError, match="Optimizer"):
        wrapper.step_in_backward(weights)
    total_loss(wrapper(torch.randn(4, 16))).backward()
    assert all(type(weight.grad) is torch.Tensor for weight in weights)

    wrapper.step_in_backward(Custom(weights), assume_independent=True)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    with pytest.raises(LowtideError, match="distributed"):
        wrapper(torch.randn(4, 16))


def test_closures_two_calls_two_optimizers_and_a_late_group():
    twins = Twins(mlp(2))
    x = torch.randn(8, 16)
    optimizers = {}
    for model in (twins.plain, twins.wrapped):
        matrices = [weight for weight in model[0].parameters() if weight.dim() == 2]
        vectors = [weight for weight in model[0].parameters() if weight.dim() == 1]
        optimizers[model] = optim.AdamW(vectors), optim.Muon(matrices)
    twins.wrapped.step_in_backward(*optimizers[twins.wrapped])

    def action(model):
        adamw, muon = optimizers[model]
        adamw.step(lambda: (total_loss(model(x)) + total_loss(model(2 * x))).backward())
        muon.step()
        model.zero_grad()
        if len(adamw.param_groups) == 1:
            adamw.add_param_group({"params": list(model[1].parameters()), "lr": 0.1})

    for _ in range(3):
        twins.both(action)
    twins.assert_native(6)


def test_it_ends_with_the_wrapper():
    wrapper, _, x = stepping()
    model = wrapper.module
    del wrapper
    gc.collect()
    total_loss(model(x)).backward()
    assert all(type(weight.grad) is torch.Tensor for weight in model.parameters())
