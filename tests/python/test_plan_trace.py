"""benchmarks/plan_trace.py, on a synthetic trace."""

import gzip
import json
import sys

import pytest

import plan_trace
from lowtide._errors import BudgetError
from plan_scaling import encoder_decoder

TRACE = encoder_decoder(2)


def replay(trace, schedule):
    """The peak, by going through the schedule from its end."""
    live, peak = set(trace["outputs"]), 0
    for node in (trace["nodes"][n] for n in reversed(schedule)):
        live |= {*node["reads"], *node["writes"]}
        peak = max(peak, sum(trace["values"][v]["bytes"] for v in live) + node["scratch"])
        live -= set(node["writes"])
    assert not live, "read before it is written"
    return peak


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    def run(trace, budget):
        path = tmp_path / "trace.json.gz"
        path.write_bytes(gzip.compress(json.dumps(trace).encode()))
        monkeypatch.setattr(sys, "argv", ["plan_trace.py", str(path), "--budget", str(budget)])
        plan_trace.main()
        return json.loads(capsys.readouterr().out)

    return run


def test_the_schedule_fits_the_budget(run):
    recorded = list(range(len(TRACE["nodes"])))
    peak = replay(TRACE, recorded)
    assert run(TRACE, peak)["schedule"] == recorded
    result = run(TRACE, peak // 2)
    assert replay(TRACE, result["schedule"]) == result["peak"] <= peak // 2
    assert set(result["schedule"]) == set(recorded)
    assert result["seconds"] > 0


def test_random_nodes_and_phases_keep_their_order(run):
    trace = {**TRACE, "nodes": [{**node, "random": True} for node in TRACE["nodes"]]}
    first_runs = list(dict.fromkeys(run(trace, "min")["schedule"]))
    assert first_runs == sorted(first_runs)


def test_an_impossible_budget_names_one_that_works(run):
    with pytest.raises(BudgetError) as raised:
        plan_trace.plan(TRACE, 1)
    minimum = raised.value.minimum_bytes
    assert run(TRACE, minimum)["peak"] == run(TRACE, "min")["peak"] == minimum
    with pytest.raises(SystemExit, match=rf"needs at least [\d.]+ MiB \({minimum} bytes\)"):
        run(TRACE, minimum - 1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"outputs": [10**6]}, "value 1000000, which does not exist"),
        ({"nodes": TRACE["nodes"][1:]}, "read before it is written"),
        ({"nodes": TRACE["nodes"][::-1]}, "forward node after a backward one"),
        ({"values": [{}]}, "lacks the field 'bytes'"),
    ],
)
def test_a_malformed_trace_is_refused(run, change, message):
    with pytest.raises(SystemExit, match=message):
        run({**TRACE, **change}, "min")


@pytest.mark.parametrize("budget", ["0", "nan", "lots"])
def test_an_unreadable_budget_is_refused(run, budget, capsys):
    with pytest.raises(SystemExit):
        run(TRACE, budget)
    assert "positive byte count" in capsys.readouterr().err
