"""Read a traced graph's nodes, and add to them."""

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

RULE_KEY = "compile_budget_rule"
STAYS_KEY = "compile_budget_stays"  # on a node of the backward that is not to run sooner
LINEAGE_KEY = "compile_budget_lineage"  # the names of the nodes that a rewrite made it from
_RECOMPUTE = (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)
_SAVE = (CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_SAVE)
_INHERITED = ("nn_module_stack", "fwd_nn_module_stack", "stack_trace", "custom", "partitioner_tag")


def call_like(like: fx.Node, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
    """It goes at the graph's insertion point, and is credited to the same line as `like`."""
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
    """During a compile its Python code, which is slow to write, is written only if it runs."""
    return make_graph_module(attributes, graph)


def maker_like(like: fx.Node) -> Callable[..., fx.Node]:
    return functools.partial(call_like, like)


def inherit(node: fx.Node, like: fx.Node) -> fx.Node:
    node.meta |= {key: like.meta[key] for key in _INHERITED if key in like.meta}
    node.meta[LINEAGE_KEY] = names_of(like)
    return node


def names_of(node: fx.Node) -> tuple[str, ...]:
    """Those of the nodes that it was made from, and then its own."""
    return (*node.meta.get(LINEAGE_KEY, ()), node.name)


def argument_of(node: fx.Node, name: str, otherwise: Any = None) -> Any:
    """`otherwise` is for an op that has no such argument."""
    schema = getattr(node.target, "_schema", None)
    for place, declared in enumerate(schema.arguments if schema else ()):
        if declared.name == name:
            is_given = place < len(node.args)
            return node.args[place] if is_given else node.kwargs.get(name, declared.default_value)
    return otherwise


def must_recompute(node: fx.Node) -> bool:
    return node.meta.get("recompute") in _RECOMPUTE


def must_save(node: fx.Node) -> bool:
    return node.meta.get("recompute") in _SAVE


def is_backward(node: fx.Node) -> bool:
    return node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")


def op_name(node: fx.Node) -> str:
    return node.target._opname if isinstance(node.target, OpOverload) else ""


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


def input_position(node: fx.Node) -> int | None:
    """Among the Dynamo graph's inputs, if the node stands for the whole of one."""
    description = node.meta.get("desc")
    return description.idx if isinstance(description, PlainAOTInput) else None


def storage_of(placeholder: fx.Node) -> Any:
    """Equal for inputs that share memory, such as a weight and its detached self."""
    value: Any = placeholder.meta.get("val")
    is_dense = isinstance(value, torch.Tensor) and value.layout is torch.strided
    return StorageWeakRef(value.untyped_storage()) if is_dense else placeholder.name


def copy_of(graph: fx.Graph) -> fx.Graph:
    """The copy shares what writes its code, as torch warns when that is copied."""
    codegen, graph._codegen = graph._codegen, fx.graph.CodeGen()
    try:
        copied = copy.deepcopy(graph)
    finally:
        graph._codegen = codegen
    copied._codegen = codegen
    return copied
