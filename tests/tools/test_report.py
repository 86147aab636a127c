import json
import re
from datetime import datetime, timedelta, timezone
from itertools import count
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from support import THOROUGH, Transformer, command, last_graph, run_python

from compile_budget.errors import UsageError
from compile_budget.log.appending import append
from compile_budget.log.reader import Log
from compile_budget.log.schema import VERSION_KEY
from compile_budget.tools.report import print_report
from compile_budget.units import MIB

LOG = Path("log")
SECONDS = count()


def stamped(row):
    created = datetime(2026, 1, 1, tzinfo=timezone.utc) + timedelta(seconds=next(SECONDS))
    return {"run_id": "a", "created": created, "model": "net", "device": "cpu"} | row


def measure(solver, peak_mib, time, budget=None, spread=0.0, **more):
    row = {"solver": solver, "activation_memory_budget": budget, "status": "ok", "shapes": "8x8"}
    row |= {"peak_bytes": peak_mib and peak_mib * MIB, "timed_against": "torch.compile"}
    if time:
        row |= {"time_ratio": time, "time_ratio_q1": time - spread, "time_ratio_q3": time + spread}
    append(LOG, {"measurements": [stamped(row | more)]})


def plan(graph_id, peak_mib, extra_seconds, table="graphs", **more):
    row = {"graph_id": graph_id, "solver": "peak", "peak_memory": peak_mib * MIB, "fits": True}
    row |= {"predicted_peak_bytes": peak_mib * MIB, "plain_peak_bytes": 100 * MIB}
    row |= {"estimated_seconds": 1 + extra_seconds, "recompute_seconds": extra_seconds}
    append(LOG, {table: [stamped(row | more)]})


def overrule(graph_id, note):
    row = {"solver": "peak", "step_id": "ran", "fits": False, "graph_ids": [graph_id], "note": note}
    append(LOG, {"steps": [stamped(row)]})


@pytest.fixture
def report(capsys):
    def comparisons(limit_mib=None):
        print_report(LOG, True, limit_mib and limit_mib * MIB)
        return json.loads(capsys.readouterr().out)["comparisons"]

    return comparisons


def labels(comparison, flag):
    return [setting["label"] for setting in comparison["settings"] if setting[flag]]


@pytest.fixture
def sweep():
    measure("torch.compile", 100, 1.0)
    measure("checkpoint", 30, 1.4)
    measure("peak", 60, 1.05, 0.5)
    measure("peak", 40, 1.2, 0.2)
    measure("dp", 62, 1.1, 0.5)
    measure("dp", 70, 1.3, 0.2)
    measure("ilp", 10, 0.5, 0.5, gradient_check="mismatch")
    measure("ilp", 15, 0.6, 0.2, gradient_check="inconclusive")
    measure("greedy", None, None, 0.5, status="failed", error="Boom", timed_against=None)
    measure("greedy", 5, float("nan"), 0.2)


@pytest.mark.usefixtures("sweep")
@pytest.mark.parametrize(
    ("limit", "winner"),
    [(None, "peak 0.2"), (100, "torch.compile"), (60, "peak 0.5"), (35, "checkpoint"), (20, None)],
)
def test_the_fastest_sound_setting_that_fits_wins(report, limit, winner):
    (found,) = report(limit)
    assert (found["winner"] or {}).get("label") == winner
    assert winner or "The lowest peak is 30.00 MiB, with checkpoint" in found["reason"]


@pytest.mark.parametrize(("peak", "winner"), [(61, "dp 0.2"), (62, "peak 0.2")])
def test_with_no_limit_the_last_per_cent_is_not_worth_any_time(report, peak, winner):
    measure("torch.compile", 100, 1.0)
    measure("peak", 60, 1.3, 0.2)
    measure("dp", peak, 1.05, 0.2)
    (found,) = report()
    assert found["winner"]["label"] == winner
    assert ("within 2% of the lowest peak" in found["reason"]) == (winner == "dp 0.2")


@pytest.mark.parametrize(("limit", "winner"), [(None, "peak 0.2"), (45, "dp 0.2")])
def test_one_that_missed_its_own_budget_wins_only_by_a_typed_limit(report, limit, winner):
    measure("torch.compile", 100, 1.0)
    measure("peak", 20, 1.3, 0.2, fits=True)
    measure("dp", 40, 1.1, 0.2, fits=False)
    assert report(limit)[0]["winner"]["label"] == winner


@pytest.mark.usefixtures("sweep")
def test_the_frontier_and_backfires(report):
    (found,) = report()
    assert labels(found, "on_frontier") == ["torch.compile", "checkpoint", "peak 0.5", "peak 0.2"]
    assert labels(found, "backfires") == ["dp 0.2"]


@pytest.mark.parametrize(
    ("time", "spread", "winner"),
    [(1.2, 0.15, "dp 0.2"), (1.11, 0, "dp 0.2"), (1.2, 0.05, "peak 0.2")],
)
def test_a_tie_goes_to_the_lower_peak(report, time, spread, winner):
    measure("peak", 40, 1.1, 0.2)
    measure("dp", 30, time, 0.2, spread)
    (found,) = report(50)
    assert found["winner"]["label"] == winner
    assert found["reason"].startswith("It ties with peak 0.2" if "dp" in winner else "The fastest")


@pytest.mark.parametrize(
    "change",
    [{"device": "cuda: H100"}, {"shapes": "16x8"}, {"dtype": "half"}, {"compiler": "eager"}],
)
def test_runs_under_other_conditions_are_kept_apart(report, change):
    for run_id, solver, conditions in (("a", "dp", {}), ("b", "ilp", change), ("c", "peak", {})):
        measure("torch.compile", 100, 1.0, run_id=run_id, **conditions)
        measure(solver, 40, 1.1, 0.2, run_id=run_id, **conditions)
    assert [labels(found, "measured") for found in report()] == [
        ["torch.compile", "peak 0.2", "dp 0.2"],
        ["torch.compile", "ilp 0.2"],
    ]


def test_a_model_that_changed_under_one_name_is_kept_apart(report):
    measure("torch.compile", 100, 1.0)
    measure("torch.compile", 150, 1.0, run_id="b")
    assert [found["target_bytes"] for found in report()] == [75 * MIB, 50 * MIB]


def test_a_winner_with_unchecked_gradients_says_so(report):
    measure("peak", 40, 1.0, 0.2, gradient_check="no reference", timed_against="peak")
    assert "gradients were not checked" in report()[0]["winner"]["note"]


def test_plain_compile_may_run_out_of_memory(report):
    measure("torch.compile", None, None, status="out_of_memory", timed_against=None)
    measure("peak", 60, 1.0, 0.5, timed_against="peak 0.5")
    measure("peak", 40, 1.2, 0.2, timed_against="peak 0.5")
    (found,) = report()
    assert (found["timed_against"], found["winner"]["peak_ratio"]) == ("peak 0.5", None)
    assert found["winner"]["label"] == "peak 0.5"


def test_a_prediction_is_shown_beside_measurements_but_never_beats_them(report):
    plan("ran", 45, 0.3)
    plan("only planned", 30, 0.1)
    measure("torch.compile", 100, 1.0)
    measure("peak", 46, 1.3, peak_memory=45 * MIB, fits=True, graph_ids=["ran"])
    (found,) = report()
    assert [(s["measured"], s["fits"]) for s in found["settings"][1:]] == [
        (True, False),
        (False, True),
    ]
    assert found["winner"]["label"] == "peak 45.00 MiB"
    assert report(40)[0]["winner"] is None


def test_a_setting_that_missed_its_own_limit_wins_under_a_higher_one(report):
    measure("peak", 46, 1.1, peak_memory=45 * MIB, fits=True)
    measure("dp", 48, 1.3, 0.2)
    (found,) = report(50)
    assert found["winner"]["label"] == "peak 45.00 MiB"
    assert "missed its own budget" in found["reason"]
    assert '"peak_memory": "46.00MiB"' in found["code"]
    assert report(45)[0]["winner"] is None


def test_a_peak_as_it_is_printed_is_a_limit_that_it_fits(capsys):
    measure("peak", None, 1.1, 0.2, peak_bytes=int(4.312 * MIB))
    print_report(LOG, False, None)
    printed = re.search(r"[\d.]+ MiB", capsys.readouterr().out)[0]
    assert command("report", str(LOG), "--peak-memory", printed)[1].count("Winner") == 1


def test_the_tuned_limit_and_its_winner_hold_until_another_run(report):
    measure("torch.compile", 100, 1.0)
    measure("checkpoint", 30, 1.0)
    tuned = {"run_id": "b", "peak_memory": 60 * MIB, "step_id": "s", "gradient_check": "ok"}
    measure("torch.compile", 100, 1.0, run_id="b")
    measure("peak", 58, 1.1, **tuned)
    measure("dp", 59, 1.3, **tuned)
    for limit, winner in ((None, "peak"), (60, "peak"), (61, "checkpoint")):
        assert report(limit)[0]["winner"]["solver"] == winner
    measure("torch.compile", 100, 1.0, run_id="c")
    assert report()[0]["target_bytes"] == 50 * MIB


@pytest.mark.parametrize(
    ("row", "warning"),
    [
        ({"cpu_share": 0.98, "step_seconds": 0.7}, None),
        ({"cpu_share": 0.4}, "got 40% of a core"),
        ({"step_seconds": 3.576}, "from 624.0 to 3,221.6 ms"),
        ({"self_ratio": 0.94}, "differed from itself by 6%"),
        ({"self_ratio": 1.02}, None),
        ({"spread": 0.3}, "quartiles are 54% apart"),
    ],
)
def test_times_from_a_busy_machine_are_called_noise(report, row, warning):
    measure("torch.compile", 100, 1.0, step_seconds=0.624)
    measure("peak", 40, 1.11, 0.2, **row)
    assert [warning in text for text in report()[0]["warnings"]] == [True] * bool(warning)


def test_a_winner_is_not_called_the_only_one_if_others_are_as_low(report):
    measure("torch.compile", 100, 1.0)
    measure("peak", 40, 1.2, 0.2)
    assert report()[0]["reason"].startswith("The only setting within half of plain compile's peak")
    assert "that can win" not in report()[0]["reason"]
    measure("ilp", 30, 1.1, 0.2, gradient_check="mismatch")
    assert "that can win" in report()[0]["reason"]


def test_a_new_run_outdates_a_failure_and_the_model_before_an_edit(report, capsys):
    measure("loading", None, None, status="failed", error="Boom", device=None, shapes=None)
    measure("torch.compile", 100, 1.0, run_id="b")
    measure("torch.compile", 90, 1.0, run_id="c", shapes="4x4")
    measure("torch.compile", 150, 1.0, run_id="d")
    assert [found["outdated"] for found in report()] == [False, False, True, True]
    print_report(LOG, False, None)
    assert not re.search("Boom|100.00", capsys.readouterr().out)


def test_simulated_knapsacks_that_agree_share_a_row(capsys):
    for solver in ("greedy", "dp", "ilp"):
        plan(None, 45, 0.1, "steps", step_id=solver, solver=solver)
    print_report(LOG, False, None)
    out = capsys.readouterr().out
    assert out.count("predicted to fit\n") + out.count("predicted to fit  ") == 1
    assert "holds for dp, ilp" in out
    assert '"per step" is one limit' in out


def test_no_changed_byte_changes_a_figure_unnoticed():
    measure("peak", 40, 1.1, 0.2, fits=True, gradient_check="mismatch", graph_ids=["g"])
    (path,) = (LOG / "measurements").iterdir()
    whole, rows, noticed = path.read_bytes(), Log(LOG).rows("measurements"), 0
    for place in range(0, len(whole), 1 if THOROUGH else 7):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x42]) + whole[place + 1 :])
        read = Log(LOG).rows("measurements")
        assert read in ([], rows), place
        noticed += not read
    assert noticed > 100


def test_a_damaged_file_of_any_table_is_named_until_it_is_whole_or_gone(capsys):
    append(LOG, {"decisions": [{"graph_id": "g", "reason": "some words"}]})
    (path,) = (LOG / "decisions").iterdir()
    whole, log = path.read_bytes(), Log(LOG)
    path.write_bytes(whole.replace(b"some words", b"same words"))
    print_report(LOG, False, None)
    assert f"{path.name} is damaged" in capsys.readouterr().err
    for mend in (lambda: path.write_bytes(whole), path.unlink):
        path.write_bytes(whole[:100])
        assert len(log.skipped()) == 1
        seen = log.last_change()
        mend()
        assert log.last_change() != seen
        assert log.skipped() == []


def test_nothing_fits_that_is_over_the_limit_asked_for(capsys):
    measure("peak", 40, 1.1, 0.2, fits=True)
    measure("dp", 20, 1.1, 0.2, fits=True, gradient_check="inconclusive")
    print_report(LOG, False, 30 * MIB)
    peak, dp = (line.strip() for line in capsys.readouterr().out.splitlines() if "1.10" in line)
    assert peak.endswith("over the limit")
    assert dp.endswith("unproven gradients")


def test_a_plan_that_tune_corrected_is_not_pasted_as_the_plan_that_missed(report):
    for step_id, peak in (("first", 46), ("lower", 44)):
        measure("peak", peak, 1.1, peak_memory=45 * MIB, fits=True, step_id=step_id)
    code = report(45)[0]["code"]
    assert "tune WORKLOAD --peak-memory 45MiB --solver 'peak'" in code
    assert "plan_step" not in code
    compile(code, "pasted", "exec")


def test_a_step_that_misses_overrules_its_graphs_on_any_rank(report):
    plan("slow", 40, 0.3)
    plan("rank 0", 45, 0.1)
    plan("rank 1", 45, 0.1, rank=1)
    assert report()[0]["winner"]["label"] == "peak 45.00 MiB"
    overrule("rank 0", "Called twice.")
    (found,) = report()
    assert (found["settings"][1]["fits"], found["settings"][1]["note"]) == (False, "Called twice.")
    assert found["winner"]["label"] == "peak 40.00 MiB"


def test_a_whole_step_is_one_setting_and_pastes_as_plan_step(report):
    plan(None, 45, 0.1, "steps", step_id="s", graphs=2)
    plan("first", 10, 0.1, step_id="s")
    plan("second", 20, 0.1, step_id="s")
    (found,) = report()
    assert (found["covers"], found["winner"]["peak_bytes"]) == ("step", 45 * MIB)
    assert 'compile_budget.plan_step(step, peak_memory="45MiB")' in found["code"]
    overrule("second", "Grew.")
    assert report(200)[0]["winner"] is None  # nor plain compile, predicted for the smaller step


def test_a_planner_failure_is_reported(capsys):
    failure = {"graph_id": "g", "solver": "peak", "fits": False, "note": "The planner failed."}
    append(LOG, {"graphs": [stamped(failure)]})
    print_report(LOG, False, None)
    assert "peak: The planner failed." in capsys.readouterr().out


def test_pasted_code_asks_for_exactly_what_was_measured(report):
    measure("dp", 1, 1.1, peak_memory=1_234_567, compiler="eager")
    scope = {"torch": torch, "model": Transformer(layers=1)}
    exec(report()[0]["code"], scope)
    scope["model"](torch.randn(2, 8, 32))
    assert last_graph()[["solver", "peak_memory", "compiler"]].tolist() == [
        "dp",
        1_234_567,
        "eager",
    ]


def test_text_from_the_log_stays_text(capsys):
    name = "[red]:smile:\x1b[2J\n"
    measure(name, 40, 1.1, 0.2, model=name, error=name)
    measure("peak", 40, 1.1, 0.2)
    print_report(LOG, False, None)
    out = capsys.readouterr().out
    assert "\x1b" not in out
    assert r"[red]:smile:\x1b[2J\n" in out.splitlines()
    assert "Winner: peak 0.2" in out


def test_bad_files_are_named_and_older_ones_load(capsys):
    measure("peak", 40, 1.1, 0.2)
    (whole,) = (LOG / "measurements").iterdir()
    pq.write_table(pq.read_table(whole).drop_columns(["step_id"]), whole)
    (LOG / "measurements" / "junk.parquet").write_bytes(b"junk")
    for name, version in (("newer", "99"), ("hollow", "1")):
        rows = pa.table({"model": ["x"]}, metadata={VERSION_KEY: version})
        pq.write_table(rows, LOG / "measurements" / f"{name}.parquet")
    print_report(LOG, False, None)
    out, errors = capsys.readouterr()
    assert "Winner: peak 0.2" in out
    for cause in ("junk.parquet is damaged", "newer.parquet has format 99", "has no run_id"):
        assert cause in errors


@pytest.mark.parametrize(
    ("column", "cells"),
    [
        ("note", pa.array([b"\xff"]).view(pa.string())),
        ("created", pa.array([2**62], pa.timestamp("us", tz="UTC"))),
        ("created", pa.nulls(1, pa.timestamp("us", tz="UTC"))),
    ],
)
def test_damage_inside_a_column_is_named(capsys, column, cells):
    plan(None, 45, 0.1, "steps", step_id="s")
    (path,) = (LOG / "steps").iterdir()
    rows = pq.read_table(path)
    pq.write_table(rows.set_column(rows.column_names.index(column), column, cells), path)
    print_report(LOG, False, None)
    assert f"{path.name} is damaged" in capsys.readouterr().err


def test_a_file_that_was_still_being_copied_is_read_once_whole():
    measure("peak", 40, 1.1, 0.2)
    (path,) = (LOG / "measurements").iterdir()
    whole, log = path.read_bytes(), Log(LOG)
    path.write_bytes(whole[:100])
    assert (len(log.rows("measurements")), len(log.skipped())) == (0, 1)
    path.write_bytes(whole)
    assert (len(log.rows("measurements")), len(log.skipped())) == (1, 0)


def test_an_empty_log_shows_the_command_that_fills_it(capsys):
    Path("my logs").mkdir()
    print_report(Path("my logs"), False, None)
    assert f"compare gpt2 --log-dir '{Path.cwd()}/my logs'" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("path", "cause"),
    [("nowhere", "does not exist"), ("file", "is a file"), ("log/graphs", "Give log")],
)
def test_a_wrong_folder_is_a_plain_error(path, cause):
    plan("g", 40, 0.1)
    Path("file").touch()
    with pytest.raises(UsageError, match=cause):
        print_report(Path(path), False, None)


def test_the_report_imports_neither_torch_nor_streamlit():
    measure("peak", 40, 1.1, 0.2)
    source = (
        "import sys, pathlib, compile_budget.tools.report as report\n"
        "report.print_report(pathlib.Path('log'), False, None)\n"
        "print({'torch', 'streamlit'} & set(sys.modules))"
    )
    assert run_python(source).stdout.endswith("set()\n")
