"""Apply one `peak_memory` to a whole step: record the step once, and give each graph a quota."""

from __future__ import annotations

import gc
import logging
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from compile_budget.config.options import Options, checked
from compile_budget.device import device_at
from compile_budget.device.census import census, parameters_among
from compile_budget.device.meter import HOST, gpus, is_profiled
from compile_budget.diagnostics import messages
from compile_budget.diagnostics.records import step_row
from compile_budget.errors import BudgetError, UsageError
from compile_budget.ir.sizes import gradient_bytes
from compile_budget.log import Row, new_id
from compile_budget.log.appending import append
from compile_budget.planning.footprint import Footprint, footprint_of
from compile_budget.planning.quotas import Quota, StepLimit
from compile_budget.planning.spread import Intervals, spread
from compile_budget.state import state
from compile_budget.step import profile as profiles
from compile_budget.step.controller import controller_of
from compile_budget.step.limits import room_under
from compile_budget.step.micro_batch import GraphCall, MicroBatch, Room
from compile_budget.step.offers import offers_of
from compile_budget.step.optimizers import local_shard
from compile_budget.step.plan_table import PlanTable
from compile_budget.step.problem import Problem
from compile_budget.step.profile import Profile
from compile_budget.step.recorder import Recorder

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class StepPlan:
    """The result of `plan_step`: what the step returned, and whether later steps will fit."""

    result: Any
    fits: bool
    predicted_peak_bytes: int
    calls: tuple[int, ...]  # how often each graph that trains was called


@dataclass(frozen=True)
class Spread:
    """One division of a limit among a step's graphs, with its entry for the log's `steps`."""

    limit: StepLimit
    row: Row
    digest: str = ""  # equal for equal plans


def plan_step(step: Callable[[], Any], peak_memory: Any) -> StepPlan:
    """Run `step` once, and divide `peak_memory` among its graphs for all later steps.

    With None, the limit is the one that the graphs were compiled with.
    """
    if not callable(step):
        raise UsageError(
            "plan_step needs a function with no arguments that runs forward and backward, such as "
            f"lambda: train_step(batch). It got a {type(step).__name__}."
        )
    limit = None if peak_memory is None else checked("peak_memory", peak_memory)
    result = record(profile := Profile(limit), step)
    calls = calls_in(profile)
    tables = [*dict.fromkeys(call.table for call in calls)]
    options = [table.options for table in tables]
    owners = [owner for each in profile.owners.values() for owner in each]
    if limit is None and all(each.device_memory for each in options):
        # That limit stays in charge of later steps, as it also follows the batch.
        limit, owners = room_under(options[0], tables[0].device), []
    found = spread_over(profile, limit or _limit_in(options))
    for owner in owners:
        state.planned_steps[owner] = (options, found.limit)

    misses = []
    if not found.limit.fits:
        models = (owner for owner in owners if isinstance(owner, nn.Module))
        trained = gradient_bytes(parameter for model in models for parameter in model.parameters())
        regions = [row for x in tables for each in x.records for row in each["left_whole"]]
        regions.sort(key=lambda row: -row["bytes"])
        misses.append(messages.step_miss(found.row, trained, regions))
    append(options[0].log_dir, {"steps": [found.row | {"warnings": misses}]})
    logger.info("%s", messages.step_summary(found.row))
    for message in misses:
        if any(each.on_miss == "error" for each in options):
            raise BudgetError(message)
        logger.warning("%s", message)
    counts = Counter(call.table.kind for call in calls if call.table.trains)
    return StepPlan(
        result, found.limit.fits, found.row["predicted_peak_bytes"], (*counts.values(),)
    )


def record(profile: Profile, step: Callable[[], Any]) -> Any:
    """Run the step with lowest-memory plans, measure it into `profile`, and return its result."""
    if profiles.current.get() is not None:
        raise UsageError("plan_step is already running. Call it once, around the whole step.")
    if is_profiled() and not state.recorder:
        raise UsageError("Memory cannot be measured under a profiler. Start the profiler later.")
    torch.compiler.reset()
    devices = [device_at(x) for x in (HOST, *(gpus() if torch.cuda.is_initialized() else ()))]
    for device in devices:
        controller_of(device).finish()
    gc.collect()  # Garbage that is freed during the step would hide what the step allocates.
    trained = [x for x in parameters_among(census()) if x.is_leaf and x.requires_grad]

    def gradients() -> list[torch.Tensor]:
        return [local_shard(x.grad) for x in trained if x.grad is not None]

    with ExitStack() as stack:
        stack.callback(profiles.current.reset, profiles.current.set(profile))
        for device in devices:
            profile.recorders[device.place] = Recorder(device, gradients, resets_statistics=True)
            stack.callback(profile.recorders[device.place].close)
            stack.callback(controller_of(device).finish)

        @stack.callback
        def drop_the_compiled_graphs() -> None:
            if not any(x.is_block for x in profile.owners):
                torch.compiler.reset()

        result = step()
    trained.clear()
    _require_a_training_step(profile)
    for measurement in profile.measurements:
        if measurement.batch.calls:
            measurement.learn(is_provisional=False)
    return result


def calls_in(profile: Profile) -> list[GraphCall]:
    return [call for each in profile.measurements for call in each.batch.calls]


def _require_a_training_step(profile: Profile) -> None:
    if unknown := {table.device.place for table in profile.owners} - profile.recorders.keys():
        raise UsageError(
            f"Cannot measure memory on {unknown.pop()}. A whole step can be planned on a CPU or "
            "on CUDA, once the model has been moved there."
        )
    if not any(call.table.trains for call in calls_in(profile)):
        raise UsageError(
            "The step ran no compiled graph that can be planned. Compile the model, or its blocks, "
            'with backend="budgeted" or under compile_budget.enable(), and leave gradients on.'
        )
    if not any(each.batch.backward_has_begun for each in profile.measurements):
        raise UsageError("The step ran no backward. Call loss.backward() inside it.")
    if why_failed := next(
        filter(None, (x.recorder.why_failed for x in profile.measurements)), None
    ):
        raise UsageError(f"The step could not be measured, as {why_failed}.")


def _limit_in(options: Sequence[Options]) -> int:
    limits = {each.peak_memory for each in options}
    if len(limits) > 1 or (limit := limits.pop()) is None:
        raise UsageError(
            "The step's graphs were not compiled with one peak_memory. "
            'Pass the limit: plan_step(step, peak_memory="6GiB").'
        )
    return limit


def spread_over(
    profile: Profile, limit: int, solver: str | None = None, margin: int = 0, growth: float = 1.0
) -> Spread:
    """Divide `limit` among the recorded graphs. Each device gets the whole limit.

    Plans aim `margin` bytes under it. The figures are for a batch `growth` times as large as the
    recorded one.
    """
    calls = calls_in(profile)
    first = next(call.table for call in calls if call.table.trains)
    parts = []
    for device in dict.fromkeys(call.table.device for call in calls):
        batches = [x.batch for x in profile.measurements if x.batch.calls]
        own = [x for x in batches if x.calls[0].table.device is device]
        problems = [_problem_of(batch, limit - margin, growth) for batch in own]
        has_blocks = any(call.table.is_block for each in problems for call in each.calls)
        parts.append(
            _choose_rows(problems)
            if has_blocks
            else _assign_quotas(problems, limit - margin, solver)
        )
    highest = max(parts, key=lambda part: part.peak)
    quotas = tuple(quota for part in parts for quota in part.quotas)
    step_id = new_id() if solver else profile.step_id
    step = StepLimit(step_id, limit, highest.peak <= limit, quotas)
    seconds, plain_seconds = (
        sum(getattr(x, name) for x in parts) for name in ("seconds", "plain_seconds")
    )
    options = replace(first.options.limited_to(limit), solver=solver or first.options.solver)
    capture = first.trace and first.trace.capture
    row = step_row(first.name, options, highest.table.device.place, step.step_id) | {
        "outer_model": first.name,
        "dtype": capture and capture.dtype,
        "blocks": (capture and capture.blocks) or None,
        "fits": step.fits,
        "predicted_peak_bytes": highest.peak,
        "plain_peak_bytes": highest.plain_peak,
        "estimated_seconds": seconds,
        "recompute_seconds": max(seconds - plain_seconds, 0.0),
        "graphs": len({call.table.kind for call in calls if call.table.trains}),
        "calls": sum(call.table.trains for call in calls),
    }
    return Spread(step, row, " ".join(part.digest for part in parts))


@dataclass
class _DeviceStep:
    """The predicted peak, time and quotas of the part of a step that runs on one device."""

    table: PlanTable
    peak: int = 0
    plain_peak: int = 0
    seconds: float = 0.0
    plain_seconds: float = 0.0
    quotas: Sequence[Quota] = ()
    digest: str = ""


def _problem_of(batch: MicroBatch, limit: int, growth: float) -> Problem:
    room = limit - batch.gradients
    options = batch.options.limited_to(max(limit, 1))
    batch = replace(batch, options=options, step_id="planned", room=Room(room, room))
    return replace(Problem(batch, batch.calls).scaled(growth), is_hypothetical=growth != 1)


def _choose_rows(problems: Sequence[Problem]) -> _DeviceStep:
    """Predict a step with adopted blocks. They get new rows for each batch, and so no quotas."""
    part = _DeviceStep(problems[0].calls[0].table)
    for problem in problems:
        roomy = replace(problem, batch=replace(problem.batch, room=Room(1 << 60, 1 << 60)))
        found, plain, before = problem.solve(), roomy.solve(), problem.batch.gradients
        part.peak, part.seconds = max(part.peak, found.peak + before), part.seconds + found.seconds
        part.plain_peak = max(part.plain_peak, plain.peak + before)
        part.plain_seconds += plain.seconds
    return part


def _assign_quotas(problems: Sequence[Problem], limit: int, solver: str | None) -> _DeviceStep:
    """Pick one plan for each kind of graph under the limit, and turn the picks into quotas."""
    calls = [call for problem in problems for call in problem.calls]
    tables = {call.table for call in calls}
    known = {x: y for x in tables if (y := x.alternatives.get(solver or x.options.solver))}
    offers = offers_of(calls, known, problems[0].is_hypothetical)
    places: dict[Hashable, int] = {kind: place for place, kind in enumerate(offers)}
    found = [(x.intervals(places), x.batch.gradients) for x in problems]
    bases = np.concatenate([each.base + gradients for each, gradients in found])
    intervals = Intervals(bases, np.concatenate([each.uses for each, _ in found]))
    allotted = spread(intervals, [own for _, own in offers.values()], limit)
    part, taken, plain, quotas = _DeviceStep(calls[0].table), [], [], []
    for (largest, own), bounds in zip(offers.values(), allotted, strict=True):
        table, size, caller = largest.table, largest.size, largest.table.caller
        best = min((x for x in own if x.footprint.within(bounds)), key=lambda offer: offer.seconds)
        used, seconds, (unstaged, plain_seconds) = best.footprint, best.seconds, own[0]
        if (alternatives := known.get(table)) and table.trace:
            capture, given = table.trace.capture, alternatives.given_bytes(caller)
            used = Footprint(*map(min, bounds, map(max, used, unstaged)))
            if size == alternatives.planned:
                plan = alternatives.within(bounds, caller).plan
                seconds = (
                    own[0].seconds * plan.seconds / alternatives.predictions(caller)[0].plan.seconds
                )
                # A backward gets no more stages than its bound needs, and so may take all of that.
                used, at_once = (footprint_of(x, given) for x in (plan, plan.in_stages(())))
                used = used._replace(
                    backward_freeing=max(
                        used.backward_freeing,
                        min(at_once.backward_freeing, bounds.backward_freeing),
                    )
                )
                part.digest += plan.digest
                if (outcome := table.plans[0].outcome) and outcome.stock and outcome.plain:
                    unstaged = footprint_of(outcome.stock, given)
                    plain_seconds *= outcome.stock.seconds / outcome.plain.plan.seconds
            most = max(sum(x.table.kind == table.kind for x in each.calls) for each in problems)
            given = given * size.elements // alternatives.planned.elements
            signature = capture.signature._replace(shapes=table.trace.shapes_at(size))
            quotas.append(
                Quota(signature, bounds, given, most, caller.held, capture.by_rank(caller.freed))
            )
        taken.append(used)
        plain.append(unstaged._replace(backward_freeing=unstaged.backward))
        part.seconds += seconds
        part.plain_seconds += plain_seconds
    return replace(
        part, peak=intervals.peak(taken), plain_peak=intervals.peak(plain), quotas=quotas
    )
