"""Make room in the middle of a micro-batch, when the script needs more than was measured."""

from __future__ import annotations

from compile_budget.device.protocol import Device
from compile_budget.diagnostics import messages
from compile_budget.runtime.lazy_guard import move_copies_off
from compile_budget.step.limits import limit_of
from compile_budget.step.micro_batch import MicroBatch
from compile_budget.step.running import Runs
from compile_budget.step.step_log import StepLog

_ROOM_AFTER_RUNNING_OUT = 1 / 2  # How much is missing is not known.
_READ_COPIES = 4  # A loss on whole logits makes about so many tensors of their size.


def after_running_out(
    batch: MicroBatch, runs: Runs, peak: int, step_log: StepLog, device: Device
) -> None:
    """`peak` is what its rows were chosen for."""
    step_log.say_once(f"{batch.name}: {messages.RAN_OUT}")
    runs.give_back_all()
    move_copies_off(device.place)
    device.empty_cache()
    usable = min(peak, batch.room.usable) * _ROOM_AFTER_RUNNING_OUT
    batch.room = batch.room._replace(usable=int(usable))
    batch.history.to_measure += 1


def for_a_read(batch: MicroBatch, runs: Runs | None, peak: int, size: int) -> bool:
    """The script is about to read an output whole. Return whether its calls have given back."""
    batch.read_bytes += size
    unforeseen = batch.read_bytes - batch.history.read_share * batch.elements
    if runs is None or unforeseen <= 0 or peak + _READ_COPIES * unforeseen <= batch.room.usable:
        return False
    runs.give_back_all()
    return True


def require_room_to_read(batch: MicroBatch, size: int, step_log: StepLog, device: Device) -> None:
    limit, history = limit_of(device), batch.history
    waiting = sum(x.kept + x.output_bytes for x in batch.calls if x.is_waiting)
    free = limit.free_bytes() - waiting * device.is_host
    if size > free and batch.read_bytes > history.told_read:
        if batch.options.on_miss != "error":
            history.told_read = batch.read_bytes
            limit.release()
        step_log.refuse(batch, messages.no_room_to_read(size, free, batch.limit))
