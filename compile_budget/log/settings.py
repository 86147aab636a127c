"""One solver at one budget, with its measured or its predicted figures."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime

from compile_budget.log import Row
from compile_budget.log.plans import is_planned, predicted_time_ratio
from compile_budget.log.queries import setting_label, short_name
from compile_budget.log.schema import PLAIN

_FAILED_CHECKS = {"mismatch": "wrong gradients", "inconclusive": "unproven gradients"}


@dataclass(frozen=True)
class Setting:
    solver: str
    measured: bool
    run_id: str
    created: datetime
    activation_memory_budget: float | None = None
    peak_memory: int | None = None
    whole_step: bool = False
    planned_lower: bool = False  # by `tune`, after the first plan was measured over the limit
    status: str = "ok"
    fits: bool | None = None
    peak_bytes: int | None = None
    predicted_peak_bytes: int | None = None
    step_seconds: float | None = None
    time_ratio: float | None = None
    time_ratio_q1: float | None = None
    time_ratio_q3: float | None = None
    gradient_check: str | None = None
    note: str = ""

    @property
    def label(self) -> str:
        label = setting_label(self.solver, self.activation_memory_budget, self.peak_memory)
        return f"{label} per step" if self.whole_step else label

    @property
    def asked(self) -> tuple[object, ...]:
        return self.solver, self.activation_memory_budget, self.peak_memory, self.whole_step

    @property
    def is_sound(self) -> bool:
        """It ran, it did not fail the gradient check, and its figures can be trusted."""
        has_figures = self.peak_bytes is not None and (self.time_ratio or 0) > 0  # and not NaN
        return self.status == "ok" and self.gradient_check not in _FAILED_CHECKS and has_figures

    def verdict(self, limit: int | None = None) -> str:
        """`limit` is the reader's, which a setting can exceed though it met its own budget."""
        if self.status != "ok":
            return self.status.replace("_", " ")
        if self.gradient_check in _FAILED_CHECKS:
            return _FAILED_CHECKS[self.gradient_check]
        if self.fits is False:
            return "does not fit"
        if limit is not None and (self.peak_bytes or 0) > limit:
            return "over your limit"
        return "fits" if self.fits else "ok"


def measured_setting(row: Row, plans: list[Row]) -> Setting:
    """`plans` are the graphs that it ran."""
    fits = row["fits"]
    is_over = None not in (row["peak_memory"], row["peak_bytes"]) and (
        row["peak_bytes"] > row["peak_memory"]
    )
    if is_over or any(plan["fits"] is False for plan in plans):
        fits = False
    notes = [row["error"], *(plan["note"] for plan in plans)]
    if row["gradient_check"] == "no reference":
        notes.append("Its gradients were not checked, because no baseline ran.")
    if row["same_plan_as"]:
        notes.append(f"Same plan as {short_name(row['same_plan_as'])}.")
    copied = (
        *("solver", "run_id", "created", "activation_memory_budget", "peak_memory", "status"),
        *("peak_bytes", "predicted_peak_bytes", "step_seconds", "gradient_check"),
        *("time_ratio", "time_ratio_q1", "time_ratio_q3"),
    )
    return Setting(
        **{column: row[column] for column in copied},
        measured=True,
        whole_step=row["step_id"] is not None,
        fits=fits,
        note=" ".join(dict.fromkeys(filter(None, notes))),
    )


def predicted_setting(plan: Row) -> Setting:
    """`plan` is a row of `graphs` or of `steps`."""
    status = "ok"
    if not is_planned(plan):
        status = "failed"
    elif plan["note"] and not plan["fits"]:
        status = "does_not_fit"  # for a cause other than its peak, so that figure proves nothing
    return Setting(
        solver=plan["solver"],
        measured=False,
        run_id=plan["run_id"],
        created=plan["created"],
        activation_memory_budget=plan.get("activation_memory_budget"),
        peak_memory=plan["peak_memory"],
        whole_step=plan["step_id"] is not None,
        status=status,
        fits=plan["fits"],
        peak_bytes=plan["predicted_peak_bytes"],
        predicted_peak_bytes=plan["predicted_peak_bytes"],
        time_ratio=predicted_time_ratio(plan),
        note=plan["note"] or "",
    )


def predicted_plain(plan: Row) -> Setting:
    peak = plan["plain_peak_bytes"]
    return Setting(
        solver=PLAIN,
        measured=False,
        run_id=plan["run_id"],
        created=plan["created"],
        peak_bytes=peak,
        predicted_peak_bytes=peak,
        time_ratio=1.0,
    )
