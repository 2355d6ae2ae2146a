"""Steps that are recorded as CUDA graphs, and replayed."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import tiny_models
from lowtide._runtime import cuda_graphs
from twins import Net, Twins, graph_text, mlp

pytestmark = pytest.mark.cuda

WARM_UP = 2
DEVICE = "cuda"


def data(rows=8):
    return torch.randn(rows, 16, device=DEVICE)


def graph_pools():
    torch.cuda.empty_cache()
    return {segment["segment_pool_id"] for segment in torch.cuda.memory_snapshot()} - {(0, 0)}


def recorded(model, *args, **options):
    twins = Twins(model.to(DEVICE), **options)
    for _ in range(WARM_UP):
        twins.step(*args)
    assert twins.report.cuda_graphs == 0
    twins.step(*args)
    return twins


@pytest.mark.cuda_slice
@pytest.mark.parametrize("name", ["llama", "resnet"])
def test_replayed_steps_train_as_eager_does(name):
    twins = Twins(tiny_models.build(name, DEVICE))
    for _ in range(WARM_UP + 3):
        twins.step(**tiny_models.batch(name, DEVICE))
        with torch.no_grad():
            for parameter in (*twins.plain.parameters(), *twins.wrapped.parameters()):
                parameter.mul_(0.9)
    report = twins.report
    assert report.cuda_graphs >= 2 and report.cuda_graph_replays == 3 * report.cuda_graphs


@pytest.mark.parametrize("dropout", [0.0, 0.25])
def test_cudnn_attention_ends_no_stretch(dropout):
    def body(m, x):
        for layer in m.layers:
            heads = layer(x).unflatten(-1, (1, 16)).transpose(1, 2)
            mixed = torch.nn.functional.scaled_dot_product_attention(
                heads, heads, heads, None, dropout
            )
            x = x + mixed.transpose(1, 2).flatten(2)
        return x

    layers = torch.nn.ModuleList(mlp(layers=2, dropout=0) for _ in range(2))
    x = torch.randn(2, 64, 16, device=DEVICE, dtype=torch.bfloat16)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        twins = recorded(Net(body, layers=layers).bfloat16(), x)
        twins.step(x)
    assert "cudnn_attention" in graph_text(twins.wrapped)
    assert (twins.report.cuda_graphs, twins.report.cuda_graph_replays) == (2, 4)


def test_recordings_share_a_pool_and_never_overwrite_a_live_call():
    class Doubled(torch.autograd.Function):
        forward = staticmethod(lambda _, x: 2 * x)
        backward = staticmethod(lambda _, gradient: 2 * gradient)

    def body(m, x):
        with torch.no_grad():  # So this stretch keeps nothing, and a second call finds it free.
            x = m.first(x)
        return m.last(Doubled.apply(x))

    before = graph_pools()
    twins = recorded(Net(body, first=mlp(dropout=0), last=mlp(dropout=0)), data())
    assert twins.report.cuda_graphs == 3 and len(graph_pools() - before) == 1

    def action(model):
        model.zero_grad()
        for output in [model(data()), model(data())]:
            output.square().mean().backward()

    twins.both(action)


def test_outputs_and_gradients_never_alias_a_recording():
    twins = recorded(mlp(layers=4), data())

    def action(model):
        model.zero_grad()
        kept = []
        for _ in range(3):
            x = data()
            kept.append(model(x))
            kept[-1].square().mean().backward()
        return kept

    before = twins.report
    twins.both(action)
    assert twins.report.cuda_graph_replays == before.cuda_graph_replays + 3 * before.cuda_graphs > 0


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)])
def test_several_live_calls_and_a_retained_graph(order):
    twins = recorded(mlp(dropout=0), data())

    def action(model):
        losses = [model(data()).square().mean() for _ in range(3)]
        losses[0].backward(retain_graph=True)
        model(data()).sum().backward()
        for index in order:
            losses[index].backward()

    before = twins.report.cuda_graph_replays
    twins.both(action)
    assert twins.report.cuda_graph_replays == before + 3  # One forward, and its two backwards.


def test_other_tangents_hooks_and_functions_between_stretches():
    seen = []

    class Spy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            seen.append((x.detach(), x.detach().cpu()))
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient

    def body(self, x):
        hidden = self.first(x)
        return hidden, self.last(Spy.apply(hidden * 2))

    twins = recorded(Net(body, first=mlp(dropout=0), last=mlp(dropout=0)), data())
    assert twins.report.cuda_graphs == 4
    for loss in (lambda y: y[0].sum(), lambda y: y[1].sum(), lambda y: (y[0] * y[1]).sum()):
        twins.step(data(), loss=loss)
    assert all(torch.equal(now.cpu(), then) for now, then in seen)


def test_moved_weights_other_sizes_and_other_conditions_free_the_recordings(monkeypatch):
    x = data()

    def move(twins):
        weight = twins.wrapped[0][1].weight
        weight.data = weight.data.clone()
        twins.step(x)

    def change_conditions(twins):
        monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
        twins.step(x)

    for change in (move, change_conditions, lambda twins: twins.step(x[:5].clone())):
        others = graph_pools()
        twins = recorded(mlp(dropout=0), x)
        ours = graph_pools() - others
        assert (len(ours), twins.report.cuda_graphs) == (1, 2)
        change(twins)
        assert twins.report.cuda_graphs == 0 and not ours & graph_pools()
    for _ in range(7):
        twins.step(x)
    assert twins.report.cuda_graphs == 2


def test_recordings_fit_the_budget_or_are_not_made():
    x = data(64)
    plain = recorded(mlp(dropout=0), x, memory_budget="min").report
    assert plain.cuda_graphs == 0
    counts = []
    for room in (1 << 20, 200 << 20, 400 << 20):
        budget = plain.unoptimized_peak_bytes + room
        report = recorded(mlp(dropout=0), x, memory_budget=budget).report
        assert report.predicted_peak_bytes <= budget
        counts.append(report.cuda_graphs)
    assert counts[0] == 0 and counts[-1] == 2
    assert report.predicted_peak_bytes > 2 * report.unoptimized_peak_bytes


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("fault", "cause"),
    [("refuses_capture", "invalidated"), ("drops_last_graph_node", "other results")],
)
def test_a_failure_is_reported_once_and_training_goes_on(caplog, simulate, fault, cause):
    simulate(**{fault: True})
    twins = recorded(mlp(dropout=0), data())
    simulate(**{fault: False})
    for _ in range(8):
        twins.step(data())
    assert twins.report.cuda_graphs == 0
    assert caplog.text.count("CUDA graphs are off") == 1 and cause in caplog.text
    reserved = torch.cuda.memory_reserved()
    torch.empty(1 << 30, dtype=torch.uint8, device=DEVICE)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= reserved


def test_nothing_is_recorded_for_slow_kernels_or_against_the_users_word(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(cuda_graphs.CudaDevice, "launch_seconds", 1e-9)
        assert recorded(mlp(dropout=0), data()).report.cuda_graphs == 0
    monkeypatch.setenv("LOWTIDE_CUDA_GRAPHS", "0")
    assert recorded(mlp(dropout=0), data()).report.cuda_graphs == 0


@pytest.mark.cuda_slice
def test_replays_draw_eagers_random_numbers():
    def body(self, x):
        return torch.native_dropout(self.layers(x), 0.5, True)[0].tanh()

    x = data()
    twins = recorded(Net(body, layers=mlp(dropout=0)), x)
    first, second = twins.step(x), twins.step(x)
    assert twins.report.cuda_graphs == 2 and not torch.equal(first, second)


@pytest.mark.parametrize("noise", [False, True])
def test_a_summed_output_and_an_unwritten_tensor_are_recorded(noise):
    def body(m, x):
        h = m.first(x)
        return m.last(h + torch.empty_like(h).normal_() if noise else h)

    twins = Twins(Net(body, first=mlp(dropout=0), last=mlp(dropout=0)).to(DEVICE))
    for _ in range(WARM_UP + 2):
        twins.step(data(), loss=torch.sum)
    assert twins.report.cuda_graph_replays == 2 * twins.report.cuda_graphs >= 4
