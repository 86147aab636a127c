"""What a graph is planned for, and the plan that was chosen."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from compile_budget.aot.count import Count, count_of
from compile_budget.aot.drystep import Half
from compile_budget.aot.knapsack_cut import Instance
from compile_budget.aot.translate import Translation
from compile_budget.options import Options
from compile_budget.planning.footprint import (
    Footprint,
    footprint_of,
    incoming_bytes,
)
from compile_budget.planning.menu import Menu
from compile_budget.planning.parts import Part
from compile_budget.planning.simulator import Bytes, Plan

logger = logging.getLogger(__name__)
# Code that needs this much more than was simulated is not cured by aiming a little lower.
_MISJUDGED = 1.1
# Where no lower aim is left, a smaller error is already worth another compile.
_MISJUDGED_AT_LOWEST = 1.03


@dataclass(frozen=True)
class Goal:
    """What to plan for, where the options alone do not say."""

    part: Part | None = None  # of a limit on the whole step
    is_lean: bool = False  # keep as little as possible
    menus: Sequence[str] = ()  # solvers whose plans are wanted too
    # Lower than what was asked, after the generated code turned out too large. For plain
    # compile, the peak of the plan that it is weighed against.
    peak: int | None = None
    room: Footprint | None = None
    # Whether to compile PyTorch's own graphs. None leaves that to the estimate of their peak.
    plain: bool | None = None
    # The number of chunks of a form whose code needed far more than was simulated.
    misjudged_chunks: int | None = None


@dataclass
class Choice:
    options: Options
    goal: Goal
    translation: Translation
    plan: Plan
    plain: Plan
    memory: Bytes  # the simulator's, until the compiled code has been counted
    saved_limit: int | None  # what a knapsack solver's share comes to
    knapsack: Instance
    plan_seconds: float
    menus: Mapping[str, Menu]
    loss_bytes: int  # what a loss that is computed outside the graph may take
    loss_chunks: int
    # No compiler can run plain compile's graphs in less. None if they are no rival of this plan.
    plain_floor: Footprint | None = None
    is_plain: bool = False  # PyTorch's own graphs run, and `plan` only describes them
    runner_up: int | None = None  # the simulated peak of the plan that came second
    count: Count | None = None
    why_uncounted: str | None = None
    overwritten: Sequence[int] | None = None

    def count_code(self, halves: Sequence[Half]) -> None:
        self.overwritten = halves[-1].overwritten
        part = self.goal.part
        # Without a limit, a trial may take what the step itself is about to.
        allowance = self.options.peak_memory or min(
            self.plan.peak, self.goal.peak or self.plan.peak
        )
        allowance, given = (max(part.room), part.given) if part else (allowance, 0)
        try:
            self.count = count_of(self.translation, self.plan, halves, allowance, given)
        except Exception as error:  # The code is right all the same. Only its peak is in doubt.
            logger.debug("Counting the compiled code failed.", exc_info=True)
            self.why_uncounted = f"{type(error).__name__}: {error}"
        else:
            self.memory = self.count.over(self.plan)

    @property
    def is_fenced(self) -> bool:
        return self.translation.fuses and not self.is_plain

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

    @property
    def recomputed_flops(self) -> int:
        """A chunked graph has ops of its own for making the logits again."""
        return self.plan.recomputed_flops + self.plan.graph.flops - self.plain.graph.flops

    @property
    def is_worth_trying_plain(self) -> bool:
        """Whether plain compile might meet the limit, or peak no higher than this."""
        floor, part = self.plain_floor, self.goal.part
        if floor is None or self.is_plain:
            return False
        if part:
            return floor.within(part.room) or bool(self.excess)
        return max(floor) <= max(self.peak, self.options.peak_memory or 0)

    @property
    def rank(self) -> tuple[int, ...]:
        """Of one graph's compiles the lowest is used. Plain compile has the benefit of a doubt."""
        peak = self.count.least_peak if self.is_plain and self.count else self.peak
        if self.goal.part:
            return self.excess, not self.is_plain
        if self.options.peak_memory is None or self.excess:
            return 1, peak, not self.is_plain
        return 0, not self.leaves_room_for_a_loss, not self.is_plain

    def next_goal(self, factor: int, is_last_chance: bool) -> Goal | None:
        """None if it fits, or if the simulator already knew that it would not."""
        goal, part = replace(self.goal, plain=False), self.goal.part
        if self.is_plain:
            is_settled = self.excess == 0 and (bool(part) or self.leaves_room_for_a_loss)
            return None if is_settled and not self._has_better_runner_up else goal
        if self._has_better_runner_up:
            return replace(goal, misjudged_chunks=self.loss_chunks)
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
        saved = self.plan.saved | (self.translation.plain_saved if self.is_plain else frozenset())
        return [i for i, node in outputs if self.translation.storages([node]) & saved]

    @property
    def _has_better_runner_up(self) -> bool:
        if self.runner_up is None or (self.options.peak_memory and not self.excess):
            return False
        is_lowest = self.plan.peak > (self.options.peak_memory or self.plan.peak)
        factor = _MISJUDGED_AT_LOWEST if is_lowest else _MISJUDGED
        return self.peak > max(factor * self.plan.peak, self.runner_up)

    def _over(self, part: Part) -> Bytes:
        used = self.count.footprint if self.count else footprint_of(self.plan, part.given)
        return np.subtract(used, part.room).clip(min=0)
