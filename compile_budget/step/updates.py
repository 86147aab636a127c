"""Measure the memory of each optimizer's first steps."""

from __future__ import annotations

import weakref
from collections.abc import Callable

from torch.optim import Optimizer

from compile_budget.device.protocol import Device
from compile_budget.step.optimizers import trained_by
from compile_budget.step.readings import Event
from compile_budget.step.recorder import Recorder
from compile_budget.step.resident import Resident

# The first step also allocates the state, so only the second is like all later ones.
_MEASURED_STEPS_PER_OPTIMIZER = 2
# Each parameter may have an optimizer of its own, and each measured step costs a census.
_MOST_MEASURED_OPTIMIZERS = 3


class Updates:
    """Records the first steps of the optimizers on one device."""

    def __init__(
        self, device: Device, resident: Resident, measured: Callable[[int, int], None]
    ) -> None:
        """`measured` is called with a step's total peak and its temporaries, in bytes."""
        self._device, self._resident, self._measured = device, resident, measured
        self._counts: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._recorder: Recorder | None = None
        self._level = 0  # at the start of the step that is being measured
        self._depth = 0  # A subclass may call its parent's step.

    def begin(self, optimizer: Optimizer, is_between_batches: bool) -> None:
        """Note the start of a step, and record it if it is an early one between micro-batches."""
        self._depth += 1
        may_measure = optimizer in self._counts or len(self._counts) < _MOST_MEASURED_OPTIMIZERS
        if self._depth == 1 and is_between_batches and may_measure and self._is_new(optimizer):
            # Its state stays for good, and must not pin the blocks that a micro-batch left.
            self._device.empty_cache()
            self._level, self._recorder = self._resident.level(), Recorder(self._device, list)
            self._resident.is_fresh = False

    def end(self, optimizer: Optimizer) -> None:
        """Note the end of a step, and report it if it was recorded."""
        self._depth = max(self._depth - 1, 0)
        if self._depth:
            return
        self._resident.has_stepped(optimizer)
        if not self._is_new(optimizer):
            return
        self._counts[optimizer] = self._counts.get(optimizer, 0) + 1
        if (recorder := self._recorder) and recorder.can_close:
            recorder.mark(Event.END)
            self._recorder = None
            for reading in recorder.close():
                self._resident.count(may_fall=False)
                self._resident.is_fresh = False
                self._measured(self._level + reading.peak, reading.peak - reading.level)
        self._resident.expire()

    def drop(self) -> None:
        """Abandon the recording, as the step has failed or its closure now runs a micro-batch."""
        self._depth = 0
        if self._recorder and self._recorder.can_close:
            self._recorder.close()
            self._recorder = None

    def _is_new(self, optimizer: Optimizer) -> bool:
        is_new = self._counts.get(optimizer, 0) < _MEASURED_STEPS_PER_OPTIMIZER
        return is_new and bool(trained_by(optimizer, self._device))
