"""ORTModule's arguments, variables, fallback and reports."""

import hashlib
import inspect
import logging
import types

import pytest
import torch
from torch import nn

from lowtide import CaptureError, DebugOptions, FallbackPolicy, LogLevel, LowtideError, ORTModule
from twins import Net, Twins, mlp


def untraceable(self, x):
    return self.a(x) * len(hashlib.sha256(x.numpy().tobytes()).hexdigest())


def test_the_wrapper_passes_for_the_model():
    model = mlp()
    wrapped = ORTModule(model)
    assert isinstance(wrapped, nn.Sequential)
    assert isinstance(wrapped, ORTModule)
    assert wrapped.module is model
    assert list(wrapped.state_dict()) == list(model.state_dict())
    assert inspect.signature(wrapped.forward) == inspect.signature(model.forward)
    assert inspect.signature(type(wrapped).forward) == inspect.signature(nn.Sequential.forward)
    assert wrapped.eval() is wrapped
    assert not model.training


def test_each_wrapper_has_its_own_captures_and_dynamo_is_left_alone():
    settings = torch._dynamo.config.get_config_copy()
    for width in range(2, 14):
        wrapped = ORTModule(nn.Linear(width, 2))
        wrapped(torch.ones(3, width)).sum().backward()
        assert wrapped.memory_report().native_calls == 1
    assert torch._dynamo.config.get_config_copy() == settings


def test_calls_without_gradients_need_no_plan():
    twins = Twins(mlp())
    with torch.no_grad():
        twins.both(lambda model: model(torch.ones(2, 16)))
    assert twins.report.captures == 0
    with pytest.raises(LowtideError, match="no plan yet"):
        twins.wrapped.save_plan("unused.json")


def test_logging_does_not_split_the_graph(caplog, capsys):
    logger = logging.getLogger("a.model")

    def body(self, x):
        logger.warning("with %d layers", 1)
        print("printed")
        return self.a(x)

    wrapped = ORTModule(Net(body, a=nn.Linear(2, 2)))
    for _ in range(2):
        wrapped(torch.ones(3, 2))
    assert wrapped.memory_report().native_calls == 2
    assert "with 1 layers" in caplog.text
    assert capsys.readouterr().out == "printed\nprinted\n"


def test_a_fallback_is_reported_once_with_the_users_line(caplog):
    twins = Twins(Net(untraceable, a=nn.Linear(2, 2)))
    for _ in range(2):
        twins.both(lambda model: model(torch.ones(3, 2)).sum().backward())
    (reason,) = twins.report.fallbacks
    assert f"test_wrapper.py:{untraceable.__code__.co_firstlineno + 1}" in reason
    assert caplog.text.count(reason) == 1
    assert reason in str(twins.report)


@pytest.mark.parametrize(
    "policy",
    ["FALLBACK_DISABLE", FallbackPolicy.FALLBACK_UNSUPPORTED_DEVICE, FallbackPolicy(1 | 32)],
)
def test_a_policy_can_refuse_the_fallback(policy):
    wrapped = ORTModule(Net(untraceable, a=nn.Linear(2, 2)), fallback_policy=policy)
    with pytest.raises(CaptureError, match=r"test_wrapper\.py:\d+"):
        wrapped(torch.ones(3, 2))


def test_a_wrong_call_raises_eagers_error_and_is_no_fallback():
    twins = Twins(mlp())
    with pytest.raises(RuntimeError, match="normalized_shape"):
        twins.wrapped(torch.ones(2, 5))
    twins.step(torch.ones(2, 16))


def test_ort_variables_apply_unless_an_argument_is_given(monkeypatch):
    def recomputes(**options):
        twins = Twins(mlp(), **options)
        twins.step(torch.ones(2, 16))
        return twins.report.recomputed_ops > 0

    monkeypatch.setenv("ORTMODULE_MEMORY_OPT_LEVEL", " 1 ")
    assert recomputes()
    assert not recomputes(memory_opt_level=0)
    monkeypatch.setenv("ORTMODULE_MEMORY_OPT_LEVEL", "0")
    monkeypatch.setenv("ORTMODULE_MEMORY_OPT_CONFIG", "BiasGelu+:1:-1,Dropout+:1:-1")
    assert recomputes()
    assert not recomputes(plan=[])


@pytest.mark.parametrize(
    ("name", "choices"),
    [
        ("MEMORY_OPT_LEVEL", "0, 1 or 2"),
        ("LOG_LEVEL", "DEVINFO"),
        ("FALLBACK_POLICY", "FALLBACK_DISABLE"),
    ],
)
def test_a_bad_variable_is_named_with_its_choices(name, choices, monkeypatch):
    monkeypatch.setenv(f"ORTMODULE_{name}", "7")
    with pytest.raises(ValueError, match=f"ORTMODULE_{name}.*{choices}"):
        ORTModule(mlp())


def test_info_gives_the_plan_table_and_names_idle_variables(monkeypatch, caplog):
    monkeypatch.setenv("ORTMODULE_SKIPCHECK_POLICY", "SKIP_CHECK_DEVICE")
    ORTModule(mlp())(torch.ones(2, 16))
    assert [record for record in caplog.records if record.name == "lowtide"] == []
    wrapped = ORTModule(mlp(), DebugOptions(log_level=LogLevel.INFO))
    for _ in range(2):
        wrapped(torch.ones(2, 16))
    assert caplog.text.count("ORTMODULE_SKIPCHECK_POLICY") == 1
    assert caplog.text.count("Symbolic") == 1


def test_debug_options_check_their_arguments_and_save_graphs(tmp_path):
    with pytest.raises(TypeError, match="LogLevel"):
        DebugOptions(log_level=2)
    with pytest.raises(ValueError, match="onnx_prefix"):
        DebugOptions(save_onnx=True, save_path=tmp_path)
    with pytest.raises(OSError, match="not a writable folder"):
        DebugOptions(save_onnx=True, onnx_prefix="a", save_path=tmp_path / "missing")
    options = DebugOptions(save_onnx=True, onnx_prefix="net", save_path=tmp_path)
    ORTModule(mlp(), options)(torch.ones(2, 16))
    assert b"addmm" in (tmp_path / "net_graph_1.onnx").read_bytes()


def test_a_failed_save_leaves_nothing_behind(tmp_path):
    wrapped = ORTModule(mlp(), memory_opt_level=1)
    wrapped(torch.ones(2, 16))
    (tmp_path / "folder").mkdir()
    for path in (tmp_path / "folder", tmp_path / "missing" / "plan.json"):
        with pytest.raises(OSError, match=path.name):
            wrapped.save_plan(path)
    assert [path.name for path in tmp_path.iterdir()] == ["folder"]


def test_a_method_that_replaces_forward_runs_in_the_runtime():
    def patch(model):
        original = model.forward

        def forward(self, x, skip=False):
            return self[0](x) if skip else original(x) * 2

        model.forward = types.MethodType(forward, model)

    twins = Twins(mlp(), whole=False)
    patch(twins.plain), patch(twins.wrapped)
    twins.step(torch.ones(2, 16), skip=True)
    assert twins.report.fallbacks == []
    twins.step(torch.ones(2, 16))


def test_a_models_own_method_wins_over_the_wrappers():
    class Reporting(torch.nn.Linear):
        def memory_report(self):
            return "the model's"

    wrapped = ORTModule(Reporting(2, 2))
    wrapped(torch.ones(2))
    assert wrapped.memory_report() == "the model's"
    assert ORTModule.memory_report(wrapped).native_calls == 1


@pytest.mark.parametrize("plan", [[], "[]"], ids=repr)
def test_an_empty_plan_in_onnx_runtimes_form_decides_alone(plan):
    wrapped = ORTModule(torch.nn.Linear(2, 2), plan=plan)
    wrapped(torch.ones(2))
    assert wrapped.memory_report().budget_bytes is None
