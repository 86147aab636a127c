"""Solve a knapsack greedily, by taking items in order of value per unit of weight."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from compile_budget.knapsack.items import Items


def greedy(items: Items, already: Sequence[int] = ()) -> list[int]:
    """Return the sorted indices of the items in `already` and of those that fit besides."""
    weights = items.weights.tolist()
    chosen = set(already)
    room = items.capacity - sum(weights[index] for index in chosen)
    for index in np.argsort(-items.values / items.weights, kind="stable").tolist():
        if weights[index] <= room and index not in chosen:
            chosen.add(index)
            room -= weights[index]
    return sorted(chosen)
