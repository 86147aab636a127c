"""One `peak_memory` for a step that has several graphs."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from compile_budget.config.options import Options, checked
from compile_budget.device import device_at
from compile_budget.device.protocol import Device
from compile_budget.diagnostics import messages
from compile_budget.diagnostics.records import step_row, structure_columns
from compile_budget.diagnostics.strategies import whole_rows
from compile_budget.errors import BudgetError, UsageError
from compile_budget.ir.sizes import gradient_bytes
from compile_budget.log import Row, append, new_id
from compile_budget.planning.footprint import Footprint, footprint_of, holding, without_slack
from compile_budget.planning.intervals import Event, Intervals, intervals_of, most_live, pauses_of
from compile_budget.planning.quotas import Quota, Signature, StepLimit
from compile_budget.planning.simulator import Plan
from compile_budget.planning.spread import Offer, spread
from compile_budget.runtime.profile import Profile
from compile_budget.runtime.profiled_graph import ProfiledGraph
from compile_budget.state import state

logger = logging.getLogger(__name__)
_NOTHING = Footprint(0, 0, 0, 0)


@dataclass(frozen=True)
class StepPlan:
    """What `plan_step` found."""

    result: Any
    fits: bool
    predicted_peak_bytes: int
    calls: tuple[int, ...]


@dataclass(frozen=True)
class Spread:
    limit: StepLimit
    row: Row
    digest: str  # equal for equal plans
    # On the device with the highest peak.
    intervals: Intervals
    footprints: Sequence[tuple[Signature, Footprint]]


def plan_step(
    step: Callable[[], Any], peak_memory: Any, room_under: Callable[[Options, Device], int]
) -> StepPlan:
    if not callable(step):
        raise UsageError(
            "plan_step needs a function with no arguments that runs forward and backward, such as "
            f"lambda: train_step(batch). It got a {type(step).__name__}."
        )
    limit = None if peak_memory is None else checked("peak_memory", peak_memory)
    profile = Profile()
    result = profile.run(step)
    require_a_training_step(profile)
    graphs = profile.graphs
    options = [graph.options for graph in graphs]
    owners = [owner for graph in graphs for owner in graph.owners]
    if limit is None and all(each.device_memory for each in options):
        # That limit stays in charge of later steps, as it also follows the batch.
        limit, owners = room_under(options[0], device_at(graphs[0].device)), []
    found = spread_over(profile, limit or _limit_in_options(graphs))
    earlier = [state.planned_steps[owner][1] for owner in owners if owner in state.planned_steps]
    if any(_breaks(found, each) for each in earlier):
        logger.warning("%s: %s", graphs[0].name, messages.REPLACED)
    for owner in owners:
        state.planned_steps[owner] = (options, found)

    misses = []
    if not found.limit.fits:
        models = (owner for owner in owners if isinstance(owner, nn.Module))
        trained = gradient_bytes(parameter for model in models for parameter in model.parameters())
        regions = (whole_rows(x.choice.left_whole, x.choice.request.capture.names) for x in graphs)
        largest = max(regions, key=lambda rows: rows[0]["bytes"] if rows else 0)
        misses.append(messages.step_miss(found.row, trained, largest))
    append(options[0].log_dir, {"steps": [found.row | {"warnings": misses}]})
    logger.info("%s", messages.step_summary(found.row))
    for message in misses:
        if any(each.on_miss == "error" for each in options):
            raise BudgetError(message)
        logger.warning("%s", message)
    calls = tuple(graph.calls for graph in graphs)
    return StepPlan(result, found.limit.fits, found.row["predicted_peak_bytes"], calls)


def _breaks(found: Spread, earlier: Spread) -> bool:
    """Whether an earlier step would exceed its limit, and the new one, with the new plans."""
    newer = {signature.structure: used for signature, used in found.footprints}
    newer_exactly = dict(found.footprints)
    footprints = [
        newer_exactly.get(signature, newer.get(signature.structure, used))
        for signature, used in earlier.footprints
    ]
    limit = max(found.limit.peak_memory, earlier.limit.peak_memory)
    return earlier.limit.fits and earlier.intervals.peak(footprints) > limit


def require_a_training_step(profile: Profile) -> None:
    if not profile.graphs:
        raise UsageError(
            "The step ran no compiled graph that can be planned. Compile the model, or its blocks, "
            'with backend="budgeted" or under compile_budget.enable(), and leave gradients on.'
        )
    if not any(mark.event in (Event.BACKWARD, Event.RETAINED_BACKWARD) for mark in profile.marks):
        raise UsageError("The step ran no backward. Call loss.backward() inside it.")
    if strangers := {graph.device for graph in profile.graphs} - profile.readings.keys():
        raise UsageError(
            f"Cannot measure memory on {strangers.pop()}. A whole step can be planned on a CPU or "
            "on CUDA, once the model has been moved there."
        )


def _limit_in_options(graphs: Sequence[ProfiledGraph]) -> int:
    limits = {graph.options.peak_memory for graph in graphs}
    if len(limits) > 1 or (limit := limits.pop()) is None:
        raise UsageError(
            "The step's graphs were not compiled with one peak_memory. "
            'Pass the limit: plan_step(step, peak_memory="6GiB").'
        )
    return limit


def spread_over(profile: Profile, limit: int, solver: str | None = None, margin: int = 0) -> Spread:
    """Each device gets the limit. `margin` is how far under it to plan."""
    graphs = profile.graphs
    pauses = {device: pauses_of(profile.marks, each) for device, each in profile.readings.items()}
    fates = [graph.fates(pauses[graph.device], graph.choice.plan.graph) for graph in graphs]
    callers = [
        (graph.held, graph.choice.request.capture.by_position(each.freed))
        for graph, each in zip(graphs, fates, strict=True)
    ]
    candidates = [
        graph.choice.candidates[solver or graph.options.solver].holding(*caller)
        for graph, caller in zip(graphs, callers, strict=True)
    ]
    given = [min(graph.given, default=0) for graph in graphs]
    plans = [each.plain for each in candidates]
    plain = [
        holding([graph.choice.stock], *caller)[0] if graph.choice.stock else plan
        for graph, caller, plan in zip(graphs, callers, plans, strict=True)
    ]
    bounds = [_NOTHING] * len(graphs)
    ran = [
        without_slack(*holding([graph.choice.plan], *caller))
        for graph, caller in zip(graphs, callers, strict=True)
    ]
    peaks = []
    for device in dict.fromkeys(graph.device for graph in graphs):
        here = [index for index, graph in enumerate(graphs) if graph.device == device]

        def footprints(chosen: Sequence[Plan], here: list[int] = here) -> list[Footprint]:
            return [
                footprint_of(plan, given[index]) if index in here else _NOTHING
                for index, plan in enumerate(chosen)
            ]

        backwards = {mark: use for index in here for mark, use in fates[index].backwards.items()}
        intervals = intervals_of(
            profile.marks, profile.readings[device], footprints(ran), backwards
        )
        offers = [[Offer(_NOTHING, 0.0)] for _ in graphs]
        for index in here:
            offers[index] = [
                Offer(footprint_of(plan, given[index]), plan.seconds * graphs[index].calls)
                for plan in candidates[index].plans
            ]
        plain_peak = intervals.peak(footprints([plan.in_stages(()) for plan in plain]))
        allotted = spread(intervals, offers, limit - margin)
        for index in here:
            bounds[index] = allotted[index]
            plans[index] = candidates[index].within(bounds[index], given[index])
        # A backward gets no more stages than its bound needs, and so may take all of that.
        at_once = footprints([plan.in_stages(()) for plan in plans])
        taken = [
            least._replace(handing=max(least.handing, min(most.handing, bound.handing)))
            for least, most, bound in zip(footprints(plans), at_once, allotted, strict=True)
        ]
        peaks.append((intervals.peak(taken), plain_peak, device, intervals, taken))

    peak, plain_peak, device, intervals, taken = max(peaks, key=lambda figures: figures[0])
    quotas = [
        Quota(
            graph.signature,
            bounds[index],
            given[index],
            most_live(profile.marks, index),
            graph.held,
            fates[index].freed,
        )
        for index, graph in enumerate(graphs)
    ]
    step = StepLimit(new_id(), limit, peak <= limit, _one_for_each_signature(quotas))
    seconds, plain_seconds = (
        sum(plan.seconds * graph.calls for plan, graph in zip(chosen, graphs, strict=True))
        for chosen in (plans, plain)
    )
    options = graphs[0].options.limited_to(limit)
    options = replace(options, solver=solver or options.solver)
    row = step_row(graphs[0].name, options, device, step.step_id) | {
        **structure_columns(graphs[0].choice.request),
        "fits": step.fits,
        "predicted_peak_bytes": peak,
        "plain_peak_bytes": plain_peak,
        "estimated_seconds": seconds,
        "recompute_seconds": max(seconds - plain_seconds, 0.0),
        "graphs": len(graphs),
        "calls": sum(graph.calls for graph in graphs),
    }
    named = [(graph.signature, used) for graph, used in zip(graphs, taken, strict=True)]
    return Spread(step, row, " ".join(plan.digest for plan in plans), intervals, named)


def _one_for_each_signature(quotas: Sequence[Quota]) -> tuple[Quota, ...]:
    """Graphs that cannot be told apart later get bounds that are safe for any of them."""
    alike: dict[Signature, list[Quota]] = defaultdict(list)
    for quota in quotas:
        alike[quota.signature].append(quota)
    return tuple(
        Quota(
            signature,
            Footprint(*map(min, zip(*(quota.bounds for quota in group), strict=True))),
            min(quota.given for quota in group),
            sum(quota.most_live for quota in group),
            tuple(place for place in group[0].held if all(place in quota.held for quota in group)),
            tuple(pair for pair in group[0].freed if all(pair in quota.freed for quota in group)),
        )
        for signature, group in alike.items()
    )
