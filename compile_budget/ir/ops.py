"""Our fence, which `codegen` lowers, and the writes in place that we cause."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import fx

from compile_budget.compat.private import tree_leaves
from compile_budget.ir.kinds import is_free
from compile_budget.ir.nodes import base_of

# Marks a scatter that we gave a total, which Inductor then writes into.
SCATTERS_INTO_KEY = "compile_budget_scatters_into"

_library = torch.library.Library("compile_budget", "FRAGMENT")
_library.define("barrier(Tensor[] leaving, bool after_kernel, bool pins=False) -> ()")
_library.impl("barrier", lambda *_: None, "CompositeExplicitAutograd")
BARRIER = torch.ops.compile_budget.barrier.default
fx.node.has_side_effect(BARRIER)


def writes_in_place(node: fx.Node) -> bool:
    """Of the writes that are our doing."""
    return SCATTERS_INTO_KEY in node.meta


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
            elif user.target is not BARRIER and not is_free(user):
                return user
    return None
