"""Find how a traced graph's outputs depend on its inputs and on each other under autograd."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.autograd.graph import get_gradient_edge


class Outputs(NamedTuple):
    """The gradient flow from a graph's outputs to its inputs, both given by position."""

    # For each differentiable output, the inputs that its gradient reaches. It is empty if unknown.
    reached: Mapping[int, frozenset[int]]
    intermediates: Collection[int]  # the outputs from which other outputs are computed

    def unreached_by(self, used: Collection[int]) -> set[int]:
        """Return the inputs that get a gradient only through outputs that are not in `used`."""
        needed = (x for position in used for x in self.reached.get(position, ()))
        return {x for inputs in self.reached.values() for x in inputs}.difference(needed)


def outputs_of(module: fx.GraphModule) -> Outputs:
    """Return the gradient flow of a Dynamo graph.

    Call it inside a backend, while the graph's example values still have their autograd history.
    """
    results: Any = module.graph.output_node().args[0]
    differentiable = {
        i: x for i, x in enumerate(results) if getattr(example_of(x), "grad_fn", None)
    }
    feeding: set[fx.Node] = set()
    for node in reversed(module.graph.nodes):
        if node in feeding or node in differentiable.values():
            feeding.update(node.all_input_nodes)
    intermediates = [i for i, x in differentiable.items() if x in feeding and x.op != "placeholder"]
    examples = enumerate(map(example_of, module.graph.find_nodes(op="placeholder")))
    inputs = {
        get_gradient_edge(x).node: i for i, x in examples if getattr(x, "requires_grad", False)
    }
    reached = {i: _reached_from(example_of(x), inputs) for i, x in differentiable.items()}
    known = {i: x for i, x in reached.items() if x is not None}
    return Outputs(known if len(known) == len(reached) else {}, intermediates)


def example_of(node: Any) -> Any:
    """Return Dynamo's example value for a node, or None if there is none or it is no node."""
    return node.meta.get("example_value") if isinstance(node, fx.Node) else None


def _reached_from(output: torch.Tensor, inputs: Mapping[Any, int]) -> frozenset[int] | None:
    """Return the positions of the inputs that this output's gradient reaches.

    Return None if its history ends anywhere else, as it does where Dynamo invented a value.
    """
    nodes: list[Any] = [output.grad_fn]
    seen = {*nodes}
    for node in (x for x in nodes if x not in inputs):
        if not (earlier := {x for x, _ in node.next_functions if x}):
            return None
        nodes += earlier - seen
        seen |= earlier
    return frozenset(inputs[node] for node in seen if node in inputs)
