"""Estimate the time and FLOPs of one FX node, with a roofline model."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from torch import fx

from compile_budget.device.protocol import Device
from compile_budget.ir.hazards import TRITON_KERNEL, triton_sources
from compile_budget.ir.kinds import (
    GATHERS,
    RANDOM,
    REDUCTIONS,
    STORED_WHEN_SHARED,
    TRANSCENDENTAL,
    flops_of,
    is_free,
    is_memory_bound,
    is_pooling,
    kind_of,
)
from compile_budget.ir.nodes import op_name
from compile_budget.ir.quantized import DEQUANTIZING, name_of
from compile_budget.ir.sizes import Layouts, tensors_in
from compile_budget.planning.costs import UNKNOWN_FLOPS_PER_ELEMENT, Rates
from compile_budget.planning.graph import Kind


@dataclass(frozen=True)
class Cost:
    """The estimated cost of one op."""

    kind: Kind
    seconds: float
    flops: int = 0
    known: bool = True  # If not, `seconds` is a high guess.
    heavy: bool = False  # Inductor stores its result when it has several readers.


_TRITON_MATMUL = re.compile(r"\bdot(_scaled)?\s*\(")


def cost_of(node: fx.Node, layouts: Layouts, device: Device, fuses: bool) -> Cost:
    """Return the node's cost on the device. `fuses` says whether Inductor compiles the graph.

    For an op that fuses, the time leaves out memory traffic, which depends on the plan.
    """
    name, rates = op_name(node), device.rates
    outputs = tensors_in(layouts[node])
    if is_free(node):
        return Cost(Kind.POINTWISE, 0.0)
    inputs = [layout for source in node.all_input_nodes for layout in tensors_in(layouts[source])]
    sized_by = inputs if name in REDUCTIONS else outputs
    if is_pooling(name):
        sized_by = [*inputs, *outputs]
    elements = max((layout.elements for layout in sized_by), default=0)
    seconds = elements * _weight(name, rates) / rates.elements

    kind = kind_of(node, fuses)
    if kind is not Kind.KERNEL:
        return Cost(kind, seconds, heavy=device.is_host and name in STORED_WHEN_SHARED)

    counted = flops_of(node, layouts)
    known, flops = counted is not None or _is_cheap(node), counted or 0
    largest = max((layout.elements for layout in (*inputs, *outputs)), default=0)
    priced_flops = flops if known else largest * UNKNOWN_FLOPS_PER_ELEMENT
    moved = sum(layout.touched_bytes for layout in (*inputs, *outputs))
    if flops and "attention" in name and inputs[0].shape:
        # A GPU skips the blocks of scores that are masked. A CPU's blocks are too large for that.
        priced_flops //= 1 + (_is_causal(node) and not device.is_host)
        seconds += rates.softmax_seconds(priced_flops, inputs[0].shape[-1])
    # The operands' dtype sets the speed, because an 8-bit product has a 16-bit result.
    factors = [layout.dtype for layout in inputs if len(layout.shape) > 1 and flops]
    kernel = f"depthwise {name}" if _is_depthwise(node, layouts) else name
    speedup = device.speedup(kernel, factors[0]) if factors else 1.0
    return Cost(kind, seconds + rates.kernel_seconds(priced_flops, moved, speedup), flops, known)


def _is_causal(node: fx.Node) -> bool:
    declared = getattr(getattr(node.target, "_schema", None), "arguments", ())
    given = dict(zip((x.name for x in declared), node.args, strict=False)) | dict(node.kwargs)
    return given.get("is_causal") is True


def _is_depthwise(node: fx.Node, layouts: Layouts) -> bool:
    # The positions of the arguments `weight` and `groups`.
    places = {"convolution": (1, 8), "convolution_backward": (2, 9)}.get(op_name(node))
    if places is None or len(node.args) <= places[1]:
        return False
    weight: Any = node.args[places[0]]
    return bool(node.args[places[1]] != 1 and layouts[weight].shape[1] == 1)


def _is_cheap(node: fx.Node) -> bool:
    """Return whether the op takes only a few passes over memory.

    A Triton kernel is taken to do so unless it has a matmul.
    """
    if str(node.target) == TRITON_KERNEL:
        return not any(_TRITON_MATMUL.search(source) for source in triton_sources(node))
    return is_memory_bound(node.target) or name_of(node.target) in DEQUANTIZING


def _weight(name: str, rates: Rates) -> float:
    """Return what one element of the op costs, in simple arithmetic operations."""
    if name in RANDOM:
        return rates.random_weight
    if name == "tanh":
        return rates.tanh_weight
    if name in TRANSCENDENTAL or name in ("gelu", "silu") or "softmax" in name:
        return rates.transcendental_weight
    if is_pooling(name):
        return rates.pooling_weight
    return rates.gather_weight if name in GATHERS else 1.0
