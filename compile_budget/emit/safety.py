"""Check that a finished forward and backward are safe, whichever partitioner wrote them."""

from __future__ import annotations

from collections import Counter

from torch import fx

from compile_budget.errors import UnsafePartitionError
from compile_budget.ir.hazards import Hazard, hazard_of
from compile_budget.ir.nodes import base_of, destination
from compile_budget.ir.ops import BARRIER, other_reader, writes_in_place
from compile_budget.passes.rules import OVERWRITTEN_KEY

ORIGIN_KEY = "compile_budget_origin"  # the name of the joint graph's node that this one copies
_NEVER_TWICE = (Hazard.RANDOM, Hazard.COLLECTIVE, Hazard.EFFECT)


def check_partition(forward: fx.Graph, backward: fx.Graph) -> None:
    """Raise `UnsafePartitionError` if running the two graphs could give wrong results.

    That is so if a random op, a collective or a side effect runs twice, if one of our in-place
    writes destroys a value that is read, or if the backward reads an overwritten input.
    """
    runs: Counter[str] = Counter()
    for node in (*forward.nodes, *backward.nodes):
        hazard = hazard_of(node)
        if (
            hazard in _NEVER_TWICE
            and node.target is not BARRIER
            and "assert" not in str(node.target)
        ):
            origin = node.meta.get(ORIGIN_KEY, node.name)
            runs[origin] += 1
            if runs[origin] > 1:
                raise UnsafePartitionError(f"{origin} would run twice, and it {hazard.value}.")

    for node in filter(writes_in_place, (*forward.nodes, *backward.nodes)):
        total = node.all_input_nodes[0]
        is_input = base_of(total).op != "call_function"  # Inductor does not overwrite those.
        if not is_input and (reader := other_reader(node, total)):
            raise UnsafePartitionError(
                f"{node.name} would overwrite {total.name}, which {reader.name} reads."
            )

    forward_nodes = {node.name: node for node in forward.nodes}
    for node in backward.find_nodes(op="placeholder"):
        source = forward_nodes.get(node.name)
        is_read = any(destination(user) is not node for user in node.users)
        if source is not None and is_read and OVERWRITTEN_KEY in base_of(source).meta:
            raise UnsafePartitionError(
                f"The backward would read {base_of(source).name} after the forward overwrote it."
            )
