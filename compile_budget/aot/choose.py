"""Ask the right solver for a plan."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from compile_budget.aot.choice import Choice, Goal
from compile_budget.aot.chunking import chunked
from compile_budget.aot.joint import Joint
from compile_budget.aot.knapsack_cut import Instance, KnapsackPlanner
from compile_budget.aot.translate import Translation
from compile_budget.aot.workspace import MOST_FOR_TRIALS
from compile_budget.options import Options
from compile_budget.planning.footprint import (
    Footprint,
    ShiftedFrontier,
    at_turn,
    footprint_of,
    holding,
    incoming_bytes,
)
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

    def __init__(self, joint: Joint, fuses: bool, allowance: int, loss_chunks: int = 1) -> None:
        self.loss_chunks = loss_chunks
        self.plain_nodes, _ = joint.cut(bans=2)
        self.translation = Translation(joint, fuses, self.plain_nodes, allowance)
        self.simulator = Simulator(self.translation.graph)
        self.plain = plan_saving(self.simulator, self.translation.plain_saved)
        self.knapsack = KnapsackPlanner(self.translation, self.simulator, self.plain)
        self.loss_bytes = 0
        if not self.translation.returns_a_loss:
            self.loss_bytes = _COPIES_IN_A_LOSS * incoming_bytes(self.plain)

    @functools.cached_property
    def unfenced(self) -> Plan:
        """An estimate for PyTorch's own graphs, whose backward writes over what was saved."""
        if not self.translation.fuses:
            return self.plain
        return replace(
            self.plain,
            memory=self.simulator.run(self.plain.drops(), may_overwrite_saved=True).memory,
        )

    @functools.cached_property
    def plain_floor(self) -> Footprint:
        """What PyTorch's own graphs hold at the turn and at the end, in whatever order they run."""
        graph = self.plain.graph
        saved = self.translation.plain_saved & self.plain.saved
        incoming = graph.ops[graph.groups[graph.turn][0]].writes
        gradients = set(graph.ops[graph.groups[-1][0]].reads).difference(incoming, graph.outputs)
        parts = (saved - graph.outputs, saved | graph.outputs, gradients)
        return Footprint(*(sum(graph.sizes[value] for value in part) for part in parts))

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

    def __init__(
        self,
        joint: Joint,
        fuses: bool,
        limit: int | None,
        as_given: Callable[[], Any] | None = None,
    ) -> None:
        """`as_given` prepares the joint graph without our rewrites, if there were any."""
        start = time.perf_counter()
        self._allowance, self._as_given = min(limit or MOST_FOR_TRIALS, MOST_FOR_TRIALS), as_given
        self.traced = Form(joint, fuses, self._allowance)
        self.warnings: list[str] = []
        self._shared_seconds = time.perf_counter() - start

    @functools.cached_property
    def plain_form(self) -> Form:
        if self._as_given is None:
            return self.traced
        return Form(self._as_given(), self.traced.translation.fuses, self._allowance)

    @functools.cached_property
    def _forms(self) -> list[Form]:
        """What the peak solver weighs: the graph as traced, and with its loss in chunks."""
        traced, joint = self.traced, self.traced.translation.joint
        if not (traced.translation.fuses and traced.translation.returns_a_loss):
            return [traced]
        # The lowest plan holds at least what the step ends with, however much plain compile saves.
        least_bytes = min(int(traced.plain.peak * _LEAST_LOGITS), int(traced.plain.memory[-1]) // 2)
        try:
            if rewritten := chunked(joint, least_bytes):
                module, chunks = rewritten
                return [traced, Form(joint.prepared_like(module), True, self._allowance, chunks)]
        except Exception as error:  # The traced form can still be held to the budget.
            cause = f"{type(error).__name__}: {error}"
            self.warnings.append(f"The loss is left whole, as chunking it failed. {cause}")
        return [traced]

    def choose(self, options: Options, goal: Goal) -> Choice:
        start, traced = time.perf_counter(), self.traced
        budget = options.activation_memory_budget
        saved_limit = None
        if budget is not None and options.solver != PEAK:
            saved_limit = int(budget * traced.plain.saved_bytes)
        has_rival = options.solver == PEAK and not goal.is_lean
        is_plain = budget == 1 or (has_rival and self._is_plain(options, goal))
        runner_up = None
        if not is_plain:
            (plan, *others), instance = self._own_plans(options, goal, saved_limit)
            form = traced if plan.graph.ops is traced.plain.graph.ops else self._forms[-1]
            runner_up = others[0].peak if others else None
            # A share that seems to gain nothing is seldom worth two compiles.
            is_share = has_rival and budget is not None and goal.part is None
            if is_share and goal.plain is None and plan.peak >= traced.unfenced.peak:
                is_plain, runner_up = True, plan.peak
        if is_plain:
            form, instance = self.plain_form, None
            (plan,) = holding([form.plain], goal.part.held) if goal.part else [form.unfenced]
            if saved_limit is not None:
                _, instance = form.knapsack.within_bytes(options.solver, saved_limit)
        seconds = self._shared_seconds + time.perf_counter() - start
        return Choice(
            options=options,
            goal=goal,
            translation=form.translation,
            plan=plan,
            plain=(form if is_plain else traced).unfenced,
            memory=plan.memory,
            saved_limit=saved_limit,
            knapsack=instance or form.knapsack.instance_of(plan),
            plan_seconds=seconds,
            menus={solver: self._menu(solver) for solver in goal.menus},
            loss_bytes=traced.loss_bytes,
            loss_chunks=form.loss_chunks,
            plain_floor=traced.plain_floor if has_rival and not is_plain else None,
            is_plain=is_plain,
            runner_up=runner_up,
        )

    def _is_plain(self, options: Options, goal: Goal) -> bool:
        traced, limit = self.traced, options.peak_memory
        if goal.plain is not None:
            return goal.plain
        if part := goal.part:
            (held,) = holding([traced.plain], part.held)
            return footprint_of(held, part.given).within(part.room)
        at_the_turn = int(traced.unfenced.memory[traced.plain.turn_slot]) + traced.loss_bytes
        return limit is not None and max(traced.unfenced.peak, at_the_turn) <= limit

    def _own_plans(
        self, options: Options, goal: Goal, saved_limit: int | None
    ) -> tuple[list[Plan], Instance | None]:
        """The best first."""
        traced, budget = self.traced, options.activation_memory_budget
        if goal.is_lean:
            leanest = [PeakMenu(form.plain).holding(()).leanest for form in self._forms]
            return [min(leanest, key=lambda plan: plan.peak)], None
        if goal.part is not None:
            menu = self._menu(options.solver).holding(goal.part.held)
            return [menu.within(goal.room or goal.part.room, goal.part.given)], None
        if saved_limit is not None:
            plan, instance = traced.knapsack.within_bytes(options.solver, saved_limit)
            return [plan], instance
        if budget is not None:
            lowest = min(form.frontier.lowest().peak for form in self._trusted_forms(goal))
            share = lowest + int(budget * max(traced.unfenced.peak - lowest, 0))
            return self._ranked(share, goal, lambda x: x.frontier.fastest_within(share)), None
        limit = options.peak_memory if goal.peak is None else goal.peak
        assert limit is not None
        if options.solver == PEAK:
            return self._ranked(limit, goal, lambda form: form.fastest_within(limit)), None
        plan, instance = traced.knapsack.within_peak(options.solver, limit, traced.loss_bytes)
        return [plan], instance

    def _trusted_forms(self, goal: Goal) -> list[Form]:
        return [form for form in self._forms if form.loss_chunks != goal.misjudged_chunks]

    def _ranked(self, limit: int, goal: Goal, solve: Callable[[Form], Plan]) -> list[Plan]:
        """The forms' plans: those that fit by their time, and then the others by their peak."""
        is_easy = self.traced.plain.peak <= limit and goal.misjudged_chunks is None
        forms = [self.traced] if is_easy else self._trusted_forms(goal)
        return sorted(map(solve, forms), key=lambda plan: (max(plan.peak, limit), plan.seconds))

    def _menu(self, solver: str) -> Menu:
        if solver == PEAK:
            return JoinedMenu([PeakMenu(form.plain) for form in self._forms])
        return FixedMenu(self.traced.plain, self.traced.knapsack.over_all_budgets(solver))
