"""Attention that makes a tensor for every query and key runs a block of queries at a time."""

import copy

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

from heads import assert_close_gradients, peak_of
from lowtide import ORTModule
from twins import Net, Twins

HEADS, WIDTH = 4, 8


def distances(q, k):
    rows = torch.arange(q.size(2), device=q.device)
    return rows[:, None] - torch.arange(k.size(2), device=q.device)


def soft_cap(m, q, k, v):
    scores = (torch.einsum("bhqd,bhkd->bhqk", q, k) / 5).tanh() * 5
    return scores.masked_fill(distances(q, k) < 0, -torch.inf).softmax(-1) @ v


def alibi(m, q, k, v):
    return (q @ k.mT - m.slopes.view(-1, 1, 1) * distances(q, k).abs()).softmax(-1) @ v


def sinks(m, q, k, v):
    scores = torch.cat([q @ k.mT, m.sinks.view(1, -1, 1, 1).expand(*q.shape[:3], 1)], -1)
    scores = scores - scores.max(-1, keepdim=True).values
    return scores.softmax(-1)[..., :-1] @ v


def in_place(m, q, k, v):
    scores = q @ k.mT
    scores *= 0.3
    scores.masked_fill_(distances(q, k).abs() > 40, -30)
    return torch.einsum("bhqk,bhkd->bhqd", scores.sigmoid(), v)


def learned_scale(m, q, k, v):
    weights = (q @ k[:, :, 7:].mT * m.sinks.mean()).exp()
    return weights / (weights.sum(-1, keepdim=True) + 1) @ v[:, :, 7:]


def window(m, q, k, v):
    distance = distances(q, k)
    return functional.scaled_dot_product_attention(q, k, v, (distance >= 0) & (distance < 50))


def dropout(m, q, k, v):
    return functional.dropout((q @ k.mT).softmax(-1), 0.2) @ v


def across_queries(m, q, k, v):
    return (q @ k.mT).softmax(-1).softmax(-2) @ v


def attention(formula):
    def body(m, x):
        for layer in m.layers:
            q, k, v = (p(x).unflatten(-1, (HEADS, WIDTH)).transpose(1, 2) for p in layer)
            x = x + formula(m, q, k, v).transpose(1, 2).flatten(2)
        return x.square().mean()

    def projections():
        return nn.ModuleList(nn.Linear(HEADS * WIDTH, HEADS * WIDTH, False) for _ in range(3))

    layers = nn.ModuleList([projections(), projections()])
    return Net(body, layers=layers, slopes=torch.rand(HEADS), sinks=nn.Parameter(torch.rand(HEADS)))


def inputs(length, device="cpu"):
    return torch.randn(2, length, HEADS * WIDTH, device=device)


LINEAR = [soft_cap, alibi, sinks, learned_scale, window]
# In older releases a product is a view, and the backward of a write to a view needs it whole.
LINEAR += [in_place] * (torch.__version__ >= "2.16")


@pytest.mark.parametrize("formula", LINEAR)
def test_it_gives_eagers_gradients_at_each_length(formula, device):
    twins = Twins(attention(formula).to(device), exact=False, memory_budget="min")
    # On a GPU, a short mask is small beside the workspace of a product.
    for length in (3000, 3101, 3055) if (formula, device) == (window, "cuda") else (520, 601, 555):
        twins.step(inputs(length, device))
        assert_close_gradients(twins, 1e-4)
    assert twins.report.unchunked == []
    assert twins.report.chunked_regions == 2


@pytest.mark.parametrize("formula", LINEAR)
def test_its_memory_grows_with_the_length(formula):
    def peak(length):
        model, x = ORTModule(attention(formula), memory_budget="min"), inputs(length)
        return max(peak_of(model, lambda m: m(x).backward()) for _ in range(2))

    assert peak(2048) <= 2.2 * peak(1024)


@pytest.mark.parametrize("formula", [soft_cap, window])
def test_its_error_in_16_bits_is_near_eagers(formula):
    model, x = attention(formula).bfloat16(), inputs(1024).bfloat16()

    def gradients(m, x):
        m(x).backward()
        return [weight.grad.double() for weight in m.layers.parameters()]

    exact = gradients(copy.deepcopy(model).double(), x.double())
    eager = gradients(copy.deepcopy(model), x)
    wrapper = ORTModule(model, memory_budget="min")
    for ours, theirs, true in zip(gradients(wrapper, x), eager, exact, strict=True):
        assert (ours - true).norm() <= 1.5 * (theirs - true).norm()
    assert wrapper.memory_report().chunked_regions == 2


def test_dropout_draws_eagers_numbers():
    twins = Twins(attention(dropout), exact=False, memory_budget="min")
    twins.step(inputs(512))
    assert_close_gradients(twins, 1e-4)
    assert twins.report.chunked_regions == 2


def test_the_report_names_the_op_that_mixes_queries():
    twins = Twins(attention(across_queries), exact=False, memory_budget="min")
    twins.step(inputs(256))
    assert twins.report.chunked_regions == 0
    assert "_softmax" in twins.report.unchunked[0]
    assert "not known to treat queries independently" in str(twins.report)


def test_a_saved_plan_has_the_same_blocks(tmp_path):
    x, first = inputs(512), ORTModule(attention(soft_cap), memory_budget="min")
    first(x).backward()
    first.save_plan(tmp_path / "plan.json")
    twins = Twins(attention(soft_cap), exact=False, plan=tmp_path / "plan.json")
    twins.step(x)
    assert twins.report.chunked_regions == 2


SMALL = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = SMALL | {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
CONFIGS = {
    "gemma2": DECODER | {"sliding_window": 64, "attn_implementation": "eager"},
    "bloom": SMALL,
    "mistral": DECODER | {"sliding_window": 64},
    "gpt_oss": DECODER | {"num_local_experts": 2, "num_experts_per_tok": 1},
}


@pytest.mark.parametrize("name", CONFIGS)
def test_transformers_models_with_padding(name):
    config = transformers.AutoConfig.for_model(name, **CONFIGS[name], use_cache=False)
    model = transformers.AutoModelForCausalLM.from_config(config).train()
    twins = Twins(model, exact=False, memory_budget="min")
    ids, mask = torch.randint(64, (2, 1024)), torch.ones(2, 1024, dtype=torch.long)
    mask[0, 900:] = 0
    twins.both(lambda m: m(input_ids=ids, attention_mask=mask, labels=ids).loss.backward())
    assert twins.report.chunked_regions >= 2
    assert twins.report.predicted_peak_bytes < twins.report.unoptimized_peak_bytes / 3


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


def test_the_way_to_a_functions_trial_makes_no_scores():
    model, x = attention(lambda *given: Doubled.apply(soft_cap(*given))), inputs(2048)
    twins = Twins(model, exact=False, memory_budget="min")
    assert peak_of(twins.wrapped, lambda m: m(x).backward()) < 4 * 2 * HEADS * 2048**2 / 4
    twins.step(x)
