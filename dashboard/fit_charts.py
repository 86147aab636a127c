"""The Fit page's charts."""

from __future__ import annotations

import pandas as pd

from compile_budget.step.forecasts import KEEPS, OFFLOADS, RECOMPUTES, TILES

from .tables import Unit
from .vega import (
    GREY,
    KIND_COLOURS,
    Spec,
    category,
    colours,
    figure,
    layer,
    number,
    solver_colour,
    solver_marks,
)

_COLOURS = {
    KEEPS: KIND_COLOURS["saved"],
    RECOMPUTES: KIND_COLOURS["recomputed"],
    TILES: "#009e73",
    OFFLOADS: "#9467bd",
}


def speed_against_length(curves: pd.DataFrame, length: int) -> Spec:
    """Chart each solver's estimated speed against the length, with a line at `length`."""
    scale = {"type": "log", "base": 2, "nice": False, "padding": 14}
    x = number("length", "Tokens in a sequence", scale=scale, axis={"format": ",d"})
    y = number("speed", "Estimated tokens per second", axis={"format": ",d"})
    tooltip = [
        category("solver", "Solver"),
        number("length", "Length", format=",d"),
        number("speed", "Tokens/s", format=",.0f"),
        number("recomputed", "FLOPs recomputed", format=".0%"),
    ]
    line = {"type": "line", "strokeWidth": 1.5, "opacity": 0.7}
    layers = [
        layer("asked", {"type": "rule", "strokeDash": [5, 4], "color": GREY}, x=x),
        layer("curves", line, x=x, y=y, color=solver_colour(curves["solver"])),
        solver_marks("curves", curves["solver"], 0.5, "fits", x=x, y=y, tooltip=tooltip),
    ]
    return figure(layers, 360, curves=curves, asked=pd.DataFrame({"length": [length]}))


def layers(rows: pd.DataFrame, unit: Unit) -> Spec:
    """Chart what each layer keeps on the GPU, in `unit`, coloured by what the layer does.

    A strip along the bars has the same colours, so that a layer that keeps nothing shows too.
    """
    x = category("index", "Call", axis={"labelAngle": 0, "labelOverlap": True})
    shared = {
        "x": x,
        "color": colours("does", _COLOURS),
        "tooltip": [
            category("module", "Module"),
            category("does", "It"),
            category("reason", "Why"),
        ],
    }
    bars = layer(
        "rows", {"type": "bar"}, y=number("size", f"Kept on the GPU ({unit.name})"), **shared
    )
    strip = layer("rows", {"type": "rect"}, y={"value": 0}, y2={"value": -12}, **shared)
    return figure([bars, strip], 360, {"offset": 22}, rows=rows)
