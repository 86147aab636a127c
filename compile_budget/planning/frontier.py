"""Search for the fastest plan under a limit on the peak. This is the `peak` solver.

The limit decides only how far the search goes, never which plans it examines. That is why a lower
limit cannot give a higher peak.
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

# Memory can always be traded for more time, until the time is quadratic. So the search stops at the
# first multiple of the fastest plan's time, or at the second if the step could not run otherwise.
MOST_SLOWDOWN, LAST_RESORT_SLOWDOWN = 2.0, 3.0
# A batch of evictions only estimates its effect, so it can miss its target and need another. Each
# costs a simulation, and this cap bounds the work on a target that is out of reach.
_MOST_EVICTION_BATCHES = 6
# A rival minimum cut prices a byte a little above what eviction just paid for one, so that it tends
# to save less. A much higher price would give cuts that are too slow to win.
_CUT_PRICE_MARKUP = 1.2
# The local search on a small graph starts from the plans for this many evenly spaced limits. More
# would cover the range better, at the cost of a bisection each.
_SMALL_GRAPH_START_PLANS = 8


class _StepSizes(NamedTuple):
    """How finely the search moves, in shares of the current peak."""

    first_step: float  # how far each plan aims below the last, until a target is missed
    last_step: float  # each miss cuts the step to a third, and the search ends at this size
    resolution: float  # bisection ends when its two ends are this close


# Smaller steps find plans nearer to the limit, and take more simulations.
_FINE = _StepSizes(0.25, 0.015, 0.01)
# A graph of more ops than this, some fifty transformer blocks, is slow to simulate. It is searched
# in larger steps.
_LARGE_GRAPH_OPS, _COARSE = 6000, _StepSizes(0.45, 0.06, 0.04)


def _faster(plan: Plan, rival: Plan, limit: int) -> Plan:
    """Return `rival` if it fits the limit and is faster, and otherwise `plan`."""
    return rival if rival.peak <= limit and rival.seconds < plan.seconds else plan


class Frontier:
    """One graph's trade-off between peak and time, which is searched as far as it is asked for.

    `plain` is the plan that saves what plain compile saves. The search stops at plans that take
    about `slowdown` times as long as the fastest.
    """

    def __init__(self, simulator: Simulator, plain: Plan, slowdown: float = MOST_SLOWDOWN) -> None:
        self._simulator, self._plain = simulator, plain
        graph = simulator.graph
        # A small price, so that of two sets that take equally long the smaller one wins.
        saved = cheapest_saved_set(graph, seconds_per_byte=0.25 / graph.rates.bytes)
        self.fastest = with_free_moves(simulator, plan_saving(simulator, saved), True)
        self._most_seconds = slowdown * self.fastest.seconds
        self._step_sizes = _COARSE if len(graph.ops) > _LARGE_GRAPH_OPS else _FINE
        self._ladder: list[Plan] = []
        self._cuts: dict[tuple[int, ...], Plan] = {}
        self._descent = self._descend()

    def lowest(self) -> Plan:
        """Return the plan with the lowest peak that the search finds."""
        return self.fastest_within(0)

    def fastest_within(self, limit: int) -> Plan:
        """Return the fastest plan found whose peak is within the limit, or else the lowest one."""
        if self._plain.peak <= limit:
            return self._plain
        if is_small(self._simulator.graph):
            plans = self._all_of_small_graph
            plan = next((plan for plan in reversed(plans) if plan.peak <= limit), plans[0])
        else:
            plan = self._search(limit)
        return min(self._plain, plan, key=lambda plan: plan.peak)

    def ladder(self) -> list[Plan]:
        """Return the plans that the search steps through, from the fastest down to the lowest."""
        lowest = self.lowest()
        return [*self._ladder, lowest]

    def lowered_from(self, plan: Plan) -> list[Plan]:
        """Return the plan followed by ever lower ones, none of which holds what it drops."""
        plans, step = [plan], self._step_sizes.first_step
        prices: Prices = {}
        while step > self._step_sizes.last_step:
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
        limits = (
            low + (high - low) * step // _SMALL_GRAPH_START_PLANS
            for step in range(_SMALL_GRAPH_START_PLANS)
        )
        return improved(self._simulator, [self._plain, *map(self._search, limits)])

    def _search(self, limit: int) -> Plan:
        while not self._ladder or self._ladder[-1].peak > limit:
            lower_plan = next(self._descent, None)
            if lower_plan is None:
                return self._ladder[-1]
            self._ladder.append(lower_plan)
        place = next(i for i, lower_plan in enumerate(self._ladder) if lower_plan.peak <= limit)
        if place == 0:
            return self._ladder[0]
        return self._bisect(self._ladder[place], self._ladder[place - 1], limit)

    def _descend(self) -> Iterator[Plan]:
        """Yield plans of falling peak, starting with the fastest."""
        plan, step = self.fastest, self._step_sizes.first_step
        yield plan
        prices: Prices = {}
        cuts_help = self._step_sizes is _FINE
        while step > self._step_sizes.last_step:
            target = int(plan.peak * (1 - step))
            lower = self._lowered(plan, target, prices)
            if lower.peak > target and (recomputed := self._recomputed_to_overwrite(lower)):
                lower = min(
                    lower, self._lowered(recomputed, target, {}), key=lambda plan: plan.peak
                )
            if lower.peak > target:
                step /= 3
                # Evictions for a target that was missed cost time and gained nothing.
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

    def _recomputed_to_overwrite(self, plan: Plan) -> Plan | None:
        """Recompute the largest saved value that ends at the peak, so that it can be overwritten.

        Eviction cannot see this gain, because the value is in memory at the peak either way. Return
        None if there is no large such value, or if the plan would be too slow.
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
        if value is None or graph.sizes[value] < plan.peak * self._step_sizes.first_step:
            return None
        drops = plan.drops()
        insort(drops[value], graph.boundary)
        recomputed = self._simulator.run(drops)
        return recomputed if recomputed.seconds <= self._most_seconds else None

    def _cut_at_price_between(self, higher: Plan, lower: Plan) -> Plan:
        """Return the minimum cut's plan at about the price per byte paid between the two plans.

        Eviction drops values one at a time. A cut can also swap a group for a smaller one.
        """
        price = (
            _CUT_PRICE_MARKUP
            * max(lower.seconds - higher.seconds, 0)
            / (higher.peak - lower.peak or 1)
        )
        saved = tuple(cheapest_saved_set(self._simulator.graph, price))
        if saved not in self._cuts:  # A wide range of prices gives the same cut.
            self._cuts[saved] = plan_saving(self._simulator, saved)
        return self._cuts[saved]

    def _bisect(self, fitting: Plan, above: Plan, limit: int) -> Plan:
        """Return the fastest plan found within the limit, between one that fits and one above it.

        Only plans that peak between the two ends are taken, so a lower limit never peaks higher.
        """
        low, high = fitting.peak, above.peak
        prices: Prices = {}
        while high - low > max(high * self._step_sizes.resolution, 1):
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
        for _ in range(_MOST_EVICTION_BATCHES):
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
