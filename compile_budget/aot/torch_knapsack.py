"""PyTorch's four knapsack solvers behind the interface of ours, faults and all."""

from __future__ import annotations

from collections.abc import Iterable

from torch._functorch._activation_checkpointing import knapsack

from compile_budget.aot.modes import real_tensors
from compile_budget.knapsack import Solution
from compile_budget.knapsack.items import checked
from compile_budget.solvers import HIRSCHBERG, TORCH_PREFIX

_SOLVERS = {
    "greedy": knapsack.greedy_knapsack,
    "dp": knapsack.dp_knapsack,
    HIRSCHBERG: knapsack.dp_knapsack_sliding_hirschberg,
    "ilp": knapsack.ilp_knapsack,
}


def solve_with_torch(
    weights: Iterable[int], values: Iterable[float], capacity: int, solver: str
) -> Solution:
    items = checked(weights, values, capacity)
    # They raise on a zero weight or an empty list, and expect shares of the total.
    weightless = (items.weights == 0).nonzero()[0].tolist()
    heavy = items.weights.nonzero()[0]
    if not heavy.size:
        return Solution(weightless, approximate=False)
    total = int(items.weights.sum())
    with real_tensors():
        _, picks, _ = _SOLVERS[solver.removeprefix(TORCH_PREFIX)](
            (items.weights[heavy] / total).tolist(),
            items.values[heavy].tolist(),
            items.capacity / total,
        )
    return Solution(sorted([*weightless, *heavy[picks].tolist()]), approximate=True)
