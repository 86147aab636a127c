"""Spread one limit over the graphs of a step."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import block_diag
from scipy.optimize import Bounds, LinearConstraint, milp

from compile_budget.planning.footprint import Footprint

Integers = NDArray[np.int64]
KEPT, FORWARD, BACKWARD, HANDING = range(4)
# Nodes, not seconds, so that the answer is the same on every machine.
_SEARCH = {"node_limit": 2000}
# The integer program's rows may be exceeded by about a millionth.
_TOLERANCE = 4e-6


class Intervals(NamedTuple):
    """The step cut at every start and end of a graph's forward or backward.

    In interval `s` the step needs `base[s]` bytes of its own, and `uses[s, g, part]` times each
    part of graph `g`'s footprint.
    """

    base: Integers
    uses: Integers

    def needs(self, footprints: Sequence[Footprint] | Integers) -> Integers:
        return self.base + np.tensordot(self.uses, np.array(footprints, np.int64))

    def peak(self, footprints: Sequence[Footprint] | Integers) -> int:
        return int(self.needs(footprints).max())


class CandidateOffer(NamedTuple):
    footprint: Footprint
    seconds: float  # over all the graph's calls


def spread(
    intervals: Intervals, by_graph: Sequence[Sequence[CandidateOffer]], limit: int
) -> list[Footprint]:
    """Bounds for each graph, which hold one of its offers.

    Any plans within these bounds meet the limit, or if none can, the lowest peak on offer.
    """
    by_graph = [_undominated(own) for own in by_graph]
    program = _QuotaProgram(intervals, by_graph)
    lowest = program.lowest()
    limit = max(limit, intervals.peak(lowest))
    chosen = lowest
    for aim in (limit, int(limit * (1 - _TOLERANCE))):
        fastest = program.fastest(aim)
        if fastest is not None and intervals.peak(fastest) <= limit:
            chosen = fastest
            break
    wished = np.array([own[0].footprint for own in by_graph], np.int64)
    bounds = _widened(intervals, chosen, wished, limit)
    return [Footprint(*each) for each in bounds.tolist()]


def _undominated(own: Sequence[CandidateOffer]) -> list[CandidateOffer]:
    """The fastest first."""
    best: list[CandidateOffer] = []
    for offer in sorted(own, key=lambda offer: (offer.seconds, offer.footprint)):
        if not any(faster.footprint.within(offer.footprint) for faster in best):
            best.append(offer)
    return best


class _QuotaProgram:
    """A multiple-choice knapsack with one capacity for each interval."""

    def __init__(self, intervals: Intervals, by_graph: Sequence[Sequence[CandidateOffer]]) -> None:
        offers = [offer for own in by_graph for offer in own]
        self._footprints = np.array([offer.footprint for offer in offers], np.int64)
        owners = np.repeat(range(len(by_graph)), [len(own) for own in by_graph])
        self._weights = (intervals.uses[:, owners] * self._footprints).sum(axis=2)
        self._base = intervals.base
        self._one_each = block_diag(*(np.ones(len(own)) for own in by_graph))
        self._extra_seconds = np.array(
            [o.seconds - own[0].seconds for own in by_graph for o in own]
        )
        self._unit = max(intervals.peak([own[-1].footprint for own in by_graph]), 1)

    def lowest(self) -> Integers:
        chosen = self._solve(np.zeros(len(self._footprints)), Bounds(0, np.inf), peak_cost=1)
        assert chosen is not None, "any choice is a solution"
        return chosen

    def fastest(self, limit: int) -> Integers | None:
        costs = self._extra_seconds / (self._extra_seconds.max() or 1)
        return self._solve(costs, Bounds(0, limit / self._unit), peak_cost=0)

    def _solve(self, costs: NDArray[np.float64], peak: Bounds, peak_cost: float) -> Integers | None:
        """The variables are a 0 or 1 for each offer, and then the step's peak."""
        count = len(costs)
        memory = np.c_[self._weights / self._unit, -np.ones(len(self._base))]
        result = milp(
            np.r_[costs, peak_cost],
            integrality=np.r_[np.ones(count), 0],
            bounds=Bounds(0, np.r_[np.ones(count), peak.ub]),
            constraints=[
                LinearConstraint(memory, ub=-self._base / self._unit),
                LinearConstraint(np.c_[self._one_each, np.zeros(len(self._one_each))], 1, 1),
            ],
            options=dict(_SEARCH),
        )
        return None if result.x is None else self._footprints[result.x[:count] > 0.5]


def _affordable(intervals: Intervals, bounds: Integers, direction: Integers, limit: int) -> float:
    """How many times `direction` can be added to the bounds."""
    cost = intervals.needs(direction) - intervals.base
    slack = limit - intervals.needs(bounds)
    return float((slack[cost > 0] / cost[cost > 0]).min(initial=np.inf))


def _widened(intervals: Intervals, chosen: Integers, wished: Integers, limit: int) -> Integers:
    """Hand out the slack, so that each graph can find a plan between two of its offers.

    All move towards what they wish alike. What is left then goes to each in turn.
    """
    bounds = chosen.copy()

    def grow(direction: Integers, most: float) -> None:
        times = min(most, max(_affordable(intervals, bounds, direction, limit), 0))
        # Just under, so that rounding cannot cross the limit.
        bounds[:] += (direction * times * (1 - 1e-12)).astype(np.int64)

    grow((wished - chosen).clip(min=0), most=1)
    for part in (KEPT, FORWARD, HANDING, BACKWARD):
        for graph in range(len(bounds)):
            direction = np.zeros_like(bounds)
            direction[graph, part] = 1
            wanted = max(wished[graph, part] - bounds[graph, part], 0) + 1
            grow(direction, most=wanted if part == KEPT else limit)
    return bounds
