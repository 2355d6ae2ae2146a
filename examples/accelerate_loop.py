"""Trains an encoder in bfloat16 with Accelerate, at half of eager's step memory."""

import torch
from accelerate import Accelerator

from lowtide import ORTModule

layer = torch.nn.TransformerEncoderLayer(64, 4, 256, batch_first=True)
model = ORTModule(torch.nn.TransformerEncoder(layer, 4), memory_budget="50%")

accelerator = Accelerator(mixed_precision="bf16")
prepared, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
for _ in range(4):
    x = torch.randn(8, 64, 64, device=accelerator.device)
    accelerator.backward((prepared(x) - x).square().mean())
    optimizer.step()
    optimizer.zero_grad()
print(model.memory_report())
