"""The frontier's set-ups by name, and how two of them compare."""

from typing import Any

import numpy as np

PLAIN, PLAIN_AGAIN = "plain", "plain, again"
CHECKPOINT, EAGER_CHECKPOINT = "checkpoint", "eager checkpoint"
BUDGET_ONE, LOWEST = "ours, budget 1", "ours, lowest"
HALF, THREE_TENTHS, AS_CHECKPOINT = "ours, half", "ours, 0.3", "ours, as checkpoint"
# A run in which the same code differs from itself by more than this publishes no time.
MOST_NOISE = 0.03
Setup = dict[str, Any]
Model = dict[str, Setup]


def seconds(setup: Setup) -> np.ndarray:
    return np.array(setup["seconds"].split(), float)


def quartiles(setup: Setup, against: Setup) -> tuple[float, float, float]:
    """Of the paired time ratios."""
    low, median, high = np.percentile(seconds(setup) / seconds(against), [25, 50, 75])
    return low, median, high


def ratio(setup: Setup, against: Setup) -> float:
    return quartiles(setup, against)[1]


def is_steady(against_itself: float) -> bool:
    return abs(against_itself - 1) <= MOST_NOISE


def is_timed(model: Model) -> bool:
    again = model.get(PLAIN_AGAIN)
    return again is not None and is_steady(ratio(again, model[PLAIN]))


def ours(model: Model) -> Model:
    return {name: setup for name, setup in model.items() if name.startswith("ours")}


def pytorchs(model: Model) -> Model:
    return {name: setup for name, setup in model.items() if name.startswith("torch")}


def in_order(models: dict[str, Model]) -> dict[str, Model]:
    """Built-in models first, under names that fit a table."""
    names = sorted(models, key=lambda name: (name.startswith("hf:"), name))
    return {name.rpartition("/")[2]: models[name] for name in names}
