"""Add a node to a traced graph."""

from __future__ import annotations

from typing import Any

from torch import fx
from torch._guards import detect_fake_mode

_INHERITED = ("nn_module_stack", "stack_trace", "custom", "partitioner_tag")


def call_like(like: fx.Node, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
    """It goes at the graph's insertion point, and is credited to the same line as `like`."""
    name = f"{like.name}_{target._opname}"
    node = like.graph.create_node("call_function", target, args, kwargs, name)
    node.meta = {key: like.meta[key] for key in _INHERITED if key in like.meta}
    examples, named = fx.map_arg((args, kwargs), lambda source: source.meta["val"])
    fake_mode = detect_fake_mode([like.meta.get("val"), examples])
    assert fake_mode is not None
    with fake_mode:
        node.meta["val"] = target(*examples, **named)
    return node
