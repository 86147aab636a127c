"""How a caching allocator is set for each micro-batch, by how tight that is."""

from __future__ import annotations

from compile_budget.device.fragmentation import Fragmentation
from compile_budget.device.protocol import Device
from compile_budget.step.micro_batch import MicroBatch
from compile_budget.step.problem import Problem

# Shares of the room. A block that was cached for another length may be twice as large as needed.
_TIGHT, _NO_ROOM_FOR_OLD_BLOCKS = 0.35, 0.5
# Of the room, on top of the usual allowance, as a gap there cannot go back to the driver.
_LOST_IN_ONE_SEGMENT = 0.08
_STEPS_TO_BE_STEADY = 2


class AllocatorPolicy:
    def __init__(self, device: Device, fragmentation: Fragmentation) -> None:
        self._device, self._fragmentation, self._was_tight = device, fragmentation, False
        self._last: MicroBatch | None = None
        self._is_like_the_last = False
        self._wasteful_steps = 0  # how many equal micro-batches in a row have called the driver

    def begin(self, batch: MicroBatch) -> None:
        """Equal steps get one segment. Gradients that outlast a micro-batch would cut it up."""
        fragmentation, last, self._last = self._fragmentation, self._last, batch
        if last is None:
            return
        self._is_like_the_last = last.shapes == batch.shapes
        is_steady = self._is_like_the_last and batch.trains and last.has_turned
        is_steady &= not (batch.accumulates or last.accumulates or last.is_replanned)
        has_called = fragmentation.has_called_the_driver() or fragmentation.has_one_segment
        self._wasteful_steps = self._wasteful_steps + 1 if is_steady and has_called else 0
        usable = int(batch.room.usable * (1 - _LOST_IN_ONE_SEGMENT))
        if self._wasteful_steps < _STEPS_TO_BE_STEADY:
            if fragmentation.has_one_segment:  # Now, before anything is cut from it.
                fragmentation.prevent(is_tight=True)
        elif fragmentation.has_one_segment or Problem(batch, last.calls).lowest_peak() <= usable:
            batch.room = batch.room._replace(usable=usable)
            fragmentation.take_one_segment(batch.limit)

    def ready_for(self, batch: MicroBatch, peak: int, is_settled: bool) -> None:
        fragmentation, share = self._fragmentation, peak / max(batch.room.whole, 1)
        self._was_tight |= share > _TIGHT
        if fragmentation.has_one_segment:
            return
        if self._was_tight or not is_settled:
            fragmentation.prevent(self._was_tight)
        else:
            fragmentation.allow()
        has_old_blocks = not (self._is_like_the_last or fragmentation.is_expandable)
        if share > _NO_ROOM_FOR_OLD_BLOCKS and has_old_blocks:
            self._device.empty_cache()

    def close(self) -> None:
        self._fragmentation.allow()
