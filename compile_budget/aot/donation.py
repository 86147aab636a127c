"""Let a backward that writes over saved tensors serve `retain_graph=True` too.

Plain compile decides that at the first backward. Ours is compiled before, to be counted.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._inductor.utils import clone_preserve_strides

from compile_budget.aot.overwrites import backward_node


def retainable(compiled: Callable[..., Any], overwritten: Sequence[int]) -> Callable[..., Any]:
    """`overwritten` are positions among the backward's inputs."""
    is_prepared = False

    @functools.wraps(compiled)
    def run(*args: Any) -> Any:
        nonlocal is_prepared
        outputs = compiled(*args)
        if not is_prepared and (node := backward_node(outputs, args)) is not None:
            _copy_when_retained(node._forward_cls, overwritten)
            is_prepared = True
        return outputs

    return run


def _copy_when_retained(function: Any, overwritten: Sequence[int]) -> None:
    backward = function._backward_impl

    def on_copies(context: Any, inputs: list[Any]) -> Any:
        if torch._C._autograd._get_current_graph_task_keep_graph():
            for position in overwritten:
                inputs[position] = clone_preserve_strides(inputs[position])
        return backward(context, inputs)

    function._backward_impl = staticmethod(on_copies)
    function.metadata.bw_donated_idxs = []
