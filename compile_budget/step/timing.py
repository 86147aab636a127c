"""Log the measured time of some micro-batches beside the estimate for their rows."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

from compile_budget.device.protocol import Device
from compile_budget.log import Row
from compile_budget.log.appending import Batches


class _Timed(NamedTuple):
    """A log entry whose end the device may not have reached yet."""

    log_dir: Path | None
    row: Row
    start: Any
    end: Any


class Timings:
    """A queue that logs each time once its work has ended, so that training never waits for it."""

    def __init__(self, device: Device) -> None:
        self._device, self._rows = device, Batches("timings", rows_at_once=0)
        self._waiting: list[_Timed] = []

    def add(self, log_dir: Path | None, row: Row, start: Any, end: Any) -> None:
        """Queue a log entry. `start` and `end` come from `Device.moment`."""
        self._waiting.append(_Timed(log_dir, row, start, end))
        while self._waiting and self._device.has_reached(self._waiting[0].end):
            self._log_the_first()

    def flush(self) -> None:
        while self._waiting:
            self._log_the_first()
        self._rows.flush()

    def _log_the_first(self) -> None:
        log_dir, row, start, end = self._waiting.pop(0)
        seconds = self._device.seconds_between(start, end)
        self._rows.add(log_dir, row | {"seconds": seconds}, is_urgent=False)


def is_sampled(count: int) -> bool:
    """Return whether the micro-batch with this number is timed even if it is not measured.

    Those are the first eight, and then four in each doubling, so that a long run's log stays small.
    """
    return count % (1 << max(count.bit_length() - 3, 0)) == 0
