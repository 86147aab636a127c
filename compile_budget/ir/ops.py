"""Define the fusion barrier op, which `codegen` lowers, and check our own in-place writes."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import fx

from compile_budget.compat.private import tree_leaves
from compile_budget.ir.kinds import is_free
from compile_budget.ir.nodes import base_of

# Marks a scatter that we rewrote to add into another tensor, which Inductor then does in place.
SCATTERS_INTO_KEY = "compile_budget_scatters_into"

_library = torch.library.Library("compile_budget", "FRAGMENT")
# The barrier forces `leaving` into buffers. With `after_kernel`, nothing fuses across it. With
# `pins`, the buffers' strides are fixed at once.
_library.define("barrier(Tensor[] leaving, bool after_kernel, bool pins=False) -> ()")
_library.impl("barrier", lambda *_: None, "CompositeExplicitAutograd")
BARRIER = torch.ops.compile_budget.barrier.default
fx.node.has_side_effect(BARRIER)


def writes_in_place(node: fx.Node) -> bool:
    """Return whether one of our rewrites turned the node into an in-place write."""
    return SCATTERS_INTO_KEY in node.meta


def other_reader(writer: fx.Node, total: fx.Node, twins: Iterable[fx.Node] = ()) -> fx.Node | None:
    """Return a node that reads the memory of `total`, which `writer` overwrites, or else None.

    Only the argument that `writer` writes into is exempt. Even an earlier reader counts, as
    Inductor may inline it into the writer or a later kernel. `twins` are the nodes that CSE may yet
    merge with the base of `total`.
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
