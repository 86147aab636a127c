"""Find the best set of values to save, when each saved byte has a price, by a minimum cut."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array
from scipy.sparse.csgraph import breadth_first_order, maximum_flow

from compile_budget.planning.graph import Graph, Policy

# Capacities must be whole numbers, so times are in picoseconds.
_PICOSECONDS = 1e12
SOURCE, SINK = 0, 1
Edge = tuple[int, int, float]  # tail, head and capacity
# SciPy's maximum flow uses int32. Capacities of this many bits can be added without overflow.
_FLOW_BITS = 29
# This stands for an infinite capacity, and leaves room in int64 to add flow to it.
_UNBOUNDED = 1 << 61


def cheapest_saved_set(graph: Graph, seconds_per_byte: float) -> frozenset[int]:
    """Return the values to save that minimise recompute time plus the price of their bytes.

    Ops on the sink side of the cut are recomputed. Values on it are needed by the backward.
    """
    ops, sizes, policies = graph.ops, graph.sizes, graph.policies
    byte_seconds = 1 / graph.rates.bytes
    forward = set(graph.forward_ops)
    backward = {index for group in graph.groups[graph.boundary :] for index in group}
    stored_in_forward = {v for inputs in graph.group_inputs[: graph.boundary + 1] for v in inputs}
    needed = {value for index in backward for value in ops[index].reads}
    kernel_inputs = {v for index in backward if graph.is_kernel[index] for v in ops[index].reads}
    first_value = 2 + len(ops)
    edges: list[Edge] = []

    for index, op in enumerate(ops):
        if index in backward:
            continue
        node = 2 + index
        edges += [(first_value + value, node, math.inf) for value in op.reads]
        rerun_seconds = op.seconds
        for value in op.writes:
            traffic = sizes[value] * byte_seconds
            if graph.is_kernel[index]:
                rerun_seconds += traffic
            elif value in kernel_inputs:
                rerun_seconds += 2 * traffic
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
            edges.append((SOURCE, node, round(rerun_seconds * _PICOSECONDS)))

    # Terabytes at the highest prices need a coarser unit of time.
    total = sum(capacity for *_, capacity in edges if capacity != math.inf)
    if (unit := int(total) // _UNBOUNDED + 1) > 1:
        edges = [(a, b, x if x == math.inf else x // unit) for a, b, x in edges]
    side = sink_side(first_value + len(sizes), edges)
    assert side is not None, "every edge from the source is finite"
    return frozenset(
        value
        for value in graph.forward_values
        if side[first_value + value] and not side[2 + graph.producers[value]]
    )


def sink_side(node_count: int, edges: Sequence[Edge]) -> NDArray[np.bool_] | None:
    """Return a mask of the nodes on the smallest sink side of a minimum cut.

    Return None if every cut is infinite. Capacities must be whole numbers or `math.inf`, and no
    edge may appear twice.
    """
    tails, heads, capacities = zip(*edges, strict=True) if edges else ((), (), ())
    finite_total = sum(int(capacity) for capacity in capacities if capacity != math.inf)
    if finite_total >= _UNBOUNDED:
        raise OverflowError("The capacities of a cut must add up to less than 2**61.")
    whole = np.array([min(capacity, _UNBOUNDED) for capacity in capacities], np.int64)
    residual = csr_array((whole, (tails, heads)), shape=(node_count, node_count), dtype=np.int64)
    if _reaches_sink(residual == _UNBOUNDED)[SOURCE]:
        return None

    # Each pass pushes the leading bits of the flow. What it leaves is under one unit per edge.
    remaining = finite_total
    while remaining:
        shift = max(remaining.bit_length() - _FLOW_BITS, 0)
        coarse = residual.copy()
        coarse.data = np.minimum(coarse.data >> shift, 1 << _FLOW_BITS)
        flow = maximum_flow(coarse.astype(np.int32), SOURCE, SINK).flow
        residual = residual - flow.astype(np.int64) * (1 << shift)
        remaining = residual.nnz * ((1 << shift) - 1)
    return _reaches_sink(residual > 0)


def _reaches_sink(edges: csr_array) -> NDArray[np.bool_]:
    reached = np.zeros(edges.shape[0], bool)
    reached[breadth_first_order(edges.T.tocsr(), SINK, return_predecessors=False)] = True
    return reached
