"""Rewrite the graph so that a mask is the cheapest thing to save."""

from __future__ import annotations

import operator

import torch
from torch import fx

from compile_budget.ir.hazards import hazard_of
from compile_budget.ir.kinds import kind_of
from compile_budget.ir.nodes import base_of, call_like, must_recompute, must_save
from compile_budget.ir.sizes import device_of
from compile_budget.passes.interface import Context, Declined
from compile_budget.planning.graph import Kind

aten = torch.ops.aten
AS_BYTES_KEY = "compile_budget_as_bytes"
FROM_BYTES_KEY = "compile_budget_from_bytes"  # on the ops that each reader of a mask inlines
_CONVERT = torch.ops.prims.convert_element_type.default


def replay_dropout_from_masks(graph: fx.Graph, _: Context) -> tuple[fx.Graph, int]:
    """Rewrite dropout's result as a product with its mask, so that only the mask must be saved."""
    count = 0
    for node in graph.find_nodes(op="call_function", target=aten.native_dropout.default):
        parts = {user.args[1]: user for user in node.users if user.target is operator.getitem}
        source, probability = node.args[:2]
        replayable = len(parts) == 2 and isinstance(probability, float) and probability < 1
        if replayable and hazard_of(node) and not (must_recompute(node) or must_save(node)):
            result, mask = parts[0], parts[1]
            node.append(mask)
            with graph.inserting_before(mask.next):
                masked = call_like(node, aten.mul.Tensor, source, mask)
                scaled = call_like(node, aten.mul.Tensor, masked, 1 / (1 - probability))
            result.replace_all_uses_with(scaled)
            graph.erase_node(result)
            count += 1
    if not count:
        raise Declined("the graph has no native_dropout outside your checkpoints")
    return graph, count


def mark_masks(graph: fx.Graph, _: Context) -> tuple[fx.Graph, int]:
    """Mark the boolean tensors that only generated code writes and reads, to be stored as bytes.

    Inductor's vector code for CPUs is so slow at storing and loading booleans that saving a dropout
    mask costs more than drawing it again. Bytes go through fast conversions, which the emitter
    adds.
    """
    ops = {n: kind_of(n, True) for n in graph.nodes if n.all_input_nodes or n.op == "call_function"}
    kernels = (n for n, kind in ops.items() if kind is Kind.KERNEL and base_of(n) is n)
    read_by_kernels = {base_of(source) for node in kernels for source in node.all_input_nodes}
    for node, kind in ops.items():
        is_mask = getattr(node.meta.get("val"), "dtype", None) is torch.bool
        node.meta[AS_BYTES_KEY] = is_mask and kind is Kind.POINTWISE and node not in read_by_kernels
    if count := sum(node.meta[AS_BYTES_KEY] for node in ops):
        return graph, count
    raise Declined("no mask passes between generated loops")


def is_on_a_cpu(graph: fx.Graph) -> bool:
    return device_of(node.meta.get("val") for node in graph.nodes).is_host


def as_bytes(mask: fx.Node) -> fx.Node:
    """Add nodes that convert a boolean mask to uint8, and return the last."""
    floats = call_like(mask, _CONVERT, mask, torch.float32)
    return call_like(mask, _CONVERT, floats, torch.uint8)


def as_mask(stored: fx.Node) -> fx.Node:
    """Add nodes that convert a result of `as_bytes` back to booleans, and return the last."""
    integers = call_like(stored, _CONVERT, stored, torch.int32)
    mask = call_like(stored, torch.ops.aten.gt.Scalar, integers, 0)
    integers.meta[FROM_BYTES_KEY] = mask.meta[FROM_BYTES_KEY] = True
    return mask
