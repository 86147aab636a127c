"""Rewrite scatters so that Inductor does them in place, which lowers the peak of any plan."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from compile_budget.ir.kinds import SCATTERS
from compile_budget.ir.nodes import base_of, call_like, is_backward, op_name
from compile_budget.ir.ops import SCATTERS_INTO_KEY, other_reader, writes_in_place
from compile_budget.ir.sizes import layout_of
from compile_budget.passes.interface import Context, Declined

aten = torch.ops.aten


def scatter_into_sums(graph: fx.Graph, context: Context) -> tuple[fx.Graph, int]:
    """Turn `gradient + scatter(zeros)` into `scatter(gradient)`, which Inductor does in place.

    An embedding that is tied to the output layer otherwise has two whole gradients at once.
    """
    size, reason = len(graph.nodes), "no gradient is added to a scatter into zeros"
    if not context.fuses:
        reason += ", and an embedding's gradient is one only under compiler='inductor'"
    twins: dict[fx.Node, list[fx.Node]] = {}
    for node in graph.find_nodes(op="call_function", target=aten.add.Tensor):
        if not is_backward(node) or node.kwargs or len(node.all_input_nodes) != 2:
            continue
        for scatter, other in (node.all_input_nodes, node.all_input_nodes[::-1]):
            is_sum = adds_into_zeros(scatter) and _have_same_layout(node, scatter, other)
            if not is_sum or base_of(other).op != "call_function":
                continue
            twins = twins or _equal_nodes(graph)
            if reader := other_reader(node, other, twins[base_of(other)]):
                reason = f"{scatter.name} would overwrite {other.name}, which {reader.name} reads"
            elif not _depends_on_a_tangent(other):
                reason = f"{other.name} could be saved or made twice, so it cannot be overwritten"
            else:
                node.prepend(scatter)
                scatter.update_arg(0, other)
                scatter.meta[SCATTERS_INTO_KEY] = True
                node.replace_all_uses_with(scatter)
                graph.erase_node(node)
                twins = {}
                break
    if len(graph.nodes) == size:
        raise Declined(reason)
    return graph, size - len(graph.nodes)


def unmask_scatters(graph: fx.Graph) -> None:
    """Rewrite our masked scatters as plain ones, which Inductor turns into true mutations.

    A masked one starts with a copy, which Inductor cannot elide if the total was summed in place.
    """
    masked = aten._unsafe_masked_index_put_accumulate.default
    for node in filter(writes_in_place, graph.find_nodes(op="call_function", target=masked)):
        args: Any = node.args
        total, mask, indices, values = args
        example = values.meta["val"]
        with graph.inserting_before(node):
            like = {"dtype": example.dtype, "device": example.device}
            zero = call_like(node, aten.full.default, [], 0, **like)
            kept = call_like(node, aten.where.self, mask, values, zero)
            # Where the mask is false, an index may be out of range.
            safe = [
                index and clamped(node, index, size)
                for index, size in zip(indices, total.meta["val"].shape, strict=False)
            ]
            plain = call_like(node, aten._unsafe_index_put.default, total, safe, kept, True)
        plain.meta[SCATTERS_INTO_KEY] = True
        node.replace_all_uses_with(plain)
        graph.erase_node(node)


def clamped(like: fx.Node, index: fx.Node, size: int) -> fx.Node:
    """Add nodes that clamp `index` to the range that is valid for `size`, and return the last."""
    raised = call_like(like, aten.clamp_min.default, index, -size)
    return call_like(like, aten.clamp_max.default, raised, size - 1)


def adds_into_zeros(node: fx.Node) -> bool:
    """Return whether the node is a scatter that accumulates into zeros and has a single user."""
    name = op_name(node)
    accumulates = name.endswith("accumulate") or node.args[3:] == (True,)
    if not (name in SCATTERS and accumulates and len(node.users) == 1):
        return False
    start = node.all_input_nodes[0]
    return op_name(start) == "full" and start.args[1:2] == (0,)


def _equal_nodes(graph: fx.Graph) -> dict[fx.Node, list[fx.Node]]:
    """Map each node to all that compute the same value. PyTorch's CSE merges them after us."""
    groups: dict[str, list[fx.Node]] = {}
    found: dict[fx.Node, list[fx.Node]] = {}
    for node in graph.nodes:
        arguments = fx.map_arg((node.args, node.kwargs), lambda source: found[source][0])
        found[node] = groups.setdefault(f"{node.op} {node.target} {arguments}", [])
        found[node].append(node)
    return found


def _depends_on_a_tangent(node: fx.Node) -> bool:
    """Return whether the value needs an incoming gradient. The backward then computes it once."""
    seen, stack = set(), [node]
    while stack:
        if (source := stack.pop()).op == "placeholder" and source.name.startswith("tangents"):
            return True
        stack += [each for each in source.all_input_nodes if each not in seen]
        seen.update(source.all_input_nodes)
    return False


def _have_same_layout(*nodes: fx.Node) -> bool:
    values = [node.meta.get("val") for node in nodes]
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    # Shapes are compared as text, because comparing symbolic sizes would add guards.
    described = {(str(tensor.shape), layout_of(tensor)) for tensor in tensors}
    return len(tensors) == len(nodes) and len(described) == 1
