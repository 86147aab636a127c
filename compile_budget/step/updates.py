"""Watch the optimizers' first steps."""

from __future__ import annotations

import weakref
from collections.abc import Callable

from torch.optim import Optimizer

from compile_budget.device.protocol import Device
from compile_budget.step.optimizers import trained_by
from compile_budget.step.readings import Event
from compile_budget.step.recorder import Recorder
from compile_budget.step.resident import Resident

_MEASURED_STEPS = 2  # of each optimizer. Its first also makes its state.
_MOST_OPTIMIZERS = 3  # that are measured. Each parameter may have its own.


class Updates:
    def __init__(
        self, device: Device, resident: Resident, measured: Callable[[int, int], None]
    ) -> None:
        """`measured` gets a step's peak in all, and its temporaries."""
        self._device, self._resident, self._measured = device, resident, measured
        self._counts: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._recorder: Recorder | None = None
        self._level = 0  # at the start of the step that is being measured
        self._depth = 0  # A subclass may call its parent's step.

    def begin(self, optimizer: Optimizer, is_between_batches: bool) -> None:
        self._depth += 1
        has_a_boundary = optimizer in self._counts or len(self._counts) < _MOST_OPTIMIZERS
        if self._depth == 1 and is_between_batches and has_a_boundary and self._is_new(optimizer):
            # Its state stays for good, and must not pin the blocks that a micro-batch left.
            self._device.empty_cache()
            self._level, self._recorder = self._resident.level(), Recorder(self._device, list)
            self._resident.is_fresh = False

    def end(self, optimizer: Optimizer) -> None:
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
        """A step has failed, or was given a closure that now runs a micro-batch."""
        self._depth = 0
        if self._recorder and self._recorder.can_close:
            self._recorder.close()
            self._recorder = None

    def _is_new(self, optimizer: Optimizer) -> bool:
        is_new = self._counts.get(optimizer, 0) < _MEASURED_STEPS
        return is_new and bool(trained_by(optimizer, self._device))
