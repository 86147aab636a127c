"""Improve small graphs' plans by local search, as one poor greedy choice costs them much."""

from __future__ import annotations

import heapq
from bisect import bisect_right
from collections.abc import Iterable

from compile_budget.planning.graph import Graph, Policy
from compile_budget.planning.saving import plan_saving
from compile_budget.planning.simulator import Plan, Simulator

# The search's budget, which trades compile time for better plans. It counts simulated ops, not
# seconds, so that the result is the same on every machine.
_MOST_SIMULATED_OPS = 20_000
# A graph is small if the budget covers all the neighbours of this many plans. With fewer, the
# search would hardly get past the plans that it starts from.
_FEWEST_EXPANSIONS = 8


def _choices(graph: Graph) -> list[int]:
    return [v for v in graph.forward_values if graph.policies[v] is Policy.FREE and graph.sizes[v]]


def is_small(graph: Graph) -> bool:
    """Return whether the graph is small enough for the local search."""
    return _FEWEST_EXPANSIONS * len(_choices(graph)) * len(graph.ops) <= _MOST_SIMULATED_OPS


def undominated(plans: Iterable[Plan]) -> list[Plan]:
    """Return the plans that no other beats in both peak and time, by rising peak."""
    best: list[Plan] = []
    for plan in sorted(plans, key=lambda plan: (plan.peak, plan.seconds)):
        if not best or plan.seconds < best[-1].seconds:
            best.append(plan)
    return best


def improved(simulator: Simulator, plans: list[Plan]) -> list[Plan]:
    """Return the undominated plans that a local search finds, starting from `plans`.

    It flips one value at a time between saved and dropped, in plans nearest the frontier first.
    """
    choices = _choices(simulator.graph)
    best = undominated(plans)

    def distance(plan: Plan) -> float:
        rival = best[bisect_right(best, plan.peak, key=lambda other: other.peak) - 1]
        slower = plan.seconds / (rival.seconds or 1) - 1
        higher = next((plan.peak / (p.peak or 1) - 1 for p in best if p.seconds <= plan.seconds), 0)
        return min(slower, higher)

    queue = [(0.0, tuple(sorted(plan.saved))) for plan in plans]
    seen: set[tuple[int, ...]] = set()
    heapq.heapify(queue)
    while queue and len(seen) * len(simulator.graph.ops) < _MOST_SIMULATED_OPS:
        _, saved = heapq.heappop(queue)
        for flipped in ((), *((value,) for value in choices)):
            key = tuple(sorted(set(saved).symmetric_difference(flipped)))
            if key not in seen:
                seen.add(key)
                plan = plan_saving(simulator, key)
                best = undominated([*best, plan])
                heapq.heappush(queue, (distance(plan), key))
    return best
