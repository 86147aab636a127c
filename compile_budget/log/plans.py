"""Query logged plans, and reconcile each graph's `fits` with that of its whole step."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from compile_budget.log import Row

_STEP_MISSES = "The whole step does not fit its limit."


def newest_first(rows: Iterable[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: row["created"], reverse=True)


def graph_plans(graphs: Sequence[Row], steps: Sequence[Row]) -> list[Row]:
    """Return the `graphs` rows, newest first.

    A graph is marked as not fitting if a `steps` row says that its step does not fit.
    """
    notes: dict[str, dict[str, None]] = defaultdict(dict)  # by the id of a graph or of a step
    for step in (step for step in steps if step["fits"] is False):
        for name in filter(None, (*(step["graph_ids"] or ()), step["step_id"])):
            notes[name][step["note"] or _STEP_MISSES] = None
    plans = []
    for graph in newest_first(graphs):
        miss_notes = notes.get(graph["graph_id"]) or notes.get(graph["step_id"])
        plans.append(_overruled(graph, " ".join(miss_notes)) if miss_notes else graph)
    return plans


def step_plans(steps: Sequence[Row], plans: Sequence[Row]) -> list[Row]:
    """Return the `steps` rows that have a predicted peak, newest first.

    `plans` comes from `graph_plans`. A step is marked as not fitting if one of its graphs was
    overruled later.
    """
    notes = defaultdict(list)
    for plan in plans:
        if plan["step_id"] and not plan["fits"] and plan["note"]:
            notes[plan["step_id"]].append(plan["note"])
    planned = newest_first(step for step in steps if step["predicted_peak_bytes"] is not None)
    return [
        _overruled(step, notes[step["step_id"]][0])
        if step["fits"] and step["step_id"] in notes
        else step
        for step in planned
    ]


def _overruled(row: Row, note: str) -> Row:
    notes = dict.fromkeys(filter(None, (row["note"], note)))
    return row | {"fits": False, "note": " ".join(notes)}


def is_planned(plan: Row) -> bool:
    """Return whether the row has figures. After a planner failure it has only a note."""
    return plan["predicted_peak_bytes"] is not None


def predicted_time_ratio(*plans: Row) -> float | None:
    """Return the estimated time of `plans` together over plain compile's, or None if unknown."""
    if not plans or any(None in (x["estimated_seconds"], x["recompute_seconds"]) for x in plans):
        return None
    seconds = sum(plan["estimated_seconds"] for plan in plans)
    plain_seconds = seconds - sum(plan["recompute_seconds"] for plan in plans)
    return seconds / plain_seconds if plain_seconds > 0 else 1.0


def model_of(plan: Row) -> str:
    """Return the name of the whole model, also for a plan of one of its blocks."""
    return str(plan.get("outer_model") or plan["model"])


def warnings_of(*rows: Row) -> tuple[str, ...]:
    """Return the distinct notes and warnings in these rows of graphs or steps."""
    texts = (text for row in rows for text in (row.get("note"), *(row.get("warnings") or ())))
    return tuple(dict.fromkeys(filter(None, texts)))
