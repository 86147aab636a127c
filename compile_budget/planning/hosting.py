"""Which values may wait in host memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from compile_budget.planning.graph import Graph, Policy
from compile_budget.planning.simulator import Plan

# A value this much smaller than the largest is not worth a copy.
_SMALL = 64


def hosted_sets(
    ladder: Sequence[Plan], portable: frozenset[int], host_bytes: int
) -> list[frozenset[int]]:
    """What the fastest plan saves that the host can hold, and that the forward's compute can hide.

    A plan's saved set is known to be one from which the rest is remade in little memory.
    """
    graph, boundary = ladder[0].graph, ladder[0].boundary_slot
    hidden = int(sum(ladder[0].slot_seconds[:boundary]) * graph.rates.link)
    sets = (_saved_within(ladder, portable, most) for most in (min(hidden, host_bytes), host_bytes))
    return [*filter(None, dict.fromkeys(sets))]


def _saved_within(ladder: Sequence[Plan], portable: frozenset[int], most: int) -> frozenset[int]:
    graph = ladder[0].graph
    for plan in ladder:
        saved = sorted(plan.saved & portable)
        largest = max((graph.sizes[value] for value in saved), default=0)
        saved = [value for value in saved if graph.sizes[value] * _SMALL >= largest]
        if sum(graph.sizes[value] for value in saved) <= most:
            break
    # What is made first waits longest.
    return frozenset(value for value in saved if (most := most - graph.sizes[value]) >= 0)


def with_hosted(graph: Graph, hosted: frozenset[int]) -> Graph:
    values = tuple(
        replace(value, policy=Policy.KEEP) if index in hosted else value
        for index, value in enumerate(graph.values)
    )
    return replace(graph, values=values, hosted=hosted)
