"""Ask the right solver for a plan."""

from __future__ import annotations

import functools
import time
from dataclasses import dataclass
from typing import Any

from torch._functorch._aot_autograd.descriptors import PlainAOTOutput

from compile_budget.aot.joint import Joint
from compile_budget.aot.knapsack_cut import Instance, KnapsackPlanner
from compile_budget.aot.translate import Translation
from compile_budget.options import Options
from compile_budget.planning.frontier import Frontier
from compile_budget.planning.saving import plan_saving
from compile_budget.planning.simulator import Bytes, Plan, Simulator
from compile_budget.solvers import PEAK


@dataclass
class Choice:
    options: Options
    translation: Translation
    plan: Plan
    plain: Plan
    memory: Bytes  # the simulator's, raised wherever the generated code needs more
    saved_limit: int | None  # what a knapsack solver's share comes to
    knapsack: Instance
    plan_seconds: float
    fenced: bool = False
    checked_against_code: bool = False

    @property
    def peak(self) -> int:
        return int(self.memory.max())

    @property
    def fits(self) -> bool:
        if self.options.peak_memory is not None:
            return self.peak <= self.options.peak_memory
        return self.saved_limit is None or self.plan.saved_bytes <= self.saved_limit

    @property
    def saved_outputs(self) -> list[int]:
        """The positions of the Dynamo graph's outputs whose memory the backward reads."""
        output: Any = self.translation.joint.module.graph.output_node()
        return [
            description.idx
            for node, description in zip(output.args[0], output.meta["desc"], strict=True)
            if isinstance(description, PlainAOTOutput)
            and self.translation.storages([node]) & self.plan.saved
        ]

    @property
    def extra_seconds(self) -> float:
        return max(self.plan.seconds - self.plain.seconds, 0.0)


class Chooser:
    """Plans one joint graph under any number of settings, sharing the work between them."""

    def __init__(self, joint: Joint, fuses: bool) -> None:
        start = time.perf_counter()
        self.plain_nodes, _ = joint.cut(bans=2)
        self.translation = Translation(joint, fuses, self.plain_nodes)
        self.simulator = Simulator(self.translation.graph)
        self.plain = plan_saving(self.simulator, self.translation.storages(self.plain_nodes))
        self._knapsack = KnapsackPlanner(self.translation, self.simulator, self.plain)
        self._shared_seconds = time.perf_counter() - start

    @functools.cached_property
    def frontier(self) -> Frontier:
        return Frontier(self.simulator, self.plain)

    def choose(self, options: Options, aim: int | None = None) -> Choice:
        """`aim` is a peak to plan for that is lower than the user's `peak_memory`."""
        start = time.perf_counter()
        plain, budget = self.plain, options.activation_memory_budget
        saved_limit, instance = None, None
        if budget is None:
            aim = options.peak_memory if aim is None else aim
            assert aim is not None
            if options.solver == PEAK:
                plan = self.frontier.fastest_within(aim)
            else:
                plan, instance = self._knapsack.within_peak(options.solver, aim)
        elif options.solver != PEAK:
            saved_limit = int(budget * plain.saved_bytes)
            plan, instance = self._knapsack.within_bytes(options.solver, saved_limit)
        elif budget == 1:
            plan = plain
        else:
            lowest = self.frontier.lowest().peak
            plan = self.frontier.fastest_within(lowest + int(budget * (plain.peak - lowest)))
        seconds = self._shared_seconds + time.perf_counter() - start
        instance = instance or self._knapsack.instance_of(plan)
        return Choice(
            options, self.translation, plan, plain, plan.memory, saved_limit, instance, seconds
        )
