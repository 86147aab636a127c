"""The Solvers page: solve a logged knapsack again at any capacity, with each solver."""

from __future__ import annotations

import time
from contextlib import closing
from typing import Any

import pandas as pd
import streamlit as st

from compile_budget.config.options import OWN_KNAPSACKS, PEAK
from compile_budget.log import Row
from compile_budget.log.queries import ceiling
from compile_budget.log.reader import Log
from compile_budget.units import format_bytes

from . import address, pickers, solver_charts, solver_data, widgets
from .live_solving import Answer, LoggedKnapsack, solve_with_each
from .tables import Column, unit_for
from .widgets import chart

# These are seconds of CPU time. The first is the default, so that a slow solver holds up no one.
_TIME_LIMITS = (5, 30, 120)
_SLIDER_STEPS = 200
# Solvers that end sooner than this are drawn only once, and slower ones still show progress.
_REDRAW_SECONDS = 0.4
_BARS = {
    "gap_percent": ("Gap to the optimum (%)", ".3~f"),
    "solve_ms": ("Solve time (ms of CPU)", ",.1f"),
    "ram_mib": ("Solver RAM (MiB)", ",.1f"),
}


def show(log: Log) -> None:
    """Draw the Solvers page for the plan that the reader picks, and run the solvers."""
    if not (picked := pickers.pick_plan(log)):
        return
    plan, _ = picked
    items = log.details("knapsacks", plan["graph_id"])
    if items.empty:
        st.info(
            "The log has no knapsack for this plan: its graph has no costly op to choose among."
        )
        return
    left, middle, right = st.columns([7, 2, 2], gap="medium")
    capacity = _ask_capacity(left, middle, plan, int(items["weight"].sum()))
    limits = [(f"{seconds} s of CPU", str(seconds)) for seconds in _TIME_LIMITS]
    most_seconds = _TIME_LIMITS[pickers.pick(right, "Stop a solver after", "seconds", limits)]
    instance = LoggedKnapsack(items["weight"].tolist(), items["value"].tolist(), capacity)
    st.text(
        f"{len(items):,} items, {format_bytes(int(items['weight'].sum()))} in all. Solving for "
        f"{format_bytes(capacity)}. {_logged_choice(plan, items[items['chosen']])}"
    )
    table_place, bars_place = st.empty(), st.empty()
    left, right = st.columns(2, gap="medium")
    with left:
        _show_curve(instance)
    with right:
        st.subheader("Which to choose", anchor=False)
        guide_place = st.empty()
        st.markdown(
            "A knapsack limits the bytes that are saved, not the peak. To fit a memory limit, "
            "use the **peak** solver, and see Compare."
        )
        st.caption(
            "The torch: solvers cannot be re-solved here. They need torch, which the dashboard "
            "never loads. To measure them, name them in compile-budget compare."
        )

    answers = _solved(instance, most_seconds, table_place)
    rows = solver_data.results(instance, answers)
    _, is_proven = solver_data.optimum(instance, answers)
    _show_table(table_place, instance, answers)
    _show_bars(bars_place, rows, is_proven)
    guide_place.markdown("\n".join(f"- {line}" for line in solver_data.guide(rows, is_proven)))


def _logged_choice(plan: Row, chosen: pd.DataFrame) -> str:
    if plan["solver"] == PEAK:
        return (
            "The peak solver also orders the work and makes tiles, so a knapsack's value says "
            "nothing of its plan. compile-budget compare times them all."
        )
    return (
        f"The logged plan kept {len(chosen):,} of them: "
        f"{format_bytes(int(chosen['weight'].sum()))}, worth {chosen['value'].sum() * 1e3:,.3f} ms."
    )


def _ask_capacity(slider: Any, box: Any, plan: Row, total: int) -> int:
    """Draw a slider and a text box for the capacity, and return it in bytes, at most `total`."""
    unit, logged = unit_for([total]), min(plan["knapsack_capacity"] or 0, total)
    start = logged if 0 < logged < total else total // 2  # At either end there is no choice.
    typed = pickers.ask_size(
        box, "Or type it", "capacity", 0, unit.name, placeholder=format_bytes(start)
    )
    capacity, top = start if typed is None else typed, max(total, 1) / unit.bytes
    bound = address.bound(
        "capacity",
        min(capacity / unit.bytes, top),
        lambda size: ceiling(round(size * unit.bytes)),
        widget="slider",
    )
    slider.slider(
        f"Capacity ({unit.name})", 0.0, top, step=top / _SLIDER_STEPS, format="%.2f", **bound
    )
    return min(capacity, total)


def _solved(instance: LoggedKnapsack, most_seconds: int, table_place: Any) -> list[Answer]:
    """Run the solvers and return their answers, and draw the table as these come in.

    The last answers are kept, so that a new run in the log does not start the solvers again.
    """
    question, answers = st.session_state.get("solved", (None, []))
    if question != (instance, most_seconds):
        drawn = time.monotonic()
        with closing(solve_with_each(instance, most_seconds)) as progress:
            for answers in progress:
                # Drawing is also where Streamlit breaks off if the slider has moved again.
                is_late = time.monotonic() - drawn > _REDRAW_SECONDS
                if is_late and len(answers) < len(OWN_KNAPSACKS):
                    _show_table(table_place, instance, answers)
                    drawn = time.monotonic()
        st.session_state["solved"] = (instance, most_seconds), answers
    return answers


def _show_table(place: Any, instance: LoggedKnapsack, answers: list[Answer]) -> None:
    rows = solver_data.results(instance, answers)
    _, is_proven = solver_data.optimum(instance, answers)
    unit = unit_for([sum(instance.weights)])
    columns = {
        "solver": Column("Solver"),
        "value_ms": Column("Value (ms)", "%.3f"),
        "gap_percent": Column("Gap (%)" if is_proven else "Gap at most (%)", "%.3f"),
        "size": Column(f"Weight ({unit.name})", "%.2f"),
        "items": Column("Items", "%d"),
        "solve_ms": Column("Solve time (ms)", "%.1f"),
        "ram_mib": Column("RAM (MiB)", "%.1f"),
        "note": Column("Note"),
    }
    with place:
        widgets.table(rows.assign(size=rows["weight"] / unit.bytes), columns)


def _show_bars(place: Any, rows: pd.DataFrame, is_proven: bool) -> None:
    with place.container():
        for column, (field, (title, number_format)) in zip(
            st.columns(3), _BARS.items(), strict=True
        ):
            with column:
                shown = title if is_proven else title.replace("the optimum", "an upper bound")
                chart(solver_charts.bars(rows, field, shown, number_format))
        refusals = rows[rows["value"].isna()]
        if len(refusals):
            st.text("\n".join(refusals["solver"] + ": " + refusals["note"]))


def _show_curve(instance: LoggedKnapsack) -> None:
    st.subheader("What more capacity buys", anchor=False)
    curve = solver_data.bound_curve(instance)
    unit = unit_for([sum(instance.weights)])
    chart(solver_charts.value_against_capacity(curve, instance.capacity, unit))
    st.caption("The curve is an upper bound: the value if items could be split.")
