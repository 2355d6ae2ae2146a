"""Small language models whose logits outweigh all else."""

import torch
from torch import nn
from torch.nn import functional

from lowtide import profile_memory
from twins import Net

VOCABULARY, WIDTH = 1000, 16


def cross_entropy(model, logits, labels, **options):
    return functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def language_model(head=None, loss=cross_entropy, bias=False, **members):
    """Returns the loss and the logits, or without labels the logits alone."""

    def body(model, ids, labels=None):
        hidden = model.trunk(model.embedding(ids))
        logits = model.head(hidden) if head is None else head(model, hidden)
        return logits if labels is None else (loss(model, logits, labels), logits)

    return Net(
        body,
        embedding=nn.Embedding(VOCABULARY, WIDTH),
        trunk=nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH)),
        head=nn.Linear(WIDTH, VOCABULARY, bias=bias),
        **members,
    )


def tokens(rows=3, length=171, ignored=0.3, device="cpu"):
    ids, labels = torch.randint(VOCABULARY, (2, rows, length), device=device)
    return ids.clone(), labels.masked_fill(torch.rand(rows, length, device=device) < ignored, -100)


def first(output):
    return output[0]


def logits_bytes(ids):
    return 4 * VOCABULARY * ids.numel()


def peak_of(model, step):
    model.zero_grad()
    with profile_memory() as profile:
        step(model)
    return profile.peak_bytes


def assert_close_gradients(twins, tolerance=1e-5):
    """Relative to each gradient's norm, which matters where all of it is tiny."""
    pairs = zip(twins.wrapped.named_parameters(), twins.plain.parameters(), strict=True)
    for (name, ours), eagers in pairs:
        assert (ours.grad is None) == (eagers.grad is None), name
        if eagers.grad is not None:
            error = (ours.grad.double() - eagers.grad.double()).norm()
            assert error <= tolerance * eagers.grad.double().norm(), name
