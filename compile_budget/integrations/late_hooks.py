"""Hooks that are put on the logits after their loss has been computed in tiles."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Mapping
from typing import Any

import torch

from compile_budget.errors import UsageError
from compile_budget.integrations.head_program import Program, Step
from compile_budget.runtime.lazy import LazyOutput


def serve_hooks(logits: LazyOutput, last: Step, node: Any) -> None:
    """When the backward reaches `node`, the result of `last`, show them the logits' gradient."""
    hooks: Any = logits._backward_hooks
    show = functools.partial(_show, weakref.ref(logits), hooks, logits.origin.step, last)
    node.register_prehook(torch.compiler.disable(show))


def _show(reference: Any, hooks: Mapping[int, Any], step: Step, last: Step, incoming: Any) -> None:
    if incoming[0] is None:
        return
    is_differentiated = torch.is_grad_enabled()
    with torch.no_grad():
        leaf = Program(step).run()
    with torch.enable_grad():
        result = Program(last, {id(step): leaf.requires_grad_()}).run()
    (gradient,) = torch.autograd.grad(result, leaf, incoming[0], create_graph=is_differentiated)
    for hook in hooks.values():
        before = gradient._version
        changed = hook(gradient)
        if gradient._version != before or not (changed is None or changed is gradient):
            raise UsageError(
                "This hook changes the logits' gradient, but came after their loss had been "
                "computed in tiles. Register it before the loss, as in a forward hook of the "
                "head, or set lazy_outputs=False."
            )
    if (logits := reference()) is not None and logits.retains_grad:
        logits.grad = gradient if logits.grad is None else logits.grad + gradient
