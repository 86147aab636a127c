"""Comparisons reshaped for the Compare page's charts and tables."""

from __future__ import annotations

from datetime import datetime, timedelta, timezone

import pandas as pd

from compile_budget.log import Row, ranking
from compile_budget.log.comparisons import IN_TRAINING, MEASURED, MEMORY_ONLY, PREDICTED, Comparison
from compile_budget.log.queries import short_name
from compile_budget.log.schema import BASELINES, CHECKPOINT, PLAIN

from .tables import Unit

_NUMBERS = ("share", "limit", "peak", "measured_peak", "predicted_peak", "peak_ratio", "ms")
_TIMES = ("time", "time_q1", "time_q3")
# Labels closer than these shares of the chart's width and height would overprint.
_LABEL_ROOM = (0.17, 0.06)
_LONGEST_COMPILE = timedelta(minutes=10)


def settings_frame(
    comparison: Comparison, choice: ranking.Recommendation, unit: Unit
) -> pd.DataFrame:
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


def point_labels(points: pd.DataFrame) -> pd.DataFrame:
    """The baselines and the winner, then as much of the frontier as has room."""
    points = points.assign(is_baseline=points["solver"].isin(BASELINES))
    wanted = pd.concat(points[points[flag]] for flag in ("is_baseline", "winner", "on_frontier"))
    times = points[list(_TIMES)]
    width = _LABEL_ROOM[0] * points["peak"].max()
    height = _LABEL_ROOM[1] * max(times.max().max() - times.min().min(), 0.1)
    # A baseline's label is above its mark, and a solver's below it and to the left.
    wanted = wanted.assign(
        across=wanted["peak"] / width - 0.5 * ~wanted["is_baseline"],
        up=wanted["time"] / height + wanted["is_baseline"] * 1.4 - 0.6,
    )
    kept: list[Row] = []
    for row in wanted[["setting", "peak", "time", "is_baseline", "across", "up"]].to_dict(
        "records"
    ):
        if not any(all(abs(row[x] - other[x]) < 1 for x in ("across", "up")) for other in kept):
            kept.append(row)
    return pd.DataFrame(kept)


def baseline_lines(points: pd.DataFrame) -> pd.DataFrame:
    """Two at about one height share a label."""
    lines = points[points["solver"].isin([PLAIN, CHECKPOINT])][["setting", "peak"]]
    if lines["peak"].max() - lines["peak"].min() < _LABEL_ROOM[1] * points["peak"].max():
        names = [", ".join(lines["setting"]), *[""] * (len(lines) - 1)]
        return lines.sort_values("peak", ascending=False).assign(setting=names)
    return lines


def may_be_running(comparison: Comparison) -> bool:
    """A command does not log its end, so the age of its last row stands in."""
    is_swept = comparison.basis in (MEASURED, MEMORY_ONLY)
    return is_swept and datetime.now(timezone.utc) - comparison.updated < _LONGEST_COMPILE


def prediction_errors(points: pd.DataFrame) -> pd.DataFrame:
    """Settings that have both figures. A positive error is a prediction that was too high."""
    both = points[(points["measured_peak"] > 0) & points["predicted_peak"].notna()]
    return both.assign(error=both["predicted_peak"] / both["measured_peak"] - 1)


def provenance(comparison: Comparison) -> str:
    basis = {
        MEASURED: "Measured",
        MEMORY_ONLY: "Memory only: times and gradients are not checked. Measured",
        IN_TRAINING: "Peaks were measured in training, and times are estimates. Run",
        PREDICTED: "Nothing was measured. Planned",
    }[comparison.basis]
    machine = f" on {comparison.machine}" if comparison.machine else ""
    return f"{basis}{machine}, {comparison.updated:%Y-%m-%d %H:%M} UTC: {comparison.setup}"


def warnings(comparison: Comparison, choice: ranking.Recommendation) -> list[str]:
    """What the backend said of the winner, or of every setting if they come from training."""
    is_swept = comparison.basis in (MEASURED, MEMORY_ONLY)
    settings = filter(None, [choice.winner]) if is_swept else comparison.settings
    said = (f"{each.label}: {text}" for each in settings for text in each.warnings)
    return [*comparison.warnings, *said]
