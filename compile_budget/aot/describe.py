"""One FX node as an op of the planner: what it reads, how, and what it needs besides."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence

import torch
from torch import fx
from torch._inductor.graph import GraphLowering

from compile_budget.aot.accumulation import owns_its_total
from compile_budget.aot.fences import FENCED_SETTINGS
from compile_budget.aot.guards import base_of, must_recompute
from compile_budget.aot.hazards import Hazard, hazard_of
from compile_budget.aot.opcosts import SCATTERS, cost_of, op_name
from compile_budget.aot.sizes import Layouts, allocated_bytes, tensors_in
from compile_budget.aot.workspace import channels_last, workspace_of
from compile_budget.device.layout import Layout
from compile_budget.device.protocol import Device
from compile_budget.planning.graph import Kind, Op

_UNTAGGED_POINTWISE = ("convert_element_type", "fma")


class OpDescriber:
    def __init__(
        self,
        module: fx.GraphModule,
        layouts: Layouts,
        value_of: Mapping[fx.Node, int],
        device: Device,
        fuses: bool,
    ) -> None:
        self._layouts, self._value_of, self._fuses = layouts, value_of, fuses
        self._device, self.rates = device, device.rates
        may_change_layouts = fuses and FENCED_SETTINGS.get("layout_optimization", True)
        self.channels_last = may_change_layouts and GraphLowering.decide_layout_opt(
            module, is_inference=False
        )
        self.unknown_costs: set[fx.Node] = set()
        self.untried: set[str] = set()  # kernels whose scratch memory is not known
        # The part of a kernel's workspace that Inductor allocates, and so counts itself.
        self.counted_by_inductor: dict[fx.Node | None, int] = {}

    def describe(
        self, node: fx.Node, reads: tuple[int, ...], writes: tuple[int, ...], written_bytes: int
    ) -> Op:
        layouts, hazard = self._layouts, hazard_of(node)
        cost, result = cost_of(node, layouts, self._device, self._fuses), layouts[node]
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
            measured = workspace_of(node, layouts, self.channels_last)
            if measured is None and hazard is not Hazard.SNAPSHOT:
                self.untried.add(str(node.target))
            workspace = measured or 0
            if hazard is Hazard.RANDOM and must_recompute(node):
                # A replay sets the generator's current state aside.
                workspace += 2 * self._device.rng_state_bytes
            if hazard is not Hazard.EFFECT:
                # Results that nothing reads are still allocated.
                workspace += sum(map(allocated_bytes, tensors_in(result))) - written_bytes
            if owns_its_total(node):
                # Its result takes the place of the total that it read.
                self.counted_by_inductor[node] = -written_bytes
                workspace -= written_bytes
            else:
                seconds += self.rates.allocation_seconds(written_bytes)
            if self.channels_last and "convolution" in op_name(node):
                copies = sum(x.bytes for x in resident if x.order != channels_last(x).order)
                self.counted_by_inductor[node] = copies
                workspace += copies
                staging = copies + sum(map(self._reshaped_bytes, node.all_input_nodes))
        elif isinstance(result, Layout):
            # A gather reads little of a large table.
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
            pure=hazard is None,
            heavy=cost.heavy,
            resident_reads=len(resident),
            aligned=tuple(aligned),
            slices=tuple(slices),
        )

    def unforeseen_scratch(self, node: fx.Node, strides: Sequence[Sequence[int]]) -> int:
        """A convolution copies an operand that Inductor hands it as a slice or in another order."""
        given = copy.copy(self._layouts)
        for source, real in zip(node.all_input_nodes, strides, strict=False):
            # Inductor may do a 1-d convolution as a 2-d one.
            if isinstance(given[source], Layout) and len(real) == len(given[source].shape):
                given[source] = given[source]._replace(strides=tuple(real))
        foreseen = workspace_of(node, self._layouts, self.channels_last) or 0
        return max((workspace_of(node, given, False) or 0) - foreseen, 0)

    def _is_aligned(self, node: fx.Node, source: fx.Node, kind: Kind) -> bool:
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
        """A result computed in another shape cannot be viewed as channels-last, so it is copied."""
        given, base = self._layouts[source], self._layouts[base_of(source)]
        if not (isinstance(given, Layout) and isinstance(base, Layout)):
            return 0
        return given.bytes if given.elements == base.elements and given.shape != base.shape else 0
