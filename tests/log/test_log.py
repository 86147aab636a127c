import subprocess
import sys
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from support import (
    ROOT,
    SkipNet,
    Transformer,
    budgeted,
    held_by_autograd,
    last_decisions,
    last_graph,
    measured_peak,
    only_if_thorough,
    table,
)
from torch import nn

from compile_budget import solve_knapsack
from compile_budget.log.reader import Log
from compile_budget.log.schema import SCHEMAS, VERSION_KEY


@pytest.mark.parametrize("solver", ["peak", "dp"])
def test_every_node_is_explained(solver):
    model = Transformer(2)
    budgeted(model, 0.3, solver=solver)(model.batch())
    graph, decisions = last_graph(), last_decisions()
    assert graph["model"] == "Transformer"
    assert set(decisions["decision"]) == {"saved", "recomputed", "input", "dropped"}
    assert decisions["node"].is_unique
    assert set(decisions["module"]) <= dict(model.named_modules()).keys()
    assert (decisions["reason"] != "").all()
    matmuls = decisions[decisions["op"] == "aten.addmm.default"]
    assert len(matmuls) == 8
    assert (matmuls["estimated_seconds"] > 0).all()
    assert matmuls[matmuls["decision"] != "dropped"]["reason"].str.contains("ms per MiB").all()
    row = matmuls.set_index("module").loc["blocks.1.qkv"]
    assert (row["shape"], row["dtype"], row["bytes"]) == ("512x96", "float32", 512 * 96 * 4)
    path, line, code = row["source"].split(":", 2)
    assert Path(path).read_text().splitlines()[int(line) - 1].strip() == code.strip()
    assert "self.qkv(" in code
    assert "blocks.1.qkv" in set(decisions[decisions["decision"] == "input"]["module"])
    assert table("timelines")["total_bytes"].max() == graph["predicted_peak_bytes"]


def test_the_logged_knapsack_can_be_solved_again():
    model = Transformer()
    budgeted(model, 0.3, solver="dp")(model.batch())
    items = table("knapsacks")
    again = solve_knapsack(items["weight"], items["value"], last_graph()["knapsack_capacity"])
    assert 0 < len(again) < len(items)
    assert items["value"].iloc[again].sum() == pytest.approx(items[items["chosen"]]["value"].sum())


@pytest.mark.parametrize(
    ("build", "compiler", "budget"),
    [
        *((build, "eager", budget) for build in (Transformer, SkipNet) for budget in (0, 0.4, 1)),
        pytest.param(SkipNet, "inductor", 1, marks=only_if_thorough),
        (Transformer, "inductor", 0.4),
    ],
)
@pytest.mark.slow
def test_a_knapsack_plans_figures_are_true(build, compiler, budget):
    model = build()
    forward, x = budgeted(model, budget, compiler, solver="dp"), model.batch()
    peak = measured_peak(model, forward, x)
    assert last_graph()["predicted_peak_bytes"] == pytest.approx(peak, rel=0.15)
    assert last_graph()["saved_bytes"] == held_by_autograd(model, forward, x)


class Breaks(nn.Sequential):
    def forward(self, x):
        x = self[0](x).tanh()
        torch._dynamo.graph_break()
        return self[1](x).tanh()


def test_names_survive_a_graph_break():
    model = nn.Sequential(nn.Identity(), Breaks(nn.Linear(4, 4), nn.Linear(4, 4)))
    budgeted(model)(torch.ones(2, 4))
    assert table("graphs")["model"].tolist() == ["Sequential", "Sequential"]
    assert sorted(table("decisions").query("op == 'aten.addmm.default'")["module"]) == [
        "1.0",
        "1.1",
    ]


def forwarded(function):
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


class OddNames(nn.ModuleDict):
    @forwarded
    def forward(self, x):
        return self["a-b"](self["a-b"](x).tanh())


def test_names_are_those_of_named_modules_however_the_code_reaches_them():
    budgeted(OddNames({"a-b": nn.Linear(4, 4)}))(torch.ones(2, 4))
    decisions = last_decisions()
    assert decisions.query("op == 'aten.addmm.default'")["module"].tolist() == ["a-b", "a-b"]
    assert set(decisions["module"]) == {"", "a-b"}


class ReadsBuffer(nn.Linear):
    @forwarded
    def forward(self, x):
        return super().forward((x + self.shift).tanh()).sum()


def test_a_whole_model_needs_no_copy_of_its_buffers():
    model = ReadsBuffer(4, 4)
    model.register_buffer("shift", torch.ones(4))
    budgeted(model, 0, solver="dp")(torch.ones(8, 4))
    assert last_graph()["saved_bytes"] == 0


def test_an_unwritable_folder_warns_and_training_goes_on(tmp_path, caplog):
    (tmp_path / "file").touch()
    model = nn.Linear(4, 4)
    budgeted(model, log_dir=tmp_path / "file" / "log")(torch.ones(2, 4)).sum().backward()
    assert "Cannot write the log" in caplog.text
    assert model.bias.grad.tolist() == [2] * 4


def test_no_log_dir_writes_nothing(tmp_path):
    budgeted(nn.Linear(4, 4), log_dir=None)(torch.ones(2, 4))
    assert not list(tmp_path.iterdir())


WRITER = """
import os
from pathlib import Path
from compile_budget.log.appending import append
for _ in range(2000):
    append(Path("log"), {"decisions": [{"node": os.urandom(16).hex()} for _ in range(2000)]})
"""


@pytest.mark.slow
def test_concurrent_writers_that_get_killed_leave_whole_tables():
    writers = [subprocess.Popen([sys.executable, "-c", WRITER]) for _ in range(3)]
    try:
        deadline, rows = time.monotonic() + 120, 0
        while rows < 60_000 and time.monotonic() < deadline:
            if any(Path("log/decisions").glob("[!.]*")):
                rows = len(table("decisions", "log"))
                assert rows % 2000 == 0
    finally:
        for writer in writers:
            writer.kill()
            writer.wait()
    Path("log/decisions/.killed-halfway.parquet").write_bytes(b"PAR1")
    assert rows >= 60_000
    assert len(table("decisions", "log")) % 2000 == 0
    log = Log(Path("log"))
    assert log.index("decisions")
    assert not log.skipped()


def test_damaged_and_newer_files_are_named_and_the_rest_loads(tmp_path):
    budgeted(nn.Linear(4, 4), name="good", log_dir=tmp_path)(torch.ones(2, 4))
    (tmp_path / "graphs" / "broken.parquet").write_bytes(b"junk")
    newer = pa.table({"model": ["future"]}, metadata={VERSION_KEY: "99"})
    pq.write_table(newer, tmp_path / "graphs" / "newer.parquet")
    log = Log(tmp_path)
    assert [row["model"] for row in log.rows("graphs")] == ["good"]
    broken, newer = log.skipped()
    assert ["broken.parquet" in broken, "Upgrade" in newer] == [True, True]


def test_every_column_is_documented():
    page = (ROOT / "docs" / "log.md").read_text()
    columns = {name for schema in SCHEMAS.values() for name in schema.names}
    assert [name for name in sorted(columns) if f"`{name}`" not in page] == []
