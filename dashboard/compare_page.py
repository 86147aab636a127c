"""The Compare page: which setting is the fastest that fits, for one model and across models."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import pandas as pd
import streamlit as st

from compile_budget.log import ranking
from compile_budget.log.comparisons import MEMORY_ONLY, PREDICTED, Comparison, comparisons
from compile_budget.log.folders import EXAMPLE
from compile_budget.log.queries import PER_STEP, ceiling
from compile_budget.log.reader import Log
from compile_budget.log.snippets import code_for

from . import across_models, address, compare_charts, compare_data, pickers, widgets
from .tables import Column, Unit, rounded_up, unit_for
from .widgets import chart

_VIEWS = {"One model": "one", "Across models": "across"}


def show(log: Log) -> None:
    """Draw the Compare page. With the example and no model chosen, it opens across models."""
    found = comparisons(log)
    if not (found or log.rows("graphs") or log.rows("device_steps")):
        widgets.show_how_to_fill(log, "This log has no runs yet.")
        return
    is_a_survey = EXAMPLE in log.folders and not address.value("model")
    is_across = (address.value("view") or "across" * is_a_survey) == "across"
    current = [*_VIEWS][is_across]
    one, across = st.tabs([*_VIEWS], **address.bound("view", current, _VIEWS.get))
    address.show("view", _VIEWS[current], stays=True)
    with across if is_across else one:
        if is_across:
            left, right = st.columns([4, 1], vertical_alignment="center")
            across_models.show(left, found, _ask_limit(right))
        else:
            _show_one_model(log, found)


def _ask_limit(place: Any) -> int | None:
    limit = pickers.ask_size(place, "Memory limit", "limit", placeholder="such as 6GiB")
    place.caption("Without weights and optimizer state. Fit counts the whole GPU.")
    return limit


def _pick_comparison(place: Any, found: Sequence[Comparison]) -> Comparison:
    """Return the comparison that the reader chose, or else the newest as the log grows."""
    found = sorted(found, key=lambda comparison: comparison.updated, reverse=True)
    options = [(each.conditions, each.id) for each in found]
    index = pickers.pick(place, "Conditions", "run", options)
    address.show("run", found[index].id, stays=index > 0)
    if found[index].outdated:
        st.warning("The model has been run again since, and had changed.")
        st.button("Show the newest run", on_click=address.choose, args=[["run"]])
    return found[index]


def _show_one_model(log: Log, found: Sequence[Comparison]) -> None:
    left, middle, right = st.columns([11, 23, 6])
    model = pickers.pick_model(left, log, stays=None)
    typed = _ask_limit(right)
    if not (own := [comparison for comparison in found if comparison.model == model]):
        st.info("This model ran under device_memory, which leaves no settings to compare.")
        address.link(st, "Device", "See its memory on the Device page")
        return
    comparison = _pick_comparison(middle, own)
    choice = ranking.choose(comparison, typed)
    st.text(compare_data.provenance(comparison))
    widgets.show_warnings(compare_data.warnings(comparison, choice))
    if compare_data.may_be_running(comparison):
        st.caption(
            "These rows are new. While the command runs, more appear and the winner may change."
        )
    unit = unit_for(setting.peak_bytes for setting in comparison.settings)
    settings = compare_data.settings_frame(comparison, choice, unit)
    points = settings[settings["sound"]]

    left, right = st.columns([7, 5], gap="medium")
    with right.container(border=True):
        _show_choice(comparison, choice)
    if len(points):
        with left:
            _show_peaks(comparison, points, unit, choice.limit and choice.limit / unit.bytes)
        budgets = [column for column in ("share", "limit") if points[column].nunique() > 1]
        *places, last = st.columns(max(len(budgets), 1) + 1, gap="medium")
        for place, budget in zip(places, budgets, strict=False):
            with place:
                _show_budgets(points, budget, unit)
        with last if budgets else places[0]:
            _show_predictions(points, unit)
    _show_settings(settings, unit)


def _show_peaks(
    comparison: Comparison, points: pd.DataFrame, unit: Unit, limit: float | None
) -> None:
    if comparison.basis == MEMORY_ONLY:
        st.subheader("Peak memory", anchor=False)
        chart(compare_charts.peaks_alone(points, unit, limit))
        return
    st.subheader("Peak memory against step time", anchor=False)
    chart(compare_charts.peak_against_time(points, unit, limit, comparison.time_reference))
    times = "Bars span the quartiles of the timed steps." if comparison.measured else ""
    st.caption(
        f"Lower and further left is better. {compare_charts.MARKS} "
        f"{times or 'Times are estimates.'} The line is the frontier, and the ring is the winner."
    )


def _show_choice(comparison: Comparison, choice: ranking.Recommendation) -> None:
    winner = choice.winner
    if winner is None or winner.peak_bytes is None:
        st.subheader("No winner", anchor=False)
        st.text(choice.reason)
        return
    with st.container(gap="xxsmall"):
        st.markdown("Winner" if winner.peak_measured else "Predicted winner")
        st.container(key="winner").text(winner.label)
        st.text(choice.reason)
    left, right = st.columns(2)
    peak_is = "Measured" if winner.peak_measured else "Predicted"
    left.metric(f"{peak_is} peak", ceiling(winner.peak_bytes))
    if winner.time_ratio:
        time_is = "Measured" if winner.measured else "Estimated"
        right.metric(f"{time_is} time ratio", f"{winner.time_ratio:.2f}")
    st.code(code_for(winner, comparison), wrap_lines=True)
    if winner.graph_ids:
        address.link(st, "Decisions", "See what its plan does", plan=winner.graph_ids[0])
    if winner.measured:
        st.caption("Times within noise count as a tie, which the lower peak wins.")
    elif comparison.basis == PREDICTED:
        st.caption("Nothing was measured under these conditions. `compile-budget tune` measures.")


def _show_budgets(points: pd.DataFrame, budget: str, unit: Unit) -> None:
    st.subheader(f"Peak against {'budget' if budget == 'share' else budget}", anchor=False)
    chart(compare_charts.peak_against_budget(points, budget, unit))
    if count := int(points["backfires"][points[budget].notna()].sum()):
        st.caption(f"Red rings mark where a lower one backfires and needs more memory: {count}.")
    else:
        st.caption("No lower one needed more memory than a higher one.")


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
        "result": Column("Result"),
        "measured_peak": Column(f"Measured ({unit.name})", "%.2f"),
        "predicted_peak": Column(f"Predicted ({unit.name})", "%.2f"),
        "peak_ratio": Column("Peak ratio", "%.2f"),
        "time": Column("Time ratio", "%.2f"),
        "timing": Column("Time is"),
        "ms": Column("Step (ms)", "%.1f"),
        "gradients": Column("Gradients"),
        "note": Column("Note"),
    }
    peaks = {name: rounded_up(settings[name]) for name in ("measured_peak", "predicted_peak")}
    widgets.table(settings.assign(**peaks), columns, tallest=900)
    if settings["setting"].str.contains(" per step").any():
        st.caption(PER_STEP)
    unsound = settings[~settings["sound"]]
    if len(unsound):
        st.caption("Left out of the charts, and never a winner:")
        st.text("\n".join(unsound["setting"] + ", " + unsound["result"] + ". " + unsound["note"]))
