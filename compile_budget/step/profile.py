"""Hold the recording of one real step, which `plan_step` and `tune` plan from."""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field

import torch

from compile_budget.log import new_id
from compile_budget.step.measuring import Measurement
from compile_budget.step.plan_table import PlanTable
from compile_budget.step.recorder import Recorder


@dataclass(eq=False)
class Profile:
    """The measurements and graphs of one recorded step. `current` is set while it runs."""

    peak_memory: int | None = None  # the limit that adopted blocks keep to meanwhile
    solvers: Sequence[str] = ()  # Without any, each graph offers the plans of its own solver.
    step_id: str = field(default_factory=new_id)
    recorders: dict[torch.device, Recorder] = field(default_factory=dict)
    measurements: list[Measurement] = field(default_factory=list)
    # The graphs that were compiled, in order, each with the models that were running.
    owners: dict[PlanTable, Sequence[object]] = field(default_factory=dict)


current: ContextVar[Profile | None] = ContextVar("compile_budget_profile", default=None)
