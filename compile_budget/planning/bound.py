"""A proof of how much recomputation a peak costs, whatever the solver.

While one kernel runs, each value that is needed later is either held or made again. With a
price on each held byte, the cheapest choice is a minimum cut. Its cost, less the price of the
room that there is, bounds every schedule that fits. Any kernel and any price give a bound.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from compile_budget.planning.graph import Graph, Policy
from compile_budget.planning.mincut import SINK, SOURCE, Edge, sink_side
from compile_budget.planning.schedule import build_schedule
from compile_budget.planning.simulator import Plan, held_bytes

_UNITS = 1 << 27  # of time in the dearest cut, so that one pass of the flow finds it
_MOST_CUTS = 8


class _PricedCut(NamedTuple):
    seconds: float  # of the ops that run again
    over: int  # bytes held beyond the room


def rerun_seconds(plan: Plan) -> float:
    """Without the memory traffic of fused ops, which a rerun may raise or lower."""
    return sum(plan.graph.ops[index].seconds for index in plan.repeats)


def least_rerun_seconds(graph: Graph, peak: int) -> float:
    """No schedule that runs the graph's groups in order within this peak has less."""
    moment = _BoundSlot(graph, _fullest_time(graph), peak)
    holding, remaking = moment.holding_all, None
    best, price = 0.0, moment.highest_price
    for _ in range(_MOST_CUTS * (holding.over > 0)):
        cut, bound = moment.cheapest(price)
        best = max(best, bound)
        if cut in (holding, remaking):
            break
        holding, remaking = (cut, remaking) if cut.over > 0 else (holding, cut)
        if remaking is None:
            break
        price = (remaking.seconds - holding.seconds) / (holding.over - remaking.over)
    return best


def _fullest_time(graph: Graph) -> int:
    """The kernel at which most is held if nothing is recomputed."""
    schedule = build_schedule(graph, {})
    slots = np.array(schedule.time_first_slot)
    is_kernel = [graph.is_kernel[group[0]] for group in graph.groups]
    staying = ~np.isin(schedule.copy_value, [*_weightless(graph)])
    return int(np.where(is_kernel, held_bytes(graph, schedule, staying)[slots], -1).argmax())


def _weightless(graph: Graph) -> set[int]:
    return {*graph.hosted, *(gradient.value for gradient in graph.leaving)}


class _BoundSlot:
    def __init__(self, graph: Graph, time: int, peak: int) -> None:
        self._graph, op = graph, graph.ops[graph.groups[time][0]]
        earlier = {index for group in graph.groups[:time] for index in group}
        later = {index for group in graph.groups[time:] for index in group}
        present = {*op.reads, *op.writes, *(graph.held_outputs if time >= graph.boundary else ())}
        self._sizes = graph.largest_sizes.copy()
        for value in _weightless(graph):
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
        self.highest_price = 64 * self._all_seconds / max(self.holding_all.over, 1)

    def cheapest(self, price: float) -> tuple[_PricedCut, float]:
        """The cut at these seconds per byte, and the bound that it proves."""
        graph, sizes, first = self._graph, self._sizes, 2 + len(self._graph.ops)
        unit = (self._all_seconds + price * sum(sizes[v] for v in self._values)) / _UNITS or 1.0
        # Rounding down keeps it a bound.
        again = {index: int(seconds / unit) for index, seconds in self._seconds.items()}
        held = {value: int(sizes[value] * price / unit) for value in self._values}
        makers = {
            v: SOURCE if graph.policies[v] is Policy.KEEP else 2 + graph.producers[v] for v in held
        }
        edges: list[Edge] = [(SOURCE, 2 + index, cost) for index, cost in again.items()]
        edges += [(makers[value], first + value, cost) for value, cost in held.items()]
        edges += [(first + value, SINK, math.inf) for value in self._needed]
        edges += [(first + v, 2 + i, math.inf) for i in again for v in graph.ops[i].reads]
        side = sink_side(first + len(sizes), edges)
        assert side is not None, "every edge from the source is finite"
        rerun = [index for index in again if side[2 + index]]
        kept = [value for value in held if side[first + value] and not side[makers[value]]]
        cut = _PricedCut(
            sum(self._seconds[index] for index in rerun), sum(sizes[v] for v in kept) - self._room
        )
        units = sum(again[index] for index in rerun) + sum(held[value] for value in kept)
        return cut, units * unit - price * self._room
