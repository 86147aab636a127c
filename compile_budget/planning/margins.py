"""Define the safety margins that planning leaves under the memory that is available."""

from __future__ import annotations

# The share of the usable memory that plans may fill. The rest lets them still fit when the memory
# outside the planned calls varies. A wider margin would cost more recomputation.
HEADROOM = 0.985
# The further share that a forecast may fill. It plans at one length and scales the result, so
# training can need a few per cent more.
FORECAST_HEADROOM = 0.97
# What CUDA's allocator is assumed to lose to gaps in shared segments, and to blocks that are larger
# than was asked for. Too little risks running out of memory, and too much costs recomputation.
_FRAGMENTATION_SHARE, _FRAGMENTATION_BYTES = 0.04, 192 << 20


def gpu_fragmentation_bytes(room: int) -> int:
    """Return how much of this room CUDA's caching allocator may lose between its blocks."""
    # The cap keeps the fixed part from taking all of a small room.
    return min(int(room * _FRAGMENTATION_SHARE) + _FRAGMENTATION_BYTES, room // 3)
