"""Decide which micro-batches are measured, and whether by a recorder or by allocator statistics."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch.optim import Optimizer

from compile_budget.compat.hooks import on_optimizer_step
from compile_budget.compat.private import tree_leaves
from compile_budget.device.meter import Statistics, is_profiled
from compile_budget.device.protocol import Device
from compile_budget.step import profile
from compile_budget.step.limits import limit_of
from compile_budget.step.measuring import Measured, Measurement
from compile_budget.step.micro_batch import GraphCall, MicroBatch
from compile_budget.step.readings import Event
from compile_budget.step.recorder import NO_BACKWARD, Recorder

MIDWAY = "the new shape came in the middle of a step, so the next steps are measured"
# How many failed attempts to measure one kind of micro-batch are made. A cause such as the user's
# profiler may pass, but recording for ever would slow every step.
_MOST_MEASURING_TRIES = 3
# A shape that was first seen in the middle of a step may come again within this many steps. More
# would catch rarer shapes, but each recorded step is slower.
_STEPS_MEASURED_AFTER_NEW_SHAPE = 8


class Observer:
    """Starts and stops the measuring of a controller's micro-batches.

    While it records, it tells the controller of the backward's end and of optimizer steps.
    """

    def __init__(
        self,
        device: Device,
        backward_ended: Callable[[bool], None],
        around_an_optimizer: Callable[[bool, Optimizer], None],
    ) -> None:
        self._device, self._recording = device, ExitStack()
        self._backward_ended, self._around_an_optimizer = backward_ended, around_an_optimizer
        self._outputs: Sequence[weakref.ref[torch.Tensor]] = ()  # of the last call
        self.statistics: Statistics | None = None  # at the micro-batch's start
        self.watch: Recorder | None = None  # a recorder that only finds the peak

    def note_outputs(self, outputs: Any) -> None:
        """Remember a call's outputs. A CPU's profiler would miss the next batch freeing them."""
        self._outputs = [weakref.ref(x) for x in tree_leaves(outputs) if type(x) is torch.Tensor]

    def begin(self, batch: MicroBatch) -> Measurement | None:
        """Start to record the micro-batch and return its measurement, or None if none is due."""
        options, history, whole_step = batch.options, batch.history, profile.current.get()
        self.statistics = self.watch = None
        if whole_step and (recorder := whole_step.recorders.get(self._device.place)):
            self._recording.enter_context(on_optimizer_step(self._around_an_optimizer))
            whole_step.measurements.append(Measurement(batch, recorder))
            return whole_step.measurements[-1]
        if options.device_memory:
            is_due = not batch.model.is_measured_near(batch.elements)
            is_due &= not (history.measuring_failed and is_profiled())
        elif batch.trains and (options.peak_memory or options.log_dir):
            is_due, self.statistics = batch.kind not in history.measured, self._device.statistics()
        else:
            return None
        if not (history.to_measure or is_due) or history.tries[batch.kind] >= _MOST_MEASURING_TRIES:
            # A GPU's allocator refuses to go over the limit. A CPU's must be watched.
            if options.device_memory and self._device.is_host:
                self.watch = Recorder(self._device, list, (), self._backward_ended)
                self._recording.callback(self.watch.close)
            return None
        history.to_measure = max(history.to_measure - 1, 0)
        level = batch.gradients * batch.counts_gradients
        if options.device_memory:
            level = limit_of(self._device).resident.level()
        else:
            gc.collect()  # Garbage that is freed during the step would hide what it allocates.
            self._recording.enter_context(on_optimizer_step(self._around_an_optimizer))
        outputs = [x for reference in self._outputs if (x := reference()) is not None]
        recorder = Recorder(self._device, history.gradients, outputs, self._backward_ended)
        self._recording.callback(recorder.close)
        return Measurement(batch, recorder, level)

    def stop(self) -> None:
        if self.watch:
            self.watch.mark(Event.END)
        self._recording.close()

    def peak_if_over(self, batch: MicroBatch) -> int:
        """Return the watched peak if it may be over the limit and is unreported, or else 0."""
        for reading in self.watch.readings if self.watch else ():
            estimate = batch.resident + batch.all_gradients + reading.peak
            if estimate > max(batch.limit, batch.history.reported_peak):
                # Resident memory is known only as its highest value so far, so count it again.
                resident = limit_of(self._device).resident
                resident.is_fresh = False
                return min(resident.level() + reading.peak - reading.level, estimate)
        return 0

    def result(
        self, batch: MicroBatch, measurement: Measurement | None, is_whole: bool, is_first_run: bool
    ) -> Measured | None:
        """Return what was measured, if anything, and add it to the history.

        Call it after `stop`. `is_whole` says that the micro-batch ran to its end. The measurement
        of a first run is provisional.
        """
        if measurement and is_whole and not measurement.recorder.why_failed:
            is_new = any(call.size not in call.table.measured_sizes for call in batch.calls)
            for call in batch.calls:
                call.table.measured_sizes.add(call.size)
            sees_the_start = not batch.step_id or batch.calls[0].table.is_block
            return measurement.learn(is_first_run, sees_the_start)._replace(is_new=is_new)
        if measurement:
            batch.history.tries[batch.kind] += 1
            batch.history.measuring_failed = batch.history.was_just_measured = is_whole
            failure = "the forward or the backward failed" if batch.has_failed else NO_BACKWARD
            return Measured(None, why_not=measurement.recorder.why_failed or failure)
        before, after = self.statistics, self.statistics and self._device.statistics()
        if before and after and is_whole and after.peak > before.peak:
            return Measured(after.peak - before.level + batch.gradients * batch.counts_gradients)
        return None


def is_new_midway(batch: MicroBatch, call: GraphCall) -> bool:
    """Return whether a later call of an unrecorded micro-batch has a size that was never measured.

    The next micro-batches are then recorded.
    """
    history, table = batch.history, call.table
    is_of_use = batch.trains and table.trains and (batch.has_a_limit or batch.options.log_dir)
    is_new = batch.calls and call.size not in table.measured_sizes
    if not (is_of_use and is_new) or history.to_measure or history.tries[call.size]:
        return False
    history.tries[call.size] += 1
    history.to_measure = _STEPS_MEASURED_AFTER_NEW_SHAPE
    return True
