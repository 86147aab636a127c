"""Hold masks as bytes, not booleans, between Inductor's CPU loops.

Its vector code is so slow at storing and loading booleans that keeping a dropout mask costs
more than drawing it again. Bytes take the same memory and go through fast conversions.
"""

from __future__ import annotations

import torch
from torch import fx

from compile_budget.aot.nodes import call_like
from compile_budget.aot.translate import Translation
from compile_budget.planning.graph import Kind
from compile_budget.planning.simulator import Plan

_CONVERT = torch.ops.prims.convert_element_type.default


def masks_of(translation: Translation) -> set[int]:
    """The boolean values that only generated code writes and reads."""
    graph = translation.graph
    if not translation.fuses or not translation.device.is_host:
        return set()
    read_by_kernels = {value for op in graph.ops if op.kind is Kind.KERNEL for value in op.reads}
    return {
        value
        for op in graph.ops
        if op.kind is Kind.POINTWISE
        for value in op.writes
        if graph.sizes[value] > 1
        and value not in read_by_kernels
        and translation.layouts[translation.value_nodes[value]].dtype is torch.bool
    }


def as_bytes(mask: fx.Node) -> fx.Node:
    floats = call_like(mask, _CONVERT, mask, torch.float32)
    return call_like(mask, _CONVERT, floats, torch.uint8)


def as_mask(stored: fx.Node) -> fx.Node:
    integers = call_like(stored, _CONVERT, stored, torch.int32)
    return call_like(stored, torch.ops.aten.gt.Scalar, integers, 0)


def seconds_as_booleans(translation: Translation, plan: Plan) -> float:
    """What the masks cost in PyTorch's own graphs, which hold them as booleans."""
    graph, schedule, masks = plan.graph, plan.schedule, masks_of(translation)
    read = [copy for inputs in schedule.slot_inputs for copy in inputs]
    values = (schedule.copy_value[copy] for copy in (*read, *set(read)))
    return sum(graph.sizes[value] for value in values if value in masks) / graph.rates.booleans
