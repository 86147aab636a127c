"""Turn a plan into a forward and a backward graph that run its schedule op for op."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from compile_budget.capture.joint import Joint, Modules
from compile_budget.compat.private import PlainAOTOutput
from compile_budget.device.layout import Layout
from compile_budget.emit.gradient_map import GradientMap
from compile_budget.emit.offloads import OffloadWriter
from compile_budget.emit.safety import ORIGIN_KEY, check_partition
from compile_budget.ir.hazards import is_tagged_random, is_view
from compile_budget.ir.nodes import base_of, call_like, module_of
from compile_budget.ir.ops import BARRIER
from compile_budget.partition.choice import Choice
from compile_budget.passes.masks import as_bytes, as_mask
from compile_budget.planning.simulator import Plan
from compile_budget.translate.translation import Translation


class Partition(NamedTuple):
    """The forward and the backward of one graph, with what later stages must know of them."""

    modules: Modules
    choice: Choice | None = None  # None if there was nothing to plan
    warnings: Sequence[str] = ()
    saved_outputs: Sequence[int] = ()  # the Dynamo graph's outputs whose memory the backward reads
    gradient_map: GradientMap | None = None  # None unless the backward may run in stages


def saved_outputs(joint: Joint, forward: fx.GraphModule) -> list[int]:
    """Return the positions of the Dynamo graph's outputs whose memory is saved for the backward."""
    results: Any = forward.graph.output_node().args[0]
    bases = [isinstance(node, fx.Node) and base_of(node) for node in results]
    saved = {
        base for base in bases[joint.forward_output_count :] if base and base.op == "call_function"
    }
    descriptions = joint.module.graph.output_node().meta.get("desc", ())
    pairs = zip(bases[: joint.forward_output_count], descriptions, strict=False)
    return [each.idx for base, each in pairs if base in saved and isinstance(each, PlainAOTOutput)]


def emit(translation: Translation, plan: Plan, host_bytes: int = 0) -> Modules:
    """Return the forward and the backward that run this plan, checked for safety.

    `host_bytes` is the most host memory that offloaded values may take.
    """
    joint, boundary = translation.joint, plan.boundary_slot
    forward_slots, backward_slots = range(boundary), range(boundary + 1, len(plan.memory) - 1)
    needed = _backward_inputs(translation, plan, backward_slots)
    forward, backward = joint.signatures(needed)
    nodes = {node.name: node for node in joint.module.graph.nodes}
    forward = _Writer(translation, plan, nodes, host_bytes).write(forward.graph, forward_slots)
    backward = _Writer(translation, plan, nodes, host_bytes).write(backward.graph, backward_slots)
    _finish_gradients_early(backward.graph)
    for node in backward.graph.nodes:
        if node.op in ("call_function", "get_attr"):
            node.meta["autograd_backward"] = True
    return _checked(joint.finish(forward, backward, reorder=False))


def _finish_gradients_early(graph: fx.Graph) -> None:
    """Move the views at the end of the backward up to their sources.

    A gradient can be handed to autograd only once the view that is returned for it exists.
    """
    views = []
    for node in reversed([*graph.nodes][:-1]):
        if not is_view(node):
            break
        views.append(node)
    places = {node: (place, 0) for place, node in enumerate(graph.nodes)}
    for view in reversed(views):
        source = max(view.all_input_nodes, key=places.__getitem__)
        if source.op == "call_function":
            source.append(view)
            places[view] = places[source][0], places[source][1] + 1


def as_pytorch_would(joint: Joint, saved: Sequence[fx.Node]) -> Modules:
    """Return the forward and the backward that PyTorch would write for these saved nodes.

    They have no fusion barriers, and are checked for safety like any others.
    """
    forward, backward = joint.extract(saved)
    # PyTorch leaves an unread random op in the backward, where it would advance the generator.
    drawn = {node.name for node in forward.graph.nodes if is_tagged_random(node)}
    for node in reversed(backward.graph.nodes):
        if node.name in drawn and node.op == "call_function" and not node.users:
            backward.graph.erase_node(node)
    return _checked(joint.finish(forward, backward, reorder=True))


def _checked(modules: Modules) -> Modules:
    check_partition(*(module.graph for module in modules))
    return modules


def _backward_inputs(translation: Translation, plan: Plan, slots: range) -> list[fx.Node]:
    """Return the nodes that the forward must pass on: inputs that are read, and saved values."""
    joint, first_step = translation.joint, plan.schedule.slot_first_step
    steps = plan.schedule.steps[first_step[slots.start] : first_step[slots.stop]]
    readers = [node for index in steps if (node := translation.op_nodes[index])]
    results: Any = joint.module.graph.output_node().args[0]
    stack = [source for node in readers for source in node.all_input_nodes]
    stack += [node for node in results[joint.forward_output_count :] if isinstance(node, fx.Node)]
    reached = set()
    while stack:
        node = stack.pop()
        if node not in reached and node not in translation.value_of:
            reached.add(node)
            stack += [] if node in translation.op_of else node.all_input_nodes
    saved = sorted(plan.saved - translation.rng_states)
    # Values come back from the host flat, and restoring their shapes may need the dynamic sizes.
    reached.update(node for node in joint.info.inputs if plan.offloads and _is_a_size(node))
    inputs = [node for node in joint.info.inputs if node in reached]
    return [*inputs, *(translation.value_nodes[value] for value in saved)]


def _is_a_size(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), torch.SymInt)


def _may_change_layout(node: fx.Node) -> bool:
    """Return whether a convolution may want this tensor channels-last."""
    return getattr(node.meta.get("val"), "ndim", 0) >= 4


def _times_one(view: fx.Node) -> fx.Node:
    """Multiply a convolution's reshaped input by 1, so that it is stored in that shape only.

    Inductor inlines the view's source into the product, where a convolution would store both. A
    clone would be removed as a no-op.
    """
    return call_like(view, torch.ops.aten.mul.Tensor, view, 1)


def _broadcast_into_kernels(translation: Translation) -> frozenset[int]:
    """Return the values that a kernel reads through a broadcast view.

    Unless its layout is fixed first, Inductor stores such a value at the view's size. An attention
    mask would then be stored once for every head.
    """
    pairs = zip(translation.op_nodes, translation.graph.is_kernel, strict=True)
    sources = (x for node, is_kernel in pairs if node and is_kernel for x in node.all_input_nodes)
    layouts = ((source, translation.layouts[source]) for source in sources)
    return translation.storages(
        x for x, each in layouts if isinstance(each, Layout) and each.is_broadcast
    )


class _Writer:
    """The writer of one new graph. It copies joint nodes, and points readers at the latest copy."""

    def __init__(
        self, translation: Translation, plan: Plan, nodes: dict[str, fx.Node], host_bytes: int
    ) -> None:
        self.translation, self.plan, self.nodes = translation, plan, nodes
        self.graph = fx.Graph()
        self.latest: dict[fx.Node, fx.Node] = {}
        self.views: dict[tuple[fx.Node, ...], fx.Node] = {}
        self.runs: Counter[str] = Counter()
        self.masks = translation.masks
        self.broadcast = _broadcast_into_kernels(translation) if translation.fuses else frozenset()
        self.stored: dict[fx.Node, fx.Node] = {}  # for each mask, the bytes that hold it
        self.offloads = OffloadWriter(translation, plan, self.latest, host_bytes)

    def write(self, signature: fx.Graph, slots: range) -> fx.GraphModule:
        """Return a module that runs these slots, with the inputs and outputs of `signature`."""
        for node in signature.find_nodes(op="placeholder"):
            placeholder = self.graph.placeholder(node.name)
            placeholder.meta = node.meta
            self.latest[self.nodes[node.name]] = placeholder
        for node, placeholder in list(self.latest.items()):
            if self.translation.value_of.get(node) in self.masks:
                with (example := placeholder.meta["val"]).fake_mode:
                    placeholder.meta = {"val": example.to(torch.uint8)}
                self.stored[node], self.latest[node] = placeholder, as_mask(placeholder)
            elif node in self.offloads.nodes:
                self.offloads.take_handle(node, placeholder)
        for slot in slots:
            self.offloads.write_before(slot)
            self._write_slot(slot)
        self.offloads.write_before(slots.stop)
        output = signature.output_node()
        handles = self.offloads.handles if slots.stop == self.plan.boundary_slot else {}
        nodes = fx.map_arg(output.args[0], lambda node: self.nodes[node.name])
        results = fx.map_arg(nodes, lambda node: handles.get(node) or self._stored_value(node))
        self.graph.output(results).meta = output.meta
        return module_of(self.graph, self.translation.joint.module)

    def _write_slot(self, slot: int) -> None:
        translation, graph, schedule = self.translation, self.plan.graph, self.plan.schedule
        steps = schedule.steps[schedule.slot_first_step[slot] : schedule.slot_first_step[slot + 1]]
        is_kernel = graph.is_kernel[steps[0]]
        # The next kernel stores its inputs in the layout it prefers, unless a barrier reads them.
        last_without_barrier = slot + (not is_kernel)
        read_here = {value for index in steps for value in graph.ops[index].reads}
        copy = schedule.slot_first_copy[slot]
        leaving: list[fx.Node] = []
        for index in steps:
            node, writes = translation.op_nodes[index], graph.ops[index].writes
            if node is None:
                copy += len(writes)
                continue
            reshaped = translation.describer.single_use_reshapes(node)
            self.latest |= {source: _times_one(self._read(source)) for source in reshaped}
            self.latest[node] = self._copy(node)
            for source in reshaped:
                del self.latest[source]
            if tiling := self.plan.tilings.get(slot):
                self.latest[node].update_arg(1, tiling.most_rows)
            for value in writes:
                result = translation.value_nodes[value]
                if result is not node and copy not in schedule.spare_copies:
                    self.latest[result] = self._copy(result)
                last = schedule.last_slot[copy] if graph.sizes[value] else slot
                if value in self.broadcast and last > slot and not is_kernel:
                    self.graph.call_function(BARRIER, ([self.latest[result]], False, True))
                elif value not in read_here:
                    if last > last_without_barrier:
                        leaving.append(result)
                elif last > (last_without_barrier if _may_change_layout(result) else slot):
                    # Store it at once, or each of its readers in this slot would recompute it.
                    self._barrier([result], after_kernel=False)
                copy += 1
        self._barrier(leaving, after_kernel=is_kernel)

    def _stored_value(self, node: fx.Node) -> fx.Node:
        return self.stored.get(node) or self._read(node)

    def _barrier(self, leaving: list[fx.Node], after_kernel: bool) -> None:
        if not self.translation.fuses:
            return
        masks = [node for node in leaving if self.translation.value_of.get(node) in self.masks]
        self.stored |= {mask: as_bytes(self.latest[mask]) for mask in masks}
        self.graph.call_function(BARRIER, (list(map(self._stored_value, leaving)), after_kernel))
        # Convert back after the barrier, or readers would inline the mask and keep its inputs live.
        self.latest |= {mask: as_mask(self.stored[mask]) for mask in masks}

    def _read(self, node: fx.Node) -> fx.Node:
        """Return the new graph's node for a joint node. Views are copied when first read."""
        if node in self.latest:
            return self.latest[node]
        if node in self.translation.op_of or node in self.translation.value_of:
            raise LookupError(f"The schedule reads {node.name} before it is made.")
        key = (node, *map(self._read, node.all_input_nodes))
        if key not in self.views:
            self.views[key] = self._copy(node)
        return self.views[key]

    def _copy(self, node: fx.Node) -> fx.Node:
        args, kwargs = fx.map_arg((node.args, node.kwargs), self._read)
        run = self.runs[node.name]
        self.runs[node.name] += 1
        name = f"{node.name}_run{run}" if run else node.name
        copy = self.graph.create_node(node.op, node.target, args, kwargs, name, node.type)
        copy.meta = {**node.meta, ORIGIN_KEY: node.name}
        return copy
