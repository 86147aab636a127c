"""How a caching allocator is set for each micro-batch, by how tight that is."""

from __future__ import annotations

from compile_budget.device.fragmentation import Fragmentation
from compile_budget.device.protocol import Device
from compile_budget.step.micro_batch import MicroBatch
from compile_budget.step.problem import Problem, Solution
from compile_budget.units import MIB

# Shares of the room. A block that was cached for another length may be twice as large as needed.
_TIGHT, _NO_ROOM_FOR_OLD_BLOCKS = 0.35, 0.5
# Of the room, on top of the usual allowance, as a gap there cannot go back to the driver.
_LOST_IN_ONE_SEGMENT = 0.08
# For each call. A gap between its tensors wastes up to two pages of 20 MiB, and most leave none.
_LOST_IN_PAGES = 10 * MIB
_STEPS_TO_BE_STEADY = 2


class AllocatorPolicy:
    def __init__(self, device: Device, fragmentation: Fragmentation) -> None:
        self._device, self._fragmentation, self._was_tight = device, fragmentation, False
        self._last: MicroBatch | None = None
        self._is_like_the_last = False
        self._for_pages = 0  # of the micro-batch's room, left free for expandable segments
        self._wasteful_steps = 0  # how many equal micro-batches in a row have called the driver

    def begin(self, batch: MicroBatch) -> None:
        """Without expandable segments, equal steps get one, unless gradients would cut it up."""
        fragmentation, last, self._last = self._fragmentation, self._last, batch
        self._for_pages, self._is_like_the_last = 0, bool(last and last.shapes == batch.shapes)
        if last is None:
            return
        if fragmentation.may_expand and self._was_tight and batch.model:
            calls = batch.history.recent[-1] if batch.history.recent else ()
            self._for_pages = max(min(_LOST_IN_PAGES * len(calls), batch.room.usable // 4), 1)
            batch.room = batch.room._replace(usable=batch.room.usable - self._for_pages)
            return
        is_steady = self._is_like_the_last and batch.trains and last.has_turned
        is_steady &= not (batch.accumulates or last.accumulates or last.is_replanned)
        has_called = fragmentation.has_called_the_driver() or fragmentation.has_one_segment
        self._wasteful_steps = self._wasteful_steps + 1 if is_steady and has_called else 0
        usable = int(batch.room.usable * (1 - _LOST_IN_ONE_SEGMENT))
        if self._wasteful_steps < _STEPS_TO_BE_STEADY:
            if fragmentation.has_one_segment:  # Now, before anything is cut from it.
                fragmentation.keep_blocks_whole()
        elif fragmentation.has_one_segment or Problem(batch, last.calls).lowest_peak() <= usable:
            batch.room = batch.room._replace(usable=usable)
            fragmentation.take_one_segment(batch.limit)

    def takes_all_the_room(self, batch: MicroBatch, found: Solution) -> bool:
        """Give the pages' share back to a micro-batch at the edge. Return whether it had one."""
        is_away = found.dropped or any(row and row.is_offloaded for row in found.rows)
        if not (
            self._for_pages and (is_away or found.excess_flops or found.peak > batch.room.usable)
        ):
            return False
        batch.room = batch.room._replace(usable=batch.room.usable + self._for_pages)
        self._for_pages = 0
        return True

    def ready_for(self, batch: MicroBatch, peak: int, is_settled: bool) -> None:
        fragmentation, share = self._fragmentation, peak / max(batch.room.whole, 1)
        self._was_tight |= share > _TIGHT
        if fragmentation.has_one_segment:
            return
        if is_settled and not self._was_tight:
            fragmentation.allow()
        elif not (self._for_pages or (fragmentation.is_cut and fragmentation.is_expandable)):
            fragmentation.keep_blocks_whole()
        if self._for_pages or (self._was_tight and fragmentation.is_cut):
            fragmentation.expand()
        has_old_blocks = not (self._is_like_the_last or fragmentation.is_expandable)
        if share > _NO_ROOM_FOR_OLD_BLOCKS and has_old_blocks:
            self._device.empty_cache()

    def close(self) -> None:
        self._fragmentation.allow()
