"""Describe an FX node as a planner `Op`: its cost, how it reads its inputs, and its workspace."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

from compile_budget.compat.patches import MAY_CHANGE_LAYOUTS
from compile_budget.compat.private import (
    GraphLowering,
    HigherOrderOperator,
    OpOverload,
    make_channels_last_strides_for,
)
from compile_budget.device.layout import Layout
from compile_budget.device.protocol import Device
from compile_budget.ir.hazards import TRITON_KERNEL, Hazard, hazard_of, is_symbolic
from compile_budget.ir.kinds import SCATTERS
from compile_budget.ir.nodes import NO_HOIST_KEY, base_of, must_recompute, op_name
from compile_budget.ir.sizes import Layouts, allocated_bytes, tensors_in
from compile_budget.planning.graph import Kind, Op
from compile_budget.scratch.calls import call_of, with_operands
from compile_budget.scratch.workspace import workspace_of
from compile_budget.translate.opcosts import Cost, cost_of

_UNTAGGED_POINTWISE = ("convert_element_type", "fma")
_INLINED_BY_INDUCTOR = (
    *("flex_attention", "triton_kernel_wrapper", "auto_functionalized", "with_effects"),
    "associative_scan",
)
_RESHAPES = ("view", "reshape", "_unsafe_view")


def _channels_last(layout: Layout) -> Layout:
    if len(layout.shape) != 4:
        return layout
    strides = make_channels_last_strides_for(layout.shape)
    return layout._replace(strides=tuple(strides))


class OpDescriber:
    """A builder of the planner's `Op` for each node of one FX graph.

    `fuses` says whether Inductor compiles the graph. `allowance` is the most bytes that may be
    allocated to measure a kernel's scratch memory.
    """

    def __init__(
        self,
        module: fx.GraphModule,
        layouts: Layouts,
        value_of: Mapping[fx.Node, int],
        device: Device,
        fuses: bool,
        allowance: int,
    ) -> None:
        self._layouts, self._value_of, self._fuses = layouts, value_of, fuses
        self._device, self.rates = device, device.rates
        self._allowance = allowance
        may_change_layouts = fuses and MAY_CHANGE_LAYOUTS
        self.channels_last = may_change_layouts and GraphLowering.decide_layout_opt(
            module, is_inference=False
        )
        self._known: dict[Any, tuple[Cost, int]] = {}
        self.unknown_costs: set[fx.Node] = set()
        # Ops with graphs of their own, whose memory cannot be counted.
        self.nested: set[str] = set()

    def describe(
        self, node: fx.Node, reads: tuple[int, ...], writes: tuple[int, ...], written_bytes: int
    ) -> Op:
        """Return the op for a node that reads and writes these values.

        `written_bytes` is the total size of `writes`.
        """
        layouts, hazard = self._layouts, hazard_of(node)
        (cost, scratch), result = self._cost_and_scratch(node), layouts[node]
        if not cost.known:
            self.unknown_costs.add(node)
        aligned, slices, resident = [], [], []
        for source in node.all_input_nodes:
            layout, base = layouts[source], base_of(source)
            if not isinstance(layout, Layout):
                continue
            if base not in self._value_of:
                resident.append(layout)
            elif layout.touched_bytes < layouts[base].bytes:
                slices.append((self._value_of[base], layout.touched_bytes / layouts[base].bytes))
            elif self._is_aligned(node, source, cost.kind):
                aligned.append(self._value_of[base])

        seconds, workspace, staging = cost.seconds, 0, 0
        if cost.kind is Kind.KERNEL:
            workspace = scratch
            if hazard is Hazard.RANDOM and must_recompute(node):
                # A replay sets the generator's current state aside.
                workspace += 2 * self._device.rng_state_bytes
            if hazard is not Hazard.EFFECT:
                # Results that nothing reads are still allocated.
                unread = sum(map(allocated_bytes, tensors_in(result))) - written_bytes
                workspace += unread + self._device.slack(max(unread, 0))
            workspace -= self._filled_bytes(node)
            seconds += self.rates.allocation_seconds(written_bytes)
            if self.channels_last and "convolution" in op_name(node):
                copies = sum(x.bytes for x in resident if x.order != _channels_last(x).order)
                workspace += copies
                copied = set(node.all_input_nodes).difference(self.single_use_reshapes(node))
                staging = copies + sum(map(self._reshaped_bytes, copied))
        elif isinstance(result, Layout):
            # A gather reads little of a large table, so count at most 4 times the result.
            read_bytes = sum(min(layout.touched_bytes, 4 * result.bytes) for layout in resident)
            seconds += read_bytes / self.rates.bytes
        return Op(
            cost.kind,
            reads,
            writes,
            seconds,
            cost.flops,
            workspace,
            staging,
            pure=hazard is None and NO_HOIST_KEY not in node.meta,
            heavy=cost.heavy,
            resident_reads=len(resident),
            aligned=tuple(aligned),
            slices=tuple(slices),
        )

    def _cost_and_scratch(self, node: fx.Node) -> tuple[Cost, int]:
        """Return the node's cost and scratch bytes, cached because layers repeat the same calls."""
        key: Any = node
        if getattr(node.target, "namespace", None) in ("aten", "prims") and not is_symbolic(node):
            given = fx.map_arg((node.args, node.kwargs), self._layouts.__getitem__)
            key = node.target, given, len(node.all_input_nodes), self._layouts[node]
        if (known := self._known.get(key)) is None:
            cost = cost_of(node, self._layouts, self._device, self._fuses)
            scratch = self._scratch_bytes(node) if cost.kind is Kind.KERNEL else 0
            known = self._known[key] = cost, scratch
        return known

    def single_use_reshapes(self, node: fx.Node) -> list[fx.Node]:
        """Return a convolution's reshaped inputs that only it reads, which need only one buffer."""
        if not (self.channels_last and "convolution" in op_name(node)):
            return []
        return [
            source
            for source in node.all_input_nodes
            if op_name(source) in _RESHAPES
            and len(source.users) == len((base := source.all_input_nodes[0]).users) == 1
            and torch.Tag.pointwise in getattr(base.target, "tags", ())
        ]

    def _scratch_bytes(self, node: fx.Node) -> int:
        layouts, target = self._layouts, node.target
        is_inlined = self._fuses and str(target).startswith(_INLINED_BY_INDUCTOR)
        if isinstance(target, HigherOrderOperator) and not is_inlined:
            self.nested.add(str(target))
        if not isinstance(target, OpOverload):
            return 0
        is_converted = self.channels_last and "convolution" in op_name(node)

        def operand(source: fx.Node) -> Any:
            return (
                with_operands(layouts[source], _channels_last) if is_converted else layouts[source]
            )

        args, kwargs = fx.map_arg((node.args, node.kwargs), operand)
        call = call_of(target, args, kwargs, layouts[node])
        scratch = workspace_of(call, self._allowance).scratch
        return scratch.bytes + self._device.slack(*scratch) if call.device is self._device else 0

    def _filled_bytes(self, node: fx.Node) -> int:
        """Return the bytes of empty tensors that Inductor lets a Triton kernel fill in place."""
        if not self._fuses or str(node.target) != TRITON_KERNEL:
            return 0
        arguments: Any = node.kwargs
        filled = {base_of(arguments["kwargs"][name]) for name in arguments["tensors_to_clone"]}
        return sum(allocated_bytes(self._layouts[x]) for x in filled if "empty" in op_name(x))

    def _is_aligned(self, node: fx.Node, source: fx.Node, kind: Kind) -> bool:
        """Return whether the node reads `source` element for element, in its output's order."""
        result = self._layouts[node]
        if not isinstance(result, Layout) or (self.channels_last and self._reshaped_bytes(source)):
            return False
        is_tagged = torch.Tag.pointwise in getattr(node.target, "tags", ())
        is_pointwise = is_tagged or op_name(node) in _UNTAGGED_POINTWISE
        is_written_into = op_name(node) in SCATTERS and source is node.args[0]
        return kind is Kind.REDUCTION or (
            (is_pointwise or is_written_into) and self._layouts[source].order == result.order
        )

    def _reshaped_bytes(self, source: fx.Node) -> int:
        """Return the bytes to copy for a reshaped input, which has no channels-last view."""
        given, base = self._layouts[source], self._layouts[base_of(source)]
        if not (isinstance(given, Layout) and isinstance(base, Layout)):
            return 0
        return given.bytes if given.elements == base.elements and given.shape != base.shape else 0
