"""Build settings from logged rows. A setting is one solver at one budget, with its figures."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

from compile_budget.log import Row
from compile_budget.log.plans import is_planned, predicted_time_ratio, warnings_of
from compile_budget.log.queries import options_label, options_of, setting_label, short_name
from compile_budget.log.schema import PLAIN

DECLARED = "declared maximum"  # the `planned_for` of a plan for the maximum given to mark_dynamic
_FAILED_CHECKS = {"mismatch": "wrong gradients", "inconclusive": "unproven gradients"}
_PARTIAL_STEP_WARNING = "This is one graph of a step that has more, and the step was not measured."


@dataclass(frozen=True)
class Setting:
    """One solver at one budget, or one baseline, with its measured or predicted figures."""

    solver: str
    measured: bool  # Both its peak and its time were measured.
    run_id: str
    created: datetime
    activation_memory_budget: float | None = None
    peak_memory: int | None = None
    whole_step: bool = False  # One limit covers all graphs of the step.
    planned_lower: bool = False  # `tune` planned again after a measured peak over the limit.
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
    calls: int = 1  # how often a step calls compiled code
    graph_ids: tuple[str, ...] = ()
    declared_shapes: str | None = None  # the largest shapes, as declared with mark_dynamic

    @property
    def label(self) -> str:
        label = setting_label(self.solver, self.activation_memory_budget, self.peak_memory)
        return label + " per step" * self.whole_step + options_label(self.options)

    @property
    def asked(self) -> tuple[object, ...]:
        """A key that is equal for settings with the same solver, limit and options."""
        limits = self.activation_memory_budget, self.peak_memory, self.whole_step
        return self.solver, *limits, repr(self.options)

    @property
    def is_sound(self) -> bool:
        """Whether it ran, did not fail the gradient check, and has figures that can be trusted."""
        has_a_time = (self.time_ratio or 0) > 0 or not self.measured  # NaN fails this too.
        has_figures = self.peak_bytes is not None and has_a_time and not self.in_doubt
        return self.status == "ok" and self.gradient_check not in _FAILED_CHECKS and has_figures

    @property
    def remarks(self) -> str:
        """The note, followed by the warnings that it does not already contain."""
        return " ".join([self.note, *(x for x in self.warnings if x not in self.note)]).strip()

    def verdict(self, limit: int | None = None) -> str:
        """Return a few words on how the setting fared against `limit`, or else its own limit."""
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


def _request_fields(row: Row) -> dict[str, Any]:
    """Return the fields of a `Setting` that say what the row asked for."""
    copied = ("solver", "run_id", "created", "activation_memory_budget", "peak_memory")
    return {column: row.get(column) for column in copied} | {
        "whole_step": row.get("step_id") is not None,
        "options": options_of(row),
        "declared_shapes": row["shapes"] if row.get("planned_for") == DECLARED else None,
        "blocks": tuple(row.get("blocks") or ()),
    }


def _is_over_limit(row: Row) -> bool:
    return (row.get("peak_bytes") or 0) > (row.get("peak_memory") or float("inf"))


def measured_setting(row: Row, plans: Sequence[Row], is_timed: bool = True) -> Setting:
    """Return the setting of a row of `measurements`.

    `plans` are the `graphs` rows that it ran. Unless `is_timed`, its time ratio is the predicted
    one.
    """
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
    is_missed = _is_over_limit(row) or any(plan["fits"] is False for plan in plans)
    return Setting(
        **_request_fields(row) | figures,
        measured=is_timed,
        peak_measured=True,
        fits=False if is_missed else row.get("fits"),
        note=" ".join(dict.fromkeys(filter(None, notes))),
        warnings=warnings_of(*plans),
        graph_ids=tuple(row.get("graph_ids") or ()),
    )


def trained_setting(step: Row, plans: Sequence[Row], whole: Row | None) -> Setting:
    """Return the setting of a row of `measured_steps`, whose peak was measured in training.

    `plans` are the `graphs` rows that it ran. `whole` is its row in `steps`, if the step was
    planned as a whole.
    """
    limit = {"activation_memory_budget": step["activation_memory_budget"]}
    is_missed = _is_over_limit(step) if step["peak_memory"] else any(not x["fits"] for x in plans)
    return Setting(
        **_request_fields(plans[0] | limit | {"created": step["created"]}),
        measured=False,
        peak_measured=True,
        fits=not is_missed,
        peak_bytes=step["peak_bytes"],
        predicted_peak_bytes=(whole or step)["predicted_peak_bytes"],
        time_ratio=predicted_time_ratio(*([whole] if whole else plans)),
        calls=step["calls"] or len(plans),
    )


def predicted_setting(plan: Row, is_part: bool = False) -> Setting:
    """Return the setting of a row of `graphs` or `steps` that was never measured.

    `is_part` says that the row is one graph of a step that has more.
    """
    status = "ok"
    if not is_planned(plan):
        status = "failed"
    elif plan["note"] and not plan["fits"]:
        status = "does_not_fit"  # The cause is not its peak, so that figure proves nothing.
    setting = Setting(
        **_request_fields(plan),
        measured=False,
        status=status,
        fits=plan["fits"],
        peak_bytes=plan["predicted_peak_bytes"],
        predicted_peak_bytes=plan["predicted_peak_bytes"],
        time_ratio=predicted_time_ratio(plan),
        note=plan["note"] or "",
        warnings=(
            *(plan["warnings"] or ()),
            *[_PARTIAL_STEP_WARNING] * (is_part and not plan["note"]),
        ),
        graph_ids=tuple(filter(None, [plan.get("graph_id")])),
    )
    # A miss brings one warning of its own, which casts no doubt on the peak. Any other does.
    return replace(setting, in_doubt=len(setting.warnings) > (not plan["fits"]))


def predicted_plain(plan: Row) -> list[Setting]:
    """Return a list with plain compile's predicted setting for the same graph or step.

    It is empty if that peak is unknown, and with lazy outputs, as the figure then lacks the outputs
    that plain compile would return.
    """
    if (peak := plan["plain_peak_bytes"]) is None or plan["lazy_outputs"]:
        return []
    figures: Row = {"peak_bytes": peak, "predicted_peak_bytes": peak, "time_ratio": 1.0}
    return [Setting(PLAIN, False, plan["run_id"], plan["created"], **figures)]
