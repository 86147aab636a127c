"""Solve a knapsack by dynamic programming, in memory that is linear in the capacity.

Each half of the items is scored with one sliding row. The two rows show how the optimum
splits the capacity, and each half is then solved alone, so nothing is backtracked.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from compile_budget.knapsack.items import Items, Values


def hirschberg(items: Items) -> list[int]:
    """Return the indices of an optimal set of items."""
    weights, values = items.weights.tolist(), items.values.tolist()
    weight_before = [0, *accumulate(weights)]
    left, right, scratch = np.empty((3, items.capacity + 1))
    chosen: list[int] = []
    stack = [(0, len(weights), items.capacity)]
    while stack:
        start, stop, capacity = stack.pop()
        if weight_before[stop] - weight_before[start] <= capacity:
            chosen += range(start, stop)
        elif stop - start > 1 and capacity:
            middle, columns = (start + stop) // 2, capacity + 1
            _score(weights[start:middle], values[start:middle], left[:columns], scratch)
            _score(weights[middle:stop], values[middle:stop], right[:columns], scratch)
            totals = np.add(left[:columns], right[capacity::-1], out=scratch[:columns])
            split = int(totals.argmax())
            stack += [(start, middle, split), (middle, stop, capacity - split)]
    return chosen


def _score(weights: Sequence[int], values: Sequence[float], row: Values, scratch: Values) -> None:
    """Leave in `row[c]` the best value that these items reach with capacity c."""
    row.fill(0)
    columns = len(row)
    for weight, value in zip(weights, values, strict=True):
        if weight < columns:
            with_item = np.add(row[: columns - weight], value, out=scratch[: columns - weight])
            tail = row[weight:]
            np.maximum(tail, with_item, out=tail)
