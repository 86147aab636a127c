"""Choose which saved values may be offloaded to host memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from compile_budget.planning.graph import Graph, Policy
from compile_budget.planning.simulator import Plan

# A value more than this many times smaller than the largest stays on the device. It would free
# little, and each copy has a fixed cost.
_OFFLOAD_SIZE_RATIO = 64


def hosted_sets(
    ladder: Sequence[Plan], offloadable: frozenset[int], host_bytes: int
) -> list[frozenset[int]]:
    """Return up to two sets of `offloadable` values to offload, each within `host_bytes`.

    The first is also small enough for the forward's compute to hide its copies. Each comes from the
    fastest plan in `ladder` whose saved values fit, because the rest is known to be recomputable
    from a plan's saved set in little memory.
    """
    graph, boundary = ladder[0].graph, ladder[0].boundary_slot
    hidden = int(sum(ladder[0].slot_seconds[:boundary]) * graph.rates.link)
    sets = (
        _saved_within(ladder, offloadable, most) for most in (min(hidden, host_bytes), host_bytes)
    )
    return [*filter(None, dict.fromkeys(sets))]


def _saved_within(ladder: Sequence[Plan], offloadable: frozenset[int], most: int) -> frozenset[int]:
    graph = ladder[0].graph
    for plan in ladder:
        saved = sorted(plan.saved & offloadable)
        largest = max((graph.sizes[value] for value in saved), default=0)
        saved = [value for value in saved if graph.sizes[value] * _OFFLOAD_SIZE_RATIO >= largest]
        if sum(graph.sizes[value] for value in saved) <= most:
            break
    # If not all fit, take the earliest, which stay on the host for longest.
    return frozenset(value for value in saved if (most := most - graph.sizes[value]) >= 0)


def with_hosted(graph: Graph, hosted: frozenset[int]) -> Graph:
    """Return the graph with these values marked to be offloaded and never recomputed."""
    values = tuple(
        replace(value, policy=Policy.KEEP) if index in hosted else value
        for index, value in enumerate(graph.values)
    )
    return replace(graph, values=values, hosted=hosted)
