"""Configure CUDA's caching allocator for each micro-batch, by how near its peak is to the limit."""

from __future__ import annotations

from compile_budget.device.fragmentation import Fragmentation
from compile_budget.device.protocol import Device
from compile_budget.step.micro_batch import MicroBatch
from compile_budget.step.problem import Problem, Solution
from compile_budget.units import MIB

# Both are compared with the predicted peak as a share of the room. Above the first, fragmentation
# could cost the fit, so the allocator is restricted; a lower value would slow jobs that have room
# to spare. Above the second, the cache is emptied when the shapes change, because a memory block
# that was cached for another length may be twice as large as needed.
_TIGHT_ROOM_SHARE, _EMPTY_CACHE_ROOM_SHARE = 0.35, 0.5
# The share of the room that is left for gaps inside a single segment, on top of the usual
# allowance, as such a gap cannot go back to the driver. More costs recomputation, and less risks
# running out of memory.
_ONE_SEGMENT_GAP_SHARE = 0.08
# With expandable segments, a gap between a call's tensors wastes up to two pages of 20 MiB. Most
# calls leave no gap, so a quarter of that is allowed for each.
_PAGE_GAP_BYTES_PER_CALL = 10 * MIB
# One step that calls the driver may only be filling the cache. Two in a row suggest that all will.
_WASTEFUL_STEPS_FOR_ONE_SEGMENT = 2


class AllocatorPolicy:
    """Chooses among default settings, unsplit blocks, expandable segments and one large segment."""

    def __init__(self, device: Device, fragmentation: Fragmentation) -> None:
        self._device, self._fragmentation, self._was_tight = device, fragmentation, False
        self._last: MicroBatch | None = None
        self._is_like_the_last = False
        self._page_allowance = 0  # bytes of the room that are left for gaps in expandable segments
        self._wasteful_steps = 0  # how many equal micro-batches in a row have called the driver

    def begin(self, batch: MicroBatch) -> None:
        """Take the allowance for fragmentation off the room of a micro-batch that is starting.

        Where expandable segments are not available, a series of equal steps gets one large segment,
        unless accumulated gradients would fragment it.
        """
        fragmentation, last, self._last = self._fragmentation, self._last, batch
        self._page_allowance, self._is_like_the_last = 0, bool(last and last.shapes == batch.shapes)
        if last is None:
            return
        if fragmentation.may_expand and self._was_tight and batch.model:
            calls = batch.history.recent[-1] if batch.history.recent else ()
            self._page_allowance = max(
                min(_PAGE_GAP_BYTES_PER_CALL * len(calls), batch.room.usable // 4), 1
            )
            batch.room = batch.room._replace(usable=batch.room.usable - self._page_allowance)
            return
        is_steady = self._is_like_the_last and batch.trains and last.backward_has_begun
        is_steady &= not (batch.accumulates or last.accumulates or last.is_replanned)
        has_called = fragmentation.has_called_the_driver() or fragmentation.has_one_segment
        self._wasteful_steps = self._wasteful_steps + 1 if is_steady and has_called else 0
        usable = int(batch.room.usable * (1 - _ONE_SEGMENT_GAP_SHARE))
        if self._wasteful_steps < _WASTEFUL_STEPS_FOR_ONE_SEGMENT:
            if fragmentation.has_one_segment:  # Leave it before anything is allocated from it.
                fragmentation.keep_blocks_whole()
        elif fragmentation.has_one_segment or Problem(batch, last.calls).lowest_peak() <= usable:
            batch.room = batch.room._replace(usable=usable)
            fragmentation.take_one_segment(batch.limit)

    def reclaim_page_allowance(self, batch: MicroBatch, found: Solution) -> bool:
        """Give the page allowance back to the room if `found` is short of memory.

        It is short if it does not fit, drops or offloads inputs, or recomputes more than
        checkpointing would. Return whether the room has grown.
        """
        moves_inputs = found.dropped or any(row and row.is_offloaded for row in found.rows)
        if not (
            self._page_allowance
            and (moves_inputs or found.excess_flops or found.peak > batch.room.usable)
        ):
            return False
        batch.room = batch.room._replace(usable=batch.room.usable + self._page_allowance)
        self._page_allowance = 0
        return True

    def ready_for(self, batch: MicroBatch, peak: int, is_settled: bool) -> None:
        """Apply the allocator settings for a micro-batch with this predicted peak.

        `is_settled` says that the step has been measured and the optimizer state is known.
        """
        fragmentation, share = self._fragmentation, peak / max(batch.room.whole, 1)
        self._was_tight |= share > _TIGHT_ROOM_SHARE
        if fragmentation.has_one_segment:
            return
        if is_settled and not self._was_tight:
            fragmentation.allow()
        elif not (self._page_allowance or (fragmentation.is_cut and fragmentation.is_expandable)):
            fragmentation.keep_blocks_whole()
        if self._page_allowance or (self._was_tight and fragmentation.is_cut):
            fragmentation.expand()
        has_old_blocks = not (self._is_like_the_last or fragmentation.is_expandable)
        if share > _EMPTY_CACHE_ROOM_SHARE and has_old_blocks:
            self._device.empty_cache()

    def close(self) -> None:
        self._fragmentation.allow()
