"""The Decisions page: what one plan does with its memory, and with each node of the forward."""

from __future__ import annotations

import pandas as pd
import streamlit as st

from compile_budget.log import UNNAMED_BYTES, Row
from compile_budget.log.plans import is_planned, predicted_time_ratio, warnings_of
from compile_budget.log.queries import ceiling, module_label
from compile_budget.log.reader import Log
from compile_budget.units import format_bytes

from . import moves, node_list, pickers, plan_charts, plan_data, widgets
from .names import short_modules
from .plan_labels import device_limit, outcome
from .tables import NODE_WIDTH, Column, unit_for
from .widgets import chart

# If the listed tensors make up this share of the peak, the rest is too small to mention.
_NEARLY_ALL_OF_THE_PEAK = 0.99


def show(log: Log) -> None:
    """Draw the Decisions page for the plan that the reader picks."""
    if not (picked := pickers.pick_plan(log)):
        return
    plan, _ = picked
    if not is_planned(plan):
        st.warning("The planner failed on this graph, so it has no decisions.")
        st.text(plan["note"] or "")
        return
    _show_totals(plan, log)
    decisions, hand_overs = (log.details(x, plan["graph_id"]) for x in ("decisions", "hand_overs"))
    left, right = st.columns(2, gap="medium")
    with left:
        _show_timeline(plan, log.details("timelines", plan["graph_id"]), hand_overs)
    peaks = plan_data.peaks_frame(log.details("peaks", plan["graph_id"]), decisions)
    with right:
        tensor = _show_peak(peaks, plan["predicted_peak_bytes"])
    if tensor is not None:
        with st.container(border=True, key="tensor"):
            _show_tensor(tensor)
    _show_moves(moves.moves_of(plan, log))
    _show_obstacles(log.details("left_whole", plan["graph_id"]))
    if decisions.empty:
        st.warning("The log has no readable decisions for this plan.")
    else:
        node_list.show(plan, plan_data.nodes_frame(decisions))


def _show_totals(plan: Row, log: Log) -> None:
    peak, saved, time, result = st.columns(4)
    for place, title, size, plain in (
        (peak, "Predicted peak", plan["predicted_peak_bytes"], plan["plain_peak_bytes"]),
        (saved, "Saved for backward", plan["saved_bytes"], plan["plain_saved_bytes"]),
    ):
        share = f"{size / plain:.0%} of plain compile's" if plain else None
        text = ceiling(size) if place is peak else format_bytes(size)
        place.metric(title, text, share, "off", delta_arrow="off")
    extra = f"{plan['recompute_seconds'] * 1e3:,.1f} ms above plain compile"
    ratio = f"{predicted_time_ratio(plan):.2f}"
    time.metric("Predicted time ratio", ratio, extra, "off", delta_arrow="off")
    ran = outcome(plan, log)
    measured = (
        ran.peak_measured and ran.peak_bytes and f"step measured at {ceiling(ran.peak_bytes)}"
    )
    if measured and (limit := device_limit(plan, log)):
        measured = f"device at {ceiling(ran.peak_bytes or 0)} of {format_bytes(limit)}"
    result.metric("Result", ran.verdict(), measured or "not measured", "off", delta_arrow="off")
    widgets.show_warnings(dict.fromkeys([*warnings_of(plan), *ran.warnings]))
    if plan["rerun_gap_seconds"] is not None and plan["recompute_seconds"]:
        least, gap = (1e3 * plan[x] for x in ("least_rerun_seconds", "rerun_gap_seconds"))
        st.caption(
            f"Its reruns take an estimated {least + gap:,.1f} ms, not counting tiles or memory "
            f"traffic. No plan with these tiles and this peak takes less than {least:,.1f} ms."
        )
    if plan["step_id"] or plan["is_part"]:
        st.caption(
            "The predictions are this graph's own. The measured peak is the whole step's, and "
            "under `device_memory` the whole device's. The plan's own limit is then the room that "
            "was left for all calls."
        )


def _show_timeline(plan: Row, timeline: pd.DataFrame, hand_overs: pd.DataFrame) -> None:
    st.subheader("Memory through the step", anchor=False)
    if timeline.empty:
        st.warning("The log has no readable timeline for this plan.")
        return
    unit = unit_for([plan["predicted_peak_bytes"]])
    steps = plan_data.timeline_steps(timeline, unit)
    lines = plan_data.reference_lines(plan, unit)
    top = plan_charts.highest(steps, lines)
    stages = plan_data.stages_frame(hand_overs, unit)
    chart(plan_charts.timeline(steps, lines, stages, unit, top))
    if len(stages):
        st.caption(f"◆ The backward hands its gradients over in {len(stages):,} stages.")
    if (lines["size"] > top).any():
        highest = format_bytes(round(lines["size"].max() * unit.bytes))
        st.caption(f"The dashed line is off the chart, at {highest}.")


def _show_peak(peaks: pd.DataFrame, peak_bytes: int) -> pd.Series | None:
    """List the tensors that are live at the peak. Return the one that was clicked, or the first."""
    st.subheader("Live at the peak ▼", anchor=False)
    unit = unit_for(peaks["bytes"].nlargest(1))
    columns = {
        "node": Column("Tensor", widest=NODE_WIDTH),
        "size": Column(unit.name, "%.2f"),
        "kind": Column("Kind"),
        "place": Column("Module"),
    }
    rows = peaks.assign(size=peaks["bytes"] / unit.bytes, place=short_modules(peaks["module"], 28))
    clicked = widgets.pick_row("tensor", rows, rows["node"] + " " + rows["kind"], columns, 308)
    tensors = peaks[peaks["node"] != UNNAMED_BYTES]
    listed = int(tensors["bytes"].sum())
    caption = f"{len(tensors):,} tensors, {format_bytes(listed)} in all."
    if 0 < listed < _NEARLY_ALL_OF_THE_PEAK * peak_bytes:
        caption += f" Kernels' scratch and buffers add {format_bytes(peak_bytes - listed)}."
    st.caption(f"{caption} Click one to see its code.")
    return clicked


def _show_tensor(tensor: pd.Series) -> None:
    made = tensor["node"] + (tensor["op"] and f" = {tensor['op']}")
    kind = f"the gradient of {tensor['parameter']}" if tensor["parameter"] else tensor["kind"]
    parts = (made, tensor["shape"], format_bytes(int(tensor["bytes"])), kind)
    facts = {"Tensor": ", ".join(filter(None, parts)), "Module": module_label(tensor["module"])}
    widgets.show_facts(facts | {"Source": widgets.source_text(tensor["source"])})


def _show_moves(found: pd.DataFrame) -> None:
    if found.empty:
        return
    st.subheader("Tiles, hand-overs and the host", anchor=False)
    unit = unit_for(found["spared"].dropna())
    rows = moves.with_units(found, unit).assign(place=short_modules(found["module"]))
    move = widgets.pick_row("move", rows, rows["what"], moves.columns(unit), 248)
    if move is not None:
        module = isinstance(move["source"], str) and move["source"] and module_label(move["module"])
        widgets.show_facts(
            {"Module": module or None, "Source": widgets.source_text(move["source"])}
        )
    st.caption(moves.EXPLAINED)


def _show_obstacles(left_whole: pd.DataFrame) -> None:
    """List the regions that cannot be made in tiles, each with its reason."""
    if len(left_whole):
        with st.expander(f"{len(left_whole):,} region(s) cannot be made in tiles"):
            st.text(
                "\n".join(
                    f"{x.region} in {module_label(x.module)}, {format_bytes(x.bytes)}: {x.reason}"
                    for x in left_whole.itertuples()
                )
            )
