"""Correct two of Inductor's choices of layout around convolutions."""

from __future__ import annotations

import torch
from torch import fx

from compile_budget.ir.nodes import op_name

_GROUPS_ARGUMENT = 9  # the position of `groups` among the arguments of `convolution_backward`
_MATMULS, _RESHAPES = ("mm", "addmm"), ("view", "reshape", "_unsafe_view")


def layout_settings(graph: fx.Graph) -> dict[str, bool]:
    """Return Inductor settings that keep a grouped convolution's backward channels-last on a CPU.

    Inductor keeps the forward's layout only if a convolution happens to be recomputed. Otherwise it
    copies the inputs back to eager's layout, in which a CPU's kernel takes over twice as long.
    """
    nodes = graph.find_nodes(op="call_function", target=torch.ops.aten.convolution_backward.default)
    is_wanted = torch.backends.mkldnn.enabled and any(
        node.args[_GROUPS_ARGUMENT] != 1 and node.all_input_nodes[0].meta["val"].is_cpu
        for node in nodes
    )
    return {"force_layout_optimization": True} if is_wanted else {}


def around_matmuls(graph: fx.Graph) -> set[fx.Node]:
    """Return the nodes whose last axis is that of a matmul's result, as in ConvNeXt's MLP.

    Inductor takes the second axis of whatever leads to a convolution for its channels. It would
    transpose each of these when it is stored, and again for the next matmul.
    """
    found: set[fx.Node] = set()
    for node in graph.nodes:
        value, name = node.meta.get("val"), op_name(node)
        keeps_axes = name in _RESHAPES or torch.Tag.pointwise in getattr(node.target, "tags", ())
        if name in _MATMULS:
            found.add(node)
        elif keeps_axes and isinstance(value, torch.Tensor) and value.ndim:
            widths = (x.meta["val"].shape[-1] for x in node.all_input_nodes if x in found)
            found.update([node] if str(value.shape[-1]) in map(str, widths) else [])
    return {x for x in found if not any("convolution" in op_name(user) for user in x.users)}
