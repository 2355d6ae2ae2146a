"""Graphs of every kind of op give eager's results, with and without recomputation."""

import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lowtide import LowtideError, ORTModule, profile_memory
from twins import EVERYTHING, Net, Twins, mlp, product_bytes


def in_place_on_views(self, x):
    h = self.a(x)
    h[:, :4] = h[:, 4:8] * 2
    h[0].add_(1)
    h.t()[9].zero_()
    return self.b(F.selu(h, inplace=True))


def in_place_residual(self, x):
    h = self.a(x)
    h += torch.tanh(self.b(x))
    return h.unsqueeze_(0).relu_()


def split_and_join(self, x):
    p, _, q = self.a(x).split([4, 8, 4], dim=1)
    return self.b(torch.cat([q.sigmoid(), p, p * q, x[:, :4]], dim=1))


def noise(self, x):
    h = F.dropout(self.a(x), 0.3)
    torch.rand(3, device=x.device)
    return self.b(F.rrelu(h + torch.randn_like(h), training=True))


def constants(self, x):
    scale = torch.tensor([1.0, 2.0], device=x.device).repeat(8)
    return self.a(x).masked_fill(x > 1, float("-inf")).softmax(-1) * scale + torch.tensor(0.5)


def data_dependent_sizes(self, x):
    h = self.a(x)
    rows = torch.nonzero(x[:, 0] > 0).flatten()
    return self.b(h[rows].tanh()).sum(0) + h[x > 0.5].sum()


def choices(self, x):
    values, indices = self.a(x).topk(3)
    return self.b(x).gather(1, indices) * values.softmax(-1), indices


def shared_weights(self, x):
    for _ in range(3):
        x = self.a(x).tanh()
    return F.linear(x, self.a.weight.t())


def moving_average(self, x):
    h = torch.tanh(self.a(x) + self.mean)
    self.mean.mul_(0.9).add_(h.detach().mean(0), alpha=0.1)
    return self.b(h)


def changes_its_argument(self, x):
    return self.a(x.detach().mul_(2)).sin()


def aliased_outputs(self, x):
    h = self.a(x).tanh()
    return {"whole": h, "row": h[0], "again": h, "input": x.t(), "none": None, "rows": x.shape[0]}


def complex_numbers(self, x):
    z = torch.view_as_complex(self.a(x).view(-1, 8, 2))
    return torch.view_as_real(z * z.conj().roll(1, 1) * (1 + 2j)).sin()


def transposed_batch_norm(self, x):
    h = self.a(x).view(-1, 4, 4).transpose(1, 2)
    return F.dropout(F.batch_norm(h, None, None, training=True)).sin()


def without_gradients(self, x):
    with torch.no_grad():
        target = self.b(x)
    return (self.a(x) - target).abs()


BODIES = [
    in_place_on_views, in_place_residual, split_and_join, noise, constants, data_dependent_sizes,
    choices, shared_weights, moving_average, changes_its_argument, aliased_outputs, complex_numbers,
    without_gradients, transposed_batch_norm,
]  # fmt: skip


def two_layers(body, device="cpu"):
    return Net(body, a=nn.Linear(16, 16), b=nn.Linear(16, 16), mean=torch.zeros(16)).to(device)


@pytest.mark.parametrize("plan", [None, EVERYTHING], ids=["kept", "recomputed"])
@pytest.mark.parametrize("body", BODIES)
def test_matches_eager_as_sizes_change(body, plan, device):
    twins = Twins(two_layers(body, device), plan=plan)
    for rows in (6, 6, 9, 16):
        twins.step(torch.randn(rows, 16, device=device, requires_grad=True))
    assert twins.report.captures == 2
    assert (twins.report.recomputed_ops > 0) == (plan is not None)


@pytest.mark.parametrize("level", [0, 1, 2])
@pytest.mark.cuda_slice
def test_batch_norm_moves_its_statistics_once(level, device):
    blocks = [
        nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True))
        for _ in range(3)
    ]
    model = nn.Sequential(*blocks).to(device, memory_format=torch.channels_last)
    twins = Twins(model, memory_opt_level=level)
    for _ in range(3):
        twins.step(
            torch.randn(2, 4, 8, 8, device=device).contiguous(memory_format=torch.channels_last)
        )
    assert (twins.report.recomputed_ops > 0) == (level > 0)


@pytest.mark.parametrize("level", [0, 1, 2])
@pytest.mark.cuda_slice
def test_autocast(level, device):
    twins = Twins(mlp().to(device), memory_opt_level=level)
    x = torch.randn(8, 16, device=device)

    def step(model, dtype):
        model.zero_grad()
        with torch.autocast(device, dtype):
            y = model(x)
        y.float().square().sum().backward()
        return y

    for dtype in (torch.bfloat16, torch.float16, torch.bfloat16):
        assert twins.both(lambda model, dtype=dtype: step(model, dtype)).dtype == dtype
    twins.assert_native(3)


def test_runs_no_python_per_op():
    def python_calls(ops):
        def layer(m, x):
            for _ in range(ops):
                x = m.inner(x).tanh()
            return x

        layers = nn.Sequential(*(Net(layer, inner=nn.Linear(16, 16)) for _ in range(4)))
        model = ORTModule(layers, memory_opt_level=1)
        x = torch.randn(4, 16)
        model(x).sum().backward()
        calls = []
        sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
        try:
            model(x).sum().backward()
        finally:
            sys.setprofile(None)
        return len(calls)

    assert python_calls(2) == python_calls(6)


@pytest.mark.cuda_slice
def test_each_gradient_is_handed_over_when_it_is_finished(device):
    model = ORTModule(
        nn.Sequential(*[nn.Linear(512, 512, bias=False) for _ in range(8)]).to(device)
    )
    x = torch.randn(2, 512, device=device)
    model(x).sum().backward()
    order = []
    for index, weight in enumerate(model.parameters()):
        weight.register_post_accumulate_grad_hook(lambda _, index=index: order.append(index))
    with profile_memory() as profile:
        model(x).sum().backward()
    assert order == list(reversed(range(8)))
    # One new gradient at a time, of eight.
    assert profile.peak_bytes - product_bytes(device) < 2 * 512 * 512 * 4


@pytest.mark.parametrize("plan", [None, EVERYTHING], ids=["kept", "recomputed"])
def test_an_unused_head_keeps_no_gradient(plan, device):
    twins = Twins(two_layers(lambda m, x: (m.a(x).exp(), m.b(x).exp()), device), plan=plan)
    for head in (0, 1, 0):
        twins.step(torch.randn(4, 16, device=device), loss=lambda out, head=head: out[head].sum())
    assert twins.wrapped.b.weight.grad is None

    def one_after_the_other(model):
        for head in model(torch.ones(4, 16, device=device)):
            head.sum().backward()

    twins.both(one_after_the_other)


def test_a_returned_activation_shows_its_whole_gradient(device):
    def body(self, x):
        hidden = self.a(x).tanh()
        return hidden, self.b(hidden).square().sum()

    def step(model):
        hidden, loss = model(torch.ones(4, 16, device=device))
        hidden.retain_grad()
        hidden.register_hook(lambda gradient: gradient / 2)
        (loss + hidden.sum()).backward()
        return hidden.grad

    twins = Twins(two_layers(body, device), plan=EVERYTHING)
    twins.both(step)
    twins.assert_native(1)


def test_backward_twice_needs_retain_graph(device):
    def step(model):
        loss = model(torch.ones(4, 16, device=device)).square().sum()
        first = torch.autograd.grad(loss, model[2][1].weight, retain_graph=True)
        loss.backward(retain_graph=True)
        loss.backward()
        with pytest.raises(RuntimeError, match="backward through the graph a second time"):
            loss.backward()
        return first

    twins = Twins(mlp().to(device), memory_opt_level=1)
    twins.both(step)
    twins.assert_native(1)


def test_changing_a_saved_tensor_is_an_error(device):
    model = ORTModule(mlp().to(device), memory_opt_level=1)
    x = torch.randn(4, 16, device=device)
    loss = model(x).sum()
    x.add_(1)
    with pytest.raises(LowtideError, match="modified by an inplace operation"):
        loss.backward()


def test_recomputation_reads_what_forward_saw(device):
    def step(model):
        loss = model(torch.ones(4, 16, device=device)).sum()
        model.mean.add_(1)
        loss.backward()

    twins = Twins(two_layers(lambda m, x: m.b((m.a(x) + m.mean).tanh()), device), plan=EVERYTHING)
    twins.both(step)
    assert twins.report.recomputed_ops > 0


def test_without_fallback_a_kernels_error_keeps_its_type_and_names_the_line():
    model = Net(lambda m, ids: F.dropout(m.table(ids)), table=nn.Embedding(4, 4))
    twins = Twins(model, fallback_policy="FALLBACK_DISABLE")
    twins.step(torch.tensor([1, 2]))
    with pytest.raises(IndexError, match=r"(?s)out of range.*test_runtime\.py:\d+"):
        twins.wrapped(torch.tensor([1, 9]))
    twins.step(torch.tensor([3, 0]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(3, 5, 7), (2, 70, 1500)])
def test_ops_that_overwrite_an_operand_give_the_same_bits(shape, dtype, device):
    def body(self, x):
        h = x * self.gain
        for dim in range(3):
            h = (h * 2).softmax(dim) * 9 + (h + 1).log_softmax(dim) / 3
        for unary in (F.gelu, F.silu, torch.tanh, torch.erf, torch.sigmoid, torch.sqrt):
            h = unary(h - 0.5 * h) + 1
        return torch.where(x > 0, -(h.rsqrt().log() ** 2).exp(), h.relu() / (h + h))

    model = Net(body, gain=nn.Parameter(torch.randn(shape))).to(device, dtype)
    for plan in (None, EVERYTHING):
        Twins(model, plan=plan).step(torch.randn(shape, device=device, dtype=dtype))


def test_outputs_that_are_views_of_each_other_stay_so(device):
    def step(model):
        outputs = model(torch.ones(4, 16, device=device))
        outputs["row"].mul_(3)
        (outputs["whole"].square().sum() + outputs["row"].sum()).backward()

    def body(self, x):
        whole = self.a(x)
        return {"whole": whole, "row": whole[0]}

    twins = Twins(two_layers(body, device))
    twins.both(step)
    twins.assert_native(1)


@pytest.mark.parametrize("weights", ["transposed", "expanded"])
def test_a_gradient_may_arrive_in_any_layout(weights, device):
    factor = torch.randn(16, 64, device=device).t()
    loss = (lambda y: (factor * y).sum()) if weights == "transposed" else torch.sum
    body = lambda m, x: m.b(m.a(x).tanh().view(8, 8, 16)).view(64, 16).sin()  # noqa: E731
    for model in (two_layers(body), two_layers(lambda m, x: m.a(x).sigmoid())):
        Twins(model.to(device)).step(torch.randn(64, 16, device=device), loss=loss)


def test_a_kept_loss_does_not_hold_a_discarded_heads_activations():
    model = ORTModule(two_layers(lambda m, x: (m.a(x).sum(), m.b(x).tanh().exp())))
    x = torch.randn(4096, 16)
    model(x)[0].backward()
    losses = []
    with profile_memory() as profile:
        for _ in range(3):
            outputs = model(x)
            outputs[0].backward()
            losses.append(outputs[0])
        del outputs
    assert profile.net_bytes < 1024


def test_a_later_call_may_update_a_saved_buffer(device):
    model = ORTModule(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).to(device))
    x = torch.randn(8, 4, device=device)
    (expected,) = torch.autograd.grad(model.eval()(x).square().sum(), model[0].weight)
    loss = model(x).square().sum()
    model.train()(x)
    assert torch.equal(torch.autograd.grad(loss, model[0].weight)[0], expected)


def test_the_choice_of_attention_kernel_is_followed(device):
    body = lambda m, x: F.scaled_dot_product_attention(m.a(x), m.b(x), x)  # noqa: E731
    twins = Twins(two_layers(body, device))
    twins.step(torch.randn(2, 2, 32, 16, device=device))
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        twins.step(torch.randn(2, 2, 32, 16, device=device))
    assert twins.report.captures == 2


def test_an_interrupted_capture_leaves_the_model_usable():
    pending = [KeyboardInterrupt]

    class Interrupted(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            if pending:
                raise pending.pop()
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient

    twins = Twins(two_layers(lambda m, x: Interrupted.apply(F.dropout(m.a(x)))))
    with pytest.raises(KeyboardInterrupt):
        twins.wrapped(torch.ones(4, 16))
    twins.step(torch.ones(4, 16))
