"""Keep a grouped convolution's gradients in the layout that its forward ran in.

Inductor leaves them channels last only if a convolution happens to be recomputed. Otherwise it
copies their inputs back to eager's layout, in which a CPU's kernel takes over twice as long.
"""

from __future__ import annotations

import torch
from torch import fx

_GROUPS = 9  # Its place among the arguments.


def layout_settings(graph: fx.Graph) -> dict[str, bool]:
    nodes = graph.find_nodes(op="call_function", target=torch.ops.aten.convolution_backward.default)
    is_wanted = torch.backends.mkldnn.enabled and any(
        node.args[_GROUPS] != 1 and node.all_input_nodes[0].meta["val"].is_cpu for node in nodes
    )
    return {"force_layout_optimization": True} if is_wanted else {}
