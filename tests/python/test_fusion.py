import copy
import math
import shutil
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional

import random_kernels
import tiny_models
from lowtide import ORTModule
from twins import Net, Twins, mlp

MODELS = ["llama", "gpt2", "bert", "vit", "resnet"]


def fused(model, **options):
    return Twins(model, exact=False, **options)


def scaled(body, width=16):
    return Net(lambda m, x: body(x * m.scale), scale=nn.Parameter(torch.ones(width)))


@pytest.mark.parametrize("first", range(0, 48, 12))
def test_random_kernels_keep_the_error_bound(first, device):
    kernels = [random_kernels.check(seed, device) for seed in range(first, first + 12)]
    assert sum(count > 0 for count in kernels) >= 10


@pytest.mark.slow
@pytest.mark.parametrize("capability", ["default", "avx2"])
def test_each_instruction_set_on_several_threads(capability, monkeypatch):
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", capability)
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    subprocess.run([sys.executable, random_kernels.__file__, "100", "16"], check=True)


@pytest.mark.cuda
@pytest.mark.real_gpu("runs no machine code for compute-sanitizer to check")
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_random_kernels_under_compute_sanitizer(tool, monkeypatch):
    monkeypatch.setenv("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")
    sanitizer = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1"]
    ours = ["--kernel-name", "kns=lowtide_fused"]
    script = [sys.executable, random_kernels.__file__, "0", "40"]
    subprocess.run([*sanitizer, *ours, *script], check=True)


@pytest.mark.parametrize("name", MODELS)
def test_models_keep_the_error_bound(name, device):
    model, batch = tiny_models.build(name, device), tiny_models.batch(name, device, length=16)
    for module in model.modules():  # Its random numbers differ with the type.
        if isinstance(module, nn.Dropout):
            module.p = 0

    def run(model, autocast):
        inputs = {k: v.to(model.dtype) if k == "pixel_values" else v for k, v in batch.items()}
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            loss = model(**inputs).loss
        loss.backward()
        return [loss, torch.cat([p.grad.flatten() for p in model.parameters()])]

    exact = run(copy.deepcopy(model).double(), False)
    for autocast in (False, True):
        wrapped = ORTModule(copy.deepcopy(model))
        actual, eager = run(wrapped, autocast), run(copy.deepcopy(model), autocast)
        if autocast:  # The unit of rounding is then bfloat16's.
            actual, eager = ([t.bfloat16() for t in each] for each in (actual, eager))
        random_kernels.assert_within_bound(actual, eager, exact, name)
        report = wrapped.memory_report()
        assert report.fused_kernels > 5 and report.native_calls == 1 and not report.fallbacks


def test_exact_fuses_nothing():
    twins = Twins(mlp())
    twins.step(torch.randn(64, 16))
    assert twins.report.fused_kernels == 0


@pytest.mark.cuda_slice
def test_sizes_of_zero_and_one_and_changing_sizes(device):
    twins = fused(scaled(lambda x: functional.layer_norm(x.tanh(), [16]).softmax(-1)).to(device))
    for rows in (40, 33, 1, 0, 16, 2000):
        twins.step(torch.randn(rows, 16, device=device), loss=lambda y: (y * y).sum())
        assert twins.report.fused_kernels > 0 or rows == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize(
    "body",
    [
        lambda x: x.relu() + x.clamp(-1, 1),
        lambda x: x.tanh() + x.sigmoid(),
        lambda x: functional.silu(x) * 2,
        lambda x: (x * 4000).exp().log() / x,
        lambda x: x.sqrt() + x.rsqrt(),
        lambda x: x.softmax(-1) + x.log_softmax(-1),
        lambda x: torch.maximum(x, 1 - x) - x.amax(-1, keepdim=True),
        lambda x: torch.where(x > 0, x, x * 60000 * 60000 * 0),
    ],
)
def test_nan_and_infinity_come_out_as_in_eager(body, dtype, device):
    x = torch.randn(8, 16, device=device, dtype=dtype)
    x[0, 3], x[1, 5], x[2, 7], x[3], x[4, 0] = math.nan, math.inf, -math.inf, -math.inf, 0
    model = scaled(body).to(device, dtype)
    wrapped = ORTModule(model)
    torch.testing.assert_close(wrapped(x), model(x), equal_nan=True, rtol=1e-2, atol=1e-2)
    assert wrapped.memory_report().fused_kernels > 0


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.cuda_slice
def test_cross_entropy_with_ignored_labels(reduction, weighted, device):
    weight = torch.rand(50, device=device) if weighted else None
    twins = fused(
        Net(
            lambda m, x, y: functional.cross_entropy(m.head(x), y, weight, reduction=reduction),
            head=nn.Linear(8, 50),
        ).to(device)
    )
    x, labels = torch.randn(24, 8, device=device), torch.randint(50, (24,), device=device)
    for ignored in (0, 7, 24):
        labels[:ignored] = -100
        twins.step(x, labels, loss=torch.sum)
        assert twins.report.fused_kernels >= 2


@pytest.mark.parametrize("label", [50, -1, 2**40])
def test_a_label_out_of_range_raises_eagers_error(label):
    model = Net(lambda m, x, y: functional.cross_entropy(m.head(x), y), head=nn.Linear(8, 50))
    twins = fused(model)
    x, labels = torch.randn(24, 8), torch.randint(50, (24,))
    with pytest.raises(IndexError, match=f"Target {label} is out of bounds"):
        twins.wrapped(x, labels.index_fill(0, torch.tensor(5), label))
    twins.step(x, labels)
    assert twins.report.fused_kernels >= 2


def test_a_recomputed_value_never_decides_where_a_maximum_lies(device):
    twins = fused(scaled(lambda x: (x.tanh() * 3).exp().amax(-1)).to(device))
    twins.step(torch.randn(200, 16, device=device))
    assert twins.report.fused_kernels > 0


def test_an_unused_output_leaves_its_weights_without_gradients():
    def body(m, x):
        shared = x * m.shared
        return (shared * m.first).tanh(), (shared * m.second).sigmoid()

    weights = {name: nn.Parameter(torch.randn(16)) for name in ("shared", "first", "second")}
    twins = fused(Net(body, **weights))
    twins.step(torch.randn(64, 16), loss=lambda outputs: outputs[0].sum())
    assert twins.wrapped.second.grad is None
    assert twins.report.fused_kernels > 0


def test_kernels_do_not_overwrite_what_a_second_backward_needs():
    twins = fused(scaled(lambda x: functional.gelu(x @ x.T @ x, approximate="tanh").tanh() * 2))
    x = torch.randn(64, 16) / 8

    def twice(model):
        loss = model(x).sum()
        loss.backward(retain_graph=True)
        loss.backward()

    twins.both(twice)
    assert twins.report.fused_kernels > 0


@pytest.mark.parametrize("options", [{"memory_budget": "min"}, {"memory_opt_level": 1}], ids=str)
def test_a_saved_plan_gives_the_same_kernels_and_schedule(options, tmp_path, caplog):
    batch = tiny_models.batch("llama", length=32)
    first = fused(tiny_models.build("llama"), **options)
    first.step(**batch)
    first.wrapped.save_plan(tmp_path / "plan.json")
    again = fused(tiny_models.build("llama"), plan=tmp_path / "plan.json")
    again.step(**batch)
    assert "plan.json" not in caplog.text
    assert again.report.fused_kernels == first.report.fused_kernels > 0
    assert again.report.recomputed == first.report.recomputed

    exact = Twins(tiny_models.build("llama"), plan=tmp_path / "plan.json")
    exact.step(**batch)
    assert exact.report.recomputed_ops > 0
    assert "was not saved with exact=True" in caplog.text


@pytest.mark.cuda
@pytest.mark.real_gpu("would need 40 GiB of host memory for it")
def test_more_than_two_billion_elements():
    if torch.cuda.mem_get_info()[0] < 40 << 30:
        pytest.skip("needs 40 GiB of GPU memory")
    model = scaled(lambda x: x.tanh() + 1, 4096).to("cuda", torch.bfloat16)
    x = torch.randn((1 << 19) + 8, 4096, device="cuda", dtype=torch.bfloat16)
    wrapped = ORTModule(model)
    torch.testing.assert_close(wrapped(x)[-16:], model(x[-16:]))
    assert wrapped.memory_report().fused_kernels > 0


@pytest.mark.parametrize(
    "options", [{}, {"memory_opt_level": 0}, {"memory_budget": "min"}], ids=str
)
def test_norms_of_narrow_inputs_with_wide_weights(options):
    norms = [nn.LayerNorm(16), nn.BatchNorm1d(8), nn.GroupNorm(2, 8)]
    model = nn.Sequential(*(layer for norm in norms for layer in (nn.Linear(16, 16), norm)))
    twins = fused(model, **options)
    x, target = torch.randn(2, 32, 8, 16)
    for contender in (twins.plain, twins.wrapped):
        with torch.autocast("cpu"):
            output = contender(x)
        functional.mse_loss(output.float(), target).backward()
    expected, actual = (
        torch.cat([p.grad.flatten() for p in m.parameters()]) for m in (twins.plain, model)
    )
    assert (actual - expected).norm() < 0.03 * expected.norm()
    twins.assert_native(1)
    assert twins.report.fused_kernels > 0


@torch.library.custom_op("lowtide_tests::narrowing", mutates_args=())
def narrowing(x: torch.Tensor) -> torch.Tensor:
    return x.bfloat16()


narrowing.register_fake(torch.empty_like)


def test_an_operand_of_another_type_than_its_fake_is_never_misread(device):
    model = Net(
        lambda m, x: (narrowing(x) * m.scale).tanh() + 1, scale=nn.Parameter(torch.ones(16))
    )
    twins = fused(model.to(device), whole=False)
    twins.step(torch.randn(64, 16, device=device))
    assert "runs op by op" in twins.report.fallbacks[0]


@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.BatchNorm1d])
def test_a_norm_keeps_the_error_bound_when_the_mean_dwarfs_the_spread(norm, device):
    def results(model, x):
        model.zero_grad()
        output = model(x)
        output.sin().sum().backward()
        return [output.detach(), *(weight.grad for weight in model.parameters())]

    plain = Net(lambda m, x: m.norm(x).tanh(), norm=norm(96)).to(device)
    wrapper, x = ORTModule(copy.deepcopy(plain)), torch.randn(200, 96, device=device) + 3000
    truth = results(copy.deepcopy(plain).double(), x.double())
    random_kernels.assert_within_bound(results(wrapper, x), results(plain, x), truth, "norm")
    assert wrapper.memory_report().fused_kernels > 0


@pytest.mark.parametrize("centre", [-3, -1.7, -1, 0, 2])
def test_gelu_is_as_accurate_as_eagers_in_each_part_of_its_range(centre, device):
    plain = scaled(lambda x: functional.gelu(x * 2 / 2)).to(device)
    wrapper, x = ORTModule(copy.deepcopy(plain)), torch.randn(200, 16, device=device) / 5 + centre
    truth = functional.gelu(x.double())
    ours, eagers = ((model(x) - truth).norm() for model in (wrapper, plain))
    assert ours <= 1.5 * eagers
    assert wrapper.memory_report().fused_kernels > 0
