"""Check the compiled code of a graph without gradients against the limit."""

from __future__ import annotations

import logging
from typing import NamedTuple

import torch

from compile_budget.codegen.compilers import CompiledHalf
from compile_budget.partition.choice import Request
from compile_budget.partition.evaluation import Evaluation
from compile_budget.scratch.workspace import Basis
from compile_budget.verify.count import forward_peak

logger = logging.getLogger(__name__)


class EvaluationVerdict(NamedTuple):
    """The result of checking a graph without gradients. It holds no trace, so it can be cached."""

    device: torch.device
    peak: int  # the simulator's, if the code was not counted
    is_counted: bool
    fits: bool
    is_lowest: bool
    returned_bytes: int
    untried_kernels: list[str]
    kernels_without_room: list[str]
    why_uncounted: str | None

    @property
    def is_in_doubt(self) -> bool:
        """Whether the count failed, or too little memory was free to measure some kernel."""
        return bool(self.kernels_without_room or self.why_uncounted)

    @property
    def may_go_lower(self) -> bool:
        """Whether it misses the limit although a plan with a lower peak may exist."""
        return not (self.fits or self.is_lowest)


def evaluated_from(
    evaluation: Evaluation, forward: CompiledHalf, request: Request
) -> EvaluationVerdict:
    """Count the compiled `forward` if the request has a limit, and compare its peak with that."""
    device, plan, limit = evaluation.translation.device, evaluation.plan, request.forward_limit
    counted, why_uncounted = None, None
    kernels: dict[Basis, set[str]] = {}
    try:
        if limit:
            counted, kernels = forward_peak(forward, device, limit)
    except Exception as error:  # The code is still correct. Only its peak is unknown.
        logger.debug("Counting the compiled code failed.", exc_info=True)
        why_uncounted = f"{type(error).__name__}: {error}"
    peak = plan.peak if counted is None else counted
    fits = peak <= (limit or peak)
    nested = evaluation.translation.describer.nested
    return EvaluationVerdict(
        device=device.place,
        peak=peak,
        is_counted=counted is not None,
        fits=fits,
        is_lowest=evaluation.is_lowest,
        returned_bytes=sum(plan.graph.sizes[value] for value in plan.graph.outputs),
        untried_kernels=sorted(nested.union(kernels.get(Basis.UNKNOWN, ()))),
        kernels_without_room=sorted(kernels.get(Basis.NO_ROOM, ())),
        why_uncounted=why_uncounted,
    )
