"""The frontier's set-ups by name, and how two of them compare."""

from typing import Any

import numpy as np

PLAIN, CHECKPOINT = "plain", "checkpoint"
BUDGET_ONE, LOWEST = "ours, budget 1", "ours, lowest"
HALF, AS_CHECKPOINT = "ours, half", "ours, as checkpoint"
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


def ours(model: Model) -> Model:
    return {name: setup for name, setup in model.items() if name.startswith("ours")}


def pytorchs(model: Model) -> Model:
    return {name: setup for name, setup in model.items() if name.startswith("torch")}


def in_order(models: dict[str, Model]) -> dict[str, Model]:
    """Built-in models first, under names that fit a table."""
    names = sorted(models, key=lambda name: (name.startswith("hf:"), name))
    return {name.rpartition("/")[2]: models[name] for name in names}
