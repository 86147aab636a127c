"""Notice at run time when a step is not the one that a `peak_memory` plan was made for."""

from __future__ import annotations

import functools
import logging
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from compile_budget.aot.overwrites import backward_node
from compile_budget.aot.sizes import concrete
from compile_budget.errors import BudgetError
from compile_budget.options import Options

logger = logging.getLogger(__name__)


class _Waiting(threading.local):
    """The autograd nodes of this thread's limited graphs whose backward has not yet run."""

    def __init__(self) -> None:
        self.nodes: weakref.WeakSet[Any] = weakref.WeakSet()


_waiting = _Waiting()


def watched(
    compiled: Callable[..., Any], module: fx.GraphModule, name: str, options: Options
) -> Callable[..., Any]:
    examples = [
        node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder")
    ]
    planned = {i: concrete(x) for i, x in enumerate(examples) if isinstance(x, torch.SymInt)}
    told: set[str] = set()

    def tell(kind: str, message: str) -> None:
        if options.on_miss == "error":
            raise BudgetError(f"{name}: {message}")
        if kind not in told:
            told.add(kind)
            logger.warning("%s: %s", name, message)

    @functools.wraps(compiled)
    def run(*args: Any) -> Any:
        for index, size in planned.items():
            if args[index] > size:
                tell(
                    "size",
                    f"peak_memory was planned for a dynamic size of {size} and this batch has "
                    f"{args[index]}, so the limit may not hold. Run the largest batch first, or "
                    "compile with dynamic=False to plan each shape.",
                )
        others = [node for node in _waiting.nodes if node.compile_budget_options == options]
        # Only the second graph speaks, so that a step with many says it once.
        if len(others) == 1:
            tell(
                "graphs",
                "peak_memory limits one graph, but this step keeps several alive (a graph break, "
                "DDP's buckets, blocks compiled one by one, or two calls before backward), so "
                "together they may exceed it. Compile the step as one graph (fullgraph=True; "
                "under DDP also torch._dynamo.config.optimize_ddp = False), or use "
                "activation_memory_budget, which applies to each graph.",
            )
        outputs = compiled(*args)
        _await_backward(backward_node(outputs), options)
        return outputs

    return run


def _await_backward(node: Any, options: Options) -> None:
    if node is not None:
        waiting, reference = _waiting.nodes, weakref.ref(node)
        node.compile_budget_options = options
        waiting.add(node)
        node.register_prehook(lambda _: waiting.discard(reference()))
