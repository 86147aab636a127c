"""Ready the allocator's cache for a lap that needs most of the room."""

from __future__ import annotations

import functools

import numpy as np
import torch.distributed as dist

from compile_budget.device.protocol import Device
from compile_budget.governor.choosing import Room
from compile_budget.governor.holdings import Holdings
from compile_budget.governor.lap import Lap, Use
from compile_budget.governor.lessons import Lessons
from compile_budget.governor.optimizers import local
from compile_budget.planning.simulator import Plan

_TIGHT = 0.5  # of the room
# Of the room. State that is made inside the segment stays there, and breaks it up for good.
_LITTLE_STATE = 0.05


class Cache:
    def __init__(self, device: Device, holdings: Holdings, lessons: Lessons) -> None:
        self._device, self._holdings, self._lessons = device, holdings, lessons
        self._arrange = device.arranger()

    def arrange(self, lap: Lap, first: Use, limit: int, room: Room) -> None:
        if self._arrange is None or first.part.is_replayed:
            return
        patterns = self._lessons.patterns(first.part.graph)
        # What FSDP takes on streams of its own shows only after a lap.
        is_unknown = not patterns and dist.is_available() and dist.is_initialized()
        is_tight = sum(lap.need) > _TIGHT * room.whole
        if is_unknown or self._holdings.coming_state > _LITTLE_STATE * room.whole:
            if is_tight:
                self._device.empty_cache()
            return
        calls = {x: n for pattern in patterns for x, n in pattern.most_live.items()}
        self._arrange(limit, self._small_bytes(first, calls or {first.part.graph: 1}), is_tight)

    def _small_bytes(self, first: Use, calls: dict[str, int]) -> int:
        largest, trained = self._device.largest_small_block, self._holdings.trained
        gradients = [local(parameter).nbytes for parameter in trained]
        total = sum(size for size in gradients if size <= largest)
        total += min(self._holdings.coming_state, 2 * total)
        # Large gradients that accumulate pin the segment, so it must leave room for any batch.
        is_pinned = self._lessons.has_seen_accumulation and max(gradients, default=0) > largest
        planned = self._lessons.graphs[first.part.graph].latest.outlook
        growth = first.elements / planned.elements_at(planned.planned)
        for graph, count in calls.items():
            part = self._lessons.graphs[graph].latest
            sizes = growth * _saved_sizes((part.outlook.plain or part.outlook.own).plan)
            small = sizes[sizes <= largest].sum()
            most = len(sizes) * largest // 2 if is_pinned and part.is_dynamic else 0
            total += max(count, 1) * int(max(small, most))
        return total


@functools.lru_cache(256)
def _saved_sizes(plan: Plan) -> np.ndarray:
    return np.array([size for value in plan.saved if (size := plan.graph.sizes[value])], float)
