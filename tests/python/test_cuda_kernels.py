"""The CUDA source that Lowtide generates, as the real NVRTC sees it."""

import pytest
import torch
from torch import nn

import workloads
from lowtide import ORTModule
from twins import Net

pytestmark = pytest.mark.cuda


@pytest.mark.slow
@pytest.mark.parametrize("name", workloads.NAMES)
def test_nvrtc_compiles_the_kernels_of_each_workload_at_full_size(name, simulate):
    simulate(is_dry=True, checks_with_nvrtc=True)
    workload = workloads.build(name, "cuda", full=True)
    for module in list(workload.model.modules()):  # More layers would only repeat their kernels.
        if isinstance(module, nn.ModuleList) and name != "resnet":
            del module[2:]
    wrapper = ORTModule(workload.model, memory_budget="min")  # It measures each way of chunking.
    workload.step(wrapper)
    report = wrapper.memory_report()
    assert report.fused_kernels > 5 and not report.fallbacks


@pytest.mark.simulated
@pytest.mark.cuda_slice
def test_no_text_of_the_users_reaches_a_source(tmp_path, simulate):
    """The simulator's "cubin" is the source, so the cache shows it."""
    simulate(checks_with_nvrtc=True)
    name = 'evil"; */ #include <x>'
    model = Net(lambda m, x: getattr(m, name)(x).tanh().cos() * 12345, **{name: nn.LayerNorm(16)})
    wrapper = ORTModule(model.cuda(), cache_dir=tmp_path)
    wrapper(torch.randn(32, 16, device="cuda")).sum().backward()
    sources = [path.read_bytes() for path in tmp_path.rglob("kernel*") if path.is_file()]
    assert sources and all(b"__global__" in source for source in sources)
    assert not any(word in source for source in sources for word in (b"evil", b"12345", b".py"))
    assert not wrapper.memory_report().fallbacks
