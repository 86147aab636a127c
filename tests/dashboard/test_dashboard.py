"""One server and one browser walk through the pages, as the log fills up."""

import json
import re
import shutil
import socket
from pathlib import Path

import pandas as pd
import pytest
import torch
from browser import (
    cells,
    choose,
    click_row,
    go_to,
    needs_chromium,
    opened,
    shows,
    type_in,
    visit,
)
from playwright.sync_api import expect
from support import (
    CLI,
    ROOT,
    budgeted,
    command,
    last_decisions,
    last_graph,
    measured_peak,
    run,
    table,
)
from torch import nn

import compile_budget
from compile_budget.device.census import census, parameters_among
from compile_budget.log import UNNAMED_BYTES
from compile_budget.log.appending import append
from compile_budget.log.comparisons import comparisons
from compile_budget.log.folders import EXAMPLE
from compile_budget.log.reader import Log
from compile_budget.pipeline import attempts
from compile_budget.tools.report import print_report
from compile_budget.units import MIB, format_bytes, parse_bytes

pytestmark = pytest.mark.slow

MARKUP = "=**b**<i>![x](x)"
LOG = Path("compile_budget_logs")


def build():
    layers = [nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32)) for _ in range(4)]
    model = nn.Sequential()
    model.add_module(MARKUP, nn.Sequential(*layers))
    return model


def train_plainly():
    budgeted(build(), peak_memory="300KiB", name=MARKUP)(torch.randn(256, 32)).sum().backward()


def run_the_code_shown(page):
    # While the page is drawn, another figure may be the first.
    expect(first := page.get_by_test_id("stMetricValue").first).to_contain_text("KiB")
    limit = first.inner_text()
    type_in(page, "Memory limit", limit)
    shows(page, f"that fits {limit}")
    model = build()
    code = page.get_by_test_id("stCode").inner_text()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COMPILE_BUDGET_LOG_DIR", "none")
        exec(code, scope := {"model": model})
        peak = measured_peak(model, lambda x: scope["model"](x).sum(), torch.randn(256, 32))
    assert 0.99 * parse_bytes(limit) < peak <= parse_bytes(limit)
    type_in(page, "Memory limit", str(peak - 1))
    shows(page, "No winner")
    type_in(page, "Memory limit", "")


def explore_decisions(page):
    graph, nodes = last_graph(), last_decisions()
    listed = nodes.query("bytes > 0 and decision in ('saved', 'recomputed')")
    go_to(page, "Decisions")
    shows(page, format_bytes(graph["saved_bytes"]), f"{len(listed)} of {len(nodes)} nodes")
    shows(page, f"{table('peaks')['node'].ne(UNNAMED_BYTES).sum()} tensors")
    timeline, layer_map = (page.get_by_test_id("stVegaLiteChart").nth(i) for i in range(2))
    for text in ("backward", "limit", "temporaries"):
        expect(timeline).to_contain_text(text)
    expect(layer_map).to_contain_text(f"{MARKUP}.1")
    timeline.hover()
    expect(page.locator("[aria-label='Show data']").first).to_be_attached()
    expect(page.get_by_role("button", name="Show data")).to_have_count(0)

    tanhs = listed[listed["op"].str.contains("tanh")]
    assert 1 < len(tanhs) < len(listed)
    page.get_by_role("textbox", name="Search").fill("aten.TANH ")  # with no Enter
    with page.expect_download() as download:
        page.get_by_role("button", name="Download CSV").click()
    rows = pd.read_csv(download.value.path())
    assert rows["module"].tolist() == ("'" + tanhs["module"]).tolist()

    second = tanhs.iloc[1]
    shows(page, f"{len(tanhs)} of {len(nodes)} nodes")
    click_row(cells(page, "Node"), 1)
    shows(page, f"{second['node']} = aten.tanh", second["module"], second["reason"])
    expect(cells(page, "Chain, costliest first")).to_contain_text("addmm")

    tensor = table("peaks").sort_values("bytes", ascending=False, kind="stable").iloc[1]
    click_row(cells(page, "Tensor"), 1)
    shows(page, f"{tensor['node']} = {tensor['op']}")
    page.reload()
    shows(page, f"{len(tanhs)} of {len(nodes)} nodes", f"{second['node']} = aten.tanh")
    for text in (tensor["node"], tensor["module"], tensor["source"].partition(": ")[0]):
        expect(page.locator(".st-key-tensor")).to_contain_text(text)

    type_in(page, "Search", "")
    shows(page, f"{len(listed)} of {len(nodes)} nodes")
    layer_map.locator(".mark-rect.role-mark path").first.click()
    for _ in range(2):
        shows(page, re.compile(rf"nodes, [^,]*, in {re.escape(MARKUP)}\.0 and "))
        page.reload()


def see_the_hand_overs(page):
    model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(3)))
    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", None))
    budgeted(model, peak_memory=1, name="hooked")(torch.randn(2, 64)).sum().backward()
    go_to(page, "Decisions")
    choose(page, "Model", "hooked")
    shows(page, "hands its gradients over in 3 stages")
    expect(cells(page, "Costs")).to_contain_text("handed overstage 2")
    timeline = page.get_by_test_id("stVegaLiteChart").first
    expect(timeline.locator(".mark-symbol.role-mark path")).to_have_count(3)


def overrule_and_fail(page):
    graph = last_graph()[["run_id", "graph_id", "created", "model", "solver"]].to_dict()
    expect(page.get_by_test_id("stMetricValue").last).to_have_text("fits")
    miss = {"fits": False, "graph_ids": [graph["graph_id"]], "note": f"Ran twice: {MARKUP}"}
    failure = {"graph_id": "failed", "model": "unplanned", "fits": False, "note": "Gave up."}
    append(LOG, {"steps": [graph | miss], "graphs": [graph | failure]})
    (LOG / "graphs" / f"{MARKUP}.parquet").write_bytes(b"junk")
    shows(page, miss["note"], f"{MARKUP}.parquet is damaged")
    choose(page, "Model", "unplanned")
    shows(page, "The planner failed", "Gave up.")
    go_to(page, "Compare")
    shows(page, "No winner", "Gave up.")
    (LOG / "graphs" / f"{MARKUP}.parquet").unlink()
    expect(page.get_by_test_id("stMain")).not_to_contain_text("left out")


def compare_settings(page, capsys):
    Path(f"{MARKUP}.py").write_text("from support import mlp_workload as build")
    flags = ["--compiler=eager", "--rounds=3", "--solvers=peak,dp", "--budgets=0.7,0.2"]
    result = run([*CLI, "compare", f"{MARKUP}.py:build", *flags])
    assert result.returncode == 0, result.stderr
    visit(page, "compare")
    shows(page, "Measured peak (KiB)", "checkpoint", "Peak against budget", "Predictions are off")
    shows(page, "While the command runs, more appear")
    expect(page.get_by_role("combobox", name="Model")).to_have_value(f"{MARKUP}.py:build")

    limit = int(table("measurements").query("solver == 'peak'")["peak_bytes"].max())
    capsys.readouterr()
    print_report(LOG, True, limit)
    reported = json.loads(capsys.readouterr().out)["comparisons"][0]
    assert reported["winner"]["peak_bytes"] <= limit
    type_in(page, "Memory limit", str(limit))
    shows(page, reported["reason"], reported["code"])
    type_in(page, "Memory limit", "plenty")
    shows(page, "That limit is not a size")
    type_in(page, "Memory limit", "1KiB")
    shows(page, "No setting here fits 1.00 KiB")
    page.get_by_role("tab", name="Across models").click()
    shows(page, "Peak memory ratio", "Step time ratio", "within 1.00 KiB", "py:build")
    page.get_by_role("tab", name="One model").click()


def diff_two_plans(page):
    graphs = table("graphs").query("solver == 'peak'").set_index("activation_memory_budget")
    decisions = table("decisions").query("decision == 'saved' and bytes > 0")
    a, b = (
        set(decisions["node"][decisions["graph_id"] == graphs["graph_id"][budget]])
        for budget in (0.7, 0.2)
    )
    assert a - b
    go_to(page, "Diff")
    shows(page, "Nodes that flipped")
    choose(page, "Plan A", "peak 0.7")
    shows(page, "A: peak 0.7")
    choose(page, "Plan B", "peak 0.2")
    shows(
        page, f"B saves {len(b - a)} that A", f"A saves {len(a - b)} that B", "Measured peak of B"
    )


def solve_again(page):
    go_to(page, "Solvers")
    shows(page, "is the quickest to reach the optimum", "a knapsack's value says nothing")
    type_in(page, "Or type it", "40KiB")
    shows(page, "Solving for 40.00 KiB")
    graph = table("graphs").query("solver == 'peak' and activation_memory_budget == 0.7").iloc[0]
    items = table("knapsacks").query(f"graph_id == {graph['graph_id']!r}")
    page.get_by_role("slider").press("End")
    shows(page, f"Solving for {format_bytes(items['weight'].sum())}")
    values = page.get_by_test_id("stDataFrame").locator("td[aria-colindex='2']")
    expect(values).to_have_count(4)
    assert list(map(float, values.all_text_contents())) == pytest.approx(
        [items["value"].sum() * 1e3] * 4, abs=1e-3
    )


@needs_chromium
def test_every_page_in_a_browser(capsys):
    with opened(LOG) as page:
        shows(page, "compile_budget_logs does not exist", "compile-budget compare gpt2")
        shows(page, "appear here by themselves", ".[models]")
        train_plainly()
        shows(page, "Peaks were measured in training", '"peak_memory": "300KiB"')
        run_the_code_shown(page)
        go_to(page, "Diff")
        shows(page, "A diff needs two plans")
        explore_decisions(page)
        overrule_and_fail(page)
        compare_settings(page, capsys)
        diff_two_plans(page)
        solve_again(page)
        see_the_hand_overs(page)


def with_wrong_gradients(monkeypatch):
    compile_graph = attempts.compile_graph

    def skews(*arguments):
        code = compile_graph(*arguments)
        return code._replace(
            compiled=lambda *args: [y + 0.01 * (y - y.detach()) for y in code.compiled(*args)]
        )

    with monkeypatch.context() as patch:
        patch.setattr(attempts, "compile_graph", skews)
        flags = ("--compiler=eager", "--rounds=1", "--solvers=dp", "--budgets=0.5")
        assert command("compare", "support:mlp_workload", *flags)[0] == 1


def walk_the_released_log(page):
    shows(page, "peak 350.00 KiB per step", "the limit that tune was given")
    for title, text in (
        ("Device", "no training run here"),
        ("Decisions", "Live at the peak"),
        ("Diff", "Nodes that flipped"),
        ("Solvers", "Which to choose"),
        ("Compare", "All settings"),
    ):
        go_to(page, title)
        shows(page, text)


def see_the_device(page):
    model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(3)))
    optimizer = torch.optim.AdamW(model.parameters())
    with compile_budget.enable(device_memory="90%", compiler="eager", name="whole"):
        for _ in range(3):
            model(torch.randn(512, 256)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    alive = {x.data_ptr(): x.nbytes for x in parameters_among(census()) if type(x) is nn.Parameter}
    others = sum(alive.values()) - sum(x.nbytes for x in model.parameters())
    steps = table("device_steps")
    visit(page, "device", model="whole")
    shows(
        page, format_bytes(int(steps["peak_bytes"].max()), round_up=True), "Measured peak by step"
    )
    parts = cells(page, "Part").locator("tbody td")
    expect(parts.first).to_have_text("parameters")
    assert float(parts.nth(1).text_content()) == (others + 3 * 257 * 256 * 4) / MIB
    marks = page.get_by_test_id("stVegaLiteChart").nth(1).get_by_text("▼")
    expect(marks).to_have_count(int(steps["replanned"].sum()))
    page.get_by_role("link", name="See its plan").click()
    shows(page, "Live at the peak", "step measured at")


@needs_chromium
def test_old_and_failed_runs_and_a_whole_device_in_a_browser(monkeypatch):
    shutil.copytree(ROOT / "tests/released/0.1.0/log", LOG)
    with opened(LOG) as page:
        walk_the_released_log(page)
        visit(page, "")
        shows(page, "All settings")
        with_wrong_gradients(monkeypatch)  # The open page follows the log.
        shows(page, "dp 0.5, wrong gradients")
        expect(page.locator(".st-key-winner")).not_to_contain_text("dp")
        see_the_device(page)


@needs_chromium
def test_the_example_opens_from_the_empty_page_and_the_address_holds_the_view():
    LOG.mkdir()
    example = Log(EXAMPLE)
    cramped = next(plan for plan in example.rows("graphs") if plan["knapsack_capacity"] == 0)
    weight = int(example.details("knapsacks", cramped["graph_id"])["weight"].sum())
    with opened(LOG) as page:
        page.get_by_role("button", name="Open the example").click()
        go_to(page, "Compare")
        shows(page, "Winners", "Memory only: 2 model(s)")
        shows(page, *(f"model(s), on {each.machine}" for each in comparisons(example)))
        page.get_by_role("tab", name="One model").click()
        choose(page, "Model", re.compile(r"^Llama 3\.1 8B, LoRA$"))
        shows(page, "Memory only")
        type_in(page, "Memory limit", "9GiB")
        shows(page, "that fits 9.00 GiB")
        go_to(page, "Diff")
        choose(page, "Plan A", "greedy")
        shows(page, "A: greedy")
        choose(page, "Plan B", "peak")
        shows(page, "B: peak")
        page.wait_for_url(re.compile("other="))
        go_to(page, "Solvers")
        shows(page, "The logged plan kept")
        page.wait_for_url(re.compile("solvers.*plan="))
        page.go_back()
        for _ in range(2):
            shows(page, "A: greedy", "B: peak")
            page.reload()
        go_to(page, "Compare")
        shows(page, "that fits 9.00 GiB")
        visit(page, "decisions", example=1, plan="gone")
        shows(page, "The address names a plan that is not here")
        visit(page, "solvers", example=1, plan=cramped["graph_id"])
        shows(page, f"Solving for {format_bytes(weight // 2)}")


def test_one_table_is_refused_as_report_refuses_it():
    result = run([*CLI, "dashboard", ROOT / "tests/released/0.1.0/log/graphs"])
    assert (result.returncode, "is one table of a log" in result.stderr) == (2, True)


def test_a_busy_port_is_a_plain_error():
    with socket.create_server(("127.0.0.1", 0)) as busy:
        result = run([*CLI, "dashboard", f"--port={busy.getsockname()[1]}"])
    assert result.returncode == 2
    assert "Pick another with --port" in result.stderr
