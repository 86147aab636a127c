"""A `torch.compile` backend that holds a training step under a memory limit."""

from compile_budget.api import solve_knapsack

__all__ = ["solve_knapsack"]
