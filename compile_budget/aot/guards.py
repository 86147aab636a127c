"""Edit the joint graph so that no solver can choose a wrong backward, and apply user rules."""

from __future__ import annotations

import operator
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

import torch
from torch import fx
from torch._functorch._aot_autograd.descriptors import InputMutationAOTOutput
from torch.utils.checkpoint import CheckpointPolicy

from compile_budget.aot.hazards import SNAPSHOT_KEY, Hazard, hazard_of, is_view
from compile_budget.aot.nodes import call_like
from compile_budget.aot.provenance import ModuleNames
from compile_budget.aot.sizes import layout_of

aten = torch.ops.aten
RULE_KEY = "compile_budget_rule"
_RECOMPUTE = (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)
_SAVE = (CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_SAVE)
# Running statistics are small. Masks and caches are not, and a copy of them would cost too much.
_LARGEST_EXPOSED_BUFFER = 1 << 20


def must_recompute(node: fx.Node) -> bool:
    return node.meta.get("recompute") in _RECOMPUTE


def must_save(node: fx.Node) -> bool:
    return node.meta.get("recompute") in _SAVE


def is_backward(node: fx.Node) -> bool:
    return node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")


def _rule(node: fx.Node, policy: CheckpointPolicy, reason: str) -> None:
    node.meta["recompute"], node.meta[RULE_KEY] = policy, reason


def destination(node: fx.Node) -> fx.Node | None:
    """The node that an in-place op writes into."""
    schema = getattr(node.target, "_schema", None)
    first = node.args[0] if node.args else None
    return first if schema and schema.is_mutable and isinstance(first, fx.Node) else None


def base_of(node: fx.Node) -> fx.Node:
    """The node that owns the storage."""
    while node.args and isinstance(source := node.args[0], fx.Node):
        if not (is_view(node) or (node.target is operator.getitem and is_view(source))):
            break
        node = source
    return node


def overwritten_inputs(graph: fx.Graph, exposed_buffers: Collection[int]) -> list[fx.Node]:
    """Inputs that the graph or AOTAutograd's epilogue changes, and buffers that later code may."""
    outputs = graph.output_node().meta.get("desc", ())
    epilogue = [desc.mutated_input for desc in outputs if isinstance(desc, InputMutationAOTOutput)]
    written = {
        base_of(target)
        for node in graph.nodes
        if not is_backward(node) and (target := destination(node))
    }

    def is_exposed(node: fx.Node) -> bool:
        is_buffer = getattr(node.meta.get("desc"), "idx", None) in exposed_buffers
        return is_buffer and layout_of(node.meta["val"]).bytes <= _LARGEST_EXPOSED_BUFFER

    inputs = graph.find_nodes(op="placeholder")
    return [n for n in inputs if n in written or n.meta.get("desc") in epilogue or is_exposed(n)]


def snapshot_inputs(graph: fx.Graph, inputs: Sequence[fx.Node]) -> None:
    """Whatever backward may need of these inputs reads a copy that is made first."""
    if not inputs:
        return
    feeds_backward: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        if is_backward(node) or node in feeds_backward:
            feeds_backward.add(node)
            feeds_backward.update(node.all_input_nodes)
    first_op = next(node for node in graph.nodes if node.op != "placeholder")
    for source in inputs:
        readers = [u for u in source.users if u in feeds_backward and destination(u) is not source]
        if readers:
            with graph.inserting_before(first_op):
                snapshot = call_like(readers[0], aten.clone.default, source)
            snapshot.meta |= {SNAPSHOT_KEY: True, "partitioner_tag": "is_forward"}
            for reader in readers:
                reader.replace_input_with(source, snapshot)


def replay_dropout_from_masks(graph: fx.Graph) -> bool:
    """Make dropout's result a product with its mask, so that only the mask must be kept."""
    size = len(graph.nodes)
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
    return len(graph.nodes) != size


def matches(module: str, pattern: str) -> bool:
    """A pattern covers the modules that it names and everything inside them."""
    return bool(module) and (fnmatchcase(module, pattern) or fnmatchcase(module, f"{pattern}.*"))


def apply_patterns(
    graph: fx.Graph, names: ModuleNames, save: Sequence[str], recompute: Sequence[str]
) -> None:
    rules = [(pattern, "recompute", CheckpointPolicy.MUST_RECOMPUTE) for pattern in recompute]
    rules += [(pattern, "save", CheckpointPolicy.MUST_SAVE) for pattern in save]
    for node in graph.nodes if rules else ():
        if node.op != "call_function" or is_backward(node) or base_of(node) is not node:
            continue
        for pattern, option, policy in rules:
            if matches(names.of(node), pattern):
                _rule(node, policy, f"its module matches the {option} pattern {pattern!r}")


def keep_hazards(graph: fx.Graph) -> None:
    """Inside the user's own checkpoint, PyTorch replays random ops from a saved state."""
    for node in graph.nodes:
        hazard = hazard_of(node)
        if hazard is None or is_backward(node):
            continue
        # Inductor's seeds cannot be redrawn, and a pattern has no saved state behind it.
        has_state = "inductor_" not in str(node.target) and RULE_KEY not in node.meta
        is_asked_for = hazard is Hazard.OPAQUE or (hazard is Hazard.RANDOM and has_state)
        if not (must_recompute(node) and is_asked_for):
            _keep(node, f"it {hazard.value}")


def _keep(node: fx.Node, reason: str) -> None:
    _rule(node, CheckpointPolicy.MUST_SAVE, reason)
    for user in node.users:
        if user.target is operator.getitem:
            _keep(user, reason)
