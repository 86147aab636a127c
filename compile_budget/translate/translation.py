"""Translate the joint FX graph into the planner's graph of ops and storages."""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_symbols

from compile_budget.capture.joint import Joint, without_a_backward
from compile_budget.compat.patches import FREES_TANGENTS
from compile_budget.compat.private import PlainAOTOutput
from compile_budget.device import main_device
from compile_budget.device.layout import Layout
from compile_budget.ir.hazards import Hazard, hazard_of, is_symbolic, is_view
from compile_budget.ir.nodes import (
    NO_HOIST_KEY,
    RULE_KEY,
    base_of,
    input_position,
    must_recompute,
    must_save,
    op_name,
    storage_of,
)
from compile_budget.ir.sizes import Layouts, allocated_bytes, tensors_in
from compile_budget.ir.tiles import TILES
from compile_budget.passes.masks import AS_BYTES_KEY
from compile_budget.planning.graph import Gradient, Kind, Op, Policy, Value
from compile_budget.planning.ordering import arrange
from compile_budget.planning.saving import plan_saving
from compile_budget.planning.simulator import Plan, Simulator
from compile_budget.translate.describe import OpDescriber
from compile_budget.translate.tilings import LoopCosts

_COPYING_OPS = ("convert_element_type", "_to_copy", "clone")


class Translation:
    """The planner's `graph` for a joint FX graph, with maps between its indices and FX nodes.

    `fuses` says whether Inductor compiles it, and `plain_saves` is what plain compile saves.
    `allowance` is the most bytes that may be allocated to measure a kernel's scratch memory.
    """

    def __init__(
        self, joint: Joint, fuses: bool, plain_saves: Sequence[fx.Node], allowance: int
    ) -> None:
        self.joint, self.fuses = joint, fuses
        self.forward_nodes = joint.forward_nodes(plain_saves)
        self.layouts = Layouts()
        self.op_nodes: list[fx.Node | None] = []
        self.value_nodes: list[fx.Node] = []
        self.value_of: dict[fx.Node, int] = {}
        self.op_of: dict[fx.Node, int] = {}
        self.rules: dict[int, str] = {}  # why a value is not the solver's to decide
        self.rng_states: set[int] = set()  # values with no node of their own
        self._ops: list[Op] = []
        self._values: list[Value] = []
        self._storages: dict[fx.Node, tuple[int, ...]] = {}

        nodes = list(joint.module.graph.nodes)
        self.device = main_device(x.device for x in tensors_in([self.layouts[n] for n in nodes]))
        self.describer = OpDescriber(
            joint.module, self.layouts, self.value_of, self.device, fuses, allowance
        )
        planning = functools.partial(_plan_of_a_tile, fuses=fuses, allowance=allowance)
        self._loops = LoopCosts(self.layouts, self.device, planning)
        tangents = [n for n in nodes if n.op == "placeholder" and n in joint.info.tangents_closure]
        incoming = tuple(self._add_value(node, Policy.KEEP) for node in tangents)
        incoming_layouts = tensors_in([self.layouts[node] for node in tangents])
        self.returns_a_loss = any(layout.elements == 1 for layout in incoming_layouts)
        forward, backward = self._add_ops(nodes)
        self._apply_rules_of_views(nodes)

        results: Any = nodes[-1].args[0]
        outputs, gradients = (
            results[: joint.forward_output_count],
            results[joint.forward_output_count :],
        )
        self.plain_saved = self.storages(plain_saves)
        unsaved = self.storages(outputs) - self.plain_saved
        self._never_save({value for value in unsaved if self._values[value].bytes}, forward)
        boundary = self._add_op(None, Op(Kind.KERNEL, self._read_by(outputs), incoming, pure=False))
        returned = self._read_by([*gradients, *([] if FREES_TANGENTS else tangents)])
        restrided = self._largest_gradient_copy(gradients)
        end = self._add_op(None, Op(Kind.KERNEL, returned, (), workspace=restrided, pure=False))
        self._clear_sizes_of_inlined_constants()
        graph = arrange(
            self._ops, self._values, forward, [boundary, *backward, end], self.device.rates
        )
        handed_out = tuple(self.storages([node]) for _, node in sorted(self.returned.items()))
        self.graph = replace(
            graph,
            reserve=self._callers_scalars(tangents),
            returned=handed_out,
            gradients=self._gradients(gradients, backward=set(backward), end=end),
        )

    def node_in(self, plan: Plan, slot: int) -> Any:
        """Return the FX node of the kernel that runs in this slot of the plan."""
        return self.op_nodes[plan.schedule.steps[plan.schedule.slot_first_step[slot]]]

    @functools.cached_property
    def offloadable(self) -> frozenset[int]:
        """Return the forward's values that can be offloaded.

        They must be dense, and of a size that the backward can work out from the graph's inputs.
        """
        graph, inputs = self.graph, (x.meta.get("val") for x in self.joint.info.inputs)
        known = free_symbols([x for x in inputs if isinstance(x, torch.SymInt)])

        def is_portable(value: int) -> bool:
            node = self.value_nodes[value]
            layout, example = self.layouts[node], node.meta.get("val")
            return (
                isinstance(example, torch.Tensor)
                and example.layout is torch.strided
                and layout.device == self.device.place
                and 0 < layout.bytes == layout.elements * layout.dtype.itemsize
                and not (layout.is_broadcast or example.is_conj() or example.is_neg())
                and free_symbols(example) <= known
            )

        others = graph.outputs | self.rng_states | self.masks
        saved = (x for x in graph.forward_values if graph.policies[x] in (Policy.FREE, Policy.KEEP))
        return frozenset(x for x in saved if x not in others and graph.sizes[x] and is_portable(x))

    @property
    def returned(self) -> dict[int, fx.Node]:
        """Return the nodes of the tensors that the Dynamo graph returns, by position."""
        output: Any = self.joint.module.graph.output_node()
        return {
            description.idx: node
            for node, description in zip(output.args[0], output.meta.get("desc", ()), strict=False)
            if isinstance(description, PlainAOTOutput)
            and isinstance(node, fx.Node)
            and isinstance(self.layouts[node], Layout)
        }

    @functools.cached_property
    def bytes_without_a_loss(self) -> int:
        """Return the bytes of the outputs that have gradients but feed no scalar output.

        The caller may compute a loss from them, as from logits that come with an `aux_loss`.
        """
        tangents = [n for n in self.value_nodes if n.op == "placeholder"]
        shapes = {x.shape for x in tensors_in([self.layouts[node] for node in tangents])}
        outputs = [node for node in self.returned.values() if self.layouts[node].shape in shapes]
        feeding = {node for node in outputs if self.layouts[node].elements == 1}
        for node in reversed(self.joint.module.graph.nodes):
            feeding.update(node.all_input_nodes if node in feeding else ())

        def feeds(node: fx.Node) -> bool:
            """Return whether the node, or what it is a view, cast or copy of, feeds a scalar."""
            while node not in feeding and (is_view(node) or op_name(node) in _COPYING_OPS):
                node = node.all_input_nodes[0]
            return node in feeding

        return sum(allocated_bytes(self.layouts[node]) for node in outputs if not feeds(node))

    @functools.cached_property
    def masks(self) -> frozenset[int]:
        """Return the boolean values that are to be stored as bytes."""
        marked = (value for node, value in self.value_of.items() if node.meta.get(AS_BYTES_KEY))
        return frozenset(value for value in marked if self.graph.sizes[value] > 1)

    def storages(self, nodes: Iterable[fx.Node]) -> frozenset[int]:
        """Return the values that these nodes are, or are views of."""
        return frozenset(self._read_by(nodes))

    def _read_by(self, nodes: Iterable[Any]) -> tuple[int, ...]:
        sources = (node for node in nodes if isinstance(node, fx.Node))
        return tuple(dict.fromkeys(v for node in sources for v in self._storages.get(node, ())))

    def _add_ops(self, nodes: list[fx.Node]) -> tuple[list[int], list[int]]:
        """Add an op for each node that computes. Return the forward's ops and the backward's."""
        info = self.joint.info
        forward: list[int] = []
        backward: list[int] = []
        for node in nodes:
            if node.op != "call_function" or node in self._storages:
                continue
            if is_view(node) or node.target is operator.getitem:
                self._storages[node] = self._read_by(node.all_input_nodes)
                continue
            hazard = hazard_of(node)
            in_forward = node in self.forward_nodes
            # An op with no hazard that needs no incoming gradient can wait until it is read.
            in_backward = not in_forward and (node in info.tangents_closure or hazard is not None)
            reads = self._read_by(node.all_input_nodes)
            if in_forward and hazard is Hazard.RANDOM and must_recompute(node):
                forward.append(self._add_rng_state(node))
                reads += self._ops[-1].writes
            writes = tuple(
                self._add_value(result, Policy.KEEP if in_backward else self._policy(node, result))
                for result in _results(node)
            )
            self._storages[node] = writes
            written = sum(self._values[value].bytes for value in writes)
            describe = self._loop if node.target is TILES else self.describer.describe
            self.op_of[node] = self._add_op(node, describe(node, reads, writes, written))
            if in_forward or in_backward:
                (forward if in_forward else backward).append(self.op_of[node])
        return forward, backward

    def _loop(
        self, node: fx.Node, reads: tuple[int, ...], writes: tuple[int, ...], written_bytes: int
    ) -> Op:
        tilings, flops = self._loops.of(node)
        unread = sum(map(allocated_bytes, tensors_in(self.layouts[node]))) - written_bytes
        tilings = tuple(each._replace(workspace=each.workspace + unread) for each in tilings)
        *_, workspace, seconds = tilings[0]
        is_movable = NO_HOIST_KEY not in node.meta
        op = Op(Kind.KERNEL, reads, writes, seconds, flops, workspace, 0, is_movable)
        return replace(op, tilings=tilings, widening=self._loops.widening_of(node))

    def _add_op(self, node: fx.Node | None, op: Op) -> int:
        self.op_nodes.append(node)
        self._ops.append(op)
        return len(self._ops) - 1

    def _add_value(self, node: fx.Node, policy: Policy) -> int:
        layout = self.layouts[node]
        is_in_place = getattr(getattr(node.target, "_schema", None), "is_mutable", False)
        size = allocated_bytes(layout) if isinstance(layout, Layout) and not is_in_place else 0
        self.value_of[node] = len(self._values)
        self._storages[node] = (len(self._values),)
        self.value_nodes.append(node)
        self._values.append(Value(size, policy, self.device.slack(size)))
        return len(self._values) - 1

    def _add_rng_state(self, node: fx.Node) -> int:
        state = len(self._values)
        self.rng_states.add(state)
        self.rules[state] = "it lets the checkpointed region draw the same random numbers again"
        self.value_nodes.append(node)
        self._values.append(Value(self.device.rng_state_bytes, Policy.KEEP))
        return self._add_op(None, Op(Kind.KERNEL, (), (state,), pure=False))

    def _policy(self, node: fx.Node, result: fx.Node) -> Policy:
        value = len(self._values)
        if is_symbolic(result):
            # Autograd can hand integers to a backward, but not floats or booleans.
            is_kept = isinstance(result.meta["val"], torch.SymInt) or hazard_of(node)
            self.rules[value] = "it is a size or a scalar, not a tensor"
            return Policy.KEEP if is_kept else Policy.RECOMPUTE
        if must_save(node) or must_save(result):
            tagged = node if must_save(node) else result
            self.rules[value] = tagged.meta.get(RULE_KEY, "your checkpointing asks to save it")
            return Policy.KEEP
        if must_recompute(node):
            self.rules[value] = node.meta.get(RULE_KEY, "it is inside your checkpointed region")
            return Policy.RECOMPUTE_ONCE if hazard_of(node) else Policy.RECOMPUTE
        if self.fuses and op_name(node) == "full" and not node.all_input_nodes:
            self.rules[value] = "it is a constant, which costs nothing to make again"
            return Policy.INLINE
        return Policy.FREE

    def _apply_rules_of_views(self, nodes: list[fx.Node]) -> None:
        for node in nodes:
            if node.op != "call_function":
                continue
            if self.describer.channels_last and op_name(node).startswith("as_strided"):
                reason = "it is read by explicit strides, which a recomputed copy may not have"
                source = node.all_input_nodes[0]
                self._keep(base_of(source), reason, is_wanted=len(self.layouts[source].shape) == 4)
            elif must_save(node) and node not in self.value_of:
                self._keep(base_of(node), "your checkpointing asks to save it", is_wanted=True)

    def _never_save(self, outputs: set[int], forward: Sequence[int]) -> None:
        """Keep the backward from reading these outputs, as the caller may overwrite them first."""
        for op in (self._ops[index] for index in forward):
            is_blocked = any(
                v in outputs and self._values[v].policy is Policy.KEEP for v in op.reads
            )
            for value in op.writes:
                if is_blocked:
                    self._keep(self.value_nodes[value], "it is made from an output", is_wanted=True)
                elif value in outputs and self._values[value].policy is Policy.FREE:
                    self._values[value] = replace(self._values[value], policy=Policy.RECOMPUTE)
                    self.rules[value] = "the model returns it, and the caller may overwrite it"

    def _clear_sizes_of_inlined_constants(self) -> None:
        """Give constants no bytes, except those Inductor stores for a kernel or for the caller."""
        stored = {value for op in self._ops if op.kind is Kind.KERNEL for value in op.reads}
        for index, value in enumerate(self._values):
            if value.policy is Policy.INLINE and index not in stored:
                self._values[index] = replace(value, bytes=0)

    def _keep(self, node: fx.Node, reason: str, is_wanted: bool) -> None:
        value = self.value_of.get(node)
        if is_wanted and value is not None and self._values[value].policy is not Policy.KEEP:
            self._values[value] = replace(self._values[value], policy=Policy.KEEP)
            self.rules[value] = reason

    def _callers_scalars(self, tangents: list[fx.Node]) -> int:
        """Return the bytes of the 1 that backward starts from, and of a loss computed outside."""
        layouts = tensors_in([self.layouts[node] for node in tangents])
        itemsize = max([4, *(layout.dtype.itemsize for layout in layouts)])
        scalar = self.device.rounded(itemsize)
        return scalar if any(not layout.shape for layout in layouts) else 2 * scalar

    def _gradients(
        self, results: Sequence[Any], backward: set[int], end: int
    ) -> tuple[Gradient, ...]:
        """Return the gradients that the `backward` ops compute for the graph's inputs."""
        users: dict[Any, list[int]] = defaultdict(list)  # by value, or by an input's storage
        storages = {node: storage_of(node) for node in self.joint.info.inputs}
        for index, (node, op) in enumerate(zip(self.op_nodes[:end], self._ops, strict=False)):
            inputs = map(base_of, node.all_input_nodes if node else ())
            for used in (*op.writes, *op.reads, *(storages[x] for x in inputs if x in storages)):
                users[used].append(index)
        sources: dict[int, list[fx.Node]] = defaultdict(list)
        for source, result in zip(self.joint.info.inputs, results, strict=False):
            for value in self._read_by([result]):
                sources[value].append(source)
        return tuple(
            Gradient(
                value,
                tuple(position for x in parameters if (position := input_position(x)) is not None),
                (*users[value], *(index for x in parameters for index in users[storages[x]])),
            )
            for value, parameters in sources.items()
            if users[value][0] in backward and None not in map(input_position, parameters)
        )

    def _largest_gradient_copy(self, gradients: Iterable[Any]) -> int:
        """Return the bytes of the largest gradient that autograd copies when it takes it.

        It copies one that is not laid out like its parameter, or that is shared.
        """
        largest, seen = 0, set()
        for source, gradient in zip(self.joint.info.inputs, gradients, strict=False):
            if isinstance(gradient, fx.Node) and isinstance(self.layouts[source], Layout):
                wanted, given = self.layouts[source], self.layouts[gradient]
                if isinstance(given, Layout) and (wanted.order != given.order or gradient in seen):
                    largest = max(largest, allocated_bytes(wanted))
                seen.add(gradient)
        return largest + self.device.slack(largest)


def _plan_of_a_tile(module: fx.GraphModule, totals: int, fuses: bool, allowance: int) -> Plan:
    """Return the plan of one tile, whose last `totals` outputs are accumulated in place."""
    translation = Translation(without_a_backward(module), fuses, (), allowance)
    results: Any = module.graph.output_node().args[0]
    in_place = translation.storages(results[len(results) - totals :])
    graph = translation.graph
    values = tuple(Value(0) if x in in_place else value for x, value in enumerate(graph.values))
    return plan_saving(Simulator(replace(graph, values=values, reserve=0)), ())


def _results(node: fx.Node) -> Iterator[fx.Node]:
    """Yield the nodes that hold an op's results: itself, or the `getitem`s of what it returns."""
    if isinstance(node.meta.get("val"), (list, tuple, dict)):
        for user in node.users:
            if user.target is operator.getitem:
                yield from _results(user)
    elif node.users:
        yield node
