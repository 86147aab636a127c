"""A `torch.compile` backend that holds a training step under a memory limit."""

from compile_budget.api import disable, enable, plan_step, solve_knapsack, tune
from compile_budget.moved import keep_old_paths

keep_old_paths()
__all__ = ["disable", "enable", "plan_step", "solve_knapsack", "tune"]
