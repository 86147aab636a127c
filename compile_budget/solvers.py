"""The names of the solvers."""

from __future__ import annotations

from collections.abc import Sequence

from compile_budget.errors import UsageError

PEAK = "peak"
TORCH_PREFIX = "torch:"
HIRSCHBERG = "dp_knapsack_sliding_hirschberg"
OWN_KNAPSACKS = ("greedy", "dp", HIRSCHBERG, "ilp")
KNAPSACKS = (*OWN_KNAPSACKS, *(TORCH_PREFIX + name for name in OWN_KNAPSACKS))
SOLVERS = (PEAK, *KNAPSACKS)
_ALIASES = {"hirschberg": HIRSCHBERG, "torch:hirschberg": TORCH_PREFIX + HIRSCHBERG}


def canonical_solver(name: object, choices: Sequence[str] = SOLVERS) -> str:
    if isinstance(name, str) and _ALIASES.get(name, name) in choices:
        return _ALIASES.get(name, name)
    raise UsageError(
        f"Unknown solver {name!r}. Choose from: {', '.join(choices)}. "
        f"'hirschberg' is short for {HIRSCHBERG}."
    )
