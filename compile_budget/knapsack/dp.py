"""Solve a knapsack by dynamic programming, with a full table of choices that is read backwards."""

from __future__ import annotations

import numpy as np

from compile_budget.config.options import HIRSCHBERG
from compile_budget.errors import UsageError
from compile_budget.knapsack.items import Items

# A cell takes one byte, so this keeps the table within 1 GiB of host memory.
MOST_CELLS = 1 << 30


def dp(items: Items) -> list[int]:
    """Return the indices of an optimal set of items, or raise if the table would be too large."""
    weights, columns = items.weights.tolist(), items.capacity + 1
    if len(weights) * columns > MOST_CELLS:
        raise UsageError(
            f"dp would need a table of {len(weights):,} items by {columns:,} columns, over its "
            f"limit of 2**30 cells (1 GiB). Use solver='{HIRSCHBERG}': Hirschberg's method "
            "finds the same optimum without the table."
        )
    best = np.zeros(columns)
    taken = np.zeros((len(weights), columns), bool)
    for index, weight in enumerate(weights):
        if weight < columns:
            with_item = best[: columns - weight] + items.values[index]
            np.greater(with_item, best[weight:], out=taken[index, weight:])
            np.maximum(best[weight:], with_item, out=best[weight:])

    chosen, room = [], items.capacity
    for index in reversed(range(len(weights))):
        if taken[index, room]:
            chosen.append(index)
            room -= weights[index]
    return chosen
