"""Trains on several processes: torchrun --nproc-per-node 2 examples/distributed.py [--fsdp]"""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from lowtide import ORTModule

if "LOCAL_RANK" not in os.environ:
    sys.exit(__doc__)
on_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
dist.init_process_group("nccl" if on_gpu else "gloo")
torch.manual_seed(0)
blocks = [nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)) for _ in range(4)]

model = ORTModule(nn.Sequential(*blocks).to(device), memory_budget="min")

trained: nn.Module = model
if "--fsdp" in sys.argv:
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for module in (*blocks, model):
        fully_shard(module, mesh=mesh)
else:
    trained = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(4):
    trained(torch.randn(512 + dist.get_rank(), 64, device=device)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
if dist.get_rank() == 0:
    print(model.memory_report())
dist.destroy_process_group()
