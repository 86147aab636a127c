"""Share the room among graphs that the user compiled, each of which gets one plan for all calls."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence

from compile_budget.capture.signature import paired
from compile_budget.planning.footprint import Footprint
from compile_budget.planning.spread import CandidateOffer, spread
from compile_budget.step.micro_batch import GraphCall
from compile_budget.step.plan_table import PlanTable
from compile_budget.step.problem import Problem
from compile_budget.verify.prediction import Alternatives


def offers_of(
    calls: Sequence[GraphCall],
    known: Mapping[PlanTable, Alternatives],
    is_hypothetical: bool = False,
) -> dict[Hashable, tuple[GraphCall, list[CandidateOffer]]]:
    """Return, for each kind of graph, its largest call and the plans that its calls could share.

    `known` has the solver's alternatives. A table without any offers its compiled plans.
    """
    offers = {}
    for kind in dict.fromkeys(call.table.kind for call in calls):
        own = [call for call in calls if call.table.kind == kind]
        # Dynamo may hand any later call to a graph's dynamic form, which is its latest.
        largest = max(reversed(own), key=lambda call: call.size.elements)
        largest = _as_called_in(own[-1].table, largest)
        table, elements = largest.table, sum(call.size.elements for call in own)
        estimates = known[table].predictions(table.caller) if table in known else []
        estimates = estimates or [x.estimate for x in table.runners if x.estimate]  # type: ignore[misc]
        offers[kind] = (
            largest,
            [
                CandidateOffer(
                    x.footprint(largest.size, table.caller, is_hypothetical),
                    x.work.seconds * elements / x.work.elements,
                )
                for x in estimates
            ]
            or [CandidateOffer(Footprint(0, 0, 0, 0), 0.0)],
        )
    return offers


def _as_called_in(table: PlanTable, call: GraphCall) -> GraphCall:
    """Return the call as it would be in `table`, if that is the dynamic form of its graph."""
    if call.table is table or not (table.trace and call.table.trace and table.is_dynamic):
        return call
    shapes = call.table.trace.shapes_at(call.size)
    size = table.trace.size_for(paired(table.trace.capture.sizes.values(), shapes))
    return call.expected_again(size, table)


def bounds_in(problem: Problem, table: PlanTable, own: Alternatives) -> tuple[Footprint, int]:
    """Return the table's part of the room, and the peak if every graph keeps to its part.

    `own` are the table's alternatives.
    """
    tables = {call.table for call in problem.calls if call.table.can_compile}
    known = {
        x: x.alternatives[x.options.solver] for x in tables if x.options.solver in x.alternatives
    }
    offers = offers_of(problem.calls, known | {table: own})
    places = {kind: place for place, kind in enumerate(offers)}
    intervals = problem.intervals(places)
    bounds = spread(intervals, [each for _, each in offers.values()], problem.aim)
    return bounds[places[table.kind]], intervals.peak(bounds)
