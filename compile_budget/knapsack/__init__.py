"""Solvers for the 0/1 knapsack problem. Nothing here imports torch."""

from compile_budget.knapsack.solve import KnapsackSolution, solve

__all__ = ["KnapsackSolution", "solve"]
