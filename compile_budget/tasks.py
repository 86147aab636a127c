"""What one graph is asked to do, given the options and what is known of its step."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import fx

from compile_budget import messages
from compile_budget.aot.choice import Goal
from compile_budget.aot.signature import batch_sizes, paired, symbols_in
from compile_budget.aot.subject import Subject
from compile_budget.options import Options
from compile_budget.planning.parts import StepLimit


@dataclass(frozen=True)
class Task:
    options: Options
    goal: Goal
    sizes: Sequence[tuple[torch.SymInt, int]]  # dynamic sizes to plan for, if not this batch's
    planned_for: str
    step_id: str | None = None
    step_fits: bool = True  # if not, `plan_step` has said so
    doubt: str | None = None  # why the step may not fit even if this graph does
    news: str | None = None


def task_for(
    module: fx.GraphModule,
    subject: Subject,
    options: Options,
    planned: StepLimit | None,
    tuned: StepLimit | None,
) -> Task:
    step = planned or tuned
    if step is None:
        return _alone(module, subject, options)
    part = step.part_for(subject.signature)
    options = replace(options, activation_memory_budget=None, peak_memory=step.peak_memory)
    if part is not None and part.signature.covers(subject.signature):
        sizes = paired(batch_sizes(module).values(), part.signature.shapes)
        task = Task(options, Goal(part=part), sizes, "planned step", step.step_id)
        return task if step.fits else replace(task, step_fits=False, doubt=messages.STEP_OVER)

    change = messages.step_changed(is_larger=part is not None, is_tuned=step is tuned)
    alone = _alone(module, subject, options)
    if step is tuned and [part.most_live for part in step.parts] == [1]:
        return replace(alone, news=f"{change} It is planned anew.")
    goal = Goal(is_lean=part is None, part=part)
    return replace(
        alone, goal=goal, step_id=step.step_id, doubt=f"{change} The limit may not hold."
    )


def _alone(module: fx.GraphModule, subject: Subject, options: Options) -> Task:
    declared = symbols_in([size] for size, _ in subject.declared_sizes)
    symbols = symbols_in(batch_sizes(module).values())
    planned_for = "first batch" if symbols else "static shapes"
    planned_for = "declared maximum" if symbols & declared else planned_for
    doubt = messages.SEVERAL if subject.is_part and options.peak_memory is not None else None
    return Task(options, Goal(), subject.declared_sizes, planned_for, doubt=doubt)
