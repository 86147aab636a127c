"""What a graph is planned for, and the plan that was chosen."""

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
    """What earlier compiles of the graph showed."""

    # Lower than what was asked, after the code turned out too large. For plain compile, the peak
    # of the plan that it is weighed against.
    peak: int | None = None
    bounds: Footprint | None = None
    plain: bool | None = None  # whether to compile PyTorch's own graphs. None: by the estimate.
    misjudged: tuple[int, ...] = ()  # the variants whose code needed far more than simulated
    is_whole: bool = False  # without routines, as is any retry
    failure: str | None = None  # why nothing is planned this time
    trusts_hooks: bool = False  # to free the gradients, without which the limit is out of reach


@dataclass(frozen=True)
class Request:
    options: Options
    capture: Capture
    quota: Quota | None = None  # of a limit on the whole step
    is_lowest_memory: bool = False  # keep as little as possible
    plan: Plan | None = None  # one that was picked from the planner's own, and is used as it is
    solvers: Sequence[str] = ()  # whose other plans are wanted too
    retry: Retry = Retry()  # noqa: RUF009
    sizes: Sequence[tuple[torch.SymInt, int]] = ()  # to plan for, if not this batch's
    planned_for: str = "static shapes"
    step_id: str | None = None
    step_fits: bool = True  # if not, `plan_step` has said so
    why_one_stage: str | None = None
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
        """What the plan counts on."""
        if self.quota:
            return self.capture.by_position(self.quota.freed)
        return self.capture.hooked if self.retry.trusts_hooks else ()

    @property
    def forward_limit(self) -> int | None:
        """For a graph without gradients."""
        quota = self.quota if self.is_for_a_table else None
        return quota.bounds.forward if quota else self.options.peak_memory

    @property
    def limits_what_is_kept(self) -> bool:
        """Under a share, if other graphs or calls run while this one waits for its backward."""
        capture = self.capture
        return self.options.peak_memory is None and (capture.is_part or capture.is_stackable)

    @property
    def keeps_the_least(self) -> bool:
        """A block at a share of 0, with no pattern to say otherwise."""
        options = self.options
        is_least = options.activation_memory_budget == 0 and options.solver == PEAK
        return is_least and self.limits_what_is_kept and not (options.save or options.recompute)


@dataclass(frozen=True)
class Choice:
    request: Request
    traced: Joint  # of which `translation` may be a variant
    translation: Translation
    plan: Plan
    plain: Plan
    untiled: Translation  # which `plain` is a plan of
    stock: Plan | None  # plain compile's, if the user's patterns are part of `plain`
    saved_limit: int | None  # what a knapsack solver's share comes to
    knapsack: KnapsackInstance
    loss_bytes: int  # what a loss that is computed outside the graph may take
    variant: int
    rewrites: Notes
    left_whole: Sequence[LeftWhole]
    warnings: Sequence[str]
    # No compiler can run plain compile's graphs in less. None if they are no rival of this plan.
    plain_floor: Footprint | None = None
    runner_up: int | None = None  # the simulated peak of the plan that came second
    # PyTorch's own forward and backward, if they are to run and `plan` only describes them.
    plain_modules: Modules | None = None
    plan_seconds: float = 0.0
    alternatives: Mapping[str, Any] = field(default_factory=dict)  # for `request.solvers`

    @property
    def is_plain(self) -> bool:
        return self.plain_modules is not None
