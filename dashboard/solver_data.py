"""Live solves reshaped for the Solvers page, and the advice that follows from them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pandas as pd

from compile_budget.config.options import OWN_KNAPSACKS
from compile_budget.log.queries import short_name
from compile_budget.units import MIB

from .live_solving import Answer, LoggedKnapsack

# Values that differ by less than this share count as equal, as it is ilp's own tolerance.
_GAP_TOLERANCE = 1e-6


def bound_curve(instance: LoggedKnapsack) -> pd.DataFrame:
    """Return the value that each capacity would reach if items could be split.

    No solver exceeds it. The rows are the curve's corners, by rising `weight`.
    """
    weights, values = np.array(instance.weights, float), np.array(instance.values, float)
    heavy = np.flatnonzero(weights > 0)
    order = heavy[np.argsort(-values[heavy] / weights[heavy])]
    return pd.DataFrame(
        {
            "weight": np.cumsum([0, *weights[order]]),
            "value": np.cumsum([values[weights == 0].sum(), *values[order]]),
        }
    )


def optimum(instance: LoggedKnapsack, answers: Sequence[Answer]) -> tuple[float, bool]:
    """Return the best value, and whether it is proven. If it is not, it is an upper bound."""
    finished = [answer for answer in answers if answer.value is not None]
    if any(answer.solver != "greedy" and not answer.approximate for answer in finished):
        return max(answer.value or 0 for answer in finished), True
    curve = bound_curve(instance)
    return float(np.interp(instance.capacity, curve["weight"], curve["value"])), False


def results(instance: LoggedKnapsack, answers: Sequence[Answer]) -> pd.DataFrame:
    """Return a row for each solver, with its gap. One that has no answer is shown as solving."""
    by_solver = {answer.solver: answer for answer in answers}
    rows = pd.DataFrame(
        vars(by_solver.get(solver, Answer(solver, problem="Solving…"))) for solver in OWN_KNAPSACKS
    ).astype(dict.fromkeys(("value", "weight", "items", "seconds", "ram_bytes"), float))
    best, _ = optimum(instance, answers)
    gap = (1 - rows["value"] / best).clip(lower=0) if best else rows["value"] * 0
    caveats = [
        "Its search was cut short." if solver == "ilp" else "Weights were rounded up to a grid."
        for solver in rows["solver"]
    ]
    return rows.assign(
        solver=rows["solver"].map(short_name),
        value_ms=rows["value"] * 1e3,
        gap_percent=100 * gap.mask(gap <= _GAP_TOLERANCE, 0),
        solve_ms=rows["seconds"] * 1e3,
        ram_mib=rows["ram_bytes"] / MIB,
        note=rows["problem"].mask(rows["approximate"], caveats),
    )


def guide(rows: pd.DataFrame, is_proven: bool) -> list[str]:
    """Return sentences of advice from the rows of `results`. `is_proven` is as from `optimum`.

    They are Markdown, so they hold only our own solvers' names and figures, and no text from the
    log.
    """
    done = rows.dropna(subset=["value"]).set_index("solver")
    advice = []
    if len(done):
        best = done[done["value"] >= (1 - _GAP_TOLERANCE) * done["value"].max()]
        quickest = best["solve_ms"].idxmin()
        reach = "reach the optimum" if is_proven else "give the best value found"
        advice.append(
            f"**{quickest}** is the quickest to {reach}, in {done['solve_ms'][quickest]:,.1f} ms."
        )
        if "greedy" in done.index and "greedy" not in best.index:
            loss = done["value_ms"].max() - done["value_ms"]["greedy"]
            advice.append(
                f"**greedy** answers in {done['solve_ms']['greedy']:,.1f} ms, but its choice adds "
                f"an estimated {loss:.2g} ms to every training step."
            )
    if {"dp", "hirschberg"} <= set(done.index):
        ram, ms = done["ram_mib"], done["solve_ms"]
        advice.append(
            f"**hirschberg** does the work of **dp** without the table: "
            f"{ram['hirschberg']:,.1f} MiB and {ms['hirschberg']:,.1f} ms, against "
            f"{ram['dp']:,.1f} MiB and {ms['dp']:,.1f} ms."
        )
    if unfinished := [f"**{name}**" for name in rows["solver"] if name not in done.index]:
        advice.append(f"Avoid {' and '.join(unfinished)} at this size: no answer came.")
    return advice
