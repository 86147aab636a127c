"""Compile one more plan for a plan table, and add it to the table as a runner."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from compile_budget.capture.frame import Capture
from compile_budget.capture.signature import paired, symbols_in
from compile_budget.codegen.compilers import replays
from compile_budget.config.options import LARGEST_LIMIT
from compile_budget.diagnostics import messages
from compile_budget.diagnostics.records import Record, failure_record, record_of
from compile_budget.diagnostics.reporting import (
    complain,
    report,
    report_evaluation,
    warn_of_idle_settings,
)
from compile_budget.ir.formulas import Size
from compile_budget.ir.hazards import Hazard
from compile_budget.log.appending import append
from compile_budget.partition.choice import Choice, Request
from compile_budget.partition.planner import Planner
from compile_budget.pipeline import plain
from compile_budget.pipeline.attempts import Attempt, compile_until_it_fits
from compile_budget.pipeline.partitioner import Choose
from compile_budget.planning.footprint import Footprint
from compile_budget.planning.quotas import Quota
from compile_budget.step.plan_table import PLAN_SIZE_RATIO, FixedPlan, PlanTable, Runner
from compile_budget.step.recompute import Replay
from compile_budget.verify.prediction import Alternatives, Caller, Prediction, alternatives_of

logger = logging.getLogger(__name__)
# Chooses what to compile: one of the alternatives, bounds within which the fastest plan is taken,
# or None for the lowest-memory plan.
Pick = Callable[[Alternatives], Prediction | Footprint | None]
EXACT = "exact"  # starts the key of a plan that is for one exact size and room
# A replay starts from the forward's inputs and random state, so these do not prevent one.
_REPLAYABLE_HAZARDS = frozenset([Hazard.RANDOM, Hazard.DATA_DEPENDENT])
# Rough seconds for a compile and for each op of its graph, with the build of the kernels. They only
# decide when a faster plan is worth compiling: higher figures make it wait longer.
_COMPILE_SECONDS = {"inductor": (5.0, 0.08), "eager": (0.5, 0.02)}


def compile_seconds(table: PlanTable) -> float:
    """Estimate how long one more plan of the table takes to compile.

    A measured time would make each run of a script decide differently.
    """
    assert table.trace is not None
    fixed, for_an_op = _COMPILE_SECONDS[table.options.compiler]
    return fixed + for_an_op * len(table.trace.module.graph.nodes)


def compile_for_its_limit(
    table: PlanTable, inputs: Sequence[Any], capture: Capture, choose: Choose
) -> Runner:
    """Compile the plan that a memory budget, a `peak_memory` or the graph's quota asks for.

    Add it to the table as the table's `FixedPlan`, and return its runner.
    """
    assert table.trace is not None
    trace, options, step = table.trace, table.options, table.step
    declared = symbols_in([size] for size, _ in capture.declared_sizes)
    planned_for = "declared maximum" if symbols_in(capture.sizes.values()) & declared else None
    planned_for = planned_for or ("first batch" if trace.is_dynamic else "static shapes")
    request = Request(options, capture, sizes=capture.declared_sizes, planned_for=planned_for)
    if quota := step and step.quota_for(capture.signature):
        sizes = paired(capture.sizes.values(), quota.signature.shapes)
        request = Request(options, capture, quota, sizes=sizes, planned_for="planned step")
        request = replace(request, step_id=step.step_id, step_fits=step.fits)
    size = trace.size_for(request.sizes)
    request = replace(request, size=size if options.peak_memory else None)
    with trace.resumed(size):
        best = compile_until_it_fits(trace.module, inputs, request, choose)
        record = _report(table, request, best)
    runner = _add_runner(table, request, best, record)
    most_calls = request.quota.most_live if request.quota else 1
    counted = best.verdict or best.evaluated
    reported = (counted.peak if counted else 0) if request.step_fits else math.inf
    runner.is_lowest |= not request.step_fits
    table.fixed_plan = FixedPlan(runner, size, request.step_id or table, most_calls, reported)
    return runner


def _report(table: PlanTable, request: Request, best: Attempt) -> Record:
    if best.failure:
        note = messages.fell_back(best.failure)
        append(request.options.log_dir, record := failure_record(request, table.device.place, note))
        complain(request.options, request.name, note)
        return record
    if best.verdict:
        return report(request, best.verdict, best.tables, best.warnings)
    if best.evaluated:
        report_evaluation(request, best.evaluated, best.tables, best.warnings)
    return {}


def compile_a_row(
    table: PlanTable,
    size: Size,
    room: int,
    pick: Pick | None,
    step_id: str | None,
    key: str,
    solvers: Sequence[str] = (),
    inputs: Sequence[Any] | None = None,
) -> Record:
    """Compile the plan that `pick` chooses, add it to the table, and return its log record.

    Without `pick` it is the lowest-memory plan. `key` says what the plan is for. The cache serves
    it for any size near this one, so that a restart on other batches generates no code. A plan
    whose key starts with `EXACT` is for this very size and room, and is recompiled until it fits.
    """
    assert table.trace is not None
    trace, options = table.trace, table.options.limited_to(min(max(room, 1), LARGEST_LIMIT))
    request = Request(
        replace(options, host_memory=0) if table.is_block else options,
        trace.capture,
        is_lowest_memory=pick is None,
        solvers=solvers or [options.solver],
        sizes=trace.symbols_at(size),
        planned_for="this batch" if trace.is_dynamic else "static shapes",
        step_id=step_id,
        why_one_stage="a block hands its gradients over when it ends" if table.is_block else None,
        size=size,
        is_for_a_table=True,
        cache_keys=[f"{size} {key}"]
        if key.startswith(EXACT)
        else _cache_keys(table, size, room, key),
        is_one_attempt=not key.startswith(EXACT),
    )
    with trace.resumed(size):
        choose = _chooser_for(table, pick) if pick else plain.choose
        best = compile_until_it_fits(trace.module, inputs or trace.inputs, request, choose)
        record = _record_of(table, request, best)
    _add_runner(table, request, best, record)
    return record


def _cache_keys(table: PlanTable, size: Size, room: int, key: str) -> list[str]:
    """Return the cache keys of the sizes and rooms that are near enough, the nearest first."""
    own, reach = round(math.log2(size.elements)), round(math.log2(PLAN_SIZE_RATIO))
    classes = sorted(range(own - reach, own + reach + 1), key=lambda each: abs(each - own))
    # A room near the middle between two powers of two looks under both.
    rooms = sorted({round(math.log2(max(room, 1)) + x) for x in (0, -0.25, 0.25)})
    rooms.sort(key=lambda each: abs(each - math.log2(max(room, 1))))
    return [f"{key} {table.retraces} {len(table.plans)} {x} {y}" for x in classes for y in rooms]


def _chooser_for(table: PlanTable, pick: Pick) -> Choose:
    """Return a partitioner callback that applies `pick`.

    The alternatives are known only inside the compile, and tracing again would take seconds.
    """

    def choose(planner: Planner, request: Request) -> Choice:
        solver, caller = request.options.solver, table.caller
        alternatives = alternatives_of(planner.candidates(solver), request)
        picked = pick(alternatives)
        if picked is None:
            request = replace(request, is_lowest_memory=True)
        elif isinstance(picked, Footprint):
            request = replace(request, quota=_quota(table, alternatives, caller, picked))
        else:
            bounds = picked.footprint(picked.planned, caller)
            is_plain = picked is alternatives.for_caller(caller)[0][1][0]
            bounds = Footprint(*[LARGEST_LIMIT] * 4) if is_plain else bounds
            quota = _quota(table, alternatives, caller, bounds)
            request = replace(request, quota=quota, plan=None if is_plain else picked.plan)
        return replace(plain.choose(planner, request), alternatives={solver: alternatives})

    return choose


def _quota(
    table: PlanTable, alternatives: Alternatives, caller: Caller, bounds: Footprint
) -> Quota:
    assert table.trace is not None
    capture, given = table.trace.capture, alternatives.given_bytes(caller)
    return Quota(capture.signature, bounds, given, 1, caller.held, capture.by_rank(caller.freed))


def _record_of(table: PlanTable, request: Request, best: Attempt) -> Record:
    """Return the log record of a compile for a table.

    A failure only warns: what cannot be planned or counted is measured, like code outside.
    """
    if best.failure:
        note = messages.fell_back(best.failure)
        logger.warning("%s: %s", request.name, note)
        return failure_record(request, table.device.place, note)
    if not best.tables:
        return {}
    main = "graphs" if best.verdict else "evaluations"
    asked = {"fits": True, "peak_memory": request.options.peak_memory}
    asked |= {"host_memory": table.options.host_memory or None}
    record = record_of(
        best.tables | {main: [best.tables[main][0] | asked]}, request, None, best.warnings
    )
    is_first_plan = best.verdict and not (table.plans or table.is_block)
    return warn_of_idle_settings(request, best.verdict, record) if is_first_plan else record  # type: ignore[arg-type]


def _add_runner(table: PlanTable, request: Request, best: Attempt, record: Record) -> Runner:
    outcome, counted = best.outcome, best.verdict or best.evaluated
    is_lowest = (
        best.evaluated.is_lowest if best.evaluated else bool(outcome and outcome.is_lowest_memory)
    )
    is_lowest |= bool(counted and not counted.fits and not request.is_for_a_table)
    rows = record.get("graphs") or record.get("evaluations") or [{}]
    runner = Runner(
        outcome and outcome.own,
        best.compiled,
        _replay_of(table, best),
        graph_id=rows[0].get("graph_id"),
        outcome=outcome,
        is_lowest=is_lowest,
    )
    table.can_compile &= outcome is not None
    table.alternatives |= outcome.alternatives if outcome else {}
    table.records[:] = [record] if "graphs" in record else []
    table.add(runner)
    return runner


def _replay_of(table: PlanTable, best: Attempt) -> Replay | None:
    """Return how the compiled plan may run a second time, or None if it must not."""
    options = table.options
    if options.save or replays(options) or not best.outcome:
        return None
    if table.is_block:
        return table.replay and table.replay._replace(stops_early=False)
    is_repeatable = best.outcome.hazards <= _REPLAYABLE_HAZARDS and not best.outcome.changes_inputs
    return Replay() if is_repeatable else None
