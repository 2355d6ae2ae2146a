"""The CUDA source that Lowtide generates, as the real NVRTC sees it."""

import copy
import math

import _lowtide_testing
import pytest
import torch
from torch import nn
from torch.nn import functional

import kernel_code
import random_kernels
import workloads
from lowtide import ORTModule
from twins import Net, graph_text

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
    kernels = kernel_code.large_kernels(graph_text(wrapper))
    assert kernels and not [(kernel.name, kernel.faults()) for kernel in kernels if kernel.faults()]


@pytest.mark.simulated
@pytest.mark.cuda_slice
def test_a_head_of_odd_width_moves_its_scores_once_in_wide_accesses(simulate):
    simulate(is_dry=True)
    with torch.device("cuda"):
        model = Net(
            lambda m, x, y: functional.cross_entropy(m.head(x).float(), y),
            head=nn.Linear(768, 30522, dtype=torch.bfloat16),
        )
        x, labels = torch.randn(8192, 768, dtype=torch.bfloat16), torch.randint(30522, (8192,))
    wrapper = ORTModule(model, memory_opt_level=0, memory_budget="100%")
    wrapper(x, labels).backward()
    kernels = kernel_code.large_kernels(graph_text(wrapper))
    assert any("aten._log_softmax_backward_data.default" in kernel.ops for kernel in kernels)
    assert not [(kernel.name, kernel.faults()) for kernel in kernels if kernel.faults()]


@pytest.mark.simulated
def test_the_kernels_that_are_compiled_ahead_are_those_that_run(tmp_path):
    """A source that was guessed wrongly would be compiled beside the right one."""
    model = Net(
        lambda m, x: m.second(m.first(x).erf().sin()).cos().sinh().softmax(-1) * 3,
        first=nn.LayerNorm(72),
        second=nn.Linear(72, 88),
    )
    wrapper = ORTModule(model.cuda(), cache_dir=tmp_path)
    wrapper(torch.randn(40, 72, device="cuda")).backward(torch.randn(40, 88, device="cuda"))
    launches = _lowtide_testing.cuda_launches(graph_text(wrapper), *kernel_code.H100)
    sources = {source.encode() for _, source, *_ in launches}
    entries = [path.read_bytes() for path in tmp_path.rglob("kernel*") if path.is_file()]
    assert len(entries) > 2 and all(any(source in entry for source in sources) for entry in entries)


def assert_within_bound(plain, *inputs):
    """Gives the wrapper. The model returns a loss."""

    def results(model, *inputs):
        loss = model(*inputs)
        loss.backward()
        return [loss.detach(), *(weight.grad for weight in model.parameters()), *model.buffers()]

    wrapper = ORTModule(copy.deepcopy(plain))
    wide = [x.double() if x.is_floating_point() else x for x in inputs]
    truth = results(copy.deepcopy(plain).double(), *wide)
    random_kernels.assert_within_bound(
        results(wrapper, *inputs), results(plain, *inputs), truth, "result"
    )
    report = wrapper.memory_report()
    assert report.fused_kernels >= 2 and not report.fallbacks
    return wrapper


# A row that a block keeps with its column sums, one that it does not, and one that is split.
@pytest.mark.parametrize("classes", [4203, 60001, 200001])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_cross_entropy_of_long_rows_keeps_the_error_bound(classes, dtype):
    def loss(m, x, mask, labels):
        scores = (x * m.scale + 500).masked_fill(mask, -math.inf)
        return functional.cross_entropy(scores, labels)

    with torch.device("cuda"):
        model = Net(loss, scale=nn.Parameter(torch.ones(classes))).to(dtype)
        mask = torch.arange(classes) < classes // 2
        labels = torch.tensor([classes - 1, -100, classes // 2, classes - 9])
        x = 3 * torch.randn(4, classes, dtype=dtype)
    assert_within_bound(model, x, mask, labels)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_batch_norm_is_fused_in_every_type(dtype, layout):
    def loss(m, x):
        output = m.norm(m.conv(x.to(m.conv.weight.dtype)) + 20).relu()
        return output.to(m.norm.weight.dtype).sin().mean()

    with torch.device("cuda"):
        model = Net(
            loss, conv=nn.Conv2d(4, 16, 1, bias=False, dtype=dtype), norm=nn.BatchNorm2d(16)
        )
        x = torch.randn(8, 4, 12, 12).to(dtype, memory_format=layout)
    lines = graph_text(assert_within_bound(model.to(memory_format=layout), x)).splitlines()
    norms = [line for line in lines if "batch_norm" in line.partition("(")[0]]
    assert len(norms) == 2 and all(line.startswith("    ") for line in norms)


def test_the_sum_for_a_bias_shares_the_kernel_of_its_activation_in_bfloat16():
    with torch.device("cuda"):
        model = Net(
            lambda m, x: functional.gelu(m.linear(x) + m.bias, approximate="tanh"),
            linear=nn.Linear(8, 512, bias=False),
            bias=nn.Parameter(torch.ones(512)),
        ).bfloat16()
        x = torch.randn(512, 8, dtype=torch.bfloat16)
    wrapper = ORTModule(model)
    wrapper(x).sum().backward()
    (line,) = (line for line in graph_text(wrapper).splitlines() if "aten.sum" in line)
    assert line.startswith("    ")  # In a body.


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
