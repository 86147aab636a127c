"""The Compare page's charts."""

from __future__ import annotations

import pandas as pd

from .compare_data import baseline_lines, peak_axis_end, point_labels
from .tables import Unit
from .vega import ALERT, GREY, Spec, category, figure, layer, number, solver_colour, solver_marks

_RING = {"type": "point", "shape": "circle", "filled": False, "opacity": 1, "strokeWidth": 1.5}
_DASHED = {"type": "rule", "strokeDash": [5, 4], "color": GREY}
_LABEL = {"type": "text", "align": "left", "color": GREY, "fontSize": 12}
_LABEL_PLACE = {
    "align": {"expr": "datum.is_baseline ? 'center' : 'right'"},
    "dx": {"expr": "datum.dx"},
    "dy": {"expr": "datum.dy"},
}
_IS_FOR_THIS_WIDTH = "datum.from_width <= width && width < datum.to_width"
_NARROW_LEGEND = {"columns": 3}
MARKS = "Filled marks are measured, and hollow ones are predicted."
_DASHES = {"domain": ["measured", "predicted"], "range": [[1, 0], [3, 3]]}
_ROW_HEIGHT = 58


def _tooltip(unit: Unit) -> list[Spec]:
    return [
        category("setting", "Setting"),
        category("basis", "Figures"),
        number("peak", f"Peak ({unit.name})", format=",.2f"),
        number("time", "Time ratio", format=".2f"),
    ]


def _peak_title(points: pd.DataFrame, unit: Unit) -> str:
    kind = "Measured peak" if points["measured"].all() else "Peak"
    return f"{kind if points['measured'].any() else 'Predicted peak'} ({unit.name})"


def peak_against_time(
    points: pd.DataFrame, unit: Unit, limit: float | None, time_reference: str
) -> Spec:
    """Chart each setting's peak against its step time, with the frontier and the winner marked.

    `points` are rows of `settings_frame`, and `limit` is in `unit`. `time_reference` names what the
    times are relative to.
    """
    widest = peak_axis_end(points)
    x = number("peak", _peak_title(points, unit), scale={"domain": [0, widest], "nice": False})
    y = number(
        "time",
        f"Step time, as a ratio to {time_reference}",
        scale={"zero": False, "padding": 26, "nice": False},
        axis={"format": ".2f"},
    )
    frontier = {"type": "line", "interpolate": "step-after", "color": GREY, "strokeWidth": 1}
    layers = [
        layer("points", frontier | {"opacity": 0.7}, "datum.on_frontier", x=x, y=y),
        layer(
            "points",
            {"type": "rule", "opacity": 0.4, "strokeWidth": 1.5},
            "datum.measured",
            x=x,
            y=y | {"field": "time_q1"},
            y2={"field": "time_q3"},
            color=solver_colour(points["solver"]),
        ),
        layer("points", _RING | {"size": 640, "color": GREY}, "datum.winner", x=x, y=y),
        solver_marks("points", points["solver"], x=x, y=y, tooltip=_tooltip(unit)),
        layer(
            "labels", _LABEL | _LABEL_PLACE, _IS_FOR_THIS_WIDTH, x=x, y=y, text=category("setting")
        ),
    ]
    datasets = {"points": points, "labels": point_labels(points)}
    if limit is not None and limit < widest:
        datasets["limit"] = pd.DataFrame({"peak": [limit]})
        layers += _limit(x)
    legend = _NARROW_LEGEND | {"offset": 18}  # The limit's label is below the legend.
    return figure(layers, 450, legend, **datasets)


def _limit(x: Spec) -> list[Spec]:
    """Return the limit's line and its label, which stands above the plot, clear of other labels."""
    caption = {"color": ALERT, "align": "center", "baseline": "bottom", "text": "limit"}
    return [
        layer("limit", _DASHED | {"color": ALERT}, x=x),
        layer("limit", _LABEL | caption, x=x, y={"value": 0}),
    ]


def peaks_alone(points: pd.DataFrame, unit: Unit, limit: float | None) -> Spec:
    """Chart each setting's peak as a bar, for a comparison with no times. `limit` is in `unit`."""
    widest = peak_axis_end(points)
    x = number("peak", _peak_title(points, unit), scale={"domain": [0, widest], "nice": False})
    y = category("setting", sort=points["setting"].tolist(), axis={"labelLimit": 220})
    colour = solver_colour(points["solver"]) | {"legend": None}
    layers = [
        layer("points", {"type": "bar", "height": {"band": 0.7}}, x=x, y=y, color=colour),
        layer("points", _LABEL | {"dx": 4}, x=x, y=y, text=number("peak", format=",.1f")),
        *(_limit(x) if limit and limit < widest else ()),
    ]
    drawn = pd.DataFrame({"peak": [limit or 0]})
    return figure(layers, 70 + 34 * len(points), None, points=points, limit=drawn)


def peak_against_budget(points: pd.DataFrame, budget: str, unit: Unit) -> Spec:
    """Chart each solver's peak against the column `budget`, which is `share` or `limit`."""
    asked = points.dropna(subset=[budget])
    title = "Budget (share)" if budget == "share" else f"Limit ({unit.name})"
    scale = {"padding": 14, "zero": False, "nice": False}
    x = number(budget, title, scale=scale, axis={"format": ",~f"})
    y = number("peak", _peak_title(asked, unit))
    colour = solver_colour(asked["solver"])
    line = {"type": "line", "strokeWidth": 1.5, "opacity": 0.7}
    dash = category("basis", scale=_DASHES, legend=None)
    layers = [
        layer("asked", line, x=x, y=y, color=colour, strokeDash=dash),
        layer("asked", _RING | {"size": 420, "color": ALERT}, "datum.backfires", x=x, y=y),
        solver_marks("asked", asked["solver"], 0.7, x=x, y=y, tooltip=_tooltip(unit)),
    ]
    baselines = baseline_lines(points)
    if len(baselines):
        caption = {"align": "right", "baseline": "bottom", "dy": -3}
        layers[:0] = [
            layer("baselines", _DASHED, y=y),
            layer(
                "baselines", _LABEL | caption, x={"value": "width"}, y=y, text=category("setting")
            ),
        ]
    return figure(layers, 330, _NARROW_LEGEND, asked=asked, baselines=baselines)


def predicted_against_measured(errors: pd.DataFrame, unit: Unit) -> Spec:
    """Chart the rows of `prediction_errors` around the line on which a prediction is exact."""
    top = 1.08 * errors[["measured_peak", "predicted_peak"]].max().max()
    scale = {"domain": [0, top], "nice": False}
    x = number("measured_peak", f"Measured peak ({unit.name})", scale=scale)
    y = number("predicted_peak", f"Predicted peak ({unit.name})", scale=scale)
    tooltip = [*_tooltip(unit), number("error", "Prediction's error", format="+.1%")]
    layers = [
        layer("diagonal", _DASHED | {"type": "line", "strokeWidth": 1}, x=x, y=y),
        solver_marks("errors", errors["solver"], 0.7, x=x, y=y, tooltip=tooltip),
    ]
    diagonal = pd.DataFrame({"measured_peak": [0, top], "predicted_peak": [0, top]})
    return figure(layers, 330, _NARROW_LEGEND, errors=errors, diagonal=diagonal)


def across_models(best: pd.DataFrame, field: str, title: str) -> Spec:
    """Chart one `field` of `best_of_each_solver`'s rows, `peak_ratio` or `time`, for each model.

    The two charts stand side by side. Both name the models, as a phone has one above the other.
    """
    models, is_left = list(best["name"].unique()), field == "peak_ratio"
    x = number(
        field,
        title,
        scale={"zero": field == "peak_ratio", "padding": 18, "nice": False},
        axis={"format": ".2f", "grid": True, "orient": "top"},
    )
    axis: Spec = {"labelExpr": "split(datum.label, '\\n')", "labelLimit": 260}
    axis |= {"grid": True, "tickBand": "extent"}
    axis |= {"gridColor": GREY, "gridOpacity": 0.5}
    y = category("name", axis=axis, scale={"domain": models, "paddingInner": 0, "paddingOuter": 0})
    solvers = solver_colour(best["solver"])["scale"]["domain"]
    offset = category("solver", scale={"domain": solvers, "range": [8, _ROW_HEIGHT - 10]})
    tooltip = [
        category("model", "Model"),
        category("setting", "Setting"),
        category("conditions", "Conditions"),
        number("peak_ratio", "Peak ratio", format=".2f"),
        number("time", "Time ratio", format=".2f"),
    ]
    place = {"x": x, "y": y, "yOffset": offset}
    layers = [
        layer("plain", _DASHED, x=x),
        layer("best", _RING | {"size": 300, "color": GREY}, "datum.winner", **place),
        solver_marks(
            "best",
            best["solver"],
            0.55,
            "measured" if is_left else "timed",
            **place,
            tooltip=tooltip,
        ),
    ]
    crossed = _LABEL | {"text": "✗ over", "color": ALERT, "dx": 9, "fontSize": 10}
    layers.append(layer("best", crossed, "datum.is_over", **place))
    height = max(56 + _ROW_HEIGHT * len(models), 60 + 28 * len(solvers))
    legend = {"disable": is_left, "orient": "right", "columns": 1, "offset": 16}
    return figure(layers, height, legend, best=best, plain=pd.DataFrame({field: [1.0]}))
