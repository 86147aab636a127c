"""A `torch.compile` backend that holds a training step under a memory limit."""

from compile_budget.api import disable, enable, plan_step, solve_knapsack, tune

__all__ = ["disable", "enable", "plan_step", "solve_knapsack", "tune"]
