"""Our own ops: a fence, and a matmul added to a total in place. `codegen` lowers them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from compile_budget.ir.kinds import is_free
from compile_budget.ir.nodes import base_of

# Marks an `addmm` that should write over its first argument, if nothing else reads that.
ACCUMULATES_KEY = "compile_budget_accumulates"
# Marks a scatter that we gave a total, which Inductor then writes into.
SCATTERS_INTO_KEY = "compile_budget_scatters_into"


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


def writes_in_place(node: fx.Node) -> bool:
    """Of the writes that are our doing."""
    return node.target is ADD_PRODUCT or SCATTERS_INTO_KEY in node.meta


def other_reader(writer: fx.Node, total: fx.Node, twins: Iterable[fx.Node] = ()) -> fx.Node | None:
    """What reads the memory of `total`, other than the writer's one argument that it writes into.

    Even an earlier reader counts, as Inductor may inline it into the writer or a later kernel.
    `twins` are the nodes that may yet be merged with the total's.
    """
    aliases = [*dict.fromkeys([base_of(total), *twins])]
    for alias in aliases:
        for user in alias.users:
            if user.op == "call_function" and base_of(user) is base_of(alias):
                aliases.append(user)
            elif user is writer:
                if alias is not total or tree_leaves((user.args, user.kwargs)).count(total) > 1:
                    return user
            elif user.target is not FENCE and not is_free(user):
                return user
    return None


def owns_its_total(node: fx.Node) -> bool:
    """Merged with an equal sum, or saved, a total has other readers and must stay as it is."""
    total: Any = node.args[0] if ACCUMULATES_KEY in node.meta else None
    return total is not None and total.target in _PRODUCTS and not other_reader(node, total)


def accumulate_in_place(graph: fx.Graph) -> None:
    """For a finished forward or backward, in which no reader can appear any more."""
    for node in graph.nodes:
        if owns_its_total(node):
            node.target = ADD_PRODUCT
