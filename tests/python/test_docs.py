"""The manual's snippets run, and its links lead somewhere."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch

import tiny_models
from lowtide import ORTModule, profile_memory
from lowtide._native import C

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def snippets(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def pages_with(language):
    return [pytest.param(page, id=page.name) for page in PAGES if snippets(page, language)]


def what_a_reader_has(device):
    batch = tiny_models.batch("llama", device, rows=8, length=64)
    del batch["use_cache"]
    model = tiny_models.build("llama", device)
    model.config.use_cache = False
    return {
        **batch, "model": model, "batch": batch, "batch_on_gpu": batch, "batches": [batch, batch],
        "torch": torch, "safetensors": safetensors, "ORTModule": ORTModule,
        "profile_memory": profile_memory,
    }  # fmt: skip


def own_commands(page):
    """Those of its shell lines that need nothing but what its Python has written."""
    lines = [line for snippet in snippets(page, "sh") for line in snippet.splitlines()]
    return [shlex.split(line, comments=True) for line in lines if line.startswith("lowtide-")]


@pytest.mark.parametrize("page", pages_with("python"))
def test_python_snippets_run(page, device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    (tmp_path / "configs").symlink_to(ROOT / "configs")
    for snippet in snippets(page, "python"):
        names = what_a_reader_has(device)
        exec(compile(snippet, page.name, "exec"), names)
        if isinstance(names["model"], ORTModule):
            report = names["model"].memory_report()
            assert not report.fallbacks
            assert (report.native_calls > 0) == ("backward()" in snippet)
    for command in own_commands(page):
        subprocess.run(command, check=True)


@pytest.mark.parametrize("page", pages_with("json"))
def test_plans_are_valid(page):
    for snippet in snippets(page, "json"):
        assert C.parse_plan(snippet).to_json() != C.Plan().to_json()


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
