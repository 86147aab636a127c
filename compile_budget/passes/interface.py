"""Define the types that all rewrites of the joint graph share."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from torch import fx

from compile_budget.capture.joint import Joint


class Phase(Enum):
    """The point in a compile at which a rewrite runs."""

    TRACED = auto()  # edits the graph as it was traced
    VARIANT = auto()  # returns a copy, which is planned beside the graph
    PREPARED = auto()  # marks nodes of each graph that is about to be planned


class LeftWhole(NamedTuple):
    """A wide tensor that could not be split into tiles, with the reason and the op to blame."""

    node: fx.Node
    bytes: int
    reason: str
    culprit: fx.Node | None


@dataclass(frozen=True)
class Context:
    """What a rewrite is told besides the graph."""

    fuses: bool  # whether the compiler fuses ops, as Inductor does
    # Only a variant needs these.
    joint: Joint | None = None
    least_bytes: int = 0  # the size from which a tensor is worth another variant
    settings: str = ""  # the compiler's settings
    left_whole: dict[str, LeftWhole] = field(default_factory=dict)  # Tiling fills this in.


class Declined(Exception):
    """Raised by a rewrite that does not apply, before it changes the graph.

    The message is the reason, for the log.
    """


# Preconditions, by the reason for declining if one fails.
Needs = Mapping[str, Callable[[fx.Graph, Context], bool]]


class Rewrite(NamedTuple):
    """An optional edit of the joint graph, with its name in the log and its preconditions."""

    name: str
    phase: Phase
    # It returns the graph and the number of places that it changed, or raises `Declined`.
    apply: Callable[[fx.Graph, Context], tuple[fx.Graph, int]]
    needs: Needs
