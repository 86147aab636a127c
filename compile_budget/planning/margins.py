"""What a plan leaves free of its room."""

from __future__ import annotations

# So that a selection still fits when what lies beside it varies.
HEADROOM = 0.985
# A forecast plans at one length and scales that, so training can need a few per cent more.
FORECAST_HEADROOM = 0.97
# To gaps in shared segments, and to whole blocks that are larger than was asked for.
_LOST_SHARE, _LOST_BYTES = 0.04, 192 << 20


def gaps_on_a_gpu(room: int) -> int:
    """Return how much of this room CUDA's caching allocator may lose between its blocks."""
    return min(int(room * _LOST_SHARE) + _LOST_BYTES, room // 3)
