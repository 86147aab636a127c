"""One server and one browser walk through the pages, as the log fills up."""

import json
import re
import socket
from pathlib import Path

import pandas as pd
import pytest
import torch
from browser import needs_chromium, opened, shows
from playwright.sync_api import expect
from support import CLI, budgeted, last_decisions, last_graph, run, table
from torch import nn

from compile_budget.log import UNNAMED_BYTES, append
from compile_budget.tools.report import print_report
from compile_budget.units import format_bytes

pytestmark = pytest.mark.slow

MARKUP = "=**b**<i>![x](x)"
LOG = Path("compile_budget_logs")


def go_to(page, title):
    page.get_by_role("link", name=title).click()


def type_in(page, title, text):
    page.get_by_role("textbox", name=title).fill(text)
    page.keyboard.press("Enter")


def choose(page, title, option):
    """Scrolling to the box can close its list again, so the box may need a second click."""
    wanted = page.get_by_role("option", name=option).first
    for _ in range(50):
        page.get_by_role("combobox", name=title).click()
        page.wait_for_timeout(300)
        if wanted.is_visible():
            wanted.click()
            return
    pytest.fail(f"{title} never offered {option}.")


def click_second_row(grid):
    """The grid is a canvas, which misses a click that comes while it is still settling."""
    for _ in range(50):
        grid.click(position={"x": 40, "y": 80}, delay=100)
        grid.page.wait_for_timeout(300)
        if grid.locator("td[aria-selected=true]").count():
            return
    pytest.fail("The table never took a click.")


def train_plainly():
    layers = [nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32)) for _ in range(4)]
    model = nn.Sequential()
    model.add_module(MARKUP, nn.Sequential(*layers))
    budgeted(model, peak_memory="200KiB", name=MARKUP)(torch.randn(256, 32)).sum().backward()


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

    type_in(page, "Search", "aten.TANH")
    tanhs = listed[listed["op"].str.contains("tanh")]
    assert 1 < len(tanhs) < len(listed)
    shows(page, f"{len(tanhs)} of {len(nodes)} nodes")
    with page.expect_download() as download:
        page.get_by_role("button", name="Download CSV").click()
    rows = pd.read_csv(download.value.path())
    assert rows["module"].tolist() == ("'" + tanhs["module"]).tolist()

    second = tanhs.iloc[1]
    click_second_row(page.get_by_test_id("stDataFrame").nth(1))
    shows(page, f"{second['node']} = aten.tanh", second["module"], second["reason"])
    expect(page.get_by_test_id("stDataFrame").nth(2)).to_contain_text("addmm")

    type_in(page, "Search", "")
    shows(page, f"{len(listed)} of {len(nodes)} nodes")
    layer_map.locator(".mark-rect.role-mark path").first.click()
    shows(page, re.compile(rf"nodes, [^,]*, in {re.escape(MARKUP)}\.0 and "))


def see_the_hand_overs(page):
    model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(3)))
    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", None))
    budgeted(model, peak_memory=1, name="hooked")(torch.randn(2, 64)).sum().backward()
    go_to(page, "Decisions")
    choose(page, "Model", "hooked")
    shows(page, "hands its gradients over in 3 stages")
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
    expect(page.get_by_test_id("stMetricValue").last).to_have_text("does not fit")
    choose(page, "Model", "unplanned")
    shows(page, "The planner failed", "Gave up.")
    go_to(page, "Compare")
    shows(page, "No winner", "Gave up.")
    (LOG / "graphs" / f"{MARKUP}.parquet").unlink()


def compare_settings(page, capsys):
    Path(f"{MARKUP}.py").write_text("from support import mlp_workload as build")
    flags = ["--compiler=eager", "--rounds=3", "--solvers=peak,dp", "--budgets=0.7,0.2"]
    result = run([*CLI, "compare", f"{MARKUP}.py:build", *flags])
    assert result.returncode == 0, result.stderr
    page.reload()
    shows(page, "Measured peak (KiB)", "checkpoint", "Peak against budget", "Predictions are off")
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
    shows(page, "is the quickest to reach the optimum", "torch: solvers cannot be re-solved")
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
        shows(page, "This log has no runs yet", "compile-budget compare gpt2")
        train_plainly()
        shows(page, "Predicted winner", "Predicted peak (KiB)", '"peak_memory": "200KiB"')
        go_to(page, "Diff")
        shows(page, "A diff needs two plans")
        explore_decisions(page)
        overrule_and_fail(page)
        compare_settings(page, capsys)
        diff_two_plans(page)
        solve_again(page)
        see_the_hand_overs(page)


def test_a_busy_port_is_a_plain_error():
    with socket.create_server(("127.0.0.1", 0)) as busy:
        result = run([*CLI, "dashboard", f"--port={busy.getsockname()[1]}"])
    assert result.returncode == 2
    assert "Pick another with --port" in result.stderr
