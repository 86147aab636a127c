"""What one plan did with every node of the forward, and why."""

from __future__ import annotations

import re

import pandas as pd
import streamlit as st

from compile_budget.log import UNNAMED_BYTES, Row
from compile_budget.log.plans import is_planned, predicted_time_ratio
from compile_budget.log.reader import Log
from compile_budget.log.schema import SCHEMAS
from compile_budget.units import format_bytes

from . import plan_charts, plan_data, widgets
from .tables import NODE_WIDTH, Column, unit_for
from .widgets import chart

_DECISIONS = ("saved", "recomputed", "dropped", "input")
_TALLEST_MAP = 660
_MOST_STARTS_NAMED = 8


def show(log: Log) -> None:
    plans = widgets.logged_plans(log)
    if not plans:
        widgets.show_how_to_fill(log, "This log has no plans yet.")
        return
    plan = widgets.pick_plan(plans)
    if not is_planned(plan):
        st.warning("The planner failed on this graph, so it has no decisions.")
        st.text(plan["note"] or "")
        return
    _show_totals(plan, plan_data.verdict(plan, log.rows("measurements")))
    hand_overs = log.details("hand_overs", plan["graph_id"])
    left, right = st.columns([11, 9], gap="medium")
    with left:
        _show_timeline(plan, log.details("timelines", plan["graph_id"]), hand_overs)
    with right:
        _show_peak(log.details("peaks", plan["graph_id"]), plan["predicted_peak_bytes"])
    decisions = log.details("decisions", plan["graph_id"])
    if decisions.empty:
        st.warning("The log has no readable decisions for this plan.")
        return
    nodes = plan_data.nodes_frame(decisions)
    _show_nodes(plan, nodes, _show_map(plan, nodes))


def _show_totals(plan: Row, verdict: str) -> None:
    peak, saved, time, fits = st.columns(4)
    for place, title, size, plain in (
        (peak, "Predicted peak", plan["predicted_peak_bytes"], plan["plain_peak_bytes"]),
        (saved, "Saved for backward", plan["saved_bytes"], plan["plain_saved_bytes"]),
    ):
        share = f"{size / plain:.0%} of plain compile's" if plain else None
        place.metric(title, format_bytes(size), share, "off", delta_arrow="off")
    extra = f"{plan['recompute_seconds'] * 1e3:,.1f} ms above plain compile"
    ratio = f"{predicted_time_ratio(plan):.2f}"
    time.metric("Predicted time ratio", ratio, extra, "off", delta_arrow="off")
    fits.metric("Result", verdict)
    if plan["note"]:
        st.container(border=True).text(plan["note"])
    if plan["step_id"]:
        st.caption("This graph is one part of a step with a single limit. Figures are its own.")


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


def _show_peak(peaks: pd.DataFrame, peak_bytes: int) -> None:
    st.subheader("Live at the peak ▼", anchor=False)
    unit = unit_for(peaks["bytes"].nlargest(1))
    columns = {
        "node": Column("Tensor", widest=NODE_WIDTH),
        "size": Column(unit.name, "%.3f"),
        "kind": Column("Kind"),
        "module": Column("Module"),
    }
    peaks = peaks.sort_values("bytes", ascending=False, kind="stable")
    widgets.table(peaks.assign(size=peaks["bytes"] / unit.bytes), columns, tallest=308)
    tensors = peaks[peaks["node"] != UNNAMED_BYTES]
    listed = int(tensors["bytes"].sum())
    caption = f"{len(tensors):,} tensors, {format_bytes(listed)} in all."
    if 0 < listed < 0.99 * peak_bytes:
        caption += f" Kernels' scratch and buffers add {format_bytes(peak_bytes - listed)}."
    st.caption(caption)


def _show_map(plan: Row, nodes: pd.DataFrame) -> tuple[str, str] | None:
    """Returns the layer and op that were clicked."""
    unit = unit_for(nodes["bytes"][nodes["decision"].isin(_DECISIONS[:2])].nlargest(1))
    cells = plan_data.layer_map(nodes, unit)
    if cells.empty:
        return None
    st.subheader("Saved or recomputed, by layer and op", anchor=False)
    st.caption(
        f"Figures are {unit.name}. Click a cell to list its nodes, and double-click to clear."
    )
    spec = plan_charts.layer_map(cells, unit)
    scrolls = spec["height"] > _TALLEST_MAP
    with st.container(height=_TALLEST_MAP if scrolls else "content", border=False):
        event = chart(spec, on_select="rerun", key=f"map {plan['graph_id']}")
    clicked = event.selection.get(plan_charts.CELL)
    return (clicked[0]["layer"], clicked[0]["column"]) if clicked else None


def _show_nodes(plan: Row, nodes: pd.DataFrame, cell: tuple[str, str] | None) -> None:
    st.subheader("Nodes", anchor=False)
    places = st.columns([7, 5, 7, 4], vertical_alignment="bottom")
    filters = plan_data.Filters(
        places[0].multiselect("Decision", _DECISIONS, _DECISIONS[:2], placeholder="All decisions"),
        places[1].multiselect("Op", sorted(nodes["family"].unique()), placeholder="All ops"),
        places[2].text_input("Search", placeholder="Node, op, module, source line or reason"),
        places[3].toggle("Hide views", True, help="Views and other nodes that own no memory."),
        cell,
    )
    rows = plan_data.filtered(nodes, filters).sort_values("bytes", ascending=False, kind="stable")
    unit = unit_for(rows["bytes"].nlargest(1))
    left, right = st.columns([4, 3], gap="medium")
    with left:
        columns = {
            "node": Column("Node", widest=NODE_WIDTH),
            "family": Column("Op", widest=NODE_WIDTH),
            "decision": Column("Decision"),
            "size": Column(unit.name, "%.3f"),
            "module": Column("Module"),
        }
        event = widgets.table(
            rows.assign(size=rows["bytes"] / unit.bytes),
            columns,
            tallest=488,
            on_select="rerun",
            selection_mode="single-cell",
            key=f"nodes {plan['graph_id']} {hash(repr(filters))}",
        )
        count, button = st.columns([5, 2], vertical_alignment="center")
        where = f", in {cell[0]} and {cell[1]}" if cell else ""
        size = format_bytes(int(rows["bytes"].sum()))
        count.text(f"{len(rows):,} of {len(nodes):,} nodes, {size}{where}")
        widgets.download(button, rows[SCHEMAS["decisions"].names], "decisions.csv")
    with right.container(border=True, key="node"):
        if rows.empty:
            st.caption("No node matches these filters.")
        else:
            clicked = event.selection.cells
            _show_node(nodes, rows.iloc[clicked[0][0] if clicked else 0])


def _show_node(nodes: pd.DataFrame, node: pd.Series) -> None:
    st.caption("Click any row to see its node here.")
    cost = f"{node['estimated_seconds'] * 1e3:.3g} ms, estimated"
    if node["recomputations"]:
        cost += f"; runs {node['recomputations'] + 1} times in a step"
    facts = {
        "Node": f"{node['node']} = {node['op']}",
        "Module": node["module"] or "unknown",
        "Shape": f"{node['shape']} {node['dtype']}, {format_bytes(int(node['bytes']))}",
        "Cost": cost if node["cost_known"] else "unknown, so taken to be high",
        "Decision": f"{node['decision']}: {node['reason']}",
        "Source": re.sub(r":(\d+): ", r", line \1\n", node["source"], count=1) or "unknown",
    }
    with st.container(gap="xxsmall"):
        for title, fact in facts.items():
            with st.container(horizontal=True, wrap=False):
                st.markdown(f"**{title}**", width=70)
                st.text(fact, width="stretch")
    if node["decision"] != "input":
        _show_chain(plan_data.recompute_chain(nodes, node["node"]))


def _show_chain(chain: plan_data.Chain) -> None:
    ops = chain.rerun[(chain.rerun["bytes"] > 0) | (chain.rerun["estimated_seconds"] > 0)]
    starts = chain.starts_from["node"][chain.starts_from["decision"] == "saved"].tolist()
    if len(starts) > _MOST_STARTS_NAMED:
        starts[_MOST_STARTS_NAMED:] = [f"and {len(starts) - _MOST_STARTS_NAMED:,} more"]
    st.text(
        f"Recomputing it runs {len(ops):,} op{'' if len(ops) == 1 else 's'} in an estimated "
        f"{ops['estimated_seconds'].sum() * 1e3:.3g} ms. It starts from "
        + (f"these saved values: {', '.join(starts)}." if starts else "no saved value.")
    )
    if len(ops) > 1:
        columns = {
            "node": Column("Chain", widest=NODE_WIDTH),
            "ms": Column("ms", "%.3f"),
            "module": Column("Module"),
        }
        widgets.table(ops.assign(ms=ops["estimated_seconds"] * 1e3), columns, tallest=218)
