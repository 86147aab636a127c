"""Define the planner's input, a `Request`, and its result, a `Choice`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from compile_budget.capture.frame import Capture
from compile_budget.capture.joint import Joint, Modules
from compile_budget.config.options import PEAK, Options
from compile_budget.ir.formulas import Size
from compile_budget.partition.knapsack_cut import KnapsackInstance
from compile_budget.passes import Notes
from compile_budget.passes.interface import LeftWhole
from compile_budget.planning.footprint import Footprint
from compile_budget.planning.graph import Freed
from compile_budget.planning.quotas import Quota
from compile_budget.planning.simulator import Plan
from compile_budget.translate.translation import Translation


class Retry(NamedTuple):
    """What earlier compiles of a graph showed, and so what the next one does differently."""

    # A peak to aim for that is lower than was asked, after the code turned out too large. For plain
    # compile, it is the peak of the plan that it is weighed against.
    peak: int | None = None
    bounds: Footprint | None = None  # tighter bounds to use in place of the quota's
    # Whether to compile PyTorch's own graphs. None leaves that to the estimate.
    plain: bool | None = None
    misjudged: tuple[int, ...] = ()  # the variants whose code needed far more than simulated
    is_whole: bool = False  # compile without shared kernels, as any retry does
    failure: str | None = None  # why nothing is planned this time
    # Count on hooks to free the gradients, because the limit is out of reach otherwise.
    trusts_hooks: bool = False


@dataclass(frozen=True)
class Request:
    """What one graph is to be planned for: its options, its limit and its sizes."""

    options: Options
    capture: Capture
    quota: Quota | None = None  # this graph's part of a limit on the whole step
    is_lowest_memory: bool = False  # keep as little as possible
    plan: Plan | None = None  # one that was picked from the planner's own, and is used as it is
    solvers: Sequence[str] = ()  # the solvers whose other plans are wanted too
    retry: Retry = Retry()  # noqa: RUF009
    sizes: Sequence[tuple[torch.SymInt, int]] = ()  # the sizes to plan for, if not this batch's
    planned_for: str = "static shapes"
    step_id: str | None = None
    step_fits: bool = True  # If it does not, `plan_step` has already told the user.
    why_one_stage: str | None = None  # why the backward cannot be split into stages
    size: Size | None = None  # what `sizes` come to, if its memory for other sizes is wanted too
    is_for_a_table: bool = False  # It is one row of several, and the controller judges the step.
    # What stands for the limit, the quota and the sizes in the cache's key. A hit under any of
    # them will do, and a new entry is stored under the first.
    cache_keys: Sequence[str] = ()
    is_one_attempt: bool = False  # Its counted memory goes into a table, whatever that is.

    @property
    def name(self) -> str:
        return self.options.name or self.capture.name

    @property
    def freed(self) -> Freed:
        """Return the gradients that the plan may assume are freed as they are handed over."""
        if self.quota:
            return self.capture.by_position(self.quota.freed)
        return self.capture.hooked if self.retry.trusts_hooks else ()

    @property
    def forward_limit(self) -> int | None:
        """Return the limit in bytes for a graph without gradients, if it has one."""
        quota = self.quota if self.is_for_a_table else None
        return quota.bounds.forward if quota else self.options.peak_memory

    @property
    def limits_what_is_kept(self) -> bool:
        """Return whether the bytes kept for the backward are limited, and not only the peak.

        That is so without `peak_memory`, if other graphs or calls run before this one's backward.
        """
        capture = self.capture
        return self.options.peak_memory is None and (capture.is_part or capture.is_stackable)

    @property
    def keeps_the_least(self) -> bool:
        """Return whether this is a block at a budget of 0, with no pattern to save or recompute."""
        options = self.options
        is_least = options.activation_memory_budget == 0 and options.solver == PEAK
        return is_least and self.limits_what_is_kept and not (options.save or options.recompute)


@dataclass(frozen=True)
class Choice:
    """The plan that was chosen for a request, with what later stages need to emit and log it."""

    request: Request
    traced: Joint  # the graph as traced, of which `translation` may be a variant
    translation: Translation
    plan: Plan
    plain: Plan  # the plan that saves what plain compile saves
    untiled: Translation  # the graph that `plain` is a plan of
    stock: Plan | None  # `plain` without the user's patterns, if there are any
    saved_limit: int | None  # a knapsack solver's budget, in saved bytes
    knapsack: KnapsackInstance
    loss_bytes: int  # what a loss that is computed outside the graph may take
    variant: int  # which of the planner's variants the plan is of, with 0 for the traced graph
    rewrites: Notes
    left_whole: Sequence[LeftWhole]
    warnings: Sequence[str]
    # A lower bound on the memory of plain compile's graphs under any compiler. It is None if they
    # do not compete with this plan.
    plain_floor: Footprint | None = None
    runner_up: int | None = None  # the simulated peak of the plan that came second
    # PyTorch's own forward and backward, if they are to run and `plan` only describes them.
    plain_modules: Modules | None = None
    plan_seconds: float = 0.0
    alternatives: Mapping[str, Any] = field(default_factory=dict)  # for `request.solvers`

    @property
    def is_plain(self) -> bool:
        """Return whether PyTorch's own forward and backward are to run."""
        return self.plain_modules is not None
