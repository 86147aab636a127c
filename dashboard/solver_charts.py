"""The Solvers page's charts."""

from __future__ import annotations

import pandas as pd

from .tables import Unit
from .vega import ALERT, GREY, Spec, category, figure, layer, number, solver_colour


def value_against_capacity(curve: pd.DataFrame, capacity: int, unit: Unit) -> Spec:
    """Chart the rows of `bound_curve`, with a line at `capacity`, which is in bytes."""
    curve = pd.DataFrame({"size": curve["weight"] / unit.bytes, "ms": curve["value"] * 1e3})
    x = number("size", f"Capacity ({unit.name})", scale={"nice": False})
    y = number("ms", "Recomputation spared (ms)")
    layers = [
        layer("curve", {"type": "area", "color": GREY, "opacity": 0.15}, x=x, y=y),
        layer("curve", {"type": "line", "color": GREY}, x=x, y=y),
        layer("capacity", {"type": "rule", "color": ALERT, "strokeDash": [5, 4]}, x=x),
    ]
    return figure(
        layers, 260, curve=curve, capacity=pd.DataFrame({"size": [capacity / unit.bytes]})
    )


def bars(rows: pd.DataFrame, field: str, title: str, number_format: str) -> Spec:
    """Chart one `field` of the rows of `results`, as a bar with its figure for each solver."""
    solvers = list(rows["solver"])
    top = 1.25 * (rows[field].fillna(0).max() or 1)  # This leaves room for the figures.
    place = {
        "x": number(field, title, scale={"domain": [0, top]}, axis={"tickCount": 4, "grid": False}),
        "y": category("solver", scale={"domain": solvers}),
    }
    colour = solver_colour(solvers) | {"legend": None}
    label = {"type": "text", "align": "left", "dx": 4, "color": GREY, "fontSize": 12}
    layers = [
        layer("rows", {"type": "bar", "height": {"band": 0.7}}, **place, color=colour),
        layer("rows", label, **place, text=number(field, format=number_format)),
    ]
    return figure(layers, 170, rows=rows[["solver", field]])
