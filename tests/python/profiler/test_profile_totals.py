import threading

import pytest
import torch

from lowtide import ORTModule, profile_memory

# Below 1 MiB the CUDA allocator rounds to 512 bytes and no further, so sizes here are exact.
BLOCK = 64 * 1024


def blocks(count, device):
    return torch.empty(count * BLOCK, dtype=torch.uint8, device=device)


class Scratch(torch.autograd.Function):
    """Passes its input on, and takes 3 blocks for a moment in forward and 5 in backward."""

    @staticmethod
    def forward(ctx, x):
        blocks(3, x.device)
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        blocks(5, grad.device)
        return grad


class ScratchOptimizer(torch.optim.Optimizer):
    def __init__(self, parameter, fail=False):
        super().__init__([parameter], {})
        self.device, self.fail = parameter.device, fail

    def step(self):
        blocks(7, self.device)
        if self.fail:
            raise ArithmeticError


def in_blocks(profile):
    return {phase: peak // BLOCK for phase, peak in profile.phase_peak_bytes.items()}


def test_peak_and_net_are_relative_to_entry(device):
    _older = blocks(9, device)
    with profile_memory() as profile:
        _kept = blocks(1, device)
        blocks(4, device)
        blocks(2, device)
    assert profile.device.type == device
    assert (profile.peak_bytes, profile.net_bytes) == (5 * BLOCK, BLOCK)


def test_empty_block():
    with profile_memory() as profile:
        pass
    assert (profile.peak_bytes, profile.net_bytes, profile.phase_peak_bytes) == (0, 0, {})
    assert profile.device == torch.device("cpu")


@pytest.mark.cuda_slice
def test_each_phase_has_its_own_peak(device):
    weight = torch.ones((), device=device, requires_grad=True)
    optimizer = ScratchOptimizer(weight)
    with profile_memory() as profile:
        Scratch.apply(weight).backward()
        optimizer.step()
    assert in_blocks(profile) == {"forward": 3, "backward": 5, "optimizer": 7}
    assert profile.peak_bytes == profile.phase_peak_bytes["optimizer"]


def test_adam_state_is_charged_to_the_optimizer(device):
    weight = torch.ones(BLOCK // 4, device=device, requires_grad=True)
    weight.grad = torch.ones_like(weight)
    optimizer = torch.optim.Adam([weight])
    with profile_memory() as profile:
        optimizer.step()
    assert profile.net_bytes // BLOCK == 2
    assert profile.phase_peak_bytes["optimizer"] == profile.peak_bytes


@pytest.mark.parametrize("level", [0, 1])
def test_recompute_phase_is_there_only_if_the_runtime_recomputes(device, level):
    layers = [torch.nn.TransformerEncoderLayer(32, 2, 64) for _ in range(3)]
    model = ORTModule(torch.nn.Sequential(*layers).to(device), memory_opt_level=level)
    x = torch.randn(16, 4, 32, device=device)
    model(x).sum().backward()
    with profile_memory() as profile:
        model(x).sum().backward()
    phases = ["forward", "recompute", "backward"] if level else ["forward", "backward"]
    assert list(profile.phase_peak_bytes) == phases


def test_reads_live_inside_and_frozen_after(device):
    with profile_memory() as profile:
        kept = blocks(2, device)
        assert profile.peak_bytes == 2 * BLOCK
        blocks(1, device)
    del kept
    blocks(8, device)
    assert (profile.peak_bytes, profile.net_bytes) == (3 * BLOCK, 2 * BLOCK)


def test_nested_profiles_have_their_own_baselines(device):
    with profile_memory() as outer:
        first = blocks(2, device)
        with profile_memory() as inner:
            blocks(3, device)
            del first
        blocks(6, device)
    assert (inner.peak_bytes, inner.net_bytes) == (3 * BLOCK, -2 * BLOCK)
    assert (outer.peak_bytes, outer.net_bytes) == (6 * BLOCK, 0)


def test_free_of_a_tensor_older_than_any_profile(device):
    older = blocks(2, device)
    with profile_memory() as profile:
        del older
        blocks(3, device)
    # The CPU allocator does not know the older block's size.
    assert profile.peak_bytes == (3 if device == "cpu" else 1) * BLOCK


def test_exception_ends_the_profile(device):
    with pytest.raises(KeyError), profile_memory() as profile:
        blocks(2, device)
        raise KeyError
    blocks(4, device)
    assert profile.peak_bytes == 2 * BLOCK


def test_failed_optimizer_step_ends_its_phase(device):
    optimizer = ScratchOptimizer(torch.ones((), device=device, requires_grad=True), fail=True)
    with profile_memory() as outer, profile_memory() as inner:
        with pytest.raises(ArithmeticError):
            optimizer.step()
        blocks(9, device)
    assert in_blocks(outer) == in_blocks(inner) == {"forward": 9, "optimizer": 7}


@pytest.mark.cuda_slice
def test_other_threads_count(device):
    with profile_memory() as profile:
        thread = threading.Thread(target=blocks, args=(4, device))
        thread.start()
        thread.join()
    assert profile.peak_bytes == 4 * BLOCK


@pytest.mark.parametrize("ours_first", [True, False])
def test_beside_torch_profiler(device, ours_first):
    ours = profile_memory()
    theirs = torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True, acc_events=True
    )
    outer, inner = (ours, theirs) if ours_first else (theirs, ours)
    with outer as first, inner as second:
        blocks(3, device)
    assert (first if ours_first else second).peak_bytes == 3 * BLOCK
    (event,) = (event for event in theirs.events() if event.name == "aten::empty")
    assert (event.cpu_memory_usage if device == "cpu" else event.device_memory_usage) == 3 * BLOCK


def test_convolution_frees_its_library_buffers(device):
    """oneDNN takes its buffers through the allocator's raw interface."""
    image = torch.randn(4, 16, 32, 32, device=device)
    kernel = torch.randn(16, 16, 3, 3, device=device)
    torch.conv2d(image, kernel, padding=1)
    with profile_memory() as profile:
        output = torch.conv2d(image, kernel, padding=1)
    assert profile.peak_bytes >= profile.net_bytes == output.nbytes


@pytest.mark.cuda
def test_agrees_with_cuda_statistics_and_leaves_them_alone():
    model = torch.nn.TransformerEncoderLayer(256, 4, batch_first=True).cuda()
    x = torch.randn(8, 128, 256, device="cuda")

    def step():
        model(x).sum().backward()
        model.zero_grad()

    step()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    expected = torch.cuda.max_memory_allocated() - before
    blocks(4 * expected // BLOCK, "cuda")
    high_water = torch.cuda.max_memory_allocated()
    with profile_memory() as profile:
        step()
    assert profile.peak_bytes == pytest.approx(expected, rel=0.02)
    assert torch.cuda.max_memory_allocated() == high_water


def test_named_device_is_the_only_one_measured(device):
    with profile_memory("cpu") as host, profile_memory(device) as named:
        blocks(1, "cpu")
        blocks(2, device)
    assert named.peak_bytes == 2 * BLOCK
    assert host.peak_bytes == (2 if device == "cpu" else 1) * BLOCK


@pytest.mark.parametrize("name", ["meta", "cuda:99"])
def test_absent_device_is_refused(name):
    with pytest.raises(ValueError, match="The devices are: cpu"), profile_memory(name):
        pass


def test_prints_a_table():
    with profile_memory() as profile:
        blocks(24, "cpu")
    assert str(profile).splitlines()[:7] == [
        "Peak on cpu              MiB",
        "  forward               1.50",
        "  overall               1.50",
        "",
        "Live at the peak         MiB",
        "  temporaries           1.50",
        "  total                 1.50",
    ]
