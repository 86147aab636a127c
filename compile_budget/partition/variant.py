"""Hold one way to write the joint graph, such as with tiles, and the solvers' work on it."""

from __future__ import annotations

import copy
import functools
from dataclasses import replace

import numpy as np

from compile_budget.capture.joint import Joint
from compile_budget.config.options import LARGEST_LIMIT, Options
from compile_budget.partition.knapsack_cut import KnapsackPlanner
from compile_budget.passes import Notes, rewritten
from compile_budget.passes.interface import Context, Phase
from compile_budget.planning.footprint import (
    Footprint,
    ShiftedFrontier,
    at_boundary,
    incoming_bytes,
)
from compile_budget.planning.frontier import Frontier
from compile_budget.planning.graph import Freed, Graph
from compile_budget.planning.hosting import hosted_sets, with_hosted
from compile_budget.planning.relaxing import relaxed
from compile_budget.planning.saving import plan_saving
from compile_budget.planning.simulator import Plan, Simulator
from compile_budget.scratch.workspace import MAX_PLANNING_TRIAL_BYTES
from compile_budget.translate.translation import Translation

# Beside the output and its gradient, cross-entropy holds two tensors of that size, and
# `square().mean()` three.
_COPIES_IN_A_LOSS = 3


class Variant:
    """One form of the joint graph, with its translation, its simulator and its solvers.

    `plain` is the plan that saves what plain compile saves. `loss_bytes` is the memory to leave
    between forward and backward for a loss that is computed outside the graph.
    """

    def __init__(self, joint: Joint, options: Options, rewrites: Notes) -> None:
        fuses = options.compiler == "inductor"
        allowance = min(options.peak_memory or MAX_PLANNING_TRIAL_BYTES, MAX_PLANNING_TRIAL_BYTES)
        self.rewrites = rewrites | rewritten(Phase.PREPARED, joint.module.graph, Context(fuses))[1]
        self.plain_nodes, _ = joint.cut(bans=2)
        self.translation = Translation(joint, fuses, self.plain_nodes, allowance)
        self.simulator = Simulator(self.translation.graph)
        self.plain = plan_saving(self.simulator, self.translation.plain_saved)
        self.knapsack = KnapsackPlanner(self.translation, self.simulator, self.plain)
        self.loss_bytes = _COPIES_IN_A_LOSS * incoming_bytes(self.plain)
        if self.translation.returns_a_loss:
            self.loss_bytes = _COPIES_IN_A_LOSS * self.translation.bytes_without_a_loss

    def freeing(self, freed: Freed) -> Variant:
        """Return this variant with these gradients freed as they are handed over."""
        return self._with(replace(self.simulator.graph, freed=freed)) if freed else self

    def hosting(self, host_bytes: int) -> list[Variant]:
        """Return versions of this variant that offload up to `host_bytes` of saved values."""
        graph = self.simulator.graph
        sets = hosted_sets(self.frontier.ladder(), self.translation.offloadable, host_bytes)
        return [self._with(with_hosted(graph, hosted)) for hosted in sets]

    def _with(self, graph: Graph) -> Variant:
        variant = copy.copy(self)
        for name in vars(self).keys() & vars(Variant).keys():  # the cached properties
            delattr(variant, name)
        variant.simulator = Simulator(graph)
        variant.plain = variant.simulator.run(self.plain.drops())
        variant.knapsack = KnapsackPlanner(self.translation, variant.simulator, variant.plain)
        return variant

    @functools.cached_property
    def without_barrier(self) -> Plan:
        """Estimate the plan of PyTorch's own graphs, whose backward overwrites saved values."""
        if not self.translation.fuses:
            return self.plain
        return replace(
            self.plain,
            memory=self.simulator.run(self.plain.drops(), may_overwrite_saved=True).memory,
        )

    @functools.cached_property
    def plain_floor(self) -> Footprint:
        """Return a lower bound on the footprint of PyTorch's own graphs, in any order of ops.

        It counts only what they hold at the forward/backward boundary and at the end.
        """
        graph = self.plain.graph
        saved = self.translation.plain_saved & self.plain.saved
        incoming = graph.ops[graph.groups[graph.boundary][0]].writes
        gradients = set(graph.ops[graph.groups[-1][0]].reads).difference(incoming, graph.outputs)
        staying = gradients.difference(each.value for each in graph.leaving)
        parts = (saved - graph.outputs, saved | graph.outputs, gradients, staying)
        return Footprint(*(sum(graph.sizes[value] for value in part) for part in parts))

    @functools.cached_property
    def frontier(self) -> Frontier:
        return Frontier(self.simulator, self.plain)

    @property
    def least_seconds(self) -> float:
        """Return a lower bound on the time of any plan that the search finds for this variant."""
        plans = (self.plain, self.frontier.fastest)
        return min(
            relaxed(plan, np.full_like(plan.memory, LARGEST_LIMIT)).seconds for plan in plans
        )

    @functools.cached_property
    def _frontier_beside_a_loss(self) -> ShiftedFrontier:
        return ShiftedFrontier(self.simulator, self.plain, at_boundary(self.loss_bytes))

    def fastest_within(self, limit: int) -> Plan:
        """Return the fastest plan found within the limit, or else the lowest.

        It leaves room for a loss outside the graph, if any plan does.
        """
        if self.loss_bytes:
            plan = self._frontier_beside_a_loss.fastest_within(limit)
            if max(plan.peak, plan.memory[plan.boundary_slot] + self.loss_bytes) <= limit:
                return plan
        return self.frontier.fastest_within(limit)
