"""Comparisons reshaped for the Compare page's charts and tables."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime, timedelta, timezone
from itertools import pairwise

import pandas as pd

from compile_budget.log import Row, ranking
from compile_budget.log.comparisons import IN_TRAINING, MEASURED, MEMORY_ONLY, PREDICTED, Comparison
from compile_budget.log.queries import short_name
from compile_budget.log.schema import BASELINES, CHECKPOINT, PLAIN

from .tables import Unit

_NUMBERS = ("share", "limit", "peak", "measured_peak", "predicted_peak", "peak_ratio", "ms")
_TIMES = ("time", "time_q1", "time_q3")
# Labels are laid out for each of these widths in pixels, from a phone's to a wide screen's.
_PLOT_WIDTHS = (0, 160, 220, 300, 400, 500, 600, 750, 10**6)
# These err high for a 12 px font, as a label that is left out does less harm than an overprint.
_CHARACTER_PIXELS, _LINE_PIXELS = 6.2, 18
# This is about what the legend, the axis and the padding leave of the chart's height.
_TIMES_SPAN_PIXELS = 260
# Two lines that are closer than this share of the highest peak have no room for a label between.
_LEAST_LINE_GAP_SHARE = 0.08
# A command writes no row while it compiles. A longer time would keep the notice up after its end.
_LONGEST_COMPILE = timedelta(minutes=10)


def settings_frame(
    comparison: Comparison, choice: ranking.Recommendation, unit: Unit
) -> pd.DataFrame:
    """Return a row for each setting, with its sizes in `unit` and its standing in the ranking."""
    frontier, backfires = ranking.frontier(comparison), ranking.backfires(comparison)
    notes = ranking.notes(comparison)

    def scaled(size: int | None) -> float | None:
        return None if size is None else size / unit.bytes

    rows = [
        {
            "solver": short_name(setting.solver),
            "setting": setting.label,
            "share": setting.activation_memory_budget,
            "limit": scaled(setting.peak_memory),
            "measured": setting.peak_measured,
            "basis": "measured" if setting.peak_measured else "predicted",
            "timing": ("measured" if setting.measured else "estimated") * bool(setting.time_ratio),
            "peak": scaled(setting.peak_bytes),
            "measured_peak": scaled(setting.peak_bytes) if setting.peak_measured else None,
            "predicted_peak": scaled(setting.predicted_peak_bytes),
            "peak_ratio": comparison.peak_ratio(setting),
            "ms": setting.step_seconds and setting.step_seconds * 1e3,
            "time": setting.time_ratio,
            "time_q1": setting.time_ratio_q1,
            "time_q3": setting.time_ratio_q3,
            "gradients": setting.gradient_check or "",
            "result": setting.verdict(choice.limit),
            "note": notes[setting],
            "sound": setting.is_sound,
            "winner": setting == choice.winner,
            "on_frontier": setting in frontier,
            "backfires": setting in backfires,
        }
        for setting in comparison.settings
    ]
    return pd.DataFrame(rows).astype(dict.fromkeys((*_NUMBERS, *_TIMES), float))


def peak_axis_end(points: pd.DataFrame) -> float:
    """Return where the axis of peaks ends, which leaves room for the last label."""
    return 1.14 * points["peak"].max()


def point_labels(points: pd.DataFrame) -> pd.DataFrame:
    """Return the labels for the chart of peak against time, with their offsets in pixels.

    Baselines come first, then the winner, then as much of the frontier as has room. Only the
    browser knows the plot's width, so each row holds from its `from_width` to its `to_width`.
    """
    times = points[list(_TIMES)]
    points = points.assign(
        is_baseline=points["solver"].isin(BASELINES),
        x_share=points["peak"] / peak_axis_end(points),
        y_share=points["time"] / (times.max().max() - times.min().min() or 1),
    )
    wanted = pd.concat(points[points[flag]] for flag in ("is_baseline", "winner", "on_frontier"))
    columns = ["setting", "peak", "time", "is_baseline", "x_share", "y_share"]
    labels = wanted[columns].to_dict("records")
    return pd.DataFrame(
        label | {"from_width": narrowest, "to_width": widest}
        for narrowest, widest in pairwise(_PLOT_WIDTHS)
        for label in _labels_with_room(labels, narrowest)
    )


def _labels_with_room(labels: Sequence[Row], plot_width: int) -> list[Row]:
    """Place each label in order, and leave out those that would overprint an earlier one."""
    placed: list[Row] = []
    for label in labels:
        length, x = _CHARACTER_PIXELS * len(label["setting"]), label["x_share"] * plot_width
        # A baseline's label is centred above its mark. A solver's ends below it and to the left,
        # on the empty side of the frontier.
        dx, dy, before = (0, -18, length / 2) if label["is_baseline"] else (-11, 14, length)
        left = max(x + dx - before, 0)  # Further left, it would cover the axis' labels.
        y = dy - label["y_share"] * _TIMES_SPAN_PIXELS
        if not any(
            left < other["right"]
            and other["left"] < left + length
            and abs(y - other["y"]) < _LINE_PIXELS
            for other in placed
        ):
            box = {"left": left, "right": left + length, "y": y}
            placed.append(label | box | {"dx": left + before - x, "dy": dy})
    return placed


def baseline_lines(points: pd.DataFrame) -> pd.DataFrame:
    """Return the labels and peaks of plain compile and checkpointing, to be drawn as lines.

    Two lines at about the same height share one label.
    """
    lines = points[points["solver"].isin([PLAIN, CHECKPOINT])][["setting", "peak"]]
    if lines["peak"].max() - lines["peak"].min() < _LEAST_LINE_GAP_SHARE * points["peak"].max():
        names = [", ".join(lines["setting"]), *[""] * (len(lines) - 1)]
        return lines.sort_values("peak", ascending=False).assign(setting=names)
    return lines


def may_be_running(comparison: Comparison) -> bool:
    """Return whether a command may still be adding rows to the comparison.

    A command does not log its end, so this goes by the age of its last row.
    """
    is_swept = comparison.basis in (MEASURED, MEMORY_ONLY)
    return is_swept and datetime.now(timezone.utc) - comparison.updated < _LONGEST_COMPILE


def prediction_errors(points: pd.DataFrame) -> pd.DataFrame:
    """Return the settings that have both a predicted and a measured peak, with the error.

    The error is a share of the measured peak, and is positive if the prediction was too high.
    """
    both = points[(points["measured_peak"] > 0) & points["predicted_peak"].notna()]
    return both.assign(error=both["predicted_peak"] / both["measured_peak"] - 1)


def provenance(comparison: Comparison) -> str:
    """Return a line that says where the figures come from, and under which conditions."""
    basis = {
        MEASURED: "Measured",
        MEMORY_ONLY: "Memory only: times and gradients are not checked. Measured",
        IN_TRAINING: "Peaks were measured in training, and times are estimates. Run",
        PREDICTED: "Nothing was measured. Planned",
    }[comparison.basis]
    machine = f" on {comparison.machine}" if comparison.machine else ""
    return f"{basis}{machine}, {comparison.updated:%Y-%m-%d %H:%M} UTC: {comparison.setup}"


def warnings(comparison: Comparison, choice: ranking.Recommendation) -> list[str]:
    """Return the comparison's warnings on noise, and the backend's warnings about the winner.

    For settings that come from training, the backend's warnings about all of them are included.
    """
    is_swept = comparison.basis in (MEASURED, MEMORY_ONLY)
    settings = filter(None, [choice.winner]) if is_swept else comparison.settings
    said = (f"{each.label}: {text}" for each in settings for text in each.warnings)
    return [*comparison.warnings, *said]
