"""What a graph is planned for, and the plan that was chosen."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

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
    loss_chunks: int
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

    @property
    def recomputed_flops(self) -> int:
        """A chunked graph has ops of its own for making the logits again."""
        return self.plan.recomputed_flops + self.plan.graph.flops - self.plain.graph.flops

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
