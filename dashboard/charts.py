"""Altair charts. A solver has the same colour and shape everywhere."""

from __future__ import annotations

from typing import Any

import altair as alt
import pandas as pd

from compile_budget.log.schema import CHECKPOINT, EAGER, PLAIN

# Knapsack solvers often land on one point, so their marks are hollow and of different sizes.
_STYLES = {
    "peak": ("#0072b2", "circle", 170),
    "greedy": ("#e69f00", "circle", 60),
    "dp": ("#009e73", "square", 170),
    "hirschberg": ("#cc79a7", "diamond", 420),
    "ilp": ("#d55e00", "circle", 560),
    "torch:greedy": ("#b8a13a", "triangle-left", 200),
    "torch:dp": ("#56b4e9", "triangle-right", 200),
    "torch:hirschberg": ("#9467bd", "triangle-up", 300),
    "torch:ilp": ("#a0674b", "triangle-down", 300),
    PLAIN: ("#808080", "square", 130),
    EAGER: ("#808080", "triangle-up", 130),
    CHECKPOINT: ("#808080", "cross", 130),
}
_OTHER = ("#808080", "circle", 100)


def peak_against_time(points: pd.DataFrame) -> Any:
    present = set(points["solver"])
    names = [name for name in _STYLES if name in present] + sorted(present - _STYLES.keys())
    colours, shapes, sizes = zip(*(_STYLES.get(name, _OTHER) for name in names), strict=True)
    widest = 1.15 * points["peak"].max()  # leaves room for the last label
    base = alt.Chart(points).encode(
        x=alt.X("peak:Q", title="Measured peak (MiB)", scale=alt.Scale(domain=[0, widest])),
        y=alt.Y("time:Q", title="Step time (ms)", scale=alt.Scale(zero=False, padding=24)),
    )
    colour = alt.Color("solver:N", scale=alt.Scale(domain=names, range=list(colours)), title=None)
    spread = base.mark_rule(opacity=0.5).encode(
        y="time_q1:Q", y2="time_q3:Q", color=colour.legend(None)
    )
    marks = base.mark_point(strokeWidth=2, opacity=1).encode(
        color=colour,
        shape=alt.Shape("solver:N", scale=alt.Scale(domain=names, range=list(shapes)), title=None),
        size=alt.Size(
            "solver:N",
            scale=alt.Scale(type="ordinal", domain=names, range=list(sizes)),
            legend=None,
        ),
        tooltip=[
            "solver",
            "limit",
            alt.Tooltip("peak:Q", title="peak (MiB)", format=".1f"),
            alt.Tooltip("time:Q", title="step (ms)", format=".1f"),
            "gradients",
        ],
    )
    labelled = points.drop_duplicates(["peak", "time"])
    labelled = labelled.assign(
        label=labelled["limit"].where(labelled["limit"] != "", labelled["solver"])
    )
    labels = base.properties(data=labelled).mark_text(align="left", dx=16, color="#808080")
    layers = alt.layer(spread, marks, labels.encode(text="label:N"))
    return layers.resolve_scale(color="independent", shape="independent").properties(height=420)
