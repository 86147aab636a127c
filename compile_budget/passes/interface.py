"""What every rewrite of the joint graph is."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from torch import fx

from compile_budget.capture.joint import Joint


class Phase(Enum):
    TRACED = auto()  # edits the graph as it was traced
    VARIANT = auto()  # makes a copy, which is planned beside the graph
    PREPARED = auto()  # marks nodes of each graph that is about to be planned


class LeftWhole(NamedTuple):
    """A wide tensor that no tiles can spare."""

    node: fx.Node
    bytes: int
    reason: str
    culprit: fx.Node | None


@dataclass(frozen=True)
class Context:
    fuses: bool
    # Only a variant needs these.
    joint: Joint | None = None
    least_bytes: int = 0  # the size from which a tensor is worth another variant
    settings: str = ""  # of the compiler
    left_whole: dict[str, LeftWhole] = field(default_factory=dict)  # It is filled in.


class Declined(Exception):
    """Raised before the graph is changed. The message is the reason, for the log."""


# Preconditions, by the reason for declining if one fails.
Needs = Mapping[str, Callable[[fx.Graph, Context], bool]]


class Rewrite(NamedTuple):
    name: str
    phase: Phase
    apply: Callable[[fx.Graph, Context], tuple[fx.Graph, int]]  # and its places
    needs: Needs
