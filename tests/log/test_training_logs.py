"""What `report` and the pages may conclude from a log of plain training."""

import json
import re
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from support import (
    budgeted,
    command,
    last_decisions,
    last_graph,
    measured_peak,
    mlp_workload,
    peak_of,
    table,
    warnings_in,
)
from torch import nn

import compile_budget
from compile_budget.dashboard import diff_data, moves, plan_data
from compile_budget.dashboard.plan_labels import plan_labels
from compile_budget.device.census import census
from compile_budget.log.comparisons import comparisons
from compile_budget.log.devices import by_run
from compile_budget.log.reader import Log
from compile_budget.log.snippets import code_for, code_for_a_device
from compile_budget.state import state
from compile_budget.tools.bench.workloads import DefaultLoss
from compile_budget.units import MIB, parse_bytes

pytestmark = pytest.mark.slow

LOG = Path("compile_budget_logs")
PLAIN = {"activation_memory_budget": 1, "compiler": "eager", "log_dir": None}
TOKENS = torch.arange(512) * 7 % 1024


class Language(nn.Module):
    def __init__(self, has_loss=True, breaks=False, width=32):
        super().__init__()
        self.embedding, self.head = nn.Embedding(1024, width), nn.Linear(width, 1024)
        self.layers = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(width), nn.Linear(width, 64), nn.GELU(), nn.Linear(64, width)
            )
            for _ in range(3)
        )
        self.has_loss, self.breaks = has_loss, breaks

    def forward(self, tokens):
        x = self.embedding(tokens)
        x = x + self.layers[0](x)
        if self.breaks:
            torch._dynamo.graph_break()
        x = x + self.layers[1](x)
        logits = self.head(x + self.layers[2](x))
        return nn.functional.cross_entropy(logits, tokens) if self.has_loss else logits


def step(forward):
    output = forward(TOKENS)
    (nn.functional.cross_entropy(output, TOKENS) if output.ndim else output).backward()


def real_peak(forward):
    for _ in range(2):
        forward.zero_grad()
        peak = peak_of(lambda: step(forward))
    return peak


def reported(limit=None):
    status, output = command("report", "--json", *[f"--peak-memory={limit}"] * bool(limit))
    assert status == 0, output
    return json.loads(output)["comparisons"]


def pasted(code, model):
    state.reset()
    torch.compiler.reset()
    exec(code, scope := {"model": model})
    return scope


def by_blocks(model):
    for index, layer in enumerate(model.layers):
        model.layers[index] = budgeted(layer, 0.3)
    return model


SCRIPTS = {
    "loss outside": (lambda: Language(has_loss=False), lambda x: budgeted(x, peak_memory="5MiB")),
    "patterns": (Language, lambda x: budgeted(x, 0.9, recompute="layers.*", save="embedding")),
    "graph break": (lambda: Language(breaks=True), lambda x: budgeted(x, 0.3)),
}


@pytest.mark.parametrize("script", SCRIPTS)
def test_the_code_that_is_said_to_fit_does(script):
    build, compile_ = SCRIPTS[script]
    step(compile_(build()))
    measured = int(table("measured_steps")["peak_bytes"].max())
    ((below,), (found,)) = reported(measured - 1), reported(measured)
    assert below["winner"] is None
    assert (found["model"], found["winner"]["peak_bytes"]) == ("Language", measured)
    assert 0.95 * measured <= real_peak(pasted(found["code"], build())["model"]) <= measured


def test_the_code_for_a_setting_that_missed_its_limit_fits_under_inductor():
    flags = "--solvers=peak", "--peak-memory=1KiB", "--rounds=1"
    assert command("compare", "support:mlp_workload", *flags)[0] == 0
    (row,) = table("measurements").query("solver == 'peak'").to_dict("records")
    (comparison,) = comparisons(Log(LOG))
    code = code_for(next(x for x in comparison.settings if x.solver == "peak"), comparison)
    limit = parse_bytes(re.search(r'"peak_memory": "(.*?)"', code)[1])
    assert "eager" not in code
    assert limit >= row["peak_bytes"] > 1024
    model, x = mlp_workload()
    compiled = pasted(code, model)["model"]
    assert measured_peak(model, lambda x: DefaultLoss()(compiled(x)), x) <= limit


def train_at(lengths, model, **options):
    with compile_budget.enable(**options) if options else nullcontext():
        for length in lengths:
            model.zero_grad()
            model.layers(torch.ones(8, length, 32)).sum().backward()


@pytest.mark.parametrize("on_miss", ["warn", "error"])
def test_a_batch_over_the_limit_has_one_row_and_code_with_which_it_runs(on_miss):
    model, lengths = Language(), [16, 16, 16, 4096, 16]
    model.layers = nn.Sequential(*model.layers)
    limit = sum(x.untyped_storage().nbytes() for x in census()) + 2 * MIB
    with pytest.raises(torch.OutOfMemoryError) if on_miss == "error" else nullcontext():
        train_at(lengths, model, device_memory=limit, on_miss=on_miss, compiler="eager")
    state.flush()
    (steps,) = by_run(Log(LOG).rows("device_steps"))
    (long,) = [x for x in steps if "4096" in x["shapes"]]
    assert (long["peak_bytes"] is None) == (on_miss == "error")
    pasted(code_for_a_device(steps[::-1]), model)
    train_at(lengths, model)
    compile_budget.disable()


def test_accumulated_gradients_count():
    forward = budgeted(Language(width=256), 1)
    for _ in range(2):
        step(forward)
    forward.zero_grad()
    peak = peak_of(lambda: [step(forward) for _ in range(2)])
    assert reported(peak - 1024)[0]["winner"] is None
    assert "earlier gradients" in reported(peak)[0]["winner"]["note"]


def test_plain_compile_wins_a_training_log_under_a_limit_that_it_fits():
    step(budgeted(Language(), 0.2))
    assert reported("100MiB")[0]["winner"]["label"] == "torch.compile"
    measured = int(table("measured_steps")["peak_bytes"].max())
    assert reported(measured)[0]["winner"]["label"] == "peak 0.2"


def test_a_small_batch_does_not_stand_for_the_declared_one():
    tokens = TOKENS[:32].clone()
    torch._dynamo.mark_dynamic(tokens, 0, min=2, max=512)
    budgeted(Language(), 1)(tokens).backward()
    (found,) = reported("1GiB")
    assert (found["basis"], found["shapes"], found["winner"]["peak_ratio"]) == (
        "predicted",
        "512",
        1,
    )
    assert reported(2 * int(table("measured_steps")["peak_bytes"].max()))[0]["winner"] is None


def test_every_warning_of_a_growing_batch_is_kept(caplog):
    forward = budgeted(Language(), peak_memory="400KiB", dynamic=True)
    for length in (16, 512):
        forward.zero_grad()
        forward(TOKENS[:length].clone()).backward()
    said = " ".join(x for each in reported() for y in each["settings"] for x in y["warnings"])
    assert {text.partition(": ")[2] in said for text in warnings_in(caplog)} == {True}


def test_a_warning_reaches_the_report_and_a_prediction_with_one_never_wins(caplog):
    forward = budgeted(Language(has_loss=False), peak_memory="5MiB")
    with torch.profiler.profile():  # Then the step cannot be measured.
        step(forward)
    (found,) = reported("5MiB")
    assert found["winner"] is None
    assert "loss is computed outside" in warnings_in(caplog)[0]
    assert [found["settings"][1]["warnings"][0] in text for text in warnings_in(caplog)] == [True]


@pytest.mark.parametrize("beside", [nullcontext, torch.profiler.profile])
def test_blocks_do_not_stand_for_the_model(beside):
    with beside():
        step(by_blocks(Language()))
    (found,) = reported("1GiB")
    assert (found["model"], found["winner"]) == ("Language", None)
    assert found["settings"][-1]["warnings"]


def test_the_code_for_planned_blocks_runs_and_fits():
    model = by_blocks(Language())
    limit = compile_budget.plan_step(lambda: step(model), 1).predicted_peak_bytes
    model.zero_grad()
    compile_budget.plan_step(lambda: step(model), limit)
    scope = pasted(reported(limit)[0]["code"], Language())
    scope["plan"](lambda: step(scope["model"]))
    assert real_peak(scope["model"]) <= limit
    assert table("graphs")["model"].tolist()[-1] == "Sequential"


def test_plain_compiles_peak_has_no_pattern_in_it():
    model = Language(width=256)
    plain = real_peak(torch.compile(model, backend="budgeted", options=PLAIN))
    for plan in (lambda run: run(), lambda run: compile_budget.plan_step(run, "1GiB")):
        torch.compiler.reset()
        model.zero_grad()
        forward = budgeted(model, 1, recompute="layers.*")
        plan(lambda forward=forward: step(forward))
    assert last_graph()["predicted_peak_bytes"] < 0.9 * plain
    for row in (last_graph(), table("steps").iloc[-1]):
        assert row["plain_peak_bytes"] == pytest.approx(plain, rel=0.02)
        assert row["recompute_seconds"] > 0


def test_every_option_that_shapes_a_plan_is_in_the_code(no_code_generation):
    options = {"mode": "default", "save": ['a"\n\N{SNOWMAN}'], "host_memory": "1GiB"}
    options |= {"lazy_outputs": True, "epilogue_fusion": False}
    step(budgeted(Language(), 0.5, "inductor", **options))
    given = pasted(reported("1GiB")[0]["code"], Language())["options"]
    assert given == options | {"solver": "peak", "activation_memory_budget": 0.5}


def test_the_code_for_a_planned_step_runs_and_fits():
    forward = budgeted(Language(breaks=True))
    compile_budget.plan_step(lambda: step(forward), "3MiB")
    forward.zero_grad()
    step(forward)
    (found,) = reported("3MiB")
    scope = pasted(found["code"], Language(breaks=True))
    assert scope["plan"](lambda: step(scope["model"])).fits
    assert real_peak(scope["model"]) == found["winner"]["peak_bytes"]


def test_the_graphs_of_one_model_are_told_apart_by_where_they_start():
    step(budgeted(Language(breaks=True), 0.3))
    first, second = plan_labels(Log(LOG).rows("graphs"))
    assert "from embedding, test_training_logs.py:" in first
    assert "from layers.1.0, test_training_logs.py:" in second


def test_a_head_in_tiles_is_recomputed_and_has_the_rows_of_a_whole_one():
    model, frames = Language(), []
    for budget in (1, 0):
        step(budgeted(model, budget))
        frames.append(plan_data.nodes_frame(last_decisions()))
    graph, nodes = last_graph(), frames[1]
    head = nodes.query("module == 'head' and op == 'aten.addmm.default'").iloc[0]
    assert head["decided"] == f"recomputed in {graph['loss_chunks']} tiles"
    assert (head["bytes"], head["recomputations"]) == (512 * 1024 * 4, 1)
    assert nodes.query("decision == 'saved'")["bytes"].sum() == graph["saved_bytes"]
    assert last_decisions().query("decision == 'dropped' and recomputations > 0").empty
    assert set(frames[0]["node"]) <= set(nodes["node"])
    assert head["node"] in diff_data.flips(*frames)["node"].tolist()
    (loss,) = moves.moves_of(graph, Log(LOG)).query("module == 'head'").itertuples()
    assert loss.spared > head["bytes"]
    assert loss.seconds > head["estimated_seconds"]


@pytest.mark.parametrize("op_by_op", ["eager", "inductor"], indirect=True)
@pytest.mark.parametrize("budget", [0, 1])
def test_every_tensor_has_a_module_and_a_line(op_by_op, budget):
    step(budgeted(Language(width=256), budget, op_by_op))
    peaks = table("peaks")
    for rows in (peaks, last_decisions()):
        assert rows["source"].str.contains(r"\.py:\d+: \S").all()
    gradients = peaks[peaks["parameter"].notna()]
    assert budget or len(gradients) >= 2
    assert gradients["module"].tolist() == [x.rpartition(".")[0] for x in gradients["parameter"]]
    assert peaks.query("op in ('aten.mm.default', 'aten.addmm.default') and module == ''").empty
