import copy
import logging
import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from hypothesis import example, given, strategies as st
from step.test_device_memory import no_earlier_optimizers  # noqa: F401
from support import (
    alive_bytes,
    assert_matches_eager,
    budgeted,
    command,
    last_graph,
    measured_peak,
    only_if_thorough,
    results,
    table,
    warnings_in,
)
from torch import nn

import compile_budget
from compile_budget.config.options import SOLVERS
from compile_budget.config.tuned import read_entries
from compile_budget.state import state
from compile_budget.tools import search
from compile_budget.tools.bench.measure import quartiles
from compile_budget.tools.largest import LARGEST, largest_size

pytestmark = pytest.mark.slow

FILE = Path("compile_budget.toml")
QUICK = {"compiler": "eager", "rounds": 3, "solvers": ["peak"]}


class Stack(nn.Module):
    def __init__(self, layers=4, breaks=False):
        super().__init__()
        self.breaks, self.scale = breaks, 1.0
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 16)) for _ in range(layers)
        )

    def forward(self, x):
        x = self.blocks[1](self.blocks[0](x))
        if self.breaks:
            torch._dynamo.graph_break()
        for block in self.blocks[2:]:
            x = block(x)
        return (x * self.scale).square().mean()


def build(batch_size=512, **arguments):
    return Stack(**arguments), torch.randn(batch_size, 16)


def with_a_break():
    return build(breaks=True)


def bare(model):
    return torch.compile(model, backend="budgeted")


def test_the_command_tunes_and_a_bare_compile_then_uses_the_choice(caplog):
    mine = '# My GPU has 8 GB.\n[models.Other]  # not this one\nsolver = "ilp"\n'
    FILE.write_text(
        mine + '\n[models.Stack]\npeak_memory = "1GiB"  # ask first\non_miss = "error"\n'
    )
    status, output = command(
        "tune", "test_tune:build", "--peak-memory=600KiB", "--compiler=eager", "--rounds=3"
    )
    assert status == 0, output
    model, x = build()
    for fact in ("parameters and buffers", f"{2 * 4 * 4 * 2128 / 1024:.2f} KiB", "[models.Stack]"):
        assert fact in output
    assert mine in FILE.read_text()
    assert 'peak_memory = "600KiB"  # ask first\non_miss = "error"' in FILE.read_text()
    assert set(table("steps")["solver"]) == set(SOLVERS)
    measured = table("measurements").query("solver != 'torch.compile'").set_index("solver")
    assert 1 <= len(measured) <= search.MAX_MEASURED_PLANS
    assert set(measured["gradient_check"]) == {"ok"}

    caplog.set_level(logging.INFO, "compile_budget")
    solver = read_entries(FILE)[1].options["solver"]
    assert measured_peak(model, bare(model), x) == measured.loc[solver, "peak_bytes"] <= 600 << 10
    assert last_graph()[["solver", "step_id"]].tolist() == [solver, measured.loc[solver, "step_id"]]
    assert "from [models.Stack] in" in caplog.text
    assert not warnings_in(caplog)
    assert command("check", "test_tune:build")[1].count("within the limit of 600.00 KiB") == 1


@pytest.mark.parametrize("per_block", [False, True])
def test_a_step_with_several_graphs(per_block, caplog):
    model, x = build(breaks=not per_block)
    wanted = results(model, model, x)
    tuned = compile_budget.tune((model, x), "620KiB", per_block=per_block, **QUICK)
    torch.testing.assert_close(model.blocks[0][0].weight.grad, wanted["blocks.0.0.weight"])
    assert ("model.set_submodule(" in command("report")[1]) == per_block
    torch.compiler.reset()
    if per_block:
        model.blocks = nn.ModuleList(map(bare, model.blocks))
    else:
        model.compile(backend="budgeted")
    assert measured_peak(model, model, x) == tuned.peak_bytes <= 620 << 10
    torch.testing.assert_close([*results(model, model, x).values()], [*wanted.values()])
    assert not warnings_in(caplog)


def test_a_changed_model_is_told_so_and_gets_no_stale_plan(caplog):
    compile_budget.tune(build, "600KiB", **QUICK)
    rescaled, x = build()
    rescaled.scale = 2.0
    for model, batch, message, limit in [
        (Stack(5), x, "Stack has changed since it was tuned", None),
        (rescaled, x, "graph has changed since it was tuned", 600 << 10),
        (Stack(), torch.randn(600, 16), "larger than the one that was tuned", 600 << 10),
    ]:
        caplog.clear()
        torch.compiler.reset()
        assert_matches_eager(model, [batch])
        (warning,) = warnings_in(caplog)
        assert message in warning
        graph = last_graph()
        assert graph["planned_for"] != "planned step"
        assert graph["peak_memory"] == limit if limit else graph["activation_memory_budget"] == 0.5

    compile_budget.tune(partial(build, layers=5), "700KiB", **QUICK)
    assert [entry.model for entry in read_entries(FILE)] == ["Stack", "Stack"]
    FILE.write_text(FILE.read_text().replace('"600KiB"', '"550KiB"'))
    for model, limit in ((Stack(), 550 << 10), (Stack(5), 700 << 10)):
        torch.compiler.reset()
        assert measured_peak(model, bare(model), x) <= limit == last_graph()["peak_memory"]


def test_a_plan_whose_measured_peak_misses_is_corrected(monkeypatch):
    def optimistic(profile, limit, solver, margin=0):
        spread = spread_over(profile, limit, solver, margin - (130 << 10))
        row = spread.row | {
            "predicted_peak_bytes": spread.row["predicted_peak_bytes"] - (130 << 10)
        }
        return replace(spread, row=row, limit=replace(spread.limit, fits=True))

    spread_over = search.spread_over
    monkeypatch.setattr(search, "spread_over", optimistic)
    tuned = compile_budget.tune(build, "600KiB", **QUICK)
    fits = table("measurements").query("solver == 'peak'").sort_values("created")["fits"].tolist()
    assert (fits[0], fits[-1]) == (False, True)
    model, x = build()
    assert measured_peak(model, bare(model), x) == tuned.peak_bytes <= 600 << 10


def test_max_batch_is_the_last_that_fits():
    size = compile_budget.tune(build, "400KiB", max_batch=True, **QUICK).max_batch
    model, x = build(size)
    assert measured_peak(model, bare(model), x) <= 400 << 10
    before = FILE.read_text()
    with pytest.raises(RuntimeError, match="The lowest predicted peak is 40"):
        compile_budget.tune(build, "400KiB", batch_size=size + 1, **QUICK)
    assert FILE.read_text() == before


@example(1, 9, 1, 217860)
@given(st.integers(0, 10**6), st.integers(1, 10**4), st.integers(0, 3), st.integers(1, 10**7))
def test_the_size_search_is_near_and_short_even_if_predictions_miss_a_square(
    fixed, each, curve, limit
):
    def peak(size):
        return fixed + each * size + curve * size**2

    def probe(size):
        tried.append(size)
        if peak(size) < 3 * limit:
            return lambda other: fixed + (peak(size) - fixed) * other // size - limit

    tried = []
    size = largest_size(probe, 8, LARGEST)
    assert len(tried) == len(set(tried)) < 30
    assert curve or peak(8) >= 3 * limit or len(tried) <= 2
    assert size == 0 or peak(size) <= limit
    assert peak(int(1.01 * size) + 1) > limit


class Attending(nn.Module):
    """Its scores grow with the square of the length."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(32, 32) for _ in range(3))

    def forward(self, x):
        for layer in self.layers:
            x = x + (layer(x) @ x.mT).softmax(-1) @ x
        return x.square().mean()


def attending(batch_size=2, length=32):
    return Attending(), torch.randn(batch_size, length, 32)


@pytest.mark.parametrize("flag", [pytest.param("batch", marks=only_if_thorough), "length"])
def test_the_largest_size_for_a_device_takes_few_compiles_and_then_trains(flag):
    status, output = command(
        *("tune", "test_tune:attending", "--device-memory=6MiB", f"--max-{flag}"),
        *("--compiler=eager", "--rounds=1", "--solver=peak"),
    )
    assert status == 0, output
    assert output.count("[tune] predicting") == 1 <= output.count("[tune] confirming") <= 2
    size = int(re.search(rf"largest {flag} that fits is (\d+)", output)[1])
    assert read_entries(FILE)[0].options.keys() == {"device_memory", "solver", "compiler"}
    keyword = {"batch": "batch_size"}.get(flag, flag)
    model, x = attending(**{keyword: size})
    limit = alive_bytes() - x.nbytes - 3168 * 4 + (6 << 20)  # Other tests leave tensors.
    FILE.write_text(FILE.read_text().replace('"6MiB"', str(limit)))
    compiled, optimizer = bare(model), torch.optim.AdamW(model.parameters())
    for _ in range(3):
        compiled(x).backward()
        optimizer.step()
        optimizer.zero_grad()
    state.flush()
    assert limit - (600 << 10) < table("device_steps")["peak_bytes"].max() <= limit
    with pytest.raises(RuntimeError, match="No plan fits"):
        compile_budget.tune(attending, device_memory="6MiB", **QUICK, **{keyword: int(1.1 * size)})


class Wasteful(torch.optim.SGD):
    def step(self):
        return [torch.zeros(1 << 18), super().step()][1]


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (partial(torch.optim.AdamW, foreach=True), r"state 66.50 KiB, .* temporaries 33.25 KiB"),
        (partial(Wasteful, momentum=0.9), r"state 33.25 KiB, .* temporaries 1.00 MiB"),
    ],
)
def test_the_optimizers_step_is_counted(kind, message):
    model, x = build(2)
    optimizer, before = kind(model.parameters()), copy.deepcopy(model.state_dict())
    with pytest.raises(RuntimeError, match=f"at any batch size.*{message}"):
        compile_budget.tune((model, x, None, optimizer), device_memory="150KiB", **QUICK)
    torch.testing.assert_close(model.state_dict(), before)
    assert not optimizer.state


def test_a_tie_in_time_goes_to_the_lower_peak():
    def trial(peak, seconds, **row):
        row = {"solver": "peak", "step_id": "s", "status": "ok", "gradient_check": "ok"} | row
        return search.Trial(row | {"peak_bytes": peak} | quartiles("time_ratio", seconds))

    fastest, slow = trial(9, [1, 1, 1, 1, 1]), trial(2, [1.1, 1.2, 1.1, 1.2, 1.1])
    noisy = trial(5, [0.9, 0.95, 1.05, 1.1, 1.2])
    wrong, over = trial(1, [0.5] * 5, gradient_check="mismatch"), trial(11, [0.5] * 5)
    assert search.winner_of([fastest, slow, wrong, over], 10) is fastest
    assert search.winner_of([fastest, slow, noisy], 10) is noisy
    assert search.winner_of([wrong, over], 10) is None


def test_an_entry_written_by_hand_yields_to_variables_and_options(monkeypatch):
    FILE.write_bytes(
        b'\xef\xbb\xbf[models.Stack]\r\npeak_memory="1 gib"\r\nsolver="dp"\r\ncompiler="eager"'
    )
    model, x = build()
    for variable, options, wanted in [
        ("", {}, ["dp", True]),
        ("ilp", {}, ["ilp", True]),
        ("ilp", {"solver": "greedy", "activation_memory_budget": 0.3}, ["greedy", False]),
    ]:
        monkeypatch.setenv("COMPILE_BUDGET_SOLVER", variable)
        torch.compile(model, backend="budgeted", options=options)(x)
        assert [last_graph()["solver"], last_graph()["peak_memory"] == 1 << 30] == wanted


def test_an_entry_is_found_through_a_function_and_a_missing_one_is_mentioned(caplog):
    FILE.write_text('[models.Stack]\npeak_memory = "1GiB"\ncompiler = "eager"')
    model, x = build(layers=2)
    for function in (model.forward, lambda x: model(x) * 2):
        bare(function)(x).backward()
    assert table("graphs")["peak_memory"].tolist() == [1 << 30] * 2
    caplog.set_level(logging.INFO, "compile_budget")
    budgeted(model.blocks[0])(x)
    assert "has no entry for Sequential, only for Stack" in caplog.text


def test_under_enable_the_baseline_stays_plain_and_a_stand_in_loss_is_mentioned(caplog):
    model, x = build()
    with compile_budget.enable():
        compile_budget.tune(lambda: (model.blocks[0], x), "1GiB", **QUICK)
        assert len(table("graphs")) == 1
        assert "the mean of its output stood in" in caplog.text
        torch.compile(model.blocks[0])(x)
    assert last_graph()["peak_memory"] == 1 << 30


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[models.A]\npeak_memory = "lots"', r"models\.A\.peak_memory is not valid.*6GiB"),
        ("[models.A]\npeak_memory = 6GiB", "line 2.*quotes"),
        ('[models.A]\nsolvr = "dp"', r"models\.A\.solvr.*Did you mean 'solver'"),
        ('[model.A]\nsolver = "dp"', "model is out of place"),
        ('[models]\nsolver = "dp"', r"models\.solver is out of place"),
        ("[models.A]\npeak_memory = 9\nactivation_memory_budget = 0.5", "Remove one"),
        ('[models.A]\n[models.B]\nmodel = "A"', "for the same model"),
        ("[models.A.tuned]\ngraphs = 3", r"models\.A\.tuned is damaged.*Delete"),
        ("version = 2", "Upgrade"),
    ],
)
def test_a_mistake_names_the_file_the_key_and_the_remedy(text, message):
    FILE.write_text(text)
    with pytest.raises(Exception, match=rf"compile_budget\.toml.*{message}"):
        bare(nn.Linear(2, 2))(torch.ones(2))
    assert command("tune", "test_tune:build", "--peak-memory=1GiB")[0] == 2
    assert FILE.read_text() == text
