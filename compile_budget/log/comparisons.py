"""Group the log's settings into comparisons, each of one model under equal conditions."""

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
from compile_budget.log.training import request_key_of, trainings

# The values of `Comparison.basis`.
MEASURED, MEMORY_ONLY, IN_TRAINING = "measured", "memory only", "peak measured in training"
PREDICTED = "predicted"
SOLVER_ORDER = (PLAIN, *(name for name in BASELINES if name != PLAIN), *SOLVERS)
_CONDITION_COLUMNS = (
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
_TRACE_COLUMNS = (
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
    basis: str  # the best evidence for its figures, such as MEASURED or PREDICTED
    covers: str  # "step", or "graph" for predictions that know of only one compiled graph
    timed_against: str = PLAIN
    settings: list[Setting] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    outdated: bool = False  # The model has been run since, and had changed.

    @property
    def measured(self) -> bool:
        return self.basis == MEASURED

    def is_out_of_reach(self, setting: Setting) -> bool:
        """Return whether `setting` missed its `peak_memory`.

        A miss in training does not count, as memory that the script itself allocates may be why.
        """
        return bool(setting.peak_memory) and setting.fits is False and self.basis != IN_TRAINING

    @property
    def tuned(self) -> list[Setting]:
        """The settings that `tune` measured at its last limit, if it was the last measuring run."""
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
        """Plain compile's setting, or None if its peak is unknown."""
        return next((s for s in self.settings if s.solver == PLAIN and s.peak_bytes), None)

    @property
    def time_reference(self) -> str:
        """The name of the set-up that the time ratios are relative to."""
        return "plain compile" if self.timed_against == PLAIN else short_name(self.timed_against)

    @property
    def conditions(self) -> str:
        """A one-line label with the basis of the figures, followed by `setup`."""
        basis = f"predicted for one {self.covers}" if self.basis == PREDICTED else self.basis
        return " · ".join(filter(None, ("outdated" * self.outdated, basis, self.setup)))

    @property
    def setup(self) -> str:
        """A one-line label with the device, the inputs, the compiler and the like."""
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
        """Return the peak of `setting` over plain compile's, or None if either is unknown."""
        plain = self.plain
        if plain is None or not plain.peak_bytes or setting.peak_bytes is None:
            return None
        return setting.peak_bytes / plain.peak_bytes


def comparisons(log: Log) -> list[Comparison]:
    """Return the log's comparisons: the timed ones before the others, each newest first."""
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
    """A builder that sorts logged rows into comparisons.

    Add measurements, then training runs, then predictions. A plan then counts once, with the best
    evidence that the log has for it.
    """

    def __init__(self, graphs: Sequence[Row], step_rows: Sequence[Row]) -> None:
        plans, self._step_rows = graph_plans(graphs, step_rows), step_rows
        self._plans = {plan["graph_id"]: plan for plan in plans}
        self._steps = {step["step_id"]: step for step in step_plans(step_rows, plans)}
        self._measured_ids: set[str | None] = set()  # ids of graphs and of steps
        self._by_trace: dict[Hashable, Comparison] = {}
        self.found: dict[Hashable, Comparison] = {}
        self.noise: dict[tuple[str, str], str | None] = {}

    def _comparison_for(
        self, key: Hashable, row: Row, basis: str, covers: str = "step"
    ) -> Comparison:
        """Return the comparison for `key`, and create it from `row` if it is new."""
        conditions: Row = {column: row.get(column) for column in _CONDITION_COLUMNS}
        name = hashlib.sha256(repr(key).encode()).hexdigest()[:10]
        conditions["model"] = model_of(row)
        new = Comparison(**conditions, id=name, basis=basis, covers=covers)
        return self.found.setdefault(key, new)

    def _plans_run_by(self, row: Row) -> list[Row]:
        return [self._plans[each] for each in row["graph_ids"] or () if each in self._plans]

    def add_measurements(self, measurements: Iterable[Row]) -> None:
        for conditions, rows in _runs(measurements).items():
            against = next((row["timed_against"] for row in rows if row["timed_against"]), PLAIN)
            times = [row["time_ratio"] for row in rows if row["status"] == "ok"]
            basis = MEMORY_ONLY if times and all(x is None for x in times) else MEASURED
            graphs = _graph_hashes(plan for row in rows for plan in self._plans_run_by(row))
            key = (conditions[1:], against, _model_version_key(rows), graphs, basis)
            comparison = self._comparison_for(key, rows[0], basis)
            comparison.timed_against = against
            self.noise[rows[0]["run_id"], comparison.id] = noise_in(rows)
            for row in rows:
                ran = self._plans_run_by(row)
                comparison.settings.append(measured_setting(row, ran, basis == MEASURED))
                self._measured_ids.update([*(row["graph_ids"] or ()), row["step_id"]])
                whole = self._steps.get(row["step_id"], ran[0] if len(ran) == 1 else None)
                # Predicted times are ratios to plain compile, and can only join others that are.
                if whole and against == PLAIN:
                    self._by_trace.setdefault(_trace_key(whole), comparison)

    def add_trainings(self, measured_steps: Sequence[Row]) -> None:
        """Add training runs, apart from measurements, as a script's step may hold more memory."""
        plans = {name: plan for name, plan in self._plans.items() if name not in self._measured_ids}
        for step, ran, whole, settings in trainings(measured_steps, plans, self._step_rows):
            row = step | _structure_of(ran[0])
            key = (
                model_of(row),
                *map(row.get, _CONDITION_COLUMNS),
                _graph_hashes(ran),
                IN_TRAINING,
            )
            comparison = self._comparison_for(key, row, IN_TRAINING)
            comparison.settings += settings
            self._measured_ids.update([step["step_id"], *settings[0].graph_ids])
            if whole:
                self._by_trace.setdefault(_trace_key(whole), comparison)

    def add_predictions(self) -> None:
        """Add the plans that were never measured, each to the comparison of the same trace."""
        graph_only_plans = [plan for plan in self._plans.values() if not plan["step_id"]]
        siblings = defaultdict(set)
        for plan in graph_only_plans:
            siblings[request_key_of(plan)].add(_trace_key(plan))
        unmeasured = [
            plan for plan in graph_only_plans if plan["graph_id"] not in self._measured_ids
        ]
        steps = (step for name, step in self._steps.items() if name not in self._measured_ids)
        unmeasured += [step | _structure_of(step) for step in steps]
        for plan in unmeasured:
            trace, is_part = _trace_key(plan), plan.get("is_part", False)
            if is_part is None:  # An older log does not say.
                is_part = len(siblings[request_key_of(plan)]) > 1
            if trace not in self._by_trace:
                covers = "step" if plan["step_id"] else "graph"
                self._by_trace[trace] = self._comparison_for(trace, plan, PREDICTED, covers)
                self._by_trace[trace].settings += [] if is_part else predicted_plain(plan)
            self._by_trace[trace].settings.append(predicted_setting(plan, is_part))


def _structure_of(plan: Row) -> Row:
    """Return the columns that give a plan's model, its dtype and its compiled blocks."""
    blocks = plan["blocks"]
    copied = {"outer_model": model_of(plan), "dtype": plan["dtype"], "blocks": blocks}
    return copied | {"per_block": bool(blocks) or None}


def _graph_hashes(plans: Iterable[Row]) -> tuple[str, ...]:
    return tuple(sorted({plan["graph_hash"] for plan in plans if plan["graph_hash"]}))


def _mark_the_outdated(found: Sequence[Comparison]) -> None:
    """Mark each comparison that a later one under the same conditions has replaced.

    A workload that could not be built is outdated by any later run of its model.
    """
    newest: dict[Hashable, Comparison] = {}
    for each in sorted(found, key=lambda comparison: comparison.updated, reverse=True):
        conditions = (each.basis, *(getattr(each, column) for column in _CONDITION_COLUMNS))
        latest, same = newest.setdefault(each.model, each), newest.setdefault(conditions, each)
        later = same if each.device else latest
        each.outdated = not {x.run_id for x in later.settings} & {x.run_id for x in each.settings}


def _runs(measurements: Iterable[Row]) -> dict[tuple[Hashable, ...], list[Row]]:
    runs = defaultdict(list)
    for row in newest_first(measurements):
        runs[tuple(row[column] for column in ("run_id", *_CONDITION_COLUMNS))].append(row)
    return runs


def _model_version_key(run: Sequence[Row]) -> str:
    """Return plain compile's peak to three digits, or the run's id if it has none.

    A model that was edited keeps its name, but that peak tells the versions apart.
    """
    peaks = [row["peak_bytes"] for row in run if row["solver"] == PLAIN and row["peak_bytes"]]
    return f"{peaks[0]:.3g}" if peaks else run[0]["run_id"]


def _trace_key(plan: Row) -> Hashable:
    """Return a key that is equal for plans of one graph, or of one step, at one size."""
    return tuple(plan.get(column) for column in _TRACE_COLUMNS)


def _newest_of_each(settings: Iterable[Setting]) -> Iterable[Setting]:
    """Keep only the newest of the settings that asked for the same thing.

    A measurement outranks a prediction. Among the ranks of one run, a miss outranks a fit.
    """
    kept: dict[Hashable, Setting] = {}
    for setting in sorted(settings, key=lambda x: (x.peak_measured, x.created), reverse=True):
        first = kept.setdefault(setting.asked, setting)
        is_same_run = first.run_id == setting.run_id
        if is_same_run and not first.peak_measured and first.fits and setting.fits is False:
            kept[setting.asked] = setting
        # After a measured miss, `tune` plans for less than the limit and measures again.
        if is_same_run and first.whole_step and first.fits and _is_measured_miss(setting):
            kept[setting.asked] = replace(first, planned_lower=True)
    return kept.values()


def _is_measured_miss(setting: Setting) -> bool:
    return setting.measured and setting.fits is False


def _solver_index(solver: str) -> int:
    return SOLVER_ORDER.index(solver) if solver in SOLVER_ORDER else len(SOLVER_ORDER)


def _table_order(setting: Setting) -> tuple[float, ...]:
    budget, limit = setting.activation_memory_budget or 0, setting.peak_memory or 0
    return not setting.peak_measured, _solver_index(setting.solver), -budget, -limit
