"""`device_memory` in bytes, and the allocator's part in keeping to it."""

from __future__ import annotations

import logging
from contextlib import ExitStack

from compile_budget.config.options import AUTO, Options
from compile_budget.device.protocol import Device
from compile_budget.governor.holdings import Holdings
from compile_budget.units import MIB, format_bytes

logger = logging.getLogger(__name__)
# What is free varies a little from run to run, and the limit is part of the compile cache's key.
_STEP = 64 * MIB
# Shares of the room. A block that was cached for another length may be twice as large as needed.
_TIGHT, _NO_ROOM_FOR_OLD_BLOCKS = 0.35, 0.5


class Limits:
    def __init__(self, device: Device, holdings: Holdings) -> None:
        self._device, self._holdings = device, holdings
        self._found: dict[int | str | None, int] = {}
        self._confined, self._splitting, self._was_tight = ExitStack(), device.splitting(), False

    def of(self, options: Options) -> int:
        """It is fixed when it is first asked for. From then on the allocator keeps to it."""
        if options.device_memory not in self._found:
            self.release()
            level = self._holdings.level()
            self._found[options.device_memory] = limit = bytes_of(options, self._device, level)
            self._confined.enter_context(self._device.confined_to(limit))
        return self._found[options.device_memory]

    def ready_for(self, share: float, is_settled: bool, is_as_before: bool) -> None:
        """Before a lap that needs this share of the room. The first ones make what stays."""
        self._was_tight |= share > _TIGHT
        if self._splitting:
            (self._splitting.stop if self._was_tight or not is_settled else self._splitting.allow)()
        if share > _NO_ROOM_FOR_OLD_BLOCKS and not is_as_before:
            self._device.empty_cache()

    def release(self) -> None:
        """The limit is out of reach, and the user goes on."""
        self._confined.close()

    def close(self) -> None:
        self.release()
        if self._splitting:
            self._splitting.allow()


def bytes_of(options: Options, device: Device, allocated: int) -> int:
    asked, available = options.device_memory, device.available_bytes(allocated)
    if asked == AUTO:
        return available - available % _STEP if available > 16 * _STEP else available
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
    """What `device_memory` leaves for a step's forward, backward and gradients."""
    holdings = Holdings(device)
    resident = holdings.resident()
    limit = bytes_of(options, device, resident + holdings.gradients())
    room = max(limit - resident - holdings.coming_state, 2)
    return room - device.unusable_bytes(room)
