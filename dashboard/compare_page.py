"""Measured peak against step time, for each model."""

from __future__ import annotations

from pathlib import Path

import pandas as pd
import streamlit as st

from . import chart_data, charts
from .loading import as_text_cells, load, show_how_to_fill

_COLUMNS = {
    "solver": st.column_config.TextColumn("Solver", width=110),
    "limit": st.column_config.TextColumn("Budget", width=90),
    "peak": st.column_config.NumberColumn("Peak (MiB)", format="%.1f"),
    "predicted": st.column_config.NumberColumn("Predicted (MiB)", format="%.1f"),
    "time": st.column_config.NumberColumn("Step (ms)", format="%.1f"),
    "ratio": st.column_config.NumberColumn("Time ratio", format="%.2f"),
    "gradients": st.column_config.TextColumn("Gradients", width=110),
    "status": st.column_config.TextColumn("Status", width=90),
    "note": st.column_config.TextColumn("Note", width=220),
}


def show(log_dir: Path) -> None:
    st.header("Peak memory against step time")
    measurements = load(log_dir, "measurements")
    if measurements.empty:
        show_how_to_fill(log_dir, "measurements")
        return
    models = measurements.sort_values("created", ascending=False)["model"].unique()
    left, right = st.columns([1, 2])
    rows = measurements[measurements["model"] == left.selectbox("Model", models)]
    runs = chart_data.run_labels(rows)
    run_id = right.selectbox("Run", list(runs), format_func=runs.__getitem__)
    _show_run(chart_data.points(rows[rows["run_id"] == run_id]))


def _show_run(points: pd.DataFrame) -> None:
    measured = points.dropna(subset=["peak", "time"])
    if not measured.empty:
        st.altair_chart(charts.peak_against_time(measured), width="stretch")
        st.caption(
            "Lower and further left is better. Labels give the budget. Bars span the quartiles "
            "of steps interleaved with plain `torch.compile`. Solvers that chose the same plan "
            "share a point."
        )
    st.dataframe(
        as_text_cells(points[list(_COLUMNS)]),
        column_config=_COLUMNS,
        hide_index=True,
        height="content",
        placeholder="",
    )
