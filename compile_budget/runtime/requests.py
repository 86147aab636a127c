"""What one graph is asked to do, given the options and what is known of its step."""

from __future__ import annotations

from dataclasses import replace

import torch

from compile_budget.capture.frame import Capture
from compile_budget.capture.signature import paired, symbols_in
from compile_budget.config.options import Options
from compile_budget.diagnostics import messages
from compile_budget.partition.choice import Request
from compile_budget.planning.quotas import Signature, StepLimit
from compile_budget.state import state


def request_for(capture: Capture, options: Options, tuned: StepLimit | None) -> Request:
    step = planned_limit(capture, options) or tuned
    if step is None:
        return _alone(capture, options)
    quota = step.quota_for(capture.signature)
    options = options.limited_to(step.peak_memory)
    if quota is not None and quota.signature.covers(capture.signature):
        sizes = paired(capture.sizes.values(), quota.signature.shapes)
        request = Request(options, capture, quota, sizes=sizes, planned_for="planned step")
        doubt = None if step.fits else messages.STEP_OVER
        return replace(request, step_id=step.step_id, step_fits=step.fits, doubt=doubt)

    change = messages.step_changed(is_larger=quota is not None, is_tuned=step is tuned)
    alone = _alone(capture, options)
    if step is tuned and [quota.most_live for quota in step.quotas] == [1]:
        return replace(alone, news=f"{change} It is planned anew.")
    doubt = f"{change} The limit may not hold."
    return replace(alone, quota=quota, is_lean=quota is None, step_id=step.step_id, doubt=doubt)


def _alone(capture: Capture, options: Options) -> Request:
    declared = symbols_in([size] for size, _ in capture.declared_sizes)
    symbols = symbols_in(capture.sizes.values())
    planned_for = "first batch" if symbols else "static shapes"
    planned_for = "declared maximum" if symbols & declared else planned_for
    doubt = messages.SEVERAL if capture.is_part and options.peak_memory is not None else None
    sizes = capture.declared_sizes
    if planned_for == "first batch" and (earlier := _larger_batch(capture, options)):
        sizes, planned_for = paired(capture.sizes.values(), earlier.shapes), "earlier batch"
    return Request(options, capture, sizes=sizes, planned_for=planned_for, doubt=doubt)


def note_that_it_fits(capture: Capture, options: Options) -> None:
    """Dynamo makes a size dynamic only when a second one comes, which may be the smaller."""
    if options.peak_memory and capture.owners:
        fitted = state.fitted.setdefault(capture.owners[0], [])
        fitted.append((options, torch.is_grad_enabled(), capture.signature))


def _larger_batch(capture: Capture, options: Options) -> Signature | None:
    own, fitted = (
        capture.signature,
        state.fitted.get(capture.owners[0], ()) if capture.owners else (),
    )
    alike = (each for *asked, each in fitted if asked == [options, torch.is_grad_enabled()])
    larger = (each for each in alike if each != own and each.covers(own))
    return max(larger, key=lambda each: each.elements, default=None)


def planned_limit(capture: Capture, options: Options) -> StepLimit | None:
    plans = [state.planned_steps[owner] for owner in capture.owners if owner in state.planned_steps]
    # Dynamo shares code between models of one class, so a twin's compile serves the planned one.
    plans += [
        plan for plan in state.planned_steps.values() if plan[1].limit.quota_for(capture.signature)
    ]
    return next((found.limit for profiled, found in plans if options in profiled), None)
