import io
import multiprocessing
from contextlib import closing
from datetime import datetime
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, strategies as st

from compile_budget.config.options import HIRSCHBERG
from compile_budget.dashboard import diff_data, plan_charts, plan_data, solver_data
from compile_budget.dashboard.across_models import best_of_each_solver
from compile_budget.dashboard.live_solving import (
    Answer,
    LoggedKnapsack,
    solve_with_each,
    start_server,
)
from compile_budget.dashboard.names import shortened
from compile_budget.dashboard.plan_labels import outcome
from compile_budget.dashboard.tables import Unit, as_csv, labelled
from compile_budget.dashboard.widgets import source_text
from compile_budget.log import UNNAMED_BYTES
from compile_budget.log.appending import append
from compile_budget.log.comparisons import comparisons
from compile_budget.log.folders import EXAMPLE
from compile_budget.log.queries import short_name
from compile_budget.log.reader import Log
from compile_budget.log.schema import BASELINES, SCHEMAS
from compile_budget.units import MIB

BYTES = Unit("B", 1)


def nodes(hosted=None, **changed):
    rows = [
        ("x", "placeholder", "", 8, "input", ""),
        ("norm", "aten.native_layer_norm.default", "h.0.ln", 0, "saved", "x"),
        ("out", "aten.native_layer_norm.default[0]", "h.0.ln", 16, "dropped", "norm"),
        ("mean", "aten.native_layer_norm.default[1]", "h.0.ln", 2, "saved", "norm"),
        ("mm", "aten.mm.default", "h.0.mlp.0", 32, "recomputed", "out x"),
        ("view", "aten.view.default", "h.0.mlp.0", 0, "recomputed", "mm"),
        ("mm_1", "aten.mm.default", "h.0.mlp.2", 96, "saved", "view"),
        ("mul", "aten.mul.Tensor", "head", 4, "recomputed", "mm_1 mean"),
    ]
    frame = pd.DataFrame(rows, columns=["node", "op", "module", "bytes", "decision", "reads"])
    frame["decision"] = list(map(changed.get, frame["node"], frame["decision"]))
    reruns = (frame["decision"] == "recomputed") & (frame["bytes"] > 0)
    frame = frame.assign(position=frame.index, recomputations=reruns.astype(int))
    texts = dict.fromkeys(("source", "reason", "shape", "dtype"), "")
    return plan_data.nodes_frame(
        frame.assign(estimated_seconds=0.5, tiles=0, on_host=frame["node"] == hosted, **texts)
    )


@pytest.mark.parametrize(
    ("node", "rerun", "starts_from"),
    [
        ("mul", "mul", "mean mm_1"),
        ("mm_1", "norm out mm view mm_1", "x"),
        ("mean", "norm mean", "x"),
    ],
)
def test_a_chain_goes_back_to_saved_values_and_inputs(node, rerun, starts_from):
    chain = plan_data.recompute_chain(nodes(), node)
    assert " ".join(chain.rerun["node"]) == rerun
    assert " ".join(chain.starts_from["node"]) == starts_from


def test_the_map_sums_by_layer_and_op():
    cells = plan_data.layer_map(nodes(), BYTES)
    assert cells[["layer", "column", "size", "share"]].to_numpy().tolist() == [
        ["h.0", "layer_norm", 2, 0],
        ["h.0", "mm", 128, 0.25],
        ["head", "mul", 4, 1],
    ]


def test_search_takes_text_literally():
    assert plan_data.filtered(nodes(), plan_data.Filters(text="[1]"))["node"].tolist() == ["mean"]


def test_flips_leave_out_views_and_add_up():
    flips = diff_data.flips(nodes(), nodes(mm="saved", view="saved", mm_1="recomputed"))
    effects = flips[["node", "saved_bytes_change", "seconds_change"]].to_numpy().tolist()
    assert effects == [["mm_1", -96, 0.5], ["mm", 32, -0.5]]
    assert diff_data.flips(nodes(), nodes()).empty


def test_what_waits_on_the_host_is_counted_apart():
    away = nodes(hosted="mm_1")
    (flip,) = diff_data.flips(nodes(), away).to_dict("records")
    assert (flip["saved_bytes_change"], flip["host_bytes_change"]) == (-96, 96)
    assert plan_data.layer_map(away, BYTES)["hosted"].tolist() == [0, 96, 0]
    hosted = plan_data.Filters(decisions=[plan_data.ON_THE_HOST])
    assert plan_data.filtered(away, hosted)["node"].tolist() == ["mm_1"]


def test_a_moved_file_or_another_cost_flips_nothing():
    moved = nodes().assign(source="elsewhere.py:9: x", estimated_seconds=0.25)
    assert diff_data.flips(nodes(), moved).empty


@pytest.mark.parametrize(
    ("table", "measured", "verdict"),
    [
        ("measurements", {}, "fits"),
        ("measurements", {"peak_bytes": 11}, "does not fit"),
        ("measurements", {"peak_bytes": 11, "graph_ids": ["other"]}, "predicted to fit"),
        ("measurements", {"gradient_check": "mismatch"}, "wrong gradients"),
        ("measured_steps", {}, "fits"),
        ("measured_steps", {"peak_bytes": 11, "fits": False}, "does not fit"),
        ("measured_steps", {"peak_bytes": None, "fits": None}, "predicted to fit"),
    ],
)
def test_a_plan_fits_only_once_it_was_measured(table, measured, verdict):
    row = {"run_id": "a", "created": datetime.now(), "model": "net", "solver": "peak"}
    row |= {"status": "ok", "graph_ids": ["g"], "fits": True, "peak_memory": 10, "peak_bytes": 10}
    append(Path("log"), {table: [row | measured]})
    plan = dict.fromkeys(SCHEMAS["graphs"].names) | {"graph_id": "g", "predicted_peak_bytes": 9}
    assert outcome(plan | row, Log(Path("log"))).verdict() == verdict


def test_only_plans_of_one_graph_are_diffed():
    plan = dict.fromkeys(SCHEMAS["graphs"].names) | {"graph_hash": "a", "predicted_peak_bytes": 1}
    same = [{}, {"solver": "dp"}, {"recompute": ["*"], "plain_saved_bytes": 2}]
    others = [
        {"shapes": "9"},
        {"device": "cuda"},
        {"graph_hash": "b"},
        {"predicted_peak_bytes": None},
    ]
    plans = [plan | change for change in (*same, *others)]
    assert diff_data.partners(plans[0], plans) == plans[1:3]


def test_a_result_shows_the_cost_of_its_op():
    frame = nodes(norm="recomputed")
    frame = frame.assign(estimated_seconds=(frame["node"] == "norm") * 3.0)
    assert plan_data.nodes_frame(frame).set_index("node")["op_seconds"]["out"] == 3


def test_a_chain_names_the_owner_of_a_view():
    frame = nodes(mm="saved", view="saved")
    frame.loc[frame["node"] == "view", "reason"] = "a view of mm, whose row has the bytes"
    assert plan_data.recompute_chain(frame, "mm_1").starts_from["node"].tolist() == ["mm"]


def test_search_finds_a_source_line_as_the_page_prints_it():
    frame = nodes().assign(source="/a/b.py:3: y = f(x)")
    frame.loc[frame["node"] == "mul", "source"] = "/a/b.py:34: return  y * x"
    for text in (source_text("/a/b.py:34: return  y * x"), "aten.mul "):
        assert plan_data.filtered(frame, plan_data.Filters(text=text))["node"].tolist() == ["mul"]


@given(
    st.sets(
        st.lists(
            st.sampled_from(["encoder", "layers", "x" * 40, "1", "v2"]), min_size=1, max_size=9
        ).map(".".join)
    )
)
def test_short_names_stay_apart(names):
    short = shortened(names, 20)
    assert len(set(short.values())) == len(names)
    assert all(short[name] == name for name in names if len(name) <= 20)


def test_a_short_name_keeps_what_differs():
    names = [f"/home/team/experiments/{x}/checkpoints/model.py:build" for x in ("wide", "deep")]
    assert [*shortened(names, 24).values()] == ["…wide/…model.py:build", "…deep/…model.py:build"]


def test_thinning_a_timeline_keeps_its_peak():
    sizes = np.ones(20_000, int)
    sizes[12_345] = 99
    timeline = pd.DataFrame({f"{kind}_bytes": sizes for kind in ("total", "saved")})
    zeros = {f"{kind}_bytes": 0 for kind in ("recomputed", "gradients", "temporaries")}
    timeline = timeline.assign(step=timeline.index, phase="forward", node="n", **zeros)
    steps = plan_data.timeline_steps(timeline, BYTES)
    assert len(steps) <= 300
    assert steps.loc[steps["total"].idxmax(), ["step", "saved"]].tolist() == [12_345, 99]


def test_a_timeline_has_the_data_of_each_of_its_layers():
    log = Log(EXAMPLE)
    plan = log.rows("graphs")[0]
    steps = plan_data.timeline_steps(log.details("timelines", plan["graph_id"]), BYTES)
    stages = plan_data.stages_frame(log.details("hand_overs", plan["graph_id"]), BYTES)
    chart = plan_charts.timeline(
        steps, plan_data.reference_lines(plan, BYTES), stages, BYTES, 2**60
    )
    assert {layer["data"]["name"] for layer in chart["layer"]} <= set(chart["datasets"])


def test_memory_that_is_no_tensor_comes_last_in_one_row():
    peaks = pd.DataFrame({"node": [UNNAMED_BYTES, "mm", UNNAMED_BYTES], "bytes": [90, 32, 10]})
    texts = dict.fromkeys(("op", "source", "shape", "module", "parameter", "kind"), "")
    rows = plan_data.peaks_frame(peaks.assign(**texts), nodes())
    assert rows[["node", "bytes"]].to_numpy().tolist() == [["mm", 32], [UNNAMED_BYTES, 100]]


def test_across_models_each_solver_has_its_fastest_within_half():
    for comparison in (x for x in comparisons(Log(EXAMPLE)) if x.measured):
        drawn = best_of_each_solver([comparison], None).groupby("solver")["time"].min()
        for setting in comparison.settings:
            if setting.solver not in BASELINES and comparison.peak_ratio(setting) <= 0.5:
                assert drawn[short_name(setting.solver)] <= setting.time_ratio


def test_formulas_stay_text_in_a_download():
    rows = pd.DataFrame({"module": ["=1+1", " @x", "a=b"], "bytes": [-1, 2, 3]})
    read_back = pd.read_csv(io.StringIO(as_csv(rows))).to_numpy().tolist()
    assert read_back == [["'=1+1", -1], ["' @x", 2], ["a=b", 3]]


def test_a_new_option_renames_no_older_one():
    assert labelled([("a", "new"), ("a", "old")]) == {"a (2)": "new", "a": "old"}


def test_without_an_exact_answer_the_gap_is_to_a_bound():
    instance = LoggedKnapsack([6, 5, 5], [7, 5, 5], 10)
    assert solver_data.optimum(instance, [Answer("greedy", 7)]) == (11, False)
    assert solver_data.optimum(instance, [Answer("greedy", 7), Answer("dp", 10)]) == (10, True)


def test_the_guide_claims_no_optimum_that_was_not_proven():
    instance = LoggedKnapsack([6, 5, 5], [7, 5, 5], 10)
    answers = [Answer(solver, 7, 6, 1, 1, 1, approximate=True) for solver in ("dp", HIRSCHBERG)]
    advice = " ".join(solver_data.guide(solver_data.results(instance, answers), is_proven=False))
    assert "without the table" in advice
    assert "optimum" not in advice


def test_live_solves_give_the_gap_and_the_ram_of_a_table():
    weights, values = [600_001, 500_000, 500_000, *[900_000] * 60], [7, 5, 5, *[1] * 60]
    instance = LoggedKnapsack(weights, values, 1_000_000)
    start_server()
    *_, answers = solve_with_each(instance, most_seconds=300)
    rows = solver_data.results(instance, answers).set_index("solver")
    assert rows["gap_percent"].round().to_dict() == {
        "greedy": 30,
        "dp": 0,
        "hirschberg": 0,
        "ilp": 0,
    }
    assert rows["ram_mib"]["dp"] > 10
    assert rows["ram_mib"]["greedy"] < 2


@pytest.mark.parametrize(
    ("solver", "most_seconds", "most_ram", "problem"),
    [
        ("dp", 300, 4096 * MIB, "2**30 cells"),
        (HIRSCHBERG, 0, 4096 * MIB, "Stopped after 0 s."),
        (HIRSCHBERG, 300, MIB, "Stopped at 1.00 MiB of RAM."),
    ],
)
def test_a_solver_that_refuses_or_overruns_says_so(solver, most_seconds, most_ram, problem):
    weights = list(range(1, 20_000))
    start_server()
    with closing(
        solve_with_each(LoggedKnapsack(weights, weights, 10**6), most_seconds, most_ram)
    ) as run:
        answer = next(each for answers in run for each in answers if each.solver == solver)
    assert problem in answer.problem
    assert not multiprocessing.active_children()
