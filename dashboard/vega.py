"""Vega-Lite building blocks. A solver, or a kind of memory, has one colour everywhere.

Charts are plain dictionaries, which cost far less to build than validated Altair objects.
Every colour reads on both the light and the dark theme.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

from compile_budget.log.schema import CHECKPOINT, EAGER, PLAIN

Spec = dict[str, Any]
GREY = "#868b94"
ALERT = "#e5484d"
# A limit's line is left out above this many times the peak, as it would flatten the rest.
MOST_LINE_TO_PEAK = 8
KIND_COLOURS = {
    "saved": "#5b6ee1",
    "recomputed": "#f2994a",
    "gradients": "#45b5aa",
    "temporaries": "#b4b9c2",
}
# Solvers often share a plan, so their marks differ in size and the small ones are drawn on top.
_SOLVER_STYLES = {
    "peak": ("#1484d0", "circle", 130),
    "greedy": ("#e69f00", "circle", 50),
    "dp": ("#009e73", "square", 110),
    "hirschberg": ("#cc79a7", "diamond", 230),
    "ilp": ("#d55e00", "triangle-down", 330),
    "torch:greedy": ("#b8a13a", "triangle-left", 150),
    "torch:dp": ("#56b4e9", "triangle-right", 150),
    "torch:hirschberg": ("#9467bd", "triangle-up", 260),
    "torch:ilp": ("#a0674b", "cross", 260),
    PLAIN: (GREY, "square", 120),
    EAGER: (GREY, "triangle-up", 140),
    CHECKPOINT: (GREY, "cross", 140),
}
_UNKNOWN_STYLE = (GREY, "circle", 100)
_LEGEND = {"orient": "top", "offset": 6, "symbolOpacity": 1, "labelFontSize": 13, "columns": 4}


def number(field: str, title: str | None = None, **more: Any) -> Spec:
    """Return the encoding of a quantitative field. `more` holds other Vega-Lite properties."""
    return {"field": field, "type": "quantitative", "title": title, **more}


def category(field: str, title: str | None = None, **more: Any) -> Spec:
    """Return the encoding of a nominal field. `more` holds other Vega-Lite properties."""
    return {"field": field, "type": "nominal", "title": title, **more}


def layer(data: str, mark: Spec, where: str | None = None, /, **encoding: Any) -> Spec:
    """Return a layer that draws `mark` for the rows of the dataset named `data`.

    `where` filters the rows. It is a Vega expression, so it must never hold text from the log.
    """
    transform = {"transform": [{"filter": where}]} if where else {}
    return {"data": {"name": data}, "mark": mark, "encoding": encoding, **transform}


def figure(
    layers: list[Spec], height: int, legend: Spec | None = None, **datasets: pd.DataFrame
) -> Spec:
    """Return a whole chart from its layers and the named `datasets` that they draw.

    `height` is in pixels, and `legend` overrides the legend's default properties.
    """
    axis = {"tickCount": 6, "labelFontSize": 12, "titleFontSize": 13, "titlePadding": 8}
    legend = _LEGEND | {"layout": {"top": {"direction": "vertical", "margin": 4}}} | (legend or {})
    return {
        "layer": layers,
        "datasets": datasets,
        "height": height,
        "padding": {"left": 4, "top": 4, "right": 10, "bottom": 4},
        "config": {"axis": axis, "axisX": axis, "axisY": axis, "legend": legend},
    }


def colours(field: str, palette: Mapping[str, str]) -> Spec:
    """Return a colour encoding that gives each value of `field` its colour in `palette`."""
    scale = {"domain": list(palette), "range": list(palette.values())}
    return category(field, scale=scale)


def _styles(solvers: Iterable[str]) -> dict[str, tuple[str, str, int]]:
    present = set(solvers)
    known = {name: style for name, style in _SOLVER_STYLES.items() if name in present}
    return known | dict.fromkeys(sorted(present - known.keys()), _UNKNOWN_STYLE)


def solver_colour(solvers: Iterable[str]) -> Spec:
    """Return the colour encoding of the field `solver`, with only these solvers in its legend."""
    return colours("solver", {name: style[0] for name, style in _styles(solvers).items()})


def solver_marks(
    data: str, solvers: Iterable[str], scale: float = 1, filled: str = "measured", **encoding: Any
) -> Spec:
    """Return a layer with a mark in its solver's style for each row of the dataset `data`.

    A mark is filled where the row's field `filled` is true, and hollow where it is a prediction.
    `scale` multiplies the marks' areas.
    """
    styles = _styles(solvers)
    names = list(styles)
    shapes = {"domain": names, "range": [style[1] for style in styles.values()]}
    marks = layer(
        data,
        {"type": "point", "filled": True, "opacity": 1},
        color=solver_colour(names),
        stroke=solver_colour(names),
        strokeWidth={"condition": {"test": f"datum.{filled}", "value": 0}, "value": 1.3},
        fillOpacity={"condition": {"test": f"datum.{filled}", "value": 1}, "value": 0},
        shape=category("solver", scale=shapes),
        size=number("mark_size", scale=None, legend=None),
        order=number("mark_size", sort="descending"),
        **encoding,
    )
    lookup = [{"solver": name, "mark_size": scale * style[2]} for name, style in styles.items()]
    source = {"data": {"values": lookup}, "key": "solver", "fields": ["mark_size"]}
    return marks | {"transform": [{"lookup": "solver", "from": source}]}
