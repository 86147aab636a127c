"""From the allocator's readings during one step to what the step needs under any plans."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from compile_budget.planning.footprint import Footprint

Integers = NDArray[np.int64]
KEPT, FORWARD, BACKWARD, HANDING = range(4)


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
    UPDATED = auto()  # an optimizer's step ended inside a backward, so its temporaries count
    PAUSED = auto()  # a stage of a backward handed its gradients over
    RESUMED = auto()
    END = auto()


class Mark(NamedTuple):
    event: Event
    graph: int
    call: int


class _Running(NamedTuple):
    graph: int
    part: int
    base: int  # the step's own bytes when it began


class Pause(NamedTuple):
    """What autograd and the hooks did with a stage's gradients, an optimizer's new state aside."""

    freed: int
    scratch: int


def pauses_of(marks: Sequence[Mark], readings: Sequence[tuple[int, int]]) -> dict[int, Pause]:
    """By the index of the mark with which each began."""
    pauses = {}
    start = first = most = state = before = 0
    for index, (mark, (peak, level)) in enumerate(zip(marks, readings, strict=True)):
        state += max(level - before, 0) * (mark.event is Event.UPDATED)
        most, before = max(most, peak - state), level
        if mark.event is Event.PAUSED:
            start, first, most, state = index, level, level, 0
        elif mark.event is Event.RESUMED:
            pauses[start] = Pause(first + state - level, most - first)
    return pauses


def intervals_of(
    marks: Sequence[Mark],
    readings: Sequence[tuple[int, int]],
    used: Sequence[Footprint],
    backwards: Mapping[int, tuple[int, int]],
    lowest_level: int = 0,
) -> Intervals:
    """A reading is the peak since the mark before, and the level. `used` is by the graphs.

    `backwards` has, by the index of a staged one's mark, the part of the footprint that it takes,
    and the bytes that its hand-overs take beyond that. Frees count down to `lowest_level`.
    """
    footprints = np.array(used, np.int64)
    waiting: dict[int, int] = {}  # call -> graph
    stack: list[_Running] = []
    bases: dict[bytes, int] = {}
    zero = level_before = 0  # `zero` is the level that the step's bytes are counted from
    compiling, is_paused, previous = False, False, None

    def uses_now() -> Integers:
        uses = np.zeros_like(footprints)
        uses[:, KEPT] = np.bincount(np.array([*waiting.values()], int), minlength=len(used))
        return uses

    for index, ((event, graph, call), (peak, level)) in enumerate(
        zip(marks, readings, strict=True)
    ):
        is_a_step = event in (Event.OPTIMIZED, Event.UPDATED) and previous is Event.OPTIMIZER
        zero += max(level - level_before, 0) * is_a_step
        if not (compiling or is_paused or (is_a_step and event is Event.OPTIMIZED)):
            uses = uses_now()
            if stack:
                uses[stack[-1].graph, stack[-1].part] += 1
            # Inside a graph, this catches what the simulator cannot see.
            base = peak - zero - int((uses * footprints).sum())
            base = max(base, stack[-1].base) if stack else base
            bases[uses.tobytes()] = max(base, bases.get(uses.tobytes(), base))

        # Freeing what an earlier step left, such as its gradients, makes no room for this one.
        zero = min(zero, level - lowest_level)
        if event in (Event.KEPT, Event.RETURNED):
            stack.pop()
        if event is Event.KEPT:
            waiting[call] = graph
        elif event is Event.RELEASED:
            waiting.pop(call, None)
        elif event in (Event.FORWARD, Event.BACKWARD, Event.RETAINED_BACKWARD):
            own = level - zero - int((uses_now() * footprints).sum())
            part, extra = backwards.get(index, (FORWARD if event is Event.FORWARD else BACKWARD, 0))
            stack.append(_Running(graph, part, own + extra))
            if event is Event.BACKWARD:
                waiting.pop(call, None)  # Its backward's footprint includes what it kept.
        if event in (Event.PAUSED, Event.RESUMED, Event.RETURNED):
            is_paused = event is Event.PAUSED
        if event in (Event.COMPILE, Event.COMPILED):
            compiling = event is Event.COMPILE
        else:
            previous = event
        level_before = level

    uses = np.array([np.frombuffer(key, np.int64) for key in bases]).reshape(-1, *footprints.shape)
    return Intervals(np.array([*bases.values()], np.int64), uses)


def after_backwards(marks: Sequence[Mark]) -> Iterator[bool]:
    """For each mark, whether a backward had just returned when the time up to it began."""
    turned, is_after = set(), False
    for event, _, call in marks:
        yield is_after
        if event in (Event.BACKWARD, Event.RETAINED_BACKWARD):
            turned.add(call)
        if event is not Event.RELEASED:
            is_after = event is Event.RETURNED and call in turned


def most_live(marks: Sequence[Mark], graph: int) -> int:
    """How many calls of the graph wait for their backward at once."""
    live = most = 0
    for mark in marks:
        if mark.graph == graph:
            live += (mark.event is Event.KEPT) - (mark.event is Event.RELEASED)
            most = max(most, live)
    return most
