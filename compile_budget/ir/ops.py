"""Our own ops: a fence, and a matmul added to a total in place. `codegen` lowers them."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

# Marks an `addmm` that should write over its first argument, if nothing else reads that.
ACCUMULATES_KEY = "compile_budget_accumulates"


def _add_in_place(total: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
    total.addmm_(left, right)


_library = torch.library.Library("compile_budget", "FRAGMENT")
_library.define("fence(Tensor[] leaving, bool after_kernel, bool pins=False) -> ()")
_library.impl("fence", lambda *_: None, "CompositeExplicitAutograd")
_library.define("add_product(Tensor total, Tensor left, Tensor right) -> Tensor")
_library.impl("add_product", torch.addmm, "CompositeExplicitAutograd")
_library.define("add_product_(Tensor(a!) total, Tensor left, Tensor right) -> ()")
_library.impl("add_product_", _add_in_place, "CompositeExplicitAutograd")
FENCE = torch.ops.compile_budget.fence.default
fx.node.has_side_effect(FENCE)
ADD_PRODUCT = torch.ops.compile_budget.add_product.default
ADD_PRODUCT_IN_PLACE = torch.ops.compile_budget.add_product_.default
_PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default, ADD_PRODUCT)


def owns_its_total(node: fx.Node) -> bool:
    """Merged with an equal sum, or saved, a total has other readers and must stay as it is."""
    if ACCUMULATES_KEY not in node.meta:
        return False
    total: Any = node.args[0]
    readers = [user for user in total.users if user.target is not FENCE]
    return total.target in _PRODUCTS and readers == [node] and total not in node.args[1:]


def accumulate_in_place(graph: fx.Graph) -> None:
    """For a finished forward or backward, in which no reader can appear any more."""
    for node in graph.nodes:
        if owns_its_total(node):
            node.target = ADD_PRODUCT
