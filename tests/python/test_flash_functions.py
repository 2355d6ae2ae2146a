"""The stand-ins for flash-attn must be right before they can judge the runtime."""

import itertools

import pytest
import torch

from flash_functions import flash_attn_func, flash_attn_varlen_func
from flash_llama import make_llama, text_batches


def random_qkv(device, *leading, features=8):
    torch.manual_seed(0)
    return [
        torch.randn(*leading, heads, features, dtype=torch.float64, device=device).requires_grad_()
        for heads in (4, 2, 2)
    ]


def plain_attention(q, k, v, causal):
    q, k, v = (tensor.transpose(-3, -2) for tensor in (q, k, v))
    attention = torch.nn.functional.scaled_dot_product_attention
    return attention(q, k, v, is_causal=causal, enable_gqa=True).transpose(-3, -2)


def assert_same_values_and_gradients(actual, expected, inputs):
    seed = torch.randn_like(expected)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        torch.autograd.grad(actual, inputs, seed), torch.autograd.grad(expected, inputs, seed)
    )


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("features", [8, 5])
def test_dense_form_is_attention(device, causal, features):
    qkv = random_qkv(device, 2, 70, features=features)
    actual = flash_attn_func(*qkv, causal=causal)
    assert_same_values_and_gradients(actual, plain_attention(*qkv, causal), qkv)


def test_varlen_form_attends_within_each_sequence(device):
    qkv = random_qkv(device, 50)
    offsets = torch.tensor([0, 40, 40, 50], dtype=torch.int32, device=device)
    actual = flash_attn_varlen_func(*qkv, offsets, offsets, 40, 40, causal=True)
    sequences = zip(*(tensor.split([40, 10]) for tensor in qkv), strict=True)
    expected = torch.cat([plain_attention(*sequence, True) for sequence in sequences])
    assert_same_values_and_gradients(actual, expected, qkv)


def test_dropout_follows_the_default_generator_into_backward(device):
    qkv = random_qkv(device, 1, 40)

    def seeded(*inputs):
        torch.manual_seed(3)
        return flash_attn_func(*inputs, dropout_p=0.3, causal=True)

    assert not torch.equal(seeded(*qkv), flash_attn_func(*qkv, dropout_p=0.3, causal=True))
    assert torch.autograd.gradcheck(seeded, qkv, fast_mode=True)


def test_saves_what_flash_attn_saves(device):
    q, k, v = random_qkv(device, 2, 70)
    out = flash_attn_func(q, k, v, dropout_p=0.1)
    shapes = [tensor.shape for tensor in out.grad_fn.saved_tensors]
    assert shapes == [q.shape, k.shape, v.shape, out.shape, (2, 4, 70), (2,)]


@pytest.mark.parametrize("form", ["dense", "padded"])
def test_llama_matches_unfused_attention(device, form):
    batch = next(text_batches(3, 48, device, padded=form == "padded"))
    gradients = []
    for attention in (form, "unfused"):
        model = make_llama(attention, layers=2, width=32).to(device).eval()
        gradients.append(torch.autograd.grad(model(**batch).loss, list(model.parameters())))
    torch.testing.assert_close(*gradients)


def test_padded_batches_differ_in_their_token_counts():
    batches = itertools.islice(text_batches(3, 48, "cpu", padded=True), 30)
    counts = [int(batch["attention_mask"].sum()) for batch in batches]
    assert all(first != second for first, second in itertools.pairwise(counts))
