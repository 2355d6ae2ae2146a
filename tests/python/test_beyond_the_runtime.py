"""What the runtime's own passes cannot do still works, with one message."""

import copy
import logging

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

from heads import language_model, tokens
from lowtide import CaptureError, HierarchicalORTModule, LowtideError, ORTModule
from twins import Net, Twins, assert_same, mlp


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return 3 * ctx.saved_tensors[0] ** 2 * gradient


def critic():
    """It has random draws, buffers that move, a Function, and an output that feeds another."""

    def body(m, x):
        hidden = m.norm(m.trunk(x))
        return Cube.apply(m.head(hidden).tanh()), hidden

    head = nn.utils.parametrizations.spectral_norm(nn.Linear(16, 4))
    return Net(body, trunk=mlp(2), norm=nn.BatchNorm1d(16), head=head)


def gradient_penalty(model, x):
    score, hidden = model(x)
    hidden.register_hook(lambda gradient: gradient * 0.5)
    other = model(x.detach() * 2)[0]
    (slope,) = torch.autograd.grad(score.sum() + hidden.sin().sum(), x, create_graph=True)
    (slope.square().sum() + score.mean() - other.mean()).backward()
    return slope, x.grad


def inner_step(model, x):
    weights = list(model.parameters())
    gradients = torch.autograd.grad(model(x)[0].square().sum(), weights, create_graph=True)
    sum(
        (gradient * weight).sum() for gradient, weight in zip(gradients, weights, strict=True)
    ).backward()


def batched(model, x):
    score = model(x)[0]
    return torch.autograd.grad(score, x, torch.randn(3, *score.shape).to(x), is_grads_batched=True)


def mapped(model, x):
    score = model(x)[0]
    pull = torch.vmap(lambda v: torch.autograd.grad(score, x, v, retain_graph=True))
    return pull(torch.randn(3, *score.shape).to(x))


def hessian_product(model, x):
    return torch.autograd.functional.hvp(lambda x: model(x)[0].sum(), x, torch.ones_like(x))


@pytest.mark.parametrize("use", [gradient_penalty, inner_step, batched, mapped, hessian_product])
@pytest.mark.parametrize("kind", [ORTModule, HierarchicalORTModule])
def test_a_backward_that_is_differentiated_or_batched(use, kind, device, caplog):
    twins = Twins(critic().to(device), exact=False)
    twins.wrapped = kind(twins.wrapped, memory_budget="min")
    for _ in range(2):
        x = torch.randn(24, 16, device=device)
        twins.both(lambda model, x=x: (model.zero_grad(), use(model, x.clone().requires_grad_())))
    assert twins.report.native_calls >= 2
    assert caplog.text.count("a backward pass ran in eager PyTorch") == 1


def test_second_order_gradients_pass_through_lazy_logits():
    twins, (ids, labels) = Twins(language_model(), exact=False, memory_budget="min"), tokens()

    def step(model):
        loss, logits = model(ids, labels)
        loss = loss + logits[:, 1:].logsumexp(-1).mean()
        gradients = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
        (1000 * sum(gradient.square().sum() for gradient in gradients)).backward()

    twins.both(step)
    assert twins.report.chunked_regions > 0


def test_a_replay_names_the_input_that_has_changed():
    model, x = ORTModule(Net(lambda m, x: m.a(x + 1), a=nn.Linear(4, 4))), torch.ones(2, 4)
    loss = model(x=x).square().sum()
    x.add_(1)
    with pytest.raises(LowtideError, match="x has been modified"):
        torch.autograd.grad(loss, model.a.weight, create_graph=True)


def per_sample_gradients(model, x):
    weights = {name: weight.detach() for name, weight in model.named_parameters()}
    loss = lambda weights, row: torch.func.functional_call(model, weights, (row,)).sum()  # noqa: E731
    return torch.vmap(torch.func.grad(loss), (None, 0))(weights, x)


def dual_numbers(model, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos()))).tangent


TRANSFORMS = {
    "per-sample gradients": per_sample_gradients,
    "jacrev": lambda model, x: torch.func.jacrev(model)(x[0]),
    "jvp": lambda model, x: torch.func.jvp(model, (x,), (x,)),
    "dual numbers": dual_numbers,
    "export": lambda model, x: torch.export.export(model, (x,), strict=False).module()(x),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform_around_the_wrapper(name):
    twins, x = Twins(mlp(1, dropout=0), whole=False, exact=False), torch.randn(4, 16)
    for _ in range(2):
        twins.both(lambda model: TRANSFORMS[name](model, x))
    assert len(twins.report.fallbacks) == 1 and "outside the budget" in twins.report.fallbacks[0]
    twins.step(x)


def test_a_transform_is_refused_where_fallback_is_disabled():
    with pytest.raises(CaptureError, match=r"torch\.func"):
        torch.vmap(ORTModule(mlp(1), fallback_policy="FALLBACK_DISABLE"))(torch.randn(4, 16))


@pytest.mark.parametrize("build", [
    lambda: nn.LazyLinear(4),
    lambda: nn.Sequential(nn.Dropout(), nn.LazyLinear(4), nn.LazyBatchNorm1d(), nn.LazyLinear(2)),
])  # fmt: skip
def test_lazy_modules_make_eagers_weights(build):
    twins, x = Twins(mlp(1), whole=False, exact=False), torch.randn(8, 16)
    twins.plain, twins.wrapped = build(), ORTModule(build(), memory_budget="min")
    twins.both(lambda model: model(x).sum().backward())
    twins.step(x)
    assert len(twins.report.fallbacks) <= 1
    assert isinstance(twins.wrapped, type(twins.plain))


def test_compiling_around_the_wrapper_leaves_it_alone():
    graphs = []

    def backend(graph, _):
        graphs.append([node.target for node in graph.graph.nodes if node.op.startswith("call")])
        return graph

    twins, x = Twins(mlp(), exact=False, memory_budget="min"), torch.randn(8, 16)
    step = torch.compile(lambda model, x: model(x).sin().sum(), backend=backend)
    expected = torch.random.fork_rng()(lambda: twins.plain(x).sin().sum())()
    assert_same(step(twins.wrapped, x), expected, exact=False)
    assert graphs == [["sin", "sum"]]
    twins.assert_native(1)


def test_an_ops_error_is_eagers_own_and_the_graph_stays(caplog):
    wrapped = ORTModule(nn.Embedding(4, 2))
    with caplog.at_level(logging.WARNING, "lowtide"), pytest.raises(IndexError) as ours:
        wrapped(torch.tensor([9]))
    with pytest.raises(IndexError) as eagers:
        copy.deepcopy(wrapped.module)(torch.tensor([9]))
    assert str(ours.value) == str(eagers.value) and not caplog.text
    wrapped(torch.tensor([1]))
    assert (wrapped.memory_report().native_calls, wrapped.memory_report().captures) == (1, 1)


def test_an_input_that_is_changed_in_place_may_share_its_memory():
    twins = Twins(Net(lambda m, a, b: m.inner(a.mul_(2) + b), inner=mlp(1)), False, False)
    twins.step(torch.randn(4, 16), torch.randn(4, 16))

    def step(model):
        rows = torch.randn(5, 16)
        return model(rows[:4], rows[1:]), rows

    twins.both(step)
    twins.step(torch.randn(4, 16), torch.randn(4, 16))
