"""Live solves reshaped for the Solvers page, and the advice that follows from them."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd

from compile_budget.log.queries import short_name
from compile_budget.solvers import OWN_KNAPSACKS
from compile_budget.units import MIB

from .live_solving import Instance, Outcome

_SAME_VALUE = 1e-6  # ilp's tolerance
_NEGLIGIBLE_GAP = 0.001


def bound_curve(instance: Instance) -> pd.DataFrame:
    """The value that each capacity would reach if items could be split. No solver exceeds it."""
    weights, values = np.array(instance.weights, float), np.array(instance.values, float)
    heavy = np.flatnonzero(weights > 0)
    order = heavy[np.argsort(-values[heavy] / weights[heavy])]
    return pd.DataFrame(
        {
            "weight": np.cumsum([0, *weights[order]]),
            "value": np.cumsum([values[weights == 0].sum(), *values[order]]),
        }
    )


def optimum(instance: Instance, outcomes: Sequence[Outcome]) -> tuple[float, bool]:
    """The best value, and whether it is proven. If not, it is an upper bound."""
    finished = [outcome for outcome in outcomes if outcome.value is not None]
    if any(outcome.solver != "greedy" and not outcome.approximate for outcome in finished):
        return max(outcome.value or 0 for outcome in finished), True
    curve = bound_curve(instance)
    return float(np.interp(instance.capacity, curve["weight"], curve["value"])), False


def results(instance: Instance, outcomes: Sequence[Outcome]) -> pd.DataFrame:
    """A row for each solver. One that has no outcome yet is still solving."""
    by_solver = {outcome.solver: outcome for outcome in outcomes}
    rows = pd.DataFrame(
        vars(by_solver.get(solver, Outcome(solver, problem="Solving…"))) for solver in OWN_KNAPSACKS
    ).astype(dict.fromkeys(("value", "weight", "items", "seconds", "ram_bytes"), float))
    best, _ = optimum(instance, outcomes)
    gap = (1 - rows["value"] / best).clip(lower=0) if best else rows["value"] * 0
    rounded = rows["approximate"].map({True: "Rounded its weights, or cut its search short."})
    return rows.assign(
        solver=rows["solver"].map(short_name),
        value_ms=rows["value"] * 1e3,
        gap_percent=100 * gap.mask(gap <= _SAME_VALUE, 0),
        solve_ms=rows["seconds"] * 1e3,
        ram_mib=rows["ram_bytes"] / MIB,
        note=rounded.fillna(rows["problem"]),
    )


def guide(rows: pd.DataFrame, is_proven: bool) -> list[str]:
    """Markdown, from our own solvers' names and figures only."""
    done = rows.dropna(subset=["value"]).set_index("solver")
    advice = []
    if len(done):
        best = done[done["value"] >= (1 - _SAME_VALUE) * done["value"].max()]
        quickest = best["solve_ms"].idxmin()
        reach = "reach the optimum" if is_proven else "give the best value found"
        advice.append(
            f"**`{quickest}`** is the quickest to {reach}, in {done['solve_ms'][quickest]:,.1f} ms."
        )
    if "greedy" in done.index and (gap := done["gap_percent"]["greedy"]) > 0:
        short = f"{'' if is_proven else 'at most '}{gap:.2g}% short of the optimum"
        verdict = (
            "too little to notice" if gap < 100 * _NEGLIGIBLE_GAP else "so an exact solver pays"
        )
        advice.append(f"`greedy` falls {short}, {verdict if is_proven else 'by the bound'}.")
    if {"dp", "hirschberg"} <= set(done.index):
        ram, seconds = done["ram_mib"], done["seconds"]
        ratio = seconds["hirschberg"] / seconds["dp"] if seconds["dp"] else math.nan
        advice.append(
            f"`hirschberg` needs {ram['hirschberg']:,.1f} MiB where `dp` needs {ram['dp']:,.1f}, "
            f"and takes {ratio:.1f} times as long. Prefer it when `dp`'s table is too large."
        )
    if unfinished := [f"`{name}`" for name in rows["solver"] if name not in done.index]:
        advice.append(f"Avoid {' and '.join(unfinished)} at this size: no answer came.")
    return advice
