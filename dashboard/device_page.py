"""The Device page: what one run's memory is spent on, and the measured peak of each step."""

from __future__ import annotations

import pandas as pd
import streamlit as st

from compile_budget.log import Row
from compile_budget.log.devices import highest_of
from compile_budget.log.plans import newest_first, warnings_of
from compile_budget.log.queries import ceiling
from compile_budget.log.reader import Log
from compile_budget.log.snippets import code_for_a_device
from compile_budget.log.training import STARTS_LATE
from compile_budget.step.forecasts import Gpu, Outline
from compile_budget.tools.estimate.gpus import DEFAULT_GPU
from compile_budget.units import format_bytes

from . import address, device_charts, device_data, pickers, widgets
from .device_data import Run
from .tables import Column, Unit, unit_for
from .vega import MOST_LINE_TO_PEAK

# A select box with every step of a long run would be too long to look through.
_FIRST_STEPS_OFFERED = 200


def show(log: Log) -> None:
    """Draw the Device page. Until a model is chosen, it opens on one that has a training run."""
    left, right = st.columns([2, 5])
    trained = (newest_first(log.rows(x)) for x in ("device_steps", "measured_steps"))
    preferred = [row["model"] for rows in trained for row in rows]
    if (model := pickers.pick_model(left, log, preferred=preferred)) is None:
        return
    plans = pickers.plans_of(log, model)
    if not (runs := device_data.runs_of(log, model, plans)):
        _show_no_run(log)
        return
    options = [(run.label, run.id) for run in runs]
    run = runs[pickers.pick(right, "Run", "run", options, clears=["step"])]
    highest = highest_of(run.steps)
    _show_totals(run, highest)
    _show_the_longest(run, log)
    ran = {each for step in run.steps for each in step["graph_ids"] or ()}
    said = warnings_of(*run.steps, *(plan for plan in plans if plan["graph_id"] in ran))
    widgets.show_warnings([*said, *[STARTS_LATE] * bool(highest.get("starts_late"))])
    peak = highest["peak_bytes"] or highest["predicted_peak_bytes"] or 0
    unit = unit_for([peak])
    lines = _lines(run, peak, unit)

    st.subheader("What the device holds" if run.is_whole_device else "The step", anchor=False)
    _show_step(step := _pick_step(run, highest), lines, unit)
    if run.is_whole_device and step["phase"] == "training":
        _show_calls(log.calls(step["step_id"], step["batch"]))
    st.subheader("Measured peak by step", anchor=False)
    title = "Micro-batch" if run.is_whole_device else "Measured step"
    steps = device_data.steps_frame(run, unit)
    widgets.chart(device_charts.peaks_by_step(steps, lines, unit, title))
    st.caption(
        "▼ marks a step that was planned anew, and a red ring one over the limit. A pale mark is a "
        "prediction. Steps that were not measured have no mark."
    )
    if run.is_whole_device:
        st.code(code_for_a_device(run.steps), wrap_lines=True)


def _show_calls(calls: pd.DataFrame) -> None:
    """Show what each call keeps. This covers the whole model, where a plan covers one block."""
    if len(calls) < 2:
        return
    st.subheader("What each call keeps", anchor=False)
    unit = unit_for(calls["kept_bytes"] + calls["input_bytes"])
    rows = device_data.calls_frame(calls, unit)
    widgets.chart(device_charts.kept_by_call(rows, unit))
    columns = {"module": Column("Module"), "block": Column("Block"), "row": Column("Row")}
    columns |= {"input": Column("Its input"), "size": Column(f"Kept, {unit.name}", "%.2f")}
    widgets.table(rows, columns | {"recomputed": Column("FLOPs recomputed", "%.0f%%")}, 240)
    note = "Sizes are the rows' estimates, with each call's input if that stays on the device."
    if len(away := calls[calls["input"] == "host"]):
        sent = format_bytes(int(away["input_bytes"].sum()))
        note += f" {len(away)} call(s) wait on the host, and their inputs take {sent} there."
    st.caption(note)


def _show_no_run(log: Log) -> None:
    st.info(
        "This model has no training run here. With this line, one logs all that its device holds:"
    )
    st.code('compile_budget.enable(device_memory="auto")')
    for row in log.rows("device_steps")[-1:]:
        st.button(
            "Show a model that has one",
            on_click=lambda model=row["model"]: address.choose(["plan"], model=model),
        )


def _show_totals(run: Run, highest: Row) -> None:
    peak, limit, size, recomputed, replanned = st.columns(5)
    peaks = [step["peak_bytes"] for step in run.steps if step["peak_bytes"] is not None]
    count = f"of {len(peaks):,} measured step(s)"
    peak.metric(
        "Highest peak", ceiling(max(peaks)) if peaks else "none", count, "off", delta_arrow="off"
    )
    if run.limit:
        verdict = {True: "held where measured", False: "not met", None: "not judged"}[
            highest["fits"]
        ]
        limit.metric("Limit", format_bytes(run.limit), verdict, "off", delta_arrow="off")
    if run.is_whole_device:
        size.metric("The device's size", format_bytes(highest["device_bytes"]))
    shares = [x.get("recomputed_share") for x in run.steps if x["phase"] == "training"]
    if shares := [share for share in shares if share is not None]:
        most = f"{max(shares):.0%} at most"
        recomputed.metric("FLOPs recomputed", f"{shares[-1]:.0%}", most, "off", delta_arrow="off")
    replanned.metric("Steps planned anew", sum(bool(step["replanned"]) for step in run.steps))


def _show_the_longest(run: Run, log: Log) -> None:
    own = (x for x in newest_first(log.rows("outlines")) if x["step_id"] == run.steps[0]["step_id"])
    if (row := next(own, None)) is None:
        return
    gpu = Gpu(row["device_memory"], DEFAULT_GPU.rates, row["host_memory"] or 0)
    longest = Outline.of(row).longest(gpu, row["solver"], row["batch_size"])
    line = st.container(horizontal=True, vertical_alignment="center")
    line.text(f"Under this limit, about {row['batch_size']:,} x {longest:,} tokens would fit.")
    address.link(line, "Fit", "Try other GPUs and lengths", job=row["step_id"])


def _lines(run: Run, peak: int, unit: Unit) -> pd.DataFrame:
    """Return the lines for the limit and the device's size, but none that is far above `peak`."""
    sizes = {"limit": run.limit, "the device's size": run.steps[-1].get("device_bytes")}
    near = {name: size for name, size in sizes.items() if size and size <= MOST_LINE_TO_PEAK * peak}
    return pd.DataFrame({"name": [*near], "size": [size / unit.bytes for size in near.values()]})


def _pick_step(run: Run, highest: Row) -> Row:
    """Return the step that the reader picks, which is `highest` at first.

    A long run offers its first steps, those that were planned anew, and each phase's highest.
    """
    phases = {step["phase"] for step in run.steps}
    tops = [highest_of(x for x in run.steps if x["phase"] == phase) for phase in phases]
    offered = [
        (place, step)
        for place, step in enumerate(run.steps)
        if place < _FIRST_STEPS_OFFERED or step["replanned"] or any(step is top for top in tops)
    ]
    options = [(device_data.step_label(step), str(place + 1)) for place, step in offered]
    default = [step is highest for _, step in offered].index(True)
    place = st.columns([3, 2])[0]
    return offered[pickers.pick(place, "Step", "step", options, default, stays=None)][1]


def _show_step(step: Row, lines: pd.DataFrame, unit: Unit) -> None:
    parts = device_data.parts_of(step, unit)
    if len(parts):
        left, right = st.columns([5, 2], gap="medium")
        with left:
            widgets.chart(device_charts.parts(parts, lines, unit))
        with right:
            widgets.table(parts, {"part": Column("Part"), "size": Column(unit.name, "%.2f")})
    if "device_memory" in step:
        st.caption(
            "The parts are the plan's for the moment of the peak, so their sum can be above the "
            "measured peak. Optimizer state includes what the optimizer has yet to make."
        )
    else:
        st.caption(
            "Peaks are above the step's start, with earlier gradients added. Parameters and "
            "optimizer state are logged only under `device_memory`."
        )
    links = st.container(horizontal=True)
    graph_ids = step["graph_ids"] or () if step["phase"] == "training" else ()
    for number, graph_id in enumerate(graph_ids, 1):
        title = f"See plan {number}" if len(graph_ids) > 1 else "See its plan"
        address.link(links, "Decisions", title, plan=graph_id)
