"""Turn `device_memory` into a limit in bytes, enforce it, and find the room that it leaves."""

from __future__ import annotations

import gc
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Protocol

from torch.optim import Optimizer

from compile_budget.codegen.compilers import replays
from compile_budget.compat.dynamo import is_compiling
from compile_budget.compat.hooks import BackwardEvent, on_backward, on_optimizer_step
from compile_budget.config.options import AUTO, Options
from compile_budget.device.protocol import Device
from compile_budget.errors import UsageError
from compile_budget.runtime.lazy import LazyOutput
from compile_budget.runtime.lazy_guard import kept_bytes, move_copies_off
from compile_budget.state import state
from compile_budget.step.allocator_policy import AllocatorPolicy
from compile_budget.step.micro_batch import MicroBatch, Room
from compile_budget.step.problem import Need, Solution
from compile_budget.step.refusal import is_allocator_oom, out_of_memory_error
from compile_budget.step.resident import Resident
from compile_budget.step.shortfall import Shortfall
from compile_budget.step.updates import Updates
from compile_budget.units import MIB, format_bytes

logger = logging.getLogger(__name__)
# "auto" is rounded down to a multiple of this. Free memory varies a little from run to run, and the
# limit is part of the compile cache's key. A coarser rounding would waste more memory.
_ROUNDING_BYTES = 64 * MIB


class LimitListener(Protocol):
    """An object that is told of measured optimizer steps."""

    def updated(self, batch: MicroBatch, peak: int, temporaries: int) -> None:
        """Take the last micro-batch, and the peak and temporaries of the optimizer's step."""


def limit_of(device: Device) -> DeviceLimit:
    """Return the device's limit, which all threads share, creating it on first use."""
    if device.place not in state.running:
        state.running[device.place] = DeviceLimit(device)
    return state.running[device.place]  # type: ignore[return-value]


class DeviceLimit:
    """The `device_memory` limit of one device, and the memory that stays allocated under it.

    It hooks every optimizer step and every backward until it is closed.
    """

    def __init__(self, device: Device) -> None:
        self._device, self.resident = device, Resident(device)
        self._limits: dict[int | str | None, int] = {}
        self._confined, fragmentation = ExitStack(), device.fragmentation()
        self._allocator = fragmentation and AllocatorPolicy(device, fragmentation)
        self._updates = Updates(device, self.resident, self._updated)
        self._last: tuple[MicroBatch, LimitListener] | None = None
        self._has_the_reserve = not device.reserve_bytes()
        self.events = 0  # It rises with each backward and each step of an optimizer.
        self._name, self._limit = "", 0  # of the last micro-batch that began
        self._hooks = ExitStack()
        self._hooks.enter_context(on_optimizer_step(self._around_an_optimizer))
        self._hooks.enter_context(on_backward(self._around_a_backward))
        # The controller sets this. It takes how many more bytes the script is about to hold.
        self.make_room: Callable[[int], None] = lambda _: None
        # The controller sets this. It returns whether an optimizer steps inside a micro-batch.
        self.before_an_update: Callable[[bool, Optimizer], bool] = lambda *_: False

    def of(self, options: Options) -> int:
        """Return the limit in bytes for these options.

        The first call fixes it, and from then on the allocator is confined to it.
        """
        if options.device_memory not in self._limits:
            self.release()
            level = self.resident.level()
            self._limits[options.device_memory] = limit = bytes_of(options, self._device, level)
            self._confined.enter_context(self._device.confined_to(limit))
        return self._limits[options.device_memory]

    def find_room(self, batch: MicroBatch) -> None:
        """Set the micro-batch's limit and room. Call it before the batch allocates anything."""
        self._updates.drop()
        batch.limit, batch.resident = self.of(batch.options), self.resident.resident(batch.elements)
        # A CPU's census misses what earlier calls keep, which the choice of rows counts.
        batch.resident -= 0 if self._device.is_host else sum(call.kept for call in batch.earlier)
        batch.resident += self._uncounted()
        batch.all_gradients = self.resident.gradients()
        self._name, self._limit = batch.name, batch.limit
        self._set_room(batch)
        if self._allocator:
            self._allocator.begin(batch)

    def _set_room(self, batch: MicroBatch) -> None:
        whole = batch.limit - batch.resident - self.resident.coming_state - batch.all_gradients
        batch.room = Room(whole, whole - self._device.unusable_bytes(max(whole, 0)))

    def recount(self, batch: MicroBatch) -> None:
        """Collect garbage and update the room, so that a reported shortfall has exact figures."""
        gc.collect()
        move_copies_off(self._device.place)
        fall = max(batch.resident - self.resident.recounted(), 0)
        batch.resident -= fall
        self._set_room(batch)

    def take_reserve(self, batch: MicroBatch, missing: int) -> bool:
        """Add the GPU's reserve to an "auto" limit if that may cover the `missing` bytes.

        Checkpointing may use all of a GPU, so "auto" must be able to. Return whether it did.
        """
        reserve = self._device.reserve_bytes()
        if (
            batch.options.device_memory != AUTO
            or self._has_the_reserve
            or missing > reserve + _ROUNDING_BYTES
        ):
            return False
        self.release()
        available = self._device.available_bytes(self.resident.level())
        self._limits[AUTO] = batch.limit = self._limit = max(available + reserve, batch.limit)
        self._confined.enter_context(self._device.confined_to(batch.limit))
        self._has_the_reserve = True
        self._set_room(batch)
        return True

    def optimizer_shortfall(self, batch: MicroBatch) -> Shortfall | None:
        """Return the shortfall if the optimizer's step cannot fit, and otherwise None.

        No plan can change what that step needs, so this is known before anything is compiled.
        """
        resident = self.resident
        need = Need(gradients=resident.updating, temporaries=resident.temporaries)
        lasting = resident.parameters + resident.state
        total = lasting + resident.coming_state + sum(need)
        if batch.trains and total + self._device.least_unusable_bytes(sum(need)) > batch.limit:
            self.take_reserve(batch, total - batch.limit)
        is_over = total > batch.limit
        return Shortfall(lasting, need, sum(need)) if is_over and batch.trains else None

    def reclaim_page_allowance(self, batch: MicroBatch, found: Solution) -> bool:
        """Give the page allowance back if `found` needs it. Return whether the room has grown."""
        return bool(self._allocator and self._allocator.reclaim_page_allowance(batch, found))

    def ready_for(self, batch: MicroBatch, peak: int, options: Options) -> None:
        """Configure the allocator before the calls of a micro-batch with this predicted peak.

        The first micro-batches allocate what stays for good, so they do not count as settled.
        """
        if self._allocator and not (options.mode is not None and replays(options)):
            self._allocator.ready_for(
                batch, peak, bool(batch.model) and self.resident.is_state_known
            )

    def after(self, batch: MicroBatch, listener: LimitListener) -> None:
        """Note that the micro-batch has ended. `listener` is told of the next optimizer steps."""
        self._last, self.resident.is_fresh = (batch, listener), False

    def release(self) -> None:
        """Stop confining the allocator, as when the limit cannot be met and training goes on."""
        self._confined.close()

    def flush(self) -> None:
        pass

    def close(self) -> None:
        self._updates.drop()
        self._hooks.close()
        self.release()
        if self._allocator:
            self._allocator.close()

    def _around_an_optimizer(self, has_ended: bool, optimizer: Optimizer) -> None:
        self.events += 1
        is_inside = self.before_an_update(has_ended, optimizer)
        if has_ended:
            self._updates.end(optimizer)
            return
        self._updates.begin(optimizer, is_between_batches=not is_inside)

    def _around_a_backward(self, backward: BackwardEvent) -> None:
        self.events += not is_compiling()
        for each in backward.inputs:
            if isinstance(each, LazyOutput) and each._pending:
                each.family.is_observed = True
        if any(getattr(x, "is_bypassed", False) for x in backward.inputs):
            raise UsageError(
                "The gradient of this activation cannot be taken: to keep to the limit, what "
                "follows it has run as one compiled call. Use retain_grad() on it, or raise "
                "device_memory."
            )
        if is_allocator_oom(backward.error) and self._limit:
            where = "in the backward"
            raise out_of_memory_error(
                self._name, where, self._limit, self._device
            ) from backward.error

    def _uncounted(self) -> int:
        """Return the bytes that are kept for lazy outputs, which a CPU's census leaves out."""
        return kept_bytes(self._device.place) * self._device.is_host

    def _free(self, limit: int) -> int:
        resident = self.resident
        return limit - resident.last_known() - resident.gradients() - self._uncounted()

    def free_bytes(self) -> int:
        """Return the bytes free under the limit. On a CPU, what calls keep is not subtracted."""
        return self._free(self._limit)

    def spare_bytes(self) -> int:
        """Return what would be free in an optimizer's step, without copies for lazy outputs."""
        resident = self.resident
        room = self.free_bytes() - resident.coming_state - resident.temporaries
        room += kept_bytes(self._device.place)
        return room - self._device.unusable_bytes(max(room, 0))

    def room_under(self, options: Options) -> int:
        """Return the bytes free under these options' limit, less optimizer state still to come."""
        limit = self.of(options)
        self.resident.resident()
        return self._free(limit) - self.resident.coming_state

    @contextmanager
    def room_for(self, size: int) -> Iterator[None]:
        """Make room for `size` bytes of a lazy output, and explain running out of memory inside."""
        self.make_room(size)
        with self.explaining(self._name, "where the script read its logits whole", self._limit):
            yield

    @contextmanager
    def explaining(self, name: str, where: str, limit: int) -> Iterator[None]:
        """Turn the allocator's out-of-memory error into ours, which says `where` it happened."""
        try:
            yield
        except RuntimeError as error:
            if not is_allocator_oom(error):
                raise
            raise out_of_memory_error(name, where, limit, self._device) from error

    def _updated(self, peak: int, temporaries: int) -> None:
        if self._last:
            self._last[1].updated(self._last[0], peak, temporaries)


def bytes_of(options: Options, device: Device, allocated: int) -> int:
    """Return `device_memory` in bytes, at most what a process that holds `allocated` can have."""
    asked, available = options.device_memory, device.available_bytes(allocated)
    if asked == AUTO:
        # Rounding must not cost more than a sixteenth of the limit.
        return (
            available - available % _ROUNDING_BYTES
            if available > 16 * _ROUNDING_BYTES
            else available
        )
    if isinstance(asked, str):
        asked = int(device.total_bytes() * float(asked.rstrip("%")) / 100)
    assert asked is not None
    if asked > available:
        logger.info(
            "device_memory is %s, but this process can have only %s of %s, so that is the limit.",
            *(format_bytes(asked), format_bytes(available), device.place),
        )
    return min(asked, available)


def room_under(options: Options, device: Device) -> int:
    """Return the bytes that `device_memory` leaves for a step's forward, backward and gradients."""
    found = Resident(device)
    resident = found.resident()
    limit = bytes_of(options, device, resident + found.gradients())
    room = max(limit - resident - found.coming_state, 2)
    return room - device.unusable_bytes(room)
