"""Predict the memory that lies outside the calls at any batch size, from measured micro-batches."""

from __future__ import annotations

import copy
from bisect import bisect_left
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from compile_budget.step.choose import Outside
from compile_budget.step.readings import CallReadings

# A size is measured again once it is this many times larger, or smaller, than the measured ones.
# The first is tight, as an estimate for a larger size is a guess. One for a smaller size only
# wastes room.
_MOST_GROWTH, _MOST_SHRINKAGE = 1.1, 2.0
# Two sizes that are closer than this would give a slope that is mostly noise.
_LEAST_SLOPE_SIZE_RATIO = 1.2
Bytes = tuple[int, ...]


class Curve:
    """Several byte counts as a function of size, measured at some sizes and estimated at others."""

    def __init__(self) -> None:
        self._sizes: list[int] = []
        self._points: list[Bytes] = []
        self.is_provisional = False

    def __bool__(self) -> bool:
        return bool(self._sizes)

    def add(self, size: int, point: Sequence[int], is_provisional: bool = False) -> None:
        """Add a measurement. At a size that already has one, keep the higher of each count.

        Provisional points count only until there is one that is not.
        """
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
        is_near = any(each / _MOST_SHRINKAGE <= size <= each * _MOST_GROWTH for each in self._sizes)
        return is_near and not self.is_provisional

    def most(self, size: int) -> Bytes:
        """Return an upper estimate of the counts at this size.

        Between two measured sizes a straight line errs high, as memory is convex in size.
        """
        sizes, points = self._sizes, self._points
        place = bisect_left(sizes, size)
        if place == len(sizes):
            return self._extrapolated(size)
        if place == 0 or sizes[place] == size:
            ratio = size / sizes[place]
            return tuple([x if x > 0 else int(x * ratio) for x in points[place]])
        way = (size - sizes[place - 1]) / (sizes[place] - sizes[place - 1])
        pairs = zip(points[place - 1], points[place], strict=True)
        return tuple([int(low + way * (high - low)) for low, high in pairs])

    def least(self, size: int) -> Bytes:
        """Return a lower estimate of the counts, so that no batch is refused for a guess."""
        if self.is_provisional:
            return (0,) * len(self._points[0])
        place = min(range(len(self._sizes)), key=lambda place: abs(self._sizes[place] - size))
        ratio, point = size / self._sizes[place], self._points[place]
        if ratio > 1 and place == len(self._sizes) - 1 and (slopes := self._slopes()):
            # A rise out of proportion to a smaller size may be an allocation that happens once.
            firsts = (max(x, 0) / self._sizes[0] for x in self._points[0])
            more = (
                min(pair) * (size - self._sizes[-1]) for pair in zip(slopes, firsts, strict=True)
            )
            return tuple(
                int(x + y if x > 0 else x * ratio) for x, y in zip(point, more, strict=True)
            )
        return tuple(int(min(x, x * ratio)) for x in point)

    def _slopes(self) -> list[float] | None:
        """Return each count's slope at the largest size, or None if the sizes are too close."""
        place = bisect_left(self._sizes, self._sizes[-1] / _LEAST_SLOPE_SIZE_RATIO) - 1
        if place < 0:
            return None
        pairs = zip(self._points[place], self._points[-1], strict=True)
        return [max(high - low, 0) / (self._sizes[-1] - self._sizes[place]) for low, high in pairs]

    def _extrapolated(self, size: int) -> Bytes:
        growth, last = size / self._sizes[-1], self._points[-1]
        if (slopes := self._slopes()) is None:
            return tuple([int(x * growth) if x > 0 else x for x in last])
        # The slope is raised, by up to twice, as the count may grow with the square of the size.
        further = (size - self._sizes[-1]) * min(growth, 2)
        return tuple([int(x + slope * further) for x, slope in zip(last, slopes, strict=True)])


class OutsideMemory(NamedTuple):
    """What the code outside the calls allocates and does around one call."""

    outside: Outside
    gradients: int  # bytes allocated from the start of the next call's backward to that of this one
    is_retained: bool = False
    frees_gradients: bool = False  # The caller frees them as the call's stages hand them over.


@dataclass
class _Sample:
    """All measurements under one key of a `MemoryModel`."""

    outside: Curve = field(default_factory=Curve)
    gradients: int = 0
    is_retained: bool = False
    frees_gradients: bool = False


class MemoryModel:
    """The measured memory outside one model's calls, either with or without earlier gradients.

    What follows a call depends on what is called next, so each record is for two neighbouring
    calls. It is stored under several keys, from their exact sites to their kinds, which stand in
    for a pair that has not been measured.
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
        """Record under each key what was measured around a call of this size.

        `handed` is the number of bytes of the call's output that the next call takes.
        """
        for key in keys:
            record = self._records.setdefault(key, _Sample())
            record.outside.add(size, (*found.outside, handed), is_provisional)
            record.gradients = max(record.gradients, new_gradients)
            record.is_retained |= found.is_retained
            record.frees_gradients |= frees_gradients

    def joined(self, others: Iterable[MemoryModel]) -> MemoryModel:
        """Return a copy that also has the others' measurements of the same calls at other sizes."""
        result = copy.deepcopy(self)
        for key, record in (each for other in others for each in other._records.items()):
            if key in result._records:
                result._records[key].outside.extend(record.outside)
        return result

    def around(
        self, keys: Sequence[Hashable], size: int, is_lower_bound: bool, handed: int = 0
    ) -> OutsideMemory | None:
        """Return the most memory that may lie around a call, or with `is_lower_bound` the least.

        The first of the keys that has been measured is used. Return None if none has.
        """
        for key in keys:
            if record := self._records.get(key):
                curve = record.outside.least if is_lower_bound else record.outside.most
                held, *others, expected = curve(size)
                # A smaller batch is granted all that was measured. For the output that the next
                # call takes, that error would add up over the calls, and its true size is known.
                held -= max(expected - handed, 0) * bool(handed)
                facts = record.gradients, record.is_retained, record.frees_gradients
                return OutsideMemory(Outside(held, *others), *facts)
        return None
