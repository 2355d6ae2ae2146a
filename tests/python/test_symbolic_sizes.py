"""Ops whose fake forms can fix a size in silence, which would cost a capture for each length."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from twins import Net, Twins

# Each takes (batch, channels, length).
OPS = {
    "pad": lambda x: F.pad(x, (0, 1), value=-100),
    "crop by padding": lambda x: F.pad(x, (1, -2)),
    "rot90": lambda x: x.rot90(1, (1, 2)).contiguous(),
    "nearest": lambda x: F.interpolate(x[:, None], scale_factor=2.0),
    "nearest, exact": lambda x: F.interpolate(x, scale_factor=0.7, mode="nearest-exact"),
    "linear": lambda x: F.interpolate(x, 2 * x.size(2) + 1, mode="linear", align_corners=True),
    "bilinear": lambda x: F.interpolate(x[:, None], scale_factor=(2, 1.3), mode="bilinear"),
    "bicubic": lambda x: F.interpolate(x[:, None], (5, 6), None, "bicubic"),
    "trilinear": lambda x: F.interpolate(
        x[:, None, None], scale_factor=1.5, mode="trilinear", recompute_scale_factor=True
    ),
    "channels last": lambda x: F.interpolate(
        x.view(-1, 2, 2, x.size(2)).contiguous(memory_format=torch.channels_last),
        scale_factor=3,
        mode="bilinear",
    ),
}


@pytest.mark.parametrize("name", OPS)
def test_two_captures_serve_every_length(name, device):
    op = OPS[name]
    twins = Twins(Net(lambda net, x: op(net.conv(x)), conv=nn.Conv1d(4, 4, 1)).to(device))
    for length in (9, 11, 20, 17):
        twins.step(torch.randn(3, 4, length, device=device))
    assert twins.report.captures == 2
