"""What a plan is called, and what the log shows of how it ran."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from compile_budget.log import Row
from compile_budget.log.devices import highest_of
from compile_budget.log.plans import is_planned, newest_first
from compile_budget.log.queries import ceiling, options_label, options_of, setting_label
from compile_budget.log.reader import Log
from compile_budget.log.settings import Setting, measured_setting, predicted_setting
from compile_budget.log.training import STARTS_LATE


def label_of(plan: Row) -> str:
    """Return the plan's solver, budget and other options as one short label."""
    label = setting_label(plan["solver"], plan["activation_memory_budget"], plan["peak_memory"])
    return label + options_label(options_of(plan))


def plan_labels(plans: Sequence[Row]) -> list[str]:
    """Return each plan's text in a select box, with the details in which these plans differ."""
    details = [
        (
            plan["starts_at"] and f"from {plan['starts_at']}",
            plan["shapes"] and f"inputs {plan['shapes']}",
            plan["device"],
            plan["rank"] and f"rank {plan['rank']}",
        )
        for plan in plans
    ]
    differ = [len(set(column)) > 1 for column in zip(*details, strict=True)]

    def describe(plan: Row, own: Sequence[str]) -> str:
        parts = (
            label_of(plan) + " per step" * bool(plan["step_id"]),
            *(text for text, is_telling in zip(own, differ, strict=True) if is_telling),
            f"needs {ceiling(plan['predicted_peak_bytes'])}" if is_planned(plan) else "not planned",
            f"{plan['created']:%Y-%m-%d %H:%M:%S} UTC",
        )
        return " · ".join(filter(None, parts))

    return [*map(describe, plans, details)]


def device_limit(plan: Row, log: Log) -> int | None:
    """Return the `device_memory` of the run that made the plan."""
    steps = log.rows("device_steps") if plan["step_id"] else ()
    return next((x["device_memory"] for x in steps if x["step_id"] == plan["step_id"]), None)


def outcome(plan: Row, log: Log) -> Setting:
    """Return how the plan ran: its newest measurement, its worst step, or else its prediction."""

    def rows_of(table: str) -> list[Row]:
        return [
            x for x in newest_first(log.rows(table)) if plan["graph_id"] in (x["graph_ids"] or ())
        ]

    predicted = predicted_setting(plan, is_part=bool(plan["is_part"] and not plan["step_id"]))
    if rows := rows_of("measurements"):
        is_timed = rows[0]["time_ratio"] is not None
        return measured_setting(rows[0], [plan], is_timed)
    steps = [row for row in rows_of("measured_steps") if row["peak_bytes"] and not row["note"]]
    if not (steps := steps or [row for row in rows_of("device_steps") if row["fits"] is not None]):
        return predicted
    step = highest_of(steps)
    fits = plan["fits"] if step["fits"] is None else step["fits"]
    return replace(
        predicted,
        status="ok" if is_planned(plan) else "failed",
        fits=fits,
        peak_memory=step.get("device_memory", predicted.peak_memory),
        peak_bytes=step["peak_bytes"],
        peak_measured=step["peak_bytes"] is not None,
        in_doubt=bool(step.get("starts_late")),
        warnings=(STARTS_LATE,) * bool(step.get("starts_late")),
    )
