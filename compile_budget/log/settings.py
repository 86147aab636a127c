"""One solver at one budget, with its measured or its predicted figures."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

from compile_budget.log import Row
from compile_budget.log.plans import is_planned, predicted_time_ratio, warnings_of
from compile_budget.log.queries import options_label, options_of, setting_label, short_name
from compile_budget.log.schema import PLAIN

DECLARED = "declared maximum"
_FAILED_CHECKS = {"mismatch": "wrong gradients", "inconclusive": "unproven gradients"}
_PART = "This is one graph of a step that has more, and the step was not measured."


@dataclass(frozen=True)
class Setting:
    solver: str
    measured: bool  # both its peak and its time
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
    peak_measured: bool = False
    in_doubt: bool = False  # Its peak leaves out a part of the step.
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)
    warnings: tuple[str, ...] = ()
    blocks: tuple[str, ...] = ()  # the modules that were compiled or checkpointed one by one
    calls: int = 1  # of compiled code in a step
    graph_ids: tuple[str, ...] = ()
    declared_shapes: str | None = None  # with mark_dynamic

    @property
    def label(self) -> str:
        label = setting_label(self.solver, self.activation_memory_budget, self.peak_memory)
        return label + " per step" * self.whole_step + options_label(self.options)

    @property
    def asked(self) -> tuple[object, ...]:
        limits = self.activation_memory_budget, self.peak_memory, self.whole_step
        return self.solver, *limits, repr(self.options)

    @property
    def is_sound(self) -> bool:
        """It ran, it did not fail the gradient check, and its figures can be trusted."""
        has_a_time = (self.time_ratio or 0) > 0 or not self.measured  # and not NaN
        has_figures = self.peak_bytes is not None and has_a_time and not self.in_doubt
        return self.status == "ok" and self.gradient_check not in _FAILED_CHECKS and has_figures

    @property
    def remarks(self) -> str:
        return " ".join([self.note, *(x for x in self.warnings if x not in self.note)]).strip()

    def verdict(self, limit: int | None = None) -> str:
        """Against the reader's limit, or else against its own."""
        if self.status != "ok":
            return self.status.replace("_", " ")
        if self.gradient_check in _FAILED_CHECKS:
            return _FAILED_CHECKS[self.gradient_check]
        if limit is not None and (self.peak_bytes or 0) > limit:
            return "over the limit"
        if limit is None and self.fits is False:
            return "does not fit"
        if self.in_doubt:
            return "may need more"
        if limit is None and self.peak_memory is None:
            return "ok"
        if limit is None and (self.peak_bytes or 0) > (self.peak_memory or 0):
            return "fits without earlier gradients"
        return "fits" if self.peak_measured else "predicted to fit"


def _asked_in(row: Row) -> dict[str, Any]:
    copied = ("solver", "run_id", "created", "activation_memory_budget", "peak_memory")
    return {column: row.get(column) for column in copied} | {
        "whole_step": row.get("step_id") is not None,
        "options": options_of(row),
        "declared_shapes": row["shapes"] if row.get("planned_for") == DECLARED else None,
        "blocks": tuple(row.get("blocks") or ()),
    }


def _is_over(row: Row) -> bool:
    return (row.get("peak_bytes") or 0) > (row.get("peak_memory") or float("inf"))


def measured_setting(row: Row, plans: Sequence[Row], is_timed: bool = True) -> Setting:
    """From a row of `measurements`. `plans` are the graphs that it ran."""
    notes = [row.get("error"), *(plan["note"] for plan in plans)]
    if row.get("gradient_check") == "no reference":
        notes.append("Its gradients were not checked, because no baseline ran.")
    if row.get("same_plan_as"):
        notes.append(f"Same plan as {short_name(row['same_plan_as'])}.")
    copied = (
        *("status", "peak_bytes", "predicted_peak_bytes", "step_seconds", "gradient_check"),
        *("time_ratio", "time_ratio_q1", "time_ratio_q3"),
    )
    figures: Row = {column: row.get(column) for column in copied}
    if not is_timed:
        figures["time_ratio"] = 1.0 if row["solver"] == PLAIN else predicted_time_ratio(*plans)
    is_missed = _is_over(row) or any(plan["fits"] is False for plan in plans)
    return Setting(
        **_asked_in(row) | figures,
        measured=is_timed,
        peak_measured=True,
        fits=False if is_missed else row.get("fits"),
        note=" ".join(dict.fromkeys(filter(None, notes))),
        warnings=warnings_of(*plans),
        graph_ids=tuple(row.get("graph_ids") or ()),
    )


def trained_setting(step: Row, plans: Sequence[Row], whole: Row | None) -> Setting:
    """From a row of `measured_steps`, its graphs, and its row in `steps` if it was planned."""
    limit = {"activation_memory_budget": step["activation_memory_budget"]}
    is_missed = _is_over(step) if step["peak_memory"] else any(not x["fits"] for x in plans)
    return Setting(
        **_asked_in(plans[0] | limit | {"created": step["created"]}),
        measured=False,
        peak_measured=True,
        fits=not is_missed,
        peak_bytes=step["peak_bytes"],
        predicted_peak_bytes=(whole or step)["predicted_peak_bytes"],
        time_ratio=predicted_time_ratio(*([whole] if whole else plans)),
        calls=step["calls"] or len(plans),
    )


def predicted_setting(plan: Row, is_part: bool = False) -> Setting:
    """`plan` is a row of `graphs` or of `steps`."""
    status = "ok"
    if not is_planned(plan):
        status = "failed"
    elif plan["note"] and not plan["fits"]:
        status = "does_not_fit"  # for a cause other than its peak, so that figure proves nothing
    setting = Setting(
        **_asked_in(plan),
        measured=False,
        status=status,
        fits=plan["fits"],
        peak_bytes=plan["predicted_peak_bytes"],
        predicted_peak_bytes=plan["predicted_peak_bytes"],
        time_ratio=predicted_time_ratio(plan),
        note=plan["note"] or "",
        warnings=(*(plan["warnings"] or ()), *[_PART] * (is_part and not plan["note"])),
        graph_ids=tuple(filter(None, [plan.get("graph_id")])),
    )
    # A miss has a warning of its own, which takes nothing from the figure.
    return replace(setting, in_doubt=len(setting.warnings) > (not plan["fits"]))


def predicted_plain(plan: Row) -> list[Setting]:
    """None with lazy outputs, as the figure then lacks what plain compile would return."""
    if (peak := plan["plain_peak_bytes"]) is None or plan["lazy_outputs"]:
        return []
    figures: Row = {"peak_bytes": peak, "predicted_peak_bytes": peak, "time_ratio": 1.0}
    return [Setting(PLAIN, False, plan["run_id"], plan["created"], **figures)]
