"""Solve a knapsack with the named solver, never exceeding the capacity.

This module does what all solvers share: it settles trivial items and scales the weights down.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from compile_budget.config.options import HIRSCHBERG, OWN_KNAPSACKS, canonical_solver
from compile_budget.knapsack.dp import dp
from compile_budget.knapsack.greedy import greedy
from compile_budget.knapsack.hirschberg import hirschberg
from compile_budget.knapsack.ilp import ilp
from compile_budget.knapsack.items import Items, checked

# A larger capacity is rounded to a grid of this many steps for dynamic programming. A finer grid
# would be more exact, but time and memory grow with it.
MOST_COLUMNS = 1 << 20


@dataclass(frozen=True)
class KnapsackSolution:
    """The indices of the items that a solver chose."""

    chosen: list[int]
    approximate: bool  # weights were rounded up to a grid, or a search was cut short


def _on_grid(method: Callable[[Items], list[int]]) -> Callable[[Items], tuple[list[int], bool]]:
    """Wrap a dynamic program so that it runs on at most `MOST_COLUMNS` steps of capacity."""

    def solver(items: Items) -> tuple[list[int], bool]:
        unit = -(-items.capacity // MOST_COLUMNS)
        # Rounding weights up and the capacity down can only leave room unused.
        grid = Items(-(-items.weights // unit), items.values, items.capacity // unit)
        chosen = method(grid)
        if unit > 1:
            chosen = max(chosen, greedy(items), key=lambda picks: items.values[picks].sum())
        return chosen, unit > 1

    return solver


_SOLVERS: dict[str, Callable[[Items], tuple[list[int], bool]]] = {
    "greedy": lambda items: (greedy(items), False),
    "dp": _on_grid(dp),
    HIRSCHBERG: _on_grid(hirschberg),
    "ilp": ilp,
}


def solve(
    weights: Iterable[int], values: Iterable[float], capacity: int, solver: str
) -> KnapsackSolution:
    """Return the items of the highest total value that `solver` finds within the capacity.

    No item of positive value that still fits is left out. Invalid input raises `UsageError`.
    """
    method = _SOLVERS[canonical_solver(solver, OWN_KNAPSACKS)]
    items = checked(weights, values, capacity)
    useful = (items.values > 0) & (items.weights <= items.capacity)
    contested = np.flatnonzero(useful & (items.weights > 0))
    if items.weights[contested].sum() <= items.capacity:
        return KnapsackSolution(np.flatnonzero(useful).tolist(), approximate=False)

    unit = int(np.gcd.reduce(items.weights[contested]))
    reduced = Items(
        items.weights[contested] // unit, items.values[contested], items.capacity // unit
    )
    picks, approximate = method(reduced)
    # Rounding and tolerances can leave out an item that still fits.
    chosen = contested[greedy(reduced, already=picks)].tolist()
    chosen += np.flatnonzero(useful & (items.weights == 0)).tolist()
    return KnapsackSolution(sorted(chosen), approximate)
