"""Logits that chunking has removed are still there for whoever reads them."""

import copy
import gc
import io
import weakref

import pytest
import torch
from torch.nn import functional

from heads import (
    VOCABULARY,
    assert_close_gradients,
    language_model,
    logits_bytes,
    peak_of,
    tokens,
)
from lowtide import LowtideError, ORTModule
from twins import Twins, assert_same


@pytest.fixture(scope="module")
def pair():
    torch.manual_seed(0)
    twins = Twins(language_model(bias=True), exact=False, memory_budget="min")
    return twins, tokens(4, 256)


def both_logits(pair, labelled=True):
    twins, (ids, labels) = pair
    models = twins.wrapped, twins.plain
    found = [model(ids, labels)[1] if labelled else model(ids) for model in models]
    assert type(found[0]) is not torch.Tensor
    return found


def entropy(logits):
    parts = [
        functional.log_softmax(part, dim=-1) for part in logits.reshape(-1, VOCABULARY).split(100)
    ]
    return torch.cat([-(part.exp() * part).sum(-1) for part in parts])


def picked(logits, labels):
    return logits.gather(-1, labels.clamp(min=0).unsqueeze(-1)).squeeze(-1)


CHUNKWISE = {
    "accuracy": lambda z, y: z[..., :-1, :].contiguous().argmax(dim=-1) == y[..., 1:],
    "last position": lambda z, y: z[:, -1].clone() + torch.zeros(4, VOCABULARY),
    "one score": lambda z, y: z[:, -1, 7] + z[1, 2, 3] + z[0, 5, :9].sum(),
    "fewer words": lambda z, y: z[..., :900].max(-1),
    "top": lambda z, y: z.float().topk(3),
    "log-probabilities": lambda z, y: picked((z / 0.7).log_softmax(-1), y),
    "row by row": lambda z, y: picked(z, y) - torch.stack([torch.logsumexp(r, dim=-1) for r in z]),
    "entropy": lambda z, y: entropy(z),
    "masked mean": lambda z, y: z[:2][y[:2] >= 0].mean(),
    "repeated rows": lambda z, y: z[torch.tensor([1, 1, 0])].logsumexp(2),
    "no rows": lambda z, y: z[y > VOCABULARY].detach().new_zeros(1) + z[:, 3].amax(-1),
    "per-row factor": lambda z, y: (z * (y >= 0).unsqueeze(-1) + torch.ones(VOCABULARY)).mean(-1),
    "cast": lambda z, y: z.double().to("cpu").softmax(-1).amax(-1),
    "loss": lambda z, y: functional.cross_entropy(
        z.view(-1, VOCABULARY), y.view(-1), label_smoothing=0.1
    ),
    "weighted loss": lambda z, y: functional.nll_loss(
        z.log_softmax(-1).flatten(0, 1), y.flatten(), torch.linspace(1, 2, VOCABULARY)
    ),
    "detached": lambda z, y: (z - z.detach()).sum(-1) + z.data.amax(-1),
    "transposed": lambda z, y: z.transpose(0, 1).unsqueeze(0).amin(-1),
}


@pytest.mark.parametrize("name", CHUNKWISE)
def test_what_trainers_compute_needs_only_chunks(name, pair):
    twins, (ids, labels) = pair

    def action(model):
        model.zero_grad()
        result = CHUNKWISE[name](model(ids), labels)
        values = result[0] if isinstance(result, tuple) else result
        if values.requires_grad:
            values.square().mean().backward()
        return result

    twins.both(action)
    assert twins.report.chunked_regions == 1
    assert_close_gradients(twins, 1e-4)
    assert peak_of(twins.wrapped, action) < logits_bytes(ids) / 3


def saved(tensor):
    file = io.BytesIO()
    torch.save(tensor.detach(), file)
    return torch.load(io.BytesIO(file.getvalue()))


def changed_through_a_view(z):
    view, earlier_copy = z[:, 1:], z * 1
    view.mul_(2)
    z[0, 0] = 5
    return z + earlier_copy, view[0, :3] + 0


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z):
        return z.clone()

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


WHOLE = {
    "product": lambda z: z @ torch.ones(4, VOCABULARY, 2),
    "across rows": lambda z: z.softmax(1) + z.mT.mT,
    "numpy": lambda z: torch.from_numpy(z.detach().numpy()),
    "list": lambda z: torch.tensor(z[0, :2].tolist()),
    "bits": lambda z: z.detach().double().view(torch.int64).sign().float().mean(),
    "saved": saved,
    "copied": lambda z: copy.deepcopy(z.detach()),
    "joined": lambda z: torch.cat([z, z.flatten().view_as(z)]),
    "in place": changed_through_a_view,
    "function": lambda z: Doubled.apply(z).logsumexp(-1),
    "read first without gradients": lambda z: (torch.no_grad()(torch.median)(z), z.median())[::-1],
}


@pytest.mark.parametrize("name", WHOLE)
def test_any_other_use_gives_eagers_values_and_gradients(name, pair):
    twins, batch = pair

    def action(model):
        model.zero_grad()
        loss, logits = model(*batch)
        result = WHOLE[name](logits)
        (loss + (result[0] if isinstance(result, tuple) else result).square().mean()).backward()
        return result

    twins.both(action)
    assert_close_gradients(twins, 1e-4)


def test_questions_about_it_compute_nothing(pair):
    ours, eagers = both_logits(pair)
    for name in ("shape", "dtype", "device", "requires_grad", "is_leaf", "ndim"):
        assert getattr(ours, name) == getattr(eagers, name)
    assert peak_of(pair[0].wrapped, lambda _: (len(ours), ours.size(-1), ours.float())) < 1024
    assert repr(ours.detach()).startswith("tensor([[[")


@pytest.mark.parametrize("fused", [False, True])
def test_it_outlasts_an_optimizers_steps(fused, device):
    model, batch = language_model(bias=True).to(device), tokens(device=device)
    expected = model(*batch)[1].detach()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, fused=fused)
    loss, logits = ORTModule(model, memory_budget="min")(*batch)
    assert type(logits) is not torch.Tensor
    loss.backward()
    optimizer.step()
    optimizer.step()
    assert_same(logits.detach(), expected, exact=False)


CHANGES = {
    "in place": lambda w: torch.no_grad()(w.mul_)(2),
    "one element of .data": lambda w: w.data[3, 5].add_(1e-6),
    "the last element": lambda w: w.data[-1, -1].add_(1e-6),
    "two rows swapped": lambda w: w.data[:2].copy_(w.data[:2].flip(0)),
}


@pytest.mark.parametrize("name", CHANGES)
def test_any_other_change_to_a_weight_is_an_error(name):
    model = language_model()
    wrapped = ORTModule(model, memory_budget="min")
    optimizer = torch.optim.SGD(model.parameters())
    for then_step in (False, True):
        logits = wrapped(*tokens())[1]
        CHANGES[name](model.head.weight)
        if then_step:
            optimizer.step()
        with pytest.raises(LowtideError, match=r"head\.weight has been modified"):
            logits.argmax(-1)


@pytest.mark.parametrize("labelled", [False, True])
def test_its_gradient_can_be_watched(labelled):
    twins, (ids, labels) = Twins(language_model(), False, False, memory_budget="min"), tokens()

    def step(model):
        loss, logits = model(ids, labels) if labelled else (0, model(ids))
        loss, seen = loss + logits[:, 1:].logsumexp(-1).mean(), []
        loss = loss + logits.median()  # This builds it.
        logits.register_hook(lambda gradient: seen.append(gradient * 1000) or gradient * 2)
        logits.retain_grad()
        (direct,) = torch.autograd.grad(loss, logits, retain_graph=True)
        loss.backward()
        return seen, direct * 1000, logits.grad * 1000

    twins.both(step)
    assert_close_gradients(twins)
    assert twins.report.chunked_regions > 0


def test_building_it_past_the_budget_is_reported(caplog):
    ids, labels = tokens()
    wrapped = ORTModule(language_model(), memory_budget=logits_bytes(ids) // 2)
    for build in (False, True):
        loss, logits = wrapped(ids, labels)
        _ = logits.median() if build else logits.argmax(-1)
        loss.backward()
        assert wrapped.memory_report().fallbacks == []
        assert ("more than its budget" in caplog.text) == build


def test_a_kept_loss_keeps_nothing_of_it(pair):
    gc.disable()
    try:
        logits = both_logits(pair, labelled=False)[0]
        output = weakref.ref(logits._rows.outputs[0])
        loss = logits[:, 1:].logsumexp(-1).mean() + logits.median()
        loss.backward()
        del logits
        assert output() is None
    finally:
        gc.enable()
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def test_trls_functions_keep_the_saving(pair):
    utils = pytest.importorskip("trl.trainer.utils")
    twins, (ids, _) = pair

    def action(model):
        model.zero_grad()
        logits = model(ids)[:, :-1]
        scores = utils.selective_log_softmax(logits, ids[:, 1:])
        with torch.no_grad():
            spread = utils.entropy_from_logits(logits)
        scores.mean().backward()
        return scores, spread

    twins.both(action)
    assert_close_gradients(twins, 1e-4)
    assert peak_of(twins.wrapped, action) < logits_bytes(ids) / 3
