"""Measure solvers and baselines on one workload, and log each result as it comes."""

from __future__ import annotations

import gc
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timezone
from functools import partial
from pathlib import Path

import numpy as np
import torch

from compile_budget.aot.compilers import require_cpp_compiler
from compile_budget.aot.dynamo import many_variants
from compile_budget.aot.records import Record, device_label
from compile_budget.backend import Backend, publish
from compile_budget.bench.checkpointing import checkpointed
from compile_budget.bench.gradients import GradientCheck, Outcome, worst_difference
from compile_budget.bench.measure import (
    Forward,
    ResidentMemory,
    interleaved_seconds,
    quartiles,
    step_peak,
)
from compile_budget.bench.workloads import Workload
from compile_budget.log.queries import limit_label
from compile_budget.log.schema import BASELINES, CHECKPOINT, EAGER, PLAIN, Row
from compile_budget.log.writer import append
from compile_budget.options import Options


@dataclass(frozen=True)
class Sweep:
    run_id: str
    compiler: str
    rounds: int
    log_dir: Path
    announce: Callable[[str], None]


@dataclass
class _Reference:
    name: str
    outcome: Outcome
    tolerance: float


@dataclass
class Comparison:
    sweep: Sweep
    workload: Workload
    _reference: _Reference | None = None
    _timed_against: tuple[str, Forward] | None = None
    _planned: dict[int, list[Record | Exception]] = field(default_factory=dict)
    _measured: dict[tuple[str, ...], tuple[Row, list[Record]]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._check = GradientCheck(self.workload)

    def run(self, setups: Sequence[Options]) -> Iterator[Row]:
        if self.sweep.compiler == "inductor" and self.workload.device.type == "cpu":
            require_cpp_compiler()
        with many_variants():
            # Eager comes first as the reference for gradients, and plain compile as that for time.
            eager = self._attempt({"solver": EAGER}, self._check_eager)
            yield self._logged(self._attempt({"solver": PLAIN}, self._measure_plain))
            if eager["status"] == "ok":
                eager = self._attempt(
                    eager, lambda: self._time_and_peak(EAGER, self.workload.model)
                )
            yield self._logged(eager)
            yield self._logged(self._attempt({"solver": CHECKPOINT}, self._measure_checkpointed))
            for index, options in enumerate(setups):
                asked = {
                    "solver": options.solver,
                    "activation_memory_budget": options.activation_memory_budget,
                    "peak_memory": options.peak_memory,
                }
                yield self._logged(self._attempt(asked, partial(self._measure, setups, index)))

    def _attempt(self, asked: Row, measure: Callable[[], Row]) -> Row:
        self.sweep.announce(f"{self.workload.name}: {label_of(asked)}")
        try:
            return asked | {"status": "ok"} | measure()
        except Exception as error:  # It becomes the row's result, and the sweep goes on.
            failure = failure_row(error)
        self.workload.clear_gradients()
        gc.collect()
        return asked | failure

    def _logged(self, row: Row) -> Row:
        workload = self.workload
        dtype = next(workload.model.parameters()).dtype
        return logged(
            self.sweep,
            workload.name,
            row
            | {"device": device_label(workload.device), "shapes": workload.shapes}
            | {"dtype": str(dtype).removeprefix("torch.")},
        )

    def _check_eager(self) -> Row:
        outcome = self._check.run(self.workload.model)
        # Inductor draws other random numbers than eager, so plain compile must be the reference.
        if outcome.drew_random_numbers and self.sweep.compiler == "inductor":
            return {"gradient_check": "not comparable"}
        return self._judge(EAGER, self.workload.model, outcome)

    def _compiled_plainly(self, model: torch.nn.Module) -> Forward:
        backend = "inductor" if self.sweep.compiler == "inductor" else "aot_eager"
        return torch.compile(model, backend=backend, dynamic=False)

    def _measure_plain(self) -> Row:
        return self._compile_and_measure(PLAIN, self._compiled_plainly(self.workload.model))

    def _measure_checkpointed(self) -> Row:
        twin = checkpointed(self.workload.model)
        if twin is None:
            return {"status": "skipped", "error": "The model has no list of blocks to checkpoint."}
        return self._compile_and_measure(CHECKPOINT, self._compiled_plainly(twin))

    def _measure(self, setups: Sequence[Options], index: int) -> Row:
        options = setups[index]
        records = []
        for record in self._planned.get(index, ()):
            if isinstance(record, Exception):
                raise record
            records.append(record)
        is_plain = options.activation_memory_budget == 1
        if records and (twin := self._measured.get(_fingerprint(records))):
            row, compiled = twin
            records = list(map(_with_memory_of, records, compiled))
            limit = options.peak_memory or math.inf
            # A plan whose code turned out too large is planned again, so it needs its own compile.
            if all(
                _graph(r)["predicted_peak_bytes"] <= limit or not _graph(r)["fits"] for r in records
            ):
                for record in records:
                    publish(record, options)
                compile_only = ("compile_seconds", "compile_rss_bytes", "solve_rss_bytes")
                return row | dict.fromkeys(compile_only) | _totals(records)

        # The first compile also plans the set-ups after it, which shows the ones that agree.
        later = [i for i in range(index + 1, len(setups)) if i not in self._planned]
        later = [i for i in later if is_plain == (setups[i].activation_memory_budget == 1)]
        backend = Backend(options, self.sweep.run_id, [setups[i] for i in later])
        forward = torch.compile(self.workload.model, backend=backend, dynamic=False)
        label = label_of(vars(options))
        row = self._compile_and_measure(label, forward, backend) | _totals(backend.records)
        for place, other in enumerate(later):
            self._planned[other] = [graph[place] for graph in backend.alternative_records]
        self._measured[_fingerprint(backend.records)] = (
            row | {"same_plan_as": label},
            backend.records,
        )
        return row

    def _compile_and_measure(
        self, name: str, forward: Forward, backend: Backend | None = None
    ) -> Row:
        start = time.perf_counter()
        with ResidentMemory() as resident:
            outcome = self._check.run(forward)
        seconds = time.perf_counter() - start
        periods = backend.solving_periods if backend else []
        return {
            "compile_seconds": seconds,
            "compile_rss_bytes": resident.peak(),
            "solve_rss_bytes": max((resident.peak_during(*p) for p in periods), default=None),
            **self._judge(name, forward, outcome),
            **self._time_and_peak(name, forward),
        }

    def _judge(self, name: str, forward: Forward, outcome: Outcome) -> Row:
        if self._reference is None:
            if name not in BASELINES:
                return {"gradient_check": "no reference"}
            self._reference = _Reference(name, outcome, self._check.tolerance(forward, outcome))
            return {"gradient_check": "reference"}
        error, tensor = worst_difference(outcome, self._reference.outcome)
        if error <= self._reference.tolerance:
            return {"gradient_check": "ok", "gradient_error": error}
        message = f"{tensor} differs from {self._reference.name}'s by {error:.2g} of its norm."
        return {"gradient_check": "mismatch", "gradient_error": error, "error": message}

    def _time_and_peak(self, name: str, forward: Forward) -> Row:
        self.workload.step(forward)  # One-off allocations and autotuning are not part of a step.
        peak = step_peak(self.workload, forward)
        against, reference = self._timed_against or (name, forward)
        forwards = {against: reference, name: forward}
        seconds = interleaved_seconds(self.workload, forwards, self.sweep.rounds)
        self._timed_against = against, reference
        return {
            "peak_bytes": peak,
            "timed_against": against,
            "rounds": self.sweep.rounds,
            **quartiles("step_seconds", seconds[name]),
            **quartiles("time_ratio", np.divide(seconds[name], seconds[against])),
        }


def label_of(row: Row) -> str:
    limit = limit_label(row.get("activation_memory_budget"), row.get("peak_memory"))
    return f"{row['solver']} {limit}".strip()


def failure_row(error: Exception) -> Row:
    is_memory = isinstance(error, (MemoryError, torch.OutOfMemoryError))
    is_memory = is_memory or "can't allocate memory" in str(error)
    cause = getattr(error, "inner_exception", error)
    return {
        "status": "out_of_memory" if is_memory else "failed",
        "error": f"{type(cause).__name__}: {cause}",
    }


def logged(sweep: Sweep, model: str, row: Row) -> Row:
    row = row | {
        "run_id": sweep.run_id,
        "created": datetime.now(timezone.utc),
        "model": model,
        "compiler": sweep.compiler,
        "torch_version": str(torch.__version__),
        "threads": torch.get_num_threads(),
    }
    append(sweep.log_dir, {"measurements": [row]})
    return row


def _graph(record: Record) -> Row:
    return record["graphs"][0]


def _with_memory_of(planned: Record, compiled: Record) -> Record:
    """A plan that was only simulated takes over what was read from its twin's generated code."""
    graph_id = {"graph_id": _graph(planned)["graph_id"]}
    read = {key: _graph(compiled)[key] for key in ("predicted_peak_bytes", "checked_against_code")}
    tables = {
        table: [row | graph_id for row in compiled[table]] for table in ("timelines", "peaks")
    }
    return planned | tables | {"graphs": [_graph(planned) | read]}


def _fingerprint(records: Sequence[Record]) -> tuple[str, ...]:
    return tuple(_graph(record)["plan_hash"] for record in records)


def _totals(records: Sequence[Record]) -> Row:
    """With several graphs, no one prediction describes the step."""
    graphs = [_graph(record) for record in records]
    sums = ("saved_bytes", "recomputed_flops", "plan_seconds")
    return {column: sum(graph[column] for graph in graphs) for column in sums} | {
        "graph_ids": [graph["graph_id"] for graph in graphs],
        "predicted_peak_bytes": graphs[0]["predicted_peak_bytes"] if len(graphs) == 1 else None,
        "fits": all(graph["fits"] for graph in graphs),
    }
