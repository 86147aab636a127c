"""Drive each micro-batch from start to end: choose a row for every call, run it, and learn."""

from __future__ import annotations

import functools
import gc
import itertools
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from compile_budget.compat.autograd import (
    after_this_backward,
    is_in_a_backward,
    retains_the_graph,
)
from compile_budget.compat.dynamo import is_compiling
from compile_budget.config.options import Options
from compile_budget.device.protocol import Device
from compile_budget.state import state
from compile_budget.step import making_room, profile
from compile_budget.step.limits import DeviceLimit, limit_of
from compile_budget.step.measuring import Measurement
from compile_budget.step.micro_batch import GraphCall, MicroBatch
from compile_budget.step.observer import Observer
from compile_budget.step.plan_table import TableRow
from compile_budget.step.progress import showing
from compile_budget.step.readings import Event
from compile_budget.step.row_chooser import RowChooser, UnsuitablePlan
from compile_budget.step.running import CallExecutor, Invocation, RetryableOutOfMemory
from compile_budget.step.selecting import (
    lost_seconds,
)
from compile_budget.step.starting import Start, new_batch
from compile_budget.step.step_log import StepLog
from compile_budget.step.timing import is_sampled

# With a predicted peak under this share of the room, a step fits even if it makes several times its
# usual calls. Its calls then need not be able to free memory later, and run without saved-tensor
# hooks.
_UNHOOKED_ROOM_SHARE = 1 / 4
# How often a call is run before its out-of-memory error is raised. Each retry halves the room, so
# after two of them there is little left to free.
_MOST_OUT_OF_MEMORY_TRIES = 3


def controller_of(device: Device) -> Controller:
    """Return this thread's controller for the device, creating it on first use."""
    key = threading.get_ident(), device.place
    if key not in state.running:
        state.running[key] = Controller(device)
    return state.running[key]  # type: ignore[return-value]


def has_a_controller() -> bool:
    return any(isinstance(x, Controller) for x in state.running.values())


class Controller:
    """Owns the state of the current micro-batch on one device in one thread, under any limit."""

    def __init__(self, device: Device) -> None:
        self.device, self.step_log = device, StepLog(device)
        self._histories = WeakIdKeyDictionary()
        self._batch: MicroBatch | None = None
        self._runs: CallExecutor | None = None  # of that micro-batch
        self._last: MicroBatch | None = None  # the last that began under `device_memory`
        self._chooser = RowChooser(device, self.step_log, self.compiling)
        self._waiting: list[GraphCall] = []  # earlier micro-batches' calls that await a backward
        self._has_run_a_step = False
        self._observer = Observer(device, self._backward_ended, self._around_an_optimizer)

    def flush(self) -> None:
        """Finish the micro-batch if it is over, and write out the step log."""
        if self._batch and self._batch.is_over:
            self.finish()
        self.step_log.flush()

    def close(self) -> None:
        """Finish the micro-batch, as failed if it is not over, and write out the step log."""
        if self._batch:
            self._batch.has_failed |= not self._batch.is_over
            self.finish()
        self.step_log.flush()

    @contextmanager
    def running(self, start: Callable[[], Start]) -> Iterator[MicroBatch]:
        """Wrap the call of an adopted model, and yield its micro-batch.

        What precedes the model's blocks is then measured too. `start` is called only if a new
        micro-batch begins.
        """
        batch = self._open(start)
        batch.is_in_the_model = True
        try:
            with self._explaining(batch, "outside the planned calls"):
                yield batch
        except BaseException:
            batch.has_failed = True
            raise
        finally:
            batch.is_in_the_model = False
            if batch is self._batch and (batch.has_failed or batch.is_over):
                self.finish()

    def beside(
        self, name: str, options: Options, start: Callable[[], Start]
    ) -> AbstractContextManager[Any]:
        """Return a context that holds a model call without planned parts to the limit.

        A CPU measures the call. On a GPU the allocator enforces the limit, and its error is
        explained.
        """
        if self.device.is_host:
            return self.running(start)
        limit = self._limit()
        return limit.explaining(name, "in a call that no plan can lower", limit.of(options))

    def _explaining(self, batch: MicroBatch, where: str) -> AbstractContextManager[None]:
        """Return a context that turns the allocator's out-of-memory error into ours."""
        if not batch.options.device_memory:
            return nullcontext()
        return self._limit().explaining(batch.name, where, batch.limit)

    def call(self, invocation: Invocation, start: Callable[[], Start]) -> Any:
        """Choose a row for one call, run it, and return its outputs.

        `start` is called only if a new micro-batch begins. After `UnsuitablePlan`, the caller must
        retry with another table.
        """
        batch = self._open(start)
        runs = self._runs
        assert runs is not None
        try:
            call = runs.call_for(invocation)
            with self._explaining(batch, f"in {invocation.module or invocation.table.label}"):
                row, outputs = self._run(batch, runs, call, invocation)
        except UnsuitablePlan:
            raise
        except BaseException:
            batch.has_failed = True
            self.finish()
            raise
        if call.row != row or invocation.inspect:  # An inspection may have changed the table.
            self._chooser.solution = None
        self._observer.note_outputs(outputs)
        if batch.is_over:
            self.finish(may_raise=True)
        return outputs

    def _run(
        self, batch: MicroBatch, runs: CallExecutor, call: GraphCall, invocation: Invocation
    ) -> tuple[TableRow, Any]:
        """Run the call, with less room after each time that it runs out of memory."""
        for tries in itertools.count(1):
            row = self._chooser.row_for(batch, runs, call, invocation.alike)
            peak = self._chooser.solution.peak if self._chooser.solution else batch.room.usable
            may_drop_later = not batch.model or peak > _UNHOOKED_ROOM_SHARE * batch.room.usable
            try:
                return row, runs.run(call, row, invocation, may_drop_later and batch.has_a_limit)
            except RetryableOutOfMemory as error:
                if tries == _MOST_OUT_OF_MEMORY_TRIES:
                    raise error.__cause__ from None  # type: ignore[misc]
            # Only outside the handler has the error released the failed call's tensors.
            making_room.after_out_of_memory(batch, runs, peak, self.step_log, self.device)
            self._chooser.solution = None
        raise AssertionError

    def _make_room(self, size: int) -> None:
        """Make room for `size` bytes of a lazy output that the script is about to read."""
        if (batch := self._batch or self._last) and not is_in_a_backward():
            peak = self._chooser.solution.peak if self._chooser.solution else 0
            if making_room.before_a_read(batch, self._runs, peak, size):
                self._chooser.solution = None
            making_room.require_room_to_read(batch, size, self.step_log, self.device)

    def prepare(self, invocation: Invocation, start: Callable[[], Start]) -> None:
        """Compile a graph's first plan while Dynamo waits, since Dynamo may have to restart."""
        if self._batch and self._batch.is_over:
            self.finish()
        batch = self._batch or self._new_batch(start())
        self._chooser.compile_the_first(batch, invocation)

    @contextmanager
    def compiling(self, what: str = "", is_brief: bool = False) -> Iterator[None]:
        """Leave the allocations inside out of the measured step, and show `what` as progress."""
        with (
            self._separate_span(Event.COMPILED),
            showing(what, is_brief) if what else nullcontext(),
        ):
            yield

    def _separate_span(self, event: Event) -> AbstractContextManager[None]:
        measurement = self._runs and self._runs.measurement
        return measurement.separate_span(event) if measurement else nullcontext()

    def _open(self, start: Callable[[], Start]) -> MicroBatch:
        """Return the current micro-batch, first beginning a new one if the last is over."""
        if self._batch and self._batch.is_over:
            self.finish(may_raise=True)
        if self._batch is None:
            batch = self._new_batch(start())
            if shortfall := self._chooser.optimizer_shortfall(batch):
                self._chooser.report_shortfall(batch, shortfall)
            self._batch, self._chooser.solution = batch, None
            if batch.options.device_memory:
                self._limit().before_an_update = self._before_an_update
                self._limit().make_room, self._last = self._make_room, batch
            self._runs = CallExecutor(
                batch, self._observer.begin(batch), self._backward_began, self._on_graph_freed
            )
            self._runs.is_recorded |= self._observer.watch is not None
            self._waiting = []
            is_timed = self._runs.measurement or is_sampled(batch.history.count + 1)
            if is_timed and batch.trains and batch.options.log_dir:
                batch.start = self.device.moment()
        elif self._batch.backward_has_begun and not self._batch.is_in_the_model:
            self._batch.has_failed = True  # Another thread's profiler cannot be stopped from here.
        return self._batch

    def _new_batch(self, start: Start) -> MicroBatch:
        histories = self._histories.setdefault(start.owner, {})
        return new_batch(start, histories, self._waiting, self.device)

    def _limit(self) -> DeviceLimit:
        return limit_of(self.device)

    def _backward_began(self, batch: MicroBatch) -> None:
        """Note that the backward has begun. It runs in autograd's thread, before each call's."""
        is_measured = self._runs and self._runs.measurement
        has_compiled = batch.runs_new_code and not batch.calls[0].table.is_block
        if not batch.backward_has_begun and is_measured and has_compiled:
            gc.collect()  # What a trace holds would be taken for what the caller holds.
        if not batch.backward_has_begun and batch.start:
            after_this_backward(lambda: setattr(batch, "end", self.device.moment()))
        if not batch.backward_has_begun and self._observer.statistics and not is_measured:
            # It may raise, so it goes behind the callbacks that are queued later, such as DDP's.
            ended = functools.partial(self._finish_after_a_backward, batch)
            after_this_backward(lambda: after_this_backward(ended))
        batch.backward_has_begun, batch.is_retained = True, retains_the_graph()

    def _finish_after_a_backward(self, batch: MicroBatch) -> None:
        if batch is self._batch and not batch.is_retained:
            self.finish(may_raise=True)

    def _backward_ended(self, has_succeeded: bool) -> None:
        if (batch := self._batch) and batch.backward_has_begun and not batch.is_in_the_model:
            batch.has_failed |= not has_succeeded
            if batch.has_failed or not batch.is_retained:
                self.finish(may_raise=has_succeeded)

    def _on_graph_freed(self, batch: MicroBatch) -> None:
        """Finish a micro-batch whose autograd graph is gone, or the profiler would stay on."""
        is_alive = any(x.waiting_reference and x.waiting_reference() for x in batch.calls)
        is_busy = batch.is_in_the_model or is_compiling() or (self._runs and self._runs.is_running)
        if batch is self._batch and not (is_alive or is_busy or profile.current.get()):
            self.finish()

    def _around_an_optimizer(self, has_ended: bool, _: Optimizer) -> None:
        if self._runs and (measurement := self._runs.measurement):
            end = Event.UPDATED if is_in_a_backward() else Event.OPTIMIZED
            measurement.mark(end if has_ended else Event.INTERRUPTED)

    def _before_an_update(self, has_ended: bool, optimizer: Optimizer) -> bool:
        """Return whether the optimizer steps inside a micro-batch. If not, finish the last one."""
        if is_in_a_backward() or (self._batch and not self._batch.is_over):
            self._around_an_optimizer(has_ended, optimizer)
            return True
        self.finish()
        return False

    def _check_peak(self, batch: MicroBatch, measurement: Measurement | None) -> None:
        """Report the peak of a micro-batch that has no planned call, or was only watched.

        Of any other measured one, note how much of its lazy outputs the script read.
        """
        if measurement is None and (peak := self._observer.peak_if_over(batch)) > batch.limit:
            self.step_log.unplanned(batch, peak)
            batch.history.to_measure += bool(batch.calls)
        elif measurement and not (batch.calls or batch.trains):
            batch.model.note_a_batch(batch.elements, is_provisional=False)
            self.step_log.unplanned(batch, measurement.whole_peak())
        elif measurement:
            share = batch.read_bytes / batch.elements
            batch.history.read_share = max(batch.history.read_share, share)

    def finish(self, may_raise: bool = False) -> None:
        """End the micro-batch: stop measuring, update its history, and log it.

        With `may_raise`, a miss under on_miss="error" is raised.
        """
        batch, runs = self._batch, self._runs
        if batch is None or runs is None:
            return
        measurement = runs.measurement
        recorder = measurement.recorder if measurement else self._observer.watch
        if recorder and not recorder.can_close:
            return
        self._batch = self._runs = None
        if measurement:
            measurement.end()
        self._observer.stop()
        self._waiting = [x for x in (*batch.earlier, *batch.calls) if x.is_waiting]
        if not batch.has_failed and batch.options.device_memory:
            self._check_peak(batch, measurement)
        if not batch.calls or (batch.has_failed and not measurement):
            return
        history, solution = batch.history, self._chooser.solution
        is_whole = not batch.has_failed and (batch.backward_has_begun or not runs.has_gradients)
        was_known, history.was_just_measured = bool(batch.model), False
        history.count += 1
        if is_whole:
            history.recent.append(batch.calls)
            history.inputs.append(batch.input_elements)
            history.follows_fixed_plans = batch.follows_its_fixed_plans
            for table, seconds in lost_seconds(solution).items() if solution else ():
                table.lost_seconds += seconds
        if profile.current.get() and measurement:
            return
        is_first_run = not self.device.is_host and (batch.runs_new_code or not self._has_run_a_step)
        history.is_first_on_the_device = not self._has_run_a_step
        self._has_run_a_step |= is_whole and batch.backward_has_begun
        measured = self._observer.result(batch, measurement, is_whole, is_first_run)
        is_settled = was_known and not (batch.is_replanned or batch.runs_new_code or is_first_run)
        if batch.is_replanned or (batch.options.device_memory and measurement and not is_settled):
            history.to_measure = max(history.to_measure, is_whole and not history.measuring_failed)
        if batch.is_replanned and not batch.calls[0].table.is_block:
            gc.collect()  # A trace holds the tensors that it was made from.
        if batch.options.device_memory:
            if measured and measured.peak:
                need = measured.peak - batch.resident - batch.all_gradients
                history.needs[batch.kind, len(batch.earlier) + len(batch.calls)] = need
            self._limit().after(batch, self.step_log)
            self.step_log.device_step(batch, solution, measured, is_settled)
            if is_settled and is_whole and batch.trains and batch.model:
                self.step_log.outline(batch)
        elif measured:
            self.step_log.measured_step(batch, measured, is_first_run, may_raise)
        self.step_log.calls(batch)
        if is_whole and batch.start and batch.end:
            has_compiled = batch.is_replanned or batch.runs_new_code or is_first_run
            self.step_log.timed(batch, is_steady=not (measurement or has_compiled))
