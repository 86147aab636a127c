"""Validate the weights, values and capacity of a knapsack problem."""

from __future__ import annotations

import numbers
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from compile_budget.errors import UsageError

Weights = NDArray[np.int64]
Values = NDArray[np.float64]
# The weights may add up to this much, so that their sums cannot overflow int64.
MOST_WEIGHT = 1 << 62


@dataclass(frozen=True)
class Items:
    """A knapsack problem: a weight and a value for each item, and the capacity."""

    weights: Weights
    values: Values
    capacity: int


def _whole(what: str, number: Any) -> int:
    if isinstance(number, numbers.Integral) and int(number) >= 0:
        return int(number)
    raise UsageError(
        f"{what} must be a whole number of 0 or more, got {number!r}. "
        "Scale fractions to a unit such as bytes."
    )


def checked(weights: Iterable[int], values: Iterable[float], capacity: int) -> Items:
    """Return the problem as `Items`, with its capacity capped at the total weight.

    Raise `UsageError` unless weights and capacity are whole numbers, values are finite, and none is
    negative.
    """
    for name, given in (("weights", weights), ("values", values)):
        if not isinstance(given, Iterable) or getattr(given, "ndim", 1) == 0:
            raise UsageError(f"{name} must be a list with a number for each item, got {given!r}.")
    sizes = [_whole("Each weight", weight) for weight in weights]
    worths: list[Any] = list(values)
    if len(sizes) != len(worths):
        raise UsageError(
            f"Got {len(sizes)} weights and {len(worths)} values. Give one of each per item."
        )
    for worth in worths:
        is_number = isinstance(worth, numbers.Real)
        if not (is_number and 0 <= worth <= sys.float_info.max):
            raise UsageError(f"Each value must be a finite number of 0 or more, got {worth!r}.")
    if sum(sizes) > MOST_WEIGHT:
        raise UsageError("The weights add up to more than 2**62. Use a larger unit.")
    capacity = min(_whole("The capacity", capacity), sum(sizes))
    return Items(np.array(sizes, np.int64), np.array(worths, np.float64), capacity)
