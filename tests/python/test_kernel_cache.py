"""Equal fused bodies are lowered once, and new sizes only bind that lowering."""

from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn

import tiny_models
from lowtide._native import C
from twins import Net, Twins


def counted(action):
    """The numbers of lowerings and of bindings that `action` causes."""
    lowered, bound = C.kernel_cache_counts()
    action()
    return C.kernel_cache_counts()[0] - lowered, C.kernel_cache_counts()[1] - bound


def gates(depth, width):
    """Each test takes a width of its own, so that no other has lowered these bodies."""

    def body(self, x):
        for layer in self.layers:
            x = layer(x)
            x = (x - x.mean(1, keepdim=True)).sigmoid() * x
        return x

    return Net(body, layers=nn.ModuleList(nn.Linear(width, width) for _ in range(depth)))


def test_a_new_length_lowers_nothing(device):
    twins = Twins(tiny_models.build("llama", device), exact=False)

    def step(length):
        twins.step(**tiny_models.batch("llama", device, length=length))

    # The second is captured anew, with a symbol for the length. On a GPU, all of these lengths take
    # the same vector loads and blocks, and so the same source.
    for length in (46, 50):
        step(length)
    for length in (54, 58, 62):
        lowered, bound = counted(lambda: step(length))  # noqa: B023
        assert lowered == 0 and bound > 0
    assert counted(lambda: step(54)) == (0, 0)


def test_equal_layers_and_models_share_their_lowerings(device):
    def lowered_for(depth):
        twins = Twins(gates(depth, 44).to(device), exact=False)
        return counted(lambda: twins.step(torch.randn(3, 40, 44, device=device)))[0]

    assert lowered_for(3) > 0
    assert lowered_for(9) == 0


def test_threads_share_a_body_at_different_lengths():
    def train(twins, lengths):
        for length in lengths:
            x = torch.randn(131, length, 52)
            for model in twins:
                model.zero_grad()
                model(x).square().mean().backward()
            torch.testing.assert_close(*([p.grad for p in model.parameters()] for model in twins))

    pairs = []
    for _ in range(3):
        twins = Twins(gates(2, 52), exact=False)
        pairs.append((twins.plain, twins.wrapped))
        train(pairs[-1], (60, 61))
    # None is a multiple or a divisor of the batch size, at which loops could nest otherwise.
    lengths = [range(first, 130, 3) for first in (70, 71, 72)]
    with ThreadPoolExecutor(3) as pool:
        lowered, bound = counted(lambda: list(pool.map(train, pairs, lengths)))
    assert lowered == 0 and bound >= 60
