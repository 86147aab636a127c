"""The allocator's real peak while a function runs."""

from __future__ import annotations

from collections.abc import Callable
from itertools import accumulate

import torch
from torch._C._profiler import ProfilerConfig, ProfilerState, _ExperimentalConfig


def peak_bytes(function: Callable[[], object], device: torch.device) -> int:
    """The most allocated at once, above the level at the start.

    On CUDA this resets the device's peak statistics.
    """
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        start = torch.cuda.memory_allocated(device)
        function()
        return torch.cuda.max_memory_allocated(device) - start

    # This profiler reports the same allocator events as `torch.profiler`, but it belongs to
    # one thread, so it can run beside the user's, and it prints nothing.
    config = ProfilerConfig(
        ProfilerState.CPU, False, True, False, False, False, _ExperimentalConfig()
    )
    torch.autograd._enable_profiler_legacy(config)
    try:
        function()
    finally:
        threads = torch.autograd._disable_profiler_legacy()
    events = [event for thread in threads for event in thread if event.kind() == "memory_alloc"]
    if len(threads) > 1 and events:
        events.sort(key=events[0].cpu_elapsed_us)
    return max(accumulate((event.cpu_memory_usage() for event in events), initial=0))
