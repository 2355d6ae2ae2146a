import contextlib
import dataclasses
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

import compare
import compare_context
import compare_results
import compare_targets
import reporting
import simulator
import workloads
from compare_contenders import PEERS, Lowtide
from compare_results import Results, Row, Run
from compare_workers import Field, Setting

SAMPLE = Path(__file__).parents[1] / "samples/compare_v1.json"


def run_of(workload, milliseconds, **changes):
    """A full-size run in which Lowtide meets whatever the times do not decide."""
    rows = {
        name: Row(name, None, 100, [time / 1e3], 1 if name.startswith("lowtide") else 9, loss=2)
        for name, time in milliseconds.items()
    }
    for name, fields in changes.items():
        rows[name] = dataclasses.replace(rows[name], **fields)
    return Run(workload, "cuda", True, "a GPU", 1, 60, rows)


def misses(run, capsys):
    compare_targets.judge_run(run, reporting.Verdicts())
    return [line for line in capsys.readouterr().out.splitlines() if line.startswith("MISSED")]


@pytest.mark.parametrize(
    ("workload", "peer", "ours", "slowest"),
    [
        ("llama", "compile", "lowtide", 100),
        ("vit", "compile", "lowtide", 105),
        ("vit", "checkpointing", "lowtide-at-checkpointing", 100),
        ("bert", "compile", "lowtide-at-compile", 100 / 1.10),
        ("llama", "liger-checkpointed", "lowtide-at-liger-checkpointed", 100 / 1.15),
        ("llama", "compile", compare_targets.AT_A_THIRD, 110),
    ],
)
def test_each_time_target_has_its_limit(workload, peer, ours, slowest, capsys):
    assert not misses(run_of(workload, {peer: 100, ours: slowest - 0.1}), capsys)
    assert len(misses(run_of(workload, {peer: 100, ours: slowest + 0.1}), capsys)) == 1


@pytest.mark.parametrize(
    ("fields", "target"),
    [
        ({"fallbacks": ["a layer ran eagerly"]}, "a layer ran eagerly"),
        ({"budget_bytes": 99}, "budgets are kept"),
        ({"loss": float("nan")}, "loss is eager's"),
        ({"first_step_seconds": 5}, "cold first step"),
        ({"step_bytes": 101}, "no more memory"),
        ({"error": "BudgetError", "seconds": []}, "with no budget"),
    ],
)
def test_a_fault_of_lowtides_is_a_miss(fields, target, capsys):
    run = run_of("vit", {"eager": 9, "compile": 5, "lowtide": 4}, lowtide=fields)
    assert any(target in line for line in misses(run, capsys))


@pytest.mark.parametrize("fields", [{"fallbacks": ["a break"]}, {"error": "a break"}])
def test_a_hampered_peer_is_a_miss(fields, capsys):
    (miss,) = misses(run_of("vit", {"compile": 5, "lowtide": 4}, compile=fields), capsys)
    assert "not compile: a break" in miss


def command(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["compare.py", *map(str, arguments)])
    return compare.main()


def test_results_merge_and_are_plotted(tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    output, newer = tmp_path / "all.json", run_of("<b>$x$", {"eager": 3})
    Results([run_of(newer.workload, {"compile": 1})]).save(output)
    Results([newer]).save(tmp_path / "newer.json")
    command(monkeypatch, "--output", output, "--report", SAMPLE, tmp_path / "newer.json")
    assert compare_results.load(output).runs == [newer, *compare_results.load(SAMPLE).runs]
    words = set(ElementTree.parse(tmp_path / "all.svg").getroot().itertext())
    assert {newer.title, "Lowtide", "per-layer checkpointing"} <= words


@pytest.mark.parametrize("content", ["", "[]", '{"version": 2}', '{"version": 1, "runs": [3]}'])
def test_a_foreign_output_file_is_refused_and_kept(content, tmp_path, monkeypatch, capsys):
    output = tmp_path / "results.json"
    output.write_text(content)
    with pytest.raises(SystemExit):
        command(monkeypatch, "--output", output)
    assert "does not hold results" in capsys.readouterr().err
    assert output.read_text() == content


def test_peers_enter_only_where_they_differ():
    def entered(name):
        workload = workloads.build(name, "meta")
        return {
            peer for peer in ("compile-stock", "compile-chunked") if PEERS[peer].suits(workload)
        }

    assert entered("llama") == {"compile-stock", "compile-chunked"}
    assert entered("vit") == {"compile-stock"}
    assert entered("bert") == entered("resnet") == set()


@pytest.mark.slow
def test_a_contender_that_fails_leaves_the_others_measured(device):
    is_shared = device == "cuda" and not simulator.IS_ACTIVE
    shared = workloads.build("vit", device) if is_shared else None
    setting = Setting("vit", device, False, shared)
    with contextlib.closing(Field(setting, jobs=2, patience=600)) as field:
        field.prepare({"starved": Lowtide("starved", 1), "eager": PEERS["eager"]})
        field.time(rounds=2)
    assert field.rows["starved"].error.startswith("BudgetError")
    eager = field.rows["eager"]
    assert len(eager.seconds) == 2
    assert eager.step_bytes == pytest.approx(177 * 2**20, rel=0.1 if device == "cpu" else 0.5)


@pytest.mark.slow
def test_the_predicted_context_really_fits():
    memory = 64 << 20
    longest = compare_context.LongestContext(memory, full=False, device="cpu")
    predicted = longest.predicted("eager").tokens
    outcome = compare_context._train_once(PEERS["eager"], predicted, memory, False, "cpu")
    weights = workloads.build(workloads.LORA, "meta").model.parameters()
    assert 0.85 * memory < outcome.step_bytes + sum(weight.nbytes for weight in weights) <= memory
