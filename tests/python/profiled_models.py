"""A model whose tensors' sizes are easy to work out, for the profiler's tests."""

import torch
from torch import nn

from lowtide import profile_memory

ROWS, WIDTH = 512, 64
NARROW = ROWS * WIDTH * 4  # The bytes of a block's input.
WIDE = 4 * NARROW  # And of its hidden layer.


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(WIDTH, 4 * WIDTH)
        self.down = nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(x)))


class Net(nn.Module):
    def __init__(self, layers=3):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(layers))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x.square().mean()


def batch(device="cpu", rows=ROWS):
    return torch.randn(rows, WIDTH, device=device)


def profiled_step(model, x, optimizer=None, **options):
    """The second of two steps, so that capture and the optimizer's state come before."""

    def step():
        model(x).backward()
        if optimizer is not None:
            optimizer.step()
        model.zero_grad()

    step()
    with profile_memory(**options) as profile:
        step()
    return profile
