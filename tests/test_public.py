"""What programs may rely on. Names are only ever added to these lists."""

import dataclasses
import inspect
import re

import pytest
import typer
from support import ROOT, run_python

import compile_budget
from compile_budget import cli
from compile_budget.config import options
from compile_budget.step.plan_step import StepPlan
from compile_budget.tools.tuning import Tuning

FUNCTIONS = {
    "disable": "",
    "enable": "options",
    "plan_step": "step peak_memory",
    "solve_knapsack": "weights values capacity solver",
    "tune": "workload peak_memory max_batch max_length solvers per_block batch_size length device "
    "dtype rounds options",
}
RESULTS = {
    StepPlan: "result fits predicted_peak_bytes calls",
    Tuning: "solver peak_bytes step_seconds max_batch max_length",
}
OPTIONS = "peak_memory activation_memory_budget solver compiler mode save recompute on_miss name"
KNAPSACKS = ["greedy", "dp", "dp_knapsack_sliding_hirschberg", "hirschberg", "ilp"]
SOLVERS = ["peak", *KNAPSACKS]
SIZING = "--batch-size --length --device --dtype --compiler --log-dir --peak-memory --solver"
FLAGS = {
    "estimate": "--device-memory --card --batch-size --length --dtype --lora --quantize "
    "--optimizer --accumulate --host-memory --json --log-dir",
    "compare": f"{SIZING} --solvers --budgets --budget --rounds",
    "tune": f"{SIZING} --solvers --max-batch --max-length --device-memory --per-block --rounds",
    "check": f"{SIZING} --budget --whole-step --per-block --stock",
    "report": "--json --peak-memory --example",
    "dashboard": "--port --example",
}
MANUAL = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
# A word such as "name" or "save" is in any text, so only code counts.
CODE = " ".join(re.findall(r"```.*?```|`[^`]+`", MANUAL, re.DOTALL))


def assert_kept_and_documented(found, promised):
    assert sorted(found) == sorted(promised)
    assert [name for name in found if not re.search(rf"(?<![\w-]){name}(?![\w-])", CODE)] == []


def test_functions():
    assert_kept_and_documented(compile_budget.__all__, FUNCTIONS)
    for name, parameters in FUNCTIONS.items():
        found = inspect.signature(getattr(compile_budget, name)).parameters
        assert list(found) == parameters.split()


@pytest.mark.parametrize("result", RESULTS)
def test_results(result):
    fields = [field.name for field in dataclasses.fields(result)]
    assert_kept_and_documented(fields, RESULTS[result].split())


def test_options_and_solvers():
    assert_kept_and_documented(
        options.NAMES, [*OPTIONS.split(), "log_dir", "host_memory", "lazy_outputs", "device_memory"]
    )
    names = [*SOLVERS, *(f"torch:{name}" for name in KNAPSACKS)]
    assert {options.canonical_solver(name) for name in names} == set(options.SOLVERS)


def test_commands_and_flags():
    commands = typer.main.get_command(cli.app).commands
    assert_kept_and_documented(commands, FLAGS)
    for name, command in commands.items():
        flags = [flag for each in command.params for flag in each.opts if flag.startswith("-")]
        assert_kept_and_documented(flags, FLAGS[name].split())


def test_the_import_and_the_help_load_nothing_heavy():
    source = """
import sys
from compile_budget.cli import app
app(["--help"], standalone_mode=False)
print(sys.modules.keys() & {"torch", "numpy", "pandas", "pyarrow", "scipy", "streamlit"})
"""
    output = run_python(source).stdout
    assert "compare" in output
    assert output.endswith("set()\n")


@pytest.mark.slow
def test_training_loads_no_tool_and_no_pyarrow_until_it_logs():
    source = """
import sys, torch
def train(**options):
    torch.compile(torch.nn.Linear(4, 4), backend="budgeted", options=options)(torch.ones(2, 4))
    ours = {"compile_budget.cli", "compile_budget.tools", "compile_budget.dashboard"}
    print(sys.modules.keys() & {*ours, "pyarrow", "streamlit", "typer"})
train(compiler="eager", log_dir=None)
train(compiler="eager")
"""
    assert run_python(source).stdout.splitlines() == ["set()", "{'pyarrow'}"]
