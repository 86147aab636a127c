import re
import runpy
import sys
from pathlib import Path

import pytest
from support import ROOT, THOROUGH, TORCHRUN, only_if_thorough, run, some_of, table, warnings_in

import compile_budget
from compile_budget.device.cpu import Cpu
from compile_budget.units import MIB

pytestmark = pytest.mark.slow

EXAMPLES = ROOT / "examples"


def assert_it_learns(output, to=0.9):
    losses = [float(loss) for loss in re.findall(r"^step +\d+  loss (\S+)$", output, re.MULTILINE)]
    assert len(losses) >= 3
    assert losses[-1] < to * losses[0]


@pytest.fixture
def example(monkeypatch, capsys):
    def output_of(name, needs, compiler="eager"):
        pytest.importorskip(needs)
        monkeypatch.setattr(sys, "argv", [name])
        monkeypatch.setenv("COMPILE_BUDGET_COMPILER", compiler)
        try:
            runpy.run_path(str(EXAMPLES / f"train_{name}.py"), run_name="__main__")
        finally:
            compile_budget.disable()
        return capsys.readouterr().out

    monkeypatch.syspath_prepend(EXAMPLES)
    return output_of


@pytest.mark.parametrize(
    ("name", "needs", "compiler"),
    [
        ("llama", "transformers", "eager"),
        ("blocks", "torch", "inductor"),
        ("in_backward", "torch", "eager"),
    ],
)
def test_example(name, needs, compiler, example):
    assert_it_learns(example(name, needs, compiler))
    graphs = table("graphs")
    assert graphs["fits"].all()
    assert (graphs["saved_bytes"] < graphs["plain_saved_bytes"]).any()


@pytest.mark.parametrize(
    ("name", "free"), some_of([("lightning", 14), ("diffusers", 5), ("accelerate", 16)], 0, 2)
)
def test_one_line_on_a_machine_with_little_memory(name, free, example, monkeypatch, caplog):
    monkeypatch.setattr(Cpu, "available_bytes", lambda _, allocated: allocated + free * MIB)
    assert_it_learns(example(name, needs=name))
    steps = table("device_steps")
    assert steps["fits"].all()
    assert (steps["device_memory"] - steps["peak_bytes"]).min() < free * MIB / 2
    assert steps["recomputed_share"].dropna().iloc[-1] > 0
    assert not warnings_in(caplog)


@pytest.mark.parametrize("name", some_of(["sft", "dpo", "trainer"], 0))
def test_one_line_under_hugging_faces_trainers(name, example, monkeypatch, caplog):
    """The first layer of the pretrained model is enough to see each trainer's ways."""
    hf = pytest.importorskip("transformers")
    if not THOROUGH:
        import small_job

        model = hf.AutoModelForCausalLM.from_pretrained(small_job.MODEL, n_layer=1)
        model.save_pretrained("small")
        hf.AutoTokenizer.from_pretrained(small_job.MODEL).save_pretrained("small")
        monkeypatch.setattr(small_job, "MODEL", str(Path("small").absolute()))
    assert_it_learns(example(name, needs="peft" if name == "trainer" else "trl"), to=0.97)
    steps, graphs = table("device_steps"), table("graphs").sort_values("created")
    assert steps["fits"].all()
    assert ("evaluation" in {*steps["phase"]}) == (name == "trainer")
    assert len(graphs) <= 3
    assert steps["recomputed_share"].max() == 0
    assert not warnings_in(caplog)


@pytest.mark.parametrize(
    "arguments", [pytest.param([], marks=only_if_thorough), ["fsdp"]], ids=["ddp", "fsdp"]
)
def test_torchrun(arguments):
    command = [*TORCHRUN, EXAMPLES / "train_ddp.py", *arguments]
    result = run(command, COMPILE_BUDGET_COMPILER="eager")
    assert result.returncode == 0, result.stderr
    assert_it_learns(result.stdout)
    steps = table("device_steps")
    assert (steps["fits"].all(), {*steps["rank"]}, {*table("graphs")["rank"]}) == (
        True,
        {0, 1},
        {0},
    )
    assert len([*Path("compile_budget_logs").rglob("*.parquet")]) <= 20


@only_if_thorough
@pytest.mark.parametrize("name", ["qlora", "vlm"])
def test_one_line_on_pretrained_models_of_many_layers(name, example, caplog):
    assert_it_learns(example(name, needs="peft"))
    assert table("device_steps")["fits"].all()
    assert not warnings_in(caplog)
