"""Solvers for the 0/1 knapsack problem. No torch."""

from compile_budget.knapsack.solve import KnapsackSolution, solve

__all__ = ["KnapsackSolution", "solve"]
