"""What measured laps say of later ones.

A lap is one micro-batch, from its first compiled call to the end of its backward. Sizes are in
elements of a graph's inputs, and bytes are on top of what stays on the device between steps.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from compile_budget.planning.intervals import Integers, Intervals

# A lap is measured again once it is this much larger, or smaller, than the nearest measured one.
_LARGER, _SMALLER = 1.1, 2.0
# Two laps that are closer than this give no slope.
_APART = 1.2


class Point(NamedTuple):
    """One measured lap. Bytes are for each interval."""

    elements: Mapping[str, int]  # by graph
    gradients: Integers
    outside: Integers  # what else is allocated beside our graphs
    is_firm: bool  # A card's first run of some code also tunes its kernels.
    is_guess: bool = False


@dataclass
class Pattern:
    """Laps that call the same graphs in the same order. Their first graph's size stands for all."""

    graphs: Sequence[str]
    kind: int  # by the gradients that they start with
    uses: Integers
    most_live: Mapping[str, int]
    backwards: Sequence[tuple[int, int]]  # in order, as `intervals_of` takes them
    # By interval, whether autograd holds a backward's gradients then. How many is up to the plan.
    is_settling: NDArray[np.bool_]
    points: list[Point] = field(default_factory=list)  # the smallest first

    def size_of(self, point: Point) -> int:
        return point.elements[self.graphs[0]]

    def add(self, point: Point) -> None:
        size = self.size_of(point)
        if point.is_guess and self.points:
            return
        others = [x for x in self.points if x.is_firm or self.size_of(x) > size * _LARGER]
        others = [x for x in others if not x.is_guess]
        same = [x for x in others if self.size_of(x) == size]
        for earlier in same if point.is_firm else ():
            point = point._replace(outside=np.maximum(point.outside, earlier.outside))
        if point.is_firm or not same:
            others = [*(x for x in others if self.size_of(x) != size), point]
        self.points = sorted(others, key=self.size_of)

    def was_measured_near(self, size: int) -> bool:
        sizes = (self.size_of(point) for point in self.points if point.is_firm)
        return any(each / _SMALLER <= size <= each * _LARGER for each in sizes)

    def most_beside(self, size: float) -> Integers:
        """Between two measured sizes a straight line errs high, as memory is convex in size."""
        above = next((x for x in self.points if self.size_of(x) >= size), None)
        if above is None:
            return self.points[-1].gradients + self._beyond(size).astype(np.int64)
        below = next((x for x in reversed(self.points) if self.size_of(x) < size), None)
        if below is None:
            return above.gradients + above.outside
        way = (size - self.size_of(below)) / (self.size_of(above) - self.size_of(below))
        between = below.outside + way * (above.outside - below.outside)
        return above.gradients + np.maximum(between, below.outside).astype(np.int64)

    def least_beside(self, size: float) -> tuple[Integers, Integers]:
        """The gradients, and what is sure to lie outside."""
        point = min(self.points, key=lambda point: abs(self.size_of(point) - size))
        outside = point.outside * min(size / self.size_of(point), 1) * point.is_firm
        if size > self.size_of(self.points[-1]) and (slope := self._slope()) is not None:
            # A rise out of proportion to a smaller lap may be something that is made only once.
            shares = [x.outside / self.size_of(x) for x in self.points if x.is_firm]
            slope = np.min([slope, *shares], axis=0) * ~self.is_settling
            outside = outside + slope * (size - self.size_of(point)) * point.is_firm
        return point.gradients, outside.astype(np.int64)

    def _slope(self) -> np.ndarray | None:
        """At the largest size."""
        last = self.points[-1]
        apart = [x for x in self.points if self.size_of(x) * _APART <= self.size_of(last)]
        if not (apart and apart[-1].is_firm):
            return None
        rise = (last.outside - apart[-1].outside).clip(min=0)
        return rise / (self.size_of(last) - self.size_of(apart[-1]))

    def _beyond(self, size: float) -> np.ndarray:
        last = self.points[-1]
        growth = size / self.size_of(last)
        if last.is_guess or (slope := self._slope()) is None:
            return last.outside * (1 if last.is_guess else growth)
        # Times the growth, as the rise may be a square's.
        return last.outside + slope * (size - self.size_of(last)) * min(growth, 2)


def stacked(patterns: Sequence[Pattern], graphs: Sequence[str], size: float) -> Intervals:
    """Plans must meet the limit in each of these kinds of lap."""
    uses = []
    for pattern in patterns:
        uses.append(np.zeros((len(pattern.uses), len(graphs), pattern.uses.shape[2]), np.int64))
        uses[-1][:, [graphs.index(graph) for graph in pattern.graphs]] = pattern.uses
    bases = [pattern.most_beside(size) for pattern in patterns]
    return Intervals(np.concatenate(bases), np.concatenate(uses))
