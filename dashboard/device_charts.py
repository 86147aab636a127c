"""The Device page's charts."""

from __future__ import annotations

import pandas as pd

from .device_data import INSIDE, PARTS, UNPLANNED
from .tables import Unit
from .vega import ALERT, GREY, KIND_COLOURS, Spec, category, colours, figure, layer, number

_PART_COLOURS = dict(
    zip(
        (*PARTS, UNPLANNED, INSIDE),
        (
            *("#3d7ea6", "#9467bd", "#a0674b"),
            *(KIND_COLOURS[kind] for kind in ("gradients", "saved", "temporaries", "recomputed")),
            *("#e377c2", KIND_COLOURS["saved"]),
        ),
        strict=True,
    )
)
_PHASE_COLOURS = {"training": "#1484d0", "evaluation": "#009e73", "optimizer": "#9467bd"}
_DASHED = {"type": "rule", "strokeDash": [5, 4], "strokeWidth": 1.5}
_LINE_LEGEND = {"symbolType": "stroke", "symbolDash": [3, 2], "symbolStrokeWidth": 1.5}


def _lines(lines: pd.DataFrame, **place: Spec) -> Spec:
    names = {name: ALERT if name.startswith("limit") else GREY for name in lines["name"]}
    return layer(
        "lines", _DASHED, **place, stroke=colours("name", names) | {"legend": _LINE_LEGEND}
    )


def parts(rows: pd.DataFrame, lines: pd.DataFrame, unit: Unit) -> Spec:
    """Chart the rows of `parts_of` as a stacked bar, with `lines` for the limit and the device."""
    widest = 1.03 * max([rows["size"].sum(), *lines["size"]])
    x = number("size", f"Memory ({unit.name})", scale={"domain": [0, widest], "nice": False})
    bar = layer(
        "rows",
        {"type": "bar", "size": 44},
        x=x | {"stack": "zero"},
        color=colours("part", {name: _PART_COLOURS[name] for name in rows["part"]}),
        order=number("place"),
        tooltip=[category("part", "Part"), number("size", unit.name, format=",.2f")],
    )
    layers = [bar, _lines(lines, x=x)] if len(lines) else [bar]
    return figure(layers, 215, None, rows=rows, lines=lines)


def kept_by_call(calls: pd.DataFrame, unit: Unit) -> Spec:
    """Chart what each call in `calls_frame` keeps for the backward, coloured by its row."""
    bars = layer(
        "calls",
        {"type": "bar"},
        x=category("position", "Call", axis={"labelAngle": 0, "labelOverlap": True}),
        y=number("size", f"Kept ({unit.name})"),
        color=category("row", scale={"scheme": "tableau10"}),
        tooltip=[category("module", "Module"), number("size", unit.name, format=",.2f")],
    )
    return figure([bars], 240, calls=calls)


def peaks_by_step(steps: pd.DataFrame, lines: pd.DataFrame, unit: Unit, title: str) -> Spec:
    """Chart the peak of each step in `steps_frame`, and mark new plans and missed limits.

    `lines` holds the limit and the device's size, and `title` names the axis of steps.
    """
    scale = {"zero": False, "padding": 16, "nice": False}
    x = number("batch", title, scale=scale, axis={"tickMinStep": 1, "format": ",d"})
    top = 1.1 * max([steps["size"].fillna(0).max(), *lines["size"]])
    y = number("size", f"Peak ({unit.name})", scale={"domain": [0, top], "nice": False})
    colour = colours("phase", {phase: _PHASE_COLOURS[phase] for phase in steps["phase"].unique()})
    tooltip = [
        number("batch", title),
        category("phase", "Phase"),
        category("shapes", "Inputs"),
        number("size", f"Peak ({unit.name})", format=",.2f"),
    ]
    point = {"type": "point", "size": 50, "opacity": 1}
    flag = {"type": "text", "text": "▼", "color": GREY, "fontSize": 18, "baseline": "top"}
    layers = [
        layer("steps", {"type": "rule", "color": GREY, "opacity": 0.5}, "datum.replanned", x=x),
        layer("steps", flag, "datum.replanned", x=x, y={"value": 0}),
        layer("steps", point | {"size": 260, "color": ALERT}, "datum.missed", x=x, y=y),
        layer(
            "steps",
            point | {"filled": True},
            x=x,
            y=y,
            color=colour,
            fillOpacity={"condition": {"test": "datum.measured", "value": 1}, "value": 0.3},
            tooltip=tooltip,
        ),
    ]
    return figure(
        [*layers, *[_lines(lines, y=y)] * bool(len(lines))], 320, steps=steps, lines=lines
    )
