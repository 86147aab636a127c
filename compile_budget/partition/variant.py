"""One way to write the joint graph, and the solvers' work on it."""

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
from compile_budget.planning.relaxing import eased
from compile_budget.planning.saving import plan_saving
from compile_budget.planning.simulator import Plan, Simulator
from compile_budget.scratch.workspace import MOST_FOR_TRIALS
from compile_budget.translate.translation import Translation

# Beside the output and its gradient, cross-entropy holds two tensors of that size, and
# `square().mean()` three.
_COPIES_IN_A_LOSS = 3


class Variant:
    def __init__(self, joint: Joint, options: Options, rewrites: Notes) -> None:
        fuses = options.compiler == "inductor"
        allowance = min(options.peak_memory or MOST_FOR_TRIALS, MOST_FOR_TRIALS)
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
        """The same, if these gradients are freed as they are handed over."""
        return self._with(replace(self.simulator.graph, freed=freed)) if freed else self

    def hosting(self, host_bytes: int) -> list[Variant]:
        """The same, with some of what its plans save waiting on the host."""
        graph = self.simulator.graph
        sets = hosted_sets(self.frontier.ladder(), self.translation.portable, host_bytes)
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
        """That any plan of it which the search finds takes."""
        plans = (self.plain, self.frontier.fastest)
        return min(eased(plan, np.full_like(plan.memory, LARGEST_LIMIT)).seconds for plan in plans)

    @functools.cached_property
    def _frontier_beside_a_loss(self) -> ShiftedFrontier:
        return ShiftedFrontier(self.simulator, self.plain, at_boundary(self.loss_bytes))

    def fastest_within(self, limit: int) -> Plan:
        """With room for a loss outside the graph, if there is a plan that leaves it."""
        if self.loss_bytes:
            plan = self._frontier_beside_a_loss.fastest_within(limit)
            if max(plan.peak, plan.memory[plan.boundary_slot] + self.loss_bytes) <= limit:
                return plan
        return self.frontier.fastest_within(limit)
