"""Tag the joint graph so that no solver can choose a wrong backward, or break a user's rule."""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterator, Sequence
from fnmatch import fnmatchcase

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from compile_budget.compat.private import InputMutationAOTOutput, PlainAOTInput, aot_config
from compile_budget.errors import UsageError
from compile_budget.ir.hazards import SNAPSHOT_KEY, Hazard, hazard_of
from compile_budget.ir.kinds import flop_formula
from compile_budget.ir.nodes import (
    RULE_KEY,
    base_of,
    call_like,
    destination,
    input_position,
    is_backward,
    must_recompute,
)
from compile_budget.ir.provenance import ModuleNames
from compile_budget.ir.sizes import device_of, layout_of

aten = torch.ops.aten
OVERWRITTEN_KEY = "compile_budget_overwritten"  # on an input that changes before the backward
# A buffer that code after a graph break may update is copied for the backward, up to this size.
# Running statistics are smaller. Masks and caches are larger, and copying them would cost too much.
_MAX_COPIED_BUFFER_BYTES = 1 << 20


def _set_policy(node: fx.Node, policy: CheckpointPolicy, reason: str) -> None:
    node.meta["recompute"], node.meta[RULE_KEY] = policy, reason


def overwritten_inputs(graph: fx.Graph, exposed_buffers: Collection[int]) -> list[fx.Node]:
    """Mark and return the inputs that may change before the backward runs.

    These are the ones that the graph or AOTAutograd's epilogue writes to, and the small buffers
    among `exposed_buffers`, which later code may update.
    """
    outputs = graph.output_node().meta.get("desc", ())
    epilogue = [desc.mutated_input for desc in outputs if isinstance(desc, InputMutationAOTOutput)]
    written = {
        base_of(target)
        for node in graph.nodes
        if not is_backward(node) and (target := destination(node))
    }

    def is_exposed(node: fx.Node) -> bool:
        is_buffer = getattr(node.meta.get("desc"), "idx", None) in exposed_buffers
        return is_buffer and layout_of(node.meta["val"]).bytes <= _MAX_COPIED_BUFFER_BYTES

    inputs = graph.find_nodes(op="placeholder")
    found = [n for n in inputs if n in written or n.meta.get("desc") in epilogue or is_exposed(n)]
    for node in found:
        node.meta[OVERWRITTEN_KEY] = True
    return found


def snapshot_inputs(graph: fx.Graph, inputs: Sequence[fx.Node]) -> None:
    """Clone these inputs first, and make all that the backward may need read the clones."""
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


def matches(module: str, pattern: str) -> bool:
    """Return whether the glob pattern matches this module path or that of a module around it."""
    return bool(module) and (fnmatchcase(module, pattern) or fnmatchcase(module, f"{pattern}.*"))


def apply_patterns(
    graph: fx.Graph, names: ModuleNames, save: Sequence[str], recompute: Sequence[str]
) -> None:
    """Tag the forward ops of the modules that match a pattern. `save` wins over `recompute`."""
    rules = [(pattern, "recompute", CheckpointPolicy.MUST_RECOMPUTE) for pattern in recompute]
    rules += [(pattern, "save", CheckpointPolicy.MUST_SAVE) for pattern in save]
    for node in graph.nodes if rules else ():
        if node.op != "call_function" or is_backward(node) or base_of(node) is not node:
            continue
        for pattern, option, policy in rules:
            if matches(names.of(node), pattern):
                _set_policy(node, policy, f"its module matches the {option} pattern {pattern!r}")


def recompute_dequantized_weights(graph: fx.Graph, batch: Collection[int]) -> None:
    """Tag all that is computed from quantized weights alone for recomputation.

    Saving it would undo the quantization, for an op that takes next to no time. `batch` has the
    positions of the inputs that are not weights.
    """
    quantized, varying = set(), set()
    for node in graph.nodes:
        sources, value = node.all_input_nodes, node.meta.get("val")
        if node.op == "placeholder":
            description = node.meta.get("desc")
            while hasattr(description, "base"):  # It is a part of a tensor subclass.
                description = description.base
            if not isinstance(description, PlainAOTInput) or description.idx in batch:
                varying.add(node)
            elif isinstance(value, torch.Tensor) and value.element_size() == 1:
                quantized |= {node} if value.dtype != torch.bool else set()
        elif not varying.isdisjoint(sources) or hazard_of(node) or flop_formula(node.target):
            varying.add(node)
        elif node.op == "call_function" and not quantized.isdisjoint(sources):
            quantized.add(node)
            if not is_backward(node):
                _set_policy(node, CheckpointPolicy.MUST_RECOMPUTE, "it is a dequantized weight")


def save_readers_of_ema_parameters(
    graph: fx.Graph, ema_parameters: Collection[int], trained: Collection[int]
) -> None:
    """Save the results of the ops that read a frozen weight, such as an EMA teacher's.

    Eager's backward does not read such a weight, so a hook is free to update it. `ema_parameters`
    and `trained` are the positions of the frozen and the trained weights among the inputs.
    """
    inputs = graph.find_nodes(op="placeholder") if ema_parameters else []
    frozen = {node for node in inputs if input_position(node) in ema_parameters}
    from_trained = {node for node in inputs if input_position(node) in trained}
    for node in graph.nodes if frozen else ():
        if not from_trained.isdisjoint(node.all_input_nodes):
            from_trained.add(node)
        elif node.op == "call_function" and base_of(node) is node and not is_backward(node):
            is_read = not frozen.isdisjoint(map(base_of, node.all_input_nodes))
            if is_read and not must_recompute(node):
                _keep(node, "it reads a frozen weight that a hook may update")


def save_offload_requests(graph: fx.Graph) -> Iterator[str]:
    """Save what the user's checkpoint policy prefers to offload, and yield a warning for each.

    Only `host_memory` moves values to the host, so a policy that insists raises `UsageError`.
    """
    for node in graph.nodes:
        policy = getattr(node.meta.get("recompute"), "name", "")
        if policy == "MUST_CPU_OFFLOAD" or (
            node.meta.get("should_offload") and aot_config.enable_activation_offloading
        ):
            raise UsageError(
                f"Your checkpointing asks to offload {node.name} to the CPU, which this backend "
                "cannot promise. Save or recompute it, or ask with PREFER_CPU_OFFLOAD and set "
                "host_memory."
            )
        if policy == "PREFER_CPU_OFFLOAD":
            _set_policy(
                node, CheckpointPolicy.MUST_SAVE, "your checkpointing prefers to offload it"
            )
            yield (
                "What your checkpointing marks PREFER_CPU_OFFLOAD is saved on its device, unless "
                "host_memory is set and the plan needs the room."
            )


def redraw_dropout(graph: fx.Graph) -> None:
    """Tag dropout to be replayed from a saved generator state, if its mask is larger than that.

    This is what happens under a checkpoint.
    """
    for node in graph.find_nodes(op="call_function", target=aten.native_dropout.default):
        mask = node.meta["val"][1]
        # A replay holds two states: the saved one, and the current one that it sets aside.
        is_large = layout_of(mask).bytes > 2 * device_of([mask]).rng_state_bytes
        if is_large and hazard_of(node) and not is_backward(node) and "recompute" not in node.meta:
            for part in (node, *node.users):
                part.meta["recompute"] = CheckpointPolicy.PREFER_RECOMPUTE


def keep_hazards(graph: fx.Graph) -> None:
    """Tag the forward ops that must not run twice, so that their results are saved.

    The user may still ask to recompute a custom op, or a random op inside their own checkpoint,
    which PyTorch replays from a saved generator state.
    """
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
    _set_policy(node, CheckpointPolicy.MUST_SAVE, reason)
    for user in node.users:
        if user.target is operator.getitem:
            _keep(user, reason)
