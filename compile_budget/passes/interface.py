"""What every rewrite of the joint graph is."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from enum import Enum, auto
from typing import NamedTuple

from torch import fx

from compile_budget.capture.joint import Joint


class Phase(Enum):
    TRACED = auto()  # edits the graph as it was traced
    VARIANT = auto()  # makes a copy, which is planned beside the graph
    FURTHER_VARIANT = auto()  # another copy, if there was a first
    PREPARED = auto()  # marks nodes of each graph that is about to be planned


class Context(NamedTuple):
    fuses: bool
    # Only a variant needs these.
    joint: Joint | None = None
    returns_a_loss: bool = False
    least_bytes: int = 0  # the size from which a tensor is worth another variant


class Declined(Exception):
    """Raised before the graph is changed. The message is the reason, for the log."""


# Preconditions, by the reason for declining if one fails.
Needs = Mapping[str, Callable[[fx.Graph, Context], bool]]


class Rewrite(NamedTuple):
    name: str
    phase: Phase
    apply: Callable[[fx.Graph, Context], tuple[fx.Graph, int]]  # and its places, or chunks
    needs: Needs
