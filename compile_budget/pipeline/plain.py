"""Choose between a plan of our own and plain compile's graphs. No other module decides that.

Plain compile is `torch.compile` with its defaults.
"""

from __future__ import annotations

import time
from dataclasses import replace

from compile_budget.capture.joint import Modules
from compile_budget.config.options import PEAK
from compile_budget.emit.writer import as_pytorch_would
from compile_budget.errors import UnsafePartitionError
from compile_budget.partition.choice import Choice, Request
from compile_budget.partition.planner import Planner
from compile_budget.partition.variant import Variant
from compile_budget.planning.footprint import footprint_of, holding
from compile_budget.planning.graph import Policy


def choose(planner: Planner, request: Request) -> Choice:
    """Return the plan to compile for `request`, which may be plain compile's own graphs.

    A gradient hook may or may not free its gradient, so a plan for `peak_memory` relies on that
    only if it cannot fit otherwise.
    """
    start, retry = time.perf_counter() - planner.shared_seconds, request.retry
    if request.options.is_unbudgeted:
        request = replace(request, why_one_stage="the budget is 1")
    has_hooks = request.capture.hooked and not request.why_one_stage
    if not has_hooks or request.quota or request.is_lowest_memory:
        return _choose(planner, request, start)
    limit = request.options.peak_memory
    if limit and not retry.trusts_hooks:
        if retry.plain:
            return _choose(planner, request, start)
        limit = limit if retry.peak is None else retry.peak
        if planner.traced.plain_floor.backward <= limit:
            choice = _choose(planner, request, start)
            if choice.plan.peak <= limit:
                return choice
    request = replace(request, retry=retry._replace(trusts_hooks=True))
    return _choose(planner.freeing(request.freed), request, start)


def _choose(planner: Planner, request: Request, start: float) -> Choice:
    budget = planner.traced.translation.joint.region_budget
    # A budget that the model's own code sets overrides a share, as it does in PyTorch.
    if budget is not None and request.options.peak_memory is None:
        request = replace(
            request, options=replace(request.options, activation_memory_budget=budget)
        )
    own = None if _plain_suffices(planner.traced, request) else planner.own(request)
    if own and not _gains_nothing(own):
        return replace(own, plan_seconds=time.perf_counter() - start)
    choice, runner_up = planner.plain(request), own.plan.peak if own else None
    choice = replace(choice, runner_up=runner_up, plan_seconds=time.perf_counter() - start)
    try:
        return replace(choice, plain_modules=_plain_modules(planner.as_given))
    except UnsafePartitionError as error:
        warning = f"Not using PyTorch's own backward: {error}"
        return replace(choice, warnings=[*choice.warnings, warning])


def is_plain_from_the_start(request: Request) -> bool:
    """Return whether the request itself asks for plain compile's graphs, which need no rewrites."""
    return request.options.is_unbudgeted or bool(request.retry.plain)


def _plain_suffices(traced: Variant, request: Request) -> bool:
    """Return whether plain compile is asked for or is expected to fit, so no search is needed."""
    options, limit = request.options, request.options.peak_memory
    if is_plain_from_the_start(request):
        return True
    if (
        options.solver != PEAK
        or request.is_lowest_memory
        or request.plan
        or request.retry.plain is False
    ):
        return False
    if quota := request.quota:
        (held,) = holding([traced.plain], quota.held, request.freed)
        return footprint_of(held, quota.given).within(quota.bounds)
    at_the_boundary = (
        int(traced.without_barrier.memory[traced.plain.boundary_slot]) + traced.loss_bytes
    )
    return limit is not None and max(traced.without_barrier.peak, at_the_boundary) <= limit


def _gains_nothing(own: Choice) -> bool:
    """Return whether our plan for an `activation_memory_budget` peaks no lower than plain compile.

    Such a plan is seldom worth a second compile.
    """
    request = own.request
    is_share = request.options.peak_memory is None and own.plain_floor is not None
    is_no_lower = own.plan.peak >= own.plain.peak and not request.limits_what_is_kept
    return is_share and request.retry.plain is None and is_no_lower


def _plain_modules(variant: Variant) -> Modules | None:
    """Return PyTorch's own forward and backward, or None if they would break a rule.

    In that case we correct their saved set and emit the graphs ourselves.
    """
    translation, graph = variant.translation, variant.translation.graph
    constants = {value for value, policy in enumerate(graph.policies) if policy is Policy.INLINE}
    saved = [node for node in variant.plain_nodes if not translation.storages([node]) & constants]
    differing = variant.plain.saved ^ translation.storages(saved)
    if any(graph.sizes[v] and graph.policies[v] is not Policy.FREE for v in differing):
        return None
    return as_pytorch_would(translation.joint, saved)
