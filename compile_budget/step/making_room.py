"""Make room in the middle of a micro-batch, when the script needs more than was measured."""

from __future__ import annotations

from compile_budget.device.protocol import Device
from compile_budget.diagnostics import messages
from compile_budget.runtime.lazy_guard import move_copies_off
from compile_budget.step.limits import limit_of
from compile_budget.step.micro_batch import MicroBatch
from compile_budget.step.running import CallExecutor
from compile_budget.step.step_log import StepLog

# How much is missing is not known. Halving finds a room that fits in few tries, at the cost of more
# recomputation in this one micro-batch.
_ROOM_SHARE_AFTER_OUT_OF_MEMORY = 1 / 2
_COPIES_PER_READ = 4  # A loss on whole logits allocates about this many tensors of their size.


def after_out_of_memory(
    batch: MicroBatch, runs: CallExecutor, peak: int, step_log: StepLog, device: Device
) -> None:
    """Free what can be recomputed and shrink the room, before a failed call is retried.

    `peak` is the predicted peak of the rows that ran out of memory.
    """
    step_log.warn_once(f"{batch.name}: {messages.RAN_OUT}")
    runs.drop_all_saved()
    move_copies_off(device.place)
    device.empty_cache()
    usable = min(peak, batch.room.usable) * _ROOM_SHARE_AFTER_OUT_OF_MEMORY
    batch.room = batch.room._replace(usable=int(usable))
    batch.history.to_measure += 1


def before_a_read(batch: MicroBatch, runs: CallExecutor | None, peak: int, size: int) -> bool:
    """Drop the calls' saved tensors if reading `size` bytes of a lazy output might not fit.

    `peak` is the predicted peak. Return whether they were dropped.
    """
    batch.read_bytes += size
    unforeseen = batch.read_bytes - batch.history.read_share * batch.elements
    if runs is None or unforeseen <= 0 or peak + _COPIES_PER_READ * unforeseen <= batch.room.usable:
        return False
    runs.drop_all_saved()
    return True


def require_room_to_read(batch: MicroBatch, size: int, step_log: StepLog, device: Device) -> None:
    """Raise or warn, as `on_miss` says, if `size` bytes of a lazy output do not fit."""
    limit, history = limit_of(device), batch.history
    waiting = sum(x.kept + x.output_bytes for x in batch.calls if x.is_waiting)
    free = limit.free_bytes() - waiting * device.is_host
    if size > free and batch.read_bytes > history.reported_read_bytes:
        if batch.options.on_miss != "error":
            history.reported_read_bytes = batch.read_bytes
            limit.release()
        step_log.refuse(batch, messages.no_room_to_read(size, free, batch.limit))
