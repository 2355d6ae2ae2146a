"""Attention that is written as separate ops runs as one fused kernel, with eager's results."""

import copy
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import tiny_models
from lowtide import ORTModule
from random_kernels import assert_within_bound
from twins import Net, Twins, assert_same, graph_text

LOWEST = torch.finfo(torch.float32).min


def kernels(wrapper):
    """The arguments of each fused forward kernel in the latest graph."""
    lines = graph_text(wrapper).splitlines()
    found = [line.partition("= aten._scaled_dot_product")[2] for line in lines]
    return [text.partition(" {")[0] for text in found if text and "_backward" not in text]


def attention(mask, after=lambda p: p, heads=(2,)):
    """`mask(scores, visible)` hides scores; `after` takes the probabilities."""

    def body(self, x, visible):
        q, k, v = (
            part(x).unflatten(-1, (*heads, -1)).movedim(1, -2) for part in (self.q, self.k, self.v)
        )
        scores = q @ k.transpose(-1, -2) / math.sqrt(8)
        return after(mask(scores, visible).softmax(-1)) @ v

    return Net(body, q=nn.Linear(16, 16), k=nn.Linear(16, 16), v=nn.Linear(16, 16))


def inputs(device, length=7):
    """Some rows of the second sequence see nothing."""
    visible = torch.rand(3, 1, length, length, device=device) > 0.3
    visible[..., 0] = True
    visible[1, :, :2] = False
    return torch.randn(3, length, 16, device=device), visible


def later(scores):
    index = torch.arange(scores.shape[-1], device=scores.device)
    return index[None, :] > index[:, None]


MASKS = {
    "none": lambda s, _: s,
    "causal by index": lambda s, _: s.masked_fill(later(s), -math.inf),
    "causal by triu": lambda s, _: s + torch.full(s.shape[-2:], LOWEST, device=s.device).triu(1),
    "added": lambda s, visible: s + torch.where(visible, 0.0, LOWEST),
    "added -inf": lambda s, visible: s + torch.where(visible, 0.0, -math.inf),
    "filled": lambda s, visible: s.masked_fill_(~visible, -1e9),
    "filled -inf": lambda s, visible: torch.where(visible, s, -math.inf),
}


@pytest.mark.parametrize("name", MASKS)
@pytest.mark.cuda_slice
def test_each_mask_gives_eagers_results_in_rows_that_see_nothing_too(name, device):
    twins = Twins(attention(MASKS[name]).to(device), exact=False)
    weights = torch.randn(8, device=device)
    for length in (7, 12) if name in ("added", "causal by index") else (7,):
        x, visible = inputs(device, length)
        twins.step(x.requires_grad_(), visible, loss=lambda y: (y * weights).nan_to_num().sum())
        (kernel,) = kernels(twins.wrapped)
        assert ("0.0, true" in kernel) == name.startswith("causal")


@pytest.mark.parametrize("frozen", ["q", "k", "v", "qk"])
def test_frozen_projections_and_heads_without_a_dimension(frozen):
    model = attention(lambda s, visible: MASKS["added"](s, visible[:, 0]), heads=())
    for name in frozen:
        getattr(model, name).requires_grad_(False)
    twins = Twins(model, exact=False)
    twins.step(*inputs("cpu"))
    assert len(kernels(twins.wrapped)) == 1


@pytest.mark.parametrize(
    "model",
    [
        attention(MASKS["none"], lambda p: F.dropout(p, 0.5)),
        attention(MASKS["none"], lambda p: p + p.detach().mean()),
        attention(lambda s, visible: s + visible.float()),
        attention(lambda s, visible: s.masked_fill(visible, -5.0)),
        attention(lambda s, visible: MASKS["added"](s, visible) * 2),
        attention(lambda s, _: s.transpose(-1, -2)),
    ],
    ids=["dropout", "other reader", "bias", "weak fill", "scaled mask", "transposed"],
)
def test_what_a_kernel_would_change_is_left(model):
    twins = Twins(model, exact=False)
    twins.step(*inputs("cpu"))
    assert not kernels(twins.wrapped)


def test_returned_probabilities_exact_and_a_forbidden_kernel_are_left():
    def body(self, x):
        probabilities = (self.q(x) @ x.mT).softmax(-1)
        return probabilities @ x, probabilities

    twins = Twins(Net(body, q=nn.Linear(16, 16)), exact=False)
    twins.step(inputs("cpu")[0])
    exact = Twins(attention(MASKS["added"]))
    exact.step(*inputs("cpu"))
    forbidden = Twins(attention(MASKS["added"]), exact=False)
    with sdpa_kernel(SDPBackend.MATH):
        forbidden.step(*inputs("cpu"))
    assert not any(kernels(item.wrapped) for item in (twins, exact, forbidden))


@pytest.mark.parametrize("shift", [0, 1])
def test_only_a_causal_mask_of_a_fused_kernel_becomes_its_flag(shift):
    def body(self, x):
        q = self.q(x).unflatten(-1, (2, -1)).transpose(1, 2)
        visible = torch.ones(7, 7, dtype=torch.bool).tril(shift)
        return F.scaled_dot_product_attention(q, q, q, visible)

    twins = Twins(Net(body, q=nn.Linear(16, 16)), exact=False)
    twins.step(inputs("cpu")[0])
    assert ("true, None" in kernels(twins.wrapped)[0]) == (shift == 0)


@pytest.mark.parametrize(
    ("name", "dtype", "padded"),
    [("llama", torch.float32, True), ("gpt2", torch.bfloat16, False)],
)
def test_eager_attention_of_transformers_keeps_the_error_bound(
    name, dtype, padded, device, monkeypatch
):
    model = tiny_models.build(name, device).to(dtype).eval()
    model.set_attn_implementation("eager")
    batch = tiny_models.batch(name, device, padded=padded)
    batch["attention_mask"] = batch["attention_mask"].flip(1) if padded else None  # On the left.
    plain, precise = copy.deepcopy(model), copy.deepcopy(model).double()
    # Llama's softmax is in float32, where float64's lowest number would be infinite.
    finfo = torch.finfo
    with monkeypatch.context() as patch:
        patch.setattr(torch, "finfo", lambda _: finfo(torch.float32))
        precise(**batch).loss.backward()
    wrapper = ORTModule(model)
    for net in (plain, wrapper):
        net(**batch).loss.backward()
    assert len(kernels(wrapper)) == 2
    assert all(("0.0, true" in kernel) != padded for kernel in kernels(wrapper))
    for ours, eager, truth in zip(*(n.parameters() for n in (model, plain, precise)), strict=True):
        allowed = 1.5 * (eager.grad - truth.grad).norm()
        allowed += 4 * torch.finfo(dtype).eps * truth.grad.norm()
        assert (ours.grad - truth.grad).norm() <= allowed


def _attention_results(model, tensors, upstream):
    given = [tensor.clone().requires_grad_() for tensor in tensors]
    output = model(*given)
    output.backward(upstream.to(output.dtype))
    return [output.detach(), *(tensor.grad for tensor in given)]


@pytest.mark.parametrize("width", [32, 64])
def test_attention_keeps_the_error_bound_at_any_size_of_scores(width, device):
    plain = Net(lambda _, q, k, v: (q @ k.mT * width**-0.5).softmax(-1) @ v)
    wrapper = ORTModule(plain)
    for score in (1, 8, 80, 300, 1e4, 1e9):
        q, k, v, upstream, shared = torch.randn(5, 1, 2, 128, width, device=device)
        shared = F.normalize(shared[:, :, :1], dim=-1) * (score * width**0.5) ** 0.5
        tensors = q + shared, k + shared, v
        truth = _attention_results(plain, [tensor.double() for tensor in tensors], upstream.abs())
        ours, eager = (_attention_results(m, tensors, upstream.abs()) for m in (wrapper, plain))
        assert_within_bound(ours, eager, truth, f"scores of {score}")
        assert bool(wrapper.memory_report().fallbacks) == (score > (100 if device == "cpu" else 10))
    assert len(kernels(wrapper)) == 1


@pytest.mark.parametrize("name", ["none", "causal by index", "added", "filled", "filled -inf"])
def test_attention_neither_hides_a_nan_nor_makes_one(name, device):
    visible = (torch.arange(12, device=device) < 9).expand(2, 1, 12, 12)
    plain = Net(lambda _, q, k, v: MASKS[name](q @ k.mT / 4, visible).softmax(-1) @ v)
    wrapper = ORTModule(plain)
    for operand, row, value in itertools.product(range(3), (2, 10), (math.inf, math.nan)):
        *tensors, upstream = torch.randn(4, 2, 2, 12, 16, device=device)
        tensors[operand][0, 1, row, 3] = value
        ours, eager = (_attention_results(m, tensors, upstream) for m in (wrapper, plain))
        assert_same(ours, eager, f"{value} in row {row} of operand {operand}", exact=False)
    assert len(kernels(wrapper)) == 1
