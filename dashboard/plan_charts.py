"""Charts of one plan, and of the difference between two."""

from __future__ import annotations

from collections.abc import Sequence

import pandas as pd

from .plan_data import OTHER_OPS
from .tables import Unit
from .vega import (
    ALERT,
    GREY,
    KIND_COLOURS,
    MOST_LINE_TO_PEAK,
    Spec,
    category,
    colours,
    figure,
    layer,
    number,
)

CELL = "cell"  # This names the map's selection.
TILED, HOSTED = "▦", "↑"  # The map marks its cells with these.
_LABEL = {"type": "text", "fontSize": 12, "color": GREY}
_MAP_ROW_HEIGHT = 22
# With more ops the columns are too narrow for their headings, which are then slanted.
_MOST_HORIZONTAL_HEADINGS = 5


def highest(steps: pd.DataFrame, lines: pd.DataFrame) -> float:
    """Return the highest size that a timeline must show: its peak, or a line not far above it."""
    peak = float(steps["total"].max())
    return max([peak, *lines["size"][lines["size"] <= MOST_LINE_TO_PEAK * peak]])


def timeline(
    steps: pd.DataFrame, lines: pd.DataFrame, stages: pd.DataFrame, unit: Unit, top: float
) -> Spec:
    """Chart a plan's predicted memory after each kernel, stacked by kind, up to the size `top`.

    The frames come from `timeline_steps`, `reference_lines` and `stages_frame`.
    """
    first, last = int(steps["step"].min()), int(steps["step"].max())
    x = number(
        "step",
        "Kernels, in the order that they run",
        scale={"domain": [first, max(last, first + 1)], "nice": False},
        axis={"tickMinStep": 1, "format": ",d"},
    )
    y = number(
        "size", f"Predicted memory ({unit.name})", scale={"domain": [0, 1.16 * top], "nice": False}
    )
    kinds = list(KIND_COLOURS)
    tooltip = [
        category("node", "After"),
        *(number(k, f"{k.title()} ({unit.name})", format=",.2f") for k in ("total", *kinds)),
    ]
    area = layer(
        "steps",
        {"type": "area", "interpolate": "step", "opacity": 1, "aria": False},
        x=x,
        y=y | {"stack": "zero"},
        color=colours("kind", KIND_COLOURS),
        order=number("place"),
    )
    area["transform"] = [
        {"fold": kinds, "as": ["kind", "size"]},
        {"calculate": f"indexof({kinds}, datum.kind)", "as": "place"},
    ]
    at_top = {"x": x, "y": {"value": 0}}
    total = y | {"field": "total"}
    layers = [
        area,
        layer("boundary", {"type": "rule", "color": GREY}, x=x),
        layer("boundary", _LABEL | _beside("forward", "right", -6), **at_top),
        layer("boundary", _LABEL | _beside("backward", "left", 6), **at_top),
        layer("peak", _LABEL | {"text": "▼", "baseline": "bottom", "fontSize": 14}, x=x, y=total),
        layer(
            "steps",
            {"type": "rule", "strokeWidth": 5, "opacity": 0, "aria": False},
            x=x,
            tooltip=tooltip,
        ),
    ]
    if len(stages):
        layers.append(_hand_overs(x, unit))
    lines = lines[lines["size"] <= top]
    if len(lines):
        layers.append(_reference_lines(lines, y))
    # The forward/backward boundary lies just before the first kernel of the backward.
    backward = steps["step"][steps["phase"] == "backward"]
    # The height is the plot's own, so that two side by side share a scale whatever their legends.
    return {"autosize": {"type": "fit-x", "contains": "padding"}} | figure(
        layers,
        250,
        steps=steps,
        lines=lines,
        stages=stages,
        boundary=pd.DataFrame({"step": backward.head(1) - 0.5}),
        peak=steps.loc[[steps["total"].idxmax()]],
    )


def _hand_overs(x: Spec, unit: Unit) -> Spec:
    mark = {"type": "point", "shape": "diamond", "filled": True, "color": GREY, "size": 45}
    tooltip = [
        number("stage", "Stage"),
        number("size", f"Gradients handed over ({unit.name})", format=",.2f"),
        category("largest", "Largest"),
    ]
    return layer("stages", mark, x=x, y={"value": 22}, tooltip=tooltip)


def _reference_lines(lines: pd.DataFrame, y: Spec) -> Spec:
    """Return the lines' layer. The legend names them, as a label could land on the areas."""
    names = {line.name: ALERT if line.is_limit else GREY for line in lines.itertuples()}
    legend = {"symbolType": "stroke", "symbolDash": [3, 2], "symbolStrokeWidth": 1.5}
    mark = {"type": "rule", "strokeDash": [5, 4], "strokeWidth": 1.5}
    return layer("lines", mark, y=y, stroke=colours("name", names) | {"legend": legend})


def _beside(text: str, align: str, dx: int) -> Spec:
    return {"text": text, "align": align, "dx": dx, "baseline": "top"}


def layer_map(cells: pd.DataFrame, ops: Sequence[str], unit: Unit, chosen: Sequence[str]) -> Spec:
    """Chart the cells of `plan_data.layer_map`, with layers as rows and `ops` as columns.

    `chosen` is the layer and the op of the cell whose nodes are listed, or is empty.
    """
    layers = list(cells["name"].unique())
    ops = sorted(ops, key=lambda op: op == OTHER_OPS)
    is_chosen = [
        not chosen or [*pair] == [*chosen]
        for pair in zip(cells["layer"], cells["column"], strict=True)
    ]
    op_axis: Spec = {"orient": "top", "labelAngle": 0, "labelOverlap": False, "labelLimit": 170}
    if len(ops) > _MOST_HORIZONTAL_HEADINGS:
        op_axis |= {"labelAngle": -35, "labelAlign": "left", "labelBaseline": "bottom"}
    place = {
        "x": category("column", axis=op_axis, scale={"paddingInner": 0.04, "domain": ops}),
        "y": category("name", sort=layers, axis={"labelLimit": 320}, scale={"paddingInner": 0.1}),
    }
    blend = {"domain": [0, 1], "range": [KIND_COLOURS["saved"], KIND_COLOURS["recomputed"]]}
    legend: Spec = {"values": [0, 1], "gradientLength": 200, "gradientThickness": 10}
    legend["labelExpr"] = "datum.value ? 'all recomputed' : 'all saved'"
    tiles = layer(
        "cells",
        {"type": "rect", "cornerRadius": 3, "cursor": "pointer"},
        **place,
        color=number("share", scale=blend | {"interpolate": "rgb"}, legend=legend),
        opacity={"condition": {"test": "datum.is_chosen", "value": 1}, "value": 0.35},
        tooltip=[
            category("layer", "Layer"),
            category("column", "Op"),
            number("saved", f"Saved ({unit.name})", format=",.3f"),
            number("recomputed", f"Recomputed ({unit.name})", format=",.3f"),
            number("tiled", f"In tiles ({unit.name})", format=",.3f"),
            number("hosted", f"On the host ({unit.name})", format=",.3f"),
        ],
    )
    select = {"type": "point", "fields": ["layer", "column"], "toggle": False}
    tiles["params"] = [{"name": CELL, "select": select}]
    figures = layer(
        "cells",
        {"type": "text", "fontSize": 11, "aria": False},
        **place,
        text=category("figure"),
        color={"condition": {"test": "datum.share < 0.4", "value": "white"}, "value": "#1b1d24"},
    )
    size = "(datum.size < 0.05 ? '<0.1' : format(datum.size, ',.1f'))"
    marks = f"(datum.tiled ? ' {TILED}' : '') + (datum.hosted ? ' {HOSTED}' : '')"
    figures["transform"] = [{"calculate": f"{size} + {marks}", "as": "figure"}]
    return figure(
        [tiles, figures],
        170 + _MAP_ROW_HEIGHT * len(layers),
        cells=cells.assign(is_chosen=is_chosen),
    )


def flips_by_op(totals: pd.DataFrame, unit: Unit) -> Spec:
    """Chart the rows of `saved_change_by_op` as bars."""
    palette = {
        "saved only in A": KIND_COLOURS["recomputed"],
        "saved only in B": KIND_COLOURS["saved"],
    }
    bars = layer(
        "totals",
        {"type": "bar", "height": {"band": 0.7}},
        x=number("size", f"Change in saved size, from A to B ({unit.name})"),
        y=category("family", sort=list(totals["family"].unique()), axis={"labelLimit": 200}),
        color=colours("direction", palette),
        tooltip=[
            category("family", "Op"),
            number("nodes", "Nodes"),
            number("size", unit.name, format="+,.2f"),
        ],
    )
    return figure([bars], 110 + 24 * totals["family"].nunique(), totals=totals)
