"""The README's code runs, and the docs' figures are the stored results."""

import ast
import re
import shlex
import sys
from collections import namedtuple
from pathlib import Path
from unittest import mock

import pytest
import torch
from support import ROOT, Transformer, command, table
from transformers import MistralConfig

import compile_budget

pytestmark = pytest.mark.slow

README = (ROOT / "README.md").read_text()
STEP = 'torch.compile(model, backend="budgeted", options=options)(**batch).loss.backward()'
Output = namedtuple("Output", "loss")
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", README, re.DOTALL | re.MULTILINE)


def shell_lines(program):
    lines = (shlex.split(line, comments=True) for line in "".join(blocks("sh")).splitlines())
    return [words[1:] for words in lines if words[0] == program]


class WithLoss(Transformer):
    def forward(self, x):
        return Output(loss=super().forward(x))


def examples():
    """Each block, and each of the lines that offer other options."""
    for block in blocks("python"):
        if block.startswith("options = "):
            yield from (f"{line}\n{STEP}" for line in block.splitlines())
        else:
            yield block


@pytest.mark.parametrize("source", list(examples()), ids=lambda source: source[:50])
def test_python(source, monkeypatch):
    if source != blocks("python")[1]:
        monkeypatch.setenv("COMPILE_BUDGET_COMPILER", "eager")
    model = WithLoss(1)
    names = {"torch": torch, "model": model, "batch": {"x": model.batch()}}
    names |= {"batches": [names["batch"]] * 2, "optimizer": torch.optim.AdamW(model.parameters())}
    before = [parameter.detach().clone() for parameter in model.parameters()]
    try:
        exec(source, names)
    finally:
        compile_budget.disable()
    for parameter, old in zip(model.parameters(), before, strict=True):
        assert (parameter != old).any() if "optimizer" in source else parameter.grad.any()
    assert table("graphs")["fits"].all()


def test_commands(monkeypatch):
    monkeypatch.setenv("COMPILE_BUDGET_COMPILER", "eager")
    Path("my_model.py").write_text("from support import mlp_workload as build")
    lines = shell_lines("compile-budget")
    estimate, *lines = lines
    MistralConfig(num_hidden_layers=2).save_pretrained(estimate[1].removeprefix("hf:"))
    lines.append(estimate)
    assert [line[0] for line in lines[:-1]] == [
        "tune",
        "check",
        "compare",
        "dashboard",
        "dashboard",
    ]
    with mock.patch("os.execv") as serve, mock.patch("socket.create_server"):
        for line in lines:
            status, output = command(*line)
            assert status == 0, output
    assert serve.call_args.args[0] == sys.executable


def test_make_has_the_targets():
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert {"demo", "test"} <= {line[0] for line in shell_lines("make")} <= set(targets)


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]


def test_figures_are_the_stored_results(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks import figures, results

    assert figures.pages(results.load()) == {page: page.read_text() for page in PAGES}


def test_the_errors_page_quotes_real_messages():
    sources = (ast.parse(path.read_text()) for path in (ROOT / "compile_budget").rglob("*.py"))
    constants = (x for tree in sources for x in ast.walk(tree) if isinstance(x, ast.Constant))
    said = "\n".join(x.value for x in constants if isinstance(x.value, str))
    cells = re.findall(r"^\| (`.*?) \|", (ROOT / "docs" / "errors.md").read_text(), re.MULTILINE)
    quoted = re.findall(r"`(.*?)`", " ".join(cells))
    assert len(quoted) > 20
    assert [words for words in quoted if words not in said] == []
