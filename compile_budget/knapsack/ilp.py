"""Solve a knapsack as an integer program, with HiGHS through SciPy."""

from __future__ import annotations

from collections import defaultdict

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp

from compile_budget.knapsack.greedy import greedy
from compile_budget.knapsack.items import Items

# The cap bounds the search on a hard instance, at the risk of missing the optimum. It counts nodes,
# not seconds, so that every process stops at the same answer.
MOST_NODES = 200_000
# HiGHS has absolute tolerances near 1e-6, so the best item's value is scaled well above them.
_LARGEST_SCALED_VALUE = 1e6
# Weights are split into digits of this many bits. A digit times the tolerance stays far under 1, so
# no row can slip by a whole unit. Smaller digits would take more rows.
_DIGIT_BITS = 14


def ilp(items: Items) -> tuple[list[int], bool]:
    """Return the indices of the chosen items, and whether the search was cut short."""
    # One variable counts all items of a kind, which spares the search their permutations.
    kinds: dict[tuple[int, float], list[int]] = defaultdict(list)
    for index, kind in enumerate(zip(items.weights.tolist(), items.values.tolist(), strict=True)):
        kinds[kind].append(index)
    weights, values = (np.array(column) for column in zip(*kinds, strict=True))

    # The limit is written as long addition, one row per digit with a carry to the next.
    # In a single row of large weights, the tolerances would let the total slip over.
    shifts = np.arange(0, items.capacity.bit_length(), _DIGIT_BITS)
    mask, rows = (1 << _DIGIT_BITS) - 1, len(shifts)
    carries = np.eye(rows, rows - 1, k=-1) - (mask + 1) * np.eye(rows, rows - 1)
    digits = np.hstack([weights >> shifts[:, None] & mask, carries])
    result = milp(
        np.append(-values / values.max() * _LARGEST_SCALED_VALUE, np.zeros(rows - 1)),
        constraints=LinearConstraint(digits, ub=items.capacity >> shifts & mask),
        integrality=1,
        bounds=Bounds(0, [*map(len, kinds.values()), *[len(items.weights)] * (rows - 1)]),
        options={"mip_rel_gap": 1e-7, "node_limit": MOST_NODES, "presolve": False},
    )
    if result.x is not None:
        counts = np.rint(result.x).astype(int)
        chosen = [
            i for group, count in zip(kinds.values(), counts, strict=False) for i in group[:count]
        ]
        if items.weights[chosen].sum() <= items.capacity:
            return chosen, not result.success
    return greedy(items), True
