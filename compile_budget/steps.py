"""One `peak_memory` for a step that has several graphs."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch.utils.weak import WeakIdKeyDictionary

from compile_budget import messages
from compile_budget.aot.records import step_row
from compile_budget.aot.subject import Subject
from compile_budget.aot.survey import Survey
from compile_budget.aot.surveyed import Surveyed
from compile_budget.errors import BudgetError, UsageError
from compile_budget.log.schema import Row
from compile_budget.log.writer import append, new_id
from compile_budget.options import Options, checked
from compile_budget.planning.footprint import Footprint, footprint_of, holding, without_slack
from compile_budget.planning.parts import Part, Signature, StepLimit
from compile_budget.planning.simulator import Plan
from compile_budget.planning.spread import Offer, Stretches, spread
from compile_budget.planning.stretches import Event, most_live, stretches_of

logger = logging.getLogger(__name__)
# A model -> the options that its graphs were compiled with, and its step's `Spread`.
_planned: WeakIdKeyDictionary = WeakIdKeyDictionary()
_NOTHING = Footprint(0, 0, 0)
messages.show_by_default()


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
    stretches: Stretches
    footprints: Sequence[tuple[Signature, Footprint]]


def plan_step(step: Callable[[], Any], peak_memory: Any) -> StepPlan:
    if not callable(step):
        raise UsageError(
            "plan_step needs a function with no arguments that runs forward and backward, such as "
            f"lambda: train_step(batch). It got a {type(step).__name__}."
        )
    limit = None if peak_memory is None else checked("peak_memory", peak_memory)
    survey = Survey()
    result = survey.run(step)
    require_a_training_step(survey)
    graphs = survey.graphs
    found = spread_over(survey, limit or _limit_in_options(graphs))
    options = [graph.options for graph in graphs]
    owners = [owner for graph in graphs for owner in graph.owners]
    earlier = [_planned[owner][1] for owner in owners if owner in _planned]
    if any(_breaks(found, each) for each in earlier):
        logger.warning("%s: %s", graphs[0].name, messages.REPLACED)
    for owner in owners:
        _planned[owner] = (options, found)

    append(options[0].log_dir, {"steps": [found.row]})
    logger.info("%s", messages.step_summary(found.row))
    if not found.limit.fits:
        if any(each.on_miss == "error" for each in options):
            raise BudgetError(messages.step_miss(found.row))
        logger.warning("%s", messages.step_miss(found.row))
    calls = tuple(graph.calls for graph in graphs)
    return StepPlan(result, found.limit.fits, found.row["predicted_peak_bytes"], calls)


def planned_limit(subject: Subject, options: Options) -> StepLimit | None:
    plans = [_planned[owner] for owner in subject.owners if owner in _planned]
    # Dynamo shares code between models of one class, so a twin's compile serves the planned one.
    plans += [plan for plan in _planned.values() if plan[1].limit.part_for(subject.signature)]
    return next((found.limit for surveyed, found in plans if options in surveyed), None)


def _breaks(found: Spread, earlier: Spread) -> bool:
    """Whether an earlier step would exceed its limit, and the new one, with the new plans."""
    newer = {signature.structure: used for signature, used in found.footprints}
    newer_exactly = dict(found.footprints)
    footprints = [
        newer_exactly.get(signature, newer.get(signature.structure, used))
        for signature, used in earlier.footprints
    ]
    limit = max(found.limit.peak_memory, earlier.limit.peak_memory)
    return earlier.limit.fits and earlier.stretches.peak(footprints) > limit


def has_planned_steps() -> bool:
    return len(_planned) > 0


def require_a_training_step(survey: Survey) -> None:
    if not survey.graphs:
        raise UsageError(
            "The step ran no compiled graph that can be planned. Compile the model, or its blocks, "
            'with backend="budgeted" or under compile_budget.enable(), and leave gradients on.'
        )
    if not any(mark.event in (Event.BACKWARD, Event.RETAINED_BACKWARD) for mark in survey.marks):
        raise UsageError("The step ran no backward. Call loss.backward() inside it.")
    if strangers := {graph.device for graph in survey.graphs} - survey.readings.keys():
        raise UsageError(
            f"Cannot measure memory on {strangers.pop()}. A whole step can be planned on a CPU or "
            "on CUDA, once the model has been moved there."
        )


def _limit_in_options(graphs: Sequence[Surveyed]) -> int:
    limits = {graph.options.peak_memory for graph in graphs}
    if len(limits) > 1 or (limit := limits.pop()) is None:
        raise UsageError(
            "The step's graphs were not compiled with one peak_memory. "
            'Pass the limit: plan_step(step, peak_memory="6GiB").'
        )
    return limit


def spread_over(survey: Survey, limit: int, solver: str | None = None, margin: int = 0) -> Spread:
    """Each device gets the limit. `margin` is how far under it to plan."""
    graphs = survey.graphs
    menus = [
        graph.choice.menus[solver or graph.options.solver].holding(graph.held) for graph in graphs
    ]
    given = [min(graph.given, default=0) for graph in graphs]
    plans = [menu.plain for menu in menus]
    rooms = [_NOTHING] * len(graphs)
    ran = [without_slack(*holding([graph.choice.plan], graph.held)) for graph in graphs]
    peaks = []
    for device in dict.fromkeys(graph.device for graph in graphs):
        here = [index for index, graph in enumerate(graphs) if graph.device == device]

        def footprints(chosen: Sequence[Plan], here: list[int] = here) -> list[Footprint]:
            return [
                footprint_of(plan, given[index]) if index in here else _NOTHING
                for index, plan in enumerate(chosen)
            ]

        used = footprints(ran)
        stretches = stretches_of(survey.marks, survey.readings[device], used)
        offers = [[Offer(_NOTHING, 0.0)] for _ in graphs]
        for index in here:
            offers[index] = [
                Offer(footprint_of(plan, given[index]), plan.seconds * graphs[index].calls)
                for plan in menus[index].plans
            ]
        plain_peak = stretches.peak(footprints(plans))
        allotted = spread(stretches, offers, limit - margin)
        for index in here:
            rooms[index] = allotted[index]
            plans[index] = menus[index].within(rooms[index], given[index])
        taken = footprints(plans)
        peaks.append((stretches.peak(taken), plain_peak, device, stretches, taken))

    peak, plain_peak, device, stretches, taken = max(peaks, key=lambda figures: figures[0])
    parts = [
        Part(
            graph.signature, rooms[index], given[index], most_live(survey.marks, index), graph.held
        )
        for index, graph in enumerate(graphs)
    ]
    step = StepLimit(new_id(), limit, peak <= limit, _one_for_each_signature(parts))
    seconds, plain_seconds = (
        sum(plan.seconds * graph.calls for plan, graph in zip(chosen, graphs, strict=True))
        for chosen in (plans, [menu.plain for menu in menus])
    )
    options = replace(
        graphs[0].options, peak_memory=limit, solver=solver or graphs[0].options.solver
    )
    row = step_row(graphs[0].name, options, device, step.step_id) | {
        "fits": step.fits,
        "predicted_peak_bytes": peak,
        "plain_peak_bytes": plain_peak,
        "estimated_seconds": seconds,
        "recompute_seconds": max(seconds - plain_seconds, 0.0),
        "graphs": len(graphs),
        "calls": sum(graph.calls for graph in graphs),
    }
    named = [(graph.signature, used) for graph, used in zip(graphs, taken, strict=True)]
    return Spread(step, row, " ".join(plan.digest for plan in plans), stretches, named)


def _one_for_each_signature(parts: Sequence[Part]) -> tuple[Part, ...]:
    """Graphs that cannot be told apart later get a room that is safe for any of them."""
    alike: dict[Signature, list[Part]] = defaultdict(list)
    for part in parts:
        alike[part.signature].append(part)
    return tuple(
        Part(
            signature,
            Footprint(*map(min, zip(*(part.room for part in group), strict=True))),
            min(part.given for part in group),
            sum(part.most_live for part in group),
            tuple(place for place in group[0].held if all(place in part.held for part in group)),
        )
        for signature, group in alike.items()
    )
