"""Compute a lower bound on the recomputation that a given peak needs, whatever the solver.

While one kernel runs, each value that is needed later is either held or recomputed. With a price on
each held byte, the cheapest choice is a minimum cut. Its cost, less the price of the available
memory, bounds every schedule that fits. Any kernel and any price give a bound.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from compile_budget.planning.graph import Graph, Policy
from compile_budget.planning.mincut import SINK, SOURCE, Edge, sink_side
from compile_budget.planning.schedule import build_schedule
from compile_budget.planning.simulator import Plan, held_bytes

# Time is rounded so that the costliest cut is this many units. That is few enough for `sink_side`
# to find the cut in one pass.
_MOST_CUT_COST_UNITS = 1 << 27
# Each price costs one minimum cut. Stopping early can only loosen the bound.
_MOST_PRICES_TRIED = 8


class _PricedCut(NamedTuple):
    """The cheapest choice of what to hold and what to recompute, at one price per byte."""

    seconds: float  # the time of the recomputed ops
    over: int  # bytes held beyond what the peak allows


def rerun_seconds(plan: Plan) -> float:
    """Return the time of the ops that the plan recomputes.

    It leaves out the memory traffic of fused ops, which recomputation may raise or lower.
    """
    return sum(plan.graph.ops[index].seconds for index in plan.repeats)


def least_rerun_seconds(graph: Graph, peak: int) -> float:
    """Return a lower bound on `rerun_seconds` for any plan of the graph within `peak` bytes.

    The bound holds for schedules that run the graph's groups in order.
    """
    slot = _BoundSlot(graph, _fullest_time(graph), peak)
    too_large, fitting = slot.holding_all, None
    best, price = 0.0, slot.highest_price
    for _ in range(_MOST_PRICES_TRIED * (too_large.over > 0)):
        cut, bound = slot.cheapest(price)
        best = max(best, bound)
        if cut in (too_large, fitting):
            break
        too_large, fitting = (cut, fitting) if cut.over > 0 else (too_large, cut)
        if fitting is None:
            break
        # Try next the price at which the two cuts cost the same.
        price = (fitting.seconds - too_large.seconds) / (too_large.over - fitting.over)
    return best


def _fullest_time(graph: Graph) -> int:
    """Return the time of the kernel that holds the most memory if nothing is recomputed."""
    schedule = build_schedule(graph, {})
    slots = np.array(schedule.time_first_slot)
    is_kernel = [graph.is_kernel[group[0]] for group in graph.groups]
    staying = ~np.isin(schedule.copy_value, [*_uncounted_values(graph)])
    return int(np.where(is_kernel, held_bytes(graph, schedule, staying)[slots], -1).argmax())


def _uncounted_values(graph: Graph) -> set[int]:
    """Return the values that the bound counts as empty: offloaded ones and freed gradients."""
    return {*graph.hosted, *(gradient.value for gradient in graph.leaving)}


class _BoundSlot:
    """The choice between holding and recomputing each value, while the kernel at `time` runs."""

    def __init__(self, graph: Graph, time: int, peak: int) -> None:
        self._graph, op = graph, graph.ops[graph.groups[time][0]]
        earlier = {index for group in graph.groups[:time] for index in group}
        later = {index for group in graph.groups[time:] for index in group}
        present = {*op.reads, *op.writes, *(graph.held_outputs if time >= graph.boundary else ())}
        self._sizes = graph.largest_sizes.copy()
        for value in _uncounted_values(graph):
            self._sizes[value] = 0
        self._room = peak - graph.reserve - op.workspace - sum(self._sizes[v] for v in present)
        # An op in no group may be running for the first time.
        self._seconds = {
            index: op.seconds * (index in earlier)
            for index, op in enumerate(graph.ops)
            if index not in later
        }
        self._values = [v for i in self._seconds for v in graph.ops[i].writes if v not in present]
        read_later = {value for index in later for value in graph.ops[index].reads}
        self._needed = [value for value in self._values if value in read_later]
        self.holding_all = _PricedCut(0.0, sum(self._sizes[v] for v in self._needed) - self._room)
        self._all_seconds = sum(self._seconds.values())
        # The search starts high: here 1/64 of the excess costs as much as recomputing every op.
        self.highest_price = 64 * self._all_seconds / max(self.holding_all.over, 1)

    def cheapest(self, price: float) -> tuple[_PricedCut, float]:
        """Return the minimum cut at `price` seconds per byte, and the bound that it proves."""
        graph, sizes, first = self._graph, self._sizes, 2 + len(self._graph.ops)
        unit = (
            self._all_seconds + price * sum(sizes[v] for v in self._values)
        ) / _MOST_CUT_COST_UNITS or 1.0
        # Rounding down keeps it a bound.
        rerun_costs = {index: int(seconds / unit) for index, seconds in self._seconds.items()}
        held = {value: int(sizes[value] * price / unit) for value in self._values}
        producers = {
            v: SOURCE if graph.policies[v] is Policy.KEEP else 2 + graph.producers[v] for v in held
        }
        edges: list[Edge] = [(SOURCE, 2 + index, cost) for index, cost in rerun_costs.items()]
        edges += [(producers[value], first + value, cost) for value, cost in held.items()]
        edges += [(first + value, SINK, math.inf) for value in self._needed]
        edges += [(first + v, 2 + i, math.inf) for i in rerun_costs for v in graph.ops[i].reads]
        side = sink_side(first + len(sizes), edges)
        assert side is not None, "every edge from the source is finite"
        rerun = [index for index in rerun_costs if side[2 + index]]
        kept = [value for value in held if side[first + value] and not side[producers[value]]]
        cut = _PricedCut(
            sum(self._seconds[index] for index in rerun), sum(sizes[v] for v in kept) - self._room
        )
        units = sum(rerun_costs[index] for index in rerun) + sum(held[value] for value in kept)
        return cut, units * unit - price * self._room
