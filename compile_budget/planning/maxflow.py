"""An exact minimum cut for capacities of any size, on SciPy's 32-bit maximum flow."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array
from scipy.sparse.csgraph import breadth_first_order, maximum_flow

SOURCE, SINK = 0, 1
Edge = tuple[int, int, float]
_FLOW_BITS = 29
_UNBOUNDED = 1 << 61


def sink_side(node_count: int, edges: Sequence[Edge]) -> NDArray[np.bool_] | None:
    """The smallest sink side of a minimum cut, or None if every cut is infinite.

    Capacities are whole numbers or `math.inf`, and no edge appears twice.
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
