"""Give a tiled loss a second backward path, which goes through the logits.

A tiled loss never computes the logits' whole gradient. The backward takes the second path if the
script waits for that gradient, as with a hook or `retain_grad`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from compile_budget.compat.autograd import gradient_link_to, retains_the_graph
from compile_budget.integrations.head_program import HeadOp, HeadProgram
from compile_budget.runtime.lazy import Family, LazyOutput


def with_backward_through_logits(
    result: torch.Tensor, last: HeadOp, given: Sequence[LazyOutput]
) -> Any:
    """Return `result` with autograd edges to the lazy tensors that it was computed from.

    `result` is the output of the op `last`, whose lazy inputs are `given`.
    """
    differentiable = [*{id(x.origin.step): x for x in given if x.requires_grad}.values()]
    if not (differentiable and result.requires_grad):
        return result
    ops = [x.origin.step for x in differentiable]
    return _Detour.apply(
        (differentiable[0].family, last, ops), result, *map(gradient_link_to, differentiable)
    )


class _Detour(torch.autograd.Function):
    """An identity whose backward feeds the tiled call, or the logits if those are observed."""

    @staticmethod
    def forward(ctx: Any, known: tuple[Family, HeadOp, Sequence[HeadOp]], *tensors: Any) -> Any:
        ctx.known = known
        ctx.set_materialize_grads(False)
        return tensors[0].clone()

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, gradient: torch.Tensor | None) -> Any:
        no_gradients = [None] * (len(ctx.needs_input_grad) - 2)
        if ctx.known is None:  # A second backward: the tiled call raises autograd's own error.
            return None, gradient, *no_gradients
        (family, last, ops), is_differentiated = ctx.known, torch.is_grad_enabled()
        if not retains_the_graph():
            ctx.known, family.is_spent = None, True
        if gradient is None or not family.is_observed:
            return None, gradient, *no_gradients
        with torch.set_grad_enabled(is_differentiated):
            values = [HeadProgram(op).run() for op in ops]
        with torch.enable_grad():
            known = {id(x): y.requires_grad_() for x, y in zip(ops, values, strict=True)}
            result = HeadProgram(last, known).run()
        gradients = torch.autograd.grad(result, values, gradient, create_graph=is_differentiated)
        return None, None, *gradients
