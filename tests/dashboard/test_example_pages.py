"""The pages on the shipped example, with one server and one browser for all tests.

The example is measured anew from time to time, so figures and plans are read from its log.
"""

import re

import pytest
from browser import (
    cells,
    choose,
    click_row,
    needs_chromium,
    opened,
    overprinted_labels,
    resize,
    scrolls_sideways,
    shows,
    type_in,
    visit,
)
from playwright.sync_api import expect

from compile_budget.dashboard import fit_page
from compile_budget.log.comparisons import comparisons
from compile_budget.log.folders import EXAMPLE
from compile_budget.log.plans import newest_first
from compile_budget.log.queries import short_name
from compile_budget.log.reader import Log
from compile_budget.step.forecasts import Gpu, Outline
from compile_budget.tools.estimate.gpus import gpu_named
from compile_budget.units import format_bytes

pytestmark = [pytest.mark.slow, needs_chromium]

LOG = Log(EXAMPLE)
LLAMA = "Llama 3.1 8B, LoRA"
DESKTOP, PHONE = 1366, 390


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with opened(tmp_path_factory.mktemp("empty"), "--example") as page:
        yield page


@pytest.fixture
def page(served):
    resize(served, DESKTOP)
    return served


def plan_of(model, solver):
    plans = (x for x in LOG.rows("graphs") if (x["model"], x["solver"]) == (model, solver))
    return next(plans)["graph_id"]


def test_it_opens_on_what_fits(page):
    visit(page, "")
    row = next(x for x in LOG.rows("outlines") if x["is_estimate"])
    gpu, verdict = gpu_named(row["card"]), page.get_by_test_id("stMetricValue").first
    longest = Outline.of(row).longest(Gpu(gpu.limit, gpu.rates), "peak", 1)
    shows(page, "Will it fit", f"{longest:,}", "with checkpointing", 'device_memory="auto")')
    speeds, layers = (page.get_by_test_id("stVegaLiteChart").nth(i) for i in range(2))
    for solver in ("peak", "greedy", "ilp", "checkpoint"):
        expect(speeds).to_contain_text(solver)
    expect(layers).to_contain_text("offloads")
    expect(cells(page, "Why")).to_contain_text("ms per MiB")
    type_in(page, "Length", f"{int(1.1 * longest):,}")
    expect(verdict).to_have_text("Does not fit")
    type_in(page, "Host memory", "64")
    shows(page, 'host_memory="64GiB"')
    expect(cells(page, "Why")).to_contain_text("offloads")
    choose(page, "GPU", "T4")
    for _ in range(2):
        shows(page, "has no bfloat16")
        expect(verdict).to_have_text("Does not fit")
        page.reload()
    type_in(page, "Batch size", "a few")
    shows(page, "That batch is not a whole number")


def test_fit_opens_a_run_on_its_own_limit(page):
    row = next(x for x in LOG.rows("outlines") if not x["is_estimate"])
    visit(page, "fit", job=row["step_id"])
    limit = format_bytes(row["device_memory"])
    expect(page.get_by_role("combobox", name="GPU")).to_have_value(
        re.compile(f"Its limit, {limit}")
    )
    shows(page, f"The limit is {limit}", limit.replace(" ", ""))


def test_a_speed_curve_ends_where_its_solver_stops_fitting_and_the_verdict_agrees():
    row = next(x for x in LOG.rows("outlines") if x["is_estimate"])
    outline, spec = Outline.of(row), gpu_named(row["card"])
    gpu = Gpu(spec.limit, spec.rates)
    curves = fit_page._curves(outline, gpu, 1, outline.longest(gpu, "peak", 1))
    for solver in ("peak", "dp", "checkpoint", "eager"):
        end = int(curves[curves["solver"] == solver]["length"].max())
        at, beyond = (outline.forecast(gpu, solver, 1, int(x * end)) for x in (1, 1.03))
        assert (at.fits, beyond.fits) == (True, False)
        assert at.peak_bytes <= at.usable_bytes <= beyond.usable_bytes < beyond.peak_bytes


@pytest.mark.parametrize(
    ("path", "text"),
    [("decisions", "in tiles"), ("diff", "Nodes that flipped"), ("solvers", "Which to choose")],
)
def test_the_pages_of_plans_open_on_the_largest_comparison(page, path, text):
    visit(page, path)
    shows(page, text)
    expect(page.get_by_role("combobox", name="Model")).to_have_value("Llama 3.1 8B, LoRA")


def test_device_opens_on_a_run_and_links_to_fit(page):
    visit(page, "device")
    shows(page, "FLOPs recomputed", "tokens would fit")
    visit(page, "device", model=next(x["model"] for x in LOG.rows("outlines") if x["host_memory"]))
    shows(page, "wait on the host, and their inputs take")
    page.get_by_role("link", name="Try other GPUs").click()
    shows(page, "Will it fit")
    expect(page.get_by_role("combobox", name="Job")).to_have_value(re.compile("run on cuda"))


def test_compare_says_what_a_limit_leaves_out_and_what_is_over_it(page):
    visit(page, "compare", model=LLAMA, limit="24GiB")
    shows(page, "Weights and optimizer state come on top")
    type_in(page, "Memory limit", "1MiB")
    shows(page, "No winner")
    page.get_by_role("tab", name="Across models").click()
    shows(page, "✗ is over your limit")


def test_a_link_to_a_node_lands_on_it(page):
    plan = plan_of(LLAMA, "peak")
    node = LOG.details("decisions", plan).query("tiles > 1 and decision == 'recomputed'").iloc[-1]
    visit(page, "decisions", plan=plan, node=node["node"], decision="saved")
    shows(page, f"{node['node']} = ", "The filters hide this node", "what is made in tiles")
    expect(page.locator(".st-key-node")).to_be_in_viewport()
    expect(page.get_by_test_id("stVegaLiteChart").nth(2)).to_contain_text("layers.31")
    page.wait_for_url(re.compile("example=1"))


def test_a_bare_capacity_is_in_the_sliders_unit(page):
    visit(page, "solvers", plan=plan_of(LLAMA, "peak"))
    shows(page, "Solving for", "Capacity (GiB)")
    type_in(page, "Or type it", "2")
    shows(page, "Solving for 2.00 GiB")


def test_a_plan_under_device_memory_is_judged_by_that_limit(page):
    step = next(x for x in newest_first(LOG.rows("device_steps")) if x["fits"] and x["graph_ids"])
    visit(page, "decisions", plan=step["graph_ids"][0])
    shows(page, re.compile(rf"device at [\d.]+ GiB of {format_bytes(step['device_memory'])}"))


def test_after_back_the_marked_row_agrees_with_the_panel_and_clicks_still_work(page):
    visit(page, "decisions", plan=plan_of("distilgpt2, pretrained", "peak"))
    shows(page, "Click any row")
    grid, panel = cells(page, "Node"), page.locator(".st-key-node")
    names = grid.locator("td[aria-colindex='1']")
    first, second = (names.nth(row).text_content() for row in (1, 2))
    for row, node in ((1, first), (2, second)):
        click_row(grid, row)
        shows(page, f"Node{node} = ")
        page.wait_for_url(re.compile(rf"node={node}(&|$)"))
    page.go_back()
    expect(panel).to_contain_text(f"Node{first} = ")
    shows(page)
    expect(names.nth(2)).to_have_text(second)
    marked = grid.locator("td[aria-selected=true]")
    expect(marked.filter(has_not_text=re.compile(f"^{first}$"))).to_have_count(0)
    click_row(grid, 2)
    expect(panel).to_contain_text(f"Node{second} = ")


def test_changing_plan_a_keeps_plan_b_unless_a_takes_its_place(page):
    # Plan B would default to the plan whose peak is furthest from A's, so it is another here.
    plans = (x for x in LOG.rows("graphs") if x["model"] == LLAMA)
    _, a, b, next_a, _ = sorted(plans, key=lambda x: x["predicted_peak_bytes"])
    visit(page, "diff", plan=a["graph_id"], other=b["graph_id"])
    shows(page, f"A: {short_name(a['solver'])}", f"B: {short_name(b['solver'])}")
    choose(page, "Plan A", short_name(next_a["solver"]))
    shows(page, f"A: {short_name(next_a['solver'])}")
    page.wait_for_url(re.compile(f"plan={next_a['graph_id']}"))
    shows(page, f"B: {short_name(b['solver'])}")
    assert f"other={b['graph_id']}" in page.url
    choose(page, "Plan A", short_name(b["solver"]))
    shows(page, f"A: {short_name(b['solver'])}")
    expect(page.get_by_test_id("stMain")).not_to_contain_text("that is not here")


def test_compare_warns_of_noise_and_no_labels_overprint(page):
    overprinted = {}
    for comparison in comparisons(LOG):
        resize(page, DESKTOP)
        visit(page, "compare", model=comparison.model)
        shows(page, "All settings", *comparison.warnings)
        for width in (DESKTOP, PHONE):
            resize(page, width)
            overprinted[comparison.model, width] = overprinted_labels(page)
    assert {where: pairs for where, pairs in overprinted.items() if pairs} == {}


@pytest.mark.parametrize("model", ["distilgpt2, pretrained", LLAMA])
def test_the_limits_label_overprints_no_other(page, model):
    settings = next(x for x in comparisons(LOG) if x.model == model).settings
    # The topmost label is that of the slowest setting, or of the first bar if none was timed.
    top = max(settings, key=lambda x: x.time_ratio) if model != LLAMA else settings[0]
    visit(page, "compare", model=model, limit=top.peak_bytes)
    shows(page, "All settings")
    chart = page.get_by_test_id("stVegaLiteChart").first
    for text in ("limit", "torch.compile"):
        expect(chart.locator(".role-mark, .role-axis").get_by_text(text).first).to_be_visible()
    assert overprinted_labels(page) == []


@pytest.mark.parametrize("width", [DESKTOP, PHONE])
def test_both_charts_across_models_name_every_model(page, width):
    resize(page, width)
    visit(page, "compare", view="across")
    shows(page, "Winners")
    for title in ("Peak memory ratio", "Step time ratio"):
        chart = page.get_by_test_id("stVegaLiteChart").filter(has_text=title)
        for comparison in comparisons(LOG):
            expect(chart.get_by_text(comparison.model)).to_be_visible()
    assert overprinted_labels(page) == []
    assert not scrolls_sideways(page)


@pytest.mark.parametrize(
    ("path", "last_text"),
    [
        ("fit", "What each layer does"),
        ("compare", "All settings"),
        ("device", "Measured peak by step"),
        ("decisions", "Click any row"),
        ("diff", "Nodes that flipped"),
        ("solvers", "Which to choose"),
    ],
)
def test_no_page_scrolls_sideways_on_a_phone(page, path, last_text):
    resize(page, PHONE)
    visit(page, path, **({} if path in ("fit", "device") else {"model": "distilgpt2, pretrained"}))
    shows(page, last_text)
    assert not scrolls_sideways(page)
