"""The Compare page's view across models: each solver's best setting, and each model's winner."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import pandas as pd
import streamlit as st

from compile_budget.log import Row, ranking
from compile_budget.log.comparisons import IN_TRAINING, MEMORY_ONLY, SOLVER_ORDER, Comparison
from compile_budget.log.queries import ceiling, short_name
from compile_budget.log.schema import EAGER, PLAIN
from compile_budget.log.settings import Setting
from compile_budget.units import format_bytes

from . import compare_charts, widgets
from .names import shortened
from .tables import Column

# Each model makes the charts taller, and the table of winners lists all of them anyway.
_MOST_MODELS_DRAWN = 16
# A longer name would take the room of the marks beside it.
_MOST_NAME_CHARACTERS = 26


def show(heading: Any, found: Sequence[Comparison], limit: int | None) -> None:
    """Draw the charts and tables for the comparisons that are not outdated.

    The title goes into the container `heading`. `limit` is the reader's, in bytes.
    """
    current = [comparison for comparison in found if not comparison.outdated]
    if not current:
        st.info("This log has no settings to compare. Its runs are on the Device page.")
        return
    target = "half of plain compile's peak" if limit is None else format_bytes(limit)
    heading.subheader("Memory and time, relative to plain compile", anchor=False)
    heading.caption(
        f"Each mark is a solver's fastest setting within {target}, or else near its lowest peak. "
        f"{compare_charts.MARKS} The ring is the winner, and the dashed line is plain compile."
    )
    drawn = _newest_of_each_model(current)[:_MOST_MODELS_DRAWN]
    st.text(_machines(current))
    widgets.show_warnings(f"{each.model}: {text}" for each in current for text in each.warnings)
    best = best_of_each_solver(drawn, limit)
    if len(best):
        left, right = st.columns([5, 6], gap="small")
        with left:
            widgets.chart(compare_charts.across_models(best, "peak_ratio", "Peak memory ratio"))
        with right:
            widgets.chart(compare_charts.across_models(best, "time", "Step time ratio"))
        _show_figures(best)
    if len(drawn) < len(current):
        st.caption(
            f"The charts hold up to {_MOST_MODELS_DRAWN} models, each under its newest conditions "
            "that have plain compile, measured ones first. The table below holds everything."
        )
    _show_winners(current, limit)


def _newest_of_each_model(found: Sequence[Comparison]) -> list[Comparison]:
    """Return each model's first comparison whose figures are relative to plain compile."""
    newest: dict[str, Comparison] = {}
    for comparison in found:
        if comparison.plain and comparison.timed_against == PLAIN:
            newest.setdefault(comparison.model, comparison)
    return list(newest.values())


def _machines(found: Sequence[Comparison]) -> str:
    """Return a line for each machine that says how many models ran on it."""
    models = defaultdict(set)
    for each in (comparison for comparison in found if comparison.machine):
        where = f"{each.machine} ({each.device}, torch {each.torch_version})"
        models[where, each.basis == MEMORY_ONLY].add(each.model)
    return "\n".join(
        f"{'Memory only' if is_untimed else 'Measured'}: {len(names)} model(s), on {where}."
        for (where, is_untimed), names in models.items()
    )


def _relative(comparison: Comparison, setting: Setting | None) -> Row:
    """Return a row with the setting's ratios to plain compile, which are empty for None."""
    named = ("model", "conditions", "device", "shapes", "dtype", "compiler", "basis")
    where = {name: getattr(comparison, name) or "" for name in named}
    where["date"], plain = f"{comparison.updated:%Y-%m-%d %H:%M:%S}", comparison.plain
    if setting is None:
        return where | {"setting": "none", "peak": "", "peak_ratio": None, "time": None}
    has_a_time = comparison.timed_against == PLAIN and comparison.basis != MEMORY_ONLY
    return where | {
        "solver": short_name(setting.solver),
        "setting": setting.label,
        "measured": bool(setting.peak_measured and plain and plain.peak_measured),
        "timed": setting.measured,
        "peak": ceiling(setting.peak_bytes or 0),
        "peak_ratio": comparison.peak_ratio(setting),
        "time": setting.time_ratio if has_a_time else None,
    }


def best_of_each_solver(found: Sequence[Comparison], limit: int | None) -> pd.DataFrame:
    """Return a row for each solver's best setting on each model, and for each winner."""
    rows, names = [], shortened((each.model for each in found), _MOST_NAME_CHARACTERS)
    for comparison in found:
        choice = ranking.choose(comparison, limit)
        name = names[comparison.model] + "\n(memory only)" * (comparison.basis == MEMORY_ONLY)
        rows += [
            _relative(comparison, setting)
            | {"winner": setting == choice.winner, "name": name}
            | {"is_over": (setting.peak_bytes or 0) > (limit or math.inf)}
            for setting in dict.fromkeys(filter(None, [*choice.best_of_solver, choice.winner]))
            if setting.solver not in (PLAIN, EAGER) or setting == choice.winner
        ]
    return pd.DataFrame(rows).astype({"time": float} if rows else {})


def _show_figures(best: pd.DataFrame) -> None:
    times = best["time"].map(" / {:.2f}".format, na_action="ignore").astype(object).fillna("")
    cells = best["timed"].map({True: "", False: "~"}).where(best["time"].notna(), "")
    cells += best["peak_ratio"].map("{:.2f}".format) + times.astype(str)
    cells += best["is_over"].map({True: " ✗", False: ""})
    figures = best.assign(cell=cells, name=best["name"].str.replace("\n", " "))
    rows = figures.pivot_table("cell", "name", "solver", aggfunc="first", sort=False)
    solvers = [name for name in map(short_name, SOLVER_ORDER) if name in rows.columns]
    columns = {"name": Column("Peak / time")} | {name: Column(name) for name in solvers}
    widgets.table(rows.reset_index(), columns, tallest=600)
    if best["is_over"].any():
        st.caption("✗ is over your limit.")
    if cells.str.startswith("~").any():
        st.caption("~ rests on a prediction.")


def _show_winners(found: Sequence[Comparison], limit: int | None) -> None:
    st.subheader("Winners", anchor=False)
    rows = pd.DataFrame(_relative(each, ranking.choose(each, limit).winner) for each in found)
    rows["model"] = rows["model"].map(shortened(rows["model"], 2 * _MOST_NAME_CHARACTERS))
    columns = {
        "model": Column("Model"),
        "setting": Column("Winner"),
        "peak": Column("Peak"),
        "peak_ratio": Column("Peak ratio", "%.2f"),
        "time": Column("Time ratio", "%.2f"),
        "basis": Column("Figures"),
        "date": Column("Run (UTC)"),
        "device": Column("Device"),
        "shapes": Column("Inputs"),
        "dtype": Column("Dtype"),
        "compiler": Column("Compiler"),
    }
    widgets.table(rows.astype({"peak_ratio": float, "time": float}), columns, tallest=600)
    if any(each.basis == IN_TRAINING for each in found):
        st.caption("For a run from training, both ratios are to a prediction of plain compile.")
