"""What one plan did with every node of the forward, and why."""

from __future__ import annotations

from pathlib import Path

import pandas as pd
import streamlit as st

from compile_budget.units import MIB, format_bytes

from . import chart_data
from .loading import as_text_cells, load, show_how_to_fill

_DECISIONS = ["saved", "recomputed", "dropped", "input"]
_COLUMNS = {
    "node": st.column_config.TextColumn("Node", width=110),
    "decision": st.column_config.TextColumn("Decision", width=95),
    "mib": st.column_config.NumberColumn("Size (MiB)", format="%.3f"),
    "module": st.column_config.TextColumn("Module", width=260),
    "reason": st.column_config.TextColumn("Reason", width=480),
    "op": st.column_config.TextColumn("Op"),
    "ms": st.column_config.NumberColumn("Estimated time (ms)", format="%.3f"),
    "shape": st.column_config.TextColumn("Shape"),
    "dtype": st.column_config.TextColumn("Dtype"),
    "source": st.column_config.TextColumn("Source", width="large"),
}


def show(log_dir: Path) -> None:
    st.header("Saved or recomputed")
    graphs = load(log_dir, "graphs")
    if graphs.empty:
        show_how_to_fill(log_dir, "compiled graphs")
        return
    models = graphs.sort_values("created", ascending=False)["model"].unique()
    left, right = st.columns([1, 2])
    graphs = graphs[graphs["model"] == left.selectbox("Model", models)]
    labels = chart_data.graph_labels(graphs)
    graph_id = right.selectbox("Plan", list(labels), format_func=labels.__getitem__)
    _show_totals(graphs[graphs["graph_id"] == graph_id].iloc[0])
    _show_table(load(log_dir, "decisions", graph_id).sort_values("position"))


def _show_totals(graph: pd.Series) -> None:
    figures = {
        "Saved for backward": format_bytes(int(graph["saved_bytes"])),
        "Predicted peak": format_bytes(int(graph["predicted_peak_bytes"])),
        "Estimated extra time": f"{graph['recompute_seconds'] * 1e3:.1f} ms",
        "Fits the budget": "yes" if graph["fits"] else "no",
    }
    for column, (label, figure) in zip(st.columns(len(figures)), figures.items(), strict=True):
        column.metric(label, figure)


def _show_table(decisions: pd.DataFrame) -> None:
    left, middle, right = st.columns(3)
    kinds = left.multiselect("Decision", _DECISIONS, default=_DECISIONS[:2])
    ops = middle.multiselect("Op", sorted(decisions["op"].unique()), placeholder="All ops")
    text = right.text_input("Search", placeholder="Node, module, source line or reason")
    rows = chart_data.filtered(decisions, kinds, ops, text)
    if st.toggle("Hide views and other nodes that own no memory", value=True):
        rows = rows[rows["bytes"] > 0]
    st.caption(
        f"{len(rows):,} of {len(decisions):,} nodes, {format_bytes(int(rows['bytes'].sum()))}"
    )
    rows = rows.assign(mib=rows["bytes"] / MIB, ms=rows["estimated_seconds"] * 1e3)
    st.dataframe(
        as_text_cells(rows[list(_COLUMNS)]), column_config=_COLUMNS, hide_index=True, height=520
    )
