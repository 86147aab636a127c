"""The public functions. Each imports what it needs when called, so importing us is instant."""

from __future__ import annotations

from collections.abc import Iterable

from compile_budget.solvers import KNAPSACKS, TORCH_PREFIX, canonical_solver


def solve_knapsack(
    weights: Iterable[int], values: Iterable[float], capacity: int, solver: str = "dp"
) -> list[int]:
    """The sorted indices of the items to take. Weights and capacity are whole numbers."""
    solver = canonical_solver(solver, KNAPSACKS)
    if solver.startswith(TORCH_PREFIX):
        from compile_budget.aot.torch_knapsack import solve_with_torch

        return solve_with_torch(weights, values, capacity, solver).chosen
    from compile_budget.knapsack import solve

    return solve(weights, values, capacity, solver).chosen
