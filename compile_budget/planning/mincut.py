"""The best set of values to save when each saved byte has a price."""

from __future__ import annotations

import math

from compile_budget.planning.graph import Graph, Policy
from compile_budget.planning.maxflow import SINK, SOURCE, Edge, sink_side

_PICOSECONDS = 1e12


def cheapest_saved_set(graph: Graph, seconds_per_byte: float) -> frozenset[int]:
    """Minimise recompute time plus the price of what is saved.

    Ops on the sink side run again. Values on the sink side are needed by the backward.
    """
    ops, sizes, policies = graph.ops, graph.sizes, graph.policies
    byte_seconds = 1 / graph.rates.bytes
    forward = set(graph.forward_ops)
    backward = {index for group in graph.groups[graph.turn :] for index in group}
    stored_in_forward = {v for inputs in graph.group_inputs[: graph.turn + 1] for v in inputs}
    needed = {value for index in backward for value in ops[index].reads}
    kernel_inputs = {v for index in backward if graph.is_kernel[index] for v in ops[index].reads}
    first_value = 2 + len(ops)
    edges: list[Edge] = []

    for index, op in enumerate(ops):
        if index in backward:
            continue
        node = 2 + index
        edges += [(first_value + value, node, math.inf) for value in op.reads]
        again = op.seconds
        for value in op.writes:
            traffic = sizes[value] * byte_seconds
            if graph.is_kernel[index]:
                again += traffic
            elif value in kernel_inputs:
                again += 2 * traffic
            if policies[value] is Policy.KEEP:
                continue
            price = math.inf
            if index in forward and policies[value] is Policy.FREE:
                is_stored = graph.is_kernel[index] or value in stored_in_forward
                seconds = traffic * (1 if is_stored else 2)
                if value not in graph.held_outputs:
                    seconds += sizes[value] * seconds_per_byte
                price = round(seconds * _PICOSECONDS)
            edges.append((node, first_value + value, price))
            if value in needed:
                edges.append((first_value + value, SINK, math.inf))
        if index in forward:
            edges.append((SOURCE, node, round(again * _PICOSECONDS)))

    side = sink_side(first_value + len(sizes), edges)
    assert side is not None, "every edge from the source is finite"
    return frozenset(
        value
        for value in graph.forward_values
        if side[first_value + value] and not side[2 + graph.producers[value]]
    )
