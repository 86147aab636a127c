"""Check a graph's counted code against its limit, and decide what to compile next."""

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
# The most plans of our own in the usual sequence of retries. Each costs a whole compile, so the
# last one aims at the lowest peak instead of stepping down further.
MOST_OWN_PLANS = 4
# These three are ratios of the counted peak to the simulated one. Lower values spend more compiles,
# and higher ones leave more memory unsaved. Above this one, aiming a little lower will not help, so
# another variant of the graph is tried.
_PEAK_RATIO_FOR_NEW_VARIANT = 1.1
# If the plan is already the lowest and over the limit, a smaller error is worth another variant.
_PEAK_RATIO_AT_LOWEST_PLAN = 1.03
# If the limit is missed or the lowest peak is wanted, this is worth a compile without shared
# kernels, which may store other temporaries than code compiled whole.
_PEAK_RATIO_FOR_UNSHARED_KERNELS = 1.01


@dataclass(frozen=True)
class Verdict:
    """How one compile compares with its limit. It holds no trace, so it can be cached."""

    device: torch.device
    memory: Bytes  # for each slot; the simulator's if the code was not counted
    unstaged_peak: int  # if no gradient is freed during the backward
    footprint: Footprint | None  # if the code was counted
    stages: Stages | None
    trusts_hooks: bool
    is_counted: bool
    fits: bool
    excess: int  # bytes over the graph's quota, or over `peak_memory`
    is_plain: bool
    rank: tuple[int, ...]  # Of a graph's compiles, the one with the lowest rank is used.
    retry: Retry | None  # what to compile next, if anything
    is_worth_trying_plain: bool  # plain compile might meet the limit, or peak no higher
    overwritten: Sequence[int] | None  # the saved tensors that the backward writes over
    bytes_beside_the_loss: int  # of outputs, such as logits, if the graph computes its own loss
    loss_without_room: int  # bytes for a loss outside the graph, if the limit leaves too few
    has_guessed_sizes: bool
    untried_kernels: list[str]
    kernels_without_room: list[str]
    why_uncounted: str | None

    @property
    def peak(self) -> int:
        return int(self.memory.max())

    @property
    def is_in_doubt(self) -> bool:
        """Whether the count failed, or too little memory was free to measure some kernel."""
        return bool(self.kernels_without_room or self.why_uncounted)


def verdict_on(
    choice: Choice,
    halves: Sequence[CompiledHalf] = (),
    gradient_map: GradientMap | None = None,
    attempt: int = 0,
) -> Verdict:
    """Count the compiled forward and backward in `halves`, and judge them against the request.

    Without `halves`, the simulator's figures are used. `attempt` is the number of our own plans
    that were compiled before this one.
    """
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
    lacks_room_for_loss = fits and at_the_boundary > (limit or at_the_boundary)

    rank: tuple[int, ...] = (0, lacks_room_for_loss)
    if quota:
        rank = (excess,)
    elif limit is None or excess or is_lowest_memory:
        # Plain compile is ranked without the allocator's slack, so it wins close calls.
        rank = (1, count.least_peak if choice.is_plain and count else peak)
    may_plain_win = floor is not None and (
        floor.within(quota.bounds) or excess > 0 if quota else floor.peak <= max(peak, limit or 0)
    )
    retry = _retry(choice, peak, over, lacks_room_for_loss, attempt)
    wants_the_least = excess > 0 or is_lowest_memory or share == 0
    is_over_plan = wants_the_least and peak > _PEAK_RATIO_FOR_UNSHARED_KERNELS * simulated.peak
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
        loss_without_room=choice.loss_bytes if lacks_room_for_loss else 0,
        has_guessed_sizes=has_guessed_sizes(translation.joint.module.graph),
        untried_kernels=sorted(translation.describer.nested.union(count.unknown if count else ())),
        kernels_without_room=sorted(count.without_room if count else ()),
        why_uncounted=why_uncounted,
    )


def _every_stage(choice: Choice, gradient_map: GradientMap | None) -> Stages | None:
    """Return a stage for every slot at which the simulator has a gradient ready.

    This serves code that is not counted, and a lowest-memory plan.
    """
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
    """Return the count, and why counting failed if it did. Both are None if it is skipped."""
    request, plan, quota = choice.request, choice.plan, choice.request.quota
    if (request.is_lowest_memory and not request.is_for_a_table) or not halves:
        return None, None
    # Without a limit, measuring scratch memory may take as much as the step itself will.
    allowance = request.options.peak_memory or min(plan.peak, request.retry.peak or plan.peak)
    allowance = quota.bounds.peak if quota else allowance
    try:
        return count_of(choice, halves, gradient_map, allowance), None
    except Exception as error:  # The code is still correct. Only its peak is unknown.
        logger.debug("Counting the compiled code failed.", exc_info=True)
        return None, f"{type(error).__name__}: {error}"


def _retry(
    choice: Choice, peak: int, over: Bytes, lacks_room_for_loss: bool, attempt: int
) -> Retry | None:
    """Return what to change in the next compile, given the counted peak and the bytes `over`.

    Return None if the code fits, or if the simulator already knew that it would not.
    """
    request, plan, quota = choice.request, choice.plan, choice.request.quota
    limit, retry, excess = (
        request.options.peak_memory,
        request.retry._replace(plain=False),
        int(over.sum()),
    )
    factor = (
        _PEAK_RATIO_AT_LOWEST_PLAN
        if plan.peak > (limit or plan.peak)
        else _PEAK_RATIO_FOR_NEW_VARIANT
    )
    has_better_runner_up = (
        choice.runner_up is not None
        and (limit is None or excess > 0)
        and peak > max(factor * plan.peak, choice.runner_up)
    )
    if choice.is_plain:
        return (
            retry if excess or (lacks_room_for_loss and not quota) or has_better_runner_up else None
        )
    # A lower aim may still fit, which a runner-up over the limit cannot.
    only_this_variant_can_fit = limit is not None and plan.peak <= limit < (choice.runner_up or 0)
    if has_better_runner_up and not only_this_variant_can_fit:
        return retry._replace(misjudged=(*retry.misjudged, choice.variant))
    if excess == 0 or request.is_lowest_memory:
        return None
    if quota is None:
        asked = limit if retry.peak is None else retry.peak
        # Aim lower by the excess, doubled with each attempt. The last plan aims at the lowest peak.
        lower = 0 if attempt == MOST_OWN_PLANS - 2 else plan.peak - (excess << attempt)
        return retry._replace(peak=lower) if plan.peak <= (asked or 0) else None
    bounds, simulated = retry.bounds or quota.bounds, footprint_of(plan, quota.given)
    tighter = np.where(over > 0, simulated - (over << attempt), bounds).clip(min=0)
    return retry._replace(bounds=Footprint(*tighter.tolist())) if simulated.within(bounds) else None
