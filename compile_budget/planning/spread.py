"""Divide one memory limit among the graphs of a step, with an integer program."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import block_diag
from scipy.optimize import Bounds, LinearConstraint, milp

from compile_budget.planning.footprint import Footprint

Integers = NDArray[np.int64]
KEPT, FORWARD, BACKWARD, HANDING = range(4)  # the fields of a `Footprint`
# The cap bounds the solver's time, at the risk of a slower choice of plans. It counts nodes, not
# seconds, so that the answer is the same on every machine.
_MILP_OPTIONS = {"node_limit": 2000}
# The solver may exceed a constraint by about a millionth. If it does, it is asked again for a limit
# that is lower by this share.
_LIMIT_TOLERANCE = 4e-6


class Intervals(NamedTuple):
    """A step's memory, cut at every start and end of a graph's forward or backward.

    In interval `s` the step needs `base[s]` bytes of its own, and `uses[s, g, part]` times each
    part of graph `g`'s footprint.
    """

    base: Integers
    uses: Integers

    def needs(self, footprints: Sequence[Footprint] | Integers) -> Integers:
        """Return the bytes needed in each interval, given one footprint for each graph."""
        return self.base + np.tensordot(self.uses, np.array(footprints, np.int64))

    def peak(self, footprints: Sequence[Footprint] | Integers) -> int:
        return int(self.needs(footprints).max())


class CandidateOffer(NamedTuple):
    """The memory and time of one plan that a graph could run."""

    footprint: Footprint
    seconds: float  # over all the graph's calls


def spread(
    intervals: Intervals, by_graph: Sequence[Sequence[CandidateOffer]], limit: int
) -> list[Footprint]:
    """Return bounds on each graph's footprint, within which one of its offers fits.

    Any plans within these bounds meet the limit, or if none can, the lowest peak on offer.
    """
    by_graph = [_undominated(own) for own in by_graph]
    program = _QuotaProgram(intervals, by_graph)
    lowest = program.lowest()
    limit = max(limit, intervals.peak(lowest))
    chosen = lowest
    for aim in (limit, int(limit * (1 - _LIMIT_TOLERANCE))):
        fastest = program.fastest(aim)
        if fastest is not None and intervals.peak(fastest) <= limit:
            chosen = fastest
            break
    fastest_footprints = np.array([own[0].footprint for own in by_graph], np.int64)
    bounds = _widened(intervals, chosen, fastest_footprints, limit)
    return [Footprint(*each) for each in bounds.tolist()]


def _undominated(own: Sequence[CandidateOffer]) -> list[CandidateOffer]:
    """Return the offers that no faster one matches in memory, the fastest first."""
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
        """Return the chosen offers' footprints, or None if no solution is found.

        The variables are a 0 or 1 for each offer, and then the step's peak.
        """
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
            options=dict(_MILP_OPTIONS),
        )
        return None if result.x is None else self._footprints[result.x[:count] > 0.5]


def _affordable(intervals: Intervals, bounds: Integers, direction: Integers, limit: int) -> float:
    """Return how many times `direction` can be added to the bounds within the limit."""
    cost = intervals.needs(direction) - intervals.base
    slack = limit - intervals.needs(bounds)
    return float((slack[cost > 0] / cost[cost > 0]).min(initial=np.inf))


def _widened(intervals: Intervals, chosen: Integers, targets: Integers, limit: int) -> Integers:
    """Hand out the slack, so that each graph can find a plan between two of its offers.

    All bounds first move the same share of the way to `targets`. What is left then goes to one
    graph after another.
    """
    bounds = chosen.copy()

    def grow(direction: Integers, most: float) -> None:
        times = min(most, max(_affordable(intervals, bounds, direction, limit), 0))
        # Stay just under, so that rounding cannot cross the limit.
        bounds[:] += (direction * times * (1 - 1e-12)).astype(np.int64)

    grow((targets - chosen).clip(min=0), most=1)
    for part in (KEPT, FORWARD, HANDING, BACKWARD):
        for graph in range(len(bounds)):
            direction = np.zeros_like(bounds)
            direction[graph, part] = 1
            wanted = max(targets[graph, part] - bounds[graph, part], 0) + 1
            grow(direction, most=wanted if part == KEPT else limit)
    return bounds
