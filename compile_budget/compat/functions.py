"""Run a traced autograd function as eager would.

Torch's own op for one is made to be traced. It keeps the saved tensors in a reference cycle, where
no hook sees them and only the garbage collector frees them.
"""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import fx
from torch._functorch.autograd_function import autograd_function_apply


def for_eager(module: fx.GraphModule) -> fx.GraphModule:
    """Return Dynamo's graph in a form that can run eagerly.

    That is the module itself, or a copy whose autograd functions are called through `_Traced`.
    """
    if not module.graph.find_nodes(op="call_function", target=autograd_function_apply):
        return module
    graph = copy.deepcopy(module.graph)
    result = fx.GraphModule(module, graph)
    for node in graph.nodes:
        if node.target is autograd_function_apply:
            node.target, name = _apply, node.args[1].target  # type: ignore[union-attr]
            setattr(result, name, _differentiable(getattr(result, name)))  # type: ignore[arg-type]
    result.recompile()
    return result


def _differentiable(backward: fx.GraphModule) -> fx.GraphModule:
    """Return a copy of a traced backward that does not turn gradients off.

    Dynamo turns them off around it, while eager leaves that to `create_graph`.
    """
    graph = copy.deepcopy(backward.graph)
    switches = graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
    if len(switches) > 1 and switches[0].args == (False,):
        graph.erase_node(switches[0])
        graph.erase_node(switches[-1])
    return fx.GraphModule(backward, graph)


def _apply(forward: fx.GraphModule, backward: fx.GraphModule, *args: Any, **positions: Any) -> Any:
    return _Traced.apply((forward, backward, positions), *args)


class _Traced(torch.autograd.Function):
    """An autograd function that runs a traced forward and backward, and saves tensors as usual."""

    @staticmethod
    def forward(ctx: Any, parts: Any, *args: Any) -> Any:
        forward, ctx.backward_graph, positions = parts
        result, kept = forward.forward(*args)
        outputs = result if isinstance(result, (tuple, list)) else [result]
        ctx.mark_dirty(*(outputs[x] for x in positions.get("dirty_idx", ())))
        ctx.mark_non_differentiable(*(outputs[x] for x in positions["non_differentiable_idx"]))
        declared = positions.get("saved_for_backward_idx", range(len(kept)))
        ctx.places = [x for x in declared if isinstance(kept[x], torch.Tensor)]
        ctx.save_for_backward(*(kept[x] for x in ctx.places))
        # The function has set these as attributes of its context.
        ctx.others = {place: x for place, x in enumerate(kept) if place not in ctx.places}
        return result

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> Any:
        kept = ctx.others | dict(zip(ctx.places, ctx.saved_tensors, strict=True))
        found = ctx.backward_graph.forward(*incoming, *(kept[x] for x in range(len(kept))))
        return None, *(found if isinstance(found, (tuple, list)) else [found])
