"""Spread one limit over the graphs of a step."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import block_diag
from scipy.optimize import Bounds, LinearConstraint, milp

from compile_budget.planning.footprint import Footprint

Integers = NDArray[np.int64]
KEPT, FORWARD, BACKWARD = range(3)
# Nodes, not seconds, so that the answer is the same on every machine.
_SEARCH = {"node_limit": 2000}
# The integer program's rows may be exceeded by about a millionth.
_TOLERANCE = 4e-6


class Offer(NamedTuple):
    footprint: Footprint
    seconds: float  # over all the graph's calls


@dataclass(frozen=True)
class Stretches:
    """The step cut at every start and end of a graph's forward or backward.

    In stretch `s` the step needs `base[s]` bytes of its own, and `uses[s, g, part]` times each
    part of graph `g`'s footprint.
    """

    base: Integers
    uses: Integers

    def needs(self, footprints: Sequence[Footprint] | Integers) -> Integers:
        return self.base + np.tensordot(self.uses, np.array(footprints, np.int64))

    def peak(self, footprints: Sequence[Footprint] | Integers) -> int:
        return int(self.needs(footprints).max())


def spread(stretches: Stretches, menus: Sequence[Sequence[Offer]], limit: int) -> list[Footprint]:
    """A room for each graph, which holds one of its offers.

    Any plans within these rooms meet the limit, or if none can, the lowest peak on offer.
    """
    menus = [_undominated(menu) for menu in menus]
    program = _Program(stretches, menus)
    lowest = program.lowest()
    limit = max(limit, stretches.peak(lowest))
    chosen = lowest
    for aim in (limit, int(limit * (1 - _TOLERANCE))):
        fastest = program.fastest(aim)
        if fastest is not None and stretches.peak(fastest) <= limit:
            chosen = fastest
            break
    wished = np.array([menu[0].footprint for menu in menus], np.int64)
    return [Footprint(*room) for room in _widened(stretches, chosen, wished, limit).tolist()]


def _undominated(menu: Sequence[Offer]) -> list[Offer]:
    """The fastest first."""
    best: list[Offer] = []
    for offer in sorted(menu, key=lambda offer: (offer.seconds, offer.footprint)):
        if not any(faster.footprint.within(offer.footprint) for faster in best):
            best.append(offer)
    return best


class _Program:
    """A multiple-choice knapsack with one capacity for each stretch."""

    def __init__(self, stretches: Stretches, menus: Sequence[Sequence[Offer]]) -> None:
        offers = [offer for menu in menus for offer in menu]
        self._footprints = np.array([offer.footprint for offer in offers], np.int64)
        owners = np.repeat(range(len(menus)), [len(menu) for menu in menus])
        self._weights = (stretches.uses[:, owners] * self._footprints).sum(axis=2)
        self._base = stretches.base
        self._one_each = block_diag(*(np.ones(len(menu)) for menu in menus))
        self._extra_seconds = np.array(
            [o.seconds - menu[0].seconds for menu in menus for o in menu]
        )
        self._unit = max(stretches.peak([menu[-1].footprint for menu in menus]), 1)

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


def _widened(stretches: Stretches, chosen: Integers, wished: Integers, limit: int) -> Integers:
    """Hand out the slack, so that each graph can find a plan between two of its offers."""
    rooms = chosen.copy()

    def grow(direction: Integers, most: float) -> None:
        cost = stretches.needs(direction) - stretches.base
        slack = limit - stretches.needs(rooms)
        pairs = zip(slack[cost > 0].tolist(), cost[cost > 0].tolist(), strict=True)
        times = min([most, *(free / used for free, used in pairs)])
        # Just under, so that rounding cannot cross the limit.
        rooms[:] += (direction * times * (1 - 1e-12)).astype(np.int64)

    grow((wished - chosen).clip(min=0), most=1)
    for part in (KEPT, FORWARD, BACKWARD):
        for graph in range(len(rooms)):
            direction = np.zeros_like(rooms)
            direction[graph, part] = 1
            wanted = max(wished[graph, part] - rooms[graph, part], 0) + 1
            grow(direction, most=wanted if part == KEPT else limit)
    return rooms
