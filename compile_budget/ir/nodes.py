"""Inspect the nodes of an AOTAutograd graph, and add new ones with the right metadata."""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.fx.node import map_aggregate
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import CheckpointPolicy

from compile_budget.compat.private import (
    OpOverload,
    PlainAOTInput,
    detect_fake_mode,
    enable_python_dispatcher,
    make_graph_module,
)
from compile_budget.ir.hazards import is_view
from compile_budget.ir.symbols import node_for

RULE_KEY = "compile_budget_rule"  # why a rule saves or recomputes the node
NO_HOIST_KEY = "compile_budget_stays"  # marks a node of the backward that must not run earlier
LINEAGE_KEY = "compile_budget_lineage"  # the names of the nodes that a rewrite derived it from
_RECOMPUTE = (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)
_SAVE = (CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_SAVE)
_INHERITED_META_KEYS = (
    "nn_module_stack",
    "fwd_nn_module_stack",
    "stack_trace",
    "custom",
    "partitioner_tag",
)


def call_like(like: fx.Node, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
    """Add a call of `target` at the insertion point of `like`'s graph, and return its node.

    The node gets a fake example value, and is attributed to the same module and line as `like`.
    """
    name, graph = f"{like.name}_{target._opname}", like.graph
    args = map_aggregate(args, lambda x: node_for(x, graph) if isinstance(x, torch.SymInt) else x)
    node = inherit(graph.create_node("call_function", target, args, kwargs, name), like)
    examples, named = fx.map_arg((args, kwargs), lambda source: source.meta["val"])
    fake_mode = detect_fake_mode([like.meta.get("val"), examples])
    assert fake_mode is not None
    with fake_mode, enable_python_dispatcher():
        node.meta["val"] = target(*examples, **named)
    return node


def module_of(graph: fx.Graph, attributes: fx.GraphModule) -> fx.GraphModule:
    """Wrap `graph` in a module that takes the attributes it needs from `attributes`.

    During a compile its Python code, which is slow to generate, is generated only if it runs.
    """
    return make_graph_module(attributes, graph)


def builder_like(like: fx.Node) -> Callable[..., fx.Node]:
    """Return `call_like` with its first argument bound."""
    return functools.partial(call_like, like)


def inherit(node: fx.Node, like: fx.Node) -> fx.Node:
    """Give `node` the module, source line, partitioner tag and lineage of `like`, and return it."""
    node.meta |= {key: like.meta[key] for key in _INHERITED_META_KEYS if key in like.meta}
    node.meta[LINEAGE_KEY] = names_of(like)
    return node


def names_of(node: fx.Node) -> tuple[str, ...]:
    """Return the names of the nodes that a rewrite derived this one from, and then its own."""
    return (*node.meta.get(LINEAGE_KEY, ()), node.name)


def argument_of(node: fx.Node, name: str, otherwise: Any = None) -> Any:
    """Return the node's argument of this name or its default, or `otherwise` if the op has none."""
    schema = getattr(node.target, "_schema", None)
    for place, declared in enumerate(schema.arguments if schema else ()):
        if declared.name == name:
            is_given = place < len(node.args)
            return node.args[place] if is_given else node.kwargs.get(name, declared.default_value)
    return otherwise


def must_recompute(node: fx.Node) -> bool:
    """Return whether the node's checkpoint policy is MUST_RECOMPUTE or PREFER_RECOMPUTE."""
    return node.meta.get("recompute") in _RECOMPUTE


def must_save(node: fx.Node) -> bool:
    """Return whether the node's checkpoint policy is MUST_SAVE or PREFER_SAVE."""
    return node.meta.get("recompute") in _SAVE


def is_backward(node: fx.Node) -> bool:
    return node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")


def op_name(node: fx.Node) -> str:
    """Return the op's name without namespace or overload, or "" if it is no `OpOverload`."""
    return node.target._opname if isinstance(node.target, OpOverload) else ""


def destination(node: fx.Node) -> fx.Node | None:
    """Return the node that an in-place op writes into, or None for any other op."""
    schema = getattr(node.target, "_schema", None)
    first = node.args[0] if node.args else None
    return first if schema and schema.is_mutable and isinstance(first, fx.Node) else None


def base_of(node: fx.Node) -> fx.Node:
    """Follow views back to the node that owns the storage, and return that."""
    while node.args and isinstance(source := node.args[0], fx.Node):
        if not (is_view(node) or (node.target is operator.getitem and is_view(source))):
            break
        node = source
    return node


def input_position(node: fx.Node) -> int | None:
    """Return the position of the Dynamo graph's input that the node is the whole of, or None."""
    description = node.meta.get("desc")
    return description.idx if isinstance(description, PlainAOTInput) else None


def storage_of(placeholder: fx.Node) -> Any:
    """Return a key that is equal for inputs that share memory, as a weight and its `detach` do."""
    value: Any = placeholder.meta.get("val")
    is_dense = isinstance(value, torch.Tensor) and value.layout is torch.strided
    return StorageWeakRef(value.untyped_storage()) if is_dense else placeholder.name


def copy_of(graph: fx.Graph) -> fx.Graph:
    """Return a deep copy that shares the graph's `CodeGen`, as torch warns when that is copied."""
    codegen, graph._codegen = graph._codegen, fx.graph.CodeGen()
    try:
        copied = copy.deepcopy(graph)
    finally:
        graph._codegen = codegen
    copied._codegen = codegen
    return copied
