import json
import sys

import pytest

from lowtide._cli import main
from lowtide._profiler.json_format import read_trace
from profiled_models import NARROW, WIDE

TRAINING = """\
import os, sys, torch
from neighbour import GREETING
from profiled_models import Net, batch
if __name__ == "__main__":
    print(GREETING, sys.argv[1:])
    os.chdir("..")
    model = Net(int(sys.argv[1]))
    model(batch()).backward()
"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    """Writes train.py, with one more line at its end."""
    folder = tmp_path / "run"
    folder.mkdir()
    (folder / "neighbour.py").write_text("GREETING = 'hello'")
    monkeypatch.delenv("WORLD_SIZE", raising=False)

    def write(ending=""):
        monkeypatch.chdir(folder)
        (folder / "train.py").write_text(f"{TRAINING}    {ending}\n")
        return folder

    yield write
    sys.modules.pop("neighbour", None)


def test_profiles_a_script_as_python_would_run_it(script, capfd):
    folder, argv = script(), sys.argv[:]
    assert main(["profile", "train.py", "2", "--json", "-o"]) == 0
    out = capfd.readouterr().out
    assert out.startswith("hello ['2', '--json', '-o']") and "Net.blocks.*.up" in out
    assert (folder / "train.memory.html").exists() and sys.argv == argv
    assert read_trace(folder / "train.memory.json").peak_bytes > 4 * WIDE


def test_json_stands_alone(script, capfd):
    folder = script("os.system('echo from a child')")
    assert main(["profile", "--json", "-o", "a.pftrace", "train.py", "1"]) == 0
    out, err = capfd.readouterr()
    result = json.loads(out)
    assert sum(result["category_bytes"].values()) == result["total_peak_bytes"]
    assert (result["files"], result["error"]) == ([str(folder / "a.pftrace")], None)
    assert "hello" in err and "from a child" in err


@pytest.mark.parametrize(
    ("ending", "status", "cause"),
    [
        ("raise ValueError('bad\\nluck')", 1, "train.py:9: ValueError: bad"),
        ("sys.exit(7)", 7, "train.py exited with status 7"),
        ("sys.exit('no data')", 1, "train.py:9: SystemExit: no data"),
        ("raise KeyboardInterrupt", 130, "interrupted"),
        ("os.kill(os.getpid(), 15); sum(range(9))", 143, "train.py exited with status 143"),
    ],
)
def test_a_failing_script_gets_one_line_and_its_profile(script, capfd, ending, status, cause):
    folder = script(ending)
    assert main(["profile", "train.py", "1"]) == status
    assert capfd.readouterr().err == f"lowtide: {cause}\n"
    assert read_trace(folder / "train.memory.json").peak_bytes > 2 * WIDE


def test_out_of_memory_is_explained_and_saved(script, capfd):
    folder = script("model(batch()).new_empty(2**58)")
    assert main(["profile", "train.py", "1"]) == 1
    assert "ORTModule(model, memory_budget=" in capfd.readouterr().err
    assert read_trace(folder / "train.memory.json").failure.op == "aten::new_empty"


def test_limit_and_ranks(script, capfd, monkeypatch):
    folder = script("sys.exit(0)")
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setenv("RANK", "3")
    assert main(["profile", "--limit", "1KiB", "-o", "a.json", "train.py", "1"]) == 1
    assert "over the limit of 1.00 KiB" in capfd.readouterr().err
    assert (folder / "rank3.a.json").exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["absent.py"], "absent.py: there is no such script"),
        (["-o", "a.png", "train.py"], "cannot tell the format of 'a.png'"),
        (["-o", "absent/a.html", "train.py"], "cannot write a file there"),
        (["--limit", "lots", "train.py"], "limit='lots'"),
        (["--device", "cuda:99", "train.py"], "The devices are"),
        (["--max-allocations", "3", "train.py"], "max_allocations=3"),
    ],
)
def test_bad_arguments_are_refused_before_the_run(script, capfd, arguments, cause):
    script()
    assert main(["profile", *arguments]) == 1
    out, err = capfd.readouterr()
    assert out == "" and cause in err and err.count("\n") == 1


def test_diff_attributes_the_change_to_modules(script, capfd):
    for layers in "23":
        folder = script()
        main(["profile", "-o", f"{layers}.json", "train.py", layers])
    files = [str(folder / "2.json"), str(folder / "3.json")]
    capfd.readouterr()

    def changes(*options):
        assert main(["diff", "--json", *options, *files]) == 0
        result = json.loads(capfd.readouterr().out)
        for part in ("categories", "modules"):
            assert (
                sum(row["change_bytes"] for row in result[part]) == result["total"]["change_bytes"]
            )
        return {row["name"]: row["change_bytes"] for row in result["modules"]}

    up_weights = (64 + 1) * 256 * 4
    assert changes()["Net.blocks.*.up"] == WIDE + up_weights
    assert changes()["Net.blocks.*"] == WIDE + NARROW
    assert changes("--each-layer")["Net.blocks.0.up"] == 0
    assert set(changes("--depth", "1")) == {"Net.blocks", "Net", "(no module)"}
    assert main(["diff", *files]) == 0
    assert "Net.blocks.*.up" in capfd.readouterr().out


def test_diff_of_a_bad_file(tmp_path, capfd):
    (tmp_path / "a.json").write_text("{}")
    assert main(["diff", str(tmp_path / "a.json"), "b.json"]) == 1
    assert capfd.readouterr().err.endswith("a.json: this is not a Lowtide profile\n")
    assert main(["diff", str(tmp_path / "b.json"), "b.json"]) == 1
    assert capfd.readouterr().err.endswith("b.json: No such file or directory\n")
