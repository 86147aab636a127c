"""Measure solvers and baselines on one workload, and log each result as it comes."""

from __future__ import annotations

import gc
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from datetime import datetime, timezone
from functools import partial

import torch

from compile_budget.backend import Backend
from compile_budget.codegen.compilers import require_cpp_compiler
from compile_budget.compat.dynamo import many_variants
from compile_budget.config.options import PEAK, Options
from compile_budget.device import device_at
from compile_budget.diagnostics.records import Record, record_of, tables_of
from compile_budget.diagnostics.reporting import publish
from compile_budget.ir.sizes import gradient_bytes
from compile_budget.log import Row
from compile_budget.log.schema import CHECKPOINT, EAGER, PLAIN
from compile_budget.partition.choice import Choice, Request, Retry
from compile_budget.partition.planner import Planner
from compile_budget.pipeline.caching import without_the_cache
from compile_budget.pipeline.plain import choose
from compile_budget.tools.bench.compiling import block_names, checkpointed, compiled, plain_backend
from compile_budget.tools.bench.gradients import GradientChecker
from compile_budget.tools.bench.measure import (
    Forward,
    RssSampler,
    step_peak,
    timed,
)
from compile_budget.tools.bench.rows import failure_row, label_of, logged, totals, workload_columns
from compile_budget.tools.bench.workloads import Workload
from compile_budget.verify.verdict import verdict_on


@dataclass(frozen=True)
class Sweep:
    """The settings that all set-ups of one `compare` run share."""

    options: Options  # gives the compiler and the log, which all set-ups share
    rounds: int  # timed steps for each set-up; at 0 nothing is timed
    announce: Callable[[str], None]  # reports progress
    checks_gradients: bool = True
    keep: Callable[[str, Forward], None] = lambda *_: None  # gets each set-up's label and model


@dataclass
class _PlanAhead:
    """A `choose` hook for the backend that also plans each graph for other set-ups.

    It chooses as the backend does, and compiles nothing for the others.
    """

    others: Sequence[Options]
    graphs: list[list[Record | Exception]] = field(default_factory=list)
    periods: list[tuple[float, float]] = field(
        default_factory=list
    )  # when each solve started and ended

    def __call__(self, planner: Planner, request: Request) -> Choice:
        start = time.perf_counter() - planner.shared_seconds
        choice = choose(planner, request)
        if request.retry == Retry():
            self.graphs.append([_plan_only(planner, request, options) for options in self.others])
        self.periods.append((start, time.perf_counter()))
        return choice


def _plan_only(planner: Planner, request: Request, options: Options) -> Record | Exception:
    """Return the log record of the graph's plan under `options`, or the planner's error."""
    request = replace(request, options=options)
    try:
        choice = choose(planner, request)
        return record_of(tables_of(choice, verdict_on(choice)), request, None)
    except Exception as error:  # It belongs to that set-up, not to the one being compiled.
        return error


@dataclass
class ComparisonRun:
    """The measurement of baselines and solvers on one workload.

    Its methods yield rows of `measurements` as they log them. A set-up that fails gets a row too.
    """

    sweep: Sweep
    workload: Workload
    _timed_against: tuple[str, Forward] | None = None
    _plain_peak: float = math.inf
    _planned_ahead: dict[int, list[Record | Exception]] = field(default_factory=dict)
    _measured_by_plans: dict[tuple[str, ...], tuple[Row, list[Record]]] = field(
        default_factory=dict
    )

    def __post_init__(self) -> None:
        self._checker = GradientChecker(self.workload, self.sweep.options.compiler)

    def run(self, setups: Sequence[Options]) -> Iterator[Row]:
        yield from self.baselines()
        yield from self.solvers(setups)

    def baselines(self) -> Iterator[Row]:
        """Measure plain compile, eager and checkpointing. Call this before `solvers`."""
        if self.sweep.options.compiler == "inductor" and device_at(self.workload.device).is_host:
            require_cpp_compiler()
        with many_variants():
            # Eager comes first as the reference for gradients, and plain compile as that for time.
            judge = self._checker.judge_eager if self.sweep.checks_gradients else dict
            eager = self._attempt({"solver": EAGER}, judge)
            yield self._logged(self._attempt({"solver": PLAIN}, self._measure_plain))
            if eager["status"] == "ok":
                eager = self._attempt(
                    eager, lambda: self._time_and_peak(EAGER, self.workload.model)
                )
            yield self._logged(eager)
            yield self._logged(self._attempt({"solver": CHECKPOINT}, self._measure_checkpointed))

    def solvers(self, setups: Sequence[Options]) -> Iterator[Row]:
        """Measure each set-up. One whose plans equal an earlier one's reuses its figures."""
        with many_variants():
            for index, options in enumerate(setups):
                asked = {
                    "solver": options.solver,
                    "activation_memory_budget": options.activation_memory_budget,
                    "peak_memory": options.peak_memory,
                }
                yield self._logged(self._attempt(asked, partial(self._measure, setups, index)))

    def _attempt(self, asked: Row, measure: Callable[[], Row]) -> Row:
        """Return `asked` with the columns that `measure` returns, or with its error."""
        self.sweep.announce(f"{self.workload.name}: {label_of(asked)}")
        try:
            return asked | {"status": "ok"} | measure()
        except Exception as error:  # It becomes the row's result, and the sweep goes on.
            failure = failure_row(error)
        self.workload.clear_gradients()
        gc.collect()
        return asked | failure

    def _logged(self, row: Row) -> Row:
        if row.get("peak_memory") and row.get("peak_bytes", 0) > row["peak_memory"]:
            row = row | {"fits": False}
        return logged(self.sweep.options, self.workload.name, row | workload_columns(self.workload))

    def _compiled_plainly(self, model: torch.nn.Module) -> Forward:
        return compiled(model, plain_backend(self.sweep.options.compiler))

    def _measure_plain(self) -> Row:
        row = self._compile_and_measure(PLAIN, self._compiled_plainly(self.workload.model))
        self._plain_peak = row["peak_bytes"]
        return row

    def _may_become_plain(self, options: Options, peak: int) -> bool:
        """Return whether compiling this set-up might choose plain compile's own graphs.

        Only a real compile weighs the peak solver's plan against them.
        """
        is_rival = self._plain_peak <= max(options.peak_memory or 0, peak)
        return options.solver == PEAK and is_rival and peak != self._plain_peak

    def _measure_checkpointed(self) -> Row:
        model = checkpointed(self.workload.model)
        if model is None:
            return {"status": "skipped", "error": "The model has no list of blocks to checkpoint."}
        row = self._compile_and_measure(CHECKPOINT, self._compiled_plainly(model))
        return row | {"blocks": block_names(model)}

    def _measure(self, setups: Sequence[Options], index: int) -> Row:
        """Return the figures of `setups[index]`, and compile it only if its plans are new."""
        options = setups[index]
        records = []
        for record in self._planned_ahead.get(index, ()):
            if isinstance(record, Exception):
                raise record
            records.append(record)
        # Under a limit, several graphs get further plans while they run.
        is_final = len(records) == 1 or (records and not options.peak_memory)
        same_plan = self._measured_by_plans.get(_plan_hashes(records)) if is_final else None
        if same_plan and not self._may_become_plain(options, same_plan[0]["peak_bytes"]):
            row, originals = same_plan
            records = list(map(_with_memory_of, records, originals))
            limit = options.peak_memory or math.inf
            # A plan whose code turned out too large is planned again, so it needs its own compile.
            if all(
                _graph_row(r)["predicted_peak_bytes"] <= limit or not _graph_row(r)["fits"]
                for r in records
            ):
                for record in records:
                    publish(
                        record,
                        options,
                        not (_graph_row(record)["fits"] or _graph_row(record)["note"]),
                        gradient_bytes(self.workload.model.parameters()),
                    )
                compile_only = ("compile_seconds", "compile_rss_bytes", "solve_rss_bytes")
                return row | dict.fromkeys(compile_only) | totals(records)

        # The first compile also plans the later set-ups, to find those that share a plan.
        later = [i for i in range(index + 1, len(setups)) if i not in self._planned_ahead]
        later = [i for i in later if setups[i].is_unbudgeted == options.is_unbudgeted]
        ahead = _PlanAhead([setups[i] for i in later])
        backend, label = Backend(options, choose=ahead), label_of(vars(options))
        with without_the_cache() if later else nullcontext():
            row = self._compile_and_measure(
                label, compiled(self.workload.model, backend), ahead.periods
            )
        row |= totals(backend.records)
        if failed := [_graph_row(r) for r in backend.records if "plan_hash" not in _graph_row(r)]:
            return row | {"status": "failed", "error": failed[0]["note"]}
        for position, other in enumerate(later):
            self._planned_ahead[other] = [graph[position] for graph in ahead.graphs]
        self._measured_by_plans[_plan_hashes(backend.records)] = (
            row | {"same_plan_as": label},
            backend.records,
        )
        return row

    def _compile_and_measure(
        self, name: str, forward: Forward, periods: Sequence[tuple[float, float]] = ()
    ) -> Row:
        if not self.sweep.checks_gradients:
            self.workload.clear_gradients()
            self.workload.step(forward)
            return self._time_and_peak(name, forward)
        start = time.perf_counter()
        with RssSampler() as resident:
            result = self._checker.check.run(forward)
        seconds = time.perf_counter() - start
        return {
            "compile_seconds": seconds,
            "compile_rss_bytes": resident.peak(),
            "solve_rss_bytes": max((resident.peak_during(*p) for p in periods), default=None),
            **self._checker.judge(name, forward, result),
            **self._time_and_peak(name, forward),
        }

    def _time_and_peak(self, name: str, forward: Forward) -> Row:
        """Measure the peak and the time. The first set-up to be timed becomes the reference."""
        self.workload.step(forward)  # One-off allocations and autotuning are not part of a step.
        peak = step_peak(self.workload, forward)
        self.sweep.keep(name, forward)
        if not self.sweep.rounds:
            return {"peak_bytes": peak}
        against, reference = self._timed_against or (name, forward)
        forwards = {against: reference, name: forward}
        timing = timed(self.workload, forwards, self.sweep.rounds)
        self._timed_against = against, reference
        return {"peak_bytes": peak, "timed_against": against, **timing.columns(name, against)}


def _graph_row(record: Record) -> Row:
    return record["graphs"][0]


def _with_memory_of(planned: Record, original: Record) -> Record:
    """Return a simulated plan's record with the memory counted in an equal, compiled plan."""
    graph_id = {"graph_id": _graph_row(planned)["graph_id"]}
    counted = {
        key: _graph_row(original)[key] for key in ("predicted_peak_bytes", "checked_against_code")
    }
    tables = {
        table: [row | graph_id for row in original[table]] for table in ("timelines", "peaks")
    }
    return (
        planned
        | tables
        | {"graphs": [_graph_row(planned) | counted | {"created": datetime.now(timezone.utc)}]}
    )


def _plan_hashes(records: Sequence[Record]) -> tuple[str, ...]:
    return tuple(_graph_row(record)["plan_hash"] for record in records)
