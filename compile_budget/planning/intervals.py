"""From the allocator's readings during one step to what the step needs under any plans."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from compile_budget.planning.footprint import Footprint

Integers = NDArray[np.int64]
KEPT, FORWARD, BACKWARD = range(3)


@dataclass(frozen=True)
class Intervals:
    """The step cut at every start and end of a graph's forward or backward.

    In interval `s` the step needs `base[s]` bytes of its own, and `uses[s, g, part]` times each
    part of graph `g`'s footprint.
    """

    base: Integers
    uses: Integers

    def needs(self, footprints: Sequence[Footprint] | Integers) -> Integers:
        return self.base + np.tensordot(self.uses, np.array(footprints, np.int64))

    def peak(self, footprints: Sequence[Footprint] | Integers) -> int:
        return int(self.needs(footprints).max())


class Event(Enum):
    FORWARD = auto()
    BACKWARD = auto()
    RETAINED_BACKWARD = auto()  # under retain_graph, which frees nothing that was saved
    KEPT = auto()  # a forward returned, and a backward may follow
    RETURNED = auto()
    RELEASED = auto()  # what a call saved has been freed
    COMPILE = auto()
    COMPILED = auto()
    OPTIMIZER = auto()
    OPTIMIZED = auto()
    END = auto()


class Mark(NamedTuple):
    event: Event
    graph: int
    call: int


class _Running(NamedTuple):
    graph: int
    part: int
    base: int  # the step's own bytes when it began


def intervals_of(
    marks: Sequence[Mark], readings: Sequence[tuple[int, int]], used: Sequence[Footprint]
) -> Intervals:
    """A reading is the peak since the mark before, and the level. `used` is by the graphs."""
    footprints = np.array(used, np.int64)
    waiting: dict[int, int] = {}  # call -> graph
    stack: list[_Running] = []
    bases: dict[bytes, int] = {}
    zero = level_before = 0  # `zero` is the level that the step's bytes are counted from
    compiling, previous = False, None

    def uses_now() -> Integers:
        uses = np.zeros_like(footprints)
        uses[:, KEPT] = np.bincount(np.array([*waiting.values()], int), minlength=len(used))
        return uses

    for (event, graph, call), (peak, level) in zip(marks, readings, strict=True):
        if event is Event.OPTIMIZED and previous is Event.OPTIMIZER:
            zero += max(level - level_before, 0)
        elif not compiling:
            uses = uses_now()
            if stack:
                uses[stack[-1].graph, stack[-1].part] += 1
            # Inside a graph, this catches what the simulator cannot see.
            base = peak - zero - int((uses * footprints).sum())
            base = max(base, stack[-1].base) if stack else base
            bases[uses.tobytes()] = max(base, bases.get(uses.tobytes(), base))

        # Freeing what an earlier step left, such as its gradients, makes no room for this one.
        zero = min(zero, level)
        if event in (Event.KEPT, Event.RETURNED):
            stack.pop()
        if event is Event.KEPT:
            waiting[call] = graph
        elif event is Event.RELEASED:
            waiting.pop(call, None)
        elif event in (Event.FORWARD, Event.BACKWARD, Event.RETAINED_BACKWARD):
            own = level - zero - int((uses_now() * footprints).sum())
            stack.append(_Running(graph, FORWARD if event is Event.FORWARD else BACKWARD, own))
            if event is Event.BACKWARD:
                waiting.pop(call, None)  # Its backward's footprint includes what it kept.
        if event in (Event.COMPILE, Event.COMPILED):
            compiling = event is Event.COMPILE
        else:
            previous = event
        level_before = level

    uses = np.array([np.frombuffer(key, np.int64) for key in bases]).reshape(-1, *footprints.shape)
    return Intervals(np.array([*bases.values()], np.int64), uses)


def most_live(marks: Sequence[Mark], graph: int) -> int:
    """How many calls of the graph wait for their backward at once."""
    live = most = 0
    for mark in marks:
        if mark.graph == graph:
            live += (mark.event is Event.KEPT) - (mark.event is Event.RELEASED)
            most = max(most, live)
    return most
