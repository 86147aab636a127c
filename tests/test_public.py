"""What programs may rely on. Names are only ever added to these lists."""

import dataclasses
import inspect

import pytest
import typer
from support import ROOT, run_python

import compile_budget
from compile_budget import cli, options, solvers
from compile_budget.bench.tuning import Tuning
from compile_budget.steps import StepPlan

FUNCTIONS = {
    "disable": "",
    "enable": "options",
    "plan_step": "step peak_memory",
    "solve_knapsack": "weights values capacity solver",
    "tune": "workload peak_memory max_batch solvers per_block batch_size length device dtype "
    "rounds options",
}
RESULTS = {
    StepPlan: "result fits predicted_peak_bytes calls",
    Tuning: "solver peak_bytes step_seconds max_batch",
}
OPTIONS = "peak_memory activation_memory_budget solver compiler mode save recompute on_miss name"
KNAPSACKS = ["greedy", "dp", "dp_knapsack_sliding_hirschberg", "hirschberg", "ilp"]
SIZING = "--batch-size --length --device --dtype --compiler --log-dir --peak-memory --solver"
FLAGS = {
    "compare": f"{SIZING} --solvers --budgets --budget --rounds",
    "tune": f"{SIZING} --solvers --max-batch --per-block --rounds",
    "check": f"{SIZING} --budget --whole-step --per-block --stock",
    "report": "--json --peak-memory",
    "dashboard": "--port",
}
MANUAL = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))


def assert_kept_and_documented(found, promised):
    assert sorted(found) == sorted(promised)
    assert [name for name in found if name not in MANUAL] == []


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
    assert_kept_and_documented(options.NAMES, [*OPTIONS.split(), "log_dir"])
    names = ["peak", *KNAPSACKS, *(f"torch:{name}" for name in KNAPSACKS)]
    assert {solvers.canonical_solver(name) for name in names} == set(solvers.SOLVERS)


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
