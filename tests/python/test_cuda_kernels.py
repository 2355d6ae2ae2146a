"""The kernels that the workloads need at full size on a GPU, compiled on any machine."""

import pytest
import torch

import workloads
from lowtide._capture.weightless.trace import trace_step
from lowtide._native import C

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.version.cuda is None, reason="this PyTorch has no NVRTC"),
]


def without_weights(name):
    """Its stacks are cut to two layers, since more would only repeat their kernels."""
    workload = workloads.build(name, "meta", full=True)
    for module in list(workload.model.modules()):
        if isinstance(module, torch.nn.ModuleList) and name != "resnet":
            del module[2:]
    batch = {key: torch.ones_like(item, device="cpu") for key, item in workload.batch.items()}
    if "attention_mask" in batch:
        batch["attention_mask"][0, -1] = 0
    return workload, batch


@pytest.mark.parametrize("name", workloads.NAMES)
def test_nvrtc_compiles_every_kernel_of_each_workload(name):
    workload, batch = without_weights(name)
    autocast = torch.bfloat16 if workload.autocast else None
    sources = C.cuda_sources(trace_step(workload.model, (), batch, "cuda", autocast), captured=True)
    assert len(sources) > 5
    for source in sources:
        assert C.compile_cuda(source, 90).startswith(b"\x7fELF")
