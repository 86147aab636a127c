"""Have CUDA's caching allocator cut a lap's blocks from one segment.

Left alone it keeps a segment for each size. A saved tensor that is cut from a larger one pins all
of it, and near the limit a fifth of the room is lost that way. In one segment, free blocks merge.
"""

from __future__ import annotations

import logging

import torch

logger = logging.getLogger(__name__)
_SEGMENT_STEP = 2 << 20
# Small blocks and other streams have segments of their own, which must find room beside it.
_LEAST_SPARE, _HEADROOM = 32 << 20, 1.25


class Arena:
    def __init__(self, place: torch.device) -> None:
        self._place = place
        self._small_bytes, self._reserved = 0, 0

    def arrange(self, limit: int, small_bytes: int, is_tight: bool) -> None:
        """Before a lap, whose small blocks take so many bytes."""
        is_there = 0 < self._reserved <= torch.cuda.memory_reserved(self._place)
        if (small_bytes <= self._small_bytes) if is_there else not is_tight:
            return
        if torch.cuda.get_allocator_backend() != "native":
            return
        segments = [x for x in torch.cuda.memory_snapshot() if x["device"] == self._place.index]
        if any(segment["is_expandable"] for segment in segments):
            return
        stream = torch.cuda.current_stream(self._place).cuda_stream
        elsewhere = sum(x["total_size"] for x in segments if x["stream"] != stream)
        torch.cuda.empty_cache()
        self._small_bytes, self._reserved = int(_HEADROOM * small_bytes) + _LEAST_SPARE // 2, 0
        spare = int(_HEADROOM * (self._small_bytes + elsewhere)) + _LEAST_SPARE // 2
        size = limit - torch.cuda.memory_reserved(self._place) - spare
        if is_tight and size > _LEAST_SPARE:
            self._reserve(size - size % _SEGMENT_STEP)

    def _reserve(self, size: int) -> None:
        above = torch.cuda.max_memory_allocated(self._place)
        above -= torch.cuda.memory_allocated(self._place)
        try:
            torch.empty(size, dtype=torch.uint8, device=self._place)
        except torch.OutOfMemoryError:
            logger.warning("Another process has taken memory of %s since the start.", self._place)
            return
        # That was no use of memory, so the user's peak figure is put back.
        torch.cuda.reset_peak_memory_stats(self._place)
        torch.empty(min(above, size), dtype=torch.uint8, device=self._place)
        self._reserved = torch.cuda.memory_reserved(self._place)
