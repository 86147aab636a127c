"""Offer the plans of one graph from which a limit on a step of several graphs can choose.

What such a graph keeps for its backward takes memory from every later graph, while its own peak
matters only while it runs. So its plans differ in two ways, and no single sequence from the fastest
plan to the lowest holds them all.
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
    footprint_of,
    holding,
    relaxed_within,
)
from compile_budget.planning.frontier import MOST_SLOWDOWN, Frontier
from compile_budget.planning.graph import Freed
from compile_budget.planning.mincut import cheapest_saved_set
from compile_budget.planning.saving import plan_saving
from compile_budget.planning.simulator import Bytes, Plan, Simulator

# Prices of a saved byte, as multiples of the time that it takes to write one. Each costs a minimum
# cut, so they are far apart. The first gives the fastest plan, and the last the one that saves
# least.
_SAVED_BYTE_PRICES = (0.25, 2, 8, 32, 128, 512, 8192, 1 << 24)


class Candidates(Protocol):
    """The plans that a solver offers for one graph. `plain` saves what plain compile saves."""

    @property
    def plain(self) -> Plan: ...

    @property
    def plans(self) -> Sequence[Plan]: ...

    def within(self, bounds: Footprint, given: int) -> Plan:
        """Return the fastest plan found that fits `bounds`, or else the one that misses least.

        One that fits is found if any of `plans` fits. `given` is as in `footprint_of`.
        """

    def holding(self, held: Collection[int], freed: Freed = ()) -> Candidates:
        """Return the candidates for a caller that holds only the outputs at positions `held`.

        The gradients in `freed` are freed as they are handed over.
        """


def _best_within(plans: Sequence[Plan], bounds: Footprint, given: int) -> Plan:
    def rank(plan: Plan) -> tuple[int, float]:
        excess = np.subtract(footprint_of(plan, given), bounds).clip(min=0)
        return int(excess.sum()), plan.seconds

    return min(plans, key=rank)


class FixedCandidates:
    """The candidates of a solver that offers only a fixed list of plans."""

    def __init__(self, plain: Plan, plans: Sequence[Plan]) -> None:
        self.plain, self.plans = plain, plans

    def within(self, bounds: Footprint, given: int) -> Plan:
        return _best_within(self.plans, bounds, given)

    def holding(self, held: Collection[int], freed: Freed = ()) -> FixedCandidates:
        plain, *plans = holding([self.plain, *self.plans], held, freed)
        return FixedCandidates(plain, plans)


class JoinedCandidates:
    """The candidates of several variants of one graph, of which the first is as traced."""

    def __init__(self, groups: Sequence[Candidates]) -> None:
        self._groups, self.plain = groups, groups[0].plain

    @property
    def plans(self) -> list[Plan]:
        return [plan for group in self._groups for plan in group.plans]

    def within(self, bounds: Footprint, given: int) -> Plan:
        if footprint_of(self.plain, given).within(bounds):
            return self.plain
        return _best_within([group.within(bounds, given) for group in self._groups], bounds, given)

    def holding(self, held: Collection[int], freed: Freed = ()) -> JoinedCandidates:
        return JoinedCandidates([group.holding(held, freed) for group in self._groups])


class PeakCandidates:
    """The candidates of the peak solver, which are searched for when first needed.

    The search stops at plans that take about `slowdown` times as long as the fastest.
    """

    def __init__(self, plain: Plan, slowdown: float = MOST_SLOWDOWN) -> None:
        self._simulator, self.plain, self._slowdown = Simulator(plain.graph), plain, slowdown

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the plans found so far, because a running search cannot be pickled."""
        found = {name: value for name, value in vars(self).items() if name == "plans"}
        return PeakCandidates, (self.plain, self._slowdown), found

    def holding(self, held: Collection[int], freed: Freed = ()) -> PeakCandidates:
        return PeakCandidates(holding([self.plain], held, freed)[0], self._slowdown)

    @cached_property
    def _frontier(self) -> Frontier:
        return Frontier(self._simulator, self.plain, self._slowdown)

    @cached_property
    def _cuts(self) -> list[Plan]:
        """Return the minimum cuts' plans, from the fastest to the one that saves least."""
        graph = self._simulator.graph
        sets = (
            cheapest_saved_set(graph, price / graph.rates.bytes) for price in _SAVED_BYTE_PRICES
        )
        return [plan_saving(self._simulator, sorted(saved)) for saved in dict.fromkeys(sets)]

    @cached_property
    def lowest_memory(self) -> Plan:
        """Return the plan that saves least, then peaks lowest: the safest for an unknown step."""
        return self._frontier.lowered_from(self._cuts[-1])[-1]

    def lowest_memory_either_way(self, freed: Freed, keeps_least: bool = True) -> Plan:
        """Return a lowest-memory plan that suits a step whether or not it frees `freed`.

        With `keeps_least`, saving little comes first. Without it, only the peak counts.
        """
        if not freed:
            return self.lowest_memory if keeps_least else self._frontier.lowest()
        graph = replace(self._simulator.graph, freed=freed)
        freeing = PeakCandidates(Simulator(graph).run(self.plain.drops()), self._slowdown)
        plan_if_freed = freeing.lowest_memory_either_way((), keeps_least)
        return self._frontier.lowered_from(self._simulator.run(plan_if_freed.drops()))[-1]

    @cached_property
    def plans(self) -> list[Plan]:
        lowered = (plan for cut in self._cuts[1:] for plan in self._frontier.lowered_from(cut))
        return [*map(relaxed_within, (self.plain, *self._frontier.ladder(), *lowered))]

    def within(self, bounds: Footprint, given: int) -> Plan:
        needs = footprint_of(self.plain, given)
        if needs.within(bounds):
            return relaxed_within(self.plain, bounds, given)
        # Bounds beyond plain compile's needs would only make the search's steps coarser.
        kept, forward, backward, backward_freeing = (min(size, 2 * max(needs)) for size in bounds)
        top = max(kept, forward, min(backward, backward_freeing))

        def shift(plan: Plan) -> Bytes:
            boundary = plan.boundary_slot
            later = np.minimum(backward - plan.spared[boundary + 1 :], backward_freeing)
            return top - np.r_[np.full(boundary, forward), kept, later] - callers_bytes(plan, given)

        fitted = ShiftedFrontier(self._simulator, self.plain, shift).fastest_within(top)
        return _best_within(
            [relaxed_within(x, bounds, given) for x in (fitted, *self.plans)], bounds, given
        )
