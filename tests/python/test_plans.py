"""JSON plans on real models: ONNX Runtime's ids, Lowtide's rules, saved plans and bad plans."""

import contextlib
import copy
import dataclasses
import json
import pickle
from pathlib import Path

import pytest
import torch
import transformers as hf

from lowtide import ORTModule, PlanError

ROOT = Path(__file__).parents[2]
SAMPLES = ROOT / "tests" / "samples"
SCHEMA = json.loads((ROOT / "configs" / "plan.schema.json").read_text())
EXAMPLES = sorted(set((ROOT / "configs").glob("*.json")) - {ROOT / "configs" / "plan.schema.json"})
# The cluster ids in ONNX Runtime's docs, tests and pull requests.
PUBLISHED = json.loads((SAMPLES / "plan_ort_ids.json").read_text())
LAYERS = 3


class Case:
    """A tiny model with dropout, and one batch. `name` is like "bert-eager-autocast"."""

    def __init__(self, name, device="cpu"):
        family, attention, *rest = name.split("-")
        self.device, self.autocast = device, bool(rest)
        torch.manual_seed(0)
        size = {"vocab_size": 64, "hidden_size": 32, "num_attention_heads": 2}
        size |= {"num_hidden_layers": LAYERS, "attn_implementation": attention}
        ids = torch.randint(64, (4, 48), device=device)
        self.batch = {"input_ids": ids, "labels": ids}
        if family == "bert":
            model = hf.BertForMaskedLM(hf.BertConfig(intermediate_size=64, **size))
            self.batch["attention_mask"] = torch.ones_like(ids).tril(44)
        else:
            config = hf.GPT2Config(use_cache=False, bos_token_id=0, eos_token_id=0, **size)
            model = hf.GPT2LMHeadModel(config)
            model.loss_type = "ForCausalLM"
        self.model = model.to(device).train()

    def gradients(self, module):
        torch.manual_seed(1)
        module.zero_grad()
        precision = torch.autocast(self.device) if self.autocast else contextlib.nullcontext()
        with precision:
            loss = module(**self.batch).loss
        loss.backward()
        return [parameter.grad for parameter in module.parameters()]

    def train(self, **options):
        """One step under a plan, checked against eager. Returns the wrapper."""
        wrapper = ORTModule(copy.deepcopy(self.model), **options)
        actual, expected = self.gradients(wrapper), self.gradients(self.model)
        if self.autocast and not options.get("exact"):  # Fused sums round differently.
            actual, expected = (
                torch.cat([g.flatten() for g in each]) for each in (actual, expected)
            )
            assert (actual - expected).norm() < 0.01 * expected.norm()
        else:
            torch.testing.assert_close(actual, expected)
        report = wrapper.memory_report()
        assert (report.native_calls, report.fallbacks) == (1, [])
        return wrapper

    def recomputed(self, **options):
        return self.train(**options).memory_report().recomputed


def validate(plan):
    pytest.importorskip("jsonschema").validate(plan, SCHEMA)


def paths_of(recomputed, op):
    return [path for path, name, _ in recomputed if op in name]


def test_all_published_ids_parse_in_both_forms(monkeypatch):
    assert len(PUBLISHED) == 25
    validate(PUBLISHED)
    case = Case("bert-eager")
    from_file = case.recomputed(plan=SAMPLES / "plan_ort_ids.json")
    monkeypatch.setenv("ORTMODULE_MEMORY_OPT_CONFIG", ", ".join(PUBLISHED))
    assert from_file
    assert case.recomputed() == from_file


@pytest.mark.parametrize(
    ("name", "cluster", "op", "path"),
    [
        (
            "bert-sdpa",
            "BiasGelu+",
            "gelu",
            "bert.encoder.layer.{}.intermediate.intermediate_act_fn",
        ),
        ("bert-eager", "Gelu+", "gelu", "bert.encoder.layer.{}.intermediate.intermediate_act_fn"),
        ("bert-eager", "BiasSoftmax+", "softmax", "bert.encoder.layer.{}.attention.self"),
        ("gpt2-sdpa", "FastGelu+", "tanh", "transformer.h.{}.mlp.act"),
        ("gpt2-eager", "BiasSoftmax+", "softmax", "transformer.h.{}.attn"),
    ],
)
def test_a_count_selects_the_first_layers(name, cluster, op, path, device):
    recomputed = Case(name, device).recomputed(plan=[f"{cluster}:1:2"])
    assert paths_of(recomputed, op) == [path.format(layer) for layer in (0, 1)]


@pytest.mark.parametrize(
    ("name", "config", "origin"),
    [
        ("bert-eager", "Dropout+:1:-1", "dropout"),
        ("gpt2-sdpa", "BitmaskDropout+:1:-1", "dropout"),
        ("gpt2-eager", "FusedMatMul+:1:-1", "matmul"),
        ("bert-eager-autocast", "FusedMatMul+Add+Reshape+:1:-1", "addmm"),
        ("bert-eager", "Reshape+Where+BiasSoftmax+:1:-1", "where"),
        ("gpt2-eager", "Reshape+:1:-1", "clone"),
        ("gpt2-sdpa", "Add+:1:-1", "aten.add."),
        ("bert-sdpa-autocast", "Cast+:1:-1", "_to_copy"),
        ("gpt2-eager-autocast", "Cast+:2:-1", "_to_copy"),
    ],
)
def test_published_plans_select_their_ops(name, config, origin, device, caplog):
    report = Case(name, device).train(plan=[config]).memory_report()
    assert any(origin in op or origin == call for _, op, call in report.recomputed)
    assert any(row.on for row in report.plan_table)
    assert "matches no" not in caplog.text


def test_an_id_that_matches_nothing_gets_a_warning(caplog):
    assert Case("bert-sdpa").recomputed(plan=["BaisGelu+:1:-1"]) == []
    assert 'the nearest ids are "BiasGelu+:1:-1"' in caplog.text


def test_rows_of_the_table_paste_back(device):
    case = Case("gpt2-eager", device)
    table = case.train(plan=[]).memory_report().plan_table
    assert not any(row.on for row in table)
    pasted = case.train(plan=[row.config for row in table[:3]]).memory_report().plan_table
    applied = [(row.config, row.applied) for row in pasted if row.on]
    assert applied == [(row.config, row.frequency) for row in table[:3]]
    assert pickle.loads(pickle.dumps(table)) == table


def test_rules_select_by_module_op_and_occurrence(device):
    rule = {"action": "recompute", "module": "*.layer.*", "op": "gelu", "occurrence": [0, -1]}
    recomputed = Case("bert-sdpa", device).recomputed(
        plan={"version": 1, "rules": [rule]}, memory_opt_level=0
    )
    assert [path.split(".")[3] for path, _, _ in recomputed] == ["0", str(LAYERS - 1)]


def test_a_rule_amends_a_level(device):
    plan = {"version": 1, "rules": [{"action": "keep", "module": "transformer.h.1"}]}
    recomputed = Case("gpt2-sdpa", device).recomputed(plan=plan, memory_opt_level=1)
    assert paths_of(recomputed, "tanh") == ["transformer.h.0.mlp.act", "transformer.h.2.mlp.act"]


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_examples_follow_the_schema_and_save_memory(path, device, caplog):
    validate(json.loads(path.read_text()))
    report = Case("bert-sdpa", device).train(plan=path).memory_report()
    assert report.predicted_peak_bytes < report.unoptimized_peak_bytes
    assert path.name not in caplog.text


@pytest.mark.parametrize(
    "options",
    [
        {"memory_opt_level": 2},
        {"plan": ["FastGelu+:1:2", "Dropout+:1:-1", "Cast+:2:3"]},
        {"plan": ROOT / "configs" / "keep_attention.json"},
    ],
    ids=["level2", "ids", "rules"],
)
def test_a_saved_plan_gives_the_same_step(options, device, tmp_path, caplog):
    case = Case("gpt2-sdpa-autocast", device)
    first = case.train(**options)
    first.save_plan(tmp_path / "saved.json")
    validate(json.loads((tmp_path / "saved.json").read_text()))
    second = case.train(plan=tmp_path / "saved.json")
    # A plan in Lowtide's form has the default budget.
    same = [
        dataclasses.replace(
            m.memory_report(), budget_bytes=None, planning_seconds=0, capture_seconds=0
        )
        for m in (first, second)
    ]
    assert same[0] == same[1]
    assert "saved.json" not in caplog.text


@pytest.mark.parametrize("name", ["plan_v1.json", "plan_v2.json"])
def test_each_versions_sample_follows_the_schema(name):
    validate(json.loads((SAMPLES / name).read_text()))


@pytest.mark.parametrize(
    "plan",
    [
        ["BiasGelu+:1"],
        ["BiasGelu+:3:-1"],
        ["BiasGelu+:1:-2"],
        [1],
        {},
        {"version": 4},
        {"version": 1, "segments": []},
        {"version": 2, "segments": [{"rules": []}]},
        {"version": 2, "checkpoints": [-1]},
        {"version": 1, "level": 1},
        {"version": 1, "layerwise": True},
        {"version": 1, "rules": [{"action": "keep"}]},
        {"version": 1, "rules": [{"action": "drop", "op": "gelu"}]},
        {"version": 1, "rules": [{"action": "keep", "op": []}]},
        {"version": 1, "rules": [{"action": "keep", "op": "gelu", "id": "Gelu+"}]},
        {"version": 1, "rules": [{"action": "keep", "id": "Gelu+:1:-1"}]},
        {"version": 1, "rules": [{"action": "keep", "op": "gelu", "occurrence": {"first": -1}}]},
        {"version": 1, "schedule": {"graph": "0", "forward": [[1]], "backward": []}},
    ],
    ids=json.dumps,
)
def test_the_schema_and_the_reader_refuse_the_same_plans(plan):
    with pytest.raises(pytest.importorskip("jsonschema").ValidationError):
        validate(plan)
    with pytest.raises(PlanError):
        ORTModule(torch.nn.Linear(2, 2), plan=plan)


def test_a_broken_file_is_reported_with_its_position(tmp_path):
    path = tmp_path / "plan.json"
    path.write_text('[\r\n  "Add+:1:-1", // é\r\n  "Gelu+:7:-1",\r\n]', "utf-16", newline="")
    with pytest.raises(PlanError) as caught:
        ORTModule(torch.nn.Linear(2, 2), plan=path)
    error = caught.value
    assert (error.file, error.line, error.column) == (str(path), 3, 10)
    assert error.cause.startswith("the strategy must be")
    assert str(error) == f"{path}:3:10: {error.cause}"


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(PlanError, match=r"nowhere\.json: cannot read the plan file"):
        ORTModule(torch.nn.Linear(2, 2), plan=str(tmp_path / "nowhere.json"))
