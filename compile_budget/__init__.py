"""A `torch.compile` backend that holds a training step under a memory limit."""

from compile_budget.api import disable, enable, plan_step, solve_knapsack, tune
from compile_budget.migration import register_pickled_modules

register_pickled_modules()
__all__ = ["disable", "enable", "plan_step", "solve_knapsack", "tune"]
