"""Each folder in `released` was written by that release, is never edited, and must still open.

A release that changes a format adds a folder, by running in it:

    export COMPILE_BUDGET_COMPILER=eager COMPILE_BUDGET_LOG_DIR=log
    compile-budget compare net.py:build --solvers peak,dp --budgets 0.5
    compile-budget tune net.py:build --solvers peak --peak-memory 350KiB
    # train for four steps under enable(device_memory="1MiB", name="whole device")
    compile-budget report --json | grep -v '"log_dir"' > report.json

`saved_settings.pickle` is our part of a compiled model that was trained with `log_dir=None` and
then saved whole: the `kwargs` of its `torch.compile` call. The rest depends on torch's version.
"""

import json
import pickle
import pickletools
import runpy
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch
from support import budgeted, command, last_graph, measured_peak, table, warnings_in

import compile_budget
from compile_budget.log.reader import DETAIL_TABLES, SUMMARY_TABLES, Log
from compile_budget.log.schema import SCHEMAS

RELEASES = sorted((Path(__file__).parent / "released").iterdir())


@pytest.fixture(autouse=True, params=RELEASES, ids=lambda folder: folder.name)
def released_files(request, fresh_start):
    shutil.copytree(request.param, ".", dirs_exist_ok=True)
    return request.param.name


def is_within(old, new):
    """Later releases may add keys."""
    if isinstance(old, dict):
        return all(key in new and is_within(value, new[key]) for key, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(is_within, old, new))
    return old == new


def backend_of(compiled):
    wrapper = compiled.dynamo_ctx.callback
    while not isinstance(wrapper, torch._TorchCompileWrapper):
        wrapper = wrapper._torchdynamo_orig_backend
    return wrapper


def test_every_cell_of_the_log_is_read():
    log = Log(Path("log"))
    assert {folder.name for folder in log.folder.iterdir()} <= {*SUMMARY_TABLES, *DETAIL_TABLES}
    for folder in log.folder.iterdir():
        files = sorted(folder.iterdir())
        written = [row for file in files for row in pq.read_table(file).to_pylist()]
        if folder.name in SUMMARY_TABLES:
            read = log.rows(folder.name)
        else:
            graph_ids = dict.fromkeys(row["graph_id"] for row in written)
            frames = (log.details(folder.name, graph_id) for graph_id in graph_ids)
            # pandas shows a null text as NaN.
            frames = (frame.astype(object).where(frame.notna(), None) for frame in frames)
            read = [row for frame in frames for row in frame.to_dict("records")]
        assert written
        assert is_within(written, read), folder.name
    assert log.skipped() == []


def test_the_report_says_the_same(released_files):
    status, output = command("report", "log", "--json")
    assert status == 0
    old, new = json.loads(Path("report.json").read_text()), json.loads(output)
    # 0.1.0 named another winner than tune had chosen, with code that did not run.
    for comparison in old["comparisons"] if released_files == "0.1.0" else ():
        del comparison["winner"], comparison["reason"], comparison["code"]
        del comparison["target_bytes"]
        for setting in comparison["settings"]:
            del setting["best_of_solver"]
    assert is_within(old, new)
    (comparison,) = new["comparisons"]
    assert comparison["winner"]["label"] == "peak 350.00 KiB per step"


def test_the_code_for_checkpointing_runs_and_has_the_logged_peak():
    report = json.loads(command("report", "log", "--json", "--peak-memory=310KiB")[1])
    (comparison,) = report["comparisons"]
    model, batch = runpy.run_path("net.py")["build"]()
    exec(comparison["code"], scope := {"model": model})
    assert comparison["winner"]["label"] == "checkpoint"
    assert measured_peak(model, scope["model"], batch) == comparison["winner"]["peak_bytes"]


def test_the_tuned_choice_is_used_and_holds(caplog):
    model, batch = runpy.run_path("net.py")["build"]()
    assert measured_peak(model, torch.compile(model, backend="budgeted"), batch) <= 350 << 10
    used = last_graph()
    assert used[["peak_memory", "compiler", "fits"]].tolist() == [350 << 10, "eager", True]
    assert used["step_id"] in Path("compile_budget.toml").read_text()
    assert warnings_in(caplog) == []


def test_a_model_that_was_saved_whole_keeps_its_settings(caplog):
    Path("compile_budget.toml").unlink()
    model, batch = runpy.run_path("net.py")["build"]()
    compiled = torch.compile(model, backend="budgeted")
    backend_of(compiled).kwargs = pickle.loads(Path("saved_settings.pickle").read_bytes())
    assert measured_peak(model, compiled, batch) <= 350 << 10
    assert "the step's peak_memory 350.00 KiB" in caplog.text
    assert warnings_in(caplog) == []


@pytest.mark.slow
@pytest.mark.parametrize("from_a_release", [False, True])
def test_a_model_that_is_saved_whole_now_names_only_the_entry_point(from_a_release, caplog):
    model, batch = runpy.run_path("net.py")["build"]()
    compiled = torch.compile(model, backend="budgeted")
    wrapper = backend_of(compiled)
    if from_a_release:
        wrapper.kwargs = pickle.loads(Path("saved_settings.pickle").read_bytes())
    measured_peak(model, compiled, batch)
    saved = pickle.dumps(wrapper, protocol=2)
    named = {x for op, x, _ in pickletools.genops(saved) if op.name == "GLOBAL"}
    assert {x for x in named if x.startswith(("compile_budget", "pathlib"))} == {
        "compile_budget.backend budgeted"
    }

    Path("compile_budget.toml").unlink()
    torch.compiler.reset()
    caplog.clear()
    model, batch = runpy.run_path("net.py")["build"]()
    loaded = torch.compile(model, backend="budgeted")
    backend_of(loaded).kwargs = pickle.loads(saved).kwargs
    assert measured_peak(model, loaded, batch) <= 350 << 10
    assert backend_of(loaded).kwargs.settings == wrapper.kwargs.settings
    assert "the step's peak_memory 350.00 KiB" in caplog.text


def test_pandas_reads_a_folder_of_old_and_new_files_whole():
    before = {folder.name: table(folder.name, "log") for folder in Path("log").iterdir()}
    model, batch = runpy.run_path("net.py")["build"]()
    forward = budgeted(model, log_dir="log")
    compile_budget.plan_step(lambda: forward(batch).backward(), "1MiB")
    forward(batch).backward()
    for name, old in before.items():
        both = table(name, "log")
        assert len(both) == len(old) or [*both.columns] == SCHEMAS[name].names
        assert both["run_id"].isin(old["run_id"]).sum() == len(old)
    assert len(table("graphs", "log")) > len(before["graphs"])
    assert len(Log(Path("log")).rows("measured_steps")) == len(before.get("measured_steps", ())) + 1
