"""Group the log's settings so that only like is compared with like."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime

from compile_budget.config.options import SOLVERS
from compile_budget.log import Row
from compile_budget.log.plans import graph_plans, newest_first, step_plans
from compile_budget.log.queries import short_name
from compile_budget.log.reader import Log
from compile_budget.log.schema import BASELINES, PLAIN
from compile_budget.log.settings import (
    Setting,
    measured_setting,
    predicted_plain,
    predicted_setting,
)
from compile_budget.units import format_bytes

SOLVER_ORDER = (PLAIN, *(name for name in BASELINES if name != PLAIN), *SOLVERS)
_CONDITIONS = (
    "model",
    "device",
    "shapes",
    "dtype",
    "compiler",
    "torch_version",
    "threads",
    "per_block",
)
_TRACE = (
    *("model", "device", "compiler", "torch_version", "shapes"),
    *("flops", "plain_peak_bytes", "plain_saved_bytes", "graphs", "calls"),
)


@dataclass
class Comparison:
    """One model under one set of conditions, with the newest figures of each setting."""

    model: str
    device: str | None
    shapes: str | None
    dtype: str | None
    compiler: str | None
    torch_version: str | None
    threads: int | None
    per_block: bool | None
    covers: str  # "step", or "graph" for predictions that know of only one compiled graph
    timed_against: str = PLAIN
    settings: list[Setting] = field(default_factory=list)

    @property
    def measured(self) -> bool:
        return any(setting.measured for setting in self.settings)

    @property
    def updated(self) -> datetime:
        return max(setting.created for setting in self.settings)

    @property
    def plain(self) -> Setting | None:
        return next((s for s in self.settings if s.solver == PLAIN and s.peak_bytes), None)

    @property
    def time_reference(self) -> str:
        return "plain compile" if self.timed_against == PLAIN else short_name(self.timed_against)

    @property
    def conditions(self) -> str:
        plain_peak = self.plain.peak_bytes if self.plain else None
        parts = (
            "measured" if self.measured else f"predicted for one {self.covers}",
            self.device,
            self.shapes and f"inputs {self.shapes}",
            self.dtype,
            self.compiler and f"{self.compiler} compiler",
            self.per_block and "block by block",
            plain_peak and f"plain peak {format_bytes(plain_peak)}",
            self.torch_version and f"torch {self.torch_version}",
            self.threads and f"{self.threads} thread{'s' if self.threads > 1 else ''}",
        )
        return " · ".join(str(part) for part in parts if part)

    def peak_ratio(self, setting: Setting) -> float | None:
        plain = self.plain
        if plain is None or not plain.peak_bytes or setting.peak_bytes is None:
            return None
        return setting.peak_bytes / plain.peak_bytes


def comparisons(log: Log) -> list[Comparison]:
    """Those with measurements first, and then the newest first."""
    steps = log.rows("steps")
    plans = graph_plans(log.rows("graphs"), steps)
    whole_steps = step_plans(steps, plans)
    plan_by_id = {plan["graph_id"]: plan for plan in plans}
    step_by_id = {step["step_id"]: step for step in whole_steps}

    found: dict[Hashable, Comparison] = {}
    measured_ids: set[str | None] = set()
    by_trace: dict[Hashable, Comparison] = {}
    for conditions, rows in _runs(log.rows("measurements")).items():
        against = next((row["timed_against"] for row in rows if row["timed_against"]), PLAIN)
        key = (conditions[1:], against, _size_of_model(rows))
        comparison = found.setdefault(key, _new(rows[0], "step", against))
        for row in rows:
            graph_ids = row["graph_ids"] or []
            ran = [plan_by_id[graph_id] for graph_id in graph_ids if graph_id in plan_by_id]
            comparison.settings.append(measured_setting(row, ran))
            measured_ids.update([*graph_ids, row["step_id"]])
            whole = step_by_id.get(row["step_id"], ran[0] if len(ran) == 1 else None)
            # Predicted times are ratios to plain compile, and can only join others that are.
            if whole and against == PLAIN:
                by_trace.setdefault(_trace(whole), comparison)

    unmeasured = [plan for plan in plans if not plan["step_id"]]
    unmeasured = [plan for plan in unmeasured if plan["graph_id"] not in measured_ids]
    unmeasured += [step for step in whole_steps if step["step_id"] not in measured_ids]
    for plan in unmeasured:
        trace = _trace(plan)
        if trace not in by_trace:
            by_trace[trace] = found[trace] = _new(plan, "step" if plan["step_id"] else "graph")
            if plan["plain_peak_bytes"] is not None:
                by_trace[trace].settings.append(predicted_plain(plan))
        by_trace[trace].settings.append(predicted_setting(plan))

    for comparison in found.values():
        comparison.settings = sorted(_newest_of_each(comparison.settings), key=_table_order)
    return sorted(found.values(), key=lambda each: (each.measured, each.updated), reverse=True)


def _new(row: Row, covers: str, timed_against: str = PLAIN) -> Comparison:
    conditions: Row = {column: row.get(column) for column in _CONDITIONS}
    return Comparison(**conditions, covers=covers, timed_against=timed_against)


def _runs(measurements: Iterable[Row]) -> dict[tuple[Hashable, ...], list[Row]]:
    runs = defaultdict(list)
    for row in newest_first(measurements):
        runs[tuple(row[column] for column in ("run_id", *_CONDITIONS))].append(row)
    return runs


def _size_of_model(run: Sequence[Row]) -> str:
    """A model that was edited keeps its name, but plain compile's peak gives it away."""
    peaks = [row["peak_bytes"] for row in run if row["solver"] == PLAIN and row["peak_bytes"]]
    return f"{peaks[0]:.3g}" if peaks else run[0]["run_id"]


def _trace(plan: Row) -> Hashable:
    """Equal for plans of one graph, or of one step, at one size."""
    return tuple(plan.get(column) for column in _TRACE)


def _newest_of_each(settings: Iterable[Setting]) -> Iterable[Setting]:
    """A measurement outranks a prediction. Among the ranks of one run, a miss outranks a fit."""
    kept: dict[Hashable, Setting] = {}
    for setting in sorted(settings, key=lambda each: (each.measured, each.created), reverse=True):
        first = kept.setdefault(setting.asked, setting)
        is_same_run = first.run_id == setting.run_id
        if is_same_run and not first.measured and first.fits and setting.fits is False:
            kept[setting.asked] = setting
        # After such a miss, `tune` plans for less than the limit and measures again.
        if is_same_run and first.whole_step and first.fits and _is_measured_miss(setting):
            kept[setting.asked] = replace(first, planned_lower=True)
    return kept.values()


def _is_measured_miss(setting: Setting) -> bool:
    return setting.measured and setting.fits is False


def _solver_place(solver: str) -> int:
    return SOLVER_ORDER.index(solver) if solver in SOLVER_ORDER else len(SOLVER_ORDER)


def _table_order(setting: Setting) -> tuple[float, ...]:
    budget, limit = setting.activation_memory_budget or 0, setting.peak_memory or 0
    return not setting.measured, _solver_place(setting.solver), -budget, -limit
