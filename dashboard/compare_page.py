"""Which setting is the fastest that fits, for one model and across models."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import pandas as pd
import streamlit as st

from compile_budget.log import ranking
from compile_budget.log.comparisons import Comparison, comparisons
from compile_budget.log.reader import Log
from compile_budget.log.snippets import code_for
from compile_budget.units import format_bytes, parse_bytes

from . import compare_charts, compare_data, widgets
from .tables import Column, Unit, labelled, unit_for
from .widgets import chart

_MOST_MODELS_DRAWN = 12
_MARKS = "Filled marks are measured, and hollow ones are predicted."


def show(log: Log) -> None:
    found = comparisons(log)
    if not found and log.rows("device_steps"):
        st.info(
            "This log's runs were under device_memory, which leaves no settings to compare. "
            "Decisions has their plans, and `compile-budget report` their memory."
        )
        return
    if not found:
        widgets.show_how_to_fill(log, "This log has no runs yet.")
        return
    one, across = st.tabs(["One model", "Across models"], key="view", on_change="rerun")
    if across.open:
        with across:
            _show_across_models(found)
    else:
        with one:
            _show_one_model(found)


def _ask_limit(place: Any) -> str:
    return place.text_input(
        "Memory limit",
        placeholder="such as 6GiB",
        key="limit",
        persist_state="session",
        help="For what forward and backward allocate, without parameters or optimizer state.",
    )


def _parsed(text: str) -> int | None:
    size = parse_bytes(text)
    if text.strip() and not size:
        st.error("That limit is not a size, so it is not applied. Write it like 6GiB or 512 MB.")
    return size or None


def _show_one_model(found: Sequence[Comparison]) -> None:
    left, middle, right = st.columns([10, 25, 5])
    model = widgets.pick_model(left, [comparison.model for comparison in found])
    options = labelled((each.conditions, each) for each in found if each.model == model)
    comparison = widgets.pick(middle, "Conditions", options, "conditions")
    limit = _parsed(_ask_limit(right))
    choice = ranking.choose(comparison, limit)
    unit = unit_for(setting.peak_bytes for setting in comparison.settings)
    settings = compare_data.settings_frame(comparison, choice, unit, limit)
    points = settings[settings["sound"]]

    left, right = st.columns([8, 5], gap="medium")
    with right.container(border=True):
        _show_choice(comparison, choice)
    if len(points):
        with left:
            st.subheader("Peak memory against step time", anchor=False)
            drawn_limit = None if limit is None else limit / unit.bytes
            reference = comparison.time_reference
            chart(compare_charts.peak_against_time(points, unit, drawn_limit, reference))
            st.caption(
                f"Lower and further left is better. {_MARKS} Bars span the quartiles of the "
                "timed steps. The line is the frontier, and the ring is the winner."
            )
        left, right = st.columns(2, gap="medium")
        with left:
            _show_budgets(points, unit)
        with right:
            _show_predictions(points, unit)
    _show_settings(settings, unit)


def _show_choice(comparison: Comparison, choice: ranking.Choice) -> None:
    winner = choice.winner
    if winner is None or winner.peak_bytes is None:
        st.subheader("No winner", anchor=False)
        st.text(choice.reason)
        return
    with st.container(gap="xxsmall"):
        st.markdown("Winner" if winner.measured else "Predicted winner")
        st.container(key="winner").text(winner.label)
        st.text(choice.reason)
    left, right = st.columns(2)
    basis = "Measured" if winner.measured else "Predicted"
    left.metric(f"{basis} peak", format_bytes(winner.peak_bytes))
    right.metric(f"{basis} time ratio", f"{winner.time_ratio:.2f}")
    st.code(code_for(winner, comparison.compiler, comparison.per_block), wrap_lines=True)
    st.caption(
        "Times within noise count as a tie, which the lower peak wins."
        if winner.measured
        else "Nothing was measured under these conditions. `compile-budget tune` measures."
    )


def _show_budgets(points: pd.DataFrame, unit: Unit) -> None:
    budgets = [column for column in ("share", "limit") if points[column].notna().any()]
    if not budgets:
        return
    st.subheader("Peak against budget", anchor=False)
    for budget in budgets:
        chart(compare_charts.peak_against_budget(points, budget, unit))
    if count := int(points["backfires"].sum()):
        st.caption(f"Red rings mark where a lower budget backfires and needs more memory: {count}.")
    elif all(points[budget].nunique() == 1 for budget in budgets):
        st.caption("Try a second budget to see whether a lower one backfires.")
    else:
        st.caption("No lower budget needed more memory than a higher one.")


def _show_predictions(points: pd.DataFrame, unit: Unit) -> None:
    st.subheader("Predicted against measured", anchor=False)
    errors = compare_data.prediction_errors(points)
    if errors.empty:
        st.caption("No setting here has both a predicted and a measured peak.")
        return
    chart(compare_charts.predicted_against_measured(errors, unit))
    error = errors["error"].abs()
    st.caption(
        f"Predictions are off by {error.median():.1%} at the median and {error.max():.1%} at "
        "worst. A mark below the line needed more than predicted."
    )


def _show_settings(settings: pd.DataFrame, unit: Unit) -> None:
    st.subheader("All settings", anchor=False)
    columns = {
        "setting": Column("Setting"),
        "measured_peak": Column(f"Measured ({unit.name})", "%.2f"),
        "predicted_peak": Column(f"Predicted ({unit.name})", "%.2f"),
        "peak_ratio": Column("Peak ratio", "%.2f"),
        "time": Column("Time ratio", "%.2f"),
        "basis": Column("Ratios are"),
        "ms": Column("Step (ms)", "%.1f"),
        "gradients": Column("Gradients"),
        "result": Column("Result"),
        "note": Column("Note"),
    }
    widgets.table(settings, columns, tallest=800)
    unsound = settings[~settings["sound"] & (settings["note"] != "")]
    if len(unsound):
        st.caption("Left out of the charts, and never a winner:")
        st.text("\n".join(unsound["setting"] + ": " + unsound["note"]))


def _show_across_models(found: Sequence[Comparison]) -> None:
    left, right = st.columns([17, 3], vertical_alignment="center")
    limit = _parsed(_ask_limit(right))
    target = "half of plain compile's peak" if limit is None else format_bytes(limit)
    left.subheader("Memory and time, relative to plain compile", anchor=False)
    left.caption(
        f"Each mark is a solver's fastest setting within {target}, or else its lowest peak. "
        f"{_MARKS} The ring is the winner, and the dashed line is plain compile."
    )
    newest = compare_data.newest_of_each_model(found)
    best = compare_data.best_of_each_solver(newest[:_MOST_MODELS_DRAWN], limit)
    if len(best):
        left, right = st.columns(2, gap="medium")
        with left:
            chart(compare_charts.across_models(best, "peak_ratio", "Peak memory ratio", True))
        with right:
            chart(compare_charts.across_models(best, "time", "Step time ratio", False))
    if best.empty or best["model"].nunique() < len(found):
        st.caption(
            f"The charts hold up to {_MOST_MODELS_DRAWN} models, each under its newest conditions "
            "that have plain compile, measured ones first. The table holds everything."
        )
    st.subheader("Winners", anchor=False)
    columns = {
        "model": Column("Model"),
        "setting": Column("Winner"),
        "peak_ratio": Column("Peak ratio", "%.2f"),
        "time": Column("Time ratio", "%.2f"),
        "basis": Column("Figures"),
        "device": Column("Device"),
        "shapes": Column("Inputs"),
        "dtype": Column("Dtype"),
        "compiler": Column("Compiler"),
    }
    widgets.table(compare_data.winners(found, limit), columns, tallest=600)
