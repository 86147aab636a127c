"""Plan a graph with a knapsack solver inside PyTorch's min-cut partitioner."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass, replace

from torch import fx

from compile_budget.compat.autograd import real_tensors
from compile_budget.compat.private import torch_knapsack
from compile_budget.config.options import HIRSCHBERG, TORCH_PREFIX
from compile_budget.knapsack import solve
from compile_budget.knapsack.items import checked
from compile_budget.knapsack.solve import KnapsackSolution
from compile_budget.planning.graph import Policy
from compile_budget.planning.saving import plan_saving
from compile_budget.planning.simulator import Plan, Simulator
from compile_budget.translate.translation import Translation

# The peak does not rise steadily with the budget, so a limit is searched for on a grid first. A
# finer grid would miss fewer plans, but each point can cost a knapsack and a minimum cut.
_BUDGET_GRID_STEPS = 16
# The step is then halved this many times around the best budget, which reaches 1/128.
_GRID_REFINEMENTS = 3
_SOLVERS = {
    "greedy": torch_knapsack.greedy_knapsack,
    "dp": torch_knapsack.dp_knapsack,
    HIRSCHBERG: torch_knapsack.dp_knapsack_sliding_hirschberg,
    "ilp": torch_knapsack.ilp_knapsack,
}


@dataclass(frozen=True)
class KnapsackInstance:
    """One graph's knapsack problem and its solution, with an item for each of `nodes`.

    Weights are bytes. Values are the seconds of recomputation that saving an item avoids.
    """

    nodes: list[fx.Node]
    weights: list[int]
    values: list[float]
    capacity: int = 0
    chosen: tuple[int, ...] = ()
    approximate: bool = False


class KnapsackPlanner:
    """A planner that limits the bytes saved for the backward, as PyTorch's budget does."""

    def __init__(self, translation: Translation, simulator: Simulator, plain: Plan) -> None:
        self._translation, self._simulator, self._plain = translation, simulator, plain
        self._cuts: dict[frozenset[fx.Node], Plan] = {}

    def within_bytes(self, solver: str, allowed: int) -> tuple[Plan, KnapsackInstance]:
        """Return a plan that saves at most `allowed` bytes, and the knapsack behind it.

        The plan saves more only if what must be kept is already more.
        """
        if self._plain.saved_bytes <= allowed:
            return self._plain, self.instance_of(self._plain, allowed)
        # As in PyTorch, the knapsack is needed only if recomputing cheap ops is not enough.
        for plan in self._cheap_plans:
            if plan.saved_bytes <= allowed:
                return plan, self.instance_of(plan, allowed)

        items, kept_bytes = self._items
        capacity = max(allowed - kept_bytes, 0)

        solve_with = solve_with_torch if solver.startswith(TORCH_PREFIX) else solve
        # In nanoseconds: PyTorch's integer program treats small values as zero.
        values = [seconds * 1e9 for seconds in items.values]
        room = capacity
        while True:
            solution = solve_with(items.weights, values, room, solver)
            chosen = solution.chosen if room else []
            excess = sum(items.weights[index] for index in chosen) - capacity
            if excess <= 0:
                break
            # PyTorch's solvers can overshoot. Shrink by at least 0.5%, so that few retries follow.
            room = max(room - max(excess, capacity // 200), 0)

        plan = self._cut_keeping(frozenset(items.nodes[index] for index in chosen), allowed)
        return plan, replace(
            items, capacity=capacity, chosen=tuple(chosen), approximate=solution.approximate
        )

    def instance_of(self, plan: Plan, allowed: int | None = None) -> KnapsackInstance:
        """Return the knapsack for a plan found without one. Items not rerun count as chosen."""
        items, kept_bytes = self._items
        rerun = {self._translation.op_nodes[index] for index in plan.repeats}
        chosen = tuple(index for index, node in enumerate(items.nodes) if node not in rerun)
        capacity = max((plan.saved_bytes if allowed is None else allowed) - kept_bytes, 0)
        return replace(items, capacity=capacity, chosen=chosen)

    def over_all_budgets(self, solver: str) -> list[Plan]:
        """Return the distinct plans for a grid of budgets from 0 to 1."""
        total, steps = self._plain.saved_bytes, range(_BUDGET_GRID_STEPS + 1)
        plans = (self.within_bytes(solver, total * step // _BUDGET_GRID_STEPS)[0] for step in steps)
        return list(dict.fromkeys(plans))

    def within_peak(
        self, solver: str, limit: int, loss_bytes: int
    ) -> tuple[Plan, KnapsackInstance]:
        """Return the fastest plan over all budgets that fits the limit, or else the lowest.

        If it can, it leaves `loss_bytes` free between forward and backward.
        """
        total = self._plain.saved_bytes

        def crowds_the_loss(plan: Plan) -> bool:
            return bool(plan.memory[plan.boundary_slot] + loss_bytes > limit)

        if self._plain.peak <= limit and not crowds_the_loss(self._plain):
            return self.within_bytes(solver, total)

        def rank(budget: float) -> tuple[int, bool, float]:
            plan, _ = tried[budget]
            return max(plan.peak, limit), crowds_the_loss(plan), plan.seconds

        step = 1 / _BUDGET_GRID_STEPS
        budgets = [index * step for index in range(_BUDGET_GRID_STEPS + 1)]
        tried = {budget: self.within_bytes(solver, int(budget * total)) for budget in budgets}
        for _ in range(_GRID_REFINEMENTS):
            step /= 2
            best = min(tried, key=rank)
            for budget in (best - step, best + step):
                if 0 < budget < 1:
                    tried[budget] = self.within_bytes(solver, int(budget * total))
        return tried[min(tried, key=rank)]

    def _saving(self, nodes: list[fx.Node]) -> Plan:
        return plan_saving(self._simulator, self._translation.storages(nodes))

    @functools.cached_property
    def _loosest_cut(self) -> tuple[list[fx.Node], list[fx.Node]]:
        return self._translation.joint.cut(bans=0)

    @functools.cached_property
    def _cheap_plans(self) -> tuple[Plan, Plan]:
        return self._saving(self._translation.joint.cut(bans=1)[0]), self._saving(
            self._loosest_cut[0]
        )

    @functools.cached_property
    def _items(self) -> tuple[KnapsackInstance, int]:
        """Return the ops that PyTorch avoids recomputing, and the bytes that no plan can drop."""
        translation, graph = self._translation, self._simulator.graph
        nothing_saved = self._saving([])
        reachable = set(nothing_saved.repeats)
        items = KnapsackInstance([], [], [])
        for node in self._loosest_cut[1]:
            index = translation.op_of.get(node)
            if index is not None and index in reachable:
                free = [v for v in graph.ops[index].writes if graph.policies[v] is Policy.FREE]
                if free:
                    items.nodes.append(node)
                    items.weights.append(sum(graph.sizes[value] for value in free))
                    items.values.append(graph.ops[index].seconds)
        return items, nothing_saved.saved_bytes

    def _cut_keeping(self, kept: frozenset[fx.Node], allowed: int) -> Plan:
        if kept not in self._cuts:
            dropped = [node for node in self._items[0].nodes if node not in kept]
            self._cuts[kept] = self._saving(self._translation.joint.cut(0, dropped)[0])
        # The cut weighs bytes by their distance from the backward, so it can save more than
        # the knapsack counted. Saving the chosen items themselves cannot.
        plan = self._cuts[kept]
        return plan if plan.saved_bytes <= allowed else self._saving(list(kept))


def solve_with_torch(
    weights: Iterable[int], values: Iterable[float], capacity: int, solver: str
) -> KnapsackSolution:
    """Run one of PyTorch's four solvers with the interface of `knapsack.solve`.

    Its answer is returned as it is, so it may exceed the capacity.
    """
    items = checked(weights, values, capacity)
    # They raise on a zero weight or an empty list, and expect shares of the total.
    weightless = (items.weights == 0).nonzero()[0].tolist()
    heavy = items.weights.nonzero()[0]
    if not heavy.size:
        return KnapsackSolution(weightless, approximate=False)
    total = int(items.weights.sum())
    with real_tensors():
        _, picks, _ = _SOLVERS[solver.removeprefix(TORCH_PREFIX)](
            (items.weights[heavy] / total).tolist(),
            items.values[heavy].tolist(),
            items.capacity / total,
        )
    return KnapsackSolution(sorted([*weightless, *heavy[picks].tolist()]), approximate=True)
