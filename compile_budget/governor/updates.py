"""Watch the optimizers' first steps."""

from __future__ import annotations

import weakref
from collections.abc import Callable

from torch.optim import Optimizer

from compile_budget.device.protocol import Device
from compile_budget.governor.holdings import Holdings
from compile_budget.governor.optimizers import trained_by
from compile_budget.governor.recording import Recording

_MEASURED_STEPS = 2  # of each optimizer. Its first also makes its state.
_MOST_OPTIMIZERS = 3  # that are measured. Each parameter may have its own.


class Updates:
    def __init__(
        self, device: Device, holdings: Holdings, measured: Callable[[int, int], None]
    ) -> None:
        """`measured` gets a step's peak in all, and its temporaries."""
        self._device, self._holdings, self._measured = device, holdings, measured
        self._counts: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._recording: Recording | None = None
        self._depth = 0  # A subclass may call its parent's step.

    @property
    def has_seen_one(self) -> bool:
        return bool(self._counts)

    def begin(self, optimizer: Optimizer, is_between_laps: bool) -> None:
        self._depth += 1
        has_a_turn = optimizer in self._counts or len(self._counts) < _MOST_OPTIMIZERS
        if self._depth == 1 and is_between_laps and has_a_turn and self._is_new(optimizer):
            # Its state stays for good, and must not pin the blocks that a lap left.
            self._device.empty_cache()
            self._recording = Recording(self._device, self._holdings, lambda _: None)
            self._holdings.is_fresh = False

    def end(self, optimizer: Optimizer) -> None:
        self._depth = max(self._depth - 1, 0)
        if self._depth:
            return
        self._holdings.has_stepped(optimizer)
        if not self._is_new(optimizer):
            return
        self._counts[optimizer] = self._counts.get(optimizer, 0) + 1
        if (recording := self._recording) and recording.can_close:
            (reading,), self._recording = recording.close(), None
            if not recording.why_blind:
                self._holdings.count(may_fall=False)
                self._holdings.is_fresh = False
                self._measured(recording.first_level + reading.peak, reading.peak - reading.level)
        self._holdings.expire()

    def drop(self) -> None:
        """A step has failed, or was given a closure that now runs a lap."""
        self._depth = 0
        if self._recording and self._recording.can_close:
            self._recording.close()
            self._recording = None

    def _is_new(self, optimizer: Optimizer) -> bool:
        is_new = self._counts.get(optimizer, 0) < _MEASURED_STEPS
        return is_new and bool(trained_by(optimizer, self._device))
