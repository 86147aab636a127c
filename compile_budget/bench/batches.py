"""The largest batch whose step can fit a limit."""

from __future__ import annotations

import math
from collections.abc import Callable

from compile_budget.errors import UsageError

LARGEST_BATCH = 1 << 24
_MOST_GROWTH = 16
_GUESSES_BEFORE_HALVING = 6


def largest_batch(lowest_peak: Callable[[int], float], limit: int, first: int) -> int:
    """0 if none fits. `lowest_peak` is infinite for a batch that runs out of memory.

    Each call of it costs a compile, and the peak is close to linear in the batch size, so the
    search draws a line through its last two figures before it falls back on halving.
    """
    fitting, failing = 0, LARGEST_BATCH + 1
    points: list[tuple[int, float]] = [(0, 0.0)]
    size, guesses = first, 0
    while True:
        peak = lowest_peak(size)
        fitting, failing = (size, failing) if peak <= limit else (fitting, size)
        if fitting == LARGEST_BATCH:
            raise UsageError(
                f"Even a batch of {LARGEST_BATCH:,} fits. Make the workload's inputs follow its "
                "batch_size argument, or leave out --max-batch."
            )
        if failing - fitting == 1:
            return fitting
        guesses += failing <= LARGEST_BATCH
        before, peak_before = points[-1]
        slope = (peak - peak_before) / (size - before)
        if math.isfinite(peak):
            points.append((size, peak))
        if 0 < slope < math.inf and guesses <= _GUESSES_BEFORE_HALVING:
            size += math.floor((limit - peak) / slope)
        else:
            size = (fitting + failing) // 2
        size = min(max(size, fitting + 1), failing - 1, max(fitting, first) * _MOST_GROWTH)
