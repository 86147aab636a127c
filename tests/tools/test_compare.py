import signal
import subprocess
import time
from functools import partial
from pathlib import Path

import pytest
import torch
from support import CLI, ROOT, Transformer, measured_peak, mlp_workload, run_python, table
from torch import nn
from typer.testing import CliRunner

from compile_budget.cli import app
from compile_budget.errors import UsageError
from compile_budget.pipeline import attempts
from compile_budget.tools.bench import models
from compile_budget.tools.bench.compiling import find_blocks
from compile_budget.tools.bench.workloads import Sizing, find

pytestmark = pytest.mark.slow

QUICK = ["--compiler=eager", "--rounds=3"]


def compare(*arguments):
    return CliRunner().invoke(app, ["compare", *QUICK, *arguments], catch_exceptions=False)


def write_workload(source, name="mine.py"):
    Path(name).write_text(f"import torch\nfrom torch import nn\n{source}")
    return f"{name}:build"


def test_measures_baselines_and_solvers_and_compiles_each_plan_once(monkeypatch):
    compiles, compile_graph = [], attempts.compile_graph
    monkeypatch.setattr(
        attempts, "compile_graph", lambda *a: compiles.append(1) or compile_graph(*a)
    )
    result = compare("support:mlp_workload", "--budgets=0.6,0.3,1", "--peak-memory=200KiB")
    rows, graphs = table("measurements"), table("graphs")
    assert result.exit_code == 0
    assert len(rows) == 3 + 5 * 4
    assert set(rows["status"]) == {"ok"}
    assert set(rows["gradient_check"]) == {"ok", "reference"}
    assert (rows["step_seconds_q1"] <= rows["step_seconds_q3"]).all()
    ours = rows[rows["graph_ids"].notna()]
    assert sorted(ours["graph_ids"].explode()) == sorted(graphs["graph_id"])
    assert len(compiles) == ours["same_plan_as"].isna().sum()
    assert len(compiles) <= graphs["plan_hash"].nunique() + 2 < 20
    assert (ours[ours["same_plan_as"].isna()]["solve_rss_bytes"] > 0).all()
    assert (ours["peak_bytes"] / ours["predicted_peak_bytes"]).between(0.85, 1.15).all()

    model, x = mlp_workload()
    peaks = rows.groupby("solver")["peak_bytes"].min()
    eager = measured_peak(model, lambda x: model(x).mean(), x)
    assert peaks["eager"] == pytest.approx(eager, abs=x.nbytes)
    assert peaks["checkpoint"] < peaks["torch.compile"]
    assert f"{peaks['checkpoint'] / peaks['torch.compile']:.2f}" in result.stdout


def test_a_failing_set_up_is_recorded_and_the_sweep_goes_on(monkeypatch):
    compile_graph = attempts.compile_graph

    def breaks(module, inputs, request, *planners):
        if request.options.solver == "greedy":
            torch.empty(1 << 50)
        if request.options.solver == "dp":
            raise RuntimeError("[bold]no luck")
        return compile_graph(module, inputs, request, *planners)

    monkeypatch.setattr(attempts, "compile_graph", breaks)
    broken = write_workload("def build(): raise KeyError('typo')")
    result = compare(broken, "support:mlp_workload", "--solvers=greedy,dp,peak", "--budgets=0.5")
    statuses = table("measurements").set_index("solver")["status"]
    wanted = {"loading": "failed", "greedy": "out_of_memory", "dp": "failed", "peak": "ok"}
    assert statuses[list(wanted)].to_dict() == wanted
    assert "[bold]no luck" in result.stdout
    assert result.exit_code == 1


def test_wrong_gradients_are_caught_and_named(monkeypatch):
    compile_graph = attempts.compile_graph

    def skews(module, inputs, request, *planners):
        code = compile_graph(module, inputs, request, *planners)
        return code._replace(
            compiled=lambda *args: [y + 0.01 * (y - y.detach()) for y in code.compiled(*args)]
        )

    monkeypatch.setattr(attempts, "compile_graph", skews)
    result = compare("support:mlp_workload", "--solvers=dp", "--budgets=0.5")
    row = table("measurements").set_index("solver").loc["dp"]
    assert (row["gradient_check"], result.exit_code) == ("mismatch", 1)
    assert row["error"].split()[0] in dict(mlp_workload()[0].named_parameters())


def test_ctrl_c_keeps_what_was_measured(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=":")
    budgets = ",".join(str(step / 200) for step in range(200))
    command = [*CLI, "compare", *QUICK, "support:mlp_workload", f"--budgets={budgets}"]
    # A shell's background job ignores Ctrl-C, and so would its children.
    hear_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, preexec_fn=hear_ctrl_c)
    deadline = time.monotonic() + 200
    while len(list(Path("compile_budget_logs/measurements").glob("[!.]*"))) < 3:
        assert time.monotonic() < deadline
        time.sleep(0.1)
    process.send_signal(signal.SIGINT)
    output, _ = process.communicate()
    assert process.returncode == 130
    assert 3 <= len(table("measurements")) < 1000
    assert "torch.compile" in output


def test_under_inductor_with_dropout_plain_compile_is_the_reference():
    spec = write_workload(
        "def build():\n"
        "    block = lambda: nn.Sequential(nn.Linear(16, 16), nn.Dropout(), nn.Tanh())\n"
        "    return nn.Sequential(block(), block()), torch.randn(64, 16), torch.sum\n"
    )
    compare(spec, "--compiler=inductor", "--solvers=peak", "--budgets=0")
    checks = table("measurements").set_index("solver")["gradient_check"].to_dict()
    assert checks == {
        "eager": "not comparable",
        "torch.compile": "reference",
        "checkpoint": "ok",
        "peak": "ok",
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["lama"], "llama, gpt2"),
        (["missing.py:build"], "no file"),
        (["support:nothing"], "no function named"),
        (["no_such_module:build"], "Cannot import"),
        (["support:mlp_workload", "--length=3"], "keyword"),
        (["os:getcwd"], "must give"),
        (["unet", "--length=30"], "multiple of 8"),
        (["unet", "--device=cuda:99"], "Choose from: cpu"),
        (["unet", "--dtype=int8"], "Choose from: float32"),
        (["unet", "--budgets=0.5,half"], "from 0"),
        (["unet", "--solvers=best"], "Choose from: peak"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(UsageError, match=message):
        compare(*arguments)


def test_an_error_is_one_line_and_help_does_not_load_torch():
    result = subprocess.run(
        [*CLI, "compare", "unet", "--budgets=2"], capture_output=True, text=True
    )
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 1)
    assert (
        run_python("import sys, compile_budget.cli; print('torch' in sys.modules)").stdout
        == "False\n"
    )


@pytest.mark.parametrize(
    ("name", "blocks"),
    {"llama": 16, "gpt2": 8, "bert": 8, "vit": 12, "resnet": 16, "t5": 8, "unet": 7}.items(),
)
def test_built_in_workloads_train_and_have_blocks(name, blocks):
    if name != "unet":
        pytest.importorskip("transformers")
    workload = find(name, Sizing(batch_size=2, length=32, dtype="float64"))()
    loss = workload.step(workload.model)
    assert (loss.dtype.is_floating_point, loss.isfinite()) == (True, True)
    assert all(p.grad.dtype == torch.float64 for p in workload.model.parameters())
    assert workload.shapes.startswith("2x")
    assert len(list(find_blocks(workload.model))) == blocks


def test_a_hugging_face_folder_loads_with_its_weights(tmp_path):
    pytest.importorskip("transformers")
    model, _ = models.llama(1, 16, layers=1)
    model.save_pretrained(tmp_path / "saved")
    workload = find(f"hf:{tmp_path / 'saved'}", Sizing(length=16))()
    assert workload.model.training
    assert torch.equal(workload.model.lm_head.weight, model.lm_head.weight)
    assert workload.step(workload.model) > 0
    with pytest.raises(UsageError, match="at most 16"):
        find(f"hf:{tmp_path / 'saved'}", Sizing(length=17))()
    with pytest.raises(UsageError, match="Cannot load"):
        find(f"hf:{tmp_path}", Sizing())()


def test_flags_reach_nested_inputs():
    spec = write_workload("def build(): return nn.Linear(4, 4), ({'x': [torch.ones(2, 4)]},)")
    assert find(spec, Sizing(dtype="float64"))().args[0]["x"][0].dtype == torch.float64


def test_a_model_without_blocks_skips_the_checkpointing_baseline():
    spec = write_workload("def build(): return nn.Linear(4, 4), {'input': torch.ones(2, 4)}")
    assert compare(spec, "--solvers=peak", "--budgets=0.5").exit_code == 0
    assert table("measurements").set_index("solver").loc["checkpoint", "status"] == "skipped"
    assert not list(find_blocks(nn.Linear(4, 4)))
    assert len(list(find_blocks(Transformer(5)))) == 5


def test_a_files_own_class_with_a_graph_break_has_a_checkpointing_baseline():
    workload = write_workload("""
class Net(nn.Sequential):
    def forward(self, x):
        for block in self:
            x = block(x)
        torch._dynamo.graph_break()
        return nn.functional.gelu(x)

def build():
    return Net(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(3))), torch.ones(4, 8)
""")
    assert compare(workload, "--solvers=dp", "--budgets=0.5").exit_code == 0
    assert table("measurements").set_index("solver")["status"]["checkpoint"] == "ok"
