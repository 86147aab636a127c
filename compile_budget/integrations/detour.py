"""A second way back from a loss in tiles, through the logits, for a script that looks at those."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from compile_budget.compat.autograd import history_of, retains_the_graph
from compile_budget.integrations.head_program import HeadOp, HeadProgram
from compile_budget.runtime.lazy import Family, LazyOutput


def with_a_detour(result: torch.Tensor, last: HeadOp, given: Sequence[LazyOutput]) -> Any:
    """`result` is that of the step `last`, which was given these lazy tensors."""
    learning = [*{id(x.origin.step): x for x in given if x.requires_grad}.values()]
    if not (learning and result.requires_grad):
        return result
    steps = [x.origin.step for x in learning]
    return _Detour.apply((learning[0].family, last, steps), result, *map(history_of, learning))


class _Detour(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, known: tuple[Family, HeadOp, Sequence[HeadOp]], *tensors: Any) -> Any:
        ctx.known = known
        ctx.set_materialize_grads(False)
        return tensors[0].clone()

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, gradient: torch.Tensor | None) -> Any:
        nothing = [None] * (len(ctx.needs_input_grad) - 2)
        if ctx.known is None:  # The call in tiles raises autograd's own error.
            return None, gradient, *nothing
        (family, last, steps), is_differentiated = ctx.known, torch.is_grad_enabled()
        if not retains_the_graph():
            ctx.known, family.is_spent = None, True
        if gradient is None or not family.is_observed:
            return None, gradient, *nothing
        with torch.set_grad_enabled(is_differentiated):
            values = [HeadProgram(step).run() for step in steps]
        with torch.enable_grad():
            known = {id(x): y.requires_grad_() for x, y in zip(steps, values, strict=True)}
            result = HeadProgram(last, known).run()
        found = torch.autograd.grad(result, values, gradient, create_graph=is_differentiated)
        return None, None, *found
