"""The peak solver: the fastest plan found for each peak.

The plans examined never depend on the limit, only how far the search goes does. That is
why a lower limit cannot give a higher peak.
"""

from __future__ import annotations

from bisect import insort
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from compile_budget.planning.eviction import Prices
from compile_budget.planning.mincut import cheapest_saved_set
from compile_budget.planning.neighbours import improved, is_small
from compile_budget.planning.refill import refilled
from compile_budget.planning.saving import plan_saving, with_free_moves
from compile_budget.planning.simulator import Plan, Simulator
from compile_budget.planning.trading import Trader

# Memory can always be traded for more time, down to quadratic. The search stops at the first
# figure, or at the second if the step could not run at all otherwise.
MOST_SLOWDOWN, LAST_RESORT = 2.0, 3.0
_MOST_BATCHES = 6
_CUT_MARKUP = 1.2
_SMALL_LIMITS = 8


class _Pace(NamedTuple):
    """Shares of the peak."""

    first_step: float
    last_step: float
    resolution: float


_FINE = _Pace(0.25, 0.015, 0.01)
# Simulating a graph of this many ops, some fifty transformer blocks, is slow enough to ration.
_LARGE_GRAPH, _COARSE = 6000, _Pace(0.45, 0.06, 0.04)


def _faster(plan: Plan, rival: Plan, limit: int) -> Plan:
    return rival if rival.peak <= limit and rival.seconds < plan.seconds else plan


class Frontier:
    def __init__(self, simulator: Simulator, plain: Plan, slowdown: float = MOST_SLOWDOWN) -> None:
        self._simulator, self._plain = simulator, plain
        graph = simulator.graph
        # A small price, so that of two sets that take equally long the smaller one wins.
        saved = cheapest_saved_set(graph, seconds_per_byte=0.25 / graph.rates.bytes)
        self.fastest = with_free_moves(simulator, plan_saving(simulator, saved), True)
        self._most_seconds = slowdown * self.fastest.seconds
        self._pace = _COARSE if len(graph.ops) > _LARGE_GRAPH else _FINE
        self._rungs: list[Plan] = []
        self._cuts: dict[tuple[int, ...], Plan] = {}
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

    def ladder(self) -> list[Plan]:
        """Plans from the fastest down to the lowest."""
        lowest = self.lowest()
        return [*self._rungs, lowest]

    def lowered_from(self, plan: Plan) -> list[Plan]:
        """The plan and ever lower ones, none of which holds what it drops."""
        plans, step = [plan], self._pace.first_step
        prices: Prices = {}
        while step > self._pace.last_step:
            target = int(plans[-1].peak * (1 - step))
            lower = self._evicted(plans[-1], target, prices)
            if lower.peak > target or lower is plans[-1]:
                step /= 3
            if lower is not plans[-1]:
                plans.append(lower)
        return plans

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
        plan, step = self.fastest, self._pace.first_step
        yield plan
        prices: Prices = {}
        cuts_help = self._pace is _FINE
        while step > self._pace.last_step:
            target = int(plan.peak * (1 - step))
            lower = self._lowered(plan, target, prices)
            if lower.peak > target and (remade := self._remade_to_overwrite(lower)):
                lower = min(lower, self._lowered(remade, target, {}), key=lambda plan: plan.peak)
            if lower.peak > target:
                step /= 3
                # Evictions made for a target that was missed cost time and gained nothing.
                if lower.peak < plan.peak:
                    lower = _faster(lower, self._lowered(plan, lower.peak, prices), lower.peak)
            elif cuts_help:
                rival = self._cut_at_price_between(plan, lower)
                cuts_help = rival.peak < plan.peak
                if cuts_help:
                    lower = _faster(lower, self._lowered(rival, target, {}), target)
            if lower.peak < plan.peak:
                plan = lower
                yield plan

    def _remade_to_overwrite(self, plan: Plan) -> Plan | None:
        """Remake the largest saved value that ends at the peak, so its memory can be written over.

        Eviction cannot see this gain, because the value is in memory at the peak either way.
        """
        graph, schedule, slot = plan.graph, plan.schedule, int(plan.memory.argmax())
        if (
            slot <= plan.boundary_slot
            or graph.is_kernel[schedule.steps[schedule.slot_first_step[slot]]]
        ):
            return None
        ending = (copy for copy in schedule.slot_inputs[slot] if schedule.last_slot[copy] == slot)
        saved = [
            schedule.copy_value[c] for c in ending if schedule.born_slot[c] < plan.boundary_slot
        ]
        value = max(saved, key=graph.sizes.__getitem__, default=None)
        if value is None or graph.sizes[value] < plan.peak * self._pace.first_step:
            return None
        drops = plan.drops()
        insort(drops[value], graph.boundary)
        remade = self._simulator.run(drops)
        return remade if remade.seconds <= self._most_seconds else None

    def _cut_at_price_between(self, higher: Plan, lower: Plan) -> Plan:
        """Eviction drops values one at a time. A cut can also swap a group for a smaller one."""
        price = (
            _CUT_MARKUP * max(lower.seconds - higher.seconds, 0) / (higher.peak - lower.peak or 1)
        )
        saved = tuple(cheapest_saved_set(self._simulator.graph, price))
        if saved not in self._cuts:  # A wide range of prices gives the same cut.
            self._cuts[saved] = plan_saving(self._simulator, saved)
        return self._cuts[saved]

    def _bisect(self, fitting: Plan, above: Plan, limit: int) -> Plan:
        """Only plans that peak between the two ends are taken, which keeps the answers in order."""
        low, high = fitting.peak, above.peak
        prices: Prices = {}
        while high - low > max(high * self._pace.resolution, 1):
            middle = (low + high) // 2
            plan = self._lowered(above, middle, prices)
            if not fitting.peak < plan.peak <= middle:
                plan = self._refilled(fitting, middle, prices)
            if plan.peak < fitting.peak or plan.seconds >= fitting.seconds:
                plan = fitting
            if plan.peak > limit:
                high, above = plan.peak, plan
            else:
                low, fitting = middle, plan
        return fitting

    def _lowered(self, plan: Plan, target: int, prices: Prices) -> Plan:
        lower = self._evicted(plan, target, prices)
        return self._refilled(lower, max(target, lower.peak), prices)

    def _evicted(self, plan: Plan, target: int, prices: Prices) -> Plan:
        best = plan
        for _ in range(_MOST_BATCHES):
            if plan.peak <= target:
                break
            evictor = Trader(plan, target)
            evictor.reach_target(prices, self._most_seconds - plan.seconds)
            if not evictor.moves:
                break
            plan = self._simulator.run(evictor.drops())
            if plan.peak < best.peak:
                best = plan
        return best

    def _refilled(self, plan: Plan, limit: int, prices: Prices) -> Plan:
        drops = refilled(plan, limit)
        if drops is None:
            return plan
        # Holding one value moves others' recomputation too, which can overshoot.
        return _faster(plan, self._evicted(self._simulator.run(drops), limit, prices), limit)
