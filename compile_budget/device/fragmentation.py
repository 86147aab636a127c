"""Keep CUDA's caching allocator from losing room between its blocks.

A saved tensor that is cut from a larger block pins all of it, and near the limit a fifth of the
room is lost that way. Large blocks that stay whole lose the least, as each can go back to the
driver, but calling that is slow. Expandable segments, or one segment for all the room, spare it.
"""

from __future__ import annotations

import ctypes
import functools
import logging
import re
import sys
from typing import ClassVar

import torch

from compile_budget.compat.allocator import allocator_settings, set_allocator_settings
from compile_budget.units import MIB

logger = logging.getLogger(__name__)
_SHARED_SEGMENT_MIB = 20  # by default. Smaller blocks share segments of this size.
_LARGE_SEGMENT_MIB = 256  # About a block's input. Gaps in smaller ones are within the margin.
_HAS_VIRTUAL_MEMORY = 102  # the driver's number for this attribute
_EXPANDABLE = "expandable_segments:True"
_FOR_SMALL_BLOCKS = 96 * MIB  # They have segments of their own, beside the large one.


class Fragmentation:
    """One GPU's. The settings are the whole process's, so any GPU's wish holds for all."""

    _wanted: ClassVar[dict[torch.device, str]] = {}
    _users_own = ""

    def __init__(self, place: torch.device) -> None:
        self._place, self._calls, self._mallocs = place, 0, 0
        self._is_ours = is_native()
        self.is_expandable = self.has_one_segment = False
        self.is_cut = False  # A large segment was, so that smaller blocks cannot be kept whole.
        if self._is_ours and not self._wanted:
            Fragmentation._users_own = re.sub(r"\s", "", allocator_settings()).strip(",")
        self.is_expandable = _EXPANDABLE in self._users_own
        self._is_ours &= not (self.is_expandable or "max_split_size_mb" in self._users_own)
        self._may_expand = "expandable" not in self._users_own and _can_expand(place)

    @property
    def may_expand(self) -> bool:
        return self.is_expandable or (self._is_ours and self._may_expand)

    def expand(self) -> None:
        if self.may_expand and not self.is_expandable:
            self.is_expandable = self._may_expand = self._expands()
        if not self.is_expandable:
            self.keep_blocks_whole()

    def _expands(self) -> bool:
        self._want(_EXPANDABLE)
        try:
            with torch.cuda.stream(torch.cuda.Stream(self._place)):  # It has no cached block.
                torch.empty(1, device=self._place)
        except RuntimeError as error:  # as on a part of a GPU, where NVML refuses
            logger.info("Expandable segments do not work on %s: %s", self._place, error)
            self._want(None)
        torch.cuda.empty_cache()
        return self._place in self._wanted

    def keep_blocks_whole(self) -> None:
        if not self._is_ours:
            return
        if self.is_expandable:
            self.allow()
        shared = re.search(r"large_segment_size_mb:(\d+)", self._users_own)
        least = int(shared[1] if shared else _SHARED_SEGMENT_MIB) + 1
        now, self.has_one_segment = self._wanted.get(self._place), False
        if now == f"max_split_size_mb:{least}":
            return
        # A large segment may stay cut for good, so each further look waits twice as long.
        self._calls = self._calls + 1 if now else 1
        if self._calls.bit_count() > 1:
            return
        torch.cuda.empty_cache()
        # The allocator takes any free block of that size for a segment, so none may be a part.
        cut = (x["total_size"] for x in torch.cuda.memory_snapshot() if len(x["blocks"]) > 1)
        size = max(max(cut, default=0) // MIB + 1, least)
        self.is_cut = size > _LARGE_SEGMENT_MIB
        self._want(f"max_split_size_mb:{size}")

    def has_called_the_driver(self) -> bool:
        """Return whether whole blocks have cost a `cudaMalloc` since this was last asked."""
        if not self._is_ours or self.is_expandable:
            return False
        before = self._mallocs
        self._mallocs = torch.cuda.memory_stats_as_nested_dict(self._place)["num_device_alloc"]
        return self._mallocs > before and self._place in self._wanted

    def take_one_segment(self, limit: int) -> None:
        """Blocks that are freed there join their neighbours, and the driver is called no more."""
        if self.has_one_segment:
            return
        self.allow()
        torch.cuda.empty_cache()
        size = limit - torch.cuda.memory_reserved(self._place) - _FOR_SMALL_BLOCKS
        torch.empty(max(size, 0), dtype=torch.uint8, device=self._place)
        self.has_one_segment = True

    def allow(self) -> None:
        if self._place in self._wanted:
            self.is_expandable = False
            self._want(None)

    def _want(self, setting: str | None) -> None:
        wanted = self._wanted
        was_expandable = _EXPANDABLE in wanted.values()
        wanted.pop(self._place, None)
        wanted |= {self._place: setting} if setting else {}
        ours = max(wanted.values(), key=lambda x: (x == _EXPANDABLE, len(x), x), default="")
        if was_expandable and ours != _EXPANDABLE:  # Torch keeps that until it is told otherwise.
            set_allocator_settings("expandable_segments:False")
        set_allocator_settings(",".join(filter(None, (self._users_own, ours))))


def is_native() -> bool:
    return torch.cuda.get_allocator_backend() == "native"


@functools.cache
def _can_expand(place: torch.device) -> bool:
    if sys.platform != "linux" or torch.version.hip:
        return False
    try:
        ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:  # Torch would crash without it.
        return False
    has_it, index = ctypes.c_int(), place.index or 0
    ctypes.CDLL("libcuda.so.1").cuDeviceGetAttribute(
        ctypes.byref(has_it), _HAS_VIRTUAL_MEMORY, index
    )
    return bool(has_it.value)
