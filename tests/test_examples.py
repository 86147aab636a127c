import re
import runpy
import sys

import pytest
from support import ROOT, TORCHRUN, run, table

import compile_budget

EXAMPLES = ROOT / "examples"


def assert_trained_within_the_budget(output):
    losses = [float(loss) for loss in re.findall(r"^step +\d+  loss (\S+)$", output, re.MULTILINE)]
    assert len(losses) >= 3
    assert losses[-1] < 0.9 * losses[0]
    graphs = table("graphs")
    assert graphs["fits"].all()
    assert (graphs["saved_bytes"] < graphs["plain_saved_bytes"]).any()


@pytest.mark.parametrize(
    ("name", "needs", "compiler"),
    [
        ("llama", "transformers", "eager"),
        ("blocks", "torch", "inductor"),
        ("lightning", "lightning", "eager"),
        ("trainer", "accelerate", "eager"),
    ],
)
def test_example(name, needs, compiler, monkeypatch, capsys):
    pytest.importorskip(needs)
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", [name])
    monkeypatch.setenv("COMPILE_BUDGET_COMPILER", compiler)
    try:
        runpy.run_path(str(EXAMPLES / f"train_{name}.py"), run_name="__main__")
    finally:
        compile_budget.disable()
    assert_trained_within_the_budget(capsys.readouterr().out)


def test_torchrun():
    result = run([*TORCHRUN, EXAMPLES / "train_ddp.py"], COMPILE_BUDGET_COMPILER="eager")
    assert result.returncode == 0, result.stderr
    assert_trained_within_the_budget(result.stdout)
    assert table("steps").set_index("rank")["graphs"].gt(1).to_dict() == {0: True, 1: True}
