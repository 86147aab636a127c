"""The autograd function that AOTAutograd makes, and its backward's writes over saved tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch._dispatch.python import no_python_dispatcher
from torch._guards import TracingContext
from torch._inductor.utils import clone_preserve_strides
from torch.utils._python_dispatch import _disable_current_modes

from compile_budget.compat.patches import unsupported


@contextmanager
def real_tensors() -> Iterator[None]:
    with (
        _disable_current_modes(),
        no_python_dispatcher(),
        torch.no_grad(),
        torch._C._DisableAutocast(),
    ):
        yield


def backward_node(outputs: Sequence[Any], inputs: Sequence[Any]) -> Any:
    """The autograd node of the compiled graph that returned these, or None."""
    # An output that is an input, or a view of one, leads to the node that made that input.
    foreign = _function_nodes(inputs)
    return next((node for node in _function_nodes(outputs) if node not in foreign), None)


def _function_nodes(values: Sequence[Any]) -> list[Any]:
    tensors = (x for x in values if isinstance(x, torch.Tensor))
    nodes = (each.grad_fn for x in tensors for each in (x, x._base) if each is not None)
    return [node for node in nodes if isinstance(node, torch.autograd.function.BackwardCFunction)]


def keep_saved_tensors_intact() -> None:
    """A backward that may overwrite them could not serve `retain_graph=True`."""
    context = TracingContext.try_get()
    if context and context.fw_metadata:
        context.fw_metadata.bw_donated_idxs = []


def retainable(compiled: Callable[..., Any], overwritten: Sequence[int]) -> Callable[..., Any]:
    """Let a backward that writes over the inputs at these positions serve `retain_graph=True`.

    Plain compile decides that at the first backward. Ours is compiled before, to be counted.
    """
    is_replaced = was_called = False

    def replace_backward(function: Any) -> None:
        backward = function._backward_impl

        def on_copies(context: Any, inputs: list[Any]) -> Any:
            nonlocal was_called
            was_called = True
            if torch._C._autograd._get_current_graph_task_keep_graph():
                for position in overwritten:
                    inputs[position] = clone_preserve_strides(inputs[position])
            return backward(context, inputs)

        function._backward_impl = staticmethod(on_copies)
        function.metadata.bw_donated_idxs = []

    def require_the_call(*_: Any) -> None:
        if not was_called:
            raise unsupported("a call of CompiledFunction._backward_impl")

    @functools.wraps(compiled)
    def run(*args: Any) -> Any:
        nonlocal is_replaced
        outputs = compiled(*args)
        if not was_called and (node := backward_node(outputs, args)) is not None:
            if not is_replaced:
                replace_backward(node._forward_cls)
            is_replaced = True
            node.register_hook(require_the_call)
        return outputs

    return run
