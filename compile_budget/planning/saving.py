"""Build the plan that follows from a set of values saved by the forward."""

from __future__ import annotations

from collections.abc import Iterable

from compile_budget.planning.eviction import Evictor
from compile_budget.planning.schedule import drops_at_boundary
from compile_budget.planning.simulator import Plan, Simulator


def plan_saving(simulator: Simulator, saved: Iterable[int]) -> Plan:
    """Return the plan that saves these values, and inlines cheap ones as Inductor would."""
    graph = simulator.graph
    kept = list(saved)
    seen = set(kept)
    for value in kept:
        # A value that only the backward computes stands for its inputs.
        if graph.ranks[graph.producers[value]] >= len(graph.ops):
            sources = [v for v in graph.ops[graph.producers[value]].reads if v not in seen]
            seen.update(sources)
            kept += sources
    plan = simulator.run(drops_at_boundary(graph, kept))
    return with_free_moves(simulator, plan, across_boundary=False)


def with_free_moves(simulator: Simulator, plan: Plan, across_boundary: bool) -> Plan:
    """Return the plan with values dropped wherever recomputing is faster than storing them.

    What the forward saves is changed only with `across_boundary`.
    """
    if all(plan.graph.is_kernel):
        return plan
    evictor = Evictor(plan, target=0)
    evictor.take_free_moves(across_boundary)
    if not evictor.moves:
        return plan
    return min(plan, simulator.run(evictor.drops()), key=lambda p: (p.seconds, p.peak))
