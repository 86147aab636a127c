"""`device_memory` in bytes."""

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


class Limits:
    def __init__(self, device: Device, holdings: Holdings) -> None:
        self._device, self._holdings = device, holdings
        self._found: dict[int | str | None, int] = {}
        self._confined = ExitStack()

    def of(self, options: Options) -> int:
        """It is fixed when it is first asked for. From then on the allocator keeps to it."""
        if options.device_memory not in self._found:
            self.release()
            level = self._holdings.level()
            self._found[options.device_memory] = limit = bytes_of(options, self._device, level)
            self._confined.enter_context(self._device.confined_to(limit))
        return self._found[options.device_memory]

    def release(self) -> None:
        self._confined.close()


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
