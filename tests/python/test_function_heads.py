"""An autograd.Function that holds a head runs in chunks of rows, where that is shown to be safe."""

import types

import pytest
import torch
from torch import nn

from heads import VOCABULARY, WIDTH, assert_close_gradients, logits_bytes, peak_of, tokens
from lowtide import BudgetError, ORTModule
from twins import Net, Twins, mlp


def head(change=lambda scores: scores, change_gradient=lambda found: found, saves_scores=False):
    class LogProbabilities(torch.autograd.Function):
        @staticmethod
        def forward(ctx, hidden, weight, labels):
            scores = hidden @ weight.T
            totals = scores.logsumexp(-1, keepdim=True)
            ctx.save_for_backward(hidden, weight, labels, totals, scores if saves_scores else None)
            ctx.shape, best = scores.shape, scores.argmax(-1)
            ctx.mark_non_differentiable(best)
            return change((scores.gather(-1, labels[..., None]) - totals)[..., 0]), best, None

        @staticmethod
        def backward(ctx, gradient, *_):
            hidden, weight, labels, totals, scores = ctx.saved_tensors
            scores = hidden @ weight.T if scores is None else scores
            found = -(scores - totals).exp().view(ctx.shape)
            found.scatter_add_(-1, labels[..., None], torch.ones_like(totals))
            found = found * gradient[..., None]
            for_weight = found.flatten(0, -2).T @ hidden.flatten(0, -2)
            return change_gradient(found @ weight), for_weight, None

    return LogProbabilities


def model_with(function, flattens=True):
    def body(m, ids, labels):
        hidden = m.backbone(ids)
        if flattens:
            hidden, labels = hidden.flatten(0, 1), labels.flatten()
        values, best, _ = function.apply(hidden, m.head.weight, labels)
        return -values.mean(), best

    backbone = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), mlp(1, dropout=0))
    return Net(body, backbone=backbone, head=nn.Linear(WIDTH, VOCABULARY, bias=False))


def step_on(*batch):
    def step(model):
        model.zero_grad()
        output = model(*batch)
        output[0].backward()
        return output

    return step


@pytest.mark.parametrize("saves_scores", [False, True])
@pytest.mark.parametrize("flattens", [True, False])
def test_each_step_needs_only_chunks(flattens, saves_scores):
    model = model_with(head(saves_scores=saves_scores), flattens)
    twins = Twins(model, exact=False, memory_budget="min")
    for length in (512, 601, 555):
        ids, labels = tokens(3, length, ignored=0)
        assert peak_of(twins.wrapped, step_on(ids, labels)) < logits_bytes(ids) / 3
        twins.both(step_on(ids, labels))
        assert_close_gradients(twins)
    twins.assert_native(6)


UNSAFE = {
    "a mean inside": head(lambda values: values / len(values)),
    "a running sum": head(lambda values: values.cumsum(0)),
    "a clip that a sample does not reach": head(lambda v: v * (400 / v.norm()).clamp(max=1)),
    "the same in backward": head(change_gradient=lambda g: g * (50 / g.norm()).clamp(max=1)),
    "noise": head(lambda values: values + torch.rand_like(values)),
    "an effect": head(lambda values: print("called") or values),
}


@pytest.mark.parametrize("name", UNSAFE)
def test_one_that_does_not_keep_rows_apart_runs_whole(name, capsys):
    twins = Twins(model_with(UNSAFE[name]), exact=False, memory_budget="min")
    ids, labels = tokens(8, 512, ignored=0)
    twins.both(lambda m: (m(ids, labels)[0] * 1e6).backward())
    assert_close_gradients(twins)
    assert capsys.readouterr().out.count("called") == 2 * (name == "an effect")
    assert peak_of(twins.wrapped, step_on(ids, labels)) > logits_bytes(ids)


@pytest.mark.parametrize("budget", ["30%", "2MiB", "6MiB"])
def test_it_meets_budgets(budget):
    model, batch = ORTModule(model_with(head()), memory_budget=budget), tokens(3, 512, ignored=0)
    peaks = [peak_of(model, step_on(*batch)) for _ in range(3)]
    # A share is one of what the undivided step takes, which only a run of it can show.
    assert max(peaks[budget.endswith("%") :]) <= model.memory_report().budget_bytes


def test_the_minimum_that_an_error_names_works():
    batch = tokens(3, 512, ignored=0)
    with pytest.raises(BudgetError) as raised:
        ORTModule(model_with(head()), memory_budget=1000)(*batch)
    assert raised.value.minimum_bytes < logits_bytes(batch[0]) / 3
    ORTModule(model_with(head()), memory_budget=raised.value.minimum_bytes)(*batch)[0].backward()


def test_one_in_a_trainers_own_forward_is_chunked_too():
    function, (ids, labels) = head(), tokens(3, 512, ignored=0)
    twins = Twins(model_with(function), exact=False, memory_budget="min")
    apply = vars(torch.autograd.Function)["apply"]

    def step(model):
        original = model.forward

        def redirected():
            model.forward = original
            return model.body(types.SimpleNamespace(**dict(model.named_children())), ids, labels)

        model.forward = redirected
        return step_on()(model)

    twins.both(step)
    assert_close_gradients(twins)
    assert peak_of(twins.wrapped, step) < logits_bytes(ids) / 3
    twins.assert_native(2)
    assert vars(torch.autograd.Function)["apply"] is apply


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, is_changed):
        ctx.save_for_backward(weight.mul_(0.5) if is_changed else weight)
        return x @ weight.T

    @staticmethod
    def backward(ctx, gradient):
        return gradient @ ctx.saved_tensors[0], None, None


@pytest.mark.parametrize("is_changed", [False, True])
@pytest.mark.parametrize("is_mapped", [False, True])
def test_a_trial_neither_copies_nor_changes_a_weight(is_mapped, is_changed):
    model = Net(
        lambda m, x: Product.apply(m.first(x), m.weight, is_changed).mean(),
        first=nn.Linear(256, 256),
    )
    values = torch.randn(8192, 256)
    model.weight = nn.Parameter(torch.from_numpy(values.numpy()) if is_mapped else values, False)
    twins, x = Twins(model, whole=False, exact=False, memory_budget="min"), torch.randn(4, 256)
    peak = peak_of(twins.wrapped, lambda m: m(x).backward())
    twins.plain(x)
    twins.both(lambda m: m.zero_grad() or m(x).backward())
    assert is_changed or peak < values.nbytes / 4
