"""Record the allocators' events with the profiler, and split them at marks set during a step."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from compile_budget.compat.hooks import without_cpp_warnings
from compile_budget.compat.private import (
    ExperimentalConfig,
    ProfilerConfig,
    ProfilerState,
    disable_profiler_legacy,
    enable_profiler_legacy,
    enable_record_function,
    profiler_enabled,
    record_function_with_args_enter,
    record_function_with_args_exit,
)
from compile_budget.errors import UsageError
from compile_budget.state import state

HOST = torch.device("cpu")
_MARK = "compile_budget mark"


def is_profiled() -> bool:
    return profiler_enabled()


@contextmanager
def memory_events() -> Iterator[list[Any]]:
    """Yield a list that receives the block's memory events and marks, in order, when it ends.

    The legacy profiler reports the same allocator events as `torch.profiler`, but it belongs to one
    thread, so it can run beside the user's in another, and it prints nothing.
    """
    if state.recorder:
        state.recorder.make_way()
    if is_profiled():
        raise UsageError("Memory cannot be measured under a profiler. Start the profiler later.")
    config = ProfilerConfig(
        ProfilerState.CPU, False, True, False, False, False, ExperimentalConfig()
    )
    events: list[Any] = []
    threads, owner = [], threading.current_thread()
    enable_profiler_legacy(config)
    # Otherwise every op is recorded too, those of a compile included.
    enable_record_function(False)
    try:
        # The CPU's allocator would print that it does not know the size of each older block.
        with without_cpp_warnings():
            yield events
    finally:
        # If the owner thread has ended, so has its profiler. The second test is for the main
        # thread, which reports that it has ended while Python exits.
        if owner.is_alive() or owner is threading.current_thread():
            enable_record_function(True)
            threads = disable_profiler_legacy()
    events += [e for t in threads for e in t if e.kind() == "memory_alloc" or is_mark(e)]
    if len(threads) > 1 and events:
        events.sort(key=events[0].cpu_elapsed_us)


def add_mark() -> None:
    """Insert a mark among the events that `memory_events` is recording."""
    enable_record_function(True)
    record_function_with_args_exit(record_function_with_args_enter(_MARK))
    enable_record_function(False)


def is_mark(event: Any) -> bool:
    return event.kind() == "push" and event.name() == _MARK


class Statistics(NamedTuple):
    """The allocator's own counters of its peak and current bytes."""

    peak: int
    level: int


def changes_between_marks(events: Sequence[Any], size_of: Callable[[Any], int]) -> list[list[int]]:
    """Return, for each mark, the signed sizes of the events since the mark before it."""
    spans: list[list[int]] = [[]]
    for event in events:
        if is_mark(event):
            spans.append([])
        elif size := size_of(event):
            spans[-1].append(size)
    return spans[:-1]


def gpus() -> list[torch.device]:
    return [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
