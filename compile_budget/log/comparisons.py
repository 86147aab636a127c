"""Group the log's settings so that only like is compared with like."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime

from compile_budget.config.options import SOLVERS
from compile_budget.log import Row
from compile_budget.log.noise import noise_in
from compile_budget.log.plans import graph_plans, model_of, newest_first, step_plans
from compile_budget.log.queries import ceiling, short_name
from compile_budget.log.reader import Log
from compile_budget.log.schema import BASELINES, PLAIN
from compile_budget.log.settings import (
    Setting,
    measured_setting,
    predicted_plain,
    predicted_setting,
)
from compile_budget.log.training import asked_in, trainings

MEASURED, MEMORY_ONLY, IN_TRAINING = "measured", "memory only", "peak measured in training"
PREDICTED = "predicted"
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
    "machine",
)
_TRACE = (
    *("model", "device", "compiler", "torch_version", "shapes"),
    *("flops", "plain_peak_bytes", "plain_saved_bytes", "graphs", "calls", "graph_hash"),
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
    machine: str | None
    id: str  # stays the same as the log grows
    basis: str  # what its best figures rest on
    covers: str  # "step", or "graph" for predictions that know of only one compiled graph
    timed_against: str = PLAIN
    settings: list[Setting] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    outdated: bool = False  # The model has been run since, and had changed.

    @property
    def measured(self) -> bool:
        return self.basis == MEASURED

    def is_out_of_reach(self, setting: Setting) -> bool:
        """Return whether it missed its limit. In training, the script's own share may be why."""
        return bool(setting.peak_memory) and setting.fits is False and self.basis != IN_TRAINING

    @property
    def tuned(self) -> list[Setting]:
        """What `tune` measured, if that was the last run."""
        measured = [setting for setting in self.settings if setting.measured]
        last = max(measured, key=lambda setting: setting.created).run_id if measured else None
        own = [each for each in measured if each.run_id == last and each.whole_step]
        limit = max(own, key=lambda setting: setting.created).peak_memory if own else None
        return [each for each in own if each.peak_memory == limit]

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
        basis = f"predicted for one {self.covers}" if self.basis == PREDICTED else self.basis
        return " · ".join(filter(None, ("outdated" * self.outdated, basis, self.setup)))

    @property
    def setup(self) -> str:
        plain_peak = self.plain.peak_bytes if self.plain else None
        parts = (
            self.device,
            self.shapes and f"inputs {self.shapes}",
            self.dtype,
            self.compiler and f"{self.compiler} compiler",
            self.per_block and "block by block",
            plain_peak and f"plain peak {ceiling(plain_peak)}",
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
    grouping = _Grouping(log.rows("graphs"), log.rows("steps"))
    grouping.add_measurements(log.rows("measurements"))
    grouping.add_trainings(log.rows("measured_steps"))
    grouping.add_predictions()
    found = [*grouping.found.values()]
    for comparison in found:
        comparison.settings = sorted(_newest_of_each(comparison.settings), key=_table_order)
        runs = dict.fromkeys((each.run_id, comparison.id) for each in comparison.settings)
        comparison.warnings = [*filter(None, map(grouping.noise.get, runs))]
    _mark_the_outdated(found)
    return sorted(found, key=lambda each: (each.measured, each.updated), reverse=True)


class _Grouping:
    """A plan counts once, with the best evidence that the log has for it."""

    def __init__(self, graphs: Sequence[Row], verdicts: Sequence[Row]) -> None:
        plans, self._verdicts = graph_plans(graphs, verdicts), verdicts
        self._plans = {plan["graph_id"]: plan for plan in plans}
        self._steps = {step["step_id"]: step for step in step_plans(verdicts, plans)}
        self._used: set[str | None] = set()  # ids of graphs and of steps
        self._by_trace: dict[Hashable, Comparison] = {}
        self.found: dict[Hashable, Comparison] = {}
        self.noise: dict[tuple[str, str], str | None] = {}

    def _at(self, key: Hashable, row: Row, basis: str, covers: str = "step") -> Comparison:
        conditions: Row = {column: row.get(column) for column in _CONDITIONS}
        name = hashlib.sha256(repr(key).encode()).hexdigest()[:10]
        conditions["model"] = model_of(row)
        new = Comparison(**conditions, id=name, basis=basis, covers=covers)
        return self.found.setdefault(key, new)

    def _ran(self, row: Row) -> list[Row]:
        return [self._plans[each] for each in row["graph_ids"] or () if each in self._plans]

    def add_measurements(self, measurements: Iterable[Row]) -> None:
        for conditions, rows in _runs(measurements).items():
            against = next((row["timed_against"] for row in rows if row["timed_against"]), PLAIN)
            times = [row["time_ratio"] for row in rows if row["status"] == "ok"]
            basis = MEMORY_ONLY if times and all(x is None for x in times) else MEASURED
            graphs = _graphs_of(plan for row in rows for plan in self._ran(row))
            key = (conditions[1:], against, _size_of_model(rows), graphs, basis)
            comparison = self._at(key, rows[0], basis)
            comparison.timed_against = against
            self.noise[rows[0]["run_id"], comparison.id] = noise_in(rows)
            for row in rows:
                ran = self._ran(row)
                comparison.settings.append(measured_setting(row, ran, basis == MEASURED))
                self._used.update([*(row["graph_ids"] or ()), row["step_id"]])
                whole = self._steps.get(row["step_id"], ran[0] if len(ran) == 1 else None)
                # Predicted times are ratios to plain compile, and can only join others that are.
                if whole and against == PLAIN:
                    self._by_trace.setdefault(_trace(whole), comparison)

    def add_trainings(self, measured_steps: Sequence[Row]) -> None:
        """Apart from measurements, since a script's step may hold more than a workload's."""
        plans = {name: plan for name, plan in self._plans.items() if name not in self._used}
        for step, ran, whole, settings in trainings(measured_steps, plans, self._verdicts):
            row = step | _structure_of(ran[0])
            key = (model_of(row), *map(row.get, _CONDITIONS), _graphs_of(ran), IN_TRAINING)
            comparison = self._at(key, row, IN_TRAINING)
            comparison.settings += settings
            self._used.update([step["step_id"], *settings[0].graph_ids])
            if whole:
                self._by_trace.setdefault(_trace(whole), comparison)

    def add_predictions(self) -> None:
        alone = [plan for plan in self._plans.values() if not plan["step_id"]]
        siblings = defaultdict(set)
        for plan in alone:
            siblings[asked_in(plan)].add(_trace(plan))
        unmeasured = [plan for plan in alone if plan["graph_id"] not in self._used]
        steps = (step for name, step in self._steps.items() if name not in self._used)
        unmeasured += [step | _structure_of(step) for step in steps]
        for plan in unmeasured:
            trace, is_part = _trace(plan), plan.get("is_part", False)
            if is_part is None:  # An older log does not say.
                is_part = len(siblings[asked_in(plan)]) > 1
            if trace not in self._by_trace:
                covers = "step" if plan["step_id"] else "graph"
                self._by_trace[trace] = self._at(trace, plan, PREDICTED, covers)
                self._by_trace[trace].settings += [] if is_part else predicted_plain(plan)
            self._by_trace[trace].settings.append(predicted_setting(plan, is_part))


def _structure_of(plan: Row) -> Row:
    blocks = plan["blocks"]
    copied = {"outer_model": model_of(plan), "dtype": plan["dtype"], "blocks": blocks}
    return copied | {"per_block": bool(blocks) or None}


def _graphs_of(plans: Iterable[Row]) -> tuple[str, ...]:
    return tuple(sorted({plan["graph_hash"] for plan in plans if plan["graph_hash"]}))


def _mark_the_outdated(found: Sequence[Comparison]) -> None:
    """A workload that could not be built is outdated by any later run."""
    newest: dict[Hashable, Comparison] = {}
    for each in sorted(found, key=lambda comparison: comparison.updated, reverse=True):
        alike = (each.basis, *(getattr(each, column) for column in _CONDITIONS))
        latest, same = newest.setdefault(each.model, each), newest.setdefault(alike, each)
        later = same if each.device else latest
        each.outdated = not {x.run_id for x in later.settings} & {x.run_id for x in each.settings}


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
    for setting in sorted(settings, key=lambda x: (x.peak_measured, x.created), reverse=True):
        first = kept.setdefault(setting.asked, setting)
        is_same_run = first.run_id == setting.run_id
        if is_same_run and not first.peak_measured and first.fits and setting.fits is False:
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
    return not setting.peak_measured, _solver_place(setting.solver), -budget, -limit
