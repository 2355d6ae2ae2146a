"""model.export() and its replay in lowtide-run."""

import collections
import gc
import re
import types
import weakref

import onnx
import pytest
import torch
from safetensors.torch import load_file, save_file

import tiny_models
from lowtide import DebugOptions, LowtideError, ORTModule
from lowtide._cli import main
from saved_graphs import SEED, Exported, call, figure
from twins import Net, assert_same, mlp

Scored = collections.namedtuple("Scored", "loss logits")


def regression(layers=3):
    return Net(lambda self, x: (self.layers(x).tanh() * 2).square().mean(), layers=mlp(layers))


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    torch.manual_seed(0)
    batch = {"x": torch.randn(256, 16)}
    return Exported(regression(), batch, tmp_path_factory.mktemp("export"), memory_budget="min")


@pytest.mark.parametrize("name", ["llama", "gpt2", "bert", "vit", "resnet"])
def test_a_workload_replays_with_the_wrappers_loss_gradients_and_peak(name, device, tmp_path):
    batch = tiny_models.batch(name, device, rows=8, length=32, padded=True)
    saved = Exported(tiny_models.build(name, device), batch, tmp_path, memory_budget="min")
    onnx.checker.check_model(saved.path, full_check=True)
    assert saved.report.recomputed_ops > 0
    printed = saved.replay("--steps", 1)
    assert "skipped" not in printed and "schedule" not in printed
    assert figure("predicted peak", printed) == saved.report.predicted_peak_bytes
    if device == "cpu":  # On a GPU, the first step also allocates the libraries' workspaces.
        assert figure(", peak", printed) == pytest.approx(saved.peak, rel=0.01)


def test_the_file_holds_the_unoptimized_graph_under_sensible_names(exported):
    model = onnx.load(exported.path)
    assert {entry.key: entry.value for entry in model.metadata_props}["lowtide.format"] == "1"
    assert {node.domain for node in model.graph.node} == {"org.pytorch.aten", "lowtide"}
    assert not any(node.op_type in ("fused", "chunked") for node in model.graph.node)
    assert any(node.name.startswith("layers.0.1/addmm") for node in model.graph.node)
    assert {"output_0", "layers.0.1.weight.grad"} <= {output.name for output in model.graph.output}
    stored = {t.name: onnx.numpy_helper.to_array(t).copy() for t in model.graph.initializer}
    for name, weight in exported.wrapped.state_dict().items():
        assert_same(torch.from_numpy(stored[name]), weight, name)
    assert "x" not in stored


def test_weights_may_be_moved_into_the_file(exported):
    path = exported.path.with_name("whole.onnx")
    onnx.save(onnx.load(exported.path), path)
    exported.replay(path=path)


def test_replay_with_the_records_off(exported):
    printed = exported.replay("--no-records", exact=False)
    assert re.search(r"skipped fuse\w* \(\d+ records\): records are off", printed)
    assert figure(", peak", printed) <= 1.05 * figure("predicted peak", printed)
    assert figure("predicted peak", printed) < exported.report.unoptimized_peak_bytes


def test_replay_with_a_record_whose_node_is_gone(exported):
    path = exported.with_decisions(
        lambda text: re.sub(r'(record "fuse\w*" \[)"\w+"', r'\1"lost"', text, count=1)
    )
    printed = exported.replay(path=path, exact=False)
    assert re.search(r"skipped fuse\w* of %lost.*: its node %lost is gone", printed)
    assert figure(", peak", printed) <= 1.05 * figure("predicted peak", printed)


def test_an_unknown_action_is_an_error(exported):
    path = exported.with_decisions(lambda text: text.replace("\n", '\nrecord "teleport" []\n', 1))
    assert 'unknown action "teleport"' in call("lowtide-run", path, exported.inputs, status=1)


def test_replay_under_another_assignment_by_annotations(exported, tmp_path, device, capsys):
    config, annotated = tmp_path / "layers.txt", tmp_path / "annotated.onnx"
    config.write_text("near: layers.1\r\nno colon\r\n far : tanh_,, nowhere\r\n", "utf-16")
    flags = ["--config_file_path", config, "--model_path", exported.path]
    assert main(["annotate", *map(str, flags), "--annotated_model", str(annotated)]) == 0
    assert "'nowhere' is in no node's name" in capsys.readouterr().err
    for node in onnx.load(annotated).graph.node:
        wanted = "far" if "tanh_" in node.name else "near" if "layers.1" in node.name else None
        assert {e.key: e.value for e in node.metadata_props}.get("layer_ann") == wanted

    flags = ["--providers", f"{device},cpu", "--layer-assignment", "cpu(far, near)"]
    printed = exported.replay(*flags, path=annotated, exact=False)
    assert re.search(r"skipped fuse\w* of .*provider", printed)
    assert figure("predicted peak", printed) > 0


def test_attention_in_blocks_replays(tmp_path):
    def body(self, x):
        q = self.fc(x)
        return ((q @ x.mT).tanh().softmax(-1) @ q).square().mean()

    model, batch = Net(body, fc=torch.nn.Linear(8, 8)), {"x": torch.randn(2, 1024, 8)}
    saved = Exported(model, batch, tmp_path, memory_budget="min")
    assert saved.report.chunked_regions == 1
    assert figure(", peak", saved.replay()) == pytest.approx(saved.peak, rel=0.01)


def test_a_chunked_head_replays_and_can_be_left_out(tmp_path):
    def body(self, x, labels):
        logits = self.head(self.fc(x).tanh())
        return Scored(torch.nn.functional.cross_entropy(logits, labels), logits)

    model = Net(body, fc=torch.nn.Linear(8, 8), head=torch.nn.Linear(8, 2048))
    batch = {"x": torch.randn(1024, 8), "labels": torch.randint(2048, (1024,))}
    saved = Exported(model, batch, tmp_path, memory_budget="30%")
    assert saved.report.chunked_regions == 1
    assert figure(", peak", saved.replay()) == pytest.approx(saved.peak, rel=0.01)
    printed = saved.replay("--no-records", exact=False)
    assert "skipped chunk" in printed and figure("predicted peak", printed) > 3 * saved.peak

    out = tmp_path / "planned.onnx"
    printed = call("lowtide-opt", saved.path, "--budget", "20%", "-o", out)
    assert "chunk records" in printed
    peak = figure(", peak", saved.replay(path=out, exact=False))
    assert peak <= 0.21 * figure("unoptimized peak", printed)
    assert "needs at least" in call(
        "lowtide-opt", out, "--budget", "20%", "--passes", "fuse", status=1
    )
    call("lowtide-opt", saved.path, "--budget", "20%", "-o", out, "--apply")
    onnx.checker.check_model(out)
    saved.replay(path=out, exact=False)


@pytest.mark.cuda
@pytest.mark.cuda_slice
def test_transfers_are_saved_and_replayed(tmp_path):
    plan = {"version": 1, "rules": [{"action": "offload", "module": "*"}]}
    batch = {"x": torch.randn(4096, 16, device="cuda")}
    saved = Exported(regression(1).cuda(), batch, tmp_path, plan=plan)
    assert saved.report.offloaded_bytes > 0
    printed = saved.replay()
    assert "kept instead" not in printed
    assert figure("peak", printed) == pytest.approx(saved.peak, abs=4096)


def test_symbolic_sizes_serve_other_batches(tmp_path):
    saved = Exported(regression(1), {"x": torch.randn(4, 16)}, tmp_path, exact=True)
    saved.step({"x": torch.randn(6, 16)})
    saved.wrapped.export(saved.path)
    (x,) = (item for item in onnx.load(saved.path).graph.input if item.name == "x")
    assert x.type.tensor_type.shape.dim[0].dim_param == "x_dim0"
    saved.feed({"x": torch.randn(9, 16)})
    assert "not those of the export" in saved.replay()


def test_constants_attributes_and_numbers_are_stored(tmp_path):
    def body(self, x, scale):
        return (self.fc(x) * self.table * self.wide * torch.tensor([1.0, 2.0]) * scale).sum()

    model = Net(body, fc=torch.nn.Linear(2, 2), wide=torch.randn(1, 2).expand(3, 2))
    model.table = torch.randn(2)
    saved = Exported(model, {"x": torch.randn(3, 2), "scale": 0.5}, tmp_path, exact=True)
    batch = {"x": torch.randn(3, 2), "scale": 0.25}
    saved.step(batch)
    saved.step(batch | {"scale": 4.0})
    saved.wrapped.export(saved.path)
    saved.feed(batch | {"scale": 4.0})
    saved.replay()


def test_a_batch_inside_an_object_is_not_stored(tmp_path):
    wrapped = ORTModule(Net(lambda self, batch: self.fc(batch.x).sum(), fc=torch.nn.Linear(2, 2)))
    batch = types.SimpleNamespace(x=torch.ones(3, 2))
    wrapped(batch)
    wrapped.export(tmp_path / "model.onnx")
    stored = onnx.load(tmp_path / "model.onnx").graph.initializer
    assert {tensor.name for tensor in stored} == {"fc.weight", "fc.bias"}


def test_several_steps_train_as_sgd_does(tmp_path):
    model = regression(1)
    batches = [{"x": torch.randn(8, 16)} for _ in range(2)]
    saved = Exported(model, batches[0], tmp_path, exact=True)
    save_file(batches[1], tmp_path / "second")
    flags = "--steps", 3, "--lr", 0.25, "--seed", SEED, "-o", tmp_path / "trained"
    call("lowtide-run", saved.path, saved.inputs, tmp_path / "second", *flags)
    optimizer = torch.optim.SGD(model.parameters(), 0.25)
    torch.manual_seed(SEED)
    for step in range(3):
        optimizer.zero_grad()
        model(**batches[step % 2]).backward()
        optimizer.step()
    trained = load_file(tmp_path / "trained")
    for name, weight in model.state_dict().items():
        assert_same(trained[name], weight, name)


def test_a_model_without_a_loss_takes_its_outputs_gradient(tmp_path):
    wrapped, x, gradient = ORTModule(torch.nn.Linear(4, 3)), torch.randn(2, 4), torch.randn(2, 3)
    wrapped(x).backward(gradient)
    wrapped.export(tmp_path / "model.onnx")
    arguments = tmp_path / "model.onnx", tmp_path / "batch", "-o", tmp_path / "results"
    save_file({"input": x}, tmp_path / "batch")
    assert "no output is a scalar loss" in call("lowtide-run", *arguments, status=1)
    save_file({"input": x, "output_0.grad": gradient}, tmp_path / "batch")
    call("lowtide-run", *arguments)
    assert_same(load_file(tmp_path / "results")["weight.grad"], wrapped.weight.grad)


def test_a_python_op_exports_and_is_refused_by_name(tmp_path):
    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return torch.from_numpy(x.detach().numpy() * 2)

        @staticmethod
        def backward(ctx, gradient):
            return gradient * 2

    model = Net(lambda self, x: Doubled.apply(self.fc(x)).sum(), fc=torch.nn.Linear(2, 2))
    saved = Exported(model, {"x": torch.ones(2, 2)}, tmp_path)
    onnx.checker.check_model(saved.path)
    assert re.search(r"PythonOp \S*Doubled", call("lowtide-run", saved.path, status=1))


def test_export_says_why_it_cannot_and_loses_nothing(tmp_path):
    wrapped = ORTModule(torch.nn.Linear(2, 2))
    with pytest.raises(LowtideError, match="first call the model"):
        wrapped.export(tmp_path / "model.onnx")
    x = torch.ones(2, 2)
    wrapped(x)
    argument = weakref.ref(x)
    del x
    gc.collect()
    assert argument() is None
    with pytest.raises(FileNotFoundError, match="missing"):
        wrapped.export(tmp_path / "missing" / "model.onnx")
    with pytest.raises(IsADirectoryError):
        wrapped.export(tmp_path)
    wrapped.half()
    with pytest.raises(LowtideError, match="weight has changed its type"):
        wrapped.export(tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_save_onnx_writes_the_graph_before_and_after(tmp_path):
    options = DebugOptions(save_onnx=True, onnx_prefix="net", save_path=tmp_path)
    ORTModule(regression(1), options)(torch.ones(256, 16))
    for name, is_fused in (("net_graph_1.onnx", False), ("net_graph_1_optimized.onnx", True)):
        onnx.checker.check_model(tmp_path / name)
        assert is_fused == any(n.op_type == "fused" for n in onnx.load(tmp_path / name).graph.node)
        assert "predicted peak" in call("lowtide-opt", tmp_path / name, "--passes", "")


def test_lowtide_opt_plans_a_file_anew(tmp_path):
    saved = Exported(regression(), {"x": torch.randn(256, 16)}, tmp_path, exact=True)
    (tmp_path / "elsewhere").mkdir()
    out = tmp_path / "elsewhere" / "planned.onnx"
    for flags in (["--budget", "70%"], ["--level", "1"], ["--plan", "Gemm+:1:-1"]):
        printed = call("lowtide-opt", saved.path, "-o", out, "--exact", *flags)
        assert "BiasGelu+Dropout+:1:-1" in printed
        share = 0.7 if "--budget" in flags else 0.99
        assert figure("predicted peak", printed) <= share * figure("unoptimized peak", printed)
        assert figure(", peak", saved.replay(path=out)) <= 1.05 * figure("predicted peak", printed)
    assert "fuse_forward records" in call(
        "lowtide-opt", saved.path, "--passes", "fuse", "-o", out, "--apply"
    )
    saved.replay(path=out, exact=False)
    assert "records" not in call("lowtide-opt", saved.path, "--passes", "")
    assert "needs at least" in call("lowtide-opt", saved.path, "--budget", "1KiB", status=1)
