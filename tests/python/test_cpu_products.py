"""Float32 products on the CPU, which Lowtide computes itself on some processors."""

import itertools
import random
from pathlib import Path

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from lowtide import ORTModule
from twins import Net

IS_OWN = (
    "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and torch.backends.mkl.is_available()
)


def matrix(rows, columns, is_transposed):
    """A slice of a larger one, among NaNs that a read past its edge would bring in."""
    shape = (columns, rows) if is_transposed else (rows, columns)
    inner = torch.full((shape[0] + 2, shape[1] + 3), torch.nan)[1:-1, 1:-2].normal_()
    return (inner.T if is_transposed else inner).requires_grad_()


def results(module, *operands):
    product = module(*operands)
    weights = torch.linspace(-1, 1, product.numel(), dtype=product.dtype).view_as(product)
    return [product.detach(), *torch.autograd.grad(product, operands, weights)]


@pytest.fixture(params=[1, 4])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@pytest.mark.usefixtures("threads")
def test_any_sizes_and_layouts_are_as_accurate_as_in_eager():
    torch.manual_seed(0)
    sizes = random.Random(0)
    model = Net(lambda _, start, left, right: torch.addmm(start, left, right))
    for left_turned, right_turned, is_bias in itertools.product([False, True], repeat=3):
        wrapper = ORTModule(model)
        for _ in range(3):
            m, n, k = (sizes.randrange(20, sizes.choice([70, 1200])) for _ in range(3))
            start = torch.randn(n, requires_grad=True) if is_bias else matrix(m, n, False)
            operands = start, matrix(m, k, left_turned), matrix(k, n, right_turned)
            truth = results(model, *(x.detach().double().requires_grad_() for x in operands))
            for ours, eager, true in zip(
                results(wrapper, *operands), results(model, *operands), truth, strict=True
            ):
                assert (ours - true).norm() <= 2 * (eager - true).norm() + 1e-7 * true.norm()
        assert wrapper.memory_report().native_calls == 3


@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
@pytest.mark.parametrize(
    "settings",
    [{}, {"bias": False}, {"stride": 2}, {"stride": (2, 1)}, {"padding": 1}, {"groups": 2}],
    ids=str,
)
def test_pointwise_convolutions(settings, layout):
    torch.manual_seed(0)
    model = torch.nn.Conv2d(70, 50, 1, **settings).to(memory_format=layout)
    wrapper = ORTModule(model)
    for shape in ((3, 70, 9, 8), (1, 70, 2, 3), (40, 70, 1, 1)):
        x = torch.randn(shape).contiguous(memory_format=layout).requires_grad_(shape[0] < 40)
        read = [t for t in (x, *model.parameters()) if t.requires_grad]
        ours, eager = (
            [y := run(x), *torch.autograd.grad(y.sin().sum(), read)] for run in (wrapper, model)
        )
        torch.testing.assert_close(ours, eager, rtol=1e-5, atol=1e-4)
        assert ours[0].is_contiguous(memory_format=layout)
    assert wrapper.memory_report().native_calls == 3


def test_a_chunked_head_sums_its_gradient_from_zero():
    torch.manual_seed(0)
    model = Net(
        lambda self, x, y: torch.nn.functional.cross_entropy(self.head(x), y),
        head=torch.nn.Linear(64, 4096),
    )
    wrapper = ORTModule(model, memory_budget="min")
    batch = torch.randn(1024, 64), torch.randint(4096, (1024,))
    for _ in range(2):
        torch.full_like(model.head.weight, torch.nan)  # What the sum's memory may have held.
        ours, eager = (torch.autograd.grad(m(*batch), model.head.weight) for m in (wrapper, model))
        torch.testing.assert_close(ours, eager, rtol=1e-4, atol=1e-7)
    assert wrapper.memory_report().chunked_regions


@pytest.mark.parametrize("exact", [False, True])
def test_exact_keeps_the_products_of_pytorch_and_tools_see_them_all(exact):
    wrapper = ORTModule(torch.nn.Linear(300, 64), exact=exact)
    rows = torch.randn(100, 300)
    wrapper(rows)
    with torch.profiler.profile(with_flops=True) as profile:
        wrapper(rows)
    with FlopCounterMode(display=False) as counter:
        wrapper(rows)
    assert wrapper.memory_report().native_calls == 3
    (product,) = (event for event in profile.events() if event.name.endswith("mm"))
    assert product.name == ("aten::mm" if IS_OWN and not exact else "aten::addmm")
    assert product.flops == counter.get_total_flops() == 2 * 100 * 300 * 64
