"""Hold a graph's counted code against what was asked, and say what to try next."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from compile_budget.codegen.compilers import CompiledHalf
from compile_budget.emit.gradient_map import GradientMap
from compile_budget.ir.sizes import has_guessed_sizes
from compile_budget.partition.choice import Choice, Retry
from compile_budget.planning.footprint import Footprint, footprint_of, incoming_bytes
from compile_budget.planning.handovers import ready_slots
from compile_budget.planning.simulator import Bytes
from compile_budget.verify.count import Count, count_of
from compile_budget.verify.staging import Stages

logger = logging.getLogger(__name__)
MOST_OWN_PLANS = 4
# Code that needs this much more than was simulated is not cured by aiming a little lower.
_MISJUDGED = 1.1
# Where no lower aim is left, a smaller error is already worth another compile.
_MISJUDGED_AT_LOWEST = 1.03
# And this one a compile without routines.
_WORTH_WHOLE_CODE = 1.01


@dataclass(frozen=True)
class Verdict:
    """It holds no trace, so it can be cached."""

    device: torch.device
    memory: Bytes  # for each slot; the simulator's if the code was not counted
    unstaged_peak: int
    footprint: Footprint | None  # if the code was counted
    stages: Stages | None
    trusts_hooks: bool
    is_counted: bool
    fits: bool
    excess: int  # bytes over the graph's quota, or over `peak_memory`
    is_plain: bool
    rank: tuple[int, ...]  # of one graph's compiles the lowest is used
    retry: Retry | None
    is_worth_trying_plain: bool  # it might meet the limit, or peak no higher than this
    overwritten: Sequence[int] | None  # the saved tensors that the backward writes over
    bytes_beside_the_loss: int  # of outputs, such as logits, if the graph computes its own loss
    loss_without_room: int
    has_guessed_sizes: bool
    untried_kernels: list[str]
    kernels_without_room: list[str]
    why_uncounted: str | None

    @property
    def peak(self) -> int:
        return int(self.memory.max())

    @property
    def is_in_doubt(self) -> bool:
        return bool(self.kernels_without_room or self.why_uncounted)


def verdict_on(
    choice: Choice,
    halves: Sequence[CompiledHalf] = (),
    gradient_map: GradientMap | None = None,
    attempt: int = 0,
) -> Verdict:
    """Without `halves`, on the simulator's figures. `attempt` counts our own earlier plans."""
    plan, translation, quota = choice.plan, choice.translation, choice.request.quota
    limit, floor = choice.request.options.peak_memory, choice.plain_floor
    count, why_uncounted = _counted(choice, halves, gradient_map)
    is_lowest_memory, share = (
        choice.request.is_lowest_memory,
        choice.request.options.activation_memory_budget,
    )
    stages = count.stages if count and not is_lowest_memory else _every_stage(choice, gradient_map)
    simulated = plan.in_stages(stages.planned if stages else ()) if count else plan
    memory = count.over(simulated) if count else plan.memory
    peak = int(memory.max())
    over = np.array([max(peak - (limit or peak), 0)])
    if quota:
        used = count.footprint if count else footprint_of(plan, quota.given)
        over = np.subtract(used, quota.bounds).clip(min=0)
    excess = int(over.sum())
    fits = not excess and (choice.saved_limit is None or plan.saved_bytes <= choice.saved_limit)
    at_the_boundary = int(memory[plan.boundary_slot]) + choice.loss_bytes
    crowds_a_loss = fits and at_the_boundary > (limit or at_the_boundary)

    rank: tuple[int, ...] = (0, crowds_a_loss)
    if quota:
        rank = (excess,)
    elif limit is None or excess or is_lowest_memory:  # Plain compile has the benefit of a doubt.
        rank = (1, count.least_peak if choice.is_plain and count else peak)
    may_plain_win = floor is not None and (
        floor.within(quota.bounds) or excess > 0 if quota else floor.peak <= max(peak, limit or 0)
    )
    retry = _retry(choice, peak, over, crowds_a_loss, attempt)
    wants_the_least = excess > 0 or is_lowest_memory or share == 0
    is_over_plan = wants_the_least and peak > _WORTH_WHOLE_CODE * simulated.peak
    if is_over_plan and any(half.has_shared_kernels for half in halves):
        retry = retry or choice.request.retry._replace(plain=False, is_whole=True)
    return Verdict(
        device=translation.device.place,
        memory=memory,
        unstaged_peak=count.unstaged_peak if count else plan.handing_over({}).peak,
        footprint=count.footprint if count else None,
        stages=stages,
        trusts_hooks=choice.request.retry.trusts_hooks,
        is_counted=count is not None,
        fits=fits,
        excess=excess,
        is_plain=choice.is_plain,
        rank=(*rank, choice.is_plain == choice.request.limits_what_is_kept),
        retry=retry,
        is_worth_trying_plain=may_plain_win,
        overwritten=halves[-1].overwritten if count or why_uncounted else None,
        bytes_beside_the_loss=incoming_bytes(plan) if not choice.loss_bytes else 0,
        loss_without_room=choice.loss_bytes if crowds_a_loss else 0,
        has_guessed_sizes=has_guessed_sizes(translation.joint.module.graph),
        untried_kernels=sorted(translation.describer.nested.union(count.unknown if count else ())),
        kernels_without_room=sorted(count.without_room if count else ()),
        why_uncounted=why_uncounted,
    )


def _every_stage(choice: Choice, gradient_map: GradientMap | None) -> Stages | None:
    """For code that is not counted, a stage wherever the simulator has a gradient ready."""
    plan = choice.plan
    if gradient_map is None or not (choice.request.is_lowest_memory or plan.leaves):
        return None
    groups: dict[int, list[int]] = defaultdict(list)
    for gradient, slot in ready_slots(plan.graph, plan.schedule, plan.graph.gradients).items():
        if gradient_map.readers.keys() >= set(gradient.parameters):
            groups[slot] += gradient.parameters
    return Stages(gradient_map, tuple(tuple(groups[slot]) for slot in sorted(groups)), ())


def _counted(
    choice: Choice, halves: Sequence[CompiledHalf], gradient_map: GradientMap | None
) -> tuple[Count | None, str | None]:
    request, plan, quota = choice.request, choice.plan, choice.request.quota
    if (request.is_lowest_memory and not request.is_for_a_table) or not halves:
        return None, None
    # Without a limit, a trial may take what the step itself is about to.
    allowance = request.options.peak_memory or min(plan.peak, request.retry.peak or plan.peak)
    allowance = quota.bounds.peak if quota else allowance
    try:
        return count_of(choice, halves, gradient_map, allowance), None
    except Exception as error:  # The code is right all the same. Only its peak is in doubt.
        logger.debug("Counting the compiled code failed.", exc_info=True)
        return None, f"{type(error).__name__}: {error}"


def _retry(
    choice: Choice, peak: int, over: Bytes, crowds_a_loss: bool, attempt: int
) -> Retry | None:
    """None if it fits, or if the simulator already knew that it would not."""
    request, plan, quota = choice.request, choice.plan, choice.request.quota
    limit, retry, excess = (
        request.options.peak_memory,
        request.retry._replace(plain=False),
        int(over.sum()),
    )
    factor = _MISJUDGED_AT_LOWEST if plan.peak > (limit or plan.peak) else _MISJUDGED
    has_better_runner_up = (
        choice.runner_up is not None
        and (limit is None or excess > 0)
        and peak > max(factor * plan.peak, choice.runner_up)
    )
    if choice.is_plain:
        return retry if excess or (crowds_a_loss and not quota) or has_better_runner_up else None
    # A lower aim may still fit, which a runner-up over the limit cannot.
    is_only_hope = limit is not None and plan.peak <= limit < (choice.runner_up or 0)
    if has_better_runner_up and not is_only_hope:
        return retry._replace(misjudged=(*retry.misjudged, choice.variant))
    if excess == 0 or request.is_lowest_memory:
        return None
    if quota is None:
        asked = limit if retry.peak is None else retry.peak
        lower = 0 if attempt == MOST_OWN_PLANS - 2 else plan.peak - (excess << attempt)
        return retry._replace(peak=lower) if plan.peak <= (asked or 0) else None
    bounds, simulated = retry.bounds or quota.bounds, footprint_of(plan, quota.given)
    tighter = np.where(over > 0, simulated - (over << attempt), bounds).clip(min=0)
    return retry._replace(bounds=Footprint(*tighter.tolist())) if simulated.within(bounds) else None
