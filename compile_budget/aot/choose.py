"""Ask the right solver for a plan."""

from __future__ import annotations

import functools
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from compile_budget.aot.joint import Joint
from compile_budget.aot.knapsack_cut import Instance, KnapsackPlanner
from compile_budget.aot.translate import Translation
from compile_budget.options import Options
from compile_budget.planning.footprint import (
    Footprint,
    ShiftedFrontier,
    at_turn,
    footprint_of,
    incoming_bytes,
)
from compile_budget.planning.frontier import Frontier
from compile_budget.planning.menu import FixedMenu, Menu, PeakMenu
from compile_budget.planning.parts import Part, values_at
from compile_budget.planning.saving import plan_saving
from compile_budget.planning.simulator import Bytes, Plan, Simulator
from compile_budget.solvers import PEAK

# Beside the output and its gradient, cross-entropy holds two tensors of that size, and
# `square().mean()` three.
_COPIES_IN_A_LOSS = 3


@dataclass(frozen=True)
class Goal:
    """What to plan for, where the options alone do not say."""

    part: Part | None = None  # of a limit on the whole step
    is_lean: bool = False  # keep as little as possible
    menus: Sequence[str] = ()  # solvers whose plans are wanted too
    # Lower than what was asked, after the generated code turned out too large.
    peak: int | None = None
    room: Footprint | None = None


@dataclass
class Choice:
    options: Options
    goal: Goal
    translation: Translation
    plan: Plan
    plain: Plan
    memory: Bytes  # the simulator's, raised wherever the generated code needs more
    saved_limit: int | None  # what a knapsack solver's share comes to
    knapsack: Instance
    plan_seconds: float
    menus: Mapping[str, Menu]
    loss_bytes: int  # what a loss that is computed outside the graph may take
    fenced: bool = False
    checked_against_code: bool = False

    @property
    def peak(self) -> int:
        return int(self.memory.max())

    @property
    def excess(self) -> int:
        """Bytes over the graph's part of the step's limit, or over `peak_memory`."""
        if part := self.goal.part:
            return int(self._over(part).sum())
        return max(self.peak - (self.options.peak_memory or self.peak), 0)

    @property
    def fits(self) -> bool:
        if self.options.peak_memory is not None:
            return self.excess == 0
        return self.saved_limit is None or self.plan.saved_bytes <= self.saved_limit

    @property
    def leaves_room_for_a_loss(self) -> bool:
        needed = int(self.memory[self.plan.turn_slot]) + self.loss_bytes
        return not self.fits or needed <= (self.options.peak_memory or needed)

    @property
    def bytes_beside_the_loss(self) -> int:
        """Of outputs, such as logits, in a graph that computes its own loss."""
        return incoming_bytes(self.plan) if self.translation.returns_a_loss else 0

    @property
    def extra_seconds(self) -> float:
        return max(self.plan.seconds - self.plain.seconds, 0.0)

    def tighter_goal(self, factor: int, is_last_chance: bool) -> Goal | None:
        """None if it fits, or if the simulator already knew that it would not."""
        goal, part = self.goal, self.goal.part
        if self.excess == 0 or goal.is_lean:
            return None
        if part is None:
            asked = self.options.peak_memory if goal.peak is None else goal.peak
            lower = 0 if is_last_chance else self.plan.peak - self.excess * factor
            return replace(goal, peak=lower) if self.plan.peak <= (asked or 0) else None
        room, over = goal.room or part.room, self._over(part)
        simulated = footprint_of(self.plan, part.given)
        tighter = np.where(over > 0, simulated - over * factor, room).clip(min=0)
        return replace(goal, room=Footprint(*tighter.tolist())) if simulated.within(room) else None

    @property
    def saved_outputs(self) -> list[int]:
        """The positions of the Dynamo graph's outputs whose memory the backward reads."""
        outputs = self.translation.returned.items()
        return [i for i, node in outputs if self.translation.storages([node]) & self.plan.saved]

    def _over(self, part: Part) -> Bytes:
        return np.subtract(footprint_of(self.plan, part.given, self.memory), part.room).clip(min=0)


class Chooser:
    """Plans one joint graph under any number of settings, sharing the work between them."""

    def __init__(self, joint: Joint, fuses: bool) -> None:
        start = time.perf_counter()
        self.plain_nodes, _ = joint.cut(bans=2)
        self.translation = Translation(joint, fuses, self.plain_nodes)
        self.simulator = Simulator(self.translation.graph)
        self.plain = plan_saving(self.simulator, self.translation.storages(self.plain_nodes))
        self._knapsack = KnapsackPlanner(self.translation, self.simulator, self.plain)
        self._loss_bytes = 0
        if not self.translation.returns_a_loss:
            self._loss_bytes = _COPIES_IN_A_LOSS * incoming_bytes(self.plain)
        self._shared_seconds = time.perf_counter() - start

    @functools.cached_property
    def frontier(self) -> Frontier:
        return Frontier(self.simulator, self.plain)

    @functools.cached_property
    def _frontier_beside_a_loss(self) -> ShiftedFrontier:
        return ShiftedFrontier(self.simulator, self.plain, at_turn(self._loss_bytes))

    def choose(self, options: Options, goal: Goal) -> Choice:
        start = time.perf_counter()
        plain, budget = self.plain, options.activation_memory_budget
        saved_limit, instance = None, None
        if goal.is_lean:
            plan = PeakMenu(plain).holding(()).leanest
        elif goal.part is not None:
            held = values_at(self.translation.output_values, goal.part.held)
            menu = self._menu(options.solver).holding(held)
            plan = menu.within(goal.room or goal.part.room, goal.part.given)
        elif budget is None:
            limit = options.peak_memory if goal.peak is None else goal.peak
            assert limit is not None
            if options.solver == PEAK:
                plan = self._fastest_within(limit)
            else:
                plan, instance = self._knapsack.within_peak(options.solver, limit, self._loss_bytes)
        elif options.solver != PEAK:
            saved_limit = int(budget * plain.saved_bytes)
            plan, instance = self._knapsack.within_bytes(options.solver, saved_limit)
        elif budget == 1:
            plan = plain
        else:
            lowest = self.frontier.lowest().peak
            plan = self.frontier.fastest_within(lowest + int(budget * (plain.peak - lowest)))
        seconds = self._shared_seconds + time.perf_counter() - start
        return Choice(
            options=options,
            goal=goal,
            translation=self.translation,
            plan=plan,
            plain=plain,
            memory=plan.memory,
            saved_limit=saved_limit,
            knapsack=instance or self._knapsack.instance_of(plan),
            plan_seconds=seconds,
            menus={solver: self._menu(solver) for solver in goal.menus},
            loss_bytes=self._loss_bytes,
        )

    def _fastest_within(self, limit: int) -> Plan:
        """With room for a loss outside the graph, if there is a plan that leaves it."""
        if self._loss_bytes:
            plan = self._frontier_beside_a_loss.fastest_within(limit)
            if max(plan.peak, plan.memory[plan.turn_slot] + self._loss_bytes) <= limit:
                return plan
        return self.frontier.fastest_within(limit)

    def _menu(self, solver: str) -> Menu:
        if solver == PEAK:
            return PeakMenu(self.plain)
        return FixedMenu(self.plain, self._knapsack.over_all_budgets(solver))
