"""Recorded steps. On the CPU a stand-in records each op with the raw addresses of its tensors."""

import ctypes
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import tiny_models
from lowtide import _cuda_graphs
from twins import Net, Twins, mlp

WARM_UP = 2


def at_address(tensor):
    """The same memory, as a kernel has it: without keeping it alive."""
    if tensor.numel() == 0:
        return torch.empty_like(tensor)
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    memory = (ctypes.c_char * ((last + 1) * tensor.itemsize)).from_address(tensor.data_ptr())
    whole = torch.frombuffer(memory, dtype=tensor.dtype)
    return whole.new_empty(0).set_(whole, 0, tensor.shape, tensor.stride())


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.launches, self.pool = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func.is_view or func._opname in ("_unsafe_view", "set_"):
            return result
        given = tree_map_only(torch.Tensor, at_address, (args, kwargs or {}))
        made = [] if func._schema.is_mutable else tree_leaves(result)
        self.pool += [tensor for tensor in made if tensor is not None]
        self.launches.append((func, *given, made))
        return tree_map_only(torch.Tensor, at_address, result) if made else result

    def replay(self):
        for func, args, kwargs, made in self.launches:
            results = tree_leaves(func(*args, **kwargs))
            for target, result in zip(made, results, strict=False):
                if target is not None:
                    target.copy_(result)


class StandIn:
    type = "cpu"
    launch_seconds = 1.0
    fixed_bytes = bytes_per_graph = 0

    def __init__(self):
        self.tapes = weakref.WeakSet()
        self.recordings = 0
        self.state = "ready"
        self.fault = None

    def is_present(self):
        return True

    def conditions(self):
        return self.state

    def record(self, device, work):
        work()
        self.recordings += 1
        with Tape() as tape:
            work()
        for tensor in tape.pool:  # Recording runs nothing.
            tensor.fill_(torch.nan if tensor.is_floating_point() else 0)
        if self.fault:
            self.fault(tape)
        self.tapes.add(tape)
        return tape, sum(tensor.nbytes for tensor in tape.pool)


@pytest.fixture
def stand_in(monkeypatch):
    device = StandIn()
    monkeypatch.setattr(_cuda_graphs, "CudaDevice", lambda: device)
    return device


@pytest.fixture
def recorder(device, request):
    return request.getfixturevalue("stand_in") if device == "cpu" else None


def recorded(model, *args, **options):
    twins = Twins(model, **options)
    for _ in range(WARM_UP):
        twins.step(*args)
    assert twins.report.cuda_graphs == 0
    twins.step(*args)
    return twins


@pytest.mark.parametrize("name", ["llama", "resnet"])
def test_replayed_steps_train_as_eager_does(name, device, recorder):
    twins = Twins(tiny_models.build(name, device))
    for _ in range(WARM_UP + 3):
        twins.step(**tiny_models.batch(name, device))
        with torch.no_grad():
            for parameter in (*twins.plain.parameters(), *twins.wrapped.parameters()):
                parameter.mul_(0.9)
    report = twins.report
    assert report.cuda_graphs >= 2 and report.cuda_graph_replays == 3 * report.cuda_graphs


def test_outputs_and_gradients_never_alias_a_recording(device, recorder):
    twins = recorded(mlp(layers=4).to(device), torch.randn(8, 16, device=device))

    def action(model):
        model.zero_grad()
        kept = []
        for _ in range(3):
            x = torch.randn(8, 16, device=device)
            kept.append(model(x))
            kept[-1].square().mean().backward()
        return kept

    before = twins.report
    twins.both(action)
    assert twins.report.cuda_graph_replays == before.cuda_graph_replays + 3 * before.cuda_graphs > 0


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)])
def test_several_live_calls_and_a_retained_graph(order, device, recorder):
    twins = recorded(mlp(dropout=0).to(device), torch.randn(8, 16, device=device))

    def action(model):
        losses = [model(torch.randn(8, 16, device=device)).square().mean() for _ in range(3)]
        losses[0].backward(retain_graph=True)
        model(torch.randn(8, 16, device=device)).sum().backward()
        for index in order:
            losses[index].backward()

    before = twins.report.cuda_graph_replays
    twins.both(action)
    assert twins.report.cuda_graph_replays == before + 3  # One forward, and its two backwards.


def test_other_tangents_hooks_and_functions_between_stretches(stand_in):
    seen = []

    class Spy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            seen.append((x.detach().numpy(), x.detach().numpy().copy()))
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient

    def body(self, x):
        hidden = self.first(x)
        return hidden, self.last(Spy.apply(hidden * 2))

    twins = recorded(Net(body, first=mlp(dropout=0), last=mlp(dropout=0)), torch.randn(8, 16))
    assert twins.report.cuda_graphs == 4
    for loss in (lambda y: y[0].sum(), lambda y: y[1].sum(), lambda y: (y[0] * y[1]).sum()):
        twins.step(torch.randn(8, 16), loss=loss)
    assert all((now == then).all() for now, then in seen)


def test_moved_weights_other_sizes_and_other_conditions_free_the_recordings(stand_in):
    x = torch.randn(8, 16)

    def move(twins):
        weight = twins.wrapped[0][1].weight
        weight.data = weight.data.clone()
        twins.step(x)

    def change_conditions(twins):
        stand_in.state += "!"
        twins.step(x)

    for change in (move, change_conditions, lambda twins: twins.step(x[:5].clone())):
        twins = recorded(mlp(dropout=0), x)
        assert len(stand_in.tapes) == twins.report.cuda_graphs == 2
        change(twins)
        assert len(stand_in.tapes) == twins.report.cuda_graphs == 0
    for _ in range(7):
        twins.step(x)
    assert twins.report.cuda_graphs == 2


def test_recordings_fit_the_budget_or_are_not_made(stand_in):
    x = torch.randn(64, 16)
    plain = recorded(mlp(dropout=0), x, memory_budget="min").report
    assert stand_in.recordings == 0
    counts = []
    for times in (1.01, 8, 30):
        budget = int(times * plain.unoptimized_peak_bytes)
        report = recorded(mlp(dropout=0), x, memory_budget=budget).report
        assert report.predicted_peak_bytes <= budget
        counts.append(report.cuda_graphs)
    assert counts[0] == 0 and counts[-1] == 2
    assert report.predicted_peak_bytes > 2 * report.unoptimized_peak_bytes


def refuse(tape):
    raise RuntimeError("operation not permitted when stream is capturing")


@pytest.mark.parametrize(
    ("fault", "cause"),
    [(refuse, "not permitted"), (lambda tape: tape.launches.pop(), "other results")],
)
def test_a_failure_is_reported_once_and_training_goes_on(stand_in, caplog, fault, cause):
    stand_in.fault = fault
    twins = recorded(mlp(dropout=0), torch.randn(8, 16))
    for _ in range(8):
        twins.step(torch.randn(8, 16))
    assert stand_in.recordings == 1 and twins.report.cuda_graphs == 0
    assert caplog.text.count("CUDA graphs are off") == 1 and cause in caplog.text


def test_nothing_is_recorded_for_slow_kernels_or_against_the_users_word(stand_in, monkeypatch):
    x = torch.randn(8, 16)
    stand_in.launch_seconds = 1e-9
    recorded(mlp(dropout=0), x)
    stand_in.launch_seconds = 1.0
    monkeypatch.setenv("LOWTIDE_CUDA_GRAPHS", "0")
    recorded(mlp(dropout=0), x)
    assert stand_in.recordings == 0


def test_replays_draw_eagers_random_numbers(device, recorder):
    def body(self, x):
        return torch.native_dropout(self.layers(x), 0.5, True)[0].tanh()

    x = torch.randn(8, 16, device=device)
    twins = recorded(Net(body, layers=mlp(dropout=0)).to(device), x)
    first, second = twins.step(x), twins.step(x)
    assert twins.report.cuda_graphs == 2 and not torch.equal(first, second)


@pytest.mark.parametrize("noise", [False, True])
def test_a_summed_output_and_an_unwritten_tensor_are_recorded(noise, device, recorder):
    def body(m, x):
        h = m.first(x)
        return m.last(h + torch.empty_like(h).normal_() if noise else h)

    twins = Twins(Net(body, first=mlp(dropout=0), last=mlp(dropout=0)).to(device))
    for _ in range(WARM_UP + 2):
        twins.step(torch.randn(8, 16, device=device), loss=torch.sum)
    assert twins.report.cuda_graph_replays == 2 * twins.report.cuda_graphs >= 4
