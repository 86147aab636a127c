"""Read every device's allocator at marks set during a step."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from compile_budget.device import HOST, cards
from compile_budget.device.events import add_mark, is_mark, is_profiled, memory_events


class Reading(NamedTuple):
    """Bytes above the level at the start."""

    peak: int  # since the mark before
    level: int


class Meter:
    """It resets CUDA's peak statistics."""

    def __init__(self) -> None:
        self.readings: dict[torch.device, list[Reading]] = {}
        self._start: dict[torch.device, int] = {}

    @contextmanager
    def running(self) -> Iterator[None]:
        for card in cards() if torch.cuda.is_initialized() else ():
            torch.cuda.reset_peak_memory_stats(card)
            self._start[card], self.readings[card] = torch.cuda.memory_allocated(card), []
        with memory_events() as events:
            yield
        readings = self.readings[HOST] = []
        peak = level = 0
        for event in events:
            level += event.cpu_memory_usage()
            peak = max(peak, level)
            if is_mark(event):
                readings.append(Reading(peak, level))
                peak = level

    def sees_this_thread(self) -> bool:
        """Autograd's threads inherit the profiler. The collector may run in any other."""
        return is_profiled()

    def mark(self) -> None:
        for card, start in self._start.items():
            peak, level = torch.cuda.max_memory_allocated(card), torch.cuda.memory_allocated(card)
            self.readings[card].append(Reading(peak - start, level - start))
            torch.cuda.reset_peak_memory_stats(card)
        add_mark()
