"""The plans on offer for one graph of a step that has several.

What such a graph keeps for its backward weighs on every later graph, while its own peak
weighs only on itself. So its plans differ in two ways, and no single ladder holds them all.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from compile_budget.planning.footprint import (
    Footprint,
    ShiftedFrontier,
    callers_bytes,
    eased_within,
    footprint_of,
    holding,
)
from compile_budget.planning.frontier import MOST_SLOWDOWN, Frontier
from compile_budget.planning.graph import Freed
from compile_budget.planning.mincut import cheapest_saved_set
from compile_budget.planning.saving import plan_saving
from compile_budget.planning.simulator import Bytes, Plan, Simulator

# Prices of a saved byte, as multiples of the time that it takes to write one.
_PRICES = (0.25, 2, 8, 32, 128, 512, 8192, 1 << 24)


class Candidates(Protocol):
    @property
    def plain(self) -> Plan: ...

    @property
    def plans(self) -> Sequence[Plan]: ...

    def within(self, bounds: Footprint, given: int) -> Plan:
        """The fastest plan found that fits. One is found if any of `plans` fits."""

    def holding(self, held: Collection[int], freed: Freed = ()) -> Candidates:
        """The same for a caller that holds only the outputs at these positions."""


def _best(plans: Sequence[Plan], bounds: Footprint, given: int) -> Plan:
    def rank(plan: Plan) -> tuple[int, float]:
        excess = np.subtract(footprint_of(plan, given), bounds).clip(min=0)
        return int(excess.sum()), plan.seconds

    return min(plans, key=rank)


class FixedCandidates:
    """For a solver that offers only these plans."""

    def __init__(self, plain: Plan, plans: Sequence[Plan]) -> None:
        self.plain, self.plans = plain, plans

    def within(self, bounds: Footprint, given: int) -> Plan:
        return _best(self.plans, bounds, given)

    def holding(self, held: Collection[int], freed: Freed = ()) -> FixedCandidates:
        plain, *plans = holding([self.plain, *self.plans], held, freed)
        return FixedCandidates(plain, plans)


class JoinedCandidates:
    """The plans of several variants of one graph. The first is the one that was traced."""

    def __init__(self, groups: Sequence[Candidates]) -> None:
        self._groups, self.plain = groups, groups[0].plain

    @property
    def plans(self) -> list[Plan]:
        return [plan for group in self._groups for plan in group.plans]

    def within(self, bounds: Footprint, given: int) -> Plan:
        if footprint_of(self.plain, given).within(bounds):
            return self.plain
        return _best([group.within(bounds, given) for group in self._groups], bounds, given)

    def holding(self, held: Collection[int], freed: Freed = ()) -> JoinedCandidates:
        return JoinedCandidates([group.holding(held, freed) for group in self._groups])


class PeakCandidates:
    def __init__(self, plain: Plan, slowdown: float = MOST_SLOWDOWN) -> None:
        self._simulator, self.plain, self._slowdown = Simulator(plain.graph), plain, slowdown

    def __reduce__(self) -> tuple[Any, ...]:
        """A search cannot be pickled while it runs, but the plans that it has found can."""
        found = {name: value for name, value in vars(self).items() if name == "plans"}
        return PeakCandidates, (self.plain, self._slowdown), found

    def holding(self, held: Collection[int], freed: Freed = ()) -> PeakCandidates:
        return PeakCandidates(holding([self.plain], held, freed)[0], self._slowdown)

    @cached_property
    def _frontier(self) -> Frontier:
        return Frontier(self._simulator, self.plain, self._slowdown)

    @cached_property
    def _cuts(self) -> list[Plan]:
        """From the fastest to the one that keeps least."""
        graph = self._simulator.graph
        sets = (cheapest_saved_set(graph, price / graph.rates.bytes) for price in _PRICES)
        return [plan_saving(self._simulator, sorted(saved)) for saved in dict.fromkeys(sets)]

    @cached_property
    def lowest_memory(self) -> Plan:
        """Keeps least, and then peaks lowest: the safest plan while the step is unknown."""
        return self._frontier.lowered_from(self._cuts[-1])[-1]

    def lowest_memory_either_way(self, freed: Freed, keeps_least: bool = True) -> Plan:
        """Whether or not these gradients will turn out to be freed."""
        if not freed:
            return self.lowest_memory if keeps_least else self._frontier.lowest()
        graph = replace(self._simulator.graph, freed=freed)
        freeing = PeakCandidates(Simulator(graph).run(self.plain.drops()), self._slowdown)
        handing = freeing.lowest_memory_either_way((), keeps_least)
        return self._frontier.lowered_from(self._simulator.run(handing.drops()))[-1]

    @cached_property
    def plans(self) -> list[Plan]:
        lowered = (plan for cut in self._cuts[1:] for plan in self._frontier.lowered_from(cut))
        return [*map(eased_within, (self.plain, *self._frontier.ladder(), *lowered))]

    def within(self, bounds: Footprint, given: int) -> Plan:
        needs = footprint_of(self.plain, given)
        if needs.within(bounds):
            return eased_within(self.plain, bounds, given)
        # Bounds beyond plain compile's needs would only make the search's steps coarser.
        kept, forward, backward, handing = (min(size, 2 * max(needs)) for size in bounds)
        top = max(kept, forward, min(backward, handing))

        def shift(plan: Plan) -> Bytes:
            boundary = plan.boundary_slot
            later = np.minimum(backward - plan.spared[boundary + 1 :], handing)
            return top - np.r_[np.full(boundary, forward), kept, later] - callers_bytes(plan, given)

        fitted = ShiftedFrontier(self._simulator, self.plain, shift).fastest_within(top)
        return _best([eased_within(x, bounds, given) for x in (fitted, *self.plans)], bounds, given)
