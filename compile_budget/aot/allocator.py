"""What the allocator really holds while a function runs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch._C._profiler import ProfilerConfig, ProfilerState, _ExperimentalConfig

from compile_budget.errors import UsageError

_MARK = "compile_budget mark"


@contextmanager
def _cpu_events() -> Iterator[list[Any]]:
    """The list is filled, in order, when the block ends.

    This profiler reports the same allocator events as `torch.profiler`, but it belongs to
    one thread, so it can run beside the user's in another, and it prints nothing.
    """
    if torch.autograd._profiler_enabled():
        raise UsageError("Memory cannot be measured under a profiler. Start the profiler later.")
    config = ProfilerConfig(
        ProfilerState.CPU, False, True, False, False, False, _ExperimentalConfig()
    )
    events: list[Any] = []
    torch.autograd._enable_profiler_legacy(config)
    # Otherwise every op is recorded too, those of a compile included.
    torch.autograd._enable_record_function(False)
    try:
        yield events
    finally:
        torch.autograd._enable_record_function(True)
        threads = torch.autograd._disable_profiler_legacy()
    events += [e for t in threads for e in t if e.kind() == "memory_alloc" or _is_mark(e)]
    if len(threads) > 1 and events:
        events.sort(key=events[0].cpu_elapsed_us)


def _is_mark(event: Any) -> bool:
    return event.kind() == "push" and event.name() == _MARK


def peak_bytes(function: Callable[[], object], device: torch.device) -> int:
    """The most allocated at once, above the level at the start.

    On CUDA this resets the device's peak statistics.
    """
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        start = torch.cuda.memory_allocated(device)
        function()
        return torch.cuda.max_memory_allocated(device) - start
    with _cpu_events() as events:
        function()
    return max(accumulate((event.cpu_memory_usage() for event in events), initial=0))


class Reading(NamedTuple):
    """Bytes above the level at the start."""

    peak: int  # since the mark before
    level: int


class Meter:
    """Reads every device's allocator at each mark. It resets CUDA's peak statistics."""

    def __init__(self) -> None:
        self.readings: dict[torch.device, list[Reading]] = {}
        self._start: dict[torch.device, int] = {}

    @contextmanager
    def running(self) -> Iterator[None]:
        for index in range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0):
            card = torch.device("cuda", index)
            torch.cuda.reset_peak_memory_stats(card)
            self._start[card], self.readings[card] = torch.cuda.memory_allocated(card), []
        with _cpu_events() as events:
            yield
        readings = self.readings[torch.device("cpu")] = []
        peak = level = 0
        for event in events:
            level += event.cpu_memory_usage()
            peak = max(peak, level)
            if _is_mark(event):
                readings.append(Reading(peak, level))
                peak = level

    def sees_this_thread(self) -> bool:
        """Autograd's threads inherit the profiler. The collector may run in any other."""
        return torch.autograd._profiler_enabled()

    def mark(self) -> None:
        for card, start in self._start.items():
            peak, level = torch.cuda.max_memory_allocated(card), torch.cuda.memory_allocated(card)
            self.readings[card].append(Reading(peak - start, level - start))
            torch.cuda.reset_peak_memory_stats(card)
        torch.autograd._enable_record_function(True)
        torch.autograd._record_function_with_args_exit(
            torch.autograd._record_function_with_args_enter(_MARK)
        )
        torch.autograd._enable_record_function(False)
