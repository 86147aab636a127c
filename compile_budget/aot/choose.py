"""Ask the right solver for a plan."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable

from compile_budget.aot.choice import Choice, Goal
from compile_budget.aot.chunking import chunked
from compile_budget.aot.joint import Joint
from compile_budget.aot.knapsack_cut import KnapsackPlanner
from compile_budget.aot.translate import Translation
from compile_budget.options import Options
from compile_budget.planning.footprint import ShiftedFrontier, at_turn, incoming_bytes
from compile_budget.planning.frontier import Frontier
from compile_budget.planning.menu import FixedMenu, JoinedMenu, Menu, PeakMenu
from compile_budget.planning.saving import plan_saving
from compile_budget.planning.simulator import Plan, Simulator
from compile_budget.solvers import PEAK

# Beside the output and its gradient, cross-entropy holds two tensors of that size, and
# `square().mean()` three.
_COPIES_IN_A_LOSS = 3
# Logits under this share of plain compile's peak are not worth planning the graph twice for.
_LEAST_LOGITS = 1 / 32


class Form:
    """One way to write the joint graph, and the solvers' work on it."""

    def __init__(self, joint: Joint, fuses: bool, loss_chunks: int = 1) -> None:
        self.loss_chunks = loss_chunks
        self.plain_nodes, _ = joint.cut(bans=2)
        self.translation = Translation(joint, fuses, self.plain_nodes)
        self.simulator = Simulator(self.translation.graph)
        self.plain = plan_saving(self.simulator, self.translation.storages(self.plain_nodes))
        self.knapsack = KnapsackPlanner(self.translation, self.simulator, self.plain)
        self.loss_bytes = 0
        if not self.translation.returns_a_loss:
            self.loss_bytes = _COPIES_IN_A_LOSS * incoming_bytes(self.plain)

    @functools.cached_property
    def frontier(self) -> Frontier:
        return Frontier(self.simulator, self.plain)

    @functools.cached_property
    def _frontier_beside_a_loss(self) -> ShiftedFrontier:
        return ShiftedFrontier(self.simulator, self.plain, at_turn(self.loss_bytes))

    def fastest_within(self, limit: int) -> Plan:
        """With room for a loss outside the graph, if there is a plan that leaves it."""
        if self.loss_bytes:
            plan = self._frontier_beside_a_loss.fastest_within(limit)
            if max(plan.peak, plan.memory[plan.turn_slot] + self.loss_bytes) <= limit:
                return plan
        return self.frontier.fastest_within(limit)


class Chooser:
    """Plans one joint graph under any number of settings, sharing the work between them."""

    def __init__(self, joint: Joint, fuses: bool) -> None:
        start = time.perf_counter()
        self.traced = Form(joint, fuses)
        self.warnings: list[str] = []
        self._shared_seconds = time.perf_counter() - start

    @functools.cached_property
    def _forms(self) -> list[Form]:
        """What the peak solver weighs: the graph as traced, and with its loss in chunks."""
        traced, joint = self.traced, self.traced.translation.joint
        if not (traced.translation.fuses and traced.translation.returns_a_loss):
            return [traced]
        try:
            if rewritten := chunked(joint, int(traced.plain.peak * _LEAST_LOGITS)):
                module, chunks = rewritten
                return [traced, Form(joint.prepared_like(module), True, chunks)]
        except Exception as error:  # The traced form can still be held to the budget.
            cause = f"{type(error).__name__}: {error}"
            self.warnings.append(f"The loss is left whole, as chunking it failed. {cause}")
        return [traced]

    def choose(self, options: Options, goal: Goal) -> Choice:
        start, traced = time.perf_counter(), self.traced
        plain, budget = traced.plain, options.activation_memory_budget
        saved_limit, instance = None, None
        if goal.is_lean:
            leanest = [PeakMenu(form.plain).holding(()).leanest for form in self._forms]
            plan = min(leanest, key=lambda plan: plan.peak)
        elif goal.part is not None:
            menu = self._menu(options.solver).holding(goal.part.held)
            plan = menu.within(goal.room or goal.part.room, goal.part.given)
        elif budget is None:
            limit = options.peak_memory if goal.peak is None else goal.peak
            assert limit is not None
            if options.solver == PEAK:
                plan = self._fastest(limit, lambda form: form.fastest_within(limit))
            else:
                knapsack = traced.knapsack
                plan, instance = knapsack.within_peak(options.solver, limit, traced.loss_bytes)
        elif options.solver != PEAK:
            saved_limit = int(budget * plain.saved_bytes)
            plan, instance = traced.knapsack.within_bytes(options.solver, saved_limit)
        elif budget == 1:
            plan = plain
        else:
            lowest = min(form.frontier.lowest().peak for form in self._forms)
            share = lowest + int(budget * (plain.peak - lowest))
            plan = self._fastest(share, lambda form: form.frontier.fastest_within(share))
        seconds = self._shared_seconds + time.perf_counter() - start
        form = traced if plan.graph.ops is plain.graph.ops else self._forms[-1]
        return Choice(
            options=options,
            goal=goal,
            translation=form.translation,
            plan=plan,
            plain=plain,
            memory=plan.memory,
            saved_limit=saved_limit,
            knapsack=instance or form.knapsack.instance_of(plan),
            plan_seconds=seconds,
            menus={solver: self._menu(solver) for solver in goal.menus},
            loss_bytes=traced.loss_bytes,
            loss_chunks=form.loss_chunks,
        )

    def _fastest(self, limit: int, solve: Callable[[Form], Plan]) -> Plan:
        """Of the forms' plans, the fastest that fits, or else the lowest."""
        forms = [self.traced] if self.traced.plain.peak <= limit else self._forms
        return min(map(solve, forms), key=lambda plan: (max(plan.peak, limit), plan.seconds))

    def _menu(self, solver: str) -> Menu:
        if solver == PEAK:
            return JoinedMenu([PeakMenu(form.plain) for form in self._forms])
        return FixedMenu(self.traced.plain, self.traced.knapsack.over_all_budgets(solver))
