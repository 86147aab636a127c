import functools
import re
import runpy
import sys

import pytest
import torch
from runtime.test_steps import Broken
from support import ROOT, TORCHRUN, run, table

import compile_budget

pytestmark = pytest.mark.slow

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
        ("in_backward", "torch", "eager"),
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


def test_the_manuals_trainer_plans_its_whole_step(caplog):
    pytest.importorskip("accelerate")
    import transformers

    manual = (ROOT / "docs" / "training.md").read_text()
    names = {
        "Trainer": transformers.Trainer,
        "functools": functools,
        "compile_budget": compile_budget,
    }
    exec(re.search(r"class BudgetedTrainer.*?(?=```)", manual, re.DOTALL)[0], names)

    class Wrapped(Broken):
        def forward(self, x):
            return {"loss": super().forward(x)}

    def losses(trainer_class, **arguments):
        torch.manual_seed(0)
        model = Wrapped()
        arguments |= {"max_steps": 4, "logging_steps": 1, "gradient_accumulation_steps": 2}
        settings = transformers.TrainingArguments(save_strategy="no", use_cpu=True, **arguments)
        trainer = trainer_class(model, settings, train_dataset=[{"x": x} for x in model.batch(32)])
        trainer.train()
        return [entry["loss"] for entry in trainer.state.log_history[:-1]]

    with compile_budget.enable(peak_memory="1500KiB", compiler="eager"):
        given = losses(names["BudgetedTrainer"], torch_compile=True)
    assert given == pytest.approx(losses(transformers.Trainer), rel=1e-4)
    assert table("graphs")["fits"].tolist() == [True, True]
    assert "plan_step" not in caplog.text


def test_torchrun():
    result = run([*TORCHRUN, EXAMPLES / "train_ddp.py"], COMPILE_BUDGET_COMPILER="eager")
    assert result.returncode == 0, result.stderr
    assert_trained_within_the_budget(result.stdout)
    assert table("steps").set_index("rank")["graphs"].gt(1).to_dict() == {0: True, 1: True}
