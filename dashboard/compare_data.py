"""Comparisons reshaped for the Compare page's charts and tables."""

from __future__ import annotations

from collections.abc import Sequence

import pandas as pd

from compile_budget.log import Row, ranking
from compile_budget.log.comparisons import Comparison
from compile_budget.log.queries import short_name
from compile_budget.log.schema import BASELINES, PLAIN
from compile_budget.log.settings import Setting

from .tables import Unit

_NUMBERS = ("share", "limit", "peak", "measured_peak", "predicted_peak", "peak_ratio", "ms")
_TIMES = ("time", "time_q1", "time_q3")
# Labels closer than these shares of the chart's width and height would overprint.
_LABEL_ROOM = (0.12, 0.06)


def settings_frame(
    comparison: Comparison, choice: ranking.Choice, unit: Unit, limit: int | None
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
            "measured": setting.measured,
            "basis": _basis(setting),
            "peak": scaled(setting.peak_bytes),
            "measured_peak": scaled(setting.peak_bytes) if setting.measured else None,
            "predicted_peak": scaled(setting.predicted_peak_bytes),
            "peak_ratio": comparison.peak_ratio(setting),
            "ms": setting.step_seconds and setting.step_seconds * 1e3,
            "time": setting.time_ratio,
            "time_q1": setting.time_ratio_q1,
            "time_q3": setting.time_ratio_q3,
            "gradients": setting.gradient_check or "",
            "result": setting.verdict(limit),
            "note": notes[setting],
            "sound": setting.is_sound,
            "winner": setting == choice.winner,
            "on_frontier": setting in frontier,
            "backfires": setting in backfires,
        }
        for setting in comparison.settings
    ]
    return pd.DataFrame(rows).astype(dict.fromkeys((*_NUMBERS, *_TIMES), float))


def _basis(setting: Setting) -> str:
    return "measured" if setting.measured else "predicted"


def point_labels(points: pd.DataFrame) -> pd.DataFrame:
    """The baselines and the winner, then as much of the frontier as has room."""
    points = points.assign(is_baseline=points["solver"].isin(BASELINES))
    wanted = pd.concat(points[points[flag]] for flag in ("is_baseline", "winner", "on_frontier"))
    times = points[list(_TIMES)]
    width = _LABEL_ROOM[0] * points["peak"].max()
    height = _LABEL_ROOM[1] * max(times.max().max() - times.min().min(), 0.1)
    kept: list[Row] = []
    for row in wanted[["setting", "peak", "time", "is_baseline"]].to_dict("records"):
        if not any(
            row["is_baseline"] == other["is_baseline"]
            and abs(row["peak"] - other["peak"]) < width
            and abs(row["time"] - other["time"]) < height
            for other in kept
        ):
            kept.append(row)
    return pd.DataFrame(kept)


def prediction_errors(points: pd.DataFrame) -> pd.DataFrame:
    """Settings that have both figures. A positive error is a prediction that was too high."""
    both = points[(points["measured_peak"] > 0) & points["predicted_peak"].notna()]
    return both.assign(error=both["predicted_peak"] / both["measured_peak"] - 1)


def newest_of_each_model(found: Sequence[Comparison]) -> list[Comparison]:
    """Among those that have plain compile to be relative to."""
    newest: dict[str, Comparison] = {}
    for comparison in found:
        if comparison.plain and comparison.timed_against == PLAIN:
            newest.setdefault(comparison.model, comparison)
    return list(newest.values())


def _relative(comparison: Comparison, setting: Setting | None) -> Row:
    named = ("model", "conditions", "device", "shapes", "dtype", "compiler")
    where = {name: getattr(comparison, name) or "" for name in named}
    if setting is None:
        return where | {"setting": "none", "basis": "", "peak_ratio": None, "time": None}
    is_relative_to_plain = comparison.timed_against == PLAIN
    return where | {
        "solver": short_name(setting.solver),
        "setting": setting.label,
        "measured": setting.measured,
        "basis": _basis(setting),
        "peak_ratio": comparison.peak_ratio(setting),
        "time": setting.time_ratio if is_relative_to_plain else None,
    }


def best_of_each_solver(found: Sequence[Comparison], limit: int | None) -> pd.DataFrame:
    rows = []
    for comparison in found:
        choice = ranking.choose(comparison, limit)
        rows += [
            _relative(comparison, setting) | {"winner": setting == choice.winner}
            for setting in choice.best_of_solver
            if setting.solver != PLAIN or setting == choice.winner
        ]
    return pd.DataFrame(rows)


def winners(found: Sequence[Comparison], limit: int | None) -> pd.DataFrame:
    rows = [_relative(each, ranking.choose(each, limit).winner) for each in found]
    return pd.DataFrame(rows).astype({"peak_ratio": float, "time": float})
