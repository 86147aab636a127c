"""Change the settings of CUDA's caching allocator, so that it loses less to fragmentation.

A saved tensor that is split from a larger block pins all of it, and near the limit a fifth of the
room is lost that way. Leaving large blocks unsplit loses the least, as each can go back to the
driver, but driver calls are slow. Expandable segments, or one segment for all the room, avoid those
calls.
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
_SHARED_SEGMENT_MIB = 20  # This is torch's default size for the segments that smaller blocks share.
# This is about the size of a model block's input. The gaps in a smaller split segment are within
# the margin that plans leave anyway.
_LARGE_SEGMENT_MIB = 256
_VIRTUAL_MEMORY_ATTRIBUTE = 102  # CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED
_EXPANDABLE = "expandable_segments:True"
# This much is left out of the single large segment, because small blocks need segments of their
# own. More would be lost to the step's large tensors.
_SMALL_BLOCK_RESERVE_BYTES = 96 * MIB


class Fragmentation:
    """The allocator settings that one GPU asks for.

    Settings apply to the whole process, so one GPU's request affects all. If the user has set
    expandable segments or `max_split_size_mb`, those are left alone.
    """

    _requested: ClassVar[dict[torch.device, str]] = {}
    _user_settings = ""

    def __init__(self, place: torch.device) -> None:
        self._place, self._calls, self._mallocs = place, 0, 0
        self._may_configure = is_native()
        self.has_one_segment = False
        # Whether a large segment is already split, so that smaller blocks cannot be kept whole.
        self.is_cut = False
        if self._may_configure and not self._requested:
            Fragmentation._user_settings = re.sub(r"\s", "", allocator_settings()).strip(",")
        self.is_expandable = _EXPANDABLE in self._user_settings
        self._may_configure &= not (
            self.is_expandable or "max_split_size_mb" in self._user_settings
        )
        self._may_expand = "expandable" not in self._user_settings and _can_expand(place)

    @property
    def may_expand(self) -> bool:
        return self.is_expandable or (self._may_configure and self._may_expand)

    def expand(self) -> None:
        """Turn expandable segments on. Where they do not work, keep large blocks whole instead."""
        if self.may_expand and not self.is_expandable:
            self.is_expandable = self._may_expand = self._try_expanding()
        if not self.is_expandable:
            self.keep_blocks_whole()

    def _try_expanding(self) -> bool:
        """Turn expandable segments on, and return whether a test allocation works with them."""
        self._request(_EXPANDABLE)
        try:
            with torch.cuda.stream(torch.cuda.Stream(self._place)):  # A new stream has no cache.
                torch.empty(1, device=self._place)
        except RuntimeError as error:  # For example, NVML refuses on a partition of a GPU.
            logger.info("Expandable segments do not work on %s: %s", self._place, error)
            self._request(None)
        torch.cuda.empty_cache()
        return self._place in self._requested

    def keep_blocks_whole(self) -> None:
        """Set `max_split_size_mb` as low as the segments that are already split allow."""
        if not self._may_configure:
            return
        if self.is_expandable:
            self.allow()
        shared = re.search(r"large_segment_size_mb:(\d+)", self._user_settings)
        least = int(shared[1] if shared else _SHARED_SEGMENT_MIB) + 1
        now, self.has_one_segment = self._requested.get(self._place), False
        if now == f"max_split_size_mb:{least}":
            return
        # A large segment may stay split for good, so each further check waits twice as long.
        self._calls = self._calls + 1 if now else 1
        if self._calls.bit_count() > 1:
            return
        torch.cuda.empty_cache()
        # The allocator takes any free block above the threshold for a whole segment, so the
        # threshold must exceed every segment that is split.
        split = (x["total_size"] for x in torch.cuda.memory_snapshot() if len(x["blocks"]) > 1)
        size = max(max(split, default=0) // MIB + 1, least)
        self.is_cut = size > _LARGE_SEGMENT_MIB
        self._request(f"max_split_size_mb:{size}")

    def has_called_the_driver(self) -> bool:
        """Return whether whole blocks have cost a `cudaMalloc` since this was last asked."""
        if not self._may_configure or self.is_expandable:
            return False
        before = self._mallocs
        self._mallocs = torch.cuda.memory_stats_as_nested_dict(self._place)["num_device_alloc"]
        return self._mallocs > before and self._place in self._requested

    def take_one_segment(self, limit: int) -> None:
        """Cache one segment that fills nearly all the room under `limit` bytes.

        Blocks that are freed in it merge with their neighbours, so the driver is not called again.
        """
        if self.has_one_segment:
            return
        self.allow()
        torch.cuda.empty_cache()
        size = limit - torch.cuda.memory_reserved(self._place) - _SMALL_BLOCK_RESERVE_BYTES
        torch.empty(max(size, 0), dtype=torch.uint8, device=self._place)
        self.has_one_segment = True

    def allow(self) -> None:
        """Withdraw this GPU's setting, so that the allocator may split blocks as usual."""
        if self._place in self._requested:
            self.is_expandable = False
            self._request(None)

    def _request(self, setting: str | None) -> None:
        """Record this GPU's setting, and apply the one that wins among all GPUs."""
        wanted = self._requested
        was_expandable = _EXPANDABLE in wanted.values()
        wanted.pop(self._place, None)
        wanted |= {self._place: setting} if setting else {}
        ours = max(wanted.values(), key=lambda x: (x == _EXPANDABLE, len(x), x), default="")
        if was_expandable and ours != _EXPANDABLE:  # Torch keeps that until it is told otherwise.
            set_allocator_settings("expandable_segments:False")
        set_allocator_settings(",".join(filter(None, (self._user_settings, ours))))


def is_native() -> bool:
    """Return whether torch uses its own caching allocator, and not one such as cudaMallocAsync."""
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
        ctypes.byref(has_it), _VIRTUAL_MEMORY_ATTRIBUTE, index
    )
    return bool(has_it.value)
