"""Solvers for the 0/1 knapsack problem. No torch."""

from compile_budget.knapsack.solve import Solution, solve

__all__ = ["Solution", "solve"]
