"""The peak solver: the fastest plan found for each peak.

The plans examined never depend on the limit, only how far the search goes does. That is
why a lower limit cannot give a higher peak.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property

from compile_budget.planning.eviction import Evictor
from compile_budget.planning.mincut import cheapest_saved_set
from compile_budget.planning.neighbours import improved, is_small
from compile_budget.planning.refill import refilled
from compile_budget.planning.saving import plan_saving, with_free_moves
from compile_budget.planning.simulator import Plan, Simulator

# Memory can always be traded for more time, down to quadratic. The search stops here.
MOST_SLOWDOWN = 2.0
_FIRST_STEP = 0.25
_LAST_STEP = 0.015
_RESOLUTION = 0.01
_MOST_BATCHES = 6
_SMALL_LIMITS = 8


class Frontier:
    def __init__(self, simulator: Simulator, plain: Plan) -> None:
        self._simulator, self._plain = simulator, plain
        graph = simulator.graph
        # A small price, so that of two sets that take equally long the smaller one wins.
        saved = cheapest_saved_set(graph, seconds_per_byte=0.25 / graph.rates.bytes)
        self._fastest = with_free_moves(simulator, plan_saving(simulator, saved), True)
        self._most_seconds = MOST_SLOWDOWN * self._fastest.seconds
        self._rungs: list[Plan] = []
        self._descent = self._descend()

    def lowest(self) -> Plan:
        return self.fastest_within(0)

    def fastest_within(self, limit: int) -> Plan:
        """The fastest plan found that peaks at or under the limit, or else the lowest one."""
        if self._plain.peak <= limit:
            return self._plain
        if is_small(self._simulator.graph):
            plans = self._all_of_small_graph
            plan = next((plan for plan in reversed(plans) if plan.peak <= limit), plans[0])
        else:
            plan = self._search(limit)
        return min(self._plain, plan, key=lambda plan: plan.peak)

    @cached_property
    def _all_of_small_graph(self) -> list[Plan]:
        low, high = self._search(0).peak, self._plain.peak
        limits = (low + (high - low) * step // _SMALL_LIMITS for step in range(_SMALL_LIMITS))
        return improved(self._simulator, [self._plain, *map(self._search, limits)])

    def _search(self, limit: int) -> Plan:
        while not self._rungs or self._rungs[-1].peak > limit:
            rung = next(self._descent, None)
            if rung is None:
                return self._rungs[-1]
            self._rungs.append(rung)
        place = next(i for i, rung in enumerate(self._rungs) if rung.peak <= limit)
        if place == 0:
            return self._rungs[0]
        return self._bisect(self._rungs[place], self._rungs[place - 1], limit)

    def _descend(self) -> Iterator[Plan]:
        plan, step = self._fastest, _FIRST_STEP
        yield plan
        prices: dict[tuple[int, int], float] = {}
        while step > _LAST_STEP:
            target = int(plan.peak * (1 - step))
            lower = self._lowered(plan, target, prices)
            if lower.peak > target:
                step /= 3
            if lower.peak < plan.peak:
                plan = lower
                yield plan

    def _bisect(self, fitting: Plan, above: Plan, limit: int) -> Plan:
        """Only plans that peak between the two ends are taken, which keeps the answers in order."""
        low, high = fitting.peak, above.peak
        prices: dict[tuple[int, int], float] = {}
        while high - low > max(high * _RESOLUTION, 1):
            middle = (low + high) // 2
            found = (self._lowered(above, middle, prices), self._refilled(fitting, middle))
            between = [plan for plan in found if fitting.peak <= plan.peak <= middle]
            plan = min(fitting, *between, key=lambda plan: plan.seconds)
            if plan.peak > limit:
                high, above = plan.peak, plan
            else:
                low, fitting = middle, plan
        return fitting

    def _lowered(self, plan: Plan, target: int, prices: dict[tuple[int, int], float]) -> Plan:
        best = plan
        for _ in range(_MOST_BATCHES):
            evictor = Evictor(plan, target)
            evictor.reach_target(prices, self._most_seconds - plan.seconds)
            if not evictor.moves:
                break
            plan = self._simulator.run(evictor.drops())
            if plan.peak < best.peak:
                best = plan
            if plan.peak <= target:
                break
        return self._refilled(best, max(target, best.peak))

    def _refilled(self, plan: Plan, limit: int) -> Plan:
        drops = refilled(plan, limit)
        if drops is None:
            return plan
        fuller = self._simulator.run(drops)
        return fuller if fuller.peak <= limit and fuller.seconds < plan.seconds else plan
