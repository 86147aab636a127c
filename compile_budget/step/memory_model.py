"""What measured micro-batches say of the memory that lies outside the calls, at any size."""

from __future__ import annotations

import copy
from bisect import bisect_left
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from compile_budget.step.choose import Outside
from compile_budget.step.readings import CallReadings

# A size is measured again beyond these factors. An estimate for a larger size is a guess, while
# one for a smaller size only wastes room.
_LARGER, _SMALLER = 1.1, 2.0
# Two sizes that are closer than this would give a slope that is mostly noise.
_APART = 1.2
Bytes = tuple[int, ...]


class Curve:
    """Several figures in bytes, measured at some sizes and estimated at the others."""

    def __init__(self) -> None:
        self._sizes: list[int] = []
        self._points: list[Bytes] = []
        self.is_provisional = False

    def __bool__(self) -> bool:
        return bool(self._sizes)

    def add(self, size: int, point: Sequence[int], is_provisional: bool = False) -> None:
        """A provisional point counts only until there is another."""
        if is_provisional and self and not self.is_provisional:
            return
        if self.is_provisional and not is_provisional:
            self._sizes, self._points = [], []
        self.is_provisional, place = is_provisional, bisect_left(self._sizes, size)
        if self._sizes[place : place + 1] == [size]:
            self._points[place] = tuple(map(max, self._points[place], point))
        else:
            self._sizes.insert(place, size)
            self._points.insert(place, tuple(point))

    def extend(self, other: Curve) -> None:
        for size, point in zip(other._sizes, other._points, strict=True):
            self.add(size, point)

    def is_measured_near(self, size: int) -> bool:
        is_near = any(each / _SMALLER <= size <= each * _LARGER for each in self._sizes)
        return is_near and not self.is_provisional

    def most(self, size: int) -> Bytes:
        """Between two measured sizes a straight line errs high, as memory is convex in size."""
        sizes, points = self._sizes, self._points
        place = bisect_left(sizes, size)
        if place == len(sizes):
            return self._beyond(size)
        if place == 0 or sizes[place] == size:
            ratio = size / sizes[place]
            return tuple([x if x > 0 else int(x * ratio) for x in points[place]])
        way = (size - sizes[place - 1]) / (sizes[place] - sizes[place - 1])
        pairs = zip(points[place - 1], points[place], strict=True)
        return tuple([int(low + way * (high - low)) for low, high in pairs])

    def least(self, size: int) -> Bytes:
        """Return what is sure to be needed, so that no batch is refused for a guess."""
        if self.is_provisional:
            return (0,) * len(self._points[0])
        place = min(range(len(self._sizes)), key=lambda place: abs(self._sizes[place] - size))
        ratio, point = size / self._sizes[place], self._points[place]
        if ratio > 1 and place == len(self._sizes) - 1 and (slopes := self._slopes()):
            # A rise out of proportion to a smaller size may be something that is made only once.
            firsts = (max(x, 0) / self._sizes[0] for x in self._points[0])
            more = (
                min(pair) * (size - self._sizes[-1]) for pair in zip(slopes, firsts, strict=True)
            )
            return tuple(
                int(x + y if x > 0 else x * ratio) for x, y in zip(point, more, strict=True)
            )
        return tuple(int(min(x, x * ratio)) for x in point)

    def _slopes(self) -> list[float] | None:
        """At the largest size."""
        place = bisect_left(self._sizes, self._sizes[-1] / _APART) - 1
        if place < 0:
            return None
        pairs = zip(self._points[place], self._points[-1], strict=True)
        return [max(high - low, 0) / (self._sizes[-1] - self._sizes[place]) for low, high in pairs]

    def _beyond(self, size: int) -> Bytes:
        growth, last = size / self._sizes[-1], self._points[-1]
        if (slopes := self._slopes()) is None:
            return tuple([int(x * growth) if x > 0 else x for x in last])
        # The slope is raised, as the rise may be a square's.
        further = (size - self._sizes[-1]) * min(growth, 2)
        return tuple([int(x + slope * further) for x, slope in zip(last, slopes, strict=True)])


class OutsideMemory(NamedTuple):
    outside: Outside
    gradients: int  # that are made between the next call's backward and the start of this one's
    is_retained: bool = False
    frees_gradients: bool = False  # The caller frees them as the call's stages hand them over.


@dataclass
class _Sample:
    outside: Curve = field(default_factory=Curve)
    gradients: int = 0
    is_retained: bool = False
    frees_gradients: bool = False


class MemoryModel:
    """It is for one model and one state of its gradients: accumulating, or not.

    What follows a call depends on what is called next, so each record is of two neighbours. It is
    kept under several keys, from the exact ones to their kinds, which stand in for a pair that
    has not been measured.
    """

    def __init__(self) -> None:
        self._records: dict[Hashable, _Sample] = {}
        self._batches = Curve()  # It holds no figures, only the sizes that were measured.

    def __bool__(self) -> bool:
        return bool(self._batches)

    def is_measured_near(self, size: int) -> bool:
        return self._batches.is_measured_near(size)

    def note_a_batch(self, size: int, is_provisional: bool) -> None:
        self._batches.add(size, (), is_provisional)

    def learn(
        self,
        keys: Sequence[Hashable],
        size: int,
        found: CallReadings,
        new_gradients: int,
        frees_gradients: bool,
        is_provisional: bool,
        handed: int = 0,
    ) -> None:
        """`handed` is the part of the call's output that the next call takes."""
        for key in keys:
            record = self._records.setdefault(key, _Sample())
            record.outside.add(size, (*found.outside, handed), is_provisional)
            record.gradients = max(record.gradients, new_gradients)
            record.is_retained |= found.is_retained
            record.frees_gradients |= frees_gradients

    def joined(self, others: Iterable[MemoryModel]) -> MemoryModel:
        """Return one that also has what these have learnt of the same calls at other sizes."""
        result = copy.deepcopy(self)
        for key, record in (each for other in others for each in other._records.items()):
            if key in result._records:
                result._records[key].outside.extend(record.outside)
        return result

    def around(
        self, keys: Sequence[Hashable], size: int, is_sure: bool, handed: int = 0
    ) -> OutsideMemory | None:
        """Return the most that may lie around a call, or with `is_sure` the least."""
        for key in keys:
            if record := self._records.get(key):
                curve = record.outside.least if is_sure else record.outside.most
                held, *others, expected = curve(size)
                # A smaller batch is granted all that was measured. Of what is handed on that would
                # add up over the calls, and its true size is known.
                held -= max(expected - handed, 0) * bool(handed)
                facts = record.gradients, record.is_retained, record.frees_gradients
                return OutsideMemory(Outside(held, *others), *facts)
        return None
