"""Choose a plan for a joint graph, by running the requested solver on the graph's variants."""

from __future__ import annotations

import copy
import functools
import logging
import math
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from compile_budget.capture.joint import Joint
from compile_budget.config.options import LARGEST_LIMIT, PEAK, Options
from compile_budget.ir.nodes import module_of
from compile_budget.partition.choice import Choice, Request, Retry
from compile_budget.partition.knapsack_cut import KnapsackInstance
from compile_budget.partition.variant import Variant
from compile_budget.passes import REWRITES, Notes
from compile_budget.passes.interface import Context, Declined, LeftWhole, Phase
from compile_budget.planning.candidates import (
    Candidates,
    FixedCandidates,
    JoinedCandidates,
    PeakCandidates,
)
from compile_budget.planning.footprint import (
    Footprint,
    footprint_of,
    holding,
    incoming_bytes,
)
from compile_budget.planning.frontier import LAST_RESORT_SLOWDOWN
from compile_budget.planning.graph import Freed
from compile_budget.planning.relaxing import relaxed
from compile_budget.planning.simulator import Plan
from compile_budget.translate.translation import Translation

logger = logging.getLogger(__name__)
# Tiling a region, or freeing the gradients, means planning the graph once more. That is not worth
# the time if they are under this share of plain compile's peak.
_LEAST_REGION_SHARE = _LEAST_GRADIENT_SHARE = 1 / 32


class Planner:
    """The planner of one joint graph, which shares its work between any number of requests."""

    def __init__(
        self,
        joint: Joint,
        options: Options,
        rewrites: Notes,
        as_given: Callable[[], Any] | None = None,
        stock: Joint | None = None,
    ) -> None:
        """Take the prepared joint graph, and notes on the `rewrites` that were applied to it.

        `as_given` prepares the graph without those rewrites, if any applied. `stock` is the graph
        without the user's patterns too, if there are any.
        """
        start = time.perf_counter()
        self._options = options
        self._as_given = as_given and functools.cache(lambda: Variant(as_given(), options, {}))
        self.traced = Variant(joint, options, rewrites)
        self._stock = Variant(stock, options, {}).without_barrier if stock else None
        self._freed: Freed = ()
        self._declined: Notes = {}
        self._left_whole: dict[str, LeftWhole] = {}
        self._warnings: list[str] = []
        self.shared_seconds = time.perf_counter() - start

    def freeing(self, freed: Freed) -> Planner:
        """Return a planner that assumes these gradients are freed as they are handed over."""
        planner = copy.copy(self)
        planner.traced, planner._freed = self.traced.freeing(freed), freed
        planner._variants = [planner.traced, *(x.freeing(freed) for x in self._variants[1:])]
        vars(planner).pop("as_given", None)
        return planner

    @functools.cached_property
    def as_given(self) -> Variant:
        """Return the variant without our rewrites, which is what plain compile would run."""
        if self._as_given is None:
            return self.traced
        return self._as_given().freeing(self._freed)

    @functools.cached_property
    def _variants(self) -> list[Variant]:
        """Return what the peak solver weighs: the graph as traced, with tiles, with offloads."""
        traced, translation, options = self.traced, self.traced.translation, self._options
        joint = translation.joint
        # The lowest plan holds at least what the step ends with, however much plain compile saves.
        least_bytes = min(
            int(traced.plain.peak * _LEAST_REGION_SHARE), int(traced.plain.memory[-1]) // 2
        )
        context = Context(translation.fuses, joint, least_bytes, options.code, self._left_whole)
        variants, applied = [traced], traced.rewrites
        for name, _, rewrite, _ in (each for each in REWRITES if each.phase is Phase.VARIANT):
            try:
                graph, places = rewrite(joint.module.graph, context)
                prepared = joint.prepared_like(module_of(graph, joint.module))
                variants.append(Variant(prepared, options, applied | {name: places}))
                applied = applied | {name: places}
            except Declined as reason:
                self._declined[name] = str(reason)
            except Exception as error:  # The others can still be held to the budget.
                logger.debug("%s failed.", name, exc_info=True)
                self._declined[name] = f"tiling failed. {type(error).__name__}: {error}"
                self._warnings.append(
                    f"No plan has the rewrite {name!r}, as {self._declined[name]}"
                )
        if options.host_memory and translation.device.link:
            lowest = min(reversed(variants), key=lambda each: each.frontier.lowest().peak)
            variants += lowest.hosting(options.host_memory)
        return variants

    def own(self, request: Request) -> Choice:
        """Return the plan of the solver that the request names."""
        traced = self.traced
        (plan, *others), instance = self._own_plans(request)
        number, variant = 0, traced
        if plan.graph.values is not traced.plain.graph.values:
            graphs = (each.plain.graph for each in self._variants)
            number = [graph.values is plan.graph.values for graph in graphs].index(True)
            variant = self._variants[number]
        has_rival = request.options.solver == PEAK and not request.is_lowest_memory
        has_rival &= not (request.limits_what_is_kept and request.capture.is_block)
        is_weighed = request.options.solver == PEAK
        why_not = "a plan without it is as good" if is_weighed else "it needs solver='peak'"
        return replace(
            self._choice(request, variant, plan, instance, why_not),
            variant=number,
            plain=traced.without_barrier.handing_over({}),
            untiled=traced.translation,
            plain_floor=traced.freeing(request.freed).plain_floor if has_rival else None,
            runner_up=others[0].peak if others else None,
        )

    def plain(self, request: Request) -> Choice:
        """Return the plan that saves what plain compile saves."""
        variant, instance = self.as_given, None
        plan = variant.without_barrier
        if request.quota:
            (plan,) = holding([variant.plain], request.quota.held, request.freed)
        if (saved_limit := self._saved_limit(request.options)) is not None:
            _, instance = variant.knapsack.within_bytes(request.options.solver, saved_limit)
        return self._choice(request, variant, plan, instance, "plain compile's saved set is used")

    def _choice(
        self,
        request: Request,
        variant: Variant,
        plan: Plan,
        instance: KnapsackInstance | None,
        why_not: str,
    ) -> Choice:
        """Build a `Choice`. `why_not` explains each unused rewrite that gave no reason itself."""
        return Choice(
            request=request,
            traced=self.traced.translation.joint,
            translation=variant.translation,
            plan=plan,
            plain=variant.without_barrier.handing_over({}),
            untiled=variant.translation,
            stock=self._stock,
            saved_limit=self._saved_limit(request.options),
            knapsack=instance or variant.knapsack.instance_of(plan),
            loss_bytes=self.traced.loss_bytes,
            variant=0,
            left_whole=[*self._left_whole.values()],
            rewrites={each.name: why_not for each in REWRITES} | variant.rewrites | self._declined,
            warnings=self._warnings,
        )

    def _saved_limit(self, options: Options) -> int | None:
        budget = options.activation_memory_budget
        is_share_of_saved = budget is not None and options.solver != PEAK
        return int((budget or 0) * self.traced.plain.saved_bytes) if is_share_of_saved else None

    def _own_plans(self, request: Request) -> tuple[list[Plan], KnapsackInstance | None]:
        """Return the solver's plans, the best first, and its knapsack if it solved one."""
        traced, options, retry = self.traced, request.options, request.retry
        if request.plan:
            return [request.plan], None
        if request.is_lowest_memory:
            return [self._lowest_memory(request)], None
        if quota := request.quota:
            groups = JoinedCandidates([group for group, _ in self.candidates(options.solver)])
            candidates = groups.holding(quota.held, request.freed)
            return [candidates.within(retry.bounds or quota.bounds, quota.given)], None
        if (saved_limit := self._saved_limit(options)) is not None:
            plan, instance = traced.knapsack.within_bytes(options.solver, saved_limit)
            return [plan], instance
        if (budget := options.activation_memory_budget) is not None:
            lowest = min(each.frontier.lowest().peak for each in self._trusted(retry))
            share = lowest + int(
                budget * max(traced.without_barrier.handing_over({}).peak - lowest, 0)
            )
            if request.limits_what_is_kept:
                return [
                    self._limiting_what_is_kept(
                        budget, LARGEST_LIMIT if request.capture.is_block else share
                    )
                ], None
            return self._ranked(share, retry, lambda x: x.frontier.fastest_within(share)), None
        limit = options.peak_memory if retry.peak is None else retry.peak
        assert limit is not None
        if options.solver == PEAK:
            return self._ranked(limit, retry, lambda each: each.fastest_within(limit)), None
        plan, instance = traced.knapsack.within_peak(options.solver, limit, traced.loss_bytes)
        return [plan], instance

    def _lowest_memory(self, request: Request) -> Plan:
        """Return the safest plan for an unknown step, which may or may not free its gradients."""
        capture = request.capture
        gradients_matter = capture.parameter_bytes > self.traced.plain.peak * _LEAST_GRADIENT_SHARE
        freed = tuple(
            (x, 0) for x in capture.parameters if gradients_matter and not request.why_one_stage
        )
        groups = [PeakCandidates(each.plain).holding(()) for each in self._variants]
        # In a table it stays in use for the longest batches, so it must be the lowest.
        other_calls = capture.likely_calls - 1 if request.is_for_a_table else 0
        modes = [False, True][: 1 + bool(other_calls)] if request.is_for_a_table else [True]
        plans = [
            group.lowest_memory_either_way(freed, keeps_least)
            for group in groups
            for keeps_least in modes
        ]

        def need(plan: Plan) -> int:
            kept = footprint_of(plan, 0).kept
            # This is twice the mean need of the two cases: gradients held, and gradients freed.
            return plan.peak + holding([plan], (), freed)[0].peak + 2 * other_calls * kept

        best = min(plans, key=need)
        room = request.options.peak_memory or LARGEST_LIMIT
        if request.is_for_a_table and holding([best], (), freed)[0].peak > room:
            plain = groups[plans.index(best) // len(modes)].plain
            deeper = PeakCandidates(plain, LAST_RESORT_SLOWDOWN).lowest_memory_either_way(
                freed, False
            )
            return min(best, deeper, key=need)
        return best

    def _limiting_what_is_kept(self, budget: float, most: int) -> Plan:
        """Return a plan that is no worse than a knapsack's in any part of its footprint.

        It aims for peaks of at most `most` bytes too. A budget of 0 gives the lowest-memory plan.
        """
        traced, given = self.traced, incoming_bytes(self.traced.plain)
        rival, _ = traced.knapsack.within_bytes("dp", int(budget * traced.plain.saved_bytes))
        kept, *peaks = footprint_of(rival, given)
        most = most if budget else 0
        bounds = Footprint(kept, *(min(peak, most) for peak in peaks))
        bounds = bounds._replace(
            backward=LARGEST_LIMIT
        )  # Only `backward_freeing` counts the hooks.
        groups = [PeakCandidates(each.plain) for each in self._variants]
        plans = [rival, *(each.within(bounds, given) for each in groups)]

        def rank(plan: Plan) -> tuple[float, ...]:
            used = footprint_of(plan, given)
            over = max(
                used.forward - bounds.forward, used.backward_freeing - bounds.backward_freeing, 0
            )
            return max(used.kept - kept * bool(budget), 0), over, plan.seconds

        return min([*plans, *(each.lowest_memory for each in groups)], key=rank)

    def _trusted(self, retry: Retry) -> list[Variant]:
        """Return the variants, except those whose code needed far more than was simulated."""
        return [each for number, each in enumerate(self._variants) if number not in retry.misjudged]

    def _ranked(self, limit: int, retry: Retry, solve: Callable[[Variant], Plan]) -> list[Plan]:
        """Return the variants' plans: those that fit by their time, then the rest by their peak."""
        is_easy = self.traced.plain.peak <= limit and not retry.misjudged
        plans: list[Plan] = []
        for variant in [self.traced] if is_easy else self._trusted(retry):
            fitting = (plan.seconds for plan in plans if plan.peak <= limit)
            # Under a share only a runner-up shows that the winner was misjudged.
            may_win = min(fitting, default=math.inf) > variant.least_seconds
            if may_win or not self._options.peak_memory:
                room = max(limit, (plan := solve(variant)).peak) - plan.memory
                room[plan.boundary_slot] -= self.traced.loss_bytes
                plans.append(relaxed(plan, room))
        return sorted(plans, key=lambda plan: (max(plan.peak, limit), plan.seconds))

    def candidates(self, solver: str) -> list[tuple[Candidates, Translation]]:
        """Return the solver's plans for each variant that it weighs. The search runs later."""
        if solver == PEAK:
            return [(PeakCandidates(each.plain), each.translation) for each in self._variants]
        plans = self.traced.knapsack.over_all_budgets(solver)
        return [(FixedCandidates(self.traced.plain, plans), self.traced.translation)]
