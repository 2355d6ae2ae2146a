"""What CUDA's libraries allocate beside a kernel's results stays within the budget."""

import pytest
import torch
from torch import nn

from lowtide import BudgetError, ORTModule, profile_memory
from twins import Net, mlp

pytestmark = [pytest.mark.cuda, pytest.mark.cuda_slice]


def minimum_for(model, x, **options):
    with pytest.raises(BudgetError) as refusal:
        ORTModule(model, memory_budget=1, **options)(x)
    return refusal.value.minimum_bytes


def peak_of_step(wrapper, x):
    wrapper.zero_grad()
    with profile_memory() as profile:
        wrapper(x).backward()
    return profile.peak_bytes


@pytest.mark.parametrize("moved_after_wrapping", [False, True])
def test_the_first_step_on_a_stream_takes_no_new_workspace_of_cublas(moved_after_wrapping):
    def model():
        return Net(lambda m, x: m.blocks(x).sum(), blocks=mlp())

    budget = minimum_for(model().cuda(), torch.randn(256, 16, device="cuda"))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream(priority=-1 - moved_after_wrapping)):
        wrapper = ORTModule(
            model() if moved_after_wrapping else model().cuda(), memory_budget=budget
        )
        if moved_after_wrapping:
            wrapper.cuda()
        assert peak_of_step(wrapper, torch.randn(256, 16, device="cuda")) <= budget
    torch.cuda.synchronize()


def test_a_workspace_that_appears_with_size_is_planned_for(simulate):
    simulate(is_dry=True)
    model = Net(lambda m, x: (x + m.bias).sin().sum(), bias=nn.Parameter(torch.zeros(3072))).cuda()
    wrapper = ORTModule(model, memory_budget="min", exact=True)
    for rows in (600, 700, 1300, 1250, 800):  # A sum over rows stages nothing below 1,024 of them.
        peak = peak_of_step(wrapper, torch.randn(rows, 3072, device="cuda"))
        assert peak <= wrapper.memory_report().predicted_peak_bytes + (1 << 20)


class Tuning(torch.autograd.Function):
    """As a Triton kernel does, each pass takes a large buffer the first time that it runs."""

    tuned = frozenset()

    @staticmethod
    def tune(phase):
        if phase not in Tuning.tuned:
            Tuning.tuned |= {phase}
            torch.empty(256 << 20, dtype=torch.uint8, device="cuda")

    @staticmethod
    def forward(ctx, x):
        Tuning.tune("forward")
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        Tuning.tune("backward")
        return gradient * 2


def test_an_autotuners_buffer_is_no_workspace():
    model = Net(lambda m, x: Tuning.apply(x * m.scale).sum(), scale=nn.Parameter(torch.ones(16)))
    wrapper = ORTModule(model.cuda())
    for _ in range(3):
        wrapper(torch.randn(64, 16, device="cuda")).backward()
    assert wrapper.memory_report().predicted_peak_bytes < 1 << 20


def test_cudnn_searches_on_autograds_thread_before_backward():
    model = Net(lambda m, x: m.conv(m.conv(x)).sum(), conv=nn.Conv2d(5, 5, 3)).cuda()
    wrapper = ORTModule(model)
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        for side in (19, 23):
            with torch.profiler.profile(activities=activities) as profile:
                loss = wrapper(torch.randn(2, 5, side, side, device="cuda"))
            events = profile.events()
            caller = next(event.thread for event in events if event.name == "aten::randn")
            for op in ("aten::convolution", "aten::convolution_backward"):
                assert any(event.name == op and event.thread != caller for event in events)
            loss.backward()
    assert wrapper.memory_report().native_calls == 2
